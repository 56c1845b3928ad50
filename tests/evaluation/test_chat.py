"""`xlatune chat`, against a conversation with plain transformers."""

import io
import json
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from transformers import AutoTokenizer

from tests.evaluation.conftest import printed
from tests.support import any_model, oracle, tiny
from tests.support.children import train
from xlatune.evaluation import chat
from xlatune.generation.on_device import DeviceGenerator
from xlatune.utils.console import printable

NEW = 7


def said(monkeypatch, output, lines, *flags):
    monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
    return printed("chat", output, f"--max_new_tokens={NEW}", *flags)


def conversation(output, turns, asking):
    """`asking` has a model and a question for each turn."""
    words, text, histories, opening = AutoTokenizer.from_pretrained(output), "", {}, turns
    for model, question in asking:
        turns = [*histories.get(model, opening), {"role": "user", "content": question}]
        prompt = words.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        answer = words.decode(oracle.greedy(model, [prompt], NEW, [words.eos_token_id])[0])
        answer = answer.removesuffix(words.eos_token)
        histories[model] = [*turns, {"role": "assistant", "content": answer.strip() or answer}]
        text += f"{answer}\n"
    return printable(text)


@pytest.mark.parametrize("method", ["full", "dora"])
def test_each_model_has_its_own_history(trained, tiny_model, monkeypatch, method):
    output = trained(method)
    base, tuned = oracle.load(tiny_model), oracle.load_output(output, tiny_model)
    lines = ["red cat", "", "/base", "owl", "/tuned", "dog", "/clear", "/system moon", "/base", "owl", "/exit", "cat"]
    first = conversation(
        output, [{"role": "system", "content": "sings"}], [(tuned, "red cat"), (base, "owl"), (tuned, "dog")]
    )
    second = conversation(output, [{"role": "system", "content": "moon"}], [(base, "owl")])
    assert said(monkeypatch, output, lines, "--system_prompt=sings") == first + second
    assert len(set(first.splitlines() + second.splitlines())) > 2


def test_an_answer_is_shown_as_it_grows(trained, monkeypatch):
    pieces = []
    monkeypatch.setattr(chat._Printer, "on_finalized_text", lambda self, text, stream_end=False: pieces.append(text))
    said(monkeypatch, trained("full"), ["red cat"], "--base", "--temperature=5", "--max_new_tokens=60")
    assert sum(map(bool, pieces[:-1])) > 1


@pytest.mark.parametrize("changes", [{}, {"use_peft": True}])
def test_a_model_that_our_cache_does_not_cover_answers_on_the_host(settings, tmp_path, monkeypatch, capsys, changes):
    base = any_model.model(tmp_path, "bloom")
    given = settings(8, "few", model_name_or_path=base, backend="cpu", learning_rate=2e-2, sample_max_tokens=NEW)
    output = train(given | changes | {"sample_prompts": ["owl"]}).output_dir
    assert "transformers will answer sample_prompts on the host" in capsys.readouterr().err
    asking = [(oracle.load(base), "owl"), (oracle.load_output(output, base), "cat")]
    assert said(monkeypatch, output, ["owl", "/tuned", "cat"], "--base") == conversation(output, [], asking)
    assert "transformers answers on the host, as its attention" in capsys.readouterr().err
    samples = json.loads(Path(output, "samples.jsonl").read_text())
    texts = samples["earlier"][0]["answer"], samples["answer"]
    assert [printable(f"{text}\n") for text in texts] == [conversation(output, [], [(m, "owl")]) for m, _ in asking]


def test_prompts_have_the_form_that_the_run_trained_on(settings, miniature, tmp_path):
    asked = {"backend": "cpu", "max_steps": 1, "sample_prompts": ["owl"], "max_length": 256, "use_peft": True}
    thought = [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "dog", "reasoning_content": "red"}]
    cases = {
        "owl": ("qwen3", {"prompt": "cat", "completion": " dog"}),
        "assistant\n<think>\n": ("qwen3.5", {"messages": thought}),
    }
    for ending, (name, record) in cases.items():
        data, base = tiny.write_jsonl(tmp_path / "data.jsonl", [record]), miniature(name)
        with patch.object(DeviceGenerator, "generate", return_value=[[5]]) as generate:
            output = train(settings(model_name_or_path=base, dataset_name=data, **asked)).output_dir
            printed("chat", output, "--ask=owl")
        words = AutoTokenizer.from_pretrained(output)
        assert [words.decode(call.args[0][0]).endswith(ending) for call in generate.call_args_list] == [True] * 3
