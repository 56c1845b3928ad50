import pytest

from xlatune import SFTConfig
from xlatune.training.schedule import Schedule

NEEDED = {"model_name_or_path": "m", "output_dir": "o"}


@pytest.mark.parametrize(
    ("changes", "rates"),
    [
        ({"warmup_steps": 2}, [0, 0.5, 1, 0.75, 0.5, 0.25]),
        ({"lr_scheduler_type": "cosine", "warmup_steps": 0.5}, [0, 1 / 3, 2 / 3, 1, 0.75, 0.25]),
        ({"lr_scheduler_type": "constant"}, [1] * 6),
    ],
)
def test_the_schedule(changes, rates):
    schedule = Schedule(SFTConfig(**NEEDED, learning_rate=1, num_train_epochs=1.5, eval_strategy="epoch", **changes), 4)
    steps = range(1, schedule.total + 1)
    assert [schedule.learning_rate(step) for step in steps] == pytest.approx(rates)
    assert [step for step in steps if schedule.evaluates(step)] == [4, 6]
