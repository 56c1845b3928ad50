"""The safe strategy gives the tuned one's results, and takes over when that fails."""

import pytest

from tests.backends.xla import inside
from tests.model.test_published_families import LONG, as_trained
from tests.support import oracle, runs
from tests.support.children import falling_back, train_until
from tests.support.commands import Command
from tests.support.partition import partitioned
from xlatune import RunError
from xlatune.plan import costs

SAFE = {"xla_strategy": "fsdpv2"}
METHODS = {
    "full": {},
    "lora": {"use_peft": True, "lora_dropout": 0.2},
    "qlora": {"use_peft": True, "load_in_4bit": True},
}
# Python imports this file by itself, in the worker too.
ABORT = """
import os, sys
if "xlatune.distributed.worker" in sys.orig_argv:
    import resource
    from xlatune.backends.xla.runtime import environment
    environment.prepare(None, 2)
    from xlatune.backends.xla.runtime import private
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    private.compile_graph = lambda *_: os.abort()
"""


@pytest.fixture(scope="module")
def tuned(xla, settings, chat_files):
    made = {}

    def run(method):
        given = settings(4, max_steps=4, eval_dataset_name=chat_files["held_out"][0], **METHODS[method])
        return made.get(method) or made.setdefault(method, xla(4).train(given))

    return run


@pytest.mark.parametrize(
    ("method", "devices", "layout"),
    [
        ("full", 4, {}),
        ("lora", 4, {"gradient_accumulation_steps": 2, "gradient_checkpointing": "mlp"}),
        ("qlora", 4, {"gradient_checkpointing": False}),
        ("full", 8, {"mesh": "data=2,fsdp=4"}),
        ("lora", 8, {}),
        ("qlora", 8, {"mesh": "fsdp=4,context=2", "per_device_train_batch_size": 2}),
    ],
)
@pytest.mark.slow(but=["full-4-layout0"])
def test_it_gives_the_tuned_curve_sharded(xla, settings, chat_files, tuned, method, devices, layout):
    given = settings(
        devices, max_steps=4, eval_dataset_name=chat_files["held_out"][0], **METHODS[method] | SAFE | layout
    )
    seen, output = xla(devices).call(inside.watch, xla(devices).settings(given)), given["output_dir"]
    for name in ("loss", "grad_norm", "eval_loss"):
        assert runs.column(output, name) == pytest.approx(runs.column(tuned(method), name), abs=1e-4)
    ways = devices // runs.facts(output)["mesh"]["data"]
    assert {whole // shard for whole, shard in seen["sizes"].values() if whole >= 2**15} == {ways}
    assert seen["compilations"][1] == seen["compilations"][3]
    assert seen["fallbacks"] == []


def test_it_matches_transformers_with_no_private_call(xla, settings, chat_files):
    given = xla(4).settings(settings(4, "few", adam_epsilon=1e-5, weight_decay=0.1, **SAFE))
    xla(4).call(inside.without_private_calls, given)
    runs.assert_matches_oracle(given["output_dir"], oracle.train(given, chat_files["few"][1]))


@pytest.mark.parametrize(("name", "strategy"), [("gemma4", "fsdpv2"), ("qwen3.5-moe", "fsdpv2"), ("gemma4", "classic")])
@pytest.mark.slow
def test_shared_keys_experts_and_recurrences_keep_their_gradients(
    xla, classic, settings, chat_files, miniature, name, strategy
):
    child, shared = classic if strategy == "classic" else xla(4), {"model_name_or_path": miniature(name), **LONG}
    expected = oracle.train(settings(**shared), chat_files["long"][1], as_trained(miniature(name), name))
    output = child.train(settings(per_device_train_batch_size=4 // child.devices, xla_strategy=strategy, **shared))
    runs.assert_matches_oracle(output, expected, 1e-3, has_buffers=True)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["loop", "plain"])
def test_experts_stay_in_place_unless_a_private_call_fails(xla, settings, chat_files, miniature, kernel):
    shared = {"model_name_or_path": miniature("qwen3-moe"), **LONG, "max_steps": 3}
    expected = oracle.train(settings(**shared), chat_files["long"][1], as_trained(miniature("qwen3-moe"), "qwen3-moe"))
    given = xla(4).settings(settings(per_device_train_batch_size=1, mesh="expert=4", **SAFE | shared))
    if kernel == "loop":
        seen = xla(4).call(inside.watch, given)
        assert seen["compilations"][1] == seen["compilations"][2]
    else:
        xla(4).call(falling_back, inside.without_private_calls, given)
    assert runs.facts(given["output_dir"])["experts_kernel"] == kernel
    runs.assert_matches_oracle(given["output_dir"], expected, 1e-3, has_buffers=True)


@pytest.mark.slow
def test_a_run_moves_between_the_two(xla, settings, tuned):
    given = xla(4).settings(settings(4, max_steps=4, **METHODS["lora"]))
    xla(4).call(train_until, given, 1)
    xla(4).call(train_until, given | SAFE, 3)
    assert runs.column(xla(4).train(given)) == pytest.approx(runs.column(tuned("lora")), abs=1e-4)


@pytest.mark.slow(but=["from_shards-error0"])
@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("from_shards", AttributeError("it has moved")),
        ("compile_graph", ValueError("RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem.")),
    ],
)
def test_a_fault_in_the_tuned_step_ends_in_a_finished_run(xla, settings, tuned, call, error):
    given = xla(4).settings(settings(4, max_steps=4))
    said = xla(4).call(falling_back, inside.with_a_fault, given, call, error)
    assert str(error).rstrip(".") in said and "Going on with xla_strategy=fsdpv2" in said
    assert runs.column(given["output_dir"]) == pytest.approx(runs.column(tuned("full")), abs=1e-4)
    assert [runs.facts(given["output_dir"])[key] for key in ("finished", "xla_strategy")] == [True, "fsdpv2"]


def test_int8_is_not_given_up_in_silence(xla, settings):
    given = xla(4).settings(settings(4, matmul_precision="int8"))
    with pytest.raises(RunError, match="has no int8"):
        xla(4).call(falling_back, inside.with_a_fault, given, "from_shards", KeyError)


@pytest.mark.slow
def test_the_command_outlives_a_compiler_that_aborts(settings, tuned, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ABORT)
    given = settings(2, max_steps=4, backend="xla", num_devices=2)
    command = Command(given, PYTHONPATH=str(tmp_path))
    assert command.finish(300) == 0, command.output
    assert "its process ended with signal SIGABRT" in command.output
    assert runs.column(given["output_dir"]) == pytest.approx(runs.column(tuned("full")), abs=1e-4)


def test_as_traced_for_a_v5e_8_each_chip_does_an_eighth_of_the_matmuls(tiny_model):
    def rows(tpu):
        words = f"plan --model_name_or_path {tiny_model} --tpu {tpu} --max_length 128 --xla_strategy fsdpv2 --json"
        _, text = partitioned([*words.split(), "--per_device_train_batch_size", "3", "--mesh", "data=2,fsdp=4"])
        return text

    text = rows("v5e-8")
    assert costs.read(text).collectives["all-gather"] > 0
    dots = [line for line in text.splitlines() if " dot(" in line]
    assert any("[3,128," in line for line in dots)
    assert not any(f"[{sequences},128," in line for line in dots for sequences in (6, 12, 24))


@pytest.mark.slow
def test_work_that_is_pending_does_not_make_the_step_compile_twice(xla, settings):
    seen = xla(4).call(inside.watch_after_other_work, xla(4).settings(settings(4, **SAFE)))
    assert seen["compilations"][1] == seen["compilations"][2] and seen["pending"] == [1, 2, 3]
