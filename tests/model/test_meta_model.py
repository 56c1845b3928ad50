import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import oracle, tiny
from xlatune import SFTConfig, UserError
from xlatune.model.loading.files import ModelFiles
from xlatune.model.meta_model import MetaModel


def meta_model(model, **settings):
    config = SFTConfig(model_name_or_path=model, output_dir="unused", **settings)
    return MetaModel(config, ModelFiles(config), torch.float32)


def read_all(plan):
    return {weight.name: plan.read(weight) for weight in plan.weights}


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("llama", {}), ("gpt_neox", {"tie_word_embeddings": False}), ("mixtral", {"num_local_experts": 3})],
)
def test_weights_are_read_as_transformers_reads_them_while_the_model_stays_empty(tmp_path, model_type, changes):
    loaded = oracle.load(tiny.model(tmp_path / "one", model_type, **changes))
    loaded.save_pretrained(tmp_path / "many", max_shard_size="200KB")
    plan = meta_model(tmp_path / "many")
    torch.testing.assert_close(read_all(plan), dict(loaded.named_parameters()), rtol=0, atol=0)
    assert all(parameter.is_meta for parameter in plan.model.parameters())
    assert len(plan.layers) == 2


def test_an_adapters_start_depends_on_the_seed_and_its_name_alone(tiny_model):
    name = "base_model.model.model.layers.1.self_attn.v_proj.lora_A.weight"
    every = read_all(meta_model(tiny_model, use_peft=True))
    assert torch.equal(every[name], read_all(meta_model(tiny_model, use_peft=True, lora_target_modules="v_proj"))[name])
    assert not torch.equal(every[name], read_all(meta_model(tiny_model, use_peft=True, seed=1))[name])
    assert not torch.equal(every[name], every[name.replace("v_proj", "k_proj")])
    assert every[name].abs().max().item() == pytest.approx(128**-0.5, rel=0.01)  # peft's bound


def test_a_misspelt_layer_is_refused_even_beside_a_right_one(tiny_model):
    with pytest.raises(UserError, match="no layer v_prj.*v_proj"):
        meta_model(tiny_model, use_peft=True, lora_target_modules=["q_proj", "v_prj"])


def _truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])


def _lose_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")


def _widen(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 512}))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (_truncate, "model.safetensors is damaged"),
        (_lose_a_tensor, "lack the tensor model.norm.weight"),
        (_widen, r"has the shape \(256, 128\)"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: (folder / "config.json").write_text("{"), "Cannot load the config"),
        (shutil.rmtree, "there is no folder"),
    ],
)
def test_a_faulty_model_folder_is_named(tiny_model, tmp_path, harm, message):
    harm(shutil.copytree(tiny_model, tmp_path / "model"))
    with pytest.raises(UserError, match=message):
        read_all(meta_model(tmp_path / "model"))
