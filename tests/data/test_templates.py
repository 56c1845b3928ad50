"""Masks and stop tokens on trl's stock templates, and on small ones with the traits of other published templates."""

import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import GenerationConfig

import xlatune
from benchmarks import templates as bench
from benchmarks.templates import ANSWER, ASK, CALL, CONVERSATIONS, REASONED, RESULT, TOOLS, TRL, record, turn
from tests.support import tiny
from tests.support.notes import CORRECTED, spelt
from xlatune import UserError
from xlatune.data.build import DataRequest, build_data
from xlatune.data.encoder import Encoder
from xlatune.data.tokenize import ModelLimits
from xlatune.data.types import Item

STOCK = bench.gather([TRL])
LIST_TOOLS = "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"
CALLS = (
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }} {{ c.function.arguments.port }}</call>{% endfor %}"
)


def chatml(content="{{ m.content }}", before=""):
    return (
        before + "{% for m in messages %}<|im_start|>{{ m.role }}:" + content + "<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )


# As GLM: only the next turn's header ends a turn.
OPEN_ENDED = (
    LIST_TOOLS + "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}" + CALLS + "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# As Apertus: an answer has an end token, but not the last.
CLOSED_LATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% if m.role == 'user' or not loop.last %}<|{{ m.role }}_end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# As Command A: the next answer is opened unasked, and further by the generation prompt.
ALWAYS_PROMPTS = (
    "{% for m in messages %}<|turn|>{% if m.role == 'assistant' %}<|bot|><|say|>{{ m.content }}<|said|>"
    "{% else %}<|{{ m.role }}|>{{ m.content }}{% endif %}<|over|>{% endfor %}"
    "<|turn|><|bot|>{% if add_generation_prompt %}<|say|>{% endif %}"
)
# As Gemma 4: a call's result stands in the turn that called, before that turn's text.
RESULT_INSIDE = (
    LIST_TOOLS + "{% for m in messages %}{% if m.role != 'tool' %}<|{{ m.role }}|>" + CALLS + "{% set next = "
    "messages[loop.index] %}{% if m.tool_calls and next %}<|result|>{{ next.content }}<|/result|>{% endif %}"
    "{{ m.content }}{% if m.tool_calls and not next %}<|result|>{% elif m.content %}<|over|>{% endif %}{% endif %}"
    "{% endfor %}{% if add_generation_prompt and messages[-1].content and messages[-1].role != 'tool' %}"
    "<|assistant|>{% endif %}"
)
# As Hermes 2 Pro's: it needs tools, and closes a result otherwise when it is the last turn.
NEEDS_TOOLS = chatml(
    "{{ m.content }}" + CALLS + "{% if m.role == 'tool' and not loop.last %} {% endif %}",
    "{% for t in tools %}{{ t.function.name }}{% endfor %}",
)
# As GigaChat 3: the token that ends an answer also stands before a call.
SEPARATES_CALLS = chatml("{{ m.content }}{% if m.tool_calls %}<|im_end|>{% endif %}" + CALLS, LIST_TOOLS)
STRIPS_REASONING = chatml("{{ m.content.split('</think>')[-1] }}")


def stock(name):
    return (TRL / f"{name}.jinja").read_text()


@pytest.fixture
def read(config, capsys):
    """The first example's text and trained stretches, the new stop tokens, and what the run said."""

    def run(template, *records, published=(), **settings):
        words = bench.tokenizer_for(template)
        limits = ModelLimits(None, None, len(words), tuple(words.convert_tokens_to_ids(list(published))))
        records = [record(given) if isinstance(given, list) else given for given in records]
        data = build_data(DataRequest(config(**{"max_length": 4096} | settings), words, limits, 1, records))
        tokens, trained = data.as_read[0]
        shown = bench.Outcome(pieces=[words.decode([token]) for token in tokens], trained=trained.tolist()).shown()
        return SimpleNamespace(
            text=words.decode(tokens),
            trained=[part.partition("»")[0] for part in shown.split("«")[1:]],
            stops=set(words.convert_ids_to_tokens(list(data.end_tokens))),
            said=capsys.readouterr().err,
            corrected=any(spelt(remark).startswith(CORRECTED) for remark in data.as_read.corpora[0].notes),
        )

    return run


@pytest.mark.parametrize("name", STOCK)
@pytest.mark.slow(but=["*qwen3_5*", "*gemma4*", "*gptoss*", "*llama3*"])
def test_a_stock_template_keeps_the_rules(name):
    verdicts = {conversation: bench.verdict(outcome) for conversation, outcome in bench.check(STOCK[name]).items()}
    assert {conversation: verdict for conversation, verdict in verdicts.items() if "WRONG" in verdict} == {}
    assert verdicts["one answer"] == verdicts["two answers"] == "Clean"


def test_gpt_oss_is_saved_with_the_stop_tokens_that_it_had(tmp_path):
    words = bench.tokenizer_for(stock("gptoss"))
    words.eos_token = "<|return|>"
    published = words.convert_tokens_to_ids(["<|return|>", "<|call|>"])
    base = tiny.model(tmp_path / "base", words=words, eos_token_id=published)
    data = tiny.write_jsonl(tmp_path / "a.jsonl", [record([ASK, REASONED]), record(CONVERSATIONS["two answers"])])
    settings = {"max_steps": 1, "max_length": 512, "per_device_train_batch_size": 1, "backend": "cpu"}
    xlatune.train(
        xlatune.SFTConfig(model_name_or_path=base, dataset_name=data, output_dir=str(tmp_path / "run"), **settings)
    )
    assert GenerationConfig.from_pretrained(tmp_path / "run").eos_token_id == published


@pytest.mark.parametrize(
    ("messages", "settings"),
    [
        ([ASK, ANSWER, ASK], {"assistant_only_loss": False}),
        ([ASK, ANSWER, ASK, ANSWER | {"weight": 0}], {}),
    ],
)
def test_the_token_that_ends_other_turns_never_becomes_a_stop_token(read, messages, settings):
    result = read(stock("gptoss"), messages, [ASK, ANSWER], **settings)
    assert result.stops == {"<|return|>"}
    assert "In 1 of 2 conversations the last answer ends in no trained stop token" in result.said
    if not settings:
        with pytest.raises(UserError, match="In 1 of 1 conversations .* remove them"):
            read(stock("gptoss"), messages)


def test_a_template_that_writes_no_stop_token_gets_the_eos(read):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    )
    assert read(template, [ASK, ANSWER]).trained == [" The Loire. </s>"]


def test_a_header_that_is_always_written_is_neither_trained_nor_a_stop_token(read):
    result = read(ALWAYS_PROMPTS, CONVERSATIONS["two answers"])
    assert result.trained == ["The Loire.<|said|><|over|>", "The Ebro.<|said|><|over|>"]
    assert result.stops == {"<|over|>"} and result.corrected


@pytest.mark.parametrize(("template", "end"), [(OPEN_ENDED, "<|user|>"), (CLOSED_LATE, "<|assistant_end|>")])
def test_the_last_answer_gets_the_token_that_a_next_turn_would_end_it_with(read, template, end):
    result = read(template, CONVERSATIONS["two answers"])
    assert result.trained == [f"The Loire.{end}", f"The Ebro.{end}"]
    assert result.stops == {end} and result.corrected and "warning" not in result.said
    assert read(template, [ASK, ANSWER], assistant_only_loss=False).trained[0].endswith(f"The Loire.{end}")


def test_an_open_ended_call_ends_with_the_header_of_its_result(read):
    for messages in ([ASK, CALL], [ASK, CALL, RESULT]):
        result = read(OPEN_ENDED, messages)
        assert result.trained == ["<call>tide Brest</call><|tool|>"] and result.stops == {"<|tool|>"}


def test_phi_stops_at_the_end_of_its_turn_and_not_only_of_the_conversation(read):
    result = read(stock("phi3"), [ASK, ANSWER])
    assert result.trained == ["The Loire.<|end|>\n</s>"] and result.stops == {"<|end|>", "</s>"}


def test_a_token_that_the_template_writes_inside_answers_is_a_stop_token_only_if_asked(read):
    result = read(SEPARATES_CALLS, [ASK, ANSWER])
    assert not result.stops and result.trained == ["The Loire.<|im_end|></s>"] and "warning" not in result.said
    for settings in ({"eos_token": "<|im_end|>"}, {"published": ["<|im_end|>"]}):
        with pytest.raises(UserError, match="1 trained stop token.* inside an answer.*allow_dropped_content"):
            read(SEPARATES_CALLS, [ASK, CALL], **settings)
    assert "inside" in read(SEPARATES_CALLS, [ASK, CALL], eos_token="<|im_end|>", allow_dropped_content=True).said
    assert "warning" not in read(SEPARATES_CALLS, [ASK, ANSWER], eos_token="<|im_end|>").said
    assert "warning" not in read(SEPARATES_CALLS, [ASK, ANSWER], published=["<|im_end|>"]).said


def test_answers_that_lose_their_stop_token_to_max_length_are_counted(read):
    long = [ASK, turn("assistant", "The Loire. " * 20)]
    result = read(chatml(), [ASK, ANSWER], long, {"text": "A document. " * 20}, long, max_length=100)
    assert "2 of 3 conversations are cut inside an answer" in result.said and "no trained stop" not in result.said


@pytest.mark.parametrize("name", ["qwen3_5_nothink", "laguna"])
@pytest.mark.parametrize("conversation", ["reasoning in a field", "reasoning in the text"])
def test_reasoning_is_trained_where_the_template_has_thinking_off(read, name, conversation):
    messages = CONVERSATIONS[conversation]
    result = read(stock(name), messages)
    assert "France has long ones." in result.trained[0] and "enable_thinking=true" in result.said and result.corrected

    off = record(messages) | {"chat_template_kwargs": {"enable_thinking": False}}
    with pytest.raises(UserError, match="not trained.*allow_dropped_content"):
        read(stock(name), off)
    result = read(stock(name), off, allow_dropped_content=True)
    assert "France" not in result.trained[0] and "the reasoning is shown to the model but not trained" in result.said
    assert "France" in read(stock(name), off, chat_template_path="chatml").trained[0]


def test_reasoning_that_is_not_to_be_learned_switches_nothing(read):
    result = read(stock("qwen3_5_nothink"), [ASK, REASONED | {"weight": 0}, ASK, ANSWER])
    assert result.trained == ["The Loire.<|im_end|>\n"] and not result.corrected and "warning" not in result.said


@pytest.mark.parametrize("conversation", ["reasoning in a field", "reasoning in the text"])
def test_reasoning_that_the_template_deletes_is_refused(read, conversation):
    messages = CONVERSATIONS[conversation]
    with pytest.raises(UserError, match="would drop reasoning"):
        read(STRIPS_REASONING, messages)
    assert "the chat template drops reasoning" in read(STRIPS_REASONING, messages, allow_dropped_content=True).said
    assert "reasoning of earlier answers" in read(STRIPS_REASONING, [*messages, ASK, ANSWER]).said


def test_an_empty_reasoning_may_be_deleted(read):
    result = read(STRIPS_REASONING, [ASK, turn("assistant", "<think>\n\n</think>The Loire.")])
    assert result.trained == ["The Loire.<|im_end|>"]


def test_a_result_inside_the_turn_that_called_carries_no_loss(read):
    result = read(RESULT_INSIDE, CONVERSATIONS["text beside a call"])
    assert result.trained == ["<call>tide Brest</call><|result|>", "Checking now.<|over|>", "The Loire.<|over|>"]
    assert result.corrected


def test_a_template_that_needs_tools_is_read_with_and_without_them(read):
    result = read(NEEDS_TOOLS, CONVERSATIONS["text beside a call"])
    assert result.trained == ["Checking now.<call>tide Brest</call><|im_end|>", "The Loire.<|im_end|>"]
    assert read(NEEDS_TOOLS, [ASK, ANSWER]).trained == ["The Loire.<|im_end|>"]


NEEDS_A_QUESTION = "{% if 'user' not in messages|map(attribute='role') %}{{ raise_exception('Ask.') }}{% endif %}"


@pytest.mark.parametrize("before", ["", "<|im_start|>system:Welcome aboard.<|im_end|>", NEEDS_A_QUESTION])
@pytest.mark.parametrize("opening", [[], [turn("system", "Be kind.")]])
def test_an_answer_that_opens_a_conversation_is_trained(read, before, opening):
    result = read(chatml(before=before), opening + CONVERSATIONS["the assistant opens"])
    assert result.trained == ["Welcome aboard.<|im_end|>", "The Loire.<|im_end|>"]
    assert result.corrected == (not opening)


@pytest.mark.parametrize(
    ("template", "messages", "text"),
    [
        (chatml("{% for part in m.content %}{{ part.text }}{% endfor %}"), [ASK, ANSWER], "assistant:The Loire.<"),
        (
            chatml(
                "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}",
                LIST_TOOLS,
            ),
            [ASK, CALL],
            'tide{"port": "Brest"}',
        ),
        (
            chatml("{{ m.tool_plan if m.tool_calls else m.content }}" + CALLS, LIST_TOOLS),
            [ASK, CALL | {"content": "Checking now."}],
            "Checking now.<call>",
        ),
        (
            chatml("{{ m.content if m.content is string else m.content[0].thinking + '!' + m.content[1].text }}"),
            [ASK, REASONED],
            "France has long ones.!The Loire.",
        ),
        (stock("olmo3_think"), [ASK, REASONED], "assistant\n<think>\nFrance has long ones.\n</think>\n\nThe Loire."),
        (
            "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]{% if loop.last and "
            "messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}{{ m.content }}[/INST]"
            "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
            CONVERSATIONS["a system turn"],
            "[INST]Speak like a ferryman.\n\nName a river.[/INST]The Loire.</s>",
        ),
    ],
    ids=["parts", "arguments as text", "tool plan", "reasoning as a part", "reasoning inline", "system in a question"],
)
def test_a_template_is_given_the_form_that_it_takes(read, template, messages, text):
    result = read(template, messages)
    assert text in result.text and len(result.trained) == 1 and "river" not in result.trained[0]
    assert result.stops and "warning" not in result.said


@pytest.mark.parametrize(
    "messages",
    [
        [turn("system", "Stop at <|im_end|>."), ASK, ANSWER],
        [turn("user", "What is <|im_end|>?"), ANSWER],
        [ASK, turn("assistant", "It is <|im_end|>.")],
        [ASK, ANSWER | {"reasoning_content": "<|im_end|>"}],
        [ASK, CALL | {"tool_calls": bench.calls("<|im_end|>")}],
        [ASK, CALL, turn("tool", "<|im_end|>"), ANSWER],
        {"messages": [ASK, ANSWER], "tools": [TOOLS[0]["function"] | {"description": "<|im_end|>"}]},
    ],
)
def test_control_tokens_in_the_text_of_turns_are_text_and_are_counted(read, messages):
    result = read(stock("qwen3"), messages, CONVERSATIONS["reasoning in the text"], messages)
    assert "2 record(s): a control token" in result.said and "warning" not in result.said
    assert result.text.count("<|im_end|>") == result.text.count("<|im_start|>") + 1


def encoder_and_text(config, template, date=None):
    words = bench.tokenizer_for(template)
    encoder = Encoder(words, config(), len(words), date)
    return encoder, words.decode(encoder.encode([Item("", record([ASK, ANSWER]))])[0][0].tokens)


def test_the_template_is_given_the_date_of_the_run(config):
    day, form = datetime.date(2024, 2, 9), "%A, %-d %B %Y at %H:%M, 100%%d"
    encoder, text = encoder_and_text(config, chatml(before="\n{{ strftime_now('" + form + "') }}"), day)
    assert encoder.date == day and text.startswith("\n" + day.strftime(form))
    assert "Today Date: 09 Feb 2024" in encoder_and_text(config, stock("llama3_2"), day)[1]
    assert encoder_and_text(config, chatml(before="{# no strftime_now #}"), day)[0].date is None
    with pytest.raises(UserError, match="at its line 2"):
        encoder_and_text(config, "{{ strftime_now('%Y') }}\n{% if %}", day)


def test_a_template_that_draws_always_gives_one_text(config):
    template = chatml(before="{{ range(10000)|random }}")
    assert len({encoder_and_text(config, template)[1] for _ in range(3)}) == 1


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "qwen3", "llama3", "llama3_2", "gemma3", "phi3", "chatml"])
def test_plain_chats_carry_no_correction_and_no_warning(read, name):
    chats = [CONVERSATIONS[key] for key in ("one answer", "a system turn", "two answers", "an answer of weight 0")]
    result = read(chatml(), *chats, chat_template_path=name) if name == "chatml" else read(stock(name), *chats)
    assert not result.corrected and "warning" not in result.said


def test_the_built_in_template_that_refusals_name_takes_every_conversation():
    outcomes = bench.check(Path(xlatune.__file__).with_name("data").joinpath("chat_template/chatml.jinja").read_text())
    assert {bench.verdict(outcome) for outcome in outcomes.values()} == {"Clean"}
