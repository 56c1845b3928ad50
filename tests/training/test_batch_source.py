"""An objective and a batch source from outside the package train, stop and resume, on a plain loop's curve."""

import itertools
import json
import random
from dataclasses import replace

import pytest
import torch

import xlatune
from tests.objectives import self_taught
from tests.objectives.self_taught import OwnAnswers, Scaled
from tests.support import oracle, runs, tiny
from tests.support.children import train, train_until
from xlatune.cli import main

STEPS, RATE = 4, 1e-3
PLAIN = {"max_steps": STEPS, "lr_scheduler_type": "constant", "adam_epsilon": 1e-5, "max_grad_norm": 0}


@pytest.fixture(scope="module")
def weighted(chat_files, tmp_path_factory):
    draws = random.Random(0)
    records = [record | {"weight": draws.choice([0.25, 1, 3])} for record in chat_files["few"][1]]
    return tiny.write_jsonl(tmp_path_factory.mktemp("weighted") / "data.jsonl", records), records


def plain_curve(folder, records, samples):
    """One example at a time, in transformers and torch's AdamW."""
    model, place, losses = oracle.load(folder), 0, []
    optimizer = torch.optim.AdamW(model.parameters(), RATE, eps=1e-5, weight_decay=0)
    data = [(ids[0], labels[0] != -100) for ids, labels in oracle.labelled(folder, records)]
    for _ in range(STEPS):
        numbers = [(place + number) % len(data) for number in range(8)] if samples else range(len(data))
        examples, answers = [data[number] for number in numbers], []
        for at, (ids, is_trained) in enumerate(examples if samples else ()):
            tokens = ids[: (start := int(is_trained.int().argmax()))]
            for _ in range(self_taught.NEW_TOKENS):
                tokens = torch.cat([tokens, model(input_ids=tokens[None]).logits[0, -1].argmax()[None]])
            examples[at] = tokens, torch.arange(len(tokens)) >= start
            answers.append(tokens[start:].tolist())
        place, weights, loss = self_taught.next_place(place, answers), [records[n]["weight"] for n in numbers], 0
        for (ids, is_trained), weight in zip(examples, weights, strict=True):
            each = torch.nn.functional.cross_entropy(
                model(input_ids=ids[None]).logits[0, :-1], ids[1:], reduction="none"
            )
            loss += weight * (each * torch.tensor(self_taught.scale_of(ids[1:])))[is_trained[1:]].sum() / sum(weights)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def stop_and_resume(settings, samples):
    def objects():
        return {"objective": Scaled(), "batch_source": OwnAnswers() if samples else None}

    train_until(settings, 2, **objects())
    assert train(settings, **objects()).step == STEPS


@pytest.mark.slow(but=["xla-4-column", "cpu-2-answers"])
@pytest.mark.parametrize("samples", [False, True], ids=["column", "answers"])
@pytest.mark.parametrize(("backend", "devices"), [("xla", 4), ("cpu", 2)])
def test_they_train_stop_and_resume(xla, cpu, settings, weighted, tiny_model, backend, devices, samples):
    given = settings(devices, dataset_name=weighted[0], backend=backend, num_devices=devices, **PLAIN)
    {"xla": xla, "cpu": cpu}[backend](devices).call(stop_and_resume, given, samples)
    output = given["output_dir"]
    assert runs.column(output) == pytest.approx(plain_curve(tiny_model, weighted[1], samples), rel=2e-4)
    assert runs.facts(output)["sitting"] == 2 and runs.pieces(output, "mlp") == {devices}


def test_another_weight_or_source_is_another_run(settings, weighted, tmp_path):
    given = settings(dataset_name=weighted[0], backend="cpu", **PLAIN)
    train_until(given, 1, objective=Scaled())
    with pytest.raises(xlatune.UserError, match="the batch source was 'dataset' and is now 'OwnAnswers'"):
        train(given, objective=Scaled(), batch_source=OwnAnswers())
    changed = tiny.write_jsonl(tmp_path / "data.jsonl", [weighted[1][0] | {"weight": 7}, *weighted[1][1:]])
    with pytest.raises(xlatune.UserError, match="training data differs"):
        train(given | {"dataset_name": changed}, objective=Scaled())


class Ending(OwnAnswers):
    def steps(self, engine, done):
        return itertools.islice(super().steps(engine, done), 1)


class Bare(xlatune.BatchSource):
    def steps(self, engine, done):
        yield self.pack([xlatune.Example(*self.data.as_read[0], values={"weight": 1})], engine)


class Odd(xlatune.BatchSource):
    def __init__(self, **changes):
        self.changes = changes

    def steps(self, engine, done):
        yield self.pack([replace(self.data.as_read[0], **self.changes)], engine)


class Unsaved(OwnAnswers):
    def state(self):
        return {self.place}


class Crowded(Bare):
    def steps(self, engine, done):
        yield self.pack(list(self.data.as_read), engine)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Ending(), "Ending gave no step 2"),
        (Odd(arrays={"scale": [1.0]}), "Odd, example 1: the array scale needs an entry for each token"),
        (Odd(values={"weight": "3"}), "Odd, example 1: the value weight must be a number, and is '3'"),
        (Unsaved(), "state of Unsaved must be JSON's values, and holds a set"),
        (Bare(), "needs scale, and an example lacks it"),
        (Crowded(), "19 example.*from 1 to 8"),
        (Bare, "must be an instance"),
    ],
)
def test_a_faulty_source_is_told_its_fault(settings, weighted, source, message):
    with pytest.raises(xlatune.UserError, match=message):
        train(settings(dataset_name=weighted[0], backend="cpu"), objective=Scaled(), batch_source=source)


def test_a_missing_column_is_named_with_its_record(settings):
    with pytest.raises(xlatune.UserError, match="line 1: it has no column weight"):
        train(settings(backend="cpu"), objective=Scaled())


class Referring(Scaled):
    needs_reference = True


class Referred(Referring):
    example_values = "weight", "reference"


def test_a_reference_that_cannot_be_had_is_refused(settings, weighted):
    given = settings(dataset_name=weighted[0], backend="cpu", **PLAIN)
    with pytest.raises(xlatune.UserError, match="example_values must have 'reference'"):
        train(given, objective=Referring())
    with pytest.raises(xlatune.UserError, match="A batch source must give it"):
        train(given, objective=Referred(), batch_source=OwnAnswers())
    pairs = [{"prompt": "red", "chosen": " cat", "rejected": " owl"}]
    with pytest.raises(xlatune.UserError, match="DPOConfig takes no batch_source"):
        xlatune.train(xlatune.DPOConfig(**given | {"dataset_name": None}), pairs, batch_source=OwnAnswers())


class Scored(xlatune.SFT):
    class encoder(xlatune.Encoder):
        columns = ("score",)


def test_eval_reads_the_data_without_the_encoders_columns(settings, tmp_path, capsys):
    records = [chat | {"score": number % 5} for number, chat in enumerate(tiny.chats(19))]
    given = settings(dataset_name=tiny.write_jsonl(tmp_path / "a.jsonl", records), backend="cpu", eval_fraction=0.3)
    result = train(given, objective=Scored())
    capsys.readouterr()
    assert main(["eval", given["output_dir"], "--backend=cpu", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tuned"]["loss"] == pytest.approx(result.eval_loss, rel=1e-4)
