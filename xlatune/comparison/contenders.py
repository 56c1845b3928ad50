"""The models of a comparison, each with the settings under which it is judged. It imports no torch.

The first run among them that has held-out data decides the data and the metrics.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

from xlatune.checkpoint import migrations
from xlatune.checkpoint.folds import runs_in
from xlatune.checkpoint.sweeps import ranked_trials
from xlatune.config import RolloutConfig, RunConfig, groups
from xlatune.errors import UserError
from xlatune.evaluation.options import EvalOptions
from xlatune.evaluation.request import Request, request_for
from xlatune.evaluation.settings import OF_LOADING, config_for_answers, find_record, located
from xlatune.utils import storage

MOST_MODELS = 32
_OF_SOURCES = ("dataset_name", "eval_dataset_name")
_OF_RECORDS = ("dataset_config", "dataset_train_split", "dataset_test_split", "dataset_filter")
_OF_A_MODEL = [entry.name for group in (groups.ModelSettings, groups.AdapterSettings) for entry in fields(group)]
_OF_A_MODEL += ["output_dir", "system_prompt", "train_projector", "train_vision_tower", "router_aux_loss_coef"]
_OF_REWARDING = ["reward_funcs", "answer_pattern", "reward_weights", "num_generations", "num_generations_eval"]
_OF_REWARDING += ["max_completion_length", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"]


class Contender(NamedTuple):
    name: str
    config: RunConfig
    options: EvalOptions
    record: dict[str, Any] | None
    decides: bool = False


def contenders_of(sources: Sequence[str], changes: Mapping[str, Any], given: Mapping[str, Any]) -> list[Contender]:
    """A sweep stands for its finished trials, the winner first."""
    sources = [name for source in sources for name in ranked_trials(source) or [source]]
    if len(sources) == 1:
        raise UserError(
            f"compare needs two models, or a sweep with two finished trials, and has only {sources[0]}. "
            "For one, use `xlatune eval`."
        )
    if len(sources) > MOST_MODELS:
        raise UserError(f"compare takes up to {MOST_MODELS} models, not {len(sources)}.")
    records, has_data = [find_record(runs_in(source)[0]) for source in sources], "eval_dataset_name" in changes
    runs = [at for at, record in enumerate(records) if record]
    first = next((at for at in runs if has_data or records[at]["fingerprints"]["eval_data"]), [*runs, 0][0])  # type: ignore[index]
    lead, found = request_for(sources[first], changes, given), []
    for at, (source, record) in enumerate(zip(sources, records, strict=True)):
        if (
            record
            and lead.record
            and _kind(record) == _kind(lead.record)
            and (has_data or _has_the_data(source, record, lead))
        ):
            config, options = _alike(request_for(source, changes, given), lead)
        elif lead.record:
            config, options = _judged_as(source, sources[first], lead, changes, given)
        else:
            config, options, _ = request_for(source, changes, given)
        found.append(Contender(source, config, options, record, at == first))
    return found


def _kind(record: Mapping[str, Any]) -> tuple[Any, ...]:
    is_unpaired = {"kto", "apo_zero_unpaired"} & {*record["settings"].get("loss_type", ())}
    teaching = (
        [record["fingerprints"]["reference"], record["settings"]["lmbda"] < 1] if "lmbda" in record["settings"] else []
    )
    return migrations.config_class(record), bool(is_unpaired), *teaching


def _has_the_data(source: str, record: Mapping[str, Any], lead: Request) -> bool:
    """Whether its own held-out records come from the same sources, so that a row's number means the same."""
    assert lead.record
    if not record["fingerprints"]["eval_data"]:
        return False
    if record["fingerprints"]["eval_data"] == lead.record["fingerprints"]["eval_data"]:
        return True
    settings, name = migrations.settings_in(record), _OF_SOURCES[bool(lead.config.eval_dataset_name)]
    own = {key: located(settings[key], record, storage.locate(source), False) for key in _OF_SOURCES}
    is_as_held_out = bool(own["eval_dataset_name"]) == bool(lead.config.eval_dataset_name)
    is_as_held_out &= _is_drawn(settings) == _is_drawn(vars(lead.config))
    is_same = all(settings[key] == getattr(lead.config, key) for key in _OF_RECORDS)
    return is_as_held_out and is_same and own[name] == getattr(lead.config, name)


def _is_drawn(settings: Mapping[str, Any]) -> bool:
    return bool(settings["eval_fraction"] or settings.get("folds"))


def _alike(own: Request, lead: Request) -> tuple[RunConfig, EvalOptions]:
    names = _OF_REWARDING if isinstance(lead.config, RolloutConfig) else []
    config = replace(own.config, **{name: getattr(lead.config, name) for name in names})
    return config, replace(lead.options, folds=own.options.folds)


def _judged_as(
    source: str, first: str, lead: Request, changes: Mapping[str, Any], given: Mapping[str, Any]
) -> tuple[RunConfig, EvalOptions]:
    """It reads all that the other's held-out examples come from. Those that both have are then compared."""
    config, folds = lead.config, runs_in(source)
    if "eval_dataset_name" not in changes:
        if config.dataset_streaming and _is_drawn(vars(config)) and not config.max_examples:
            raise UserError(f"{first} held out a part of a stream. Give data for all as --eval_dataset_name.")
        data = {name: getattr(config, name) for name in (*_OF_RECORDS, "max_examples")}
        data |= {"eval_dataset_name": config.eval_dataset_name or config.dataset_name}
        data |= {"dataset_test_split": config.dataset_train_split} if _is_drawn(vars(config)) else {}
        lead = request_for(first, {**changes, **data}, given)
        config = replace(lead.config, dataset_name=None) if _is_drawn(vars(config)) else lead.config
    own = config_for_answers(folds[0], {k: v for k, v in changes.items() if k in (*OF_LOADING, "system_prompt")})
    loading = {name: getattr(own, name) for name in _OF_A_MODEL}
    loading |= {"ref_model_name_or_path": None} if config.ref_model_name_or_path else {}
    options = replace(lead.options, folds=tuple(folds) * (len(folds) > 1), has_own_reference=False)
    return replace(config, **loading), options
