"""A run that is killed, interrupted or failed by a reward goes on to the bits of an unbroken one."""

import functools
import itertools
import os
import signal
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.rollouts import job
from tests.support import tiny
from tests.support.children import WARM, train, train_until
from tests.support.commands import Command
from tests.support.runs import column, facts, final_state
from xlatune import UserError

# A batch is trained on for four steps, so most checkpoints lie inside one.
STALE = {"num_iterations": 2, "steps_per_generation": 2, "beta": 0.1, "max_steps": 14, "save_steps": 1}
FAILING = {"reward_funcs": [f"{job.HERE}:failing", f"{job.HERE}:failing_later"], "max_steps": 4, "reward_timeout": 0.3}
FAILING |= {"shuffle_dataset": False}


def assert_same_bits(output, expected):
    assert job.completions(output) == job.completions(expected)
    for name in ("step", "loss", "grad_norm", "reward", "kl", "num_tokens", "eval_reward"):
        assert column(output, name) == column(expected, name), name
    state = final_state(output)
    assert [name for name, wanted in final_state(expected).items() if not state[name].equal(wanted)] == []
    assert facts(output)["sample_groups"] == facts(expected)["sample_groups"]


@pytest.fixture(scope="module")
def unbroken(grpo, cpu):
    return functools.cache(lambda name: cpu(1).train(grpo(**{"stale": STALE, "failing": FAILING}[name])))


def _killed(settings, phase):
    """In the second batch of this attempt, or in its third step."""
    from xlatune.generation.chooser import Chooser
    from xlatune.objectives.policy import Policy
    from xlatune.rollouts.rewards import Rewards

    places = {
        "sampling": (Chooser, "__call__", 16),
        "rewarding": (Rewards, "score", 1),
        "training": (Policy, "sums", 2),
    }
    (owner, name, at), calls = places[phase], itertools.count()
    real = getattr(owner, name)

    def counted(*args, **kwargs):
        return os.kill(os.getpid(), signal.SIGKILL) if next(calls) == at else real(*args, **kwargs)

    with patch.object(owner, name, counted):
        train(settings)


def test_killed_while_training_sampling_and_rewarding(grpo, unbroken):
    settings, saved = grpo(**STALE, backend="cpu"), []
    for phase in ("training", "rewarding", "sampling"):
        (process := WARM.Process(target=_killed, args=(settings, phase))).start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        saved.append(max(int(path.name[11:]) for path in Path(settings["output_dir"]).glob("checkpoint-*")))
    assert saved == sorted(saved) and 0 < saved[0] < saved[-1] < 14
    train(settings)
    assert_same_bits(settings["output_dir"], unbroken("stale"))


@pytest.mark.slow
def test_a_stop_inside_a_batch_goes_on_on_other_devices(grpo, unbroken, xla, cpu):
    settings = grpo(4, **STALE)
    xla(4).call(train_until, xla(4).settings(settings), 6)
    output = cpu(2).train(settings | {"per_device_train_batch_size": 8})
    assert job.column(output, "completion_ids") == job.column(unbroken("stale"), "completion_ids")
    assert column(output, "grad_norm") == pytest.approx(column(unbroken("stale"), "grad_norm"), rel=1e-3)


@pytest.mark.slow
def test_environments_and_dropout_resume_to_the_same_bits(grpo, cpu, calling_policy):
    own = {"model_name_or_path": calling_policy, "environment_factory": job.Counter, "max_completion_length": 150}
    own |= {"use_peft": True, "lora_dropout": 0.2, "num_iterations": 2, "max_steps": 4, "eval_fraction": 3}
    train_until(settings := grpo(backend="cpu", **own), 1)
    assert_same_bits(cpu(1).train(settings), cpu(1).train(grpo(**own)))


RECORD = r"prompts.jsonl, record 12, whose answer ends in"
HANGS = r"did not return within reward_timeout, 0.3 s \(job.py, line \d+\), for .*"


@pytest.mark.slow(but=["backtracks"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        pytest.param(fault, message, id=fault)
        for fault, message in {
            "raises": rf"failing raised KeyError: 'gold' \(job.py, line \d+\), for .*{RECORD}",
            **dict.fromkeys(("sleeps", "backtracks", "swallows"), f"failing {HANGS}{RECORD}"),
            "nan": f"failing gave nan for .*{RECORD}",
            "text": f"failing gave '1' for .*{RECORD}",
            "short": "failing returned 15 rewards for the 16 answers in the batch of .*record 9",
            "async": "failing_later did not return within reward_timeout, 0.3 s, for .*record 9",
        }.items()
    ],
)
def test_a_failing_reward_is_named_with_its_record_and_loses_no_step(grpo, cpu, unbroken, fault, message):
    settings = grpo(**FAILING)
    settings["reward_funcs"] = FAILING["reward_funcs"][: 1 + (fault == "async")]
    with patch.dict(os.environ, FAULT=fault), pytest.raises(UserError, match=message):
        cpu(1).train(settings)
    assert Path(settings["output_dir"], "checkpoint-2/checkpoint.json").exists()
    assert column(cpu(1).train(settings), "grad_norm") == column(unbroken("failing"), "grad_norm")


@pytest.mark.slow
def test_every_process_stops_with_it(grpo):
    settings = grpo(2, backend="cpu", num_devices=2, **FAILING | {"reward_funcs": f"{job.HERE}:failing"})
    command = Command(settings, ("xlatune", settings.pop("objective")), FAULT="raises")
    assert command.finish() == 2 and command.output.count("failing raised KeyError") == 1
    assert Path(settings["output_dir"], "checkpoint-2/checkpoint.json").exists()


def test_a_reward_that_was_mended_goes_on_with_a_warning_and_another_is_refused(grpo, cpu, tmp_path, capsys):
    code = "def length(completion_ids, trainer_state, **_):\n    return [len(ids) / {} for ids in completion_ids]"
    (file := tmp_path / "rewards.py").write_text(code.format("(1 - trainer_state.global_step)"))
    settings = grpo(reward_funcs=[f"{file}:length"], max_steps=2)
    with pytest.raises(UserError, match=r"ZeroDivisionError.*rewards.py, line 2"):
        cpu(1).train(settings)
    file.write_text(code.format(1))
    with pytest.raises(UserError, match="reward_funcs"):
        cpu(1).train(settings | {"reward_funcs": [job.constant]})
    assert column(cpu(1).train(settings), "step") == [1, 2]
    assert "length" in capsys.readouterr().err.rpartition("warning: ")[2]


@pytest.mark.slow
def test_a_run_in_an_object_store_keeps_its_answers_across_a_stop(grpo, cpu, unbroken):
    from upath import UPath

    train_until(settings := grpo(backend="cpu", output_dir="memory://grpo/run", **STALE), 3)
    cpu(1).train(settings)
    wanted = Path(unbroken("stale"), "completions.jsonl").read_bytes()
    assert UPath("memory://grpo/run/completions.jsonl").read_bytes() == wanted


@pytest.mark.slow
def test_a_stream_resumes_along_its_curve(grpo, cpu, tmp_path):
    from datasets import load_dataset

    path = tiny.write_jsonl(tmp_path / "prompts.jsonl", job.records(40))
    stream = load_dataset("json", data_files=path, split="train", streaming=True, cache_dir=str(tmp_path))
    first, second = (grpo(backend="cpu", dataset_name=None) for _ in range(2))
    train_until(first, 1, train_dataset=stream)
    for settings in (first, second):
        train(settings, train_dataset=stream)
    assert_same_bits(first["output_dir"], second["output_dir"])
