"""From a published model to one that answers in plain transformers, for every miniature."""

import json
import re
from pathlib import Path

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoTokenizer, GenerationConfig

from tests.support import days, miniatures, runs, tiny
from tests.support.children import train, train_until
from xlatune.cli import main

ANSWERS = {"red cat": "blue owl sings", "green dog": "moon over bridge"}
STEPS = 60
# Towers, prediction layers, and the keys and values of the Gemma 4 layers that use another's.
UNUSED = r"visual|_tower|projector|embed_(vision|audio)|^mtp|^model\.layers\.2\.|layers\.[23]\.self_attn\.[kv]_"
# What else the default adapter leaves alone.
FROZEN = r"norm|embed_tokens|lm_head|bias$|A_log|conv1d|conv\.conv|sinks|layer_scalar"


def asking(folder, question):
    """Mistral's default system prompt would be a thousand of a miniature's tokens."""
    has_long_default = "You are Mistral" in miniatures.template_of(folder)
    return [{"role": "system", "content": "Say."}] * has_long_default + [{"role": "user", "content": question}]


@pytest.fixture(params=miniatures.FAMILIES)
def given(request, miniature, tmp_path):
    records = [
        {"messages": [*asking(miniature(request.param), question), {"role": "assistant", "content": answer}]}
        for question, answer in ANSWERS.items()
    ]
    return {
        "model_name_or_path": miniature(request.param),
        "dataset_name": tiny.write_jsonl(tmp_path / "chats.jsonl", records),
        "output_dir": str(tmp_path / "run"),
        "backend": "cpu",
        "max_length": {"gpt-oss": 208, "llama3.2": 96, "mistral3": 64}.get(request.param, 32),
        "packing": False,
        "per_device_train_batch_size": 2,
        "gradient_checkpointing": False,
        "learning_rate": 5e-3,
        "logging_steps": 1,
    }


def load(folder):
    model, report = miniatures.published_class(folder).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model


def assert_answers(model, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for question, answer in ANSWERS.items():
        chat = asking(folder, question)
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        said = model.generate(**inputs, max_new_tokens=20, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        # What precedes the answer is the template's: an empty thought, or gpt-oss's channel.
        assert re.fullmatch(rf"(\s|</?think>|final)*{answer}", tokenizer.decode(said, skip_special_tokens=True))
        assert len(said) < 20


def assert_is_the_base_where_untrained(result, base, untrained):
    ours, theirs = miniatures.tensors(result), miniatures.tensors(base)
    assert miniatures.published_class(result) is miniatures.published_class(base)
    assert {name: t.shape for name, t in ours.items()} == {name: t.shape for name, t in theirs.items()}
    same = {name for name, t in theirs.items() if t.dtype == ours[name].dtype and t.equal(ours[name])}
    assert {name for name in theirs if re.search(untrained, name)} - same == set()
    assert not [name for name in same if name.endswith("o_proj.weight") and not re.search(untrained, name)]


@pytest.mark.slow(but=["qwen3.5-moe"])
def test_an_adapter_from_inspection_to_answers(given, tmp_path, capsys):
    base, run = given["model_name_or_path"], given["output_dir"]
    given |= {"use_peft": True, "lora_r": 16, "max_steps": STEPS}
    assert main(["inspect", "--json", *(f"--{name}={value}" for name, value in given.items())]) == 0
    examples = capsys.readouterr().out.splitlines()
    assert all(answer in example for answer, example in zip(ANSWERS.values(), examples, strict=True))

    train_until(given, STEPS // 3)
    # Some templates write the date, and the run must keep the one on which it began.
    with days.later(40):
        train(given)
    assert runs.column(run, "step") == list(range(1, STEPS + 1))
    assert runs.facts(run)["sitting"] == 2

    adapter, merged = str(tmp_path / "adapter"), str(tmp_path / "merged")
    assert main(["export", run, "--output_dir", adapter]) == 0
    assert main(["export", run, "--output_dir", merged, "--merge"]) == 0
    assert AutoTokenizer.from_pretrained(merged).chat_template.endswith(miniatures.template_of(base))

    model = load(base)
    model.generation_config = GenerationConfig.from_pretrained(adapter)
    model = PeftModel.from_pretrained(model, adapter)
    assert get_peft_model_state_dict(model).keys() == load_file(Path(adapter, "adapter_model.safetensors")).keys()
    assert_answers(model, adapter)

    whole = load(merged)
    assert_answers(whole, merged)
    tokens = torch.arange(100, 140)[None]
    with torch.no_grad():
        torch.testing.assert_close(whole(input_ids=tokens).logits, model(input_ids=tokens).logits, atol=1e-3, rtol=0)
    assert_is_the_base_where_untrained(merged, base, f"{UNUSED}|{FROZEN}")


@pytest.mark.slow(but=["llama3.2", "gpt-oss"])
def test_a_full_result_is_the_base_where_it_was_not_trained(given):
    base, result = given["model_name_or_path"], given["output_dir"]
    train(given | {"max_steps": STEPS // 2, "weight_decay": 0.1})
    assert_is_the_base_where_untrained(result, base, f"{UNUSED}|e_score_correction_bias|layer_scalar")
    assert_answers(load(result), result)
    rope = {key: value for key, value in json.loads(Path(base, "config.json").read_text()).items() if "rope" in key}
    assert rope.items() <= json.loads(Path(result, "config.json").read_text()).items()
