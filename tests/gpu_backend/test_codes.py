"""4-bit codes on several devices, over gloo, with a fused copy that treats floats as CUDA's does."""

import gc
import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from gpu_backend.backend import FsdpBackend
from tests.gpu_backend.test_parity import EXACT, in_4bit
from tests.support import oracle, runs, tiny
from tests.support.children import train
from xlatune.errors import RunError, UserError
from xlatune.model.quantization.four_bit import FourBitLinear
from xlatune.result import TrainResult
from xlatune.training.run import run

LAYERS = 5  # more than there are buffers
QLORA = {"use_peft": True, "load_in_4bit": True, "backend": "cpu"}
GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    """Its MLP's sizes divide neither into blocks nor among devices."""
    return tiny.model(tmp_path_factory.mktemp("deep"), num_hidden_layers=LAYERS, hidden_size=64, intermediate_size=131)


def copy_as_cuda_does(targets, sources, non_blocking=False):
    """Floats go through fp32, and every NaN comes out as the same one."""
    for target, source in zip(targets, sources, strict=True):
        if source.is_floating_point():
            source = torch.where(source.isnan(), torch.nan, source.float())
        target.copy_(source)


def live_bytes():
    tensors = [found for found in gc.get_objects() if type(found) in (torch.Tensor, torch.nn.Parameter)]
    stores = [t.untyped_storage() for t in tensors if t.dtype == torch.uint8 and not torch._is_functional_tensor(t)]
    return {store.data_ptr(): store.nbytes() for store in stores if store.device.type != "meta"}


def train_watched(settings):
    """What this process held after loading, how it gathered in its last step, and what its matmuls were given."""
    load, step, expand, gather = FsdpBackend.load, FsdpBackend.train_step, FourBitLinear.expand, getattr(dist, GATHER)
    seen, gathers = {"types": set()}, []

    def loading(self, job):
        gc.collect()
        before = live_bytes()
        load(self, job)
        job.meta_model._four_bit._last = None
        gc.collect()
        seen["held"] = sum(size for place, size in live_bytes().items() if place not in before)
        seen["whole"] = sum(weight.nbytes for weight in job.meta_model.weights if weight.is_packed)

    def stepping(self, *args):
        gathers.clear()
        ticket = step(self, *args)
        seen["gathers"] = list(gathers)
        return ticket

    def gathering(*args, **kwargs):
        whole = args[0] if args else kwargs["output_tensor"]
        if whole.dtype == torch.uint8:
            gathers.append(kwargs["async_op"])
        return gather(*args, **kwargs)

    def expanding(self, codes, scales, dtype):
        if codes is self.codes:
            seen["types"] |= {codes.dtype, scales.dtype}
        return expand(self, codes, scales, dtype)

    with ExitStack() as patches:
        patches.enter_context(patch.multiple(FsdpBackend, load=loading, train_step=stepping))
        patches.enter_context(patch.object(dist, GATHER, gathering))
        if settings["backend"] == "cpu":
            patches.enter_context(patch("torch._foreach_copy_", copy_as_cuda_does))
        if not settings.get("torch_compile"):
            patches.enter_context(patch.object(FourBitLinear, "expand", expanding))
        train(settings)
    return seen


def assert_sharded(everyones, shards):
    for seen in everyones:
        assert seen["types"] <= {torch.uint8}
        # Its own part, and room for two layers.
        assert seen["held"] == pytest.approx(seen["whole"] * (1 / shards + 2 / LAYERS), rel=0.1)
        # At most one a layer each way, and all in the background.
        assert LAYERS < len(seen["gathers"]) <= 2 * LAYERS
        assert all(seen["gathers"])


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": "bfloat16", "gradient_checkpointing": False},
        {"dtype": "float16", "gradient_checkpointing": "mlp", "use_dora": True},
    ],
)
def test_two_devices_compute_with_the_stored_codes_in_16_bits(cpu, settings, deep_model, changes):
    shared = {"model_name_or_path": deep_model, "max_steps": 1, "max_length": 64, **QLORA, **changes}
    one, two = (settings(devices, per_device_train_batch_size=2 // devices, **shared) for devices in (1, 2))
    seen = cpu(2).call(train_watched, two)
    train(one)
    for name in ("loss", "grad_norm"):
        assert runs.column(two["output_dir"], name) == pytest.approx(runs.column(one["output_dir"], name), rel=2e-3)
    assert_sharded(seen, shards=2)


@pytest.mark.parametrize(("mesh", "shards"), [("fsdp=4", 4), ("data=2,fsdp=2", 2)])
@pytest.mark.slow
def test_sharded_codes_match_transformers(cpu, settings, chat_files, deep_model, mesh, shards):
    path, records = chat_files["few"]
    given = settings(4, model_name_or_path=deep_model, mesh=mesh, max_steps=2, **QLORA, **EXACT)
    seen = cpu(4).call(train_watched, given | {"eval_dataset_name": path, "eval_steps": 1})
    expected = oracle.train(given, records, in_4bit(deep_model))
    runs.assert_matches_oracle(given["output_dir"], expected)
    assert runs.column(given["output_dir"], "eval_loss")[0] == pytest.approx(expected[0][1], abs=1e-4)
    assert_sharded(seen, shards)


def train_traced(settings):
    """Through Dynamo and AOTAutograd, which decide what the backward pass reads. Inductor would take minutes."""
    with patch("torch.compile", partial(torch.compile, backend="aot_eager")):
        return train_watched(settings)


@pytest.mark.slow
def test_compiled_layers_read_the_gathered_codes(cpu, settings, deep_model):
    shared = {"model_name_or_path": deep_model, "max_steps": 2, "gradient_checkpointing": False, **QLORA}
    compiled, eager = settings(2, torch_compile=True, **shared), settings(**shared)
    assert_sharded(cpu(2).call(train_traced, compiled), shards=2)
    assert runs.facts(compiled["output_dir"])["compiled_layers"]
    train(eager)
    for name in ("loss", "grad_norm"):
        assert runs.column(compiled["output_dir"], name) == pytest.approx(runs.column(eager["output_dir"], name), 1e-4)


def publish(source, folder):
    """As for FSDP elsewhere, with the codes labelled as bf16 in the files."""
    in_4bit(source, bnb_4bit_quant_storage=torch.bfloat16).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def test_published_codes_that_are_labelled_as_floats_keep_their_bytes(cpu, settings, deep_model, tmp_path):
    shared = {"max_steps": 1, "use_peft": True, "backend": "cpu"}
    published = settings(2, model_name_or_path=publish(deep_model, tmp_path), **shared)
    assert_sharded(cpu(2).call(train_watched, published), shards=2)
    quantised = cpu(1).train(settings(model_name_or_path=deep_model, load_in_4bit=True, **shared))
    assert runs.column(published["output_dir"]) == pytest.approx(runs.column(quantised), abs=1e-4)


def test_published_codes_of_another_size_are_refused(settings, deep_model, tmp_path):
    config = Path(publish(deep_model, tmp_path), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 140}))
    with pytest.raises(UserError, match="another size"):
        train(settings(model_name_or_path=str(tmp_path), use_peft=True, backend="cpu"))


def train_over_a_faulty_link(settings, place):
    """The last process receives one wrong bit, in the last layer."""
    gather, calls, messages = getattr(dist, GATHER), [], []

    def gathering(whole, *args, **kwargs):
        work = gather(whole, *args, **kwargs)
        calls.append(work.wait())
        if dist.get_rank() == 1 and len(calls) == LAYERS:
            whole[place] ^= 1
        return work

    def running(*args):  # an error that got further would end these shared processes
        with pytest.raises(RunError) as raised:
            run(*args)
        messages.append(str(raised.value))
        return TrainResult(settings["output_dir"], 0, None, [])

    with patch.object(dist, GATHER, gathering), patch("xlatune.training.run.run", running):
        train(settings)
    return messages[0]


@pytest.mark.parametrize(("place", "part"), [(0, "codes"), (64 * 64 // 2, "scales")])
def test_a_corrupted_gather_stops_every_process_before_the_first_step(cpu, settings, deep_model, place, part):
    given = settings(2, model_name_or_path=deep_model, **QLORA)
    for message in cpu(2).call(train_over_a_faulty_link, given, place):
        assert "process 1 gathered differ from the stored ones" in message
        assert f"layers.{LAYERS - 1}.self_attn.q_proj.base_layer.{part}" in message
    assert not Path(given["output_dir"], "metrics.jsonl").exists()
