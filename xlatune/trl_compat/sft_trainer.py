"""The class that a TRL script builds for supervised fine-tuning."""

from collections.abc import Callable, Mapping
from typing import Any

from xlatune.config import SFTConfig
from xlatune.config.refusals import all_at_once, noted
from xlatune.objectives.contract import Objective
from xlatune.trl_compat import datasets
from xlatune.trl_compat.collators import objective_of
from xlatune.trl_compat.predictions import Predictions
from xlatune.trl_compat.trainer import Trainer


class SFTTrainer(Trainer):
    """Takes what TRL's does. Any further keyword is a setting, and overrides `args`."""

    settings_class, predictions_class = SFTConfig, Predictions

    @all_at_once()
    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        formatting_func: Callable[[Any], Any] | None = None,
        **others: Any,
    ) -> None:
        self.data_collator, self._format = data_collator, formatting_func
        with noted():
            self._objective()
        super().__init__(model, args, train_dataset, eval_dataset, processing_class, **others)

    def _completed(self, settings: dict[str, Any]) -> dict[str, Any]:
        field = datasets.text_field(self._split(self.train_dataset, "train"), settings.get("dataset_text_field"))
        return settings | {"dataset_text_field": "text" if self._format else field}

    def _objective(self) -> Objective | None:
        return objective_of(self.data_collator)

    def _as_read(self, dataset: Any, split: str) -> Any:
        dataset = self._split(dataset, split)
        if not self._format or dataset is None:
            return dataset
        if isinstance(dataset, Mapping):
            return {name: datasets.formatted(part, self._format) for name, part in dataset.items()}
        return datasets.formatted(dataset, self._format)
