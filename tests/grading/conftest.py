import pytest

from tests.grading import job
from tests.support import tiny


@pytest.fixture(scope="session")
def graded(settings, tmp_path_factory):
    """Makes the settings of a small run whose evaluations answer 9 questions."""
    folder = tmp_path_factory.mktemp("graded")
    parts = {"dataset_name": job.records(0, 40), "eval_dataset_name": job.records(100, 109)}
    shared = {name: tiny.write_jsonl(folder / f"{name}.jsonl", records) for name, records in parts.items()}
    shared |= {"use_peft": True, "learning_rate": 2e-2, "eval_max_new_tokens": 8, "backend": "cpu"}

    def make(metric, devices=1, **changes):
        return settings(devices, **shared | {"metric_funcs": metric and [f"{job.HERE}:{metric}"]} | changes)

    return make
