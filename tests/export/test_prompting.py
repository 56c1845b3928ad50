"""Without xlatune, a result is prompted as it was trained."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import pytest
from transformers import AutoProcessor, AutoTokenizer

from tests.support import miniatures, runs, tiny
from tests.support.children import train
from xlatune.cli import main

SYSTEM = 'Say "arr" {{ é }}\n\\'
ASKED = [{"role": "user", "content": "Hello!"}]
CHAT = {"messages": [*ASKED, {"role": "assistant", "content": "owl owl owl"}]}


def export(source, folder, *flags):
    assert main(["export", str(source), "--output_dir", str(folder), *flags]) == 0
    return folder


def prompt(folder, turns=ASKED, kind=AutoTokenizer, **keywords):
    words = kind.from_pretrained(folder)
    return words.apply_chat_template(turns, add_generation_prompt=True, tokenize=False, **keywords)


@pytest.fixture(scope="module")
def tune(settings, tmp_path_factory):
    def run(record, **changes):
        data = tiny.write_jsonl(tmp_path_factory.mktemp("data") / "data.jsonl", [record])
        given = {"backend": "cpu", "max_length": 128, "max_steps": 30, "learning_rate": 5e-3, "packing": False}
        given = settings(dataset_name=data, per_device_train_batch_size=1, **given | {"use_peft": True} | changes)
        train(given)
        return given

    return run


def by_the_card(folder, capsys):
    """The prompt, the answer and the model."""
    capsys.readouterr()
    with contextlib.chdir(folder):
        exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text(), re.S)[1], names := {})
    return names["tokenizer"].decode(names["inputs"]["input_ids"][0]), capsys.readouterr().out, names["model"]


def by_chat(run, capsys):
    capsys.readouterr()
    assert main(["chat", run, "--backend", "cpu", "--ask", "Hello!"]) == 0
    return capsys.readouterr().out


@pytest.fixture(scope="module")
def pirate(tune, tiny_model, tmp_path_factory):
    """Its publisher asks for sampling and a penalty, as Qwen2.5's does."""
    base = shutil.copytree(tiny_model, tmp_path_factory.mktemp("pirate") / "base")
    sampling = {"eos_token_id": 1, "do_sample": True, "temperature": 9.0, "repetition_penalty": 50.0}
    (base / "generation_config.json").write_text(json.dumps(sampling))
    return tune(CHAT, model_name_or_path=str(base), system_prompt=SYSTEM, save_steps=30)


def test_the_saved_template_defaults_to_the_system_prompt(pirate, tiny_model, tmp_path, capsys):
    run, wanted = Path(pirate["output_dir"]), prompt(tiny_model, [{"role": "system", "content": SYSTEM}, *ASKED])
    own = [{"role": "system", "content": "Mine."}, *ASKED]
    answer = by_chat(str(run), capsys)
    assert answer == "owl owl owl\n"
    merged = export(run, tmp_path / "merged", "--merge")
    assert "system prompt" in capsys.readouterr().err
    for folder in (run, merged, export(run / "checkpoint-30", tmp_path / "adapter")):
        assert by_the_card(folder, capsys)[:2] == (wanted, answer)
        assert prompt(folder, own) == prompt(tiny_model, own)
        assert "system prompt" in (folder / "README.md").read_text()
        assert (folder / "chat_template.jinja").read_text().count("arr") == 1
    assert miniatures.template_of(run / "checkpoint-30/model") == miniatures.template_of(tiny_model)
    train(pirate)
    assert "already holds this run, finished" in capsys.readouterr().err


def test_a_run_from_before_the_defaults_gets_them_when_it_is_exported(pirate, tiny_model, tmp_path):
    run = shutil.copytree(pirate["output_dir"], tmp_path / "run")
    record = runs.facts(run) | {"prompting": {"as_text": False, "chat_template_kwargs": {}}}
    (run / "run.json").write_text(json.dumps(record))
    shutil.copy(Path(tiny_model, "chat_template.jinja"), run)
    assert SYSTEM in prompt(export(run, tmp_path / "again"))


def test_a_run_on_pairs_of_texts_is_prompted_with_text_and_its_label_is_shown(tune, tmp_path, capsys):
    words = tiny.tokenizer(specials=("<|spam|>", tiny.START, tiny.END))
    base = tiny.model(tmp_path / "base", words=words, eos_token_id=2)
    run = tune({"prompt": "Hello!", "completion": "<|spam|>"}, model_name_or_path=base, use_peft=False)["output_dir"]
    assert by_the_card(run, capsys)[:2] == ("Hello!", "<|spam|>\n")
    assert miniatures.template_of(run) == miniatures.template_of(base)


@pytest.mark.slow
def test_a_run_that_reasons_has_the_switch_on(tune, miniature, tmp_path, capsys):
    base, answer = miniature("qwen3.5"), {"role": "assistant", "reasoning_content": "red cat", "content": "owl"}
    run = tune({"messages": [*ASKED, answer]}, model_name_or_path=base, system_prompt="brief")["output_dir"]
    turns = [{"role": "system", "content": "brief"}, *ASKED]
    wanted = prompt(base, turns, enable_thinking=True)
    assert by_the_card(run, capsys)[:2] == (wanted, by_chat(run, capsys))
    merged = export(run, tmp_path, "--merge")
    assert prompt(merged) == wanted != prompt(base, turns)
    assert prompt(merged, enable_thinking=False) == prompt(base, turns, enable_thinking=False) != wanted
    # Its publisher has the template in two files, and programs differ in which they read.
    assert json.loads((merged / "tokenizer_config.json").read_text())["chat_template"] == miniatures.template_of(merged)


def test_a_template_that_takes_only_parts_gets_parts(tune, miniature, capsys):
    base = miniature("smolvlm")
    run = tune(CHAT, model_name_or_path=base, system_prompt="brief")["output_dir"]
    turns = [
        {"role": role, "content": [{"type": "text", "text": text}]}
        for role, text in (("system", "brief"), ("user", "Hello!"))
    ]
    assert by_the_card(run, capsys)[0] == prompt(base, turns)
    assert prompt(run, turns[1:], AutoProcessor) == prompt(base, turns, AutoProcessor)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_card_of_a_qlora_adapter_loads_the_weights_that_it_was_trained_on(tune, capsys):
    run = tune(CHAT, load_in_4bit=True)["output_dir"]
    _, answer, model = by_the_card(run, capsys)
    assert answer == "owl owl owl\n" and getattr(model, "is_loaded_in_4bit", False)
