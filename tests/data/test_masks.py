"""The general method against the markers of trl's training templates."""

import copy
import random
import re
from pathlib import Path

import pytest
import trl
from tokenizers import processors

from tests.support import oracle, tiny
from xlatune import UserError
from xlatune.data.chat_template.template import Template
from xlatune.data.encoder import Encoder
from xlatune.data.types import Chat, Item

FOLDER = Path(trl.__file__).with_name("chat_templates")
FOR_IMAGES = ("idefics", "llava", "smolvlm")  # they take content only as parts
NAMES = sorted(
    path.stem.removesuffix("_training")
    for path in FOLDER.glob("*_training.jinja")
    if not path.stem.startswith(FOR_IMAGES)
)
MARKERS = re.compile(r"\{%(-?)\s*(?:end)?generation\s*(-?)%\}")
TALK = [
    ("user", "Say red."),
    ("assistant", "Say red."),
    ("user", "red"),
    ("assistant", "red, and\nblue"),
    ("user", "Bye"),
    ("assistant", "Bye"),
]
CHAT = Chat([{"role": role, "content": text} for role, text in TALK])
ANSWERS = [text for role, text in TALK if role == "assistant"]


@pytest.fixture(scope="module")
def words():
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token = tiny.START
    return tokenizer


@pytest.fixture
def render(words, config):
    def run(text, chat=CHAT, **settings):
        words.chat_template = text
        return Template(words, config(**settings)).render(chat, lambda remark: None)

    return run


def unmarked(text):
    """An idle statement trims whitespace as the marker did. The comment makes it a template unknown to trl."""
    return MARKERS.sub(r"{%\1 set unused = 0 \2%}", text.removesuffix("\n")) + "{# changed #}"


def characters(spans):
    return {index for start, end in spans for index in range(start, end)}


def differences(whole, ours, theirs):
    """The stretches that only we train, and those that only trl does."""
    found = []
    for sign, only in (("+", characters(ours) - characters(theirs)), ("-", characters(theirs) - characters(ours))):
        marks = "".join("x" if index in only else " " for index in range(len(whole)))
        found += [sign + whole[slice(*match.span())] for match in re.finditer("x+", marks)]
    return set(found)


EXPLAINED = {
    # The generation prompt ends in <think>, so the model is not taught to write it.
    **{f"nemotron_3_{name}": {"-<think>"} for name in ("5_lightning", "nano", "super", "ultra")},
    # The generation prompt ends in <think>, but earlier answers are rendered after </think>, which then counts.
    **{f"deepseekv4_1_{name}": {"+</think>"} for name in ("flash", "flash_1017")},
    # The prompt ends after the first of the empty reasoning's two line breaks, and trl starts after the second.
    **{f"qwen3_{name}": {"+\n"} for name in ("5_think", "6", "8", "thinking_2507")},
    # A line break after the end token, which only earlier answers have. The model has stopped by then.
    **{f"olmo3_think{name}": {"-\n"} for name in ("", "_v2", "_v3")},
}


@pytest.mark.parametrize("name", NAMES)
def test_the_general_method_finds_what_trl_marks(render, name):
    text = (FOLDER / f"{name}_training.jinja").read_text()
    (whole, theirs), (same, ours) = render(text), render(unmarked(text))
    assert same == whole
    assert differences(whole, ours, theirs) == EXPLAINED.get(name, set())


@pytest.mark.parametrize("name", NAMES)
def test_a_stock_template_changed_by_a_word_trains_each_answer_with_its_end_and_no_question(render, name):
    whole, spans = render(unmarked((FOLDER / f"{name}.jinja").read_text().replace("helpful", "kind")))
    trained = [whole[start:end] for start, end in spans]
    assert [part.count(answer) for part, answer in zip(trained, ANSWERS, strict=True)] == [1, 1, 1]
    assert all(
        re.search(r"[<\[]\S+[>\]]", part.partition(answer)[2])
        for part, answer in zip(trained[:2], ANSWERS, strict=False)
    )
    assert [whole[:start].count("Say red.") for start, _ in spans] == [1, 2, 2]
    assert "Bye" not in trained[1]


def test_tool_calls_are_learned_and_their_results_are_not(render):
    call = {"id": "call00000", "type": "function", "function": {"name": "look", "arguments": {"at": "moon"}}}
    middle = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "pale", "name": "look"},
    ]
    tools = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": {}}}]
    chat = Chat([CHAT.messages[0], *middle, *CHAT.messages[1:4]], tools=tools)
    for name in ("qwen2_5", "qwen3", "llama3_1"):
        text = (FOLDER / f"{name}_training.jinja").read_text()
        (whole, theirs), (_, ours) = render(text, chat), render(unmarked(text), chat)
        assert "moon" in whole[slice(*ours[0])]
        assert differences(whole, ours, theirs) == set()


@pytest.mark.parametrize("seed", range(10))
def test_weights_and_prompts_choose_the_turns(render, seed):
    rng, text = random.Random(seed), (FOLDER / "smollm2_training.jinja").read_text()
    messages = [{"role": role, "content": tiny.sentence(rng, 2)} for role in ["user", "assistant"] * rng.randint(1, 4)]
    answers = range(1, len(messages), 2)
    chat = Chat(messages, frozenset(index for index in answers if rng.random() < 0.4), rng.choice([0, *answers]))
    want = [
        messages[index]["content"] + "<|im_end|>\n"
        for index in answers
        if index not in chat.unlearned and index >= chat.prompt_turns
    ]
    for variant in (text, unmarked(text)):
        whole, spans = render(variant, chat)
        assert [whole[start:end] for start, end in spans] == want
    whole, spans = render(text, Chat(messages), assistant_only_loss=False)
    assert spans == [(0, len(whole))]


def test_the_tokens_are_exactly_those_that_trl_marks_although_pad_is_eos(config):
    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, records = AutoTokenizer.from_pretrained(name), tiny.chats(30)
    records[0]["messages"][2]["content"] = "\n\n  สวัสดี 🙂 "  # its first token merges with the header's line break
    assert tokenizer.pad_token == tokenizer.eos_token
    encoded, _ = Encoder(tokenizer, config(), len(tokenizer)).encode([Item("", record) for record in records])
    for ours, (ids, labels) in zip(encoded, oracle.labelled(name, records), strict=True):
        assert ours.tokens.tolist() == ids[0].tolist()
        assert ours.loss_mask.tolist() == (labels[0] != -100).tolist()
        assert tokenizer.eos_token_id in ours.tokens[ours.loss_mask]


def test_there_is_one_bos_and_one_eos(config):
    tokenizer = tiny.tokenizer(
        "{{ bos_token }}{% for m in messages %}{{ m.content + eos_token }}{% endfor %}", ["<s>", "</s>"]
    )
    tokenizer.bos_token = "<s>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    records = [
        {"text": "cat"},
        {"text": "<s>cat</s>"},
        {"prompt": "cat", "completion": " dog"},
        {"question": "cat", "answer": "dog"},
    ]
    encoded, _ = Encoder(tokenizer, config(), 384).encode([Item("", record) for record in records])
    assert [tokenizer.decode(example.tokens) for example in encoded] == [
        "<s>cat</s>",
        "<s>cat</s>",
        "<s>cat dog</s>",
        "<s>cat</s>dog</s>",
    ]
    assert [tokenizer.decode(example.tokens[example.loss_mask]) for example in encoded] == [
        "cat</s>",
        "cat</s>",
        " dog</s>",
        "dog</s>",
    ]


def test_a_template_cannot_reach_python_and_data_cannot_bring_one(words, config):
    def encode(template, record):
        tokenizer = copy.deepcopy(words)
        tokenizer.chat_template = template
        Encoder(tokenizer, config(), 384).encode([Item("row 1", record)])

    with pytest.raises(UserError, match="row 1: the chat template refuses it"):
        encode("{{ messages.__class__.__mro__[1] }}", {"messages": CHAT.messages})
    with pytest.raises(UserError, match="may not set chat_template"):
        encode("{{ messages }}", {"messages": CHAT.messages, "chat_template_kwargs": {"chat_template": "x"}})
