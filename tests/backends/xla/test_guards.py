"""Faults that a plain CPU run would not show."""

import datetime
import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.backends.xla import inside
from tests.support import any_model, runs, tiny
from tests.support.children import Child, falling_back
from tests.support.compiler import needs_libtpu
from xlatune import RunError, UserError
from xlatune.backends.hardware import Tpu
from xlatune.backends.xla.runtime import environment, libtpu_build


def test_stray_variables_change_nothing_and_accelerate_is_never_started(xla, settings):
    clean = xla(1).train(settings())
    child = Child(1, ACCELERATE_USE_FSDP="true", XLA_USE_BF16="1", XLA_DOWNCAST_BF16="1")
    given = settings()
    child.call(inside.train_without_accelerate, child.settings(given))
    child.close()
    assert runs.column(given["output_dir"]) == runs.column(clean)
    weights = [Path(folder, "model.safetensors").read_bytes() for folder in (clean, given["output_dir"])]
    assert weights[0] == weights[1]


def test_a_runtime_that_started_in_bf16_asks_for_a_restart(settings):
    child = Child(1)
    with pytest.raises(UserError, match="XLA_USE_BF16.*Restart"):
        child.call(inside.train_after_xla_started_in_bf16, child.settings(settings()))
    child.close()


def test_gather_and_scatter_are_right_as_they_are_lowered_for_a_tpu(xla, settings):
    """With fewer rows of indices than of values, and with an index that repeats."""
    values, index = [[1.0, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]], [[3, 3, 0], [1, 0, 1], [2, 2, 2]]
    found = xla(1).call(
        inside.with_tpu_lowering, inside.gathered_and_scattered, xla(1).settings(settings()), values, index
    )
    assert found == [[[4, 4, 1], [6, 5, 6]], [[7, 2, 3, 7], [7, 7, 7, 8], [9, 10, 7, 12]]]


def test_a_wrong_kernel_is_dropped(xla, settings):
    given = settings(attention_kernel="splash")
    said = xla(1).call(inside.train_with_leaking_splash, xla(1).settings(given))
    assert "splash attention kernel is off by" in said
    assert runs.facts(given["output_dir"])["attention_kernel"] == "plain"
    assert runs.column(given["output_dir"]) == runs.column(xla(1).train(settings()))


@pytest.mark.slow
def test_the_splash_kernel_passes_its_check_in_bf16_and_the_run_stays_close(xla, settings):
    output = xla(1).train(settings(attention_kernel="splash", dtype="bfloat16", max_steps=2))
    assert runs.facts(output)["attention_kernel"] == "splash"
    assert runs.column(output) == pytest.approx(runs.column(xla(1).train(settings()))[:2], abs=0.05)
    assert {str(tensor.dtype) for tensor in runs.final_state(output).values()} == {"torch.float32"}
    assert json.loads(Path(output, "config.json").read_text())["dtype"] == "bfloat16"


def test_a_loss_that_is_not_finite_stops_the_run_and_saves_nothing(xla, settings, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["model.norm.weight"][3] = float("nan")
    save_file(weights, model / "model.safetensors")
    given = settings(model_name_or_path=str(model), logging_steps=3)
    with pytest.raises(RunError, match="not finite at step 1"):
        xla(1).call(falling_back, inside.train, xla(1).settings(given))
    assert list(Path(given["output_dir"]).rglob("*.safetensors")) == []


def test_a_model_that_reads_values_in_its_forward_pass_is_refused(xla, settings, tmp_path):
    given = xla(1).settings(settings(model_name_or_path=any_model.model(tmp_path, "jetmoe")))
    with pytest.raises(UserError, match=r"values that it reads from the device.*modeling_jetmoe.py, line \d+: "):
        xla(1).call(falling_back, inside.train, given)


@pytest.mark.parametrize("strategy", ["spmd", "fsdpv2"])
def test_rotary_frequencies_that_grow_during_a_run_are_refused(xla, settings, tmp_path, strategy):
    model = tiny.model(
        tmp_path, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}, max_position_embeddings=64
    )
    with pytest.raises(UserError, match="Set max_length to 64 or less"):
        xla(1).train(settings(model_name_or_path=model, xla_strategy=strategy))


def test_the_device_count_cannot_change_in_a_process(xla, settings):
    xla(1).train(settings())
    with pytest.raises(UserError, match="num_devices is 2, but XLA has 1.*Restart"):
        xla(1).call(inside.train, settings(2, backend="xla", num_devices=2))


@pytest.mark.parametrize("tpu", [None, Tpu("v5e", 8)])
def test_jax_is_held_to_the_cpu_and_the_metadata_server_is_asked_only_on_a_tpu(tpu):
    variables = {"JAX_PLATFORMS": "tpu", "XLA_USE_BF16": "1", "PJRT_DEVICE": "CUDA"}
    environment.prepare(tpu, 4, environ=variables)
    assert variables["JAX_PLATFORMS"] == "cpu"
    assert "XLA_USE_BF16" not in variables
    assert variables["PJRT_DEVICE"] == ("TPU" if tpu else "CPU")
    assert variables.get("TPU_SKIP_MDS_QUERY") == (None if tpu else "1")


@needs_libtpu
def test_libtpu_is_dated_without_being_loaded():
    assert datetime.date(2025, 7, 27) <= libtpu_build.code_date() < datetime.date(2025, 8, 14)  # Mosaic version 7
    assert "libtpu.so" not in Path("/proc/self/maps").read_text()


def test_the_private_names_of_torch_xla_exist(xla):
    used, missing = xla(1).call(inside.missing_private_names)
    assert used > 10
    assert missing == []
