"""From the settings to a classifier's data. A first pass reads the labels alone, to find their faults early."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, repeat
from typing import Any, cast

import numpy as np

from xlatune.config import ClassificationConfig, ScoringConfig
from xlatune.data import build
from xlatune.data.build import Data, DataRequest
from xlatune.data.classification import splits
from xlatune.data.classification.encoder import LabelledEncoder
from xlatune.data.classification.targets import Row, dense, label_of, name_of, refuse_rows, targets_of, task_of
from xlatune.data.encoder import naming
from xlatune.data.formats import filters
from xlatune.data.formats.columns import Columns
from xlatune.data.formats.labelled import LabelledSchema, choose_columns, predicted_columns, template_for
from xlatune.data.packing import PackedSequences
from xlatune.data.readers.values import column_name
from xlatune.data.sources.resolve import find_sources, named_for_evaluation
from xlatune.data.sources.source import Source, first_share
from xlatune.data.task import SINGLE, Task, branches, renamed
from xlatune.data.types import BadRecord
from xlatune.errors import UserError, did_you_mean
from xlatune.utils.console import say, warn

_GLANCE = 50  # records, by which the columns are chosen


def with_padding(request: DataRequest) -> Any:
    """Its tokenizer. transformers needs a padding token to score a batch. As in TRL, the end of a text stands in."""
    tokenizer, asked = request.tokenizer, cast(ScoringConfig, request.config).pad_token
    if asked and asked not in tokenizer.get_vocab():
        raise UserError(
            f"pad_token {asked} is not in the vocabulary.{did_you_mean(asked, tokenizer.get_added_vocab())}"
        )
    if asked or tokenizer.pad_token is None:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.pad_token = asked or request.config.eos_token or tokenizer.eos_token or tokenizer.unk_token
    return tokenizer


def build_labelled(request: DataRequest) -> Data:
    given = cast(ClassificationConfig, request.config)
    config = replace(given, folds=None, fold=None, eval_fraction=1 / given.folds) if given.folds else given
    reading = replace(request.reading or build.new_reading(config, request.batch_shards), stream_tokens=None)
    sources = find_sources(config, LabelledSchema(config), request.train_dataset, request.eval_dataset)
    if given.folds and sources[1]:
        raise UserError("Each of the folds is evaluated on its own part. Pass no evaluation data.")
    filters.check_names([*sources[0], *sources[1]], config)
    request = request._replace(config=config, tokenizer=with_padding(request), reading=reading)
    task = _task(list(map(first_share, sources[0], config.dataset_fractions or repeat(1))), request, given.folds)
    targets_of(_rows(sources[1], task.label_columns, config), task)
    holdout = partial(splits.by_fraction, task)
    if given.folds:
        holdout = partial(splits.by_fold, task, given.folds, given.fold or 1)
    data = build.build_data(request._replace(encoder=partial(LabelledEncoder, task), holdout=holdout, sources=sources))
    means = dense(data.train.examples.of_values("label"), task).mean(0, dtype=float)
    _tell_of_split(data, task, means)
    return replace(data, reading=replace(data.reading, task=replace(task, means=means.tolist())))


def build_labelled_evaluation(request: DataRequest) -> PackedSequences:
    """The sets of eval_dataset_name alone, by the task of a run."""
    assert request.reading and request.reading.task
    config, task = cast(ClassificationConfig, request.config), as_asked(request.reading.task, request.config)
    sources = named_for_evaluation(config, LabelledSchema(config, [*task.text_columns, *task.label_columns]))
    targets_of(_rows(sources, task.label_columns, config), task)
    group = config.dataset_group_field and column_name(config.dataset_group_field)
    has_it = all(group in record.all for one in sources for _, record in islice(_records([one], config), 1))
    config = replace(config, dataset_group_field=group if has_it else None, dataset_weight_field=None)
    encoder = partial(LabelledEncoder, task)
    return build.build_evaluation(request._replace(config=config, encoder=encoder, sources=([], sources)))


def as_asked(task: Task, config: Any) -> Task:
    """For new data, whose columns may have other names, and whose texts another limit."""
    named = config.dataset_text_field or filter(None, [config.dataset_messages_field])
    texts = [column_name(name) for name in named] or task.text_columns
    if len(texts) != len(task.text_columns):
        raise UserError(f"This model reads {', '.join(task.text_columns)}. Name one column for each.")
    names = dict(zip(task.text_columns, texts, strict=True))
    return replace(
        task,
        text_columns=texts,
        input_template=task.input_template and renamed(task.input_template, names),
        label_columns=[column_name(name) for name in config.dataset_label_field or task.label_columns],
        max_length=config.max_length,
        truncation_side=config.truncation_side,
    )


def _records(sources: Sequence[Source], config: ClassificationConfig) -> Iterator[tuple[str, Columns]]:
    for source in sources:
        for item in islice(filters.filtered(source, config).items(), config.max_examples):
            with naming(item):
                if not isinstance(item.record, Mapping):
                    raise BadRecord("it has no columns, and so no label. Give a table, or records with a label.")
                columns = Columns(item.record, lambda _: None)
            if not columns.is_blank:
                yield item.place, columns


def _rows(sources: Sequence[Source], names: Sequence[str], config: ClassificationConfig) -> list[Row]:
    rows = []
    for source in sources:
        columns: set[str] = set()
        for place, record in _records([source], config):
            rows.append(Row(place, label_of(record, names)))
            columns.update(record.all)
        if columns and (lacked := [name for name in names if name not in columns]):
            has = f"it has {', '.join(sorted(columns))}.{did_you_mean(lacked[0], columns)}"
            raise UserError(f"{source.name} has no column {lacked[0]}, which holds the labels; {has}")
    return rows


def _task(sources: Sequence[Source], request: DataRequest, folds: int | None) -> Task:
    config = cast(ClassificationConfig, request.config)
    if not (first := [record for _, record in islice(_records(sources, config), _GLANCE)]):
        raise UserError(f"{sources[0].name} holds no example to learn from.")
    texts, labels = choose_columns(first, config, sources[0].name)
    if not any(name_of(record.take(name)).strip() for record in first for name in texts):
        raise UserError(f"{sources[0].name} has no text in {', '.join(texts)}. Name its column as dataset_text_field.")
    rows = _rows(sources, labels, config)
    predicted, names = predicted_columns(first[0]), labels
    if are_predicted := labels == [*predicted]:
        say("The labels are the predicted probabilities. To learn another column, name it as dataset_label_field.")
        names = [*predicted.values()] if len(labels) > 1 else labels
    task = replace(
        task_of(rows, names, config, are_predicted),
        pad_token_id=request.tokenizer.pad_token_id,
        text_columns=texts,
        input_template=template_for(first[0], texts, config),
        max_length=config.max_length,
        truncation_side=config.truncation_side,
        label_columns=labels,
    )
    targets = targets_of(rows, task)
    if folds and task.is_hard:
        _check_folds(rows, np.array(targets), task, folds)
    say(f"The labels are {task}.")
    if task.is_hard and len(lone := np.flatnonzero(np.bincount(targets) == 1)):
        name, place = task.labels[lone[0]], rows[targets.index(lone[0])].place
        warn(f"{len(lone):,} class(es) have a single record, and may be mistakes, such as {name!r} in {place}.")
    return task if config.has_head else _with_answers(task, request)


def _check_folds(rows: Sequence[Row], classes: np.ndarray, task: Task, folds: int) -> None:
    rare = np.flatnonzero(np.bincount(classes) < folds).tolist()
    places = {number: [rows[row].place for row in np.flatnonzero(classes == number).tolist()] for number in rare}
    refuse_rows(
        {f"The class {task.labels[n]!r} has {len(own)} record(s)": own for n, own in places.items() if own},
        f"Each of the {folds} folds needs one. Lower folds, or leave a class out, as in: "
        f"--dataset_filter '{task.label_columns[0]}!=CLASS'",
    )


def _with_answers(task: Task, request: DataRequest) -> Task:
    config, words = cast(ClassificationConfig, request.config), cast(Any, request.config).label_words or {}
    if task.problem_type != SINGLE:
        raise UserError(f"head=label_tokens gives one class of several, and the labels are {task}. Remove it.")
    if unknown := sorted(words.keys() - {*task.labels}):
        raise UserError(f"label_words has {unknown[0]!r}, which is no class.{did_you_mean(unknown[0], task.labels)}")
    has_template = bool(request.tokenizer.chat_template or config.chooses_template)
    asks = has_template if config.use_chat_template is None else config.use_chat_template
    if asks or task.input_template is None:
        task = replace(task, uses_chat_template=True)
    elif task.input_template.endswith("}"):  # or the answer would go on with the text's last word
        task = replace(task, input_template=task.input_template + "\n")
    assert request.reading
    encoder = build.encoding_for(request._replace(encoder=partial(LabelledEncoder, task)), request.reading)[2]
    answers = [cast(LabelledEncoder, encoder).answer_for(words.get(name, name)) for name in task.labels]
    if len({*map(tuple, answers)}) < len(answers):
        raise UserError("Two classes have the same tokens for their answer. Give each its own in label_words.")
    if task.is_soft and len(branches(answers)) > 1:
        raise UserError(
            "With soft labels, the classes' answers must all differ in their first token. Choose short ones, as in: "
            f"""--label_words '{{"{task.labels[0]}": "A", "{task.labels[1]}": "B"}}'"""
        )
    return replace(task, answers=answers)


def _tell_of_split(data: Data, task: Task, means: np.ndarray) -> None:
    if task.is_hard and (unseen := [name for name, share in zip(task.labels, means, strict=True) if not share]):
        warn(f"{len(unseen):,} class(es) have no training example, such as {unseen[0]!r}.")
    if data.eval:
        trained, held_out = (one.examples.of_values("group") for one in (data.train, data.eval))
        if count := np.count_nonzero(np.isin(held_out, trained) & (held_out > 0)):
            warn(f"{count:,} evaluation example(s) are of a group that is also trained on, which flatters the model.")
