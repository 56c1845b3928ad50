"""The shape of a cache: as many rows as the work can use and a device's memory holds."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from xlatune.data.types import images_of
from xlatune.distributed.mesh import Mesh
from xlatune.model.attention.kv_cache import BLOCK, CacheShape
from xlatune.model.checks.kv_cache import Caching
from xlatune.utils.resources import free_memory

FILLED = 0.9  # of a device's memory, at most: the rest covers the estimate's error
_LONGEST_CHUNK = 128  # a TPU's lanes, and a recurrence's chunk there
_READERS = 4  # chunks, whose matmuls then take longer than reading the weights does
_ROWS_ON_A_HOST = 256  # its matmuls are then at their fastest
_LOGIT_COPIES, _SCORE_COPIES = 6, 3  # in fp32, that are alive at once


class Room(NamedTuple):
    """What a loaded backend has for generating."""

    memory: int  # bytes on a device, beside its weights and their state
    most_rows: int = 512  # on a device. More would not be faster
    shrinks: bool = False  # it has no static shapes, so it leaves out idle rows and padding
    cache_copies: int = 1  # 2 if it cannot write in place

    @classmethod
    def beside(cls, held: int, memory: int | None, limit_gib: float | None, sharing: int) -> "Room":
        """`held` bytes of a device's `memory` are taken. With none of its own, it is one of `sharing` on this host."""
        if memory:
            return cls(int(FILLED * min(memory, (limit_gib or math.inf) * 2**30)) - held)
        left = free_memory() // 2 // sharing
        return cls(int(min(left, FILLED * (limit_gib or math.inf) * 2**30 - held)), max(1, _ROWS_ON_A_HOST // sharing))


class Extent(NamedTuple):
    """Of some work."""

    answers: int = 0
    longest: int = 1  # prompt, in tokens
    new: int = 1  # tokens
    samples: int = 1  # of one prompt
    patches: int = 0  # of one prompt's images
    image: int = 0  # patches of the largest

    @classmethod
    def of(cls, prompts: Iterable[Sequence[int]], new: int, samples: int = 1) -> "Extent":
        """Each prompt gets that many `samples`."""
        found = cls(new=new, samples=samples)
        for prompt in prompts:
            patches = [image.patches for image in images_of(prompt)]
            own = cls(found.answers + samples, len(prompt), patches=sum(patches), image=max(patches, default=0))
            found = found.joined(own)
        return found

    def joined(self, other: "Extent") -> "Extent":
        return Extent(*map(max, self, other))


def cache_shape(caching: Caching, extent: Extent, mesh: Mesh, dtype: torch.dtype, room: Room) -> CacheShape:
    whole = max(BLOCK, 2 ** (extent.longest - 1).bit_length())
    chunk = whole if extent.patches else min(_LONGEST_CHUNK, whole)
    tokens = min(extent.longest + extent.new, (caching.positions or math.inf) + 1)
    capacity = _round_up(tokens, _LONGEST_CHUNK if tokens > _LONGEST_CHUNK else BLOCK)
    readers = _READERS * _LONGEST_CHUNK // chunk if room.shrinks else math.ceil(_READERS / mesh.batch_shards)
    shape = CacheShape(caching.slots, 1, capacity, chunk, 1 if extent.patches else readers)
    # Rows are the better use of scarce memory.
    while shape.readers > 1 and rows_that_fit(caching, shape, dtype, room) < 4 * shape.readers:
        shape = shape._replace(readers=shape.readers // 2 if shape.readers > _READERS else 1)
    wanted = math.ceil(extent.answers / extent.samples / mesh.batch_shards) * extent.samples  # a prompt has one lane
    # A mixture spreads its tokens over the context axis too, and a row has only one.
    rows = _round_up(max(1, min(wanted, rows_that_fit(caching, shape, dtype, room))), mesh.context)
    return shape._replace(rows=rows, readers=min(shape.readers, rows))


def rows_that_fit(caching: Caching, shape: CacheShape, dtype: torch.dtype, room: Room) -> int:
    """On a device. It is rounded down to three bits, so that a little more or less free memory changes nothing."""
    cache = sum(slot.nbytes(shape.capacity, dtype) for slot in shape.slots)
    changing = sum(slot.nbytes(BLOCK, dtype) for slot in shape.slots)  # a recent block, or a whole state
    scores = _SCORE_COPIES * 4 * caching.heads * shape.capacity
    row = room.cache_copies * cache + 3 * changing + scores + _LOGIT_COPIES * 4 * caching.vocabulary
    reading = shape.readers * (3 * cache + shape.chunk * scores)
    rows = max(0, min(room.most_rows, (room.memory - reading) // row))
    dropped = max(0, rows.bit_length() - 3)
    return rows >> dropped << dropped


def _round_up(number: float, step: int) -> int:
    return math.ceil(number / step) * step
