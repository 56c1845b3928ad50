"""No stored tensor of a loaded layer goes unused in silence."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny
from xlatune import SFTConfig, UserError
from xlatune.model.loading.files import ModelFiles
from xlatune.model.meta_model import MetaModel

LAYER, EXPERT = "model.layers.0.mlp.down_proj", "model.layers.0.block_sparse_moe.experts.1.w2"


def load(folder, change, use_peft=True, **model):
    file = Path(tiny.model(folder, **model), "model.safetensors")
    tensors = load_file(file)
    save_file(tensors | change(tensors), file)
    config = SFTConfig(model_name_or_path=str(folder), output_dir="unused", use_peft=use_peft)
    return MetaModel(config, ModelFiles(config), torch.float32).fingerprint()


@pytest.mark.parametrize(
    ("layer", "scale", "dtype"),
    [
        (LAYER, f"{LAYER}.weight_scale_inv", torch.float8_e4m3fn),
        (LAYER, f"{LAYER}.weight_scale", torch.bfloat16),
        (LAYER, f"{LAYER}.SCB", torch.int8),
        (LAYER, f"{LAYER}.weight.absmax", torch.uint8),
        (LAYER, f"{LAYER}_scale", torch.float8_e4m3fn),
        (LAYER, "scales.0", torch.float8_e5m2),
        (EXPERT, f"{EXPERT}.weight_scale_inv", torch.float8_e4m3fn),
        (EXPERT, f"{EXPERT}.factor", torch.float8_e4m3fn),
    ],
)
def test_scales_are_not_dropped(tmp_path, layer, scale, dtype):
    def quantised(tensors):
        return {f"{layer}.weight": tensors[f"{layer}.weight"].to(dtype), scale: torch.ones(1, 1)}

    with pytest.raises(UserError, match=f"{scale} would go unused"):
        load(tmp_path, quantised, **{"model_type": "mixtral"} if layer == EXPERT else {})


@pytest.mark.parametrize("name", [f"{LAYER}.bias", "model.layers.1.self_attn.q_norm.weight", "lm_head.bias"])
def test_another_tensor_of_a_loaded_layer_is_named(tmp_path, capfd, name):
    load(tmp_path, lambda _: {name: torch.ones(128)})
    assert f"the first is {name}" in capfd.readouterr().err


def test_what_published_models_carry_passes_without_a_word(tmp_path, capfd):
    def extras(tensors):
        names = "layers.0.self_attn.rotary_emb.inv_freq layers.0.attn.bias layers.0.attn.masked_bias "
        names += "layers.2.mlp.down_proj.weight mtp.0.proj.weight vision_tower.layers.0.layer_scale"
        return {f"model.{name}": torch.ones(2) for name in names.split()} | {
            "lm_head.weight": tensors["model.embed_tokens.weight"].bfloat16(),
            f"{LAYER}.weight": tensors[f"{LAYER}.weight"].to(torch.float8_e4m3fn),  # a plain cast needs no scale
        }

    load(tmp_path, extras)
    assert "xlatune" not in capfd.readouterr().err


def test_a_tied_head_with_values_of_its_own(tmp_path, capfd):
    def head(_):
        return {"lm_head.weight": torch.ones(384, 128)}

    with pytest.raises(UserError, match="Set tie_word_embeddings to false"):
        load(tmp_path / "lora", head)
    load(tmp_path / "full", head, use_peft=False)  # as a stored run's model is built
    assert "warning: lm_head.weight" in capfd.readouterr().err
