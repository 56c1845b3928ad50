"""Checkpoints as published in MXFP4 and FP8, against transformers' own dequantisation."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import FineGrainedFP8Config, Mxfp4Config

from tests.support import miniatures, oracle, runs
from tests.support.miniatures import low_bit
from xlatune import SFTConfig, UserError
from xlatune.export.export import export
from xlatune.model.loading.files import ModelFiles
from xlatune.model.loading.low_bit import decoded
from xlatune.model.meta_model import MetaModel

SHORT = {"data": "long", "max_length": 272, "max_steps": 2, "adam_epsilon": 1e-3, "per_device_train_batch_size": 4}
STACKS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
TOKENS = torch.arange(50, 90)[None]


@pytest.fixture(scope="module")
def published(miniature, tmp_path_factory):
    """name -> its folder, and how transformers is asked to expand it."""
    return {
        "mxfp4": (low_bit.mxfp4(miniature("gpt-oss"), tmp_path_factory.mktemp("mxfp4")), Mxfp4Config),
        "fp8": (low_bit.fp8(miniature("qwen3-moe"), tmp_path_factory.mktemp("fp8")), FineGrainedFP8Config),
    }


def expanded(folder, kind):
    return oracle.load(folder, quantization_config=kind(dequantize=True)).float()


def meta_model(folder, **changes):
    config = SFTConfig(model_name_or_path=folder, output_dir="unused", **changes)
    return MetaModel(config, ModelFiles(config), torch.float32)


@pytest.mark.parametrize("name", ["mxfp4", "fp8"])
def test_every_value_is_that_of_transformers_and_a_full_result_is_in_plain_floats(published, cpu, settings, name):
    folder, model = published[name][0], expanded(*published[name])
    ours = meta_model(folder)
    assert all(ours.read(weight).float().equal(model.get_parameter(weight.name)) for weight in ours.weights)

    output = cpu(1).train(settings(model_name_or_path=folder, learning_rate=0, **SHORT))
    assert "quantization_config" not in Path(output, "config.json").read_text()
    assert not any(key.endswith(("_blocks", "_scales", "_scale_inv")) for key in miniatures.tensors(output))
    assert oracle.load(output)(TOKENS).logits.equal(model(TOKENS).logits)


@pytest.mark.parametrize(("name", "adapter"), [("mxfp4", STACKS), ("fp8", {})])
@pytest.mark.slow(but=["fp8-*"])
def test_an_adapter_trains_and_merges(published, xla, cpu, settings, chat_files, tmp_path, name, adapter):
    shared = {"model_name_or_path": published[name][0], "use_peft": True, "lora_r": 4, **SHORT}
    expected = oracle.train(settings(**shared), chat_files["long"][1], expanded(*published[name]), **adapter)
    runs.assert_matches_oracle(
        output := cpu(2).train(settings(**shared | {"per_device_train_batch_size": 2})), expected, 3e-4
    )
    if name == "mxfp4":
        runs.assert_matches_oracle(xla(1).train(settings(experts_kernel="megablox", **shared)), expected, 3e-4)

    export(output, str(tmp_path), merge=True)
    adapted = PeftModel.from_pretrained(expanded(*published[name]), output)
    torch.testing.assert_close(oracle.load(tmp_path)(TOKENS).logits, adapted(TOKENS).logits, atol=1e-4, rtol=0)
    assert "quantization_config" not in Path(tmp_path, "config.json").read_text()


@pytest.mark.parametrize("load_in_4bit", [False, True])
def test_under_an_adapter_mxfp4_is_held_as_it_is(published, load_in_4bit):
    held = meta_model(published["mxfp4"][0], use_peft=True, lora_experts_r=0, load_in_4bit=load_in_4bit)
    packed = [weight for weight in held.expert_weights if weight.is_packed]
    stacks = [weight for weight in expanded(*published["mxfp4"]).parameters() if weight.dim() == 3]
    assert 8 * sum(weight.nbytes for weight in packed) == 4.5 * sum(stack.numel() for stack in stacks)
    assert all(held.weight_of(w.slots[0][0]).equal(stack) for w, stack in zip(packed[::2], stacks, strict=True))


@pytest.mark.parametrize(
    ("scales", "block", "by_value"),
    [
        (torch.tensor([[2.0, 3], [5, 7]]), [2, 4], [[2, 2, 2, 2, 3], [2, 2, 2, 2, 3], [5, 5, 5, 5, 7]]),
        (torch.tensor(0.5), None, [[0.5] * 5] * 3),
        (torch.tensor([[126], [127], [129]], dtype=torch.uint8), [128, 128], [[0.5] * 5, [1] * 5, [4] * 5]),
    ],
)
def test_short_last_blocks_one_scale_for_all_and_scales_as_exponents(scales, block, by_value):
    files = {"a.weight": torch.full((3, 5), 2.0).to(torch.float8_e4m3fn), "a.weight_scale_inv": scales}
    readers = {key: tensor.clone for key, tensor in (files | {"a.activation_scale": torch.ones(())}).items()}
    found = decoded(readers, {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}, "it")
    assert list(found) == ["a.weight"]
    assert found["a.weight"]().equal(2.0 * torch.tensor(by_value))


def test_fp8_without_its_scales_is_refused():
    readers = {"a.weight": torch.ones(2, 2).to(torch.float8_e4m3fn).clone}
    with pytest.raises(UserError, match="a.weight of it is in FP8, but its scales are missing"):
        decoded(readers, {"quantization_config": {"quant_method": "fp8"}}, "it")


def test_another_form_is_refused_by_its_name(tmp_path):
    Path(tmp_path, "config.json").write_text(
        json.dumps({"model_type": "llama", "quantization_config": {"quant_method": "awq"}})
    )
    with pytest.raises(UserError, match=r"another form \(awq\) than MXFP4, FP8"):
        meta_model(str(tmp_path))
