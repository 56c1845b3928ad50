"""Supervised fine-tuning: the cross-entropy of the next token, averaged over a step's trained tokens."""

from torch import Tensor

from xlatune.data.examples import Examples
from xlatune.data.prepare import Data, DataRequest, prepare
from xlatune.model.language_model import Batch, Forward
from xlatune.objectives.contract import Objective


class SFT(Objective):
    name = "sft"

    def read(self, request: DataRequest) -> Data:
        return prepare(request)

    def normaliser(self, examples: Examples) -> float:
        return int(examples.table["trained"].sum())

    def sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        return {"loss": model.with_router_loss(model.cross_entropy(model.hidden(batch), batch), batch)}
