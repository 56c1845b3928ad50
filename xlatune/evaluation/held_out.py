"""The data that a saved run is evaluated on, and the questions in it."""

from dataclasses import replace
from typing import Any, NamedTuple

from xlatune.config import RunConfig
from xlatune.data.packing import PackedSequences
from xlatune.data.types import Reading
from xlatune.errors import UserError
from xlatune.evaluation.base_and_tuned import Pair
from xlatune.evaluation.options import EvalOptions
from xlatune.evaluation.run_data import RunData
from xlatune.evaluation.settings import has_moved, located
from xlatune.utils.console import warn


class HeldOut(NamedTuple):
    data: PackedSequences
    run: RunData
    config: RunConfig  # with which it was read
    reading: Reading
    is_the_runs_own: bool  # by its content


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
