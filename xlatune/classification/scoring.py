"""What a loaded classifier or reward model makes of texts."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from scipy.special import expit, log_softmax, softmax
from torch import Tensor

from xlatune.data.collate import BatchShape, MicroBatch, collate, segments_of, unpadded
from xlatune.data.examples import Examples
from xlatune.data.length import rounded
from xlatune.data.packing import PackedSequences, pack
from xlatune.data.sampler import evenly
from xlatune.data.task import MULTI, SINGLE, Task, branches
from xlatune.data.types import Example
from xlatune.errors import RunError
from xlatune.model.forward import Batch, Forward
from xlatune.objectives.scored import ends_of
from xlatune.training.engine import Engine
from xlatune.utils.console import progress
from xlatune.utils.workers import ahead

MOST_IN_A_SEQUENCE = 64  # texts or pairs. A compiled step has a place for each
_QUIET = 5  # seconds before it shows a bar
_OF_MODEL = "tokens", "positions", "segments"


def packed(examples: Examples, length: int, packs: bool) -> PackedSequences:
    data = PackedSequences(examples, length, packed=False)
    if packs:
        lengths = np.maximum(examples.table["length"], -(-length // MOST_IN_A_SEQUENCE))
        sequences = pack(lengths, length, np.arange(len(examples)))
        data.lay_out(examples, np.fromiter(chain(*sequences), np.int64), np.cumsum([0, *map(len, sequences)]))
    return data


def inputs_of(examples: Examples, task: Task) -> list[np.ndarray]:
    """Of a pair, both sides. Where an example ends in its label's tokens, those are left out."""
    return [tokens[~mask] if task.answers else tokens for tokens, mask in examples]


def predicted(outputs: np.ndarray, task: Task) -> np.ndarray:
    """Probabilities, or for a regression the numbers themselves."""
    outputs = outputs.astype(float)
    if task.problem_type == SINGLE:
        return softmax(outputs, 1)
    return expit(outputs) if task.problem_type == MULTI else outputs


def _logits(model: Forward, batch: Batch) -> dict[str, Tensor]:
    logits = model.logits_at(model.hidden_sharing_prefixes(batch), batch["ends"], batch.get("candidates"))
    return {"logits": logits, "ends": batch["ends"].clone()}


def shape_for(task: Task, longest: int, least: int, count: int, parts: int, positions: int | None) -> BatchShape:
    """`count` sequences a device, of at least that length, for inputs of up to `longest` tokens."""
    longest += max(map(len, branches(task.answers)), default=0)
    length = max(least, min(rounded(longest, parts), positions or 2**31), longest)
    return BatchShape(length, 1, longest, count, parts, MOST_IN_A_SEQUENCE)


@dataclass(frozen=True)
class TextScorer:
    """Every process must call it alike, and each gets the whole result."""

    engine: Engine
    task: Task
    shape: BatchShape

    def outputs(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """[inputs, labels]: a head's logits, or each class's log-probability.

        With label tokens, a text is scored once for each beginning of an answer after which there is a choice. A
        class's probability is the product of its choices' shares, so all add up to 1.
        """
        if self.task.has_head:
            return self._logits(inputs, [])
        choices = branches(self.task.answers)
        candidates = sorted({*chain(*choices.values())})
        texts = [np.append(tokens, start).astype(np.int32) for tokens in inputs for start in choices]
        logits = self._logits(texts, candidates).reshape(len(inputs), len(choices), -1)
        found = np.zeros((len(inputs), len(self.task.labels)), np.float32)
        for number, (start, tokens) in enumerate(choices.items()):
            shares = log_softmax(logits[:, number, np.searchsorted(candidates, tokens)], 1)
            for label, answer in enumerate(self.task.answers):
                if tuple(answer[: len(start)]) == start:
                    found[:, label] += shares[:, tokens.index(answer[len(start)])]
        return found

    def _logits(self, texts: Sequence[np.ndarray], candidates: list[int]) -> np.ndarray:
        backend, shape, own = self.engine.backend, self.shape, self.engine.scorer.own_sequences(self.shape)
        examples = Examples.of([Example(tokens, np.zeros(len(tokens), bool)) for tokens in texts])
        data = packed(examples, shape.length, not self.engine.meta_model.why_unpacked)
        steps = list(evenly(len(data), shape.sequences_per_device, backend.mesh.batch_shards))

        def put(numbers: np.ndarray) -> Any:
            sequences, fitted = unpadded([list(data.examples_in([n])) for n in numbers[own]], shape, backend.padding)
            arrays = {name: array for name, array in collate(sequences, fitted).items() if name in _OF_MODEL}
            arrays["ends"] = ends_of(sequences, fitted.examples if backend.padding == "all" else 1)
            if candidates:
                arrays["candidates"] = np.tile(np.array(candidates, np.int32), (len(sequences), 1))
            return backend.put(MicroBatch(arrays, segments_of(sequences, fitted.length), np.zeros(len(own), np.int32)))

        name = f"score ({shape.sequences_per_device * backend.mesh.batch_shards} × {shape.length})"
        found = np.zeros((len(texts), len(candidates or self.task.labels)), np.float32)
        shown = progress("Scoring", len(steps), iterable=steps, delay=_QUIET)
        for numbers, result in zip(shown, backend.infer(name, _logits, ahead(put, steps)), strict=True):
            part = data.members_of(numbers[own]).tolist(), result["logits"][result["ends"] >= 0].tolist()
            for members, logits in backend.process_group.gather(part):
                found[members] = np.reshape(logits, (-1, found.shape[1]))
        if not np.isfinite(found).all():
            raise RunError("The model's scores are not finite. Use a wider dtype.")
        return found
