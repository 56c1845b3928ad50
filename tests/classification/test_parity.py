"""Packed and sharded steps against transformers' sequence classification classes, one example at a time."""

import functools

import pytest
import torch
from torch.nn import functional as F
from transformers import AutoTokenizer

from tests.classification import job
from tests.support import oracle, runs
from tests.support.children import train_until

FAMILIES = {"dense": "llama3.2", "hybrid": "qwen3.5", "mixture": "qwen3-moe"}
STEADY = {"adam_epsilon": 1e-4}


@pytest.fixture(scope="module")
def expected(classify, miniature):
    @functools.cache
    def make(family, kind, use_peft):
        own = {"model_name_or_path": miniature(FAMILIES[family]), "use_peft": use_peft} | STEADY
        return own, job.trained_by_transformers(classify(**own), job.records(12, kind), kind)

    return make


@pytest.mark.slow(but=["cpu-*-dense", "cpu-single-*", "xla-single-dense"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", job.PROBLEMS)
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_every_gradient_is_that_of_transformers(backend, kind, family, expected, classify, cpu, xla):
    own, wanted = expected(family, kind, False)
    if backend == "cpu":
        output = cpu(1).train(classify(job.records(12, kind), **own))
    else:
        output = xla(4).call(job.train_sharded, xla(4).settings(classify(job.records(12, kind), 4, **own)))
        assert runs.pieces(output, "o_proj") == {4}
    # In this case's third step, transformers' float32 gradient is itself 3e-4 from its float64 one.
    runs.assert_matches_oracle(output, wanted, 3e-4 if (kind, family) == ("multi", "hybrid") else 1e-4)


@pytest.mark.slow(but=["two processes"])
@pytest.mark.parametrize(
    "case", ["two processes", "accumulated", "checkpointed", "unpacked", "xla", "fsdpv2", "classic", "context"]
)
def test_an_adapter_has_one_curve(case, expected, classify, cpu, xla, classic):
    (own, wanted), rows = expected("dense", "single", True), job.records(12)
    processes, devices, changes = {
        "two processes": (cpu, 2, {}),
        "accumulated": (cpu, 1, {"gradient_accumulation_steps": 3}),
        "checkpointed": (cpu, 1, {"gradient_checkpointing": True}),
        "unpacked": (cpu, 1, {"packing": False}),
        "xla": (xla, 4, {}),
        "fsdpv2": (xla, 4, {"xla_strategy": "fsdpv2"}),
        "classic": (lambda _: classic, 1, {"xla_strategy": "classic"}),
        "context": (xla, 4, {"mesh": "context=2", "per_device_train_batch_size": 6}),
    }[case]
    runs.assert_matches_oracle(processes(devices).train(classify(rows, devices, **own | changes)), wanted)


@pytest.mark.parametrize("kind", ["single", "multi"])
def test_weights_of_classes_and_records_are_torchs(kind, classify, cpu):
    rows = [one | {"sample_weight": number % 3 / 2} for number, one in enumerate(job.records(12, kind, seed=1)[::-1])]
    rows[0]["sample_weight"], names = 3, job.ANIMALS if kind == "single" else job.COLOURS
    own, by_class = torch.tensor([one["sample_weight"] for one in rows]), torch.tensor([1.0, 5.0, 0.5])

    def loss_of(model, examples):
        logits = torch.cat([model(input_ids=ids).logits for ids, _ in examples])
        labels = torch.cat([labels for _, labels in examples])
        if kind == "single":
            return F.cross_entropy(logits, labels, by_class, reduction="none") @ own / (by_class[labels] @ own)
        each = F.binary_cross_entropy_with_logits(logits, labels, pos_weight=by_class, reduction="none")
        return each.mean(1) @ own / own.sum()

    settings = classify(rows, class_weights={names[1]: 5, names[2]: 0.5}, gradient_accumulation_steps=2, **STEADY)
    runs.assert_matches_oracle(cpu(1).train(settings), job.trained_by_transformers(settings, rows, kind, loss_of))


@pytest.mark.slow(but=["cpu"])
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_label_tokens_train_the_language_model_on_each_answer(backend, classify, tiny_model, request):
    words, rows, tokenizer = {"owl": "red owl"}, job.records(12), AutoTokenizer.from_pretrained(tiny_model)
    examples = []
    for one in rows:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": one["text"]}], add_generation_prompt=True)
        answer = tokenizer(words.get(one["label"], one["label"]) + tokenizer.eos_token).input_ids
        labels = [-100] * len(prompt["input_ids"]) + answer
        examples.append((torch.tensor([prompt["input_ids"] + answer]), torch.tensor([labels])))

    def loss_of(model, examples):
        summed = (model(input_ids=ids, labels=labels).loss * (labels >= 0).sum() for ids, labels in examples)
        return sum(summed) / len(examples)

    devices = 4 if backend == "xla" else 1
    settings = classify(rows, devices, head="label_tokens", label_words=words, **STEADY)
    wanted = job.train(settings, oracle.load(tiny_model), loss_of, examples)
    runs.assert_matches_oracle(request.getfixturevalue(backend)(devices).train(settings), wanted)


def test_a_stopped_run_ends_with_an_unbroken_ones_bits(classify, cpu):
    own = {"backend": "cpu", "use_peft": True, "lora_dropout": 0.1, "max_steps": 6, "eval_fraction": 0.2}
    whole, settings = cpu(1).train(classify(**own)), classify(**own)
    train_until(settings, 3)
    resumed = cpu(1).train(settings | {"gradient_checkpointing": True})
    assert runs.facts(whole)["pace"]["gradient_checkpointing"] is False
    torch.testing.assert_close(runs.final_state(resumed), runs.final_state(whole), atol=0, rtol=0)
    assert runs.column(resumed, "eval_log_loss")[-1] == runs.column(whole, "eval_log_loss")[-1]
