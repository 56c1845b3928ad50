"""The trials of a sweep: every combination of its values."""

import itertools
import json
import math
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from xlatune.config.setting import Role
from xlatune.config.trl_names import RENAMED
from xlatune.config.values import shown
from xlatune.errors import UserError, did_you_mean
from xlatune.utils.console import silence

if TYPE_CHECKING:
    from xlatune.config.run import RunConfig

MOST_TRIALS = 256
# These stay on the host or enter the step as tensors, so runs that differ in them have one compiled step.
NOT_COMPILED: tuple[str, ...] = (
    "learning_rate",
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
    "warmup_steps",
    "weight_decay",
    "beta",
)
NOT_COMPILED += ("seed", "data_seed", "max_steps", "num_train_epochs", "train_sampling_strategy", "fold")
NOT_COMPILED += ("reward_weights", "scale_rewards", "early_stopping_patience", "early_stopping_threshold")
# These are constants of the step. Runs that differ in them have the same tensors on the devices.
NOT_LOADED: tuple[str, ...] = (
    "max_grad_norm",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "loss_type",
    "loss_weights",
    "simpo_gamma",
)
NOT_LOADED += ("label_smoothing", "desirable_weight", "undesirable_weight", "center_rewards_coefficient", "delta")
NOT_LOADED += ("epsilon", "epsilon_high", "importance_sampling_cap", "importance_sampling_level", "class_weights")
_OF_JUDGING: tuple[str, ...] = (
    "metric_for_best_model",
    "greater_is_better",
    "eval_dataset_name",
    "eval_fraction",
    "dataset_test_split",
)
_OF_JUDGING += ("folds", "fold", "split_seed", "matmul_precision")


class Trial(NamedTuple):
    values: dict[str, Any]  # of the settings that are swept, as JSON has them
    config: "RunConfig"


def trials_of(config: "RunConfig") -> list[Trial]:
    """Those that can share a load, or a compilation, stand together."""
    grid = _checked(config)
    names = sorted(grid, key=lambda name: [RENAMED.get(name, name) in own for own in (NOT_COMPILED, NOT_LOADED)])
    trials: dict[str, Trial] = {}
    draws_examples = any(getattr(config, name, None) for name in ("eval_fraction", "eval_num_answers", "folds"))
    one_split: dict[str, Any] = {"split_seed": config.held_out_seed} if "seed" in grid and draws_examples else {}
    for values in itertools.product(*(grid[name] for name in names)):
        given = dict(zip(names, values, strict=True))
        try:
            with silence():
                changes = config.translate(given) | one_split
                own = replace(config, sweep=None, sweep_prune=False, **changes).with_model()
        except UserError as error:
            raise UserError(f"The sweep's trial with {shown(given)} cannot run: {error}") from None
        text = json.dumps({name: getattr(own, name) for name in changes}, default=str)
        if text in trials:
            raise UserError(f"Two trials of the sweep would be the same run, with {text}. Give each value once.")
        trials[text] = Trial(json.loads(text), own)
    return list(trials.values())


def _checked(config: "RunConfig") -> dict[str, list[Any]]:
    grid, roles = config.sweep or {}, {entry.name: entry.metadata["role"] for entry in fields(config)}
    for name, values in grid.items():
        if name not in roles and name not in config.other_names:
            raise UserError(f"sweep names {name}, and there is no such setting.{did_you_mean(str(name), roles)}")
        if not isinstance(values, list | tuple) or not values:
            raise UserError(f'sweep needs a list of values for {name}, as in {{"learning_rate": [1e-4, 3e-4]}}.')
        with silence():
            meant = list(config.translate({name: values[0]}))
        if not meant or any(roles[own] is Role.FREE or own in _OF_JUDGING for own in meant):
            raise UserError(f"{name} cannot be swept: all trials have one backend, and are saved and judged alike.")
    if (count := math.prod(map(len, grid.values()))) > MOST_TRIALS:
        raise UserError(f"The sweep has {count:,} trials, and may have {MOST_TRIALS}.")
    if config.push_to_hub or isinstance(config.resume_from_checkpoint, str):
        raise UserError("push_to_hub and a named checkpoint are for one model, and not for a sweep. Remove them.")
    if config.sweep_prune and (not config.evaluates_on_the_way or getattr(config, "folds", None)):
        raise UserError("sweep_prune goes by the evaluations during one run. Set eval_steps, and no folds.")
    return {name: list(values) for name, values in grid.items()}
