"""What a run hands over, in plain transformers and peft, and through `predict`."""

import csv
import json
from pathlib import Path
from unittest.mock import patch

import pandas
import pytest
import torch
from transformers import AutoTokenizer, pipeline

import xlatune
from tests.classification import job
from tests.evaluation.conftest import printed, refusal
from tests.support import oracle, runs, tiny
from xlatune.inference.output import Output

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NEW = job.records(14, seed=5)
TEXTS = [one["text"] for one in NEW]


def shares_by(model, texts=TEXTS, **options):
    found = xlatune.predict(model, texts, backend="cpu", **options)
    return torch.tensor([list(one["probabilities"].values()) for one in found])


@pytest.mark.slow(but=["soft"])
@pytest.mark.parametrize("kind", job.PROBLEMS)
def test_predict_gives_what_plain_peft_gives(kind, finished, tiny_model):
    logits, found = (
        job.logits_of(finished(kind), tiny_model, TEXTS),
        xlatune.predict(finished(kind), NEW, backend="cpu"),
    )
    assert [{name: one[name] for name in ("text", "label")} for one in found] == NEW
    given = [one["prediction"] for one in found]
    if kind == "regression":
        assert given == pytest.approx(logits[:, 0].tolist(), abs=1e-4) and logits.std() > 0.3
        return
    shares = logits.sigmoid() if kind == "multi" else logits.softmax(-1)
    torch.testing.assert_close(torch.tensor([[*one["probabilities"].values()] for one in found]), shares)
    if kind == "multi":
        assert given == [[name for name, share in zip(job.COLOURS, own, strict=True) if share > 0.5] for own in shares]
    else:
        assert given == [one["label"] for one in NEW]


@pytest.mark.slow
def test_predict_is_the_same_on_sharded_devices(finished, xla):
    found = xla(4).call(xlatune.predict, finished(), TEXTS, backend="xla", num_devices=4)
    shares = torch.tensor([list(one["probabilities"].values()) for one in found])
    torch.testing.assert_close(shares, shares_by(finished()), atol=1e-5, rtol=0)


def test_a_merge_is_the_familys_class_and_knows_its_names(finished, tmp_path):
    printed("export", finished(), "--output_dir", tmp_path, "--merge")
    classifier, wanted = pipeline("text-classification", str(tmp_path), batch_size=4), shares_by(finished())
    assert type(classifier.model).__name__ == "LlamaForSequenceClassification"
    found = classifier(TEXTS)
    assert [one["label"] for one in found] == [one["label"] for one in NEW]
    assert [one["score"] for one in found] == pytest.approx(wanted.amax(1).tolist(), abs=1e-4)
    torch.testing.assert_close(shares_by(str(tmp_path)), wanted, atol=1e-4, rtol=0)
    assert not (tmp_path / "generation_config.json").exists()


FAMILIES = ["llama3.2", "qwen3-moe", "qwen3.5", "qwen3.5-moe", "gemma3", "gemma4", "gpt-oss", "mistral3"]
FAMILIES += ["glm4.7-flash", "lfm2"]


@pytest.mark.slow(but=["lfm2-lora"])
@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_cards_code_gives_predicts_answer_in_every_family(
    family, method, classify, miniature, cpu, tmp_path, monkeypatch
):
    own = {"model_name_or_path": miniature(family), "input_template": "Is it {text}?"} | runs.METHODS[method]
    output = cpu(1).train(classify(**own))
    wanted = shares_by(output, ["Hello!"])
    assert wanted.std() > 3e-3
    printed("export", output, "--output_dir", tmp_path, *["--merge", "--dtype", "float32"] * (method == "lora"))
    for folder in (output, tmp_path):
        torch.testing.assert_close(job.run_card(folder, monkeypatch)["scores"], wanted, atol=2e-4, rtol=0)


@pytest.mark.slow
def test_so_it_does_for_an_adapter_on_four_bits(classify, cpu, monkeypatch):
    output = cpu(1).train(classify(use_peft=True, load_in_4bit=True, max_steps=6))
    found = job.run_card(output, monkeypatch)
    assert "4bit" in str(found["model"])
    torch.testing.assert_close(found["scores"], shares_by(output, ["Hello!"]), atol=2e-2, rtol=0)


def test_label_tokens_are_scored_by_the_output_layer_and_the_result_answers(classify, cpu, tiny_model, monkeypatch):
    words = {"cat": "red cat", "dog": "red dog", "owl": "owl"}
    output = cpu(1).train(classify(head="label_tokens", label_words=words, max_steps=30, eval_fraction=0.2))
    model, tokenizer, wanted = oracle.load_output(output, tiny_model), AutoTokenizer.from_pretrained(output), []
    (red, cat), (_, dog), (owl,) = (tokenizer(word).input_ids for word in words.values())
    for text in TEXTS:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        logits = model(torch.tensor([[*prompt["input_ids"], red]])).logits[0].detach()
        first, second = logits[-2, [red, owl]].softmax(0), logits[-1, [cat, dog]].softmax(0)
        wanted.append([*(first[0] * second), first[1]])
    torch.testing.assert_close(shares_by(output), torch.tensor(wanted), atol=1e-5, rtol=0)
    answers = xlatune.generate(output, TEXTS, backend="cpu", temperature=0, max_new_tokens=5)
    assert {one["answers"][0]["text"] for one in answers} <= {*words.values()}
    assert job.run_card(output, monkeypatch)["prompt"] == "Hello!"


def test_a_head_goes_on_from_an_adapter_and_from_a_merge(finished, classify, cpu, tmp_path):
    printed("export", finished(), "--output_dir", tmp_path, "--merge")
    for start in ({"use_peft": True, "adapter_name_or_path": finished()}, {"model_name_or_path": str(tmp_path)}):
        assert runs.column(cpu(1).train(classify(max_steps=1, **start)))[0] < 0.1
        other = cpu(1).train(classify(job.records(24, "multi"), max_steps=1, **start))
        assert runs.column(other)[0] == pytest.approx(0.6931, abs=1e-4)


def test_a_classifier_goes_on_from_a_fine_tune(classify, settings, cpu, tiny_model):
    tuned = cpu(1).train(settings(use_peft=True, learning_rate=1e-2, lora_modules_to_save=["lm_head"]))
    output = cpu(1).train(classify(use_peft=True, adapter_name_or_path=tuned))
    torch.testing.assert_close(shares_by(output), job.logits_of(output, tiny_model, TEXTS).softmax(-1))


def test_a_file_keeps_its_order_its_ids_and_its_text_in_each_form(finished, tmp_path):
    rows = [{"id": f"00{number}", "body": text} for number, text in enumerate(["=1+1 cat", "", *TEXTS])]
    flags = ("--dataset_name", job.write_csv(tmp_path / "test.csv", rows), "--dataset_text_field", "body")
    for form in ("csv", "jsonl", "parquet"):
        printed("predict", finished(), *flags, "--output_file", tmp_path / f"out.{form}", "--backend", "cpu")
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert lines == pandas.read_parquet(tmp_path / "out.parquet").to_dict("records")
    assert [{name: line[name] for name in ("id", "body")} for line in lines] == rows
    table = list(csv.DictReader((tmp_path / "out.csv").open()))
    assert list(table[0]) == ["id", "body", "prediction", *(f"probability_{name}" for name in job.ANIMALS)]
    assert (table[0]["id"], table[0]["body"]) == ("000", "'=1+1 cat")
    assert [float(row["probability_owl"]) for row in table] == [line["probabilities"]["owl"] for line in lines]


def test_an_empty_text_keeps_its_row_and_a_changed_cell_is_told_of(finished, tmp_path, capsys):
    for number, content in enumerate(['text\n@cat\n""\n\nowl\n', "text,more\n@cat,\n,\nowl,\n,\n"]):
        (given := tmp_path / f"{number}.csv").write_text(content)
        made = tmp_path / f"out{number}.csv"
        printed("predict", finished(), "--dataset_name", given, "--output_file", made, "--backend", "cpu")
        assert [row["text"] for row in csv.DictReader(made.open())] == ["'@cat", "", "owl"]
        assert "such as '@cat', gets an apostrophe" in capsys.readouterr().err
    given, made = tmp_path / "book.xlsx", tmp_path / "book.csv"
    pandas.DataFrame({"text": ["cat", None, "owl"]}).to_excel(given, index=False)
    printed("predict", finished(), "--dataset_name", given, "--output_file", made, "--backend", "cpu")
    assert [row["text"] for row in csv.DictReader(made.open())] == ["cat", "", "owl"]


def test_a_prediction_that_is_interrupted_ends_with_the_same_bytes(finished, tmp_path):
    data, add = tiny.write_jsonl(tmp_path / "data.jsonl", job.records(300, seed=6)), Output.add

    def predict(name):
        printed("predict", finished(), "--dataset_name", data, "--output_file", tmp_path / name, "--backend", "cpu")
        return (tmp_path / name).read_bytes()

    def interrupted(*given):
        add(*given)
        raise KeyboardInterrupt

    with patch.object(Output, "add", interrupted), pytest.raises((KeyboardInterrupt, AssertionError)):
        predict("broken.csv")
    assert len((tmp_path / "broken.csv").read_text().splitlines()) == 129
    with patch.object(Output, "add", side_effect=add, autospec=True) as calls:
        assert predict("broken.csv") == predict("whole.csv") and calls.call_count == 2 + 3


def test_the_limit_of_training_holds_for_new_texts(classify, cpu, tiny_model, capsys):
    output = cpu(1).train(classify(max_length=4, truncation_side="left", use_peft=True))
    tokenizer, _ = AutoTokenizer.from_pretrained(output), capsys.readouterr()
    ends = [tokenizer.decode(tokenizer(text).input_ids[-4:]) for text in TEXTS]
    torch.testing.assert_close(shares_by(output), job.logits_of(output, tiny_model, ends).softmax(-1))
    assert "is cut at its start" in capsys.readouterr().err


def test_each_command_says_what_it_cannot_take(finished, tiny_model, tmp_path, capsys):
    data = ("--dataset_name", tiny.write_jsonl(tmp_path / "data.jsonl", NEW), "--backend", "cpu")
    output = ("--output_file", tmp_path / "out.csv")
    assert "Use `xlatune predict`" in refusal(capsys, "generate", finished(), *data, *output)
    assert "is no classifier or reward model" in refusal(capsys, "predict", tiny_model, *data, *output)
    assert "no place for this head" in refusal(capsys, "export", finished(), "--output_dir", tmp_path, "--gguf", "f16")
    other = ("--dataset_name", job.write_csv(tmp_path / "other.csv", [{"id": 1, "body": "cat"}]), *data[2:])
    assert "--dataset_text_field body" in refusal(capsys, "predict", finished(), *other, *output)
    long = tiny.write_jsonl(tmp_path / "long.jsonl", [{"text": "cat"}, {"text": "cat " * 2000}])
    assert "line 2: it has 2,001 tokens" in refusal(capsys, "predict", finished(), *data, data[0], long, *output)
    assert not Path(output[1]).exists()
