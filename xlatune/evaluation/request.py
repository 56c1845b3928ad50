"""From the flags of `xlatune eval` to the settings and the options. It imports no torch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from xlatune.checkpoint import migrations
from xlatune.checkpoint.folds import runs_in
from xlatune.config import RolloutConfig, RunConfig
from xlatune.config.criterion import OF_ANSWERS, Criterion
from xlatune.config.functions import FUNCTIONS, Function
from xlatune.config.registry import SETTINGS
from xlatune.config.values import coerce
from xlatune.errors import UserError
from xlatune.evaluation.options import EvalOptions
from xlatune.evaluation.settings import check_loadable, config_of, config_of_model, find_record, for_new_data
from xlatune.utils.console import warn

_OF_TRAINING = ("dataset_weights", "dataset_fractions", "dataset_train_split", "dataset_streaming", "dataset_num_proc")
OF_DATA = [
    *(entry.name for entry in SETTINGS.values() if entry.name.startswith("dataset_")),
    *("eval_dataset_name", "system_prompt", "max_length", "use_chat_template", "allow_dropped_content"),
    *("ignore_images", "fetch_image_urls"),
]
OF_DATA = [name for name in OF_DATA if name not in _OF_TRAINING]
_OF_REWARDS = (*{*FUNCTIONS} - {"metric_funcs"}, "reward_weights", "reward_timeout", "num_generations_eval")
FLAGS = (
    *OF_DATA,
    *_OF_REWARDS,
    "metric_funcs",
    "truncation_side",
    "ref_model_name_or_path",
    "teacher_model_name_or_path",
    "per_device_eval_batch_size",
)


class Request(NamedTuple):
    config: RunConfig
    options: EvalOptions
    record: dict[str, Any] | None  # of the run, or of its first fold


def request_for(source: str, changes: Mapping[str, Any], given: Mapping[str, Any]) -> Request:
    """`changes` are to the run's settings, and `given` are fields of `EvalOptions`, None where they are unset."""
    changes, given = dict(changes), {name: value for name, value in given.items() if value is not None}
    if (runs := runs_in(source)) != [source]:
        given |= {"folds": tuple(runs), "output_dir": given.get("output_dir") or source}
    record, of_data = find_record(source := runs[0]), tuple(name for name in OF_DATA if name in changes)
    if "metric_funcs" in changes:
        given["metric_funcs"] = coerce("metric_funcs", changes.pop("metric_funcs"), list[Function] | None) or ()
        given = {"generate": True} | given if given["metric_funcs"] else given
    if record and issubclass(migrations.config_class(record), RolloutConfig):  # it is judged by its answers alone
        changes |= {"answer_pattern": pattern} if (pattern := given.get("answer_pattern")) else {}
        given["generate"] = True
    elif idle := [name for name in _OF_REWARDS if name in changes]:
        raise UserError(f"--{idle[0]} would have no effect: it is for a run of `xlatune grpo`, and {source} is none.")
    given = _as_in_the_run(record, given) if record else given
    options = EvalOptions(of_data, changes.get("adapter_name_or_path"), **given)
    return Request(_of_run(source, record, changes, of_data) if record else _of_model(source, changes), options, record)


def _as_in_the_run(record: Mapping[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """What is not given is as in its own evaluations, so that the figures are the logged ones."""
    settings, criterion = record["settings"], Criterion.of(record["settings"])
    is_asked = any(map(settings.get, ("eval_generate", "metric_funcs", "answer_pattern")))
    is_asked |= settings.get("lmbda") == 1  # its data has prompts alone
    if not given.get("generate", is_asked or criterion.name.endswith(OF_ANSWERS)):
        return given
    own = {"generate": True, "criterion": criterion, "num_answers": settings.get("eval_num_answers")}
    own |= {} if "reward_funcs" in settings else {"answer_pattern": settings.get("answer_pattern")}
    if "metric_funcs" not in given:
        named = settings.get("metric_funcs") or ()
        functions = [Function.recorded(text, record["working_directory"], "metric_funcs") for text in named]
        for reason in filter(None, (one.why_not for one in functions)):
            warn(f"A metric is left out. {reason}")
        own["metric_funcs"] = [one for one in functions if not one.why_not]
    length = {"max_new_tokens": most} if (most := settings.get("eval_max_new_tokens")) else {}
    return own | given | {"sampling": length | given.get("sampling", {})}


def _of_run(source: str, record: dict[str, Any], changes: dict[str, Any], of_data: Sequence[str]) -> RunConfig:
    check_loadable(record, changes)
    changes.pop("adapter_name_or_path", None)
    if changes.get("eval_dataset_name"):
        changes = for_new_data(record, changes["eval_dataset_name"]) | changes
    else:
        _check_own_data(record, of_data)
    return config_of(source, record, changes)


def _of_model(source: str, changes: dict[str, Any]) -> RunConfig:
    if "dataset_name" in changes or not changes.get("eval_dataset_name"):
        raise UserError(f"{source} is no run, so it has no data of its own. Give the data as --eval_dataset_name.")
    return config_of_model(source, changes)


def _check_own_data(record: dict[str, Any], given: Sequence[str]) -> None:
    settings, remedy = record["settings"], "Give data that it has not seen as --eval_dataset_name."
    if not record["fingerprints"]["eval_data"]:
        raise UserError(f"This run held no data out. {remedy}")
    if (changed := [name for name in given if name != "dataset_name"]) and (
        settings["eval_fraction"] or settings.get("folds")
    ):
        raise UserError(
            f"The held-out examples are drawn by their tokens, so --{changed[0]} could draw some that were trained on. "
            f"Remove it. Or: {remedy}"
        )
    was_an_object = record.get("eval_was_an_object")
    has_files = settings["dataset_name"] or "dataset_name" in given
    if not settings["eval_dataset_name"] and (was_an_object or not has_files):
        remedy += " Or give a file with its training data as --dataset_name." * (not was_an_object)
        raise UserError(f"This run was passed its data in Python, so its folder does not say where that is. {remedy}")
