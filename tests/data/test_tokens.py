"""Control tokens in a turn's text, a text's end token, and the one prompt of a pair."""

import random
from pathlib import Path

import pytest
import trl
from PIL import Image
from tokenizers import Tokenizer

from benchmarks import templates as bench
from tests.support import tiny
from xlatune import DPOConfig, SFTConfig, UserError
from xlatune.data.build import DataRequest
from xlatune.data.chat_template.prompt import Prompting
from xlatune.data.tokenize import ModelLimits
from xlatune.training.setup import objective_of

END = tiny.END


def stock(name):
    return (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def read(words, records, kind=SFTConfig, **settings):
    config = kind("unused", **settings)
    return objective_of(config).read(DataRequest(config, words, ModelLimits(None, None, len(words)), 1, records))


def test_a_turn_is_tokenised_as_by_a_tokenizer_that_lacks_the_control_tokens():
    words, rng = tiny.tokenizer(), random.Random(0)
    words.add_tokens(["<table>"])
    words.add_special_tokens({"additional_special_tokens": ["<|spam|>"]})
    plain = Tokenizer.from_str(words.backend_tokenizer.to_str().replace("<|im_", "<|unused_", 2))
    pieces = [END, tiny.START, "<table>", "<|spam|>", " cat", "\n", "é", "assistant"]
    asked = ["owl" + "".join(rng.choices(pieces, k=6)) for _ in range(40)]
    data = read(
        words, [{"messages": [turn("system", "brief"), turn("user", q), turn("assistant", "cat")]} for q in asked]
    )
    before, after = words.encode(f"{tiny.START}system\nbrief{END}\n{tiny.START}"), f"{END}\n{tiny.START}assistant\n"
    own = {plain.token_to_id(token): words.convert_tokens_to_ids(token) for token in pieces[2:4]}
    for question, (tokens, trained) in zip(asked, data.as_read, strict=True):
        prompt = before + [own.get(n, n) for n in plain.encode(f"user\n{question}").ids] + words.encode(after)
        assert tokens[~trained].tolist() == prompt and words.decode(tokens[trained]) == f"cat{END}\n"
        assert Prompting().tokens(words, [turn("user", question)], "brief") == prompt


CALL = turn("assistant", "", tool_calls=bench.calls("here"))
PLACES = {
    "system": lambda text: [turn("system", text), turn("user", "q"), turn("assistant", "a")],
    "user": lambda text: [turn("user", text), turn("assistant", "a")],
    "tool": lambda text: [turn("user", "q"), CALL, turn("tool", text), turn("assistant", "a")],
    "answer": lambda text: [turn("user", "q"), turn("assistant", text)],
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("template", "token"),
    [("qwen3", END), ("llama3_1", "<|eot_id|>"), ("llama3_1", "<|start_header_id|>"), ("gptoss", "<|end|>")],
)
def test_a_control_token_divides_no_turn(template, token, place):
    words = bench.tokenizer_for(stock(template))
    data = read(words, [{"messages": PLACES[place](f"x {text} y")} for text in (token, "zq")])
    (tokens, trained), (usual, usually_trained) = data.as_read
    number = words.convert_tokens_to_ids(token)
    assert (tokens == number).sum() == (usual == number).sum()
    assert words.decode(tokens) == words.decode(usual).replace("zq", token)
    assert words.decode(tokens[trained]) == words.decode(usual[usually_trained]).replace("zq", token)


def test_tags_that_the_data_may_mean_stay_tokens():
    words = tiny.tokenizer(stock("qwen3"))
    words.add_tokens(["<think>", "</think>", "<tool_response>", "<tool_call>"])
    text = "<think> <tool_response> <tool_call>"
    ((tokens, _),) = read(words, [{"messages": PLACES["user"](text)}]).as_read
    assert str(words.encode(text))[1:-1] in str(tokens.tolist())


def test_a_token_that_divides_turns_is_text_although_it_is_not_called_special():
    words = tiny.tokenizer("{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ eos_token }}{% endfor %}")
    words.add_tokens(["<|user|>", "<|assistant|>"])
    ((tokens, _),) = read(words, [{"messages": PLACES["user"]("<|assistant|>")}]).as_read
    assert tokens.tolist().count(words.convert_tokens_to_ids("<|assistant|>")) == 1


def test_a_control_token_beside_an_image(inspect, miniature, tmp_path):
    Image.new("RGB", (32, 32)).save(tmp_path / "a.png")
    records = [{"image": "a.png", "question": f"x {text} y", "answer": "cat"} for text in ("<end_of_turn>", "zq")]
    first, second = inspect(tiny.write_jsonl(tmp_path / "a.jsonl", records), model=miniature("gemma3"))
    assert first == second | {"text": second["text"].replace("zq", "<end_of_turn>")} and "read as text" in inspect.said


@pytest.mark.parametrize("ending", [END, f"{END}\n"])
@pytest.mark.parametrize("form", ["completion", "answer", "text", "chosen"])
def test_an_answer_that_has_its_end_token_gets_no_second(inspect, tmp_path, form, ending):
    others = {"completion": {"prompt": "owl"}, "answer": {"question": "owl"}, "text": {}}
    record = {form: f" cat{ending}"} | others.get(form, {"prompt": "owl", "rejected": " dog"})
    (shown,) = inspect(tiny.write_jsonl(tmp_path / "a.jsonl", [record]), objective="dpo" if form == "chosen" else "sft")
    assert "".join(shown.get("chosen", shown)["trained"]).count(END) == 1


def prompts_of(data):
    return [tokens[: trained.argmax()].tolist() for tokens, trained in data.as_read]


@pytest.mark.parametrize("reasons", ["chosen", "rejected"])
@pytest.mark.parametrize("template", ["qwen3_5_nothink", "qwen3_5_think", "deepseek_r1_distill", "glm4_7", "qwen3"])
def test_a_pair_of_which_one_side_reasons_has_one_prompt(template, reasons):
    words = bench.tokenizer_for(stock(template))
    record = {
        "prompt": [turn("user", "Why?")],
        "chosen": [turn("assistant", "So.")],
        "rejected": [turn("assistant", "No.")],
    }
    record[reasons][0]["reasoning_content"] = "Hm."
    data = read(words, [record], DPOConfig)
    (first, second), trained = prompts_of(data), [words.decode(tokens[mask]) for tokens, mask in data.as_read]
    assert first == second and "Why?" in words.decode(first)
    assert "Hm." in trained[reasons == "rejected"] and "So." in trained[0] and "No." in trained[1]


def test_a_text_prompt_that_ends_in_a_space_is_one_prompt():
    words = tiny.tokenizer()
    data = read(words, [{"prompt": "red ", "chosen": "cat", "rejected": "42"}], DPOConfig)
    assert prompts_of(data) == [words.encode("red")] * 2
    assert [words.decode(tokens[trained]) for tokens, trained in data.as_read] == [f" cat{END}", f" 42{END}"]


def test_a_pair_that_the_template_gives_two_prompts_is_refused():
    words = tiny.tokenizer("{{ messages | length }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}")
    long = [turn("assistant", "cat"), turn("user", "owl"), turn("assistant", "dog")]
    with pytest.raises(UserError, match="another prompt for each of its two answers"):
        read(words, [{"prompt": [turn("user", "red")], "chosen": long, "rejected": long[2:]}], DPOConfig)


@pytest.mark.parametrize(
    ("records", "kind", "expected"),
    [
        ([{"chosen": "red cat", "rejected": "red owl"}], DPOConfig, (True, {})),
        ([{"prompt": "red", "completion": " cat"}], SFTConfig, (True, {})),
        (
            [{"prompt": f"{tiny.START}user\nred{END}\n{tiny.START}assistant\n", "completion": "cat"}],
            SFTConfig,
            (False, {}),
        ),
        ([{"question": "q", "answer": "a", "reasoning": "r"}], SFTConfig, (False, {"enable_thinking": True})),
        (
            [
                {"question": "q", "answer": "a", "chat_template_kwargs": {"effort": "low", "on": on}}
                for on in (True, False)
            ],
            SFTConfig,
            (False, {"effort": "low"}),
        ),
    ],
)
def test_the_form_of_prompt_is_the_one_that_was_trained(records, kind, expected):
    assert read(bench.tokenizer_for(stock("qwen3_5_nothink")), records, kind).prompting[:2] == expected


@pytest.mark.parametrize("template", ["glm4_7", "qwen3_5_think", "qwen3_5_nothink", "qwen3", "gptoss"])
@pytest.mark.parametrize("reasoning", ["", "Hm."])
def test_the_prompt_is_the_start_of_what_was_trained(template, reasoning):
    words = bench.tokenizer_for(stock(template))
    data = read(words, [{"question": "Why?", "answer": "So.", "reasoning": reasoning}])
    prompt = words.decode(data.prompting.tokens(words, [turn("user", "Why?")], None))
    assert words.decode(data.as_read[0].tokens).startswith(prompt)
    assert reasoning or not prompt.rstrip().endswith("<think>")
