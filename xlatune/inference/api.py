"""`xlatune.generate` and `predict`, and what their commands and the notebook share. It imports no torch."""

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from xlatune.checkpoint.folds import runs_in
from xlatune.checkpoint.moved_inputs import run_of_model
from xlatune.config import RunConfig
from xlatune.config.registry import SETTINGS as ALL_SETTINGS
from xlatune.config.values import coerce
from xlatune.data.writers import format_of
from xlatune.errors import UserError, did_you_mean
from xlatune.evaluation.settings import OF_LOADING, config_for_answers
from xlatune.generation.sampling import Sampling, check_effect
from xlatune.inference.options import (
    NEW_TOKENS,
    OF_FILES,
    OF_PREDICTING,
    OF_SCORING,
    SETTINGS,
    GenerateOptions,
    PredictOptions,
)
from xlatune.training.launch import run_task
from xlatune.utils import storage

_OF_SAMPLING = {entry.name: entry.type for entry in fields(Sampling) if entry.name != "stop_tokens"}
_OWN = {"num_generations": int, "chat_template_kwargs": dict[str, Any]} | dict.fromkeys(
    ("logprobs", "base", "overwrite"), bool
)


def generate(model: str, prompts: Any, output_file: str | None = None, **options: Any) -> Any:
    """Answer `prompts` with a hub model, an export, a run or a checkpoint.

    `prompts` is a list of texts, conversations or records, a Dataset or a DataFrame. `options` are the flags of
    `xlatune generate`. Returns each record with its `answers`: as a DataFrame if it was given one, and else in a list.
    With an `output_file` the work can be resumed.
    """
    return returned(partial(run, str(model), options, prompts), prompts, output_file)


def predict(model: str, records: Any, output_file: str | None = None, **options: Any) -> Any:
    """Label or score `records` with a classifier, its folds or a reward model.

    `records` is a list of texts or records, a Dataset or a DataFrame. `options` are the flags of `xlatune predict`.
    Returns each record with its `prediction`, as `generate` does.
    """
    return returned(partial(run_predict, str(model), options, records), records, output_file)


def returned(write: Callable[[str], object], prompts: Any, output_file: str | None) -> Any:
    """What `write` puts into the file that it is given."""
    is_columns = type(prompts) is dict  # a DatasetDict is one of splits
    if isinstance(prompts, str | Path) or prompts is None or is_columns:
        raise UserError("The data must be a list, a Dataset or a DataFrame. For a file, use the command of this name.")
    with storage.scratch_folder() as folder:
        write(name := str(output_file or folder / "answers.jsonl"))
        rows = format_of(name).read(Path(name).expanduser())
    if not hasattr(prompts, "iterrows"):
        return rows
    frame = type(prompts)(rows)
    if len(frame) == len(prompts):  # each column keeps its own label and type
        frame, texts = frame.set_axis(prompts.index), set(map(str, prompts))
        for name in prompts:
            is_renamed = f"input_{name}" in frame and f"input_{name}" not in texts
            frame[f"input_{name}" if is_renamed else str(name)] = prompts[name].array
            frame = frame if is_renamed else frame.rename(columns={str(name): name})
    return frame


def run(source: str, given: Mapping[str, Any], data: Any, output_file: str) -> dict[str, int]:
    """`data` is None where `given` has a dataset_name."""
    known = [*_OF_SAMPLING, *_OWN, *SETTINGS, *OF_LOADING]
    if unknown := [name for name in given if name not in known]:
        raise UserError(f"generate has no option {unknown[0]}.{did_you_mean(unknown[0], known)}")
    given = {name: value for name, value in given.items() if value is not None}
    if (data is None) == ("dataset_name" not in given):
        raise UserError("Give the prompts once: as --dataset_name, which takes a file, a folder or a hub id.")
    sampling, own = ({k: coerce(k, given[k], kinds[k]) for k in kinds if k in given} for kinds in (_OF_SAMPLING, _OWN))
    check_effect(sampling)
    changes = {name: value for name, value in given.items() if name in (*SETTINGS, *OF_LOADING)}
    own |= {"changes": tuple(changes), "sampling": replace(Sampling(NEW_TOKENS), **sampling)}
    own["data"] = _replayable(data)
    options = GenerateOptions(output_file, adapter=changes.get("adapter_name_or_path"), **own)
    # What chose among the run's own files does not apply to these.
    afresh = {name: ALL_SETTINGS[name].default for name in (*OF_FILES, "dataset_weights", "dataset_fractions")}
    config = config_for_answers(run_of_model(source), afresh | changes)
    return run_task(config, partial(_generate, options=options))


def run_predict(source: str, given: Mapping[str, Any], data: Any, output_file: str) -> dict[str, int]:
    if unknown := [name for name in given if name not in (*OF_PREDICTING, "overwrite")]:
        raise UserError(f"predict has no option {unknown[0]}.{did_you_mean(unknown[0], OF_PREDICTING)}")
    given = {name: value for name, value in given.items() if value is not None}
    if (data is None) == ("dataset_name" not in given):
        raise UserError("Give the records once: as --dataset_name, which takes a file, a folder or a hub id.")
    folds, overwrite = runs_in(run_of_model(source)), coerce("overwrite", given.pop("overwrite", False), bool)
    reading = {name: given.pop(name) for name in OF_SCORING if name in given}
    options = PredictOptions(output_file, folds, reading, overwrite, _replayable(data))
    return run_task(config_for_answers(folds[0], given), partial(_predict, options=options))


def _replayable(data: Any) -> Any:
    if data is None:
        return None
    from xlatune.data.sources.iterators import replayable

    return replayable(data.tolist() if hasattr(data, "tolist") else data)


def _predict(backend: Any, config: RunConfig, options: PredictOptions) -> dict[str, int]:
    from xlatune.inference.predict import predict  # transformers comes after the backend has started

    return predict(backend, config, options)


def _generate(backend: Any, config: RunConfig, options: GenerateOptions) -> dict[str, int]:
    from xlatune.inference.generate import generate  # transformers comes after the backend has started

    return generate(backend, config, options)
