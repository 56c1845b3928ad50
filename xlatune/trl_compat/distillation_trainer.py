"""The class that a TRL script builds for distillation."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

from xlatune.config import DistillationConfig, RunConfig
from xlatune.config.refusals import all_at_once, refuse
from xlatune.errors import UserError
from xlatune.training.inputs import RunInputs
from xlatune.trl_compat.model_sync.loaded import GivenFiles, bare, check_loaded
from xlatune.trl_compat.trainer import Trainer

_REFUSED = {
    "data_collator": "xlatune packs the answers itself.",
    "compute_metrics": "Give metric_funcs, which score generated answers.",
}


class DistillationTrainer(Trainer):
    """Takes what TRL's does. Any further keyword is a setting, and overrides `args`."""

    settings_class = DistillationConfig

    @all_at_once()
    def __init__(
        self,
        model: Any = None,
        teacher_model: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        **others: Any,
    ) -> None:
        self.teacher_model, self._loaded_teacher = teacher_model, None
        for name, remedy in _REFUSED.items():
            if others.pop(name, None) is not None:
                refuse(f"xlatune cannot honour {name} in DistillationTrainer. {remedy}")
        if isinstance(teacher_model, str | os.PathLike | dict):
            others["teacher_model_name_or_path"] = teacher_model
        elif getattr(teacher_model, "peft_config", None):
            refuse("teacher_model has an adapter. Pass that adapter's folder, or merge it first.")
        elif teacher_model is not None and teacher_model is model:
            refuse("teacher_model is the very object that is trained. Pass its name, or load it a second time.")
        elif teacher_model is not None:
            check_loaded(teacher_model)
            self._loaded_teacher = teacher_model
            others["teacher_model_name_or_path"] = bare(teacher_model).name_or_path or "unnamed"
        super().__init__(model, args, train_dataset, eval_dataset, processing_class, **others)

    def _inputs(self, config: RunConfig, trains: bool) -> RunInputs:
        inputs, teacher = super()._inputs(config, trains), self._loaded_teacher
        if teacher is None:
            return inputs
        teacher.to("cpu")  # the run streams it onto the devices
        own = replace(config, model_name_or_path=self._settings["teacher_model_name_or_path"], model_revision=None)
        files = GivenFiles(own, teacher, None, trains=False)
        with suppress(UserError):  # its own tokenizer is what tells whether it suits the student
            files.tokenizer()
            return replace(inputs, reference_files=files)
        return replace(inputs, reference_files=GivenFiles(own, teacher, self.processing_class, trains=False))
