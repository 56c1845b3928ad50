"""The class that a TRL script builds for a reward model."""

from typing import Any

from xlatune.config import RewardConfig
from xlatune.config.refusals import all_at_once, refuse
from xlatune.data.task import REWARD
from xlatune.trl_compat.model_sync.loaded import bare
from xlatune.trl_compat.predictions import RewardPredictions
from xlatune.trl_compat.trainer import Trainer


class RewardTrainer(Trainer):
    """Takes what TRL's does. Any further keyword is a setting, and overrides `args`."""

    settings_class, head, predictions_class = RewardConfig, REWARD, RewardPredictions

    @all_at_once()
    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        **others: Any,
    ) -> None:
        if data_collator is not None:
            refuse("xlatune cannot honour data_collator in RewardTrainer. xlatune packs the pairs itself.")
        if hasattr(model, "config") and getattr(getattr(bare(model), "score", None), "out_features", None) != 1:
            refuse(
                "A reward model has one score. Pass its name, or load it with "
                "AutoModelForSequenceClassification and num_labels=1."
            )
        super().__init__(model, args, train_dataset, eval_dataset, processing_class, **others)
