import json
from pathlib import Path
from unittest.mock import patch

import pytest
from transformers import AutoTokenizer

from tests.support import oracle, runs
from tests.support.children import train, train_until
from xlatune.backends.eager import EagerBackend
from xlatune.export.export import export

ASKED = {"sample_prompts": ["red cat", "owl"], "sample_max_tokens": 8, "system_prompt": "moon"}
LORA = {"use_peft": True, "learning_rate": 3e-2}


def samples(output):
    return [json.loads(line) for line in Path(output, "samples.jsonl").read_text().splitlines()]


def answer(model, output, question):
    words = AutoTokenizer.from_pretrained(output)
    turns = [{"role": "system", "content": "moon"}, {"role": "user", "content": question}]
    prompt = words.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    return words.decode(oracle.greedy(model, [prompt], 8, [words.eos_token_id])[0]).removesuffix(words.eos_token)


def test_they_are_each_evaluated_steps_answers_across_a_stop_and_change_no_loss(
    settings, xla, cpu, tiny_model, chat_files, tmp_path
):
    shared = LORA | ASKED | {"eval_dataset_name": chat_files["held_out"][0], "eval_steps": 2, "save_steps": 2}
    on_xla = xla(4).submit(train, xla(4).settings(settings(4, **shared)))
    train_until(given := settings(2, backend="cpu", **shared) | {"per_device_train_batch_size": 8}, 2)
    output = cpu(2).train(given | {"per_device_train_batch_size": 4})
    export(f"{output}/checkpoint-2", str(tmp_path))
    before, meanwhile, after = oracle.load(tiny_model), *(oracle.load_output(f, tiny_model) for f in (tmp_path, output))
    wanted = [
        {
            "prompt": question,
            "answer": answer(after, output, question),
            "earlier": [{"step": n, "answer": answer(m, output, question)} for n, m in ((0, before), (2, meanwhile))],
        }
        for question in ASKED["sample_prompts"]
    ]
    assert samples(output) == samples(on_xla.result().output_dir) == wanted
    assert wanted[0]["answer"] != wanted[0]["earlier"][0]["answer"]
    unasked = train(settings(backend="cpu", **shared | {"sample_prompts": None})).output_dir
    for asked in (output, on_xla.result().output_dir):
        assert runs.column(asked) == pytest.approx(runs.column(unasked), abs=1e-4)
    assert len(runs.facts(on_xla.result().output_dir)["graphs"]) == 5


def test_a_finished_run_answers_new_prompts(settings, tiny_model):
    given = settings(backend="cpu", **LORA | ASKED)
    train(given)
    output = train(given | {"sample_prompts": ["dog"]}).output_dir
    assert [line["answer"] for line in samples(output)] == [
        answer(oracle.load_output(output, tiny_model), output, "dog")
    ]


def test_a_failure_on_the_device_costs_neither_the_run_nor_the_answers(settings, tiny_model, capsys):
    with patch.object(EagerBackend, "decoding", side_effect=RuntimeError("RESOURCE_EXHAUSTED")):
        output = train(settings(backend="cpu", **LORA | ASKED)).output_dir
    assert "No sample answers on the device" in capsys.readouterr().err
    assert samples(output)[1]["answer"] == answer(oracle.load_output(output, tiny_model), output, "owl")
