"""The miniatures keep the traits that make a published model awkward."""

import json
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from tests.support import miniatures

LAYER = "model.language_model.layers"
STORED = {
    "llama3.2": ["model.embed_tokens.weight"],
    "qwen3": ["lm_head.weight", "model.layers.0.self_attn.q_norm.weight"],
    "qwen3-moe": ["model.layers.1.mlp.experts.3.up_proj.weight"],
    "qwen3.5": ["mtp.fc.weight", "model.visual.blocks.0.attn.qkv.weight", f"{LAYER}.0.linear_attn.in_proj_z.weight"],
    "qwen3.5-moe": [f"{LAYER}.0.mlp.experts.gate_up_proj", "mtp.layers.0.mlp.experts.0.gate_proj.weight"],
    "gemma3": ["language_model.model.norm.weight", "vision_tower.vision_model.post_layernorm.weight"],
    "gemma4": [f"{LAYER}.3.self_attn.k_proj.weight", "model.embed_audio.embedding_projection.weight"],
    "gpt-oss": ["model.layers.0.mlp.experts.gate_up_proj_bias", "model.layers.0.self_attn.sinks"],
    "mistral3": ["language_model.lm_head.weight", "vision_tower.patch_conv.weight"],
    "glm4.7-flash": ["model.layers.2.shared_head.head.weight", "model.layers.1.mlp.experts.0.down_proj.weight"],
    "lfm2": ["model.layers.0.conv.conv.weight", "model.embedding_norm.weight"],
}
WITHOUT_HEAD = ("llama3.2", "qwen3.5", "gemma3", "gemma4", "lfm2")
DELTA_NET = {f"{LAYER}.0.linear_attn.A_log", f"{LAYER}.0.linear_attn.norm.weight"}
IN_FP32 = {
    "qwen3.5": DELTA_NET,
    "qwen3.5-moe": DELTA_NET,
    "glm4.7-flash": {f"model.layers.{layer}.mlp.gate.e_score_correction_bias" for layer in (1, 2)},
}


@pytest.mark.parametrize("name", miniatures.FAMILIES)
def test_what_is_stored(miniature, name):
    tensors = miniatures.tensors(miniature(name))
    assert set(STORED[name]) <= tensors.keys()
    assert any(key.endswith("lm_head.weight") for key in tensors) == (name not in WITHOUT_HEAD)
    assert {key for key, tensor in tensors.items() if tensor.dtype != torch.bfloat16} == IN_FP32.get(name, set())


@pytest.mark.parametrize("name", miniatures.FAMILIES)
def test_it_loads_on_its_class_and_attends_to_its_context(miniature, name):
    folder = miniature(name)
    model, report = miniatures.published_class(folder).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    assert all(name == "glm4.7-flash" and key.startswith("model.layers.2.") for key in report["unexpected_keys"])
    tokens = torch.arange(100, 112)[None]
    with torch.no_grad():
        change = model(input_ids=tokens).logits[0, -1] - model(input_ids=tokens[:, 6:]).logits[0, -1]
    assert change.abs().max() > 0.1


@pytest.mark.parametrize("name", miniatures.FAMILIES)
def test_its_tokenizer_spells_anything_as_its_file_does(miniature, name):
    folder = miniature(name)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "Grüße, 1234 猫!"}, {"role": "assistant", "content": "red cat"}]
    text = tokenizer.apply_chat_template(chat, chat_template=miniatures.template_of(folder), tokenize=False)
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert tokenizer.decode(ids) == text
    assert ids == Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("name", miniatures.KNOWN_TO_TRANSFORMERS_4)
def test_the_older_ones_have_the_keys_of_transformers_4(miniature, name):
    config = Path(miniature(name), "config.json").read_text()
    assert "torch_dtype" in config and "rope_parameters" not in config
    assert "rope_theta" in config or "rope_scaling" in config
    tokenizer = json.loads(Path(miniature(name), "tokenizer_config.json").read_text())
    assert tokenizer["added_tokens_decoder"] and isinstance(tokenizer.get("extra_special_tokens", {}), dict)


@pytest.mark.parametrize("name", miniatures.FAMILIES)
def test_it_is_made_the_same_each_time(miniature, name, tmp_path):
    def files(folder):
        paths = (path for path in Path(folder).iterdir() if path.is_file())
        return {path.name: path.read_bytes() for path in paths}

    assert files(miniatures.make(name, tmp_path)) == files(miniature(name))
