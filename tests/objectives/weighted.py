"""A new objective, as its author would write it: outside the package."""

import numpy as np

from xlatune import SFT


def weight_of(tokens):
    """Any rule will do. This one gives neighbouring ids unlike weights."""
    return 0.25 + tokens % 5


class Weighted(SFT):
    """Each target's loss counts by its token's weight."""

    metrics = ("probability",)

    def collate(self, sequences, shape):
        arrays = super().collate(sequences, shape)
        weights = np.where(arrays["targets"] >= 0, weight_of(arrays["targets"]), 0)
        return arrays | {"weights": weights.astype(np.float32)}

    def normaliser(self, examples):
        return sum(weight_of(tokens[trained]).sum() for tokens, trained in examples)

    def sums(self, model, batch):
        log_probs = model.log_probs(model.hidden(batch), batch)
        weights = batch["weights"]
        return {"loss": -(weights * log_probs).sum(), "probability": (weights * log_probs.exp()).sum()}
