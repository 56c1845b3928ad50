"""Which of the evaluation examples the tuned model was trained on."""

import datetime
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from xlatune.checkpoint import digests, migrations, moved_inputs
from xlatune.checkpoint.digests import Form, TrainedOn
from xlatune.checkpoint.record import read_run
from xlatune.data import holdout
from xlatune.errors import UserError
from xlatune.evaluation.base_and_tuned import Pair
from xlatune.evaluation.held_out import HeldOut
from xlatune.evaluation.run_data import RunData
from xlatune.training.train_digests import form_of, of_data
from xlatune.utils import storage
from xlatune.utils.console import say


def seen_in_training(pair: Pair, held_out: HeldOut) -> np.ndarray | None:
    """For each example. None if it cannot be known."""
    run = held_out.run
    if not (own := _trained_on(run) if pair.is_run else digests.of_model(pair.source)):
        return None
    earlier = _inherited(pair, run, [pair.files.name, pair.start], {str(run.source)}) if pair.is_run else ()
    known = TrainedOn.joined([own, *earlier])
    seen = holdout.seen(held_out.data.examples, known.digests)
    for form in known.forms:
        seen = seen | _seen_in_form(held_out, form, known.digests)
    return seen


def _trained_on(run: RunData) -> TrainedOn | None:
    """By its data, if it has no digests."""
    with storage.reading_from(run.source):
        stored = digests.read(run.source, run.facts)
    return stored or (of_data(*run.training) if run.training else None)


def _inherited(pair: Pair, run: RunData, names: list[str | None], met: set[str]) -> Iterator[TrainedOn]:
    """Of the runs that it started from. Its own digests hold theirs, unless one of the two stored none."""
    facts = run.facts
    for name in filter(None, (facts["base_model"], facts["settings"].get("adapter_name_or_path"))):
        names = [*names, *moved_inputs.places(name, facts, run.source)]
    folders = [storage.locate(name) for name in names if name]
    holds_theirs = bool(digests.read(run.source, facts))
    for folder in folders:
        if str(folder) in met or not (record := read_run(folder)):
            continue
        met.add(str(folder))
        earlier = RunData(pair, folder, record)
        if not (holds_theirs and digests.KEY in record):
            if known := _trained_on(earlier):
                yield known
            else:
                say(f"{folder} does not tell what it was trained on, so that is not counted as seen.")
        yield from _inherited(pair, earlier, [], met)


def _seen_in_form(held_out: HeldOut, form: Form, known: np.ndarray) -> np.ndarray:
    """A document, or one of many answers to a prompt, is known by its tokens. Another length or form changes those."""
    examples, config, reading = held_out.data.examples, held_out.config, held_out.reading
    own, seen = form_of(config, reading, held_out.data.length), np.zeros(len(examples), bool)
    longest = max(int(corpus.lengths.max()) for corpus in examples.corpora)
    cuts_alike = own["max_length"] == form["max_length"] or longest <= min(own["max_length"], form["max_length"])
    if cuts_alike and own | {"max_length": None} == form | {"max_length": None}:
        return seen
    date = form["date"] and datetime.date.fromisoformat(form["date"])
    settings = {name: form[name] for name in ("system_prompt", "use_chat_template", "max_length")}
    try:
        config = replace(config, overlong_examples="cut", mesh=None, **settings)
        again = held_out.run.again(config, replace(reading, date=date, rules=migrations.RULES[form["rules"]]))
    except UserError:  # so no run has read it in that form
        return seen
    return np.isin(examples.record_keys(), again.where(holdout.seen(again, known)).record_keys())
