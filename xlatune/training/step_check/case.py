"""What the device and the host are both given: a few examples, and the trained weights' values."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from xlatune.data.collate import Arrays, BatchShape, Sequences
from xlatune.data.examples import Examples
from xlatune.data.images.budget import Budget
from xlatune.data.images.loading import load
from xlatune.data.types import Example
from xlatune.distributed.mesh import Mesh
from xlatune.model.checks.capabilities import plain_words
from xlatune.model.forward import Batch, Forward
from xlatune.model.meta_model import MetaModel
from xlatune.objectives.contract import Objective
from xlatune.training.step_check.small_model import VOCABULARY, noise

_LENGTHS = (150, 23, 70)  # wherever they lie in a sequence, one crosses the edge of a kernel's block
_PROMPT, _TILE = 21, 128


class Case(NamedTuple):
    examples: list[Example]
    inputs: list[dict[str, Tensor]]  # of each, for transformers
    prompts: list[list[int]]
    shape: BatchShape

    def sequences(self, place: int, is_packed: bool) -> Sequences:
        """Of one place in the batch. Neighbours differ, so that a mix-up between devices shows."""
        first = place % len(self.examples)
        turned = self.examples[first:] + self.examples[:first]
        return [turned] if is_packed else [[example] for example in turned]

    @property
    def trained_tokens(self) -> int:
        return sum(int(trained[1:].sum()) for _, trained in self.examples)


def case_for(meta_model: MetaModel, mesh: Mesh) -> Case:
    draws, vision, words = np.random.RandomState(0), meta_model.capabilities.vision, plain_words(meta_model.base)
    words = [word for word in words if not vision or word != vision.token % VOCABULARY]
    each = [draws.choice(words, length).astype(np.int32) for length in _LENGTHS]
    examples: list[Example] = [Example(tokens, np.arange(len(tokens)) >= len(tokens) // 3) for tokens in each]
    inputs: list[dict[str, Any]] = [{"input_ids": torch.from_numpy(tokens)[None]} for tokens in each]
    prompts, budget = [each[0][: 3 * _PROMPT].tolist(), each[1][:_PROMPT].tolist()], None
    if vision:
        image = Image.fromarray(draws.randint(256, size=(48, 200, 3), dtype=np.uint8))
        text = f"It is\n{vision.processing.mark}to see, and then to say what it shows"
        examples[2] = vision.processing.example(text, [load(image, None, False)])
        examples[2].loss_mask[: np.flatnonzero(examples[2].tokens == vision.token)[-1] + 1] = False
        inputs[2], budget = vision.processing.inputs([image], text), Budget.of([examples], vision)
    inputs = [own | {"input_ids": own["input_ids"].long() % VOCABULARY} for own in inputs]
    lengths, is_packed = [len(tokens) for tokens, _ in examples], not meta_model.why_unpacked
    step = math.lcm(_TILE, mesh.context * mesh.tensor)
    length = math.ceil((sum if is_packed else max)(lengths) / step) * step
    count = 1 if is_packed else len(examples)
    shape = BatchShape(length, length // mesh.context, max(lengths), count, mesh.context, len(examples), budget)
    return Case(examples, inputs, prompts, shape)


class BothLosses(Objective):
    """The next token's loss, by both ways that an objective can take through the output layer."""

    def collate(self, sequences: Sequences, shape: BatchShape) -> Arrays:
        arrays = super().collate(sequences, shape)
        return arrays | {name: np.fmod(arrays[name], VOCABULARY) for name in ("tokens", "targets")}

    def normaliser(self, examples: Examples) -> float:
        return int(examples.table["trained"].sum())

    def sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        hidden = model.hidden(batch)
        loss = (model.cross_entropy(hidden, batch) - model.log_probs(hidden, batch).sum()) / 2
        return {"loss": model.with_router_loss(loss, batch)}


class TrainedValues(Mapping[str, Tensor]):
    """As a checkpoint would give them. An adapter's are not 0, or half of its gradients would be."""

    def __init__(self, meta_model: MetaModel) -> None:
        self._meta_model, self._weights = meta_model, {weight.name: weight for weight in meta_model.trained}

    def __getitem__(self, name: str) -> Tensor:
        own, _, moment = name.partition("/")
        weight = self._weights[own]
        if moment:
            return torch.zeros(()).expand(weight.shape)
        value = self._meta_model.read(weight).float()
        if not value.any():
            value = noise(name, weight.shape) / 32
        return value.bfloat16().float()

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)
