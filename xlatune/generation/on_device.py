"""Answers from the model that a backend holds."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from xlatune.data.images.budget import Budget
from xlatune.distributed.mesh import BATCH_AXES, Mesh
from xlatune.distributed.process_group import ProcessGroup
from xlatune.errors import first_line, is_out_of_memory
from xlatune.generation.generator import Answer, Events, Generator, Request
from xlatune.generation.programs import Decoder
from xlatune.generation.sampling import Sampling
from xlatune.generation.scheduler import Scheduler
from xlatune.generation.sizing import Extent, Room, cache_shape, rows_that_fit
from xlatune.model.attention.kv_cache import CacheShape
from xlatune.model.checks.kv_cache import Caching
from xlatune.utils.console import progress, warn

_GROWTH = 4  # times as many answers are worth the compilation of a larger batch


class Device(Protocol):
    """What generating needs of a backend."""

    mesh: Mesh
    devices: Sequence[int]
    process_group: ProcessGroup
    dtype: torch.dtype

    def room(self) -> Room: ...

    def decoding(self, shape: CacheShape) -> AbstractContextManager[Decoder]: ...


class DeviceGenerator(Generator):
    """Every process must call it alike, and each gets all answers."""

    def __init__(self, device: Device, caching: Caching, stop_tokens: Sequence[int], longest_prompt: int = 1) -> None:
        """Later calls compile nothing more while their prompts are within `longest_prompt`, or the first call's."""
        super().__init__(stop_tokens, caching.positions)
        self._device, self._caching, self._extent = device, caching, Extent(longest=longest_prompt)
        self._most_rows: int | None = None
        self._is_fixed = False
        self.shape: CacheShape | None = None

    def prepare(self, extent: Extent, most_rows: int | None = None) -> CacheShape:
        """Fix one shape for all calls to come, which must each be within `extent`."""
        self._extent, self._most_rows, self._is_fixed = extent, most_rows, True
        return self._choose_shape()

    def _choose_shape(self) -> CacheShape:
        device, room = self._device, self._device.room()
        memory = min(device.process_group.gather(room.memory))  # all must choose alike
        self.room = room._replace(memory=memory, most_rows=min(room.most_rows, self._most_rows or room.most_rows))
        self.shape = cache_shape(self._caching, self._extent, device.mesh, device.dtype, self.room)
        self.fits = rows_that_fit(self._caching, self.shape, device.dtype, self.room) > 0  # by estimate
        return self.shape

    def _shape_for(self, needed: Extent) -> CacheShape:
        shape, known = self.shape, self._extent
        if shape and self._is_fixed:
            return shape
        if self._device.room().shrinks:  # another shape costs nothing
            self._extent = needed
            return self._choose_shape()
        self._extent = known.joined(needed)
        if shape:
            is_long = min(needed.longest + needed.new, (self.positions or math.inf) + 1) > shape.capacity
            is_long |= bool(self._extent.patches) and (needed.longest > shape.chunk or not known.patches)
            if not is_long and needed.answers < _GROWTH * known.answers:
                self._extent = self._extent._replace(answers=known.answers)
                return shape
            if needed.longest > known.longest:  # as a chat's history grows, turn after turn
                self._extent = self._extent._replace(longest=max(needed.longest, 2 * known.longest))
        return self._choose_shape()

    def _generate(self, groups: list[list[Request]], sampling: Sampling, events: Events) -> None:
        count, samples = sum(map(len, groups)), max(map(len, groups))
        needed = Extent.of((group[0].prompt for group in groups), sampling.max_new_tokens, samples)
        shape, ended = self._shape_for(needed._replace(answers=count)), 0
        with progress("Answering", count, delay=math.inf if events.token or self._is_fixed else 2) as bar:

            def counted(answers: int, tokens: int) -> None:
                nonlocal ended
                ended += answers
                bar.update(answers)
                events.progress(answers, tokens)

            while True:
                try:
                    return self._run(shape, groups, sampling, events._replace(progress=counted), bool(needed.patches))
                except (RuntimeError, ValueError) as error:  # torch_xla raises either
                    is_alone = self._device.process_group.count == 1  # others cannot be made to start over
                    if ended or not (is_out_of_memory(error) and is_alone and shape.rows > self._device.mesh.context):
                        raise
                    warn(f"The device ran out of memory ({first_line(error)}). Answering half as many at a time.")
                self._most_rows = shape.rows // 2
                shape = self._choose_shape()
                for request in (request for group in groups for request in group):
                    request.answer = Answer()

    def _run(
        self, shape: CacheShape, groups: list[list[Request]], sampling: Sampling, events: Events, has_images: bool
    ) -> None:
        device, vision = self._device, self._caching.vision
        budget = Budget(self._extent.patches, self._extent.image, vision) if has_images and vision else None
        own = sorted({device.mesh.index(one, BATCH_AXES) for one in device.devices})
        with device.decoding(shape) as decoder:
            lanes = device.mesh.batch_shards, own, device.process_group
            Scheduler(decoder, shape, *lanes, sampling, events, budget, self.room.shrinks).run(groups)
