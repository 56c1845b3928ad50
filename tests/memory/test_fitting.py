"""Choosing the micro-batch and the recomputation, and stepping down when memory runs out all the same."""

import contextlib
import io
import resource

import psutil
import pytest

from tests.backends.xla import inside
from tests.support import oracle, runs
from tests.support.children import Child, train
from xlatune import RunError, SFTConfig
from xlatune.memory.estimate import Estimate
from xlatune.memory.fitting import GIB, fit


def by_sequence(plan):
    """1 GiB, and for each row 4, 2 or 1."""
    return Estimate(GIB, 0, 0, 0, plan.batch_size * GIB * {False: 4, "mlp": 2, True: 1}[plan.remat], 0)


@pytest.mark.parametrize(
    ("given", "gib", "chosen"),
    [
        ({}, 28, (6, 2, False)),
        ({}, 27, (6, 2, "mlp")),
        ({}, 8, (6, 2, True)),
        ({}, 7, (3, 4, True)),
        ({}, 1, (1, 12, True)),
        ({}, None, (6, 2, True)),
        ({"device_memory_gib": 8}, 99, (6, 2, True)),
        ({"device_memory_gib": 99}, 8, (6, 2, True)),
        ({"gradient_checkpointing": False}, 12, (2, 6, False)),
        ({"auto_fit": False}, 1, (6, 2, True)),
    ],
)
def test_the_fastest_plan_that_fits_keeps_the_global_batch(given, gib, chosen):
    batch = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2}
    config = fit(
        SFTConfig(model_name_or_path="m", output_dir="o", **batch, **given), by_sequence, gib and gib * GIB
    ).config
    assert (config.per_device_train_batch_size, config.gradient_accumulation_steps, config.remat) == chosen


@pytest.mark.slow(but=["1-8-False"])
@pytest.mark.parametrize(("gib", "batch_size", "remat"), [(1, 8, False), (0.04, 8, "mlp"), (1e-6, 1, True)])
def test_every_plan_gives_the_same_curve(cpu, settings, gib, batch_size, remat):
    output = cpu(1).train(settings(device_memory_gib=gib, use_peft=True))
    plan = runs.facts(output)["pace"]
    assert list(plan.values()) == [batch_size, 8 // batch_size, remat]
    assert runs.column(output) == pytest.approx(runs.column(cpu(1).train(settings(use_peft=True))), abs=1e-5)


def train_in_little_memory(warm_up, settings):
    train(warm_up)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 3 * GIB, -1))
    with contextlib.redirect_stderr(io.StringIO()) as said:
        train(settings)
    return said.getvalue()


def test_a_run_that_runs_out_of_memory_starts_over_smaller(cpu, settings):
    """61 is prime, so the run goes from far too large to small, and never sits at the limit."""
    large = {"max_length": 2048, "per_device_train_batch_size": 61, "max_steps": 1, "data": "few"}
    child, plain = Child(1), {"backend": "cpu", "attention_kernel": "plain"}
    warm_up, given = settings(max_steps=1, **plain), settings(**large, **plain)
    said = child.call(train_in_little_memory, warm_up, given)
    child.close()

    assert "ran out of memory" in said and "Starting over" in said
    assert list(runs.facts(given["output_dir"])["pace"].values())[:2] == [1, 61]
    assert runs.column(given["output_dir"]) == pytest.approx(runs.column(cpu(1).train(settings(**large))), abs=1e-4)


def test_a_step_that_the_tpu_compiler_refuses_is_tried_again_smaller(xla, settings):
    given = xla(1).settings(settings(use_peft=True))
    xla(1).call(inside.train_with_one_refusal, given)
    batch_size, micro_batches, _ = runs.facts(given["output_dir"])["pace"].values()
    assert batch_size < 8 == batch_size * micro_batches
    assert runs.column(given["output_dir"]) == pytest.approx(
        runs.column(xla(1).train(settings(use_peft=True))), abs=1e-4
    )
    with pytest.raises(RunError, match="ran out of memory.*\n.*Lower max_length"):
        xla(1).call(inside.train_with_one_refusal, xla(1).settings(settings(auto_fit=False)))


@pytest.mark.parametrize(
    ("given", "gib", "chosen"),
    [
        ({}, 14, (False, True)),
        ({}, 13, (False, False)),
        ({"mesh": "fsdp=8"}, 99, (False, False)),
        ({}, 4, ("mlp", False)),
    ],
)
def test_the_base_is_unsharded_only_if_that_costs_no_checkpointing(given, gib, chosen):
    def estimator(plan):
        return by_sequence(plan)._replace(frozen_weights=GIB * (8 if plan.whole_base else 1))

    found = fit(SFTConfig(output_dir="o", per_device_train_batch_size=1, **given), estimator, gib * GIB, True)
    assert (found.config.remat, found.whole_base) == chosen


def test_a_base_that_fits_is_whole_on_each_device_and_its_adapter_is_sharded(xla, settings, chat_files):
    given = settings(4, "few", use_peft=True, lora_r=256, device_memory_gib=1, adam_epsilon=1e-5)
    sizes = xla(4).call(inside.watch, xla(4).settings(given))["sizes"]
    parts = {("lora_" in name, whole // shard) for name, (whole, shard) in sizes.items() if whole >= 2**15}
    assert parts == {(False, 1), (True, 4)}
    runs.assert_matches_oracle(given["output_dir"], oracle.train(given, chat_files["few"][1]))
