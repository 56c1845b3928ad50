"""GRPO and RLOO against TRL on the same answers, and against themselves on other hardware."""

import pytest
import torch

from tests.rollouts import job, replay
from tests.support.children import without_xla
from tests.support.runs import column, facts, final_state, lines, pieces

TOOLS = {"max_completion_length": 150, "tools": [f"{job.HERE}:add"], "max_tool_calling_iterations": 2}
LOSSES = ("dapo", "grpo", "dr_grpo", "bnpo", "cispo")
CASES = {f"{loss}-{beta}": {"loss_type": loss, "beta": beta} for loss in LOSSES for beta in (0.0, 0.5)}
CASES |= {f"{loss}-tools": {"loss_type": loss, "beta": 0.5 * (loss == "grpo"), **TOOLS} for loss in LOSSES}
CASES |= {
    "environment": {
        "max_completion_length": 400,
        "environment_factory": f"{job.HERE}:Counter",
        "max_tool_calling_iterations": 2,
    },
    "off-policy": {"steps_per_generation": 2, "num_iterations": 2, "beta": 0.5, "epsilon": 0.01, "epsilon_high": 0.02}
    | {"temperature": 0.6, "top_p": 0.9, "mask_truncated_completions": True, "reward_weights": [2.0, 0.5]},
    "two-batches-a-step": {"gradient_accumulation_steps": 4, "steps_per_generation": 2, "scale_rewards": "batch"},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "num_iterations": 2, "epsilon": 0.003}
    | {"scale_rewards": False, "beta": 0.1, "use_bias_correction_kl": False},
    "cispo-off-policy": {"loss_type": "cispo", "num_iterations": 2, "epsilon_high": 1.01},
    "gdpo": {"multi_objective_aggregation": "normalize_then_sum", "delta": 1.02, "num_iterations": 2},
    "rloo": {"objective": "rloo", "beta": 0.05, "num_iterations": 2, "reward_clip_range": [-0.5, 0.8], "epsilon": 0.02},
    "rloo-normalised": {"objective": "rloo", "beta": 0.0, "normalize_advantages": True},
}
SHARED = ("reward", "reward_std", "rewards/checksum/mean", "rewards/brevity/std", "kl")
SHARED += ("completions/mean_length", "completions/clipped_ratio", "completions/max_terminated_length", "num_tokens")
SHARED += ("tools/call_frequency", "tools/failure_frequency", "rewards/Counter/mean")


@pytest.fixture(scope="module")
def trl():
    with without_xla() as child:
        yield lambda settings: child.submit(replay.by_trl, settings).result(timeout=600)


def calls_with_no_room(line, settings):
    """TRL runs those of an answer that has used all its tokens, and drops their results."""
    turns = [turn for turn in line["completion"] if turn["role"] == "assistant"]
    is_full = len(line["completion_ids"]) == settings["max_completion_length"]
    may_call = len(turns) <= settings.get("max_tool_calling_iterations", 0)
    return len(turns[-1].get("tool_calls") or ()) * (is_full and may_call)


@pytest.mark.slow(but=["off-policy"])
@pytest.mark.parametrize("case", CASES)
def test_ten_steps_have_trls_losses_and_gradients(case, grpo, cpu, trl, calling_policy, tuned_adapter):
    settings = grpo(max_steps=10, shuffle_dataset=False, **CASES[case])
    if "max_tool_calling_iterations" in settings:
        settings["model_name_or_path"] = calling_policy
    elif case in ("off-policy", "rloo", "grpo-0.5"):
        settings |= {"use_peft": True, "adapter_name_or_path": tuned_adapter}
    output = cpu(1).train(settings)
    history, tokens, moments = trl(settings)

    answers = job.completions(output)
    assert [(line["prompt_ids"], line["completion_ids"]) for line in answers] == tokens
    assert column(output) == pytest.approx([line["loss"] for line in history], abs=1e-4)
    assert column(output, "grad_norm") == pytest.approx([line["grad_norm"] for line in history], rel=1e-4)
    state = final_state(output)
    for name, wanted in moments.items():  # a weighted sum of the ten gradients
        assert (state[f"{name}/exp_avg"] - torch.tensor(wanted)).norm() < 1e-4 * torch.tensor(wanted).norm(), name
    is_on_policy = not settings.keys() & {"num_iterations", "steps_per_generation"}
    for ours, theirs in zip(lines(output), history, strict=True):
        if unrun := sum(calls_with_no_room(line, settings) for line in answers if line["step"] == ours["step"]):
            theirs["tools/call_frequency"] -= unrun / 16
            del theirs["tools/failure_frequency"]
        clipped = ["clip_ratio/low_mean", "clip_ratio/high_mean", "cispo_clip_ratio"]
        for name in theirs.keys() & {
            *SHARED,
            *clipped,
            *["entropy", "frac_reward_zero_std"] * (is_on_policy and case != "rloo-normalised"),
        }:
            assert ours[name] == pytest.approx(theirs[name], abs=2e-4), name
    if "num_iterations" in settings and case != "gdpo":
        assert max(column(output, "clip_ratio/region_mean") or column(output, "cispo_clip_ratio")) > 0
    if "max_tool_calling_iterations" in settings:
        assert max(column(output, "tools/failure_frequency")) > 0 and sum("tool_mask" in line for line in answers) > 20


MIXED = {"beta": 0.3, "num_iterations": 2, "temperature": 0.7, "max_steps": 4, "eval_fraction": 5, "eval_steps": 2}


@pytest.fixture(scope="module")
def on_one_process(grpo, cpu):
    return cpu(1).train(grpo(**MIXED))


def assert_same_run(output, expected):
    for name in ("step", "completion_ids", "reward"):
        assert [line[name] for line in job.completions(output)] == [line[name] for line in job.completions(expected)]
    for name in ("loss", "grad_norm", "kl", "entropy", "eval_reward"):
        assert column(output, name) == pytest.approx(column(expected, name), rel=2e-4, abs=1e-5), name
    assert max(column(output, "sampling/sampling_logp_difference/mean")) < 1e-5


@pytest.mark.slow(but=["xla-4-2"])
@pytest.mark.parametrize(
    ("backend", "devices", "accumulation"),
    [("cpu", 1, 8), ("cpu", 2, 1), ("cpu", 2, 4), ("xla", 4, 1), ("xla", 4, 2), ("xla", 8, 2)],
)
def test_the_curve_is_one_on_any_devices(backend, devices, accumulation, on_one_process, grpo, request):
    settings = grpo(devices, gradient_accumulation_steps=accumulation, **MIXED)
    output = request.getfixturevalue(backend)(devices).train(settings)
    assert_same_run(output, on_one_process)
    assert pieces(output, "up_proj") == {devices}
    if backend == "xla":
        graphs = [name.partition(" ")[0] for name in facts(output)["graphs"]]
        step = ["accumulate", "update"] if accumulation > 1 else ["train"]
        assert graphs == ["cache", "prompt", "copy", "decode", "score", *step]
        assert facts(output)["compilations"] <= len(graphs) + 1 and not facts(output)["cpu_fallbacks"]


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"xla_strategy": "fsdpv2"}, {"mesh": "context=2,tensor=2"}], ids=str)
def test_so_it_is_by_other_strategies(changes, on_one_process, grpo, xla):
    shards = 1 if "mesh" in changes else 4
    assert_same_run(xla(4).train(grpo(shards, **MIXED, **changes)), on_one_process)


@pytest.mark.slow
def test_so_it_is_by_the_classic_wrapper(on_one_process, grpo, classic):
    assert_same_run(classic.train(grpo(**MIXED, xla_strategy="classic")), on_one_process)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_tools_give_one_run_on_several_devices(backend, grpo, cpu, calling_policy, request):
    own = {"model_name_or_path": calling_policy, "environment_factory": f"{job.HERE}:Counter", "max_length": 1024}
    own |= {"max_completion_length": 150, "max_steps": 2, "per_device_train_batch_size": 8, "batch_is_global": True}
    output = request.getfixturevalue(backend)(2 if backend == "cpu" else 4).train(grpo(**own))
    assert_same_run(output, cpu(1).train(grpo(**own)))
    assert min(column(output, "tools/call_frequency")) > 0
