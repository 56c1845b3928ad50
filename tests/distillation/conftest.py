import itertools

import pytest

from tests.distillation import job
from tests.support import tiny


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    return job.teacher(tmp_path_factory.mktemp("teacher"))


@pytest.fixture(scope="session")
def distill(tiny_model, teacher, tmp_path_factory):
    """Makes the settings of a small run with 8 answers a step on `devices`, in a new folder."""
    folder, numbers = tmp_path_factory.mktemp("distill"), itertools.count()

    def make(records=job.CHATS, devices=1, **changes):
        name = str(next(numbers))
        return {
            "objective": "distill",
            "model_name_or_path": tiny_model,
            "teacher_model_name_or_path": teacher,
            "dataset_name": tiny.write_jsonl(folder / f"{name}.jsonl", records),
            "output_dir": str(folder / name),
            "lmbda": 0,
            "max_length": 128,
            "max_completion_length": 10,
            "per_device_train_batch_size": 8 // devices // changes.get("gradient_accumulation_steps", 1),
            "learning_rate": 1e-3,
            "max_steps": 3,
            "logging_steps": 1,
            "dtype": "float32",
        } | changes

    return make
