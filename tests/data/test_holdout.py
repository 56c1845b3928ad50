"""What eval_fraction holds out, and what counts as seen."""

import random

import pytest
from PIL import Image

from tests.support import tiny
from xlatune import DPOConfig, SFTConfig
from xlatune.data.types import Reading
from xlatune.distributed.mesh import Mesh
from xlatune.training.inputs import RunInputs
from xlatune.training.setup import Placement, set_up


def turns(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def templated(question, answer):
    return f"{tiny.START}user\n{question}{tiny.END}\n{tiny.START}assistant\n{answer}{tiny.END}\n"


# From a question and two answers to a record, with the settings that read it.
FORMS = {
    "conversation": (lambda q, a, b: {"messages": turns(q, a)}, {}),
    "all with a loss": (lambda q, a, b: {"messages": turns(q, a)}, {"assistant_only_loss": False}),
    "history": (lambda q, a, b: {"prompt": turns(q, b, "owl"), "completion": turns("", a)[1:]}, {}),
    "completion": (lambda q, a, b: {"prompt": q, "completion": f" {a}"}, {"completion_only_loss": False}),
    "templated text": (lambda q, a, b: {"text": templated(q, a)}, {}),
    "pair": (lambda q, a, b: {"question": q, "chosen": a, "rejected": b}, {"objective": "dpo"}),
    "texts that begin alike": (lambda q, a, b: {"chosen": f"{q} {a}", "rejected": f"{q} {b}"}, {"objective": "dpo"}),
    "labelled": (lambda q, a, b: {"question": q, "chosen": a, "rejected": b}, {"objective": "dpo", "loss_type": "kto"}),
}


@pytest.fixture(scope="module")
def read(tiny_model):
    def run(records, objective="sft", model=tiny_model, **settings):
        config = (DPOConfig if objective == "dpo" else SFTConfig)("unused", model_name_or_path=model, **settings)
        return set_up(config, Placement(Mesh(1, 1)), RunInputs(records)).data

    return run


def numbers_in(data, sequences):
    """Each question has its number between two signs."""
    return {data.tokenizer.decode(tokens).split("#")[1] for tokens, _ in sequences.examples}


def answers(rng):
    return f"{tiny.sentence(rng, 4)} moon", f"{tiny.sentence(rng, 4)} owl"


@pytest.mark.parametrize("form", FORMS)
def test_records_with_one_prompt_stay_on_one_side(read, form):
    make, settings = FORMS[form]
    rng = random.Random(0)
    records = [make(f"#{number % 30}# cat", *answers(rng)) for number in range(90)]
    splits = []
    for seed in range(3):
        data = read(records, eval_fraction=0.2, seed=seed, **settings)
        splits.append(held_out := numbers_in(data, data.eval))
        assert len(held_out) == 6 and numbers_in(data, data.train) == set(map(str, range(30))) - held_out
    assert len(set(map(frozenset, splits))) == 3


def test_a_stream_keeps_a_held_out_prompt_from_its_later_stages(read, monkeypatch):
    monkeypatch.setattr("xlatune.training.setup.new_reading", lambda *_: Reading(None, 4000))
    stream = ({"question": f"#{number % 100}#", "answer": str(number)} for number in range(3000))
    data = read(stream, eval_fraction=0.2, max_steps=140, max_length=128, dataset_num_proc=1)
    assert len(data.train.stages) > 1 and numbers_in(data, data.train).isdisjoint(numbers_in(data, data.eval))


@pytest.mark.parametrize("opening", [(), ("red", "green")], ids=["one prompt", "one example before each question"])
def test_what_nearly_all_share_does_not_hold_them_together(read, opening):
    asked = [f"#{number // 2 if opening or number > 93 else 'all'}#" for number in range(100)]
    data = read([{"messages": turns(*opening, q, str(n))} for n, q in enumerate(asked)], eval_fraction=0.2)
    assert len(data.eval.examples) in (19, 20, 21)
    assert numbers_in(data, data.train) & numbers_in(data, data.eval) == (set() if opening else {"all"})


def test_a_large_group_is_not_what_is_held_out(read):
    records = [{"question": f"#{max(number, 59)}#", "answer": str(number)} for number in range(100)]
    assert {len(read(records, eval_fraction=0.1, seed=seed).eval.examples) for seed in range(8)} == {10}


def test_an_image_is_part_of_the_prompt(read, miniature):
    pictures = [Image.new("RGB", (32, 32), (20 * number, 0, 0)) for number in range(10)]
    records = [{"image": pictures[n % 10], "question": "What?", "answer": f"#{n % 10}# {n}"} for n in range(30)]
    data = read(records, model=miniature("smolvlm"), eval_fraction=0.2)
    assert len(numbers_in(data, data.eval)) == 2 and len(numbers_in(data, data.train)) == 8


def test_an_example_is_seen_by_its_prompt_under_any_objective_and_system_prompt(read):
    from xlatune.data import holdout

    trained = [{"messages": turns(f"#{number}#", "cat", "why", "owl")} for number in range(4)]
    digests = holdout.digests(read(trained, system_prompt="moon").train.examples)
    prompts = [turns("#0#"), turns("#1#", "cat", "why"), turns("#2#", "cat", "how"), turns("#4#")]
    pairs = read([{"prompt": prompt, "chosen": "red", "rejected": "blue"} for prompt in prompts], "dpo")
    assert holdout.seen(pairs.as_read, digests).tolist() == [True, True, False, False]

    alike = read([{"question": "A poem", "answer": word} for word in tiny.WORDS]).as_read
    assert holdout.seen(alike, holdout.digests(alike.where(slice(9)))).tolist() == [True] * 9 + [False] * 4
