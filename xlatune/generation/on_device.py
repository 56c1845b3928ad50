"""Answers from the model that a backend holds, in batches. It takes two programs: for prompts, and for one token."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from xlatune.data.images.budget import Budget
from xlatune.data.types import Example, images_of
from xlatune.distributed.mesh import Mesh
from xlatune.distributed.process_group import ProcessGroup
from xlatune.generation.generator import Generator, OnToken
from xlatune.generation.sampling import Sampling
from xlatune.model.attention.kv_cache import CacheShape, Slot, left_padded
from xlatune.model.checks.kv_cache import Caching
from xlatune.model.vision.traits import POSITIONS
from xlatune.utils.console import progress

# Runs the model on this process's sequences, with so many places of the cache filled, and gives the named one
# of `next_token`'s results on the host.
Decode = Callable[[dict[str, Tensor], int, str], Tensor]
MOST_SEQUENCES, _MOST_WITH_IMAGES = 16, 2  # on a device
_LONGEST_CHUNK = 128  # a TPU's lanes, and a recurrence's chunk there
_CACHE_SHARE = 0.1  # of a device's memory. A training step's activations leave it free
_AGREE_EVERY = 8  # tokens, since processes ask each other through the host's network


class Device(Protocol):
    """What generating needs of a backend."""

    mesh: Mesh
    devices: Sequence[int]
    process_group: ProcessGroup
    dtype: torch.dtype
    memory: int | None

    def decoding(self, shape: CacheShape) -> AbstractContextManager[Decode]: ...


def cache_shape(
    slots: tuple[Slot, ...],
    count: int,
    longest: int,
    new: int,
    mesh: Mesh,
    dtype: torch.dtype,
    memory: int | None,
    has_images: bool = False,
) -> CacheShape:
    """For `count` prompts of up to `longest` tokens, and `new` more.

    With images a prompt is one chunk, since an image's tokens may see those that follow.
    """
    whole = max(16, 2 ** (longest - 1).bit_length())
    chunk = min(_LONGEST_CHUNK, whole)
    capacity = _round_up((whole if has_images else _round_up(longest, chunk)) + new, chunk)
    one = CacheShape(slots, 1, capacity, whole if has_images else chunk)
    count = min(count, _MOST_WITH_IMAGES * mesh.batch_shards) if has_images else count
    fitting = int(_CACHE_SHARE * memory) // max(1, one.bytes_per_device(dtype)) if memory else MOST_SEQUENCES
    sequences = max(1, min(MOST_SEQUENCES, fitting, math.ceil(count / mesh.batch_shards)))
    # A mixture spreads its tokens over the context axis too, and a sequence has only one.
    return one._replace(sequences_per_device=_round_up(sequences, mesh.context))


class DeviceGenerator(Generator):
    """Every process must call it alike, and each gets all answers."""

    def __init__(self, device: Device, caching: Caching, stop_tokens: Sequence[int], longest_prompt: int = 1) -> None:
        """Later calls compile nothing more while their prompts are within `longest_prompt`, or the first call's."""
        super().__init__(stop_tokens, caching.positions)
        self._device, self._slots, self._longest = device, caching.slots, longest_prompt
        self._shape: CacheShape | None = None
        self._vision = caching.vision
        self._budget: Budget | None = None  # of the present call

    def _shape_for(self, prompts: Sequence[Sequence[int]], new: int) -> CacheShape:
        device, longest = self._device, max(map(len, prompts))
        has_images = any(map(images_of, prompts))
        examples = [[Example(np.array(one), np.array(one), images=images_of(one))] for one in prompts if has_images]
        self._budget = Budget.of(examples, self._vision) if has_images and self._vision else None
        is_too_small = self._shape and _round_up(longest, self._shape.chunk) + new > self._shape.capacity
        if not self._shape or is_too_small or (has_images and longest > self._shape.chunk):
            is_growing = self._shape and longest > self._longest  # as a chat's history does, turn after turn
            self._longest = max(longest, 2 * self._longest if is_growing else self._longest)
            memory = min(device.process_group.gather(device.memory or 0))  # all must choose alike
            sizes = len(prompts), longest if has_images else self._longest, new
            self._shape = cache_shape(self._slots, *sizes, device.mesh, device.dtype, memory, has_images)
        return self._shape

    def _generate(self, prompts: list[list[int]], sampling: Sampling, on_token: OnToken) -> list[list[int]]:
        device, shape = self._device, self._shape_for(prompts, sampling.max_new_tokens)
        size = shape.sequences_per_device * device.mesh.batch_shards
        own = sorted({row for one in device.devices for row in device.mesh.sequences(one, shape.sequences_per_device)})
        order = sorted(range(len(prompts)), key=lambda number: len(prompts[number]))  # so that there is less padding
        answers: dict[int, list[int]] = {}
        firsts, steps = range(0, len(order), size), sampling.max_new_tokens
        bar = progress("Answering", len(firsts) * steps, delay=2 if len(prompts) > 1 else math.inf)  # one is streamed
        with device.decoding(shape) as decode, bar:

            def counted(batch: dict[str, Tensor], start: int, wanted: str) -> Tensor:
                bar.update(batch["tokens"].shape[1] == 1)
                return decode(batch, start, wanted)

            for done, first in enumerate(firsts, 1):
                numbers = order[first : first + size]
                rows = [numbers[row] if row < len(numbers) else None for row in own]
                length = _round_up(len(prompts[numbers[-1]]), shape.chunk)
                answers |= self._batch(counted, prompts, rows, length, shape.chunk, sampling, on_token)
                bar.update(done * steps - bar.n)
        everyones = dict(entry for part in device.process_group.gather(list(answers.items())) for entry in part)
        return [everyones[number] for number in range(len(prompts))]

    def _batch(
        self,
        decode: Decode,
        prompts: list[list[int]],
        rows: list[int | None],
        length: int,
        chunk: int,
        sampling: Sampling,
        on_token: OnToken,
    ) -> dict[int, list[int]]:
        """`rows` has the prompt's number for each of this process's sequences."""
        group, wanted = self._device.process_group, "tokens" if sampling.is_greedy else "logits"
        own = [[0] if number is None else prompts[number] for number in rows]
        whole, images = left_padded(own, length), self._images(own, length)
        for start in range(0, length, chunk):
            part = {name: tensor[:, start : start + chunk].contiguous() for name, tensor in whole.items()}
            result = decode(part | images, start, wanted if start + chunk == length else "tokens")
        last = {name: tensor[:, -1:].clone() for name, tensor in whole.items()}
        going = {row: number for row, number in enumerate(rows) if number is not None}
        answers: dict[int, list[int]] = {number: [] for number in going.values()}
        for made in range(1, sampling.max_new_tokens + 1):
            last = {name: tensor.clone() for name, tensor in last.items()}  # a device may still be reading them
            for row, number in list(going.items()):
                prompt, answer, found = prompts[number], answers[number], result[row]
                token = int(found) if wanted == "tokens" else sampling.choose(found, prompt + answer, number)
                answer.append(token)
                on_token(number, token)
                if self._ends(prompt, answer, sampling):
                    del going[row]
                else:
                    last["tokens"][row], last["positions"][row] = token, len(prompt) + made - 1
            asks = group.count == 1 or made % _AGREE_EVERY == 0
            if made == sampling.max_new_tokens or (asks and not any(group.gather(bool(going)))):
                break
            turned = {POSITIONS: images[POSITIONS][..., -1:] + made} if POSITIONS in images else {}
            result = decode(last | turned, length + made - 1, wanted)
        return answers

    def _images(self, prompts: list[list[int]], length: int) -> dict[str, Tensor]:
        """The padding is an example of its own, so that a prompt's positions count from 0."""
        if not self._budget:
            return {}
        rows = []
        for prompt in prompts:
            tokens, padding = np.array(prompt), np.zeros(length - len(prompt), int)
            rows.append(
                [Example(padding, padding)] * bool(len(padding)) + [Example(tokens, tokens, images=images_of(prompt))]
            )
        arrays = self._budget.vision_config.collate(rows, length, self._budget)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _round_up(number: int, step: int) -> int:
    return math.ceil(number / step) * step
