"""A sweep's trials, against the same runs alone."""

import json
import random
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from tests.checkpoint.test_resume import result_bytes
from tests.classification import job as labelled
from tests.classification.conftest import classify  # noqa: F401
from tests.evaluation.conftest import printed, refusal
from tests.rollouts.conftest import grpo, policy  # noqa: F401
from tests.support import kills, preferences, runs, tiny
from tests.support.children import WARM, config_of, train
from xlatune import RunError, UserError
from xlatune.backends.eager import EagerBackend
from xlatune.config.criterion import Criterion
from xlatune.sweep.ranking import Leader, criterion_for

RATES = [1e-4, 3e-2, 3e-3, 1e-3]
OWN = {"use_peft": True, "lora_dropout": 0.1, "backend": "cpu"}


def record_of(output):
    return json.loads(Path(output, "sweep.json").read_text())


def states(output):
    return [one["state"] for one in record_of(output)["trials"]]


def assert_each_is_as_alone(output, settings, train_alone):
    for one in record_of(output)["trials"]:
        own = settings | one["settings"] | {"sweep": None, "output_dir": f"{output}-{one['name']}"}
        folders = f"{output}/{one['name']}", train_alone(own)
        torch.testing.assert_close(*map(runs.final_state, folders), atol=0, rtol=0)
        assert result_bytes(folders[0]) == result_bytes(folders[1])


def counted(settings):
    """How often the model is loaded."""
    with patch.object(EagerBackend, "load", side_effect=EagerBackend.load, autospec=True) as load:
        train(settings | {"backend": "cpu"})
    return load.call_count


@pytest.fixture(scope="module")
def swept(settings, chat_files):
    def make(**changes):
        own = {"sweep": {"learning_rate": RATES}, "eval_dataset_name": chat_files["held_out"][0]}
        return settings(**OWN | own | changes)

    return make


@pytest.fixture(scope="module")
def unbroken(swept):
    return train(swept(max_steps=6, save_steps=2))


@pytest.mark.slow(but=["rates"])
@pytest.mark.parametrize("case", ["rates", "decay", "beta", "fsdpv2", "clipping"])
def test_on_xla_the_trials_compile_once_and_have_their_own_bits(case, settings, new_xla, tmp_path):
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", preferences.pairs(24))
    grid, changes = {
        "rates": ({"learning_rate": RATES}, {}),
        "decay": ({"weight_decay": [0, 0.5], "seed": [1, 2]}, {"packing": False, "gradient_accumulation_steps": 2}),
        "beta": ({"beta": [0.1, 0.5]}, {"objective": "dpo", "dataset_name": pairs}),
        "fsdpv2": ({"seed": [1, 2]}, {"xla_strategy": "fsdpv2", "packing": False}),
        "clipping": ({"max_grad_norm": [1, 0.01]}, {}),
    }[case]
    output = new_xla(4).train(given := settings(4, sweep=grid, **OWN | changes))
    counts = {runs.facts(folder)["compilations"] for folder in Path(output).glob("trial-*")}
    assert len(counts) == 1 + (case == "clipping")
    assert_each_is_as_alone(output, given, new_xla(4).train)


@pytest.mark.slow(but=["beta"])
@pytest.mark.parametrize(
    "case", ["tensors", "constants", "ranks", "beta", "reference", "grpo", "classify", "processes"]
)
def test_the_trials_share_what_they_can(case, settings, grpo, classify, cpu, tiny_model, tmp_path):  # noqa: F811
    dpo = {"objective": "dpo", "dataset_name": tiny.write_jsonl(tmp_path / "pairs.jsonl", preferences.pairs(24))}
    given, grid, loads = {
        "tensors": (settings(**OWN), {"weight_decay": [0, 0.5], "seed": [1, 2]}, 1),
        "constants": (settings(), {"adam_beta2": [0.9, 0.99], "max_grad_norm": [1, 0.01]}, 1),
        "ranks": (settings(**OWN), {"warmup_ratio": [0, 0.5], "lora_r": [2, 4]}, 2),
        "beta": (settings(**dpo), {"beta": [0.1, 0.5]}, 1),
        "reference": (settings(ref_model_name_or_path=tiny_model, **dpo), {"beta": [0.1, 0.5], "seed": [1, 2]}, 8),
        "grpo": (grpo(), {"beta": [0, 0.1, 0.5]}, 2),
        "classify": (
            classify(eval_fraction=0.25, metric_for_best_model="accuracy"),
            {"class_weights": [None, {"cat": 3}]},
            1,
        ),
        "processes": (settings(2, **OWN), {"seed": [1, 2], "lora_r": [2, 4]}, None),
    }[case]
    if loads:
        assert counted(given | {"sweep": grid}) == loads
    else:
        cpu(2).train(given | {"sweep": grid})
    assert_each_is_as_alone(given["output_dir"], given, cpu(1 if loads else 2).train)


def test_it_names_the_winner_and_is_no_model_itself(unbroken, capsys):
    output = unbroken.output_dir
    losses = [runs.column(f"{output}/trial-{number}", "eval_loss")[-1] for number in (1, 2, 3, 4)]
    assert [one["figure"] for one in record_of(output)["trials"]] == losses
    assert unbroken.winner == f"{output}/trial-{1 + losses.index(min(losses))}" and unbroken.eval_loss == min(losses)
    assert f"Give its winner, {unbroken.winner}" in refusal(capsys, "export", output, "--output_dir", f"{output}-x")
    compared = json.loads(printed("compare", output, "--json"))["models"]
    assert [one["loss"] for one in compared] == pytest.approx(sorted(losses), abs=1e-5)


def test_one_that_is_killed_in_its_third_trial_ends_as_an_unbroken_one(unbroken, swept):
    given = swept(max_steps=6, save_steps=2, overwrite_output_dir=True)
    (process := WARM.Process(target=train, args=(given,))).start()
    kills.wait(Path(output := given["output_dir"], "trial-3/checkpoint-2").exists, process)
    process.kill()
    process.join()
    assert states(output) == ["finished", "finished", "running", "waiting"]
    first = Path(output, "trial-1/adapter_model.safetensors").stat().st_mtime_ns
    train(given)
    assert record_of(output) == record_of(unbroken.output_dir)
    assert Path(output, "trial-1/adapter_model.safetensors").stat().st_mtime_ns == first
    for name in ("trial-3", "trial-4"):
        assert result_bytes(f"{output}/{name}") == result_bytes(f"{unbroken.output_dir}/{name}")


def test_it_keeps_to_its_time_and_its_grid_can_grow(swept):
    given = swept(max_steps=2, max_minutes=1e-6, sweep={"learning_rate": RATES[2:]})
    seen = [(train(given).stopped_for, *states(given["output_dir"])) for _ in range(3)]
    assert seen == [
        ("max_minutes", *own) for own in (["stopped", "waiting"], ["finished", "waiting"], ["finished", "stopped"])
    ]
    train(given := given | {"max_minutes": None, "sweep": {"learning_rate": RATES[1:]}})
    assert [one["name"] for one in record_of(given["output_dir"])["trials"]] == ["trial-3", "trial-1", "trial-2"]
    assert counted(given) == 0
    with pytest.raises(UserError, match="lora_r was 16 and is now 4"):
        train(given | {"lora_r": 4})
    assert record_of(given["output_dir"])["finished"]


@pytest.mark.slow(but=["cpu"])
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_a_trial_that_diverges_leaves_the_others_as_they_would_be(backend, settings, request):
    devices, own = 4 if backend == "xla" else 1, {"max_steps": 4, "gradient_accumulation_steps": 2}
    train_on = request.getfixturevalue(backend)(devices).train
    output = train_on(given := settings(devices, sweep={"learning_rate": [1e30, 1e-3]}, **own))
    assert states(output) == ["diverged", "finished"]
    assert result_bytes(f"{output}/trial-2") == result_bytes(train_on(settings(devices, **own)))
    assert backend == "xla" or counted(given) == 0
    with pytest.raises(RunError, match="no winner"):
        train(settings(sweep={"learning_rate": [1e30]}, backend="cpu"))


def test_a_trial_that_is_clearly_behind_is_dropped_and_can_go_on(swept):
    given = swept(max_steps=6, eval_steps=1, sweep={"learning_rate": [3e-2, 1e-5, 2.9e-2]}, sweep_prune=True)
    output = train(given).output_dir
    assert states(output) == ["finished", "dropped", "finished"] and runs.facts(f"{output}/trial-2")["step"] < 4
    assert counted(given) == 0
    assert states(train(given | {"sweep_prune": False}).output_dir) == ["finished"] * 3


def test_noise_alone_drops_no_trial():
    rng = random.Random(0)

    def history():
        return [{"step": step, "eval_loss": 1 + 1 / step + rng.gauss(0, 0.03)} for step in range(1, 11)]

    for leader, other in ((Leader(Criterion("loss", 1), history(), 10), history()) for _ in range(100)):
        assert not any(leader.is_far_ahead_of(other[:count], 10) for count in range(11))
        assert leader.is_far_ahead_of([line | {"eval_loss": 2} for line in other[:4]], 10)


def test_values_of_beta_are_not_ranked_by_their_losses(swept, tmp_path):
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", preferences.pairs(40))
    own = {"objective": "dpo", "dataset_name": pairs, "eval_dataset_name": None, "eval_fraction": 0.3}
    record = record_of(output := train(swept(sweep={"beta": [0.1, 0.5]}, **own)).output_dir)
    assert record["trials"][1]["figure"] == runs.column(f"{output}/trial-2", "eval_rewards/accuracies")[-1]


@pytest.mark.slow
def test_folds_are_ranked_out_of_fold(classify):  # noqa: F811
    given = classify(labelled.records(30), folds=2, sweep={"learning_rate": [1e-5, 1e-2]}, **OWN)
    assert counted(given) == 1
    scores = [json.loads(path.read_text()) for path in sorted(Path(given["output_dir"]).glob("*/folds.json"))]
    assert [one["figure"] for one in record_of(given["output_dir"])["trials"]] == [
        one["out_of_fold"]["log_loss"] for one in scores
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sweep": {"learning_rat": [1]}}, "Did you mean learning_rate"),
        ({"sweep": {"learning_rate": 1e-3}}, "needs a list"),
        ({"sweep": {"learning_rate": [1e-3, "1e-3"]}}, "the same run"),
        ({"sweep": {"learning_rate": [1e-3, -1]}}, "-1.* cannot run: learning_rate must be at least 0"),
        ({"sweep": {"backend": ["cpu", "xla"]}}, "cannot be swept"),
        ({"sweep": {"seed": list(range(10**3)), "lora_r": list(range(10**3))}}, "1,000,000 trials"),
        ({"sweep": {}}, "sweep is empty"),
        ({"sweep_prune": True}, "Set eval_steps"),
        ({"push_to_hub": True}, "for one model"),
    ],
)
def test_a_grid_that_cannot_run_is_refused_before_its_first_trial(changes, message, swept):
    with pytest.raises(UserError, match=message):
        config_of(swept(**changes)).with_model()


def test_trials_of_other_seeds_are_judged_on_the_same_examples(settings):
    def held_out(folder):
        return runs.facts(folder)["fingerprints"]["eval_data"]

    own = OWN | {"eval_fraction": 0.2, "max_steps": 1}
    output = train(settings(sweep={"seed": [1, 2]}, **own)).output_dir
    usual, other = (held_out(train(settings(seed=seed, **own)).output_dir) for seed in (42, 2))
    assert held_out(f"{output}/trial-1") == held_out(f"{output}/trial-2") == usual != other


@pytest.mark.parametrize(
    ("grid", "message", "remedy"),
    [
        ({"max_examples": [20, 40]}, "eval_dataset_name", {"eval_dataset_name": "a", "metric_for_best_model": "loss"}),
        ({"assistant_only_loss": [True, False]}, "Name a metric", {"metric_for_best_model": "exact_match"}),
    ],
)
def test_trials_whose_figures_cannot_be_compared_are_refused(settings, grid, message, remedy):
    with pytest.raises(UserError, match=message):
        train(given := settings(sweep=grid, eval_fraction=0.2, **OWN))
    assert not Path(given["output_dir"]).exists()
    config = config_of(given | {"eval_fraction": None if "eval_dataset_name" in remedy else 0.2} | remedy)
    assert criterion_for(config, {*grid}).name == remedy["metric_for_best_model"]
