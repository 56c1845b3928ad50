"""system_prompt, chat_template and dataset_fractions."""

import copy
from dataclasses import fields

import pytest
from transformers import AutoTokenizer

from tests.support import tiny
from tests.support.children import train, train_until
from xlatune import DPOConfig, SFTConfig, UserError
from xlatune.data.encoder import Encoder

QUESTION, ANSWER = {"role": "user", "content": "red"}, {"role": "assistant", "content": "owl sings"}
SYSTEM = {"role": "system", "content": "be a cat"}
# In the manner of the alignment handbook's recipes.
TEMPLATE = (
    "{% for m in messages %}{{ '<|' + m['role'] + '|>\\n' + m['content'] + eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


def test_the_system_prompt_goes_to_conversations_that_have_none(inspect, tiny_model, tmp_path):
    own = {"role": "system", "content": "brief"}
    records = [
        {"messages": [QUESTION, ANSWER]},
        {"question": "red", "answer": "owl sings"},
        {"prompt": [QUESTION], "completion": [ANSWER]},
        {"messages": [own, QUESTION, ANSWER]},
        {"messages": [own | {"role": "developer"}, QUESTION, ANSWER]},
        {"system": "brief", "question": "red", "answer": "owl sings"},
    ]
    path, words = tiny.write_jsonl(tmp_path / "a.jsonl", records), AutoTokenizer.from_pretrained(tiny_model)
    for prompt in ("be a cat", "be a dog"):  # the second must not get the first's cached tokens
        examples = inspect(path, system_prompt=prompt)
        openings = [SYSTEM | {"content": prompt}] * 3 + [own] * 3
        assert [example["text"] for example in examples] == [
            words.apply_chat_template([system, QUESTION, ANSWER], tokenize=False) for system in openings
        ]
        assert {"".join(example["trained"]).strip() for example in examples} == {"owl sings<|im_end|>"}
        assert "3 record(s): given system_prompt" in inspect.said and "reaches no" not in inspect.said


def test_a_system_prompt_yields_to_a_records_own_and_is_refused_with_no_conversation(inspect, tmp_path):
    own = tiny.write_jsonl(tmp_path / "a.jsonl", [{"messages": [SYSTEM, QUESTION, ANSWER]}])
    assert "moon" not in inspect(own, system_prompt="moon")[0]["text"] and "of its own" in inspect.said
    with pytest.raises(UserError, match="system_prompt would have no effect.*use_chat_template"):
        inspect(tiny.write_jsonl(tmp_path / "b.jsonl", [{"prompt": "a", "completion": "b"}]), system_prompt="moon")


def test_an_inline_template_is_trained_with_and_saved(inspect, settings, tiny_model, tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"messages": [QUESTION, ANSWER]}])
    words, (example,) = AutoTokenizer.from_pretrained(tiny_model), inspect(path, chat_template=TEMPLATE)
    assert example["text"] == words.apply_chat_template([QUESTION, ANSWER], chat_template=TEMPLATE, tokenize=False)
    assert [text.strip() for text in example["trained"]] == ["owl sings<|im_end|>"]

    given = settings(backend="cpu", dataset_name=path, chat_template=TEMPLATE, system_prompt="moon", max_steps=2)
    output = train_until(given, 1)
    with pytest.raises(UserError, match="system_prompt was 'moon' and is now 'owl'"):
        train(given | {"system_prompt": "owl"})
    (tmp_path / "same.jinja").write_text(TEMPLATE)
    train(given | {"chat_template": None, "chat_template_path": str(tmp_path / "same.jinja")})
    saved = AutoTokenizer.from_pretrained(output)
    assert saved.chat_template.endswith(TEMPLATE) and "moon" in saved.apply_chat_template([QUESTION], tokenize=False)


def test_an_inline_template_is_kept_for_plain_text_too(settings, tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": "red owl"}])
    given = settings(backend="cpu", dataset_name=path, chat_template=TEMPLATE, max_steps=1)
    train(given)
    assert AutoTokenizer.from_pretrained(given["output_dir"]).chat_template == TEMPLATE


def test_fractions_take_the_first_records_of_each_training_set(inspect, tmp_path):
    paths = [tiny.write_jsonl(tmp_path / f"{s}.jsonl", [{"text": f"{s}{n}"} for n in range(10)]) for s in "ab"]
    for fractions, counts in [([0.39, 1], (3, 10)), ([0.5, 0.1], (5, 1))]:
        texts = [example["text"].removesuffix(tiny.END) for example in inspect(*paths, dataset_fractions=fractions)]
        assert texts == [f"{s}{n}" for s, count in zip("ab", counts, strict=True) for n in range(count)]
    with pytest.raises(UserError, match="which is none"):
        inspect(*paths, dataset_fractions=[0.05, 1])
    with pytest.raises(UserError, match="1 entries for 2 set"):
        inspect(*paths, dataset_fractions=[0.5])
    tiny.write_jsonl(tmp_path / "test.jsonl", [{"text": f"c{n}"} for n in range(7)])
    assert len(inspect(tmp_path, dataset_fractions=0.5, eval_steps=1)) == 10
    assert "Evaluation data: 7 examples" in inspect.said


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"chat_template": TEMPLATE, "chat_template_path": "chatml"}, "given twice"),
        ({"chat_template": "chatml"}, "as chat_template_path"),
        ({"system_prompt": " "}, "system_prompt is only spaces"),
        ({"dataset_fractions": [1.5]}, "use dataset_weights"),
        ({"dataset_fractions": [0.5], "dataset_streaming": True}, "Use max_examples"),
        ({"eval_dataset_name": {"a": []}}, "needs a name and data"),
        ({"eval_dataset_name": {"a": {"b": "c"}}}, "eval_dataset_name must be a mapping"),
    ],
)
def test_what_cannot_be_meant_is_refused(config, given, message):
    with pytest.raises(UserError, match=message):
        config(**given)


@pytest.mark.parametrize("kind", [SFTConfig, DPOConfig])
def test_an_encoder_sees_just_the_settings_that_key_its_cache(kind):
    words, config = tiny.tokenizer(), kind("unused")
    key = Encoder(words, config, len(words)).key
    for entry in fields(config):
        changed = copy.copy(config)
        setattr(changed, entry.name, "another")
        encoder = Encoder(words, changed, len(words))
        assert (encoder.key != key) == hasattr(encoder.config, entry.name), entry.name
        assert hasattr(encoder.config, entry.name) >= entry.metadata["changes_tokens"], entry.name
    assert hasattr(encoder.config, "system_prompt") and not hasattr(encoder.config, "learning_rate")
