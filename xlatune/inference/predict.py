"""`xlatune predict`: a label, a score or a reward for each record of a data set.

A first pass reads all records, to find faults and the longest. The second scores them in segments of fixed sizes, so a
resumed command repeats an unbroken one's batches, and even its rounding.
"""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from xlatune.backends.contract import Backend
from xlatune.classification.predictions import columns_of, example_of
from xlatune.config import RunConfig
from xlatune.data.length import tell_of
from xlatune.data.notes import Notes
from xlatune.data.writers import Csv, Jsonl, Parquet, Row, format_of, is_like_a_formula, row_of
from xlatune.distributed.signals import Stopper
from xlatune.errors import UserError
from xlatune.evaluation.ensemble import Ensemble
from xlatune.evaluation.published import open_pair
from xlatune.inference.inputs import Input, Inputs
from xlatune.inference.options import PredictOptions
from xlatune.inference.output import Output
from xlatune.inference.pace import Pace
from xlatune.model.checks.capabilities import limits_of
from xlatune.utils.console import heartbeat, say, warn

_FIRST_SEGMENT, _LARGEST_SEGMENT = 128, 4096  # records. They double
_OF_A_PAIR = "chosen_reward", "rejected_reward"


def predict(backend: Backend, config: RunConfig, options: PredictOptions) -> dict[str, int]:
    """Returns the counts of the records, and of those that are done."""
    group, output = backend.process_group, Output(options.output_file, options.overwrite)
    ensemble = Ensemble(pair := open_pair(backend, config, is_for_scores=True), options.folds)
    inputs, kind = Inputs(pair, ensemble.task, options), format_of(options.output_file)
    example = dict.fromkeys(_OF_A_PAIR, 0.0) if inputs.has_pairs else example_of(ensemble.task, kind is Csv)
    form = Parquet(example) if kind is Parquet else kind(list(example))

    def rows() -> Iterator[Row]:
        return map(row_of, inputs.records())

    with ExitStack() as held:
        paths = [path.path for source in inputs.sources for path in source.paths]
        group.first(lambda: held.enter_context(output.locked(paths)))
        total, longest, digest = _survey(ensemble, inputs, form)
        models = json.dumps([one.fingerprint for one in ensemble.pairs], sort_keys=True).encode()
        identity = {"the data, or how it is read": digest, "the model": xxhash.xxh3_128_hexdigest(models)}
        state = group.first(lambda: output.begin(form, identity))
        if state.get("finished"):
            say(f"{output.path} has the predictions for all {total:,} record(s) already.")
            return {"records": total, "done": total}
        if done := state["records"]:
            say(f"Going on after the {done:,} record(s) that {output.path} has.")
        ensemble.prepare(longest)
        try:
            done = _write(ensemble, inputs, output, options, done, total)
        except KeyboardInterrupt:
            if group.is_first:
                output.end(rows, False)
            raise
        group.first(lambda: output.end(rows, done == total))
    rest = "" if done == total else " It stopped for max_minutes, and the same command goes on from there."
    by = f", each the mean of {len(options.folds)} folds" * (len(options.folds) > 1)
    say(f"{output.path} has predictions for {done:,} of {total:,} record(s){by}.{rest}")
    return {"records": total, "done": done}


def _survey(ensemble: Ensemble, inputs: Inputs, form: Jsonl) -> tuple[int, int, str]:
    """The count of the records, the tokens of the longest, and a digest of all."""
    files, notes, escaped = ensemble.pairs[0].files, Notes(), ""
    limit = limits_of(files).positions or getattr(files.config().get_text_config(), "max_position_embeddings", None)
    limit = limit and max(
        limit - max(map(len, ensemble.task.answers), default=0),
        ensemble.pairs[0].trained.facts["reading"]["length"] or 0,
    )
    total, longest, digest, rest = 0, 1, xxhash.xxh3_128(), inputs.encoded(0, notes)
    while batch := list(islice(rest, 256)):
        for place, tokens in ((one.place, tokens) for one in batch for tokens in one.texts):
            if limit and len(tokens) > limit:
                raise UserError(
                    f"{place}: it has {len(tokens):,} tokens, and this model takes {limit:,}. "
                    f"To cut such texts, set --max_length {limit}."
                )
            longest = max(longest, len(tokens))
            digest.update(np.append(tokens, -1).astype("<i4").tobytes())
        form.note(rows := [row_of(one.record) for one in batch])
        digest.update(Jsonl(()).lines(rows, [{}] * len(rows)))
        total += len(batch)
        if type(form) is Csv and not escaped:
            cells = (*ensemble.task.labels, *(cell for row in rows for cell in row.values() if isinstance(cell, str)))
            escaped = next(filter(is_like_a_formula, cells), "")
    if escaped:
        why = "or a spreadsheet would run it. A .jsonl or .parquet file has each as it is"
        warn(f"A cell that begins like a formula, such as {escaped[:30]!r}, gets an apostrophe before it, {why}.")
    tell_of(notes, ", ".join(source.name for source in inputs.sources))
    for name in form.own.keys() & form.made:
        say(f"The data's own column {name} is written as {form.name_of(name)}.")
    return total, longest, digest.hexdigest()


def _write(ensemble: Ensemble, inputs: Inputs, output: Output, options: PredictOptions, done: int, total: int) -> int:
    """Each attempt does one segment at least, or a short time limit would never let the work end."""
    pair, rest = ensemble.pairs[0], inputs.encoded(done, {})
    group, stopper = pair.backend.process_group, Stopper(options.started, pair.config.max_minutes)
    heartbeat.stop()
    with Pace(done, total, "Predicting", "records") as pace:
        while segment := list(islice(rest, _size_after(done))):
            started, rows = time.monotonic(), [row_of(one.record) for one in segment]
            made = _made(ensemble, segment, inputs.has_pairs, format_of(options.output_file) is Csv)
            group.first(lambda: output.add(rows, made))  # noqa: B023
            done += len(segment)
            pace.add(len(segment), sum(len(tokens) for one in segment for tokens in one.texts))
            if any(group.gather(stopper.reason((time.monotonic() - started) * _size_after(done) / len(segment)))):
                break
    return done


def _size_after(done: int) -> int:
    return min(_LARGEST_SEGMENT, max(_FIRST_SEGMENT, done))


def _made(ensemble: Ensemble, segment: Sequence[Input], has_pairs: bool, is_flat: bool) -> list[Row]:
    """A record that has nothing to score gets nulls."""
    task, texts = replace(ensemble.task, is_reward=False), [tokens for one in segment for tokens in one.texts]
    found = iter(ensemble.predictions(texts, task) if texts else ())

    def columns(one: Input) -> dict[str, Any]:
        own = [columns_of(task, next(found), is_flat) for _ in one.texts]
        if has_pairs:
            return dict.fromkeys(_OF_A_PAIR) | {k: side["prediction"] for k, side in zip(_OF_A_PAIR, own, strict=False)}
        return own[0] if own else dict.fromkeys(example_of(task, is_flat))

    return list(map(columns, segment))
