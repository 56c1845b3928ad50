"""A result has its publisher's names wherever it comes from, and xlatune reads it back."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.checkpoint.test_released import RELEASED
from tests.gpu_backend.test_parity import in_4bit
from tests.support import oracle, results, runs, tiny
from tests.support.children import train
from xlatune import SFTConfig, SFTTrainer, UserError
from xlatune.checkpoint.format import Checkpoint
from xlatune.export.export import export
from xlatune.generation.on_host import load_result
from xlatune.utils import storage

TOKENS = torch.arange(30, 50)[None]
CHATS = [{"messages": record["messages"][1:]} for record in tiny.chats(2)]


def published(folder, dtype=torch.float32):
    name = json.loads(Path(folder, "config.json").read_text())["architectures"][0]
    return getattr(transformers, name).from_pretrained(folder, dtype=dtype)


def with_adapter(model, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return PeftModel.from_pretrained(model, folder).eval()


def assert_alike(one, other, tolerance=1e-4):
    with torch.no_grad():
        torch.testing.assert_close(one(input_ids=TOKENS).logits, other(input_ids=TOKENS).logits, atol=tolerance, rtol=0)


def trained(model, output, adapter=None, tokenizer=None, **settings):
    args = SFTConfig(str(output), max_steps=2, max_length=192, learning_rate=1e-2, dtype="float32", **settings)
    args.per_device_train_batch_size = 1
    trainer = SFTTrainer(model, args, None, CHATS, CHATS, tokenizer, peft_config=adapter)
    trainer.train()
    return trainer


ADAPTERS = {
    "short names": LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
    "paths and patterns": LoraConfig(
        target_modules=r"model\.layers\.\d+\.mlp\.(up|down)_proj",
        rank_pattern={r"^model\.layers\.0\.mlp\.up_proj": 2},
        alpha_pattern={"down_proj": 3},
        modules_to_save=["norm"],
        trainable_token_indices={"model.embed_tokens": [31, 32]},
    ),
}


@pytest.mark.slow(but=["paths and patterns"])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_trained_on_the_text_class_is_one_of_the_published_class(miniature, tmp_path, kind):
    base, run = miniature("qwen3.5"), tmp_path / "run"
    trainer = trained(base, run, ADAPTERS[kind])
    assert all(
        key.startswith("base_model.model.model.language_model.") for key in results.tensors(run) if "layers" in key
    )
    expected, loss = with_adapter(published(base), run), runs.column(run, "eval_loss")[0]
    assert not torch.allclose(expected(input_ids=TOKENS).logits, published(base)(input_ids=TOKENS).logits, atol=1e-2)
    assert_alike(trainer.model.float(), expected, 0.05)
    with pytest.raises(ValueError, match="not found in the base model"):  # and never the base model in silence
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run)
    export(str(run), str(tmp_path / "merged"), merge=True)
    assert_alike(published(tmp_path / "merged"), expected)

    # Version 0.1 wrote it under the names of its checkpoint. Either form is an adapter to go on from.
    old, checkpoint = shutil.copytree(run / "checkpoint-2/model", tmp_path / "old"), run / "checkpoint-2"
    saved = Checkpoint(storage.locate(str(checkpoint)))
    save_file({name: saved[name].whole() for name in saved.names("weights")}, old / "adapter_model.safetensors")
    for given in (run, old) if kind == "short names" else (run,):
        further = trained(base, f"{given}-on", use_peft=True, adapter_name_or_path=str(given), eval_on_start=True)
        assert runs.column(further.args.output_dir, "eval_loss")[0] == pytest.approx(loss)
        assert results.shapes(further.args.output_dir) == results.shapes(run)


@pytest.mark.slow(but=["from_pretrained-gemma3"])
@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma3"])
@pytest.mark.parametrize("load", [published, AutoModelForCausalLM.from_pretrained])
def test_a_loaded_model_is_saved_and_merged_under_its_publishers_names(miniature, tmp_path, name, load):
    base, run = miniature(name), tmp_path / "run"
    trainer = trained(
        load(base, dtype=torch.float32), run, LoraConfig(target_modules=["up_proj"], exclude_modules=".*vis.*")
    )
    export(str(run), str(tmp_path / "merged"), merge=True)
    assert_alike(with_adapter(published(base), run), trainer.model)
    trainer.model = trainer.model.merge_and_unload()
    trainer.save_model(tmp_path / "saved")
    for folder in (tmp_path / "merged", tmp_path / "saved"):
        assert results.shapes(folder) == results.shapes(base)
        assert_alike(published(folder), trainer.model)


def test_a_full_result_is_read_back_under_the_trainers_names(miniature, tmp_path):
    base = miniature("qwen3-moe")
    trainer = trained(published(base), tmp_path / "run")
    assert_alike(trainer.model, published(tmp_path / "run"))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(runs.column(tmp_path / "run", "eval_loss")[0], abs=1e-5)
    trainer.save_model(tmp_path / "copy")
    export(str(tmp_path / "run"), str(tmp_path / "half"), dtype="bfloat16")
    assert results.shapes(tmp_path / "copy") == results.shapes(tmp_path / "half") == results.shapes(base)
    assert {tensor.dtype for tensor in results.tensors(tmp_path / "half").values()} == {torch.bfloat16}
    for name in ("config.json", "tokenizer_config.json"):
        assert (tmp_path / "copy" / name).read_bytes() == (tmp_path / "run" / name).read_bytes()


@pytest.mark.parametrize("how", ["in 16 bits", "in 4 bits", "with a new token"])
def test_the_adapter_of_a_loaded_model_merges(tiny_model, tmp_path, how):
    model, words = in_4bit(tiny_model) if how == "in 4 bits" else oracle.load(tiny_model), None
    if how == "in 16 bits":
        model = model.bfloat16().float()
        model.config.pad_token_id = 7
    if how == "with a new token":
        words = AutoTokenizer.from_pretrained(tiny_model)
        words.add_tokens([f"<extra{number}>" for number in range(386 - len(words))])
        model.resize_token_embeddings(len(words))
    trainer = trained(model, tmp_path / "run", LoraConfig(target_modules="all-linear"), words)
    export(str(tmp_path / "run"), str(tmp_path / "merged"), merge=True)
    merged = oracle.load(tmp_path / "merged")
    assert_alike(merged, trainer.model, 0.1 if how == "in 16 bits" else 1e-3)
    assert merged.config.pad_token_id == (7 if how == "in 16 bits" else None)


def test_an_adapter_is_not_merged_into_files_that_the_script_departed_from(tiny_model, tmp_path):
    model = oracle.load(tiny_model)
    model.model.layers[1].mlp.up_proj.weight.data *= 1.05
    trained(model, tmp_path / "run", LoraConfig())
    with pytest.raises(UserError, match="changed its model.layers.1.mlp.up_proj.weight.*merge_and_unload"):
        export(str(tmp_path / "run"), str(tmp_path / "merged"), merge=True)


@pytest.mark.parametrize("has_base", [True, False])
def test_a_mixture_of_version_0_1_is_exported_with_its_experts_one_by_one(tmp_path, capsys, has_base):
    case = RELEASED / "0.1/full-mixture"
    base = str(case / "base") if has_base else str(tmp_path / "gone")
    export(str(case / "run"), str(tmp_path / "out"), model_name_or_path=base)
    assert results.shapes(tmp_path / "out") == results.shapes(case / "base")
    assert any(".experts.2.w3." in key for key in results.shapes(tmp_path / "out"))
    assert ("transformers' own form" in capsys.readouterr().err) != has_base
    saved = Checkpoint(storage.locate(str(case / "run/checkpoint-2")))
    for name, weight in oracle.load(tmp_path / "out").named_parameters():
        assert torch.equal(weight, saved[name].whole())


def test_a_finished_result_of_version_0_1_is_exported_in_the_right_form(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "0.1/full-mixture", tmp_path / "copy"))
    train(json.loads(Path("settings.json").read_text()))
    right, facts = results.tensors("run"), runs.facts("run")
    state = {name: weight.detach().clone() for name, weight in oracle.load("run").named_parameters()}
    save_file(state, "run/model.safetensors")
    Path("run/run.json").write_text(json.dumps({k: v for k, v in facts.items() if k not in ("published", "loaded")}))
    export("run", "out")
    torch.testing.assert_close(results.tensors("out"), right, rtol=0, atol=0)


@pytest.mark.parametrize("adapter", [None, LoraConfig()], ids=["full", "adapter"])
def test_a_base_with_no_generation_config_gives_a_result_that_is_read_back(tiny_model, tmp_path, adapter):
    base = shutil.copytree(tiny_model, tmp_path / "base", ignore=shutil.ignore_patterns("generation_config.json"))
    trainer = trained(oracle.load(base), tmp_path / "run", adapter, sample_prompts=["cat"])
    assert not (tmp_path / "run/generation_config.json").exists()
    assert json.loads((tmp_path / "run/samples.jsonl").read_text())["prompt"] == "cat"
    assert_alike(trainer.model, load_result(str(tmp_path / "run"))[0])
