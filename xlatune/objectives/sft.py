"""Supervised fine-tuning: the cross-entropy of the next token, averaged over a step's trained tokens."""

from torch import Tensor

from xlatune.data.examples import Examples
from xlatune.model.forward import Batch, Forward
from xlatune.objectives.contract import Objective

ACCURACY = "mean_token_accuracy"


class SFT(Objective):
    name = "sft"
    metrics: tuple[str, ...] = (ACCURACY,)

    def __init_subclass__(cls) -> None:
        """A subclass may have other sums or another normaliser, so it has the accuracy only if it lists it."""
        super().__init_subclass__()
        if cls.metrics is SFT.metrics and "metrics" not in vars(cls):
            cls.metrics = ()

    def normaliser(self, examples: Examples) -> float:
        return int(examples.table["trained"].sum())

    def sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        loss, hits = model.cross_entropy_and_hits(model.hidden(batch), batch)
        return {"loss": model.with_router_loss(loss, batch)} | ({ACCURACY: hits} if ACCURACY in self.metrics else {})
