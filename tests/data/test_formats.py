import json

import pytest

from tests.support.notes import spelt
from xlatune.data.formats.sft import to_content
from xlatune.data.types import BadRecord, Chat, Text, Tokens


def turn(role, content="", **others):
    return {"role": role, "content": content, **others}


S, Q, A = turn("system", "s"), turn("user", "q"), turn("assistant", "a")


@pytest.fixture
def convert(config):
    def run(record, **settings):
        run.notes = []
        return to_content(record, config(**settings), lambda one: run.notes.append(spelt(one)))

    return run


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [S, Q, A]},
        {"Messages": json.dumps([S, Q, A]), "id": 7},
        [S, Q, A],
        {"messages": [turn("developer", "s"), turn("User", [{"type": "text", "text": "q"}]), A | {"tool_calls": None}]},
        {"messages": {"role": ["system", "user", "assistant"], "content": ["s", "q", "a"]}},
        {
            "conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}],
            "system": "s",
            "tools": "[]",
        },
        {"conversation": [{"system": "s", "input": "q", "output": "a"}]},
        {"conversation": [{"human": "q", "assistant": "a"}], "system": "s"},
        {
            "systemInstruction": {"parts": [{"text": "s"}]},
            "contents": [{"role": r, "parts": [{"text": t}]} for r, t in (("user", "q"), ("model", "a"))],
        },
        {"instruction": "q", "input": "", "output": "a", "system": "s", "history": []},
        {"INSTRUCTION": "q", "RESPONSE": "a", "System Prompt": "s", "SOURCE": "web"},
        {"query": "q", "response": "a", "system": "s"},
        {"inputs": "q", "targets": "a", "system": "s"},
        {"prompt": "q", "completion": "a", "system": "s"},
        {"prompt": [S, Q], "completion": [A]},
        {"messages": [S, Q], "answer": "a"},
        {"messages": [S, Q, A], "prompt": "q", "text": None},
    ],
)
def test_dialects_become_the_same_messages(convert, record):
    assert convert(record).messages == [S, Q, A]


@pytest.mark.parametrize("extra", ["input", "context"])
def test_an_input_or_context_joins_the_instruction(convert, extra):
    assert convert({"instruction": "q", extra: "c", "response": "a"}).messages == [turn("user", "q\n\nc"), A]


def test_a_history_comes_first_and_is_learned(convert):
    chat = convert({"instruction": "q", "output": "a", "history": [["q0", "a0"]]})
    assert chat == Chat([turn("user", "q0"), turn("assistant", "a0"), Q, A])


FUNCTION = {"name": "f", "arguments": {"x": 1}}
SCHEMA = {"name": "f", "parameters": {"type": "object"}}


@pytest.mark.parametrize(
    ("call", "result", "tools"),
    [
        (
            {"role": "assistant", "tool_calls": [{"function": FUNCTION | {"arguments": '{"x": 1}'}}]},
            turn("tool", "r"),
            [{"type": "function", "function": SCHEMA}],
        ),
        ({"role": "assistant", "content": None, "function_call": FUNCTION}, turn("function", "r", name="f"), [SCHEMA]),
        (
            {"from": "function_call", "value": json.dumps(FUNCTION)},
            {"from": "observation", "value": "r"},
            json.dumps([SCHEMA]),
        ),
        (turn("tool_call", json.dumps(FUNCTION)), turn("tool_response", "r"), [json.dumps(SCHEMA)]),
        (
            turn("assistant", [{"type": "tool_use", "name": "f", "input": {"x": 1}}]),
            turn("user", [{"type": "tool_result", "content": "r"}]),
            [{"name": "f", "input_schema": {"type": "object"}}],
        ),
    ],
)
def test_tool_dialects(convert, call, result, tools):
    chat = convert({"messages": [Q, call, result, A], "tools": tools})
    calls = [{"id": "call00000", "type": "function", "function": FUNCTION}]
    assert chat.messages == [
        Q,
        turn("assistant", tool_calls=calls),
        turn("tool", "r", name="f", tool_call_id="call00000"),
        A,
    ]
    assert chat.tools == [{"type": "function", "function": SCHEMA}]


@pytest.mark.parametrize(
    "answer",
    [A | {"reasoning": "r"}, A | {"thinking": "r"}, turn("assistant", [{"type": "thinking", "thinking": "r"}, "a"])],
)
def test_reasoning(convert, answer):
    assert convert([Q, answer]).messages[1] == A | {"reasoning_content": "r"}


@pytest.mark.parametrize("off", [{"weight": 0}, {"loss": False}, {"train": False}, {"masked": True}, {"content": ""}])
def test_a_turn_can_be_left_unlearned(convert, off):
    assert convert([Q, A | off, Q, A | {"weight": 1}]).unlearned == {1}


def test_text_and_tokens(convert):
    assert convert({"text": "t", "url": "u"}) == Text("t")
    assert convert({"prompt": "ab", "completion": "c"}) == Text("abc", [(2, 3)], prompt=2)
    assert "use_chat_template" in convert.notes[0]
    assert convert({"prompt": "q", "completion": "a"}, use_chat_template=True).messages == [Q, A]
    assert convert({"segments": [{"text": "ab", "label": False}, {"text": "c", "label": True}]}).spans == [(2, 3)]
    assert convert({"input_ids": [4, 5, 6, 0], "labels": [-100, 5, 6, 0], "attention_mask": [1, 1, 1, 0]}) == Tokens(
        [4, 5, 6], [False, True, True]
    )


def test_where_two_readings_are_possible_the_flag_is_named(convert):
    record = {"instruction": "q", "output": "a", "text": "q a"}
    assert convert(record).messages == [Q, A]
    assert "Not used: text" in convert.notes[0] and "dataset_text_field" in convert.notes[0]
    assert convert(record, dataset_text_field="text") == Text("q a")
    assert convert(
        {"prompt": "q", "chosen": [Q, A], "rejected": [Q, A]}, dataset_completion_field="chosen"
    ).messages == [Q, A]


@pytest.mark.parametrize(
    "record",
    [{"question": "q", "answer": " "}, {"question": "q", "answer": None}, {"messages": [S, Q]}, {"text": "", "id": 1}],
)
def test_a_record_with_nothing_to_learn_is_left_out_with_a_warning(convert, record):
    assert convert(record) is None
    assert convert.notes[-1].startswith("warning")


def test_an_empty_question_is_pointed_out(convert):
    assert convert({"question": " ", "answer": "a"}).messages[-1] == A
    assert "a question is empty" in convert.notes[-1]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            {"problem": "q", "solution": "long", "answer": "short"},
            "either of answer and solution.*dataset_completion_field",
        ),
        ({"foo": "q", "bar": "a"}, r"\(foo, bar\) are of no known format.*dataset_prompt_field"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "preference data"),
        ({"messages": [turn("narrator", "x")]}, "turn 1 of messages: the role 'narrator' is unknown"),
        ({"messages": [Q, {"role": "assistant", "contnet": "a"}]}, "turn 2 .*no content.*contnet"),
        ({"messages": [Q, A | {"weight": 0.5}]}, "use 1 or 0"),
        ({"messages": [turn("user", [{"type": "image_url"}]), A]}, "no vision tower"),
        ({"messages": [turn("user", [{"type": "audio"}]), A]}, "text and images only"),
        ({"messages": [Q, A], "images": ["a.png"]}, "no vision tower"),
        ({"messages": "[{'role': 'user'}]"}, "json.dumps"),
        ({"question": "q", "answer": {"a": 1}}, "answer must be text"),
        ({"input_ids": [4, 5], "labels": [5, -100]}, "not shifted"),
        ({"input_ids": [4, 5], "seq_lengths": [1, 1]}, "already packed"),
        (7, "must be a mapping"),
    ],
)
def test_refusals(convert, record, message):
    with pytest.raises(BadRecord, match=message):
        convert(record)
