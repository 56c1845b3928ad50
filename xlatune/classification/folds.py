"""Train a model for each fold, on one load and one compilation. Each is an ordinary run in a folder of its own."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
from upath import UPath

from xlatune.backends.contract import Backend
from xlatune.checkpoint.folds import fold_name, read_folds
from xlatune.checkpoint.inputs import check_models, keep_off_inputs
from xlatune.checkpoint.ownership import Manifest, write_own
from xlatune.checkpoint.record import read_run
from xlatune.checkpoint.sweeps import read_sweep
from xlatune.classification.held_out import Predicted, predictions_of
from xlatune.classification.predictions import columns_of, example_of
from xlatune.classification.source import Labelled
from xlatune.config import ClassificationConfig, RunConfig
from xlatune.data.examples import Examples
from xlatune.data.formats import filters
from xlatune.data.formats.labelled import LabelledSchema
from xlatune.data.sources.resolve import find_sources
from xlatune.data.writers import Csv, row_of
from xlatune.errors import UserError
from xlatune.export.trained import open_trained
from xlatune.result import TrainResult
from xlatune.training import models
from xlatune.training.inputs import RunInputs
from xlatune.training.run import run
from xlatune.training.setup import Setup
from xlatune.training.shared_load import SharedLoad, in_turn
from xlatune.training.trained import load_trained
from xlatune.utils import storage
from xlatune.utils.console import say, warn
from xlatune.utils.filenames import EVALUATION, FOLDS, OUT_OF_FOLD, holds_model


def run_folds(backend: Backend, config: RunConfig, started: float, inputs: RunInputs) -> TrainResult:
    config, group = cast(ClassificationConfig, config), backend.process_group
    if not config.folds or config.fold:
        return run(backend, config, started, inputs)
    output, numbers = storage.locate(config.output_dir), range(1, config.folds + 1)
    check_models(config, output)
    group.first(lambda: _check_folder(output))
    is_begun = not (group.first(lambda: read_folds(output)) or {"finished": True}).get("finished")
    shared, outer = inputs.shared or SharedLoad(), inputs.before_training

    def begin(setup: Setup) -> None:
        if outer:
            outer(setup)
        group.first(lambda: _begin(output, len(numbers), setup.data.paths))

    inputs, result = replace(inputs, shared=shared, before_training=begin), TrainResult(config.output_dir, 0, None, [])
    for number in numbers:
        if stop := shared.stop(group):
            say(f"Stopping for {stop}, before fold {number}. Run the same command again to go on.")
            return replace(result, output_dir=config.output_dir, stopped_for=stop)
        say(f"Fold {number} of {config.folds}.")
        folder, name = config.output_dir.rstrip("/"), config.run_name or output.name
        own = replace(config, output_dir=f"{folder}/{fold_name(number)}", run_name=f"{name}-{number}", fold=number)
        result = in_turn(lambda one: run(backend, one, started, inputs), own, is_begun)
        if not result.finished:
            return replace(result, output_dir=config.output_dir)
    record = group.first(lambda: read_folds(output)) or {}
    if not (record.get("finished") and group.first((output / OUT_OF_FOLD).exists)):
        record = _out_of_fold(backend, shared, output)
    say(f"Out of fold: {', '.join(f'{name} {value:.4f}' for name, value in record['out_of_fold'].items())}.")
    say(f"Done. {output} has the {config.folds} models and {OUT_OF_FOLD}. `xlatune predict` averages them.")
    figures = {f"eval_{name}": value for name, value in record["out_of_fold"].items()}
    return TrainResult(config.output_dir, result.step, None, [{"step": result.step} | figures])


def _check_folder(output: UPath) -> None:
    with storage.reading_from(output):
        if read_run(output) or read_sweep(output) or holds_model(output):
            raise UserError(f"{output} holds a run or a model. Give the folds a folder of their own as output_dir.")
        if foreign := (manifest := Manifest(output)).foreign([FOLDS, OUT_OF_FOLD]):
            raise manifest.refusal(foreign)


def _begin(output: UPath, folds: int, inputs: Sequence[UPath]) -> None:
    """What tells of earlier models goes now."""
    keep_off_inputs(output, (FOLDS, OUT_OF_FOLD), inputs)
    write_own(output, {FOLDS: json.dumps({"folds": folds, "finished": False}).encode()})
    if (output / fold_name(folds + 1)).exists():
        warn(f"{output / fold_name(folds + 1)} and any later fold are of an earlier run. They stay, and are not used.")
    with storage.writing_to(output):
        manifest = Manifest(output)
        manifest.remove([name for name in (OUT_OF_FOLD, EVALUATION) if manifest.is_ours(name)])


def _out_of_fold(backend: Backend, shared: SharedLoad, output: UPath) -> dict[str, Any]:
    """From each fold's result as it is stored, which may be its best step and not its last."""
    parts, setups = [], shared.setups
    engine = shared.loaded.engine if shared.loaded else load_trained(backend, setups[0], None)
    for setup in setups:
        assert setup.data.eval and setup.data.reading.task
        trained, task = open_trained(storage.locate(setup.config.output_dir)), setup.data.reading.task
        engine.use_weights(models.trained_weights(trained, engine.meta_model))
        outputs = cast(Labelled, setup.batch_source).outputs(engine, setup.data.eval.examples)
        parts.append(Predicted(task, setup.data.eval.examples, predictions_of(outputs, task)))
    if not shared.loaded:
        engine.unload()
    examples, predictions = Examples.joined([p.examples for p in parts]), np.concatenate([p.predictions for p in parts])
    record = {"folds": len(parts), "finished": True, "out_of_fold": Predicted(task, examples, predictions).figures()}
    record["by_fold"] = [part.figures() for part in parts]

    def write() -> None:
        write_own(output, {OUT_OF_FOLD: _table(shared, parts)}, of_model=True)
        write_own(output, {FOLDS: json.dumps(record, indent=2).encode()})

    backend.process_group.first(write)
    return record


def _table(shared: SharedLoad, parts: list[Predicted]) -> bytes:
    """In the order of the data, with each record's own columns."""
    made: dict[tuple[int, int], dict[str, Any]] = {}
    setup, task = shared.setups[0], parts[0].task
    for number, part in enumerate(parts, 1):
        places = zip(part.examples.table["corpus"].tolist(), part.examples.of_records("rows").tolist(), strict=True)
        columns = map(partial(columns_of, task, is_flat=True), part.predictions)
        made |= {place: {"fold": number} | own for place, own in zip(places, columns, strict=True)}
    config = replace(setup.config, folds=None, fold=None, eval_fraction=0.5)  # type: ignore[call-arg]
    schema = LabelledSchema(config, [*task.text_columns, *task.label_columns], is_for_prompts=True)
    records, rows, form = [], [], Csv(["fold", *example_of(task, is_flat=True)])
    for number, source in enumerate(find_sources(config, schema, setup.inputs.train_dataset, None)[0]):
        last = max((row for corpus, row in made if corpus == number), default=-1)
        for row, item in zip(range(last + 1), filters.filtered(source, config).items(), strict=False):
            if (number, row) in made:
                records.append(row_of(item.record))
                rows.append(made[number, row])
    form.note(records)
    return form.head() + form.lines(records, rows)
