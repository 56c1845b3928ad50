"""What several runs in a row share, so that the model is loaded and compiled as seldom as they allow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from xlatune.config.grid import NOT_COMPILED, NOT_LOADED
from xlatune.errors import OtherRun

if TYPE_CHECKING:
    from xlatune.config import RunConfig
    from xlatune.distributed.process_group import ProcessGroup
    from xlatune.distributed.signals import Stopper
    from xlatune.memory.fitting import Fit
    from xlatune.result import TrainResult
    from xlatune.training.engine import Engine
    from xlatune.training.setup import Setup

_OF_A_FOLDER = ("output_dir", "run_name", "overwrite_output_dir")
_OF_THE_STEPS = ("seed", "data_seed", "max_steps", "num_train_epochs", "train_sampling_strategy")


@dataclass
class Loaded:
    setup: Setup  # of the last run that trained
    engine: Engine
    fit: Fit


@dataclass
class SharedLoad:
    """Each run gets the bits that it would have alone, so it takes over only what it would have made itself."""

    setups: list[Setup] = field(default_factory=list)  # of the runs so far
    loaded: Loaded | None = None
    stopper: Stopper | None = None  # once a run has trained

    def keep_for(self, setup: Setup) -> None:
        """Or else let the devices go. It comes before the set-up has a model."""
        if self.loaded and not _can_take_over(self.loaded.setup, setup):
            self.loaded.engine.unload()
            self.loaded = None

    def fit_for(self, config: RunConfig) -> Fit | None:
        if not self.loaded:
            return None
        changes = {name: getattr(config, name) for name in _differing(self.loaded.setup.config, config)}
        return replace(self.loaded.fit, config=replace(self.loaded.fit.config, **changes))

    def has_the_step_of(self, setup: Setup) -> bool:
        """Whether what is compiled serves it too."""
        assert self.loaded
        before = self.loaded.setup
        return not _differing(before.config, setup.config) & {*NOT_LOADED} and _shapes(before) == _shapes(setup)

    def reference_for(self, setup: Setup) -> list[str]:
        """The folder of a run that has the reference's values, as this one would compute them."""
        return [self.loaded.setup.config.output_dir] if self.loaded and _has_the_steps(self.loaded.setup, setup) else []

    def stop(self, group: ProcessGroup) -> str | None:
        """Why no further run should start. A run that is at its last step lets a signal or its time limit pass."""
        return next(filter(None, group.gather(self.stopper.reason(0))), None) if self.stopper else None


def _differing(one: RunConfig, other: RunConfig) -> set[str]:
    return {entry.name for entry in fields(one) if getattr(one, entry.name) != getattr(other, entry.name)}


def _shapes(setup: Setup) -> list[Any]:
    source, parts = setup.batch_source, setup.placement.mesh.context
    shapes = filter(None, (source.shape(1, parts), source.eval_shape(1, parts)))
    counts_examples = setup.objective.example_values or setup.config.counts_examples
    return [one._replace(longest_example=0, examples=one.examples if counts_examples else 0) for one in shapes]


def _tensors(setup: Setup) -> list[Any]:
    """What decides, beside the settings, the tensors on the devices and the kernels."""
    source, objective, parts = setup.batch_source, setup.objective, setup.placement.mesh.context
    shapes = [one for one in (source.shape(1, parts), source.eval_shape(1, parts)) if one]
    sizes, data = source.micro_batched(setup.config), setup.data
    return [
        [max(one.longest_example for one in shapes), [one.images and one.images[:2] for one in shapes]],
        [sizes.per_device_train_batch_size, sizes.gradient_accumulation_steps],
        [objective.sum_names, objective.keeps_first_weights, objective.needs_reference, objective.form],
        [data.new_tokens, data.added_tokens],
    ]


def _has_the_steps(before: Setup, now: Setup) -> bool:
    return (
        not _differing(before.config, now.config) & {*_OF_THE_STEPS}
        and before.data.train.fingerprint == now.data.train.fingerprint
    )


def _can_take_over(before: Setup, now: Setup) -> bool:
    differing = _differing(before.config, now.config)
    if differing - {*NOT_COMPILED, *NOT_LOADED, *_OF_A_FOLDER} or (now.earlier or {}).get("finished"):
        return False
    if "seed" in differing and before.meta_model.new_tokens.ids:  # it drew their frozen rows
        return False
    if now.batch_source.loads_a_model_first:
        return False
    if now.config.ref_model_name_or_path and not _has_the_steps(before, now):  # that model needs the devices
        return False
    return _tensors(before) == _tensors(now)


def in_turn(run: Callable[[RunConfig], TrainResult], config: RunConfig, goes_on: bool) -> TrainResult:
    """One of several runs. If together they `go on`, overwrite_output_dir replaces only what is another run."""
    try:
        return run(replace(config, overwrite_output_dir=False) if goes_on else config)
    except OtherRun:
        if not (goes_on and config.overwrite_output_dir):
            raise
    return run(config)
