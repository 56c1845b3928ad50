import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel
from safetensors.torch import load_file
from transformers import AutoTokenizer, GenerationConfig

import xlatune
from tests.gpu_backend.test_parity import in_4bit
from tests.support import oracle, runs, servers, tiny
from tests.support.children import train
from xlatune import UserError
from xlatune.cli import main

TOKENS = torch.arange(200, 300)[None]


def export(*words):
    return main(["export", *map(str, words)])


@pytest.mark.parametrize(
    ("model", "changes", "stays_tied"),
    [
        ({}, {}, True),
        ({}, {"use_dora": True}, True),
        ({}, {"use_rslora": True, "lora_modules_to_save": ["embed_tokens", "norm"]}, True),
        ({}, {"lora_modules_to_save": ["lm_head"]}, True),
        ({}, {"lora_target_modules": ["q_proj", "lm_head", "embed_tokens"]}, False),
        ({"tie_word_embeddings": False}, {"lora_modules_to_save": ["lm_head"]}, False),
        ({"model_type": "gpt2", "num_key_value_heads": 4}, {"use_dora": True}, True),
        ({}, {"load_in_4bit": True, "use_dora": True}, True),
        ({"model_type": "mixtral", "num_local_experts": 4}, {}, True),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow(but=["model[0246]-*"])
def test_the_merged_model_gives_the_adapters_logits(settings, chat_files, tmp_path, model, changes, stays_tied):
    base, (path, held_out) = tiny.model(tmp_path / "base", **model), chat_files["held_out"]
    given = settings(
        backend="cpu",
        model_name_or_path=base,
        use_peft=True,
        learning_rate=1e-2,
        save_steps=2,
        eval_dataset_name=path,
        **changes,
    )
    result = train(given)
    assert export(result.output_dir, "--output_dir", tmp_path / "merged", "--merge", "--max_shard_size", "300KB") == 0

    adapted = PeftModel.from_pretrained(
        in_4bit(base) if "load_in_4bit" in changes else oracle.load(base), result.output_dir
    ).eval()
    merged, loading = oracle.load(tmp_path / "merged", output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    torch.testing.assert_close(merged(TOKENS).logits, adapted(TOKENS).logits, atol=1e-4, rtol=1e-4)
    assert (merged(TOKENS).logits - oracle.load(base)(TOKENS).logits).abs().max() > 0.1
    assert oracle.saved_loss(tmp_path / "merged", None, held_out) == pytest.approx(result.eval_loss, abs=1e-4)
    assert (merged.get_input_embeddings().weight is merged.get_output_embeddings().weight) == stays_tied
    assert len(list((tmp_path / "merged").glob("model-*.safetensors"))) > 2


@pytest.mark.parametrize(
    ("backend", "tied", "use_peft"), [("cpu", True, True), ("xla", False, True), ("cpu", True, False)]
)
@pytest.mark.slow(but=["cpu-True-True"])
def test_a_base_model_learns_its_new_tokens_and_stops_on_them(xla, cpu, settings, tmp_path, backend, tied, use_peft):
    words = tiny.tokenizer(None, ["<eos>"])
    base = tiny.model(tmp_path / "base", words=words, vocab_size=len(words), tie_word_embeddings=tied, eos_token_id=0)
    records = [{"question": word, "answer": "moon"} for word in tiny.WORDS]
    data = tiny.write_jsonl(tmp_path / "data.jsonl", records)
    given = settings(
        4 if backend == "xla" else 2,
        model_name_or_path=base,
        dataset_name=data,
        eval_dataset_name=data,
        use_peft=use_peft,
    )
    output = (xla(4) if backend == "xla" else cpu(2)).train(given | {"max_steps": 25, "learning_rate": 1e-2})
    assert export(output, "--output_dir", tmp_path / "merged", "--merge") == 0

    tokenizer, merged = AutoTokenizer.from_pretrained(tmp_path / "merged"), oracle.load(tmp_path / "merged")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "cat"}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = merged.generate(**prompt, max_new_tokens=9, do_sample=False)
    assert tokenizer.decode(answer[0, prompt["input_ids"].shape[1] :]) == "moon<|im_end|>"
    assert len(tokenizer) == len(words) + 2
    chats = [
        {"messages": [{"role": "user", "content": r["question"]}, {"role": "assistant", "content": "moon"}]}
        for r in records
    ]
    assert oracle.saved_loss(tmp_path / "merged", None, chats) == pytest.approx(
        runs.column(output, "eval_loss")[-1], abs=1e-4
    )
    if use_peft:
        torch.testing.assert_close(
            AutoPeftModelForCausalLM.from_pretrained(output)(answer).logits, merged(answer).logits, atol=1e-4, rtol=1e-4
        )


@pytest.fixture(scope="module")
def adapter(cpu, settings):
    return Path(cpu(2).train(settings(2, use_peft=True, save_steps=1)))


def test_a_sharded_adapter_is_saved_whole_and_loads_both_ways(adapter, tiny_model, tmp_path):
    """Elsewhere: one rank alone enters a collective and the save hangs, or the file comes out empty."""
    assert export(adapter / "checkpoint-2", "--output_dir", tmp_path) == 0
    for folder in (adapter, tmp_path):
        tensors = load_file(folder / "adapter_model.safetensors")
        assert len(tensors) == 28
        assert all(tensor.any() for tensor in tensors.values())
        plain = oracle.load(tiny_model)
        plain.load_adapter(str(folder))  # transformers' own add_adapter route
        torch.testing.assert_close(plain(TOKENS).logits, oracle.load_output(folder, tiny_model)(TOKENS).logits)
    assert GenerationConfig.from_pretrained(tmp_path).eos_token_id == 1
    assert "| Steps | 2 |" in (tmp_path / "README.md").read_text()
    assert (
        AutoTokenizer.from_pretrained(tmp_path).chat_template == AutoTokenizer.from_pretrained(tiny_model).chat_template
    )


def test_export_refuses_what_would_lose_or_mix_things(adapter, tiny_model, tmp_path, capsys):
    other = tiny.model(tmp_path / "other", initializer_range=0.11)
    cases = {
        "not the model that this adapter was trained on": [
            adapter,
            "--output_dir",
            tmp_path / "a",
            "--merge",
            "--model_name_or_path",
            other,
        ],
        "already holds a model": [adapter, "--output_dir", other],
        "Export into a new one": [adapter, "--output_dir", tiny_model, "--overwrite_output_dir"],
        "holds no run and no whole checkpoint": [tmp_path / "nothing", "--output_dir", tmp_path / "a"],
        "holds a model, but no record of its run": [tiny_model, "--output_dir", tmp_path / "a"],
        "Put a path before the flags": ["--merge", tmp_path / "nothing", "--output_dir", tmp_path / "a"],
        "a size such as": [adapter, "--output_dir", tmp_path / "a", "--max_shard_size", "big"],
        "Did you mean --merge": [adapter, "--output_dir", tmp_path / "a", "--mrege"],
    }
    for message, words in cases.items():
        assert export(*words) == 2
        assert message in capsys.readouterr().err
    moved = shutil.copytree(tiny_model, tmp_path / "moved")
    assert (
        export(
            adapter,
            "--output_dir",
            other,
            "--merge",
            "--overwrite_output_dir",
            "--model_name_or_path",
            moved,
            "--dtype",
            "bfloat16",
        )
        == 0
    )
    assert {tensor.dtype for tensor in load_file(Path(other, "model.safetensors")).values()} == {torch.bfloat16}
    assert json.loads(Path(other, "config.json").read_text())["dtype"] == "bfloat16"


def test_push_to_hub_sends_the_model_and_nothing_else(settings, monkeypatch):
    given = settings(backend="cpu", use_peft=True, push_to_hub=True, hub_model_id="team/model")
    with servers.hub() as (address, files):
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "hf_reads")
        with pytest.raises(UserError, match="HF_TOKEN"):
            train(given)
        assert not Path(given["output_dir"]).exists()
        monkeypatch.setenv("HF_TOKEN", "hf_writes")
        train(given)
    assert "private" in json.dumps(files.pop("request"))
    assert {"adapter_model.safetensors", "adapter_config.json", "README.md", "tokenizer.json"} <= files.keys()
    assert b'name = "team/' in files["README.md"]
    assert not [name for name in files if "checkpoint" in name or name in ("run.json", "metrics.jsonl")]
    local = json.loads(Path(given["output_dir"], "adapter_config.json").read_text())
    assert json.loads(files.pop("adapter_config.json")) == local | {"base_model_name_or_path": None}
    assert all(content == Path(given["output_dir"], name).read_bytes() for name, content in files.items())


@pytest.mark.parametrize("use_peft", [False, True])
def test_a_base_that_has_gone_is_named_with_the_cure(settings, tiny_model, tmp_path, capsys, use_peft):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    run = train(settings(backend="cpu", model_name_or_path=str(base), use_peft=use_peft, max_steps=1)).output_dir
    shutil.rmtree(base)
    assert export(run, "--output_dir", tmp_path / "plain") == 0
    for flags in (["--merge"], ["--gguf", "f16"]) if use_peft else ():
        assert export(run, "--output_dir", tmp_path / "other", *flags) == 2
        assert f"no longer in {base}. Give its place as --model_name_or_path" in capsys.readouterr().err


def test_an_adapter_is_not_put_on_a_model_that_it_does_not_fit(settings, miniature, tmp_path, capsys):
    run = train(settings(backend="cpu", use_peft=True, max_steps=1)).output_dir
    assert export(run, "--output_dir", tmp_path, "--model_name_or_path", miniature("gemma3")) == 2
    assert "has none of the layers that this adapter was trained on" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_an_adapter_with_no_task_type_loads_through_pefts_auto_class(settings, tiny_model, tmp_path):
    given = settings(backend="cpu", max_steps=1)
    trainer = xlatune.SFTTrainer(oracle.load(tiny_model), peft_config=LoraConfig(target_modules="all-linear"), **given)
    trainer.train()
    trainer.save_model(tmp_path)
    for folder in (given["output_dir"], tmp_path):
        loaded = AutoPeftModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(loaded(TOKENS).logits, trainer.model.eval()(TOKENS).logits, atol=1e-4, rtol=1e-4)
