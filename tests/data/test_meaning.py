"""Records that could be taken for something else, read from a file as a user's would be."""

import json
import re

import pytest

from tests.data.sources import named_source
from tests.data.test_formats import FUNCTION, SCHEMA, A, Q, turn
from tests.support.notes import CORRECTED, spelt
from xlatune.checkpoint.migrations import RULES
from xlatune.data.formats.sft import to_content
from xlatune.data.notes import reading_by
from xlatune.data.types import BadRecord, Text

NO = turn("assistant", "no")


@pytest.fixture
def read(config, tmp_path):
    def run(*records, indent=None, **settings):
        (tmp_path / "a.jsonl").write_text("\n".join(json.dumps(record, indent=indent) for record in records))
        notes, examples = [], []
        note = lambda one: notes.append(spelt(one))  # noqa: E731
        for item in named_source(str(tmp_path / "a.jsonl"), "train", config(**settings)).items():
            notes += map(spelt, item.remarks)
            examples.append(to_content(item.record, config(**settings), note))
        run.warnings = " ".join(note for note in notes if note.startswith("warning"))
        run.is_corrected = any(note.startswith(CORRECTED) for note in notes)
        return list(filter(None, examples))

    return run


def remedy(read, *records, match):
    """The setting that the refusal names."""
    with pytest.raises(BadRecord, match=match) as refusal:
        read(*records)
    return dict(re.findall(r"(dataset_\w+)=(\w+)", str(refusal.value)))


@pytest.mark.parametrize("indent", [None, 40])
@pytest.mark.parametrize("more", [{}, {"id": 1, "thread_id": 7}])
def test_a_bare_list_of_turns_is_a_conversation_whichever_key_comes_first(read, indent, more):
    turns = [more | dict(reversed(message.items())) for message in (Q, A)]
    assert [chat.messages for chat in read(turns, turns, indent=indent)] == [[Q, A]] * 2
    assert read.is_corrected
    assert [chat.messages for chat in read([turns, turns])] == [[Q, A]] * 2


def test_a_bare_list_may_open_with_a_call_or_with_a_fault(read):
    assert len(read([{"role": "assistant", "tool_calls": [FUNCTION]}])) == 1
    with pytest.raises(BadRecord, match="the role 'usr' is unknown"):
        read([turn("usr", "q"), A])


def test_single_turns_are_refused(read):
    tree = [
        {"role": role, "text": "t", "parent_id": parent}
        for role, parent in (("prompter", None), ("assistant", "a"), ("assistant", "a"))
    ]
    for records in (tree, [tree]):
        assert read(*records, **remedy(read, *records, match="single turn")) == [Text("t")] * 3
    assert read([{"text": "t", "type": "human", "role": "nurse"}]) == [Text("t")]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [("label", True, False), ("Label", "TRUE", "FALSE"), ("is_correct", 1, 0), ("rejected", False, True)],
)
@pytest.mark.parametrize("record", [{"prompt": "2+2=", "completion": "4"}, {"messages": [Q, A]}])
def test_an_answer_that_is_marked_as_bad_stops_a_new_run_and_stays_out_of_an_old_one(read, record, name, good, bad):
    assert read(record | {name: good}) == read(record) and not read.warnings and not read.is_corrected
    with pytest.raises(BadRecord, match=f"--dataset_filter {name.lower()}!="):
        read(record | {name: bad})
    with reading_by(RULES["earlier"]):
        assert read(record | {name: bad}) == []
    assert "marks the answer as bad" in read.warnings and read.is_corrected


def test_a_label_that_is_the_answer_or_on_a_turn(read):
    assert (
        read({"question": "q", "label": False}, dataset_completion_field="label")[0].messages[1]["content"] == "false"
    )
    assert read([Q, NO | {"label": False}, Q, A])[0].unlearned == {1}


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [Q, A, Q], "chosen": A, "rejected": NO},
        {"messages": json.dumps([Q, A, Q]), "chosen": json.dumps(A), "rejected": json.dumps(NO)},
        {"messages": [Q, A, Q], "chosen_response": "a", "rejected_response": "no"},
        {"chosen": [Q, A, Q, A], "rejected": [Q, A, Q, NO]},
        {"chosen": "\n\nHuman: q\n\nAssistant: a" * 2, "rejected": "\n\nHuman: q\n\nAssistant: no"},
        {"input": {"messages": [Q, A, Q]}, "preferred_output": [A], "non_preferred_output": [NO]},
    ],
)
def test_a_preference_pair_is_refused_with_a_cure_that_works(read, record):
    assert read(record, **remedy(read, record, match="preference data"))[0].messages == [Q, A, Q, A]


def test_conversations_under_names_of_their_own(read):
    assert read({"good": [Q, A], "bad": [Q, NO]}, dataset_messages_field="good")[0].messages == [Q, A]
    assert read({"frage": {"0": "q"}}, dataset_text_field="frage") == [Text("q")]
    with pytest.raises(BadRecord, match="dataset_messages_field"):
        read({"good": [Q, A]})
    with pytest.raises(BadRecord, match="either of response and answer"):
        read({"messages": [Q, A, Q], "answer": "a", "response": "b"})


PAIR = {"question": "q", "answer": "a"}


@pytest.mark.parametrize(
    ("record", "settings", "words"),
    [
        (PAIR | {"picture": "a"}, {}, "picture holds"),
        (PAIR | {"file": "cats/1.JPG"}, {}, "file holds"),
        (PAIR | {"image": {"path": "a"}}, {"dataset_completion_field": "answer"}, "it has an image|image holds"),
        (PAIR | {"audio": "a.wav"}, {"dataset_completion_field": "answer"}, "audio holds"),
        ({"messages": [Q | {"images": ["a.png"]}, A]}, {}, "a turn has images"),
        ({"messages": [Q | {"audio": "a.wav"}, A]}, {}, "has audio"),
        (PAIR | {"context": "Paris"}, {"dataset_prompt_field": "question"}, "not shown context"),
        ({"messages": [Q, A], "documents": [{"text": "Paris"}]}, {}, "not shown documents"),
        ({"text": "q", "chosen": "better"}, {}, "the answer in chosen"),
        ({"messages": [Q, A, Q], "gold": "It is so."}, {}, "gold may hold"),
    ],
)
def test_an_unused_column_that_changes_the_meaning_stops_a_new_run_only(read, record, settings, words):
    with pytest.raises(BadRecord, match=words):
        read(record, **settings)
    with reading_by(RULES["earlier"]):
        assert len(read(record, **settings)) == 1 and not read.is_corrected
    assert re.search(words, read.warnings)


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (PAIR | {"chosen": "better"}, "--dataset_completion_field chosen"),
        (PAIR | {"id": 3, "source": "web", "image_id": 4, "photo": "", "is_synthetic": False, "has_image": "no"}, ""),
        (PAIR | {"reward": -1, "label": 0, "table": "users", "turns": "2", "tools": "[]"}, ""),
        ({"prompt": "q", "messages": [Q, A], "chosen": [Q, A], "rejected": [Q, NO]}, ""),
        ({"messages": [turn("user", "Paris. q"), A], "context": "Paris.", "documents": '[{"text": "Paris"}]'}, ""),
    ],
)
def test_other_unused_columns_do_not(read, record, words):
    assert len(read(record)) == 1 and not read.is_corrected
    assert words in read.warnings and bool(words) == bool(read.warnings)


@pytest.mark.parametrize(
    ("call", "result", "tools"),
    [
        (
            turn("assistant", [{"type": "tool_call", "value": json.dumps(FUNCTION)}]),
            turn("tool", [{"type": "text", "value": "r"}]),
            {"tools": json.dumps([SCHEMA])},
        ),
        (
            turn("assistant", [{"toolUse": {"toolUseId": "call00000", "name": "f", "input": {"x": 1}}}]),
            turn("user", [{"toolResult": {"toolUseId": "call00000", "content": [{"text": "r"}]}}]),
            {"toolConfig": {"tools": [{"toolSpec": {"name": "f", "inputSchema": {"json": {"type": "object"}}}}]}},
        ),
        (
            turn("assistant", [{"type": "tool-call", "toolName": "f", "args": {"x": 1}}]),
            turn("tool", [{"type": "tool-result", "result": "r"}]),
            {"tools": [SCHEMA]},
        ),
        (
            {"role": "model", "parts": [{"functionCall": {"name": "f", "args": {"x": 1}}}]},
            {"role": "function", "parts": [{"functionResponse": {"name": "f", "response": "r"}}]},
            {"tools": [{"functionDeclarations": [SCHEMA]}], "toolConfig": {"functionCallingConfig": {}}},
        ),
        (
            {"type": "function_call", "id": "fc", "call_id": "call00000", "name": "f", "arguments": '{"x": 1}'},
            {"type": "function_call_output", "call_id": "call00000", "output": "r"},
            {"tools": [{"type": "function"} | SCHEMA]},
        ),
    ],
)
def test_tool_calls_written_as_parts(read, call, result, tools):
    (chat,) = read({"messages": [Q, call, result, A]} | tools)
    calls = [{"id": "call00000", "type": "function", "function": FUNCTION}]
    assert chat.messages[1:3] == [
        turn("assistant", tool_calls=calls),
        turn("tool", "r", name="f", tool_call_id="call00000"),
    ]
    assert chat.tools == [{"type": "function", "function": SCHEMA}]
