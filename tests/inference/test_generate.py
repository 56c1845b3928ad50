"""`xlatune generate` on each kind of model and data, against plain transformers and peft."""

import json
from functools import partial

import pandas as pd
import pytest
import torch
from transformers import AutoTokenizer, BitsAndBytesConfig

import xlatune
from tests.evaluation.conftest import evaluated, printed, refusal
from tests.generation.test_on_device import log_probs_of
from tests.inference.conftest import NEW, asking, greedy, lines_of, texts
from tests.support import oracle, tiny
from tests.support.children import train
from xlatune import UserError, notebook
from xlatune.data.build import DataRequest, build_data
from xlatune.data.formats.generated import by_answer
from xlatune.data.notes import Rules, reading_by
from xlatune.data.prompts import PromptEncoder, asked_by
from xlatune.data.tokenize import ModelLimits
from xlatune.data.types import Item
from xlatune.data.writers import Csv, Jsonl, Parquet
from xlatune.export.export import export
from xlatune.generation.sampling import Sampling
from xlatune.inference import generate as command
from xlatune.inference.options import GenerateOptions
from xlatune.inference.output import Output

QUESTIONS = ["red cat", "owl sings under moon", "dog"]
SYSTEM, ANSWER = {"role": "system", "content": "moon"}, {"role": "assistant", "content": "blue"}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}],
}
TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}},
}


@pytest.fixture
def questions(tmp_path):
    return tiny.write_jsonl(tmp_path / "questions.jsonl", [{"id": n, "question": q} for n, q in enumerate(QUESTIONS)])


def test_a_line_has_the_records_own_columns_and_its_answers(generated, questions, tiny_model):
    lines = generated(questions, "--num_generations=3", "--temperature=0.6", "--top_k=5", "--min_p=0.1", "--logprobs")
    model, words = oracle.load(tiny_model), AutoTokenizer.from_pretrained(tiny_model)
    assert [(list(line), line["id"]) for line in lines] == [(["id", "question", "answers"], n) for n in range(3)]
    for line in lines:
        prompt = words.apply_chat_template(asking(line["question"]), add_generation_prompt=True)["input_ids"]
        assert len({answer["text"] for answer in line["answers"]}) == 3
        for answer in line["answers"]:
            tokens = answer["token_ids"]
            assert answer["log_probs"] == pytest.approx(log_probs_of(model, prompt, tokens), abs=1e-4)
            assert (answer["text"], answer["finish_reason"], len(tokens)) == (words.decode(tokens), "length", NEW)


@pytest.mark.slow
def test_a_records_answers_do_not_depend_on_its_place_or_on_the_devices(
    generated, questions, tmp_path, tiny_model, xla
):
    drawn = {"temperature": 1.0, "top_p": 0.9, "num_generations": 2, "seed": 3, "max_new_tokens": NEW}
    on_xla = xla(4).submit(xlatune.generate, tiny_model, lines_of(questions)[::-1], **xla(4).settings(drawn))
    lines = generated(questions, *(f"--{name}={value}" for name, value in drawn.items()), "--num_devices=2")
    assert on_xla.result()[::-1] == lines


@pytest.mark.slow(but=["full"])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_run_its_checkpoint_and_its_exports_answer_as_they_do_in_transformers(
    generated, questions, settings, tiny_model, chat_files, tmp_path, method
):
    own = {
        "use_peft": method == "lora",
        "learning_rate": 5e-4,
        "system_prompt": "moon",
        "max_steps": 4,
        "save_steps": 2,
    }
    records = [{"question": q, "answer": "cat dog"} for q in ("red", "blue owl", "green", "moon")]
    run = train(
        settings(backend="cpu", dataset_name=tiny.write_jsonl(tmp_path / "train.jsonl", records), **own)
    ).output_dir
    export(f"{run}/checkpoint-2", early := str(tmp_path / "early"))
    export(run, merged := str(tmp_path / "merged"), merge=method == "lora")
    chats, base = [asking(question, SYSTEM) for question in QUESTIONS], oracle.load(tiny_model)
    tuned, before = (greedy(oracle.load_output(one, tiny_model), tiny_model, chats) for one in (run, early))
    assert len({str(one) for one in (tuned, before, greedy(base, tiny_model, chats))}) == 3
    for model, wanted in ((run, tuned), (merged, tuned), (f"{run}/checkpoint-2", before), (early, before)):
        assert texts(generated(questions, model=model)) == wanted
    assert texts(generated(questions, "--base", model=run)) == greedy(base, tiny_model, chats)
    assert printed("chat", early, "--ask", QUESTIONS[0], f"--max_new_tokens={NEW}") == printed(
        "chat", f"{run}/checkpoint-2", "--ask", QUESTIONS[0], f"--max_new_tokens={NEW}"
    )
    data = tiny.write_jsonl(
        tmp_path / "new.jsonl", [*records[:1], *({"question": q, "answer": "owl"} for q in QUESTIONS)]
    )
    of_run, of_export = (
        evaluated(one, "--eval_dataset_name", data, "--generate") for one in (f"{run}/checkpoint-2", early)
    )
    assert of_export["tuned"]["seen_in_training"] == 1
    assert of_export["tuned"]["loss"] == pytest.approx(of_run["tuned"]["loss"], abs=1e-5)
    assert of_export["base"] == (pytest.approx(of_run["base"]) if method == "lora" else None)


def test_a_plain_model_is_evaluated_alone(tiny_model, chat_files, capsys):
    path, records = chat_files["held_out"]
    found = evaluated(tiny_model, "--eval_dataset_name", path, "--backend=cpu")
    assert found["tuned"]["loss"] == pytest.approx(oracle.saved_loss(tiny_model, None, records), abs=1e-4)
    assert (found["base"], found["tuned"]["seen_in_training"]) == (None, None)
    assert "mean_token_accuracy" in printed(
        "eval", tiny_model, "--eval_dataset_name", path, "--generate", "--num_answers=2"
    )
    assert "--eval_dataset_name" in refusal(capsys, "eval", tiny_model)
    assert "has no base" in refusal(capsys, "chat", tiny_model, "--base", "--ask=owl")


def test_an_exported_qlora_with_new_tokens_answers_as_its_run_does(generated, questions, settings, tmp_path):
    base = tiny.model(
        tmp_path / "base", words=tiny.tokenizer(None, ["</s>"]), vocab_size=len(tiny.tokenizer(None, ["</s>"]))
    )
    own = {"model_name_or_path": base, "use_peft": True, "load_in_4bit": True, "max_steps": 2, "learning_rate": 1e-2}
    export(run := train(settings(backend="cpu", **own)).output_dir, str(tmp_path / "adapter"))
    assert generated(questions, "--logprobs", model=tmp_path / "adapter") == generated(
        questions, "--logprobs", model=run
    )


def test_a_run_on_plain_prompts_and_its_export_go_on_from_plain_text(
    generated, questions, settings, tiny_model, tmp_path
):
    data = tiny.write_jsonl(tmp_path / "train.jsonl", [{"prompt": "red", "completion": " owl"}])
    export(run := train(settings(backend="cpu", dataset_name=data, max_steps=1)).output_dir, str(tmp_path / "out"))
    for model in (run, tmp_path / "out"):
        assert texts(generated(questions, model=model)) == greedy(oracle.load(run), run, QUESTIONS)


def test_a_run_on_documents_goes_on_from_a_text_and_is_asked_a_question(generated, questions, settings, tmp_path):
    data = tiny.write_jsonl(tmp_path / "train.jsonl", [{"text": question} for question in QUESTIONS])
    model = oracle.load(run := train(settings(backend="cpu", dataset_name=data, max_steps=1)).output_dir)
    assert texts(generated(data, model=run)) == greedy(model, run, QUESTIONS)
    assert texts(generated(questions, model=run)) == greedy(model, run, map(asking, QUESTIONS))


def test_a_base_model_goes_on_from_its_prompts_also_in_4_bits(generated, questions, tmp_path, capsys):
    base = tiny.model(tmp_path / "base", words=tiny.tokenizer(None))
    assert texts(generated(questions, model=base)) == greedy(oracle.load(base), base, QUESTIONS)
    rounding = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    rounded = oracle.load(base, quantization_config=rounding, device_map="cpu").dequantize().float()
    assert texts(generated(questions, "--load_in_4bit", model=base)) == greedy(rounded, base, QUESTIONS)
    assert "xlatune: warning" not in capsys.readouterr().err


def test_every_record_and_column_is_kept(generated, tmp_path):
    data = tiny.write_jsonl(tmp_path / "q.jsonl", [{"Frage": text} for text in ("cat", "", None, "owl")])
    assert [len(line["answers"]) for line in generated(data)] == [1, 0, 0, 1]
    pd.DataFrame({"prompt": ["é", "b"]}, index=["k1", "k2"]).to_csv(tmp_path / "q.csv", encoding="cp1252")
    lines = generated(tmp_path / "q.csv", "--dataset_encoding=cp1252")
    assert [(line["Unnamed: 0"], line["prompt"]) for line in lines] == [("k1", "é"), ("k2", "b")]


def test_a_folder_is_read_without_the_answers_that_were_written_into_it(generated, questions, tmp_path):
    assert generated(tmp_path) == generated(tmp_path) == generated(questions)


@pytest.mark.parametrize("form", [Jsonl, Csv, Parquet])
def test_sft_learns_each_answer_that_ended_in_place_of_the_records_own(tiny_model, tmp_path, form):
    records = [{"id": 1, "prompt": "cat", "completion": "old"}], [{"messages": [*asking("cat"), ANSWER]}]
    answers = [{"text": text, "finish_reason": why} for text, why in (("- a", "stop"), ("b", "length"), ("c", "stop"))]
    for number, own in enumerate(records):
        options = GenerateOptions(str(tmp_path / f"{number}.{form.__name__.lower()}"), Sampling(temperature=1.0), 3)
        output = Output(options.output_file, False)
        (writer := command._form(options)).note(own)
        output.begin(writer, {})
        output.add(own, [command._columns(answers, options)])
        output.end(partial(iter, own), True)
        config = xlatune.SFTConfig(output_dir="unused", dataset_name=options.output_file)
        data = build_data(DataRequest(config, words := tiny.tokenizer(), ModelLimits(None, None, 384), 1))
        wanted = [
            words.apply_chat_template([*asking("cat"), ANSWER | {"content": text}])["input_ids"]
            for text in ("- a", "c")
        ]
        assert [example.tokens.tolist() for example in data.as_read] == wanted


def test_a_run_of_an_earlier_release_keeps_the_answer_that_it_read():
    item = Item("row 1", {"prompt": "a", "response": "own", "generated_text": "made", "finish_reason": "stop"})
    assert [one.record["response"] for one in by_answer(iter([item]))] == ["made"]
    with reading_by(Rules("earlier", is_lenient=True)):
        assert list(by_answer(iter([item]))) == [item]


def test_a_model_that_transformers_must_run_draws_as_the_device_would(generated, questions, tmp_path):
    folder = tiny.model(tmp_path / "model", "gpt_neo", attention_types=[[["global", "local"], 1]])
    assert texts(generated(questions, model=folder)) == greedy(oracle.load(folder), folder, map(asking, QUESTIONS))
    (line, *_), words = (
        generated(questions, "--temperature=1", "--logprobs", model=folder),
        AutoTokenizer.from_pretrained(folder),
    )
    prompt, (answer,) = words.apply_chat_template(asking(QUESTIONS[0]), add_generation_prompt=True), line["answers"]
    assert answer["log_probs"] == pytest.approx(
        log_probs_of(oracle.load(folder), prompt["input_ids"], answer["token_ids"]), abs=1e-4
    )


FORMATS = {
    "a conversation": ({"messages": [*asking("cat", SYSTEM), ANSWER]}, asking("cat", SYSTEM)),
    "one that ends in a question": (
        {"messages": asking("owl", *asking("cat"), ANSWER)},
        asking("owl", *asking("cat"), ANSWER),
    ),
    "ShareGPT": ({"conversations": [{"from": "human", "value": "cat"}, {"from": "gpt", "value": "x"}]}, asking("cat")),
    "turns as JSON": ({"prompt": json.dumps(asking("cat"))}, asking("cat")),
    "Alpaca": ({"instruction": "cat", "input": "dog", "output": "x", "system": "moon"}, asking("cat\n\ndog", SYSTEM)),
    "history": ({"instruction": "owl", "history": [["cat", "blue"]]}, asking("owl", *asking("cat"), ANSWER)),
    "prompt and completion": ({"prompt": "cat", "completion": "x", "score": 0}, asking("cat")),
    "a pair": ({"prompt": asking("cat"), "chosen": [ANSWER], "rejected": [ANSWER]}, asking("cat")),
    "a pair with no prompt": (
        {"chosen": [*asking("cat"), ANSWER], "rejected": [*asking("cat"), ANSWER | {"content": "x"}]},
        asking("cat"),
    ),
    "a text": ({"text": "cat", "label": 1}, asking("cat")),
    "a tool's result": (
        {"messages": [*asking("cat"), CALL, {"role": "tool", "content": "3"}, ANSWER], "tools": [TOOL]},
        [*asking("cat"), CALL, {"role": "tool", "content": "3"}],
    ),
}


def prompt_of(words, record, **settings):
    encoder = PromptEncoder(words, xlatune.SFTConfig(output_dir="x", use_chat_template=True, **settings), len(words))
    encoder.as_trained = False
    return next(asked_by(iter([Item("row 1", record)]), encoder, {})).prompt


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_prompt_that_transformers_would(miniature, name):
    words, (record, turns) = AutoTokenizer.from_pretrained(miniature("qwen3")), FORMATS[name]
    assert (
        prompt_of(words, record)
        == words.apply_chat_template(turns, record.get("tools"), add_generation_prompt=True)["input_ids"]
    )


def test_tokens_and_templated_text_are_cut_before_their_answer_and_control_tokens_stay_text():
    words = tiny.tokenizer()
    wanted = words.apply_chat_template(asking("cat"), add_generation_prompt=True)["input_ids"]
    assert prompt_of(words, {"text": words.apply_chat_template([*asking("cat"), ANSWER], tokenize=False)}) == wanted
    assert prompt_of(words, {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]}) == [5, 6]
    assert prompt_of(words, {"prompt": f"cat{tiny.END}x"}).count(words.eos_token_id) == wanted.count(words.eos_token_id)


def test_tables_and_lines_of_text_give_the_same_answers(generated, questions, tmp_path):
    (tmp_path / "q.txt").write_text("\ufeff" + "\r\n\r\n".join(QUESTIONS))
    (tmp_path / "q.csv").write_text("Question;Note\n" + "".join(f"{one};\n" for one in QUESTIONS) + ";\n")
    wanted = texts(generated(questions))
    assert texts(generated(tmp_path / "q.txt")) == texts(generated(tmp_path / "q.csv")) == wanted
    assert texts(generated(questions, "--dataset_train_split=train[1:]", "--dataset_filter=id!=2")) == wanted[1:2]


@pytest.mark.parametrize(
    ("record", "flags", "said"),
    [
        ({"question": "owl " * 1100}, [], r"line 2: its prompt has 1,1\d\d tokens, and this model takes 1,024"),
        ({"a": "x", "body": "owl sings"}, [], "line 2: .*\n.*--dataset_prompt_field body"),
        (
            {"question": "x", "documents": ["owl sings"]},
            [],
            "line 2: the model is not shown documents, so it would give",
        ),
        ({"id": 3}, [], "line 2: none of its columns .id."),
        ({"instruction": "Sum it up", "text": "owl sings"}, [], "--dataset_prompt_field instruction text"),
        ({"role": "user", "content": "owl"}, [], "line 2: it is a single turn"),
        (
            {"question": "x"},
            ["--use_chat_template=false", "--system_prompt=moon"],
            "system_prompt would have no effect",
        ),
        ({"question": "x"}, ['--chat_template_kwargs={"thinkng": false}'], "the template reads no thinkng"),
        ({"question": "x"}, ["--num_generations=2"], "would all be the same"),
        ({"question": "x"}, ["--min_p=0.1"], "no effect on a greedy answer"),
        ({"question": "x"}, ["--temperature=nan"], "temperature"),
        ({"question": "x"}, ["--output_file=answers.json"], "must end in .jsonl, .csv, .parquet"),
    ],
)
def test_a_mistake_is_named_before_any_weight_is_loaded(tiny_model, tmp_path, capsys, monkeypatch, record, flags, said):
    monkeypatch.setattr("xlatune.training.engine.Engine.load", None)
    data, output = tiny.write_jsonl(tmp_path / "q.jsonl", [{"question": "cat"}, record]), tmp_path / "out" / "a.jsonl"
    with pytest.raises(UserError, match=said):
        raise UserError(
            refusal(capsys, "generate", tiny_model, "--dataset_name", data, "--output_file", output, *flags)
        )
    assert not list(output.parent.glob("*"))


@pytest.mark.parametrize("generate", [xlatune.generate, pytest.param(notebook.generate, marks=pytest.mark.slow)])
def test_python_takes_a_list_or_a_frame(tiny_model, generate):
    wanted, options = (
        greedy(oracle.load(tiny_model), tiny_model, map(asking, QUESTIONS)),
        {"max_new_tokens": NEW, "backend": "cpu"},
    )
    assert texts(generate(tiny_model, [*QUESTIONS[:2], asking(QUESTIONS[2])], **options)) == wanted
    days = pd.to_datetime(["2020-01-02"] * 4)
    frame = pd.DataFrame(
        {"question": [None, *QUESTIONS], "day": days, "self": 1, 5: 0.5, "answers": range(4)}, index=[*"dcba"]
    )
    found = generate(tiny_model, frame, **options)
    assert [[one["text"] for one in answers] for answers in found.pop("answers")] == [[], *([one] for one in wanted)]
    pd.testing.assert_frame_equal(found, frame.rename(columns={"answers": "input_answers"}))


def test_logits_that_are_not_finite_stop_it(tmp_path, tiny_model):
    model = oracle.load(tiny_model)
    with torch.no_grad():
        model.model.norm.weight[0] = torch.nan
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(xlatune.RunError, match="logits are not finite"):
        xlatune.generate(tmp_path, ["cat"], temperature=1.0, top_p=0.5, backend="cpu")
