"""The data that a saved run is evaluated on, and the questions in it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from xlatune.config import RunConfig, SFTConfig
from xlatune.data.cache import Corpus
from xlatune.data.examples import Examples
from xlatune.data.packing import PackedSequences
from xlatune.data.types import CHAT, DOCUMENT, Prompt, Reading
from xlatune.errors import UserError
from xlatune.evaluation.base_and_tuned import Pair
from xlatune.evaluation.options import EvalOptions
from xlatune.evaluation.run_data import RunData
from xlatune.evaluation.settings import has_moved, located
from xlatune.generation.replies import Reader, Reply
from xlatune.utils.console import warn


class HeldOut(NamedTuple):
    data: PackedSequences
    run: RunData
    config: RunConfig  # with which it was read
    reading: Reading
    is_the_runs_own: bool  # by its content


class Question(NamedTuple):
    prompt: list[int]
    reference: list[int]
    reply: Reply  # the reference, read
    example: int  # the answers of one conversation are no independent evidence
    set_name: str | None


def read(pair: Pair, options: EvalOptions) -> HeldOut:
    config, facts = pair.config, pair.trained.facts
    run = RunData(pair, pair.source, facts, config.dataset_name if "dataset_name" in options.changes else None)
    if "dataset_name" in options.changes:
        _ = run.training  # it stops on other data
    if "eval_dataset_name" in options.changes:
        least = run.reading.length or facts["settings"]["max_length"]  # if max_length leaves it to the data
        data = run.evaluation(config, reading := replace(run.reading.for_new_data(), length=least))
        found = HeldOut(data, run, config, reading, data.fingerprint == facts["fingerprints"]["eval_data"])
    else:
        found = _own(run, config, options.changes)
    if found.data.examples.vision_config:
        pair.use_vision()
    rows = pair.meta_model.base.config.get_text_config().vocab_size
    if any(corpus.tokens.max() >= min(rows, len(pair.tokenizer)) for corpus in found.data.examples.corpora):
        raise UserError("The data holds conversations, and this model goes on from plain text, with no chat template.")
    return found


def run_of(pair: Pair, found: HeldOut) -> RunData:
    """`pair` may be another fold than the one that it was read for."""
    return found.run if pair.source == found.run.source else RunData(pair, pair.source, pair.trained.facts)


def _own(run: RunData, config: RunConfig, changes: tuple[str, ...]) -> HeldOut:
    """Data that is found elsewhere must be the same. Where it was, it may have been edited."""
    setting = "eval_dataset_name" if config.eval_dataset_name else "dataset_name"
    then, names = run.facts["settings"][setting], getattr(config, setting)
    is_named, is_read_otherwise = setting in changes, bool({*changes} - {"dataset_name"})
    moved = names if is_named else located(then, run.facts, run.source, prefers_moved=True)

    def read_from(place: Any) -> HeldOut | UserError:
        own = replace(config, **{setting: place})
        try:
            data = run.evaluation(own, run.reading)
        except UserError as error:
            return error
        return HeldOut(data, run, own, run.reading, run.is_held_out_set(data, own))

    tried = [read_from(names)]
    if moved != names and not (isinstance(tried[0], HeldOut) and tried[0].is_the_runs_own):
        tried.append(read_from(moved))
    if same := [one for one in tried if isinstance(one, HeldOut) and one.is_the_runs_own]:
        return same[0]
    if isinstance(found := tried[0], UserError):
        is_lost = not is_named and has_moved(then, run.facts)
        raise UserError(f"{found}\nIf the run's data has moved, give its place as --{setting}.") if is_lost else found
    if is_read_otherwise:
        return found
    if not is_named and has_moved(then, run.facts) and names != then:
        raise UserError(
            f"The run's data is no longer where it was, and {names} is not the same. Give its place as --{setting}."
            + " To evaluate on other data, give it as --eval_dataset_name." * (setting == "dataset_name")
        )
    warn("The held-out data does not give the tokens that the run evaluated on, so its eval_loss may differ.")
    return found


def set_names(data: PackedSequences) -> np.ndarray:
    """Of each example, or None."""
    names = np.full(len(data.examples), None, object)
    for name, numbers in data.sets.items():
        names[np.concatenate([data.members(number) for number in numbers])] = name
    return names


def questions(pair: Pair, held_out: HeldOut, chosen: np.ndarray, reader: Reader) -> list[Question]:
    """Each chosen example's last answer, and every earlier one that calls a tool. One that was cut is whole here."""
    labels, names, found = held_out.run.labels, set_names(held_out.data), []
    asked, masks = list(_records(held_out.data.examples, chosen)), _answer_masks(held_out)
    for example, corpus, record, whole in asked:
        tokens, kind, trained = corpus.tokens[whole], corpus.kinds[record], corpus.loss_mask[whole]
        if kind == CHAT or not (labels and labels.response):  # in a text, only the collator knows the answer
            trained = trained if masks is None else masks.get(tokens.tobytes(), np.zeros(0, bool))
            if kind == DOCUMENT:
                continue
        images = corpus.images.within(whole.start, len(tokens)) if corpus.images else []
        edges = np.flatnonzero(np.diff(trained, prepend=False, append=False))
        spans = [(low, high) for low, high in edges.reshape(-1, 2) if low > 1]
        for low, high in spans:
            prompt = Prompt(tokens[:low], [one for one in images if one.start < low])
            reference = tokens[low:high].tolist()
            stops = [place for place, token in enumerate(reference) if token in pair.stop_tokens]
            reference = reference[: stops[-1] + 1] if stops else reference
            if (reply := reader.read(prompt, reference)).calls or high == spans[-1][1]:
                found.append(Question(prompt, reference, reply, example, names[example]))
    if not found:
        raise UserError("--generate needs questions with answers, and the evaluation data is plain text.")
    return found


def _answer_masks(held_out: HeldOut) -> dict[bytes, np.ndarray] | None:
    """By a record's tokens. None where the run's own mask tells the answers."""
    config, run = held_out.config, held_out.run
    if config.assistant_only_loss and config.completion_only_loss and not run.labels:
        return None
    config = replace(cast(SFTConfig, config), assistant_only_loss=True, completion_only_loss=True)
    examples = run.again(config, held_out.reading, relabels=False)
    records = _records(examples, np.arange(len(examples)))
    return {corpus.tokens[whole].tobytes(): corpus.loss_mask[whole] for _, corpus, _, whole in records}


def _records(examples: Examples, chosen: np.ndarray) -> Iterator[tuple[int, Corpus, int, slice]]:
    """Each with its corpus, and its record's number and stretch there. No bad answer is a reference."""
    records = examples.records()
    for example in chosen.tolist():
        number, start, *_ = examples.table[example].item()
        corpus, record = examples.corpora[number], int(records[example])
        if "label" not in corpus.values or corpus.values["label"][record]:
            yield example, corpus, record, slice(start, corpus.ends[record])
