"""An adapter is trained, saved and merged as peft runs it, or it is refused."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

import xlatune
from tests.support import any_model, oracle, runs, tiny
from tests.support.children import train
from xlatune import SFTConfig, SFTTrainer, UserError
from xlatune.cli import main
from xlatune.model.loading.files import ModelFiles
from xlatune.model.lora.initial_adapter import InitialAdapter
from xlatune.model.meta_model import MetaModel

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::peft.utils.warning.PeftWarning")


def trained_adapter(base, folder, **settings):
    torch.manual_seed(0)
    model = get_peft_model(oracle.load(base), LoraConfig(task_type="CAUSAL_LM", **settings)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


def meta_model(base, layers=None, **changes):
    config = SFTConfig(model_name_or_path=base, output_dir="unused", use_peft=True, **changes)
    return MetaModel(config, ModelFiles(config), torch.float32, layers=layers)


def assert_saved_as_trained(output, base, records, folder):
    assert main(["export", output, "--output_dir", str(folder), "--merge"]) == 0
    for saved in (output, folder):
        assert oracle.saved_loss(saved, base, records) == pytest.approx(runs.column(output, "eval_loss")[-1], abs=1e-4)


@pytest.mark.parametrize(
    ("model", "adapter"),
    [
        ({}, {"lora_bias": True}),
        ({"model_type": "qwen2"}, {"lora_bias": True, "bias": "lora_only", "alpha_pattern": {"v_proj": 3}}),
        ({"model_type": "phi", "tie_word_embeddings": False}, {"bias": "all", "modules_to_save": ["final_layernorm"]}),
        ({}, {"target_modules": ["q_proj", "embed_tokens"]}),  # peft saves the frozen embedding too
        ({}, {"modules_to_save": ["lm_head"], "layers_to_transform": [1], "use_rslora": True}),
    ],
)
def test_a_given_adapter_is_trained_on_and_merged(settings, chat_files, tmp_path, model, adapter):
    base, (path, records) = tiny.model(tmp_path / "base", **model), chat_files["few"]
    start = trained_adapter(base, tmp_path / "given", **adapter)
    given = settings(backend="cpu", model_name_or_path=base, use_peft=True, eval_dataset_name=path, max_steps=1)
    output = train(given | {"adapter_name_or_path": str(tmp_path / "given"), "eval_on_start": True}).output_dir
    wanted = oracle.mean_loss(start, list(oracle.labelled(base, records))).item()
    assert runs.column(output, "eval_loss")[0] == pytest.approx(wanted, abs=1e-4)
    assert_saved_as_trained(output, base, records, tmp_path / "merged")


def test_the_copies_that_peft_saves_are_no_fault(tmp_path):
    base = any_model.model(tmp_path / "base", "deepseek_v3")  # its router has a buffer
    model = trained_adapter(base, tmp_path, target_modules=["o_proj"], modules_to_save=["lm_head", "gate"])
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    made = meta_model(base, adapter_name_or_path=str(tmp_path))
    assert len(made.initial_adapter.tensors) > len(made.trained) + 2


def test_a_bias_that_the_model_has_no_place_for_is_not_dropped(settings, tmp_path, capfd):
    base = tiny.model(tmp_path / "base", "mistral")
    trained_adapter(base, tmp_path / "given", lora_bias=True)
    given = settings(backend="cpu", model_name_or_path=base, use_peft=True, max_steps=1)
    output = train(given | {"adapter_name_or_path": str(tmp_path / "given")}).output_dir
    assert "warning: The adapter has lora_bias" in capfd.readouterr().err
    assert main(["export", output, "--output_dir", str(tmp_path / "merged"), "--merge"]) == 2
    assert "cannot be merged" in capfd.readouterr().err


def test_an_activated_lora_is_refused_by_every_way_in(settings, tiny_model, tmp_path):
    model = trained_adapter(tiny_model, tmp_path, alora_invocation_tokens=[5, 6])
    given = settings(backend="cpu", use_peft=True)
    for way in (
        lambda: train(given | {"adapter_name_or_path": str(tmp_path)}),
        lambda: xlatune.train(SFTConfig(**given), adapter=model),
        lambda: SFTTrainer(model),
        lambda: meta_model(tiny_model, (tmp_path / "adapter_config.json").read_bytes()),
    ):
        with pytest.raises(UserError, match="cannot honour alora_invocation_tokens"):
            way()


def test_tied_lora_is_refused_and_a_run_that_has_it_is_saved_as_it_is_trained(tiny_model, tmp_path):
    trained_adapter(tiny_model, tmp_path, target_modules=["embed_tokens"], ensure_weight_tying=True)
    with pytest.raises(UserError, match="cannot honour ensure_weight_tying"):
        meta_model(tiny_model, adapter_name_or_path=str(tmp_path))
    resumed = meta_model(tiny_model, (tmp_path / "adapter_config.json").read_bytes())
    resumed.model.peft_config["default"].save_pretrained(tmp_path)
    again = PeftModel.from_pretrained(oracle.load(tiny_model), tmp_path, is_trainable=True)
    apart = {weight.data_ptr() for weight in again.parameters() if weight.requires_grad}
    assert len(apart) == len(resumed.trained) == 4


def test_each_of_pefts_variants_is_refused():
    refused = set()
    for entry in dataclasses.fields(LoraConfig):
        config = LoraConfig()
        setattr(config, entry.name, "changed")
        try:
            InitialAdapter(config).check_settings()
        except UserError:
            refused.add(entry.name)
    variants = "alora_invocation_tokens arrow_config kasa_config monteclora_config use_bdlora velora_config"
    assert refused >= {*variants.split(), "megatron_config", "layer_replication"}


@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj.lora_A.weight", "model.embed_tokens.weight"])
def test_no_tensor_of_a_given_adapter_goes_unused(tiny_model, tmp_path, capfd, name):
    trained_adapter(tiny_model, tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    save_file(load_file(file) | {f"base_model.model.{name}": torch.ones(384, 128)}, file)
    with pytest.raises(UserError, match=f"{name}, which is neither"):
        meta_model(tiny_model, adapter_name_or_path=str(tmp_path))
    meta_model(tiny_model, (tmp_path / "adapter_config.json").read_bytes(), adapter_name_or_path=str(tmp_path))
    assert "This run began so" in capfd.readouterr().err


@pytest.mark.slow(but=["cpu-granitemoe", "cpu-gpt_oss"])
@pytest.mark.parametrize(
    ("backend", "kind"), [("cpu", "granitemoe"), ("xla", "granitemoe"), ("cpu", "gpt_oss"), ("cpu", "phimoe")]
)
def test_the_default_adapter_covers_the_experts(xla, settings, chat_files, tmp_path, backend, kind):
    base, (path, records) = any_model.model(tmp_path / "base", kind), chat_files["few"]
    devices = 4 if backend == "xla" else 1
    given = settings(devices, model_name_or_path=base, use_peft=True, eval_dataset_name=path, max_steps=1)
    given |= {"learning_rate": 1e-2}
    output = xla(4).train(given) if backend == "xla" else train(given | {"backend": "cpu"}).output_dir
    assert_saved_as_trained(output, base, records, tmp_path / "merged")
    before, after = (dict(oracle.load(folder).named_parameters()) for folder in (base, tmp_path / "merged"))
    experts = [name for name, weight in before.items() if weight.dim() == 3]
    assert len(experts) == 4
    assert not [name for name in experts if before[name].equal(after[name])]


def test_experts_are_left_out_where_they_must_be(tmp_path, capfd):
    base = any_model.model(tmp_path, "granitemoe")

    def has_experts(made):
        return any("experts" in weight.name for weight in made.trained)

    assert has_experts(meta_model(base))
    assert not has_experts(meta_model(base, lora_dropout=0.1))
    assert "the experts get no adapter" in capfd.readouterr().err
    earlier = {"peft_type": "LORA", "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
    assert not has_experts(meta_model(base, json.dumps(earlier).encode()))


@pytest.mark.parametrize(
    ("given_as", "adapter"),
    [
        ("name", {"target_modules": ["q_proj", "lm_head"]}),
        ("model", {"target_modules": ["q_proj", "embed_tokens"]}),
        ("model", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("PeftModel", {"target_modules": ["q_proj", "lm_head"]}),
        ("PeftModel", {"modules_to_save": ["lm_head"]}),
    ],
)
def test_merge_and_unload_keeps_the_loss_with_tied_embeddings(tiny_model, chat_files, tmp_path, given_as, adapter):
    records, config = chat_files["few"][1], LoraConfig(task_type="CAUSAL_LM", **adapter)
    model = tiny_model if given_as == "name" else oracle.load(tiny_model)
    if given_as == "PeftModel":
        model, config = get_peft_model(model, config), None
    args = SFTConfig(str(tmp_path / "run"), max_steps=2, max_length=128, learning_rate=1e-2, backend="cpu")
    trainer = SFTTrainer(model, args, None, records, records, peft_config=config)
    trainer.train()
    loss, examples = runs.column(args.output_dir, "eval_loss")[-1], list(oracle.labelled(tiny_model, records))
    assert isinstance(trainer.model, PeftModel)
    assert oracle.mean_loss(trainer.model, examples).item() == pytest.approx(loss, abs=1e-4)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss, abs=1e-4)
    merged = trainer.model.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    for each in (merged, oracle.load(Path(tmp_path, "merged"))):
        assert oracle.mean_loss(each, examples).item() == pytest.approx(loss, abs=1e-4)
