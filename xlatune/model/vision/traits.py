"""How a model takes images, and a micro-batch's images as arrays.

A tower takes either tiles of one size, or the patches of whole images end to end with a grid for each.
Either way a sequence has a budget of them, which blanks fill up.
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xlatune.data.collate import Arrays, Sequences
from xlatune.data.images.budget import Budget
from xlatune.data.images.loading import decoded
from xlatune.data.images.processing import Processing
from xlatune.data.types import Example, ImageSpan
from xlatune.model.attention.packed import Heads

# A batch's arrays, beside those of the processor and of the grids.
FEATURES = "image/features"  # for each token, which of its sequence's features takes its place, or -1
AHEAD = "image/ahead"  # for each token, how many tokens of its image follow it
POSITIONS = "image/positions"  # [sequences, 3, length], for rotary layers that turn by an image's rows and columns
REACH = "image/reach"  # its width is the largest image's patches: a compiled step knows shapes, and no values
OF_PROCESSOR, OF_GRIDS = "image/input/", "image/grids/"
PIXELS, GRID = "pixel_values", "image_grid_thw"
_ROUND = 128  # patches, as attention kernels take them
Ahead = Literal["none", "windowed", "all"]
Inputs = dict[str, Tensor]


class GridFunction(NamedTuple):
    """One of transformers', which a tower calls on its grids. It loops over them, so the host calls it."""

    call: Callable[[Tensor], Any]
    outputs: int | None  # of its tuple, if it gives one


@dataclass(frozen=True, eq=False)
class Vision:
    processing: Processing
    token: int  # whose places the features take
    inputs: Mapping[str, tuple[tuple[int, ...], torch.dtype]]  # for one patch
    is_by_example: bool  # the tower takes [examples, tiles, ...]
    features_per_patch: Fraction
    tower: tuple[str, ...]  # paths
    projector: tuple[str, ...]
    grid_functions: Mapping[str, GridFunction] = field(default_factory=dict)
    tables: Mapping[str, Tensor] = field(default_factory=dict)  # the rows that each tile looks up in an embedding
    rope_index: Callable[..., Any] | None = None
    ahead: Ahead = "none"  # the layers in which an image's tokens all see each other
    heads: tuple[Heads, ...] = ()  # of the tower
    tokens_per_patch: int = 1  # in the tower's layers

    @property
    def merge(self) -> int:
        """The patches along one side of a feature."""
        return math.isqrt(self.features_per_patch.denominator)

    def patches(self, budget: Budget) -> int:
        """With no image the tower runs all the same, since a device joins every collective."""
        step = _ROUND if self.grid_functions and budget.sequence > _ROUND else 1
        step = math.lcm(step, self.merge**2)
        return max(1, math.ceil(budget.sequence / step)) * step

    def collate(self, sequences: Sequences, length: int, budget: Budget) -> Arrays:
        shown = [image for examples in sequences for example in examples for image in example.images]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "xlatune-images") as workers:
            processed = iter(list(workers.map(self._processed, shown)))
        rows = [self._row(examples, length, self.patches(budget), processed) for examples in sequences]
        reach = {REACH: np.zeros((len(rows), max(1, budget.image)), np.int8)} if self.grid_functions else {}
        return {name: np.stack([_narrowed(row[name]) for row in rows]) for name in rows[0]} | reach

    def _processed(self, image: ImageSpan) -> Inputs:
        inputs = self.processing.inputs([decoded(image.content())])
        return inputs | {name: inputs[name][0] for name in self.inputs if self.is_by_example}

    def _row(self, examples: Sequence[Example], length: int, patches: int, processed: Any) -> Inputs:
        row = {OF_PROCESSOR + k: torch.zeros(patches, *shape, dtype=kind) for k, (shape, kind) in self.inputs.items()}
        features, positions = torch.full((length,), -1), torch.zeros(3, length, dtype=torch.long)
        start, used, grids = 0, 0, list[Tensor]()
        for example in examples:
            tokens, before = torch.tensor(example.tokens, dtype=torch.long), len(grids)
            own = features[start : start + len(tokens)]
            for image, inputs in zip(example.images, processed, strict=False):
                for name in self.inputs:
                    row[OF_PROCESSOR + name][used : used + image.patches] = inputs[name]
                places = image.start + (tokens[image.start : image.start + image.length] == self.token).nonzero()[:, 0]
                own[places] = int(used * self.features_per_patch) + torch.arange(len(places))
                used, grids = used + image.patches, grids + ([inputs[GRID]] if GRID in inputs else [])
            if self.rope_index:
                grid = torch.cat(grids[before:] or [torch.zeros(0, 3)])
                given = {"mm_token_type_ids": (own >= 0).int()[None], GRID: grid}
                positions[:, start : start + len(tokens)] = self.rope_index(tokens[None], **given)[0][:, 0]
            start += len(tokens)
        row[FEATURES] = features
        row |= {POSITIONS: positions} if self.rope_index else {}
        row |= {AHEAD: _run_left(features >= 0)} if self.ahead != "none" else {}
        if self.grid_functions:
            blank = [torch.tensor([[1, self.merge, (patches - used) // self.merge]])] * (used < patches)
            row |= self._of_grids(torch.cat(grids + blank), patches)
        return row

    def _of_grids(self, grids: Tensor, patches: int) -> Inputs:
        """Each is named for its function, its place in that one's result, and its kind."""
        arrays = {}
        for name, (call, outputs) in self.grid_functions.items():
            for place, value in enumerate(call(grids) if outputs else [call(grids)]):
                if not isinstance(value, Tensor):
                    continue
                kind = "rows" if value.dim() > 1 else "edges" if value[-1] == patches else "order"
                segments = torch.bucketize(torch.arange(patches), value, right=True) if kind == "edges" else None
                arrays[f"{OF_GRIDS}{name}/{place}/{kind}"] = value if segments is None else segments
        return arrays


def _run_left(is_image: Tensor) -> Tensor:
    places = torch.arange(len(is_image))
    ends = torch.where(is_image, len(places), places).flip(0).cummin(0).values.flip(0)
    return (ends - places - 1).clamp(min=0)


def _narrowed(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.is_floating_point() else tensor.int()).numpy()
