"""Every mesh and every tuning option, against plain transformers."""

import pytest
import torch

from tests.backends.xla import inside
from tests.backends.xla.test_parity import EXACT
from tests.gpu_backend.test_parity import in_4bit
from tests.support import oracle, runs, tiny
from tests.support.children import train_until
from xlatune import UserError

LORA, DORA = runs.METHODS["lora"], runs.METHODS["dora"]


@pytest.mark.parametrize(
    ("devices", "batch_shards", "changes"),
    [
        (4, 2, {"mesh": "tensor=2", "gradient_checkpointing": False}),
        (4, 1, {"mesh": "context=4", "attention_kernel": "splash", "gradient_checkpointing": "mlp", **LORA}),
        (8, 2, {"mesh": "fsdp=2,context=2,tensor=2", "scan_layers": False, "gradient_checkpointing": False, **DORA}),
    ],
)
@pytest.mark.slow(but=["8-*"])
def test_tensor_and_context_axes(xla, settings, chat_files, tmp_path, devices, batch_shards, changes):
    model = tiny.model(tmp_path, intermediate_size=512)  # wide enough for its matmuls to get barriers
    path, held_out = chat_files["held_out"]
    given = settings(batch_shards, model_name_or_path=model, eval_dataset_name=path, **EXACT, **changes)
    seen = xla(devices).call(inside.watch, xla(devices).settings(given))

    output = given["output_dir"]
    runs.assert_matches_oracle(output, oracle.train(given, chat_files["few"][1]))
    assert runs.column(output, "eval_loss") == pytest.approx([oracle.saved_loss(output, model, held_out)], abs=1e-4)
    assert runs.facts(output)["looped_layers"] == 2 * changes.get("scan_layers", True)
    parts = {whole // shard for name, (whole, shard) in seen["sizes"].items() if "mlp" in name and "lora" not in name}
    assert parts == {devices}


def test_only_layers_that_compute_alike_share_the_scan(new_xla, settings, chat_files, tmp_path):
    """The first has no rotary positions, which only an attribute shows. Then windowed and full attention alternate."""
    kinds = {"layer_types": ["full_attention", *["sliding_attention", "full_attention"] * 2], "sliding_window": 9}
    model = tiny.model(tmp_path, "smollm3", num_hidden_layers=5, no_rope_layers=[0, 1, 1, 1, 1], **kinds)
    given = settings(4, model_name_or_path=model, optim="adafactor", data="few", gradient_checkpointing="mlp")
    new_xla(4).call(inside.with_stacks_filled_on_the_devices, new_xla(4).settings(given))
    assert runs.facts(given["output_dir"])["looped_layers"] == 4
    assert runs.facts(given["output_dir"])["compilations"] == 3  # two of them load
    runs.assert_matches_oracle(given["output_dir"], oracle.train(given, chat_files["few"][1]))


@pytest.mark.slow
def test_equal_layers_within_a_period_run_in_a_loop_of_their_own(xla, settings, chat_files, tmp_path):
    """Dropout follows each layer's own number, so the masks are those of the unrolled step."""
    kinds = {"layer_types": [*["sliding_attention"] * 2, "full_attention"] * 2, "sliding_window": 9}
    model = tiny.model(tmp_path, "smollm3", num_hidden_layers=6, no_rope_layers=[1] * 6, **kinds)
    given = {"model_name_or_path": model, "data": "few", "use_peft": True, "lora_dropout": 0.2, "max_steps": 2}
    nested, unrolled = (xla(4).train(settings(4, scan_layers=scans, **given)) for scans in (True, False))
    assert runs.facts(nested)["looped_layers"] == 6
    expected = runs.column(unrolled), runs.column(unrolled, "grad_norm"), runs.final_state(unrolled)
    runs.assert_matches_oracle(nested, expected, 1e-3)


@pytest.mark.parametrize(
    ("kinds", "found"),
    [
        ("aaaa", (0, (1,), 4)),
        ("baaab", (1, (1,), 3)),
        ("aabaabaaba", (0, (2, 1), 3)),
        ("abc", None),
        ([None, None, "a"], None),
    ],
)
def test_the_longest_repeats_are_found(xla, kinds, found):
    assert xla(1).call(inside.longest_repeats, list(kinds)) == found


def test_rotating_by_a_product_is_exact(xla, settings):
    linear_layers, error = xla(1).call(inside.rotation_error, xla(1).settings(settings()))
    assert (linear_layers, error) == (1, 0)


@pytest.mark.parametrize(
    ("model_type", "mesh", "message"),
    [("gpt2", "tensor=2", "no tensor-parallel plan"), ("llama", "context=8", "does not divide the model's 4")],
)
def test_an_axis_that_the_model_cannot_use_is_refused(xla, settings, tmp_path, model_type, mesh, message):
    with pytest.raises(UserError, match=message):
        xla(8).train(settings(1, model_name_or_path=tiny.model(tmp_path, model_type), mesh=mesh))


def test_qlora_matches_the_cpu_backend_and_moves_to_it(xla, cpu, settings):
    shared = {"load_in_4bit": True, "max_steps": 8, **LORA}
    unbroken = runs.column(cpu(1).train(settings(1, **shared)))
    moved = settings(2, mesh="tensor=2", **shared)
    xla(4).call(train_until, xla(4).settings(moved), 5)
    cpu(1).train(moved | {"mesh": None, "per_device_train_batch_size": 8})
    assert runs.column(moved["output_dir"]) == pytest.approx(unbroken, abs=1e-4)
    assert abs(unbroken[0] - runs.column(cpu(1).train(settings(1, max_steps=1)))[0]) > 1e-3


@pytest.mark.slow
def test_qdora_on_a_model_published_in_4_bits_matches_transformers(xla, settings, chat_files, tiny_model, tmp_path):
    model = in_4bit(tiny_model, bnb_4bit_use_double_quant=True)
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    given = settings(4, model_name_or_path=str(tmp_path), **DORA, **EXACT)
    runs.assert_matches_oracle(xla(4).train(given), oracle.train(given, chat_files["few"][1], model))


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(48, 192), (33, 50)])
def test_tiled_codes_expand_to_bitsandbytes_values(kind, dtype, shape):
    import bitsandbytes.functional as reference

    from xlatune.model.quantization.four_bit import quantise
    from xlatune.model.quantization.tiled import TiledFourBitLinear

    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    layer = torch.nn.Linear(*reversed(shape), bias=False)
    TiledFourBitLinear.convert(layer, kind, dtype)
    layer.codes, layer.scales = (
        torch.nn.Parameter(part, False) for part in layer.arranged(quantise(weight, kind, dtype))
    )
    expected = reference.dequantize_4bit(*reference.quantize_4bit(weight.view(1, -1), blocksize=64, quant_type=kind))
    assert torch.equal(layer.weight, expected.view(shape))
