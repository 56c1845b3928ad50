import functools
import itertools

import pytest

from tests.classification import job
from tests.support import tiny
from tests.support.children import train


@pytest.fixture(scope="session")
def classify(tiny_model, tmp_path_factory):
    """Makes the settings of a small run on `data`, records or a file's name, with 12 examples a step on `devices`."""
    folder, numbers = tmp_path_factory.mktemp("classifiers"), itertools.count()

    def make(data=None, devices=1, **changes):
        name, data = str(next(numbers)), job.records(60) if data is None else data
        return {
            "objective": "classify",
            "model_name_or_path": tiny_model,
            "dataset_name": tiny.write_jsonl(folder / f"{name}.jsonl", data) if isinstance(data, list) else str(data),
            "output_dir": str(folder / name),
            "per_device_train_batch_size": 12 // devices // changes.get("gradient_accumulation_steps", 1),
            "learning_rate": 1e-2 if changes.get("use_peft") else 2e-3,
            "warmup_steps": 0,
            "max_steps": 3,
            "logging_steps": 1,
            "dtype": "float32",
        } | changes

    return make


@pytest.fixture(scope="session")
def finished(classify):
    """finished(kind) is the folder of an adapter that has learned, which tests share."""
    shared = {"backend": "cpu", "use_peft": True, "max_steps": 20, "eval_fraction": 0.2}
    return functools.cache(lambda kind="single": train(classify(job.records(90, kind), **shared)).output_dir)
