"""vLLM's rules for adapters, on the keys and configs that peft writes for the published classes."""

import json
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import AutoConfig

from tests.support import miniatures, tiny
from tests.support.children import train
from xlatune.export.exporting import export
from xlatune.export.vllm import why_not_served

STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def verdict(folder, **settings):
    model = miniatures.published_class(folder)(AutoConfig.from_pretrained(folder))
    model = get_peft_model(model, LoraConfig(**{"target_modules": ["o_proj"]} | settings))
    keys = get_peft_model_state_dict(model, save_embedding_layers=False)
    written = json.loads(json.dumps(model.peft_config["default"].to_dict(), default=sorted))
    return why_not_served(written, keys, json.loads(Path(folder, "config.json").read_text()))


@pytest.mark.parametrize("name", miniatures.NAMES)
def test_lora_on_the_language_model_is_served(miniature, name):
    assert verdict(miniature(name), target_modules=r"model\.(language_model\.)?layers\..*\.(o|out)_proj") is None


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True},
        {"r": 512},
        {"rank_pattern": {"o_proj": 3}, "alpha_pattern": {"o_proj": 5}},
        {"init_lora_weights": "gaussian"},
        {"target_modules": "all-linear", "lora_dropout": 0.1},
    ],
    ids=str,
)
def test_settings_that_are_served(miniature, settings):
    assert verdict(miniature("qwen3"), **settings) is None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("qwen3", {"use_dora": True}, "DoRA"),
        ("qwen3", {"modules_to_save": ["norm"]}, "whole layers (norm)"),
        ("qwen3", {"trainable_token_indices": [5]}, "single tokens"),
        ("gpt-oss", {"bias": "all"}, "base's biases"),
        ("gpt-oss", {"lora_bias": True}, "lora_bias"),
        ("qwen3", {"init_lora_weights": "pissa"}, "pissa"),
        ("qwen3", {"r": 513}, "513"),
        ("qwen3", {"rank_pattern": {"o_proj": 600}}, "600"),
        ("qwen3", {"target_modules": ["embed_tokens"]}, "--enable-lora-embedding-modules"),
        ("gpt-oss", {"target_modules": ["lm_head"]}, "--enable-lora-embedding-modules"),
        ("gemma3", {"target_modules": ["q_proj"]}, "outside the language model"),
        ("qwen3.5", {"target_modules": ["qkv"]}, "outside the language model"),
        ("lfm2", {"target_modules": ["conv.conv"], "r": 64}, "convolution"),
        ("gpt-oss", {"target_parameters": STACKS[:1]}, "exactly gate_up_proj and down_proj"),
        ("gpt-oss", {"target_parameters": STACKS[1:]}, "exactly gate_up_proj and down_proj"),
        ("qwen3-moe", {"target_modules": "all-linear"}, "--enable-mixed-moe-lora-format"),
        ("glm4.7-flash", {"target_modules": "all-linear"}, "--enable-mixed-moe-lora-format"),
    ],
    ids=str,
)
def test_what_is_refused_or_left_out(miniature, name, settings, reason):
    assert reason in verdict(miniature(name), **settings)


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3.5-moe"])
def test_some_classes_take_stacked_experts(miniature, name):
    assert verdict(miniature(name), target_parameters=STACKS) is None


def test_mixtrals_experts_have_another_name_there(tmp_path):
    folder = tiny.model(tmp_path, "mixtral", num_local_experts=2)
    assert verdict(folder) is None
    assert "block_sparse_moe" in verdict(folder, target_modules="all-linear")


def test_a_class_without_adapters(tmp_path):
    assert "takes no adapters" in verdict(tiny.model(tmp_path, "bloom"), target_modules=["dense"])


def test_a_stored_embedding_is_passed_over_in_silence():
    keys = ["base_model.model.model.embed_tokens.base_layer.weight"]
    assert "no LoRA matrix" in why_not_served({"r": 8}, keys, {"architectures": ["LlamaForCausalLM"]})


def test_experts_one_by_one():
    keys = [f"base_model.model.model.layers.0.mlp.experts.0.up_proj.lora_{side}.weight" for side in "AB"]
    assert why_not_served({"r": 8}, keys, {"architectures": ["Qwen3MoeForCausalLM"]}) is None
    assert "expects stacks" in why_not_served({"r": 8}, keys, {"architectures": ["GptOssForCausalLM"]})


@pytest.mark.parametrize(("changes", "is_told"), [({}, False), ({"use_dora": True}, True)])
def test_a_run_and_its_export_say_when_to_merge(settings, tmp_path, capsys, changes, is_told):
    run = train(settings(backend="cpu", use_peft=True, max_steps=1, **changes)).output_dir
    assert ("export --merge" in capsys.readouterr().err) == is_told
    export(run, str(tmp_path / "adapter"))
    assert ("since it is DoRA" in capsys.readouterr().err) == is_told
    export(run, str(tmp_path / "merged"), merge=True)
    assert "vLLM" not in capsys.readouterr().err
