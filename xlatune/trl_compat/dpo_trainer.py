"""The classes that a TRL script builds for preference tuning."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from xlatune.config import DPOConfig, KTOConfig, RunConfig
from xlatune.config.refusals import all_at_once, refuse
from xlatune.errors import UserError
from xlatune.metrics.hooks import Hook
from xlatune.training.inputs import RunInputs
from xlatune.trl_compat.model_sync.loaded import GivenFiles, bare, check_loaded
from xlatune.trl_compat.predictions import PreferencePredictions
from xlatune.trl_compat.trainer import Trainer

_REFUSED = {
    "data_collator": "xlatune packs the pairs itself.",
    "formatting_func": "Map the data set to a prompt, chosen and rejected.",
}


class DPOTrainer(Trainer):
    """Takes what TRL's does. Any further keyword is a setting, and overrides `args`."""

    settings_class, predictions_class = DPOConfig, PreferencePredictions

    @all_at_once()
    def __init__(
        self,
        model: Any = None,
        ref_model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        **others: Any,
    ) -> None:
        others["data_collator"], self._reference = data_collator, None
        for name, remedy in _REFUSED.items():
            if others.pop(name, None) is not None:
                refuse(f"xlatune cannot honour {name} in {type(self).__name__}. {remedy}")
        if isinstance(ref_model, str | os.PathLike):
            others["ref_model_name_or_path"] = ref_model
        elif getattr(ref_model, "peft_config", None):
            refuse("ref_model has an adapter. Pass that adapter's folder, or leave it out if the model starts from it.")
        elif ref_model is not None and ref_model is not model:
            check_loaded(ref_model)
            self._reference, others["ref_model_name_or_path"] = ref_model, bare(ref_model).name_or_path or "unnamed"
        super().__init__(model, args, train_dataset, eval_dataset, processing_class, **others)
        self.ref_model = ref_model

    def _evaluated(self, eval_dataset: Any, prefix: str, hooks: Sequence[Hook]) -> dict[str, float]:
        last = self._user_model.last
        has_lost_it = isinstance(last, DPOConfig) and last.needs_reference and not last.ref_model_name_or_path
        if has_lost_it and not self._user_model.is_on_disk:
            raise UserError("The model has changed since its run, so it has no reference now. Pass one as ref_model.")
        return super()._evaluated(eval_dataset, prefix, hooks)

    def _inputs(self, config: RunConfig, trains: bool) -> RunInputs:
        inputs = super()._inputs(config, trains)
        if self._reference is None:
            return inputs
        self._reference.to("cpu")  # the run streams it onto the devices, and lets it go before the model comes
        own = replace(config, model_name_or_path=self._settings["ref_model_name_or_path"])
        return replace(inputs, reference_files=GivenFiles(own, self._reference, self.processing_class, trains=False))


class KTOTrainer(DPOTrainer):
    """Takes what TRL's does. Any further keyword is a setting, and overrides `args`."""

    settings_class = KTOConfig
