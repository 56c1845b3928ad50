"""The classes that a TRL script builds for reinforcement learning."""

from dataclasses import replace
from typing import Any

from xlatune.config import GRPOConfig, RLOOConfig, RunConfig
from xlatune.config.refusals import all_at_once, refuse
from xlatune.training.inputs import RunInputs
from xlatune.trl_compat.trainer import Trainer

_REFUSED = {
    "rollout_func": "The training weights sample. For several turns, use tools or environment_factory.",
    "data_collator": "xlatune packs the answers itself.",
    "compute_metrics": "An evaluation has answers, and no logits. Give metric_funcs, which are called as rewards are.",
}


class GRPOTrainer(Trainer):
    """Takes what TRL's does. Any further keyword is a setting, and overrides `args`."""

    settings_class: type[RunConfig] = GRPOConfig

    @all_at_once()
    def __init__(
        self,
        model: Any = None,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        **others: Any,
    ) -> None:
        for name, remedy in _REFUSED.items():
            if others.pop(name, None) is not None:
                refuse(f"xlatune cannot honour {name} in {type(self).__name__}. {remedy}")
        functions = {name: others.pop(name, None) for name in ("tools", "environment_factory")}
        self.reward_funcs = _listed(reward_funcs)
        self.reward_processing_classes = _listed(reward_processing_classes)
        others |= {name: given for name, given in (functions | {"reward_funcs": self.reward_funcs}).items() if given}
        super().__init__(model, args, train_dataset, eval_dataset, processing_class, **others)

    def _inputs(self, config: RunConfig, trains: bool) -> RunInputs:
        return replace(super()._inputs(config, trains), reward_tokenizers=self.reward_processing_classes)


class RLOOTrainer(GRPOTrainer):
    """Takes what TRL's does. Any further keyword is a setting, and overrides `args`."""

    settings_class = RLOOConfig


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
