"""Which answer is in which row of the cache, and so what the devices do next.

The rows of one batch shard are a lane. A prompt is read into a free row, and copied from there to a row for each of
its samples as those come free; the last sample takes the prompt's own. A prefix that new prompts share is read once,
and copied too. A prompt's last token is left to decoding, so that reading needs no logits. Every process keeps the
whole schedule, and so all run the same programs in turn.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from xlatune.data.images.budget import Budget
from xlatune.data.types import Example, Prompt
from xlatune.distributed.process_group import ProcessGroup
from xlatune.generation.generator import Events, Request, going_on
from xlatune.generation.prefixes import common_prefixes
from xlatune.generation.programs import COPIES, NO_TOKEN, Decoder, Tensors, blank_batches
from xlatune.generation.sampling import Sampling
from xlatune.model.attention.kv_cache import BLOCK, CacheShape
from xlatune.model.vision.traits import POSITIONS

_STREAMED = 4  # tokens in a call, when someone waits to see them


@dataclass
class _Row:
    prompt: Prompt
    waiting: list[Request]  # for a copy of this row, which is not decoded meanwhile
    request: Request | None = None
    filled: int = 0
    shift: int = 0  # of its rotary positions, which count an image by its side
    pause: int | None = None  # it reads no further for now

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.request.answer if self.request else self.prompt

    @property
    def unread(self) -> int:
        end = len(self.prompt) + len(self.request.answer if self.request else ()) - 1
        return (end if self.pause is None else self.pause) - self.filled


Lane = list[_Row | None]


@dataclass
class Scheduler:
    decoder: Decoder
    shape: CacheShape
    lane_count: int
    own: Sequence[int]  # this process's lanes, in rising order
    process_group: ProcessGroup
    sampling: Sampling
    events: Events
    budget: Budget | None = None  # if a prompt has images
    compacts: bool = False  # the device skips the idle rows at a lane's end
    _queue: deque[list[Request]] = field(default_factory=deque)

    def run(self, groups: Sequence[list[Request]]) -> None:
        self._lanes: list[Lane] = [[None] * self.shape.rows for _ in range(self.lane_count)]
        self._queue += sorted(groups, key=lambda group: -len(group[0].prompt))  # those read together are then alike
        while self._queue or any(map(any, self._lanes)):
            self._admit()
            self._share_prefixes()
            self._read_all()
            self._copy([self._fork(lane) for lane in self._lanes])
            if self.compacts and not self._queue:
                self._copy([_compact(lane) for lane in self._lanes])
            self._decode()

    def _admit(self) -> None:
        spare = [sum(1 if not row else min(0, 1 - len(row.waiting)) for row in lane) for lane in self._lanes]
        while self._queue and max(spare) > 0:
            number, group = spare.index(max(spare)), self._queue.popleft()
            self._lanes[number][self._lanes[number].index(None)] = _Row(group[0].prompt, list(group))
            spare[number] -= len(group)

    def _share_prefixes(self) -> None:
        """With static shapes only whole chunks are shared, and only where that saves a call."""
        chunk, readers = self.shape.chunk, self.shape.readers
        unit, least = (1, chunk) if self.compacts else (chunk, chunk * readers)
        moves: list[list[tuple[int, int]]] = []
        lengths: list[tuple[_Row, int]] = []
        for lane in self._lanes:
            new = {at: row for at, row in enumerate(lane) if row and row.waiting and not row.filled}
            prompts = {at: row.prompt[:-1] for at, row in new.items() if not row.prompt.images}
            moves.append([])
            for length, (first, *others) in common_prefixes(prompts, unit, least):
                moves[-1] += [(first, other) for other in others]
                for at in (first, *others):
                    new[at].pause = length * (at == first)
                    lengths.append((new[at], length))
        if lengths:
            self._read_all()
            self._copy(moves)
        for row, length in lengths:
            row.filled, row.pause = length, None

    def _read_all(self) -> None:
        while any(row and row.unread for lane in self._lanes for row in lane):
            self._read()

    def _fork(self, lane: Lane) -> list[tuple[int, int]]:
        """Returns the rows to copy, and where to."""
        moves, free = [], deque(place for place, row in enumerate(lane) if not row)
        for place, row in [(place, row) for place, row in enumerate(lane) if row and row.waiting]:
            while len(row.waiting) > 1 and free:
                moves.append((place, free.popleft()))
                lane[moves[-1][1]] = replace(row, waiting=[], request=row.waiting.pop(0))
            if len(row.waiting) > 1 and len(lane) == 1:  # with no room for a copy, it must be read again
                self._queue.appendleft(row.waiting[1:])
                del row.waiting[1:]
            if len(row.waiting) == 1:
                row.request = row.waiting.pop()
        return moves

    def _copy(self, moves: list[list[tuple[int, int]]]) -> None:
        for start in range(0, max(map(len, moves)), COPIES):
            parts = [moves[lane][start : start + COPIES] or [(0, 0)] for lane in self.own]
            pairs = [pair for part in parts for pair in part + part[-1:] * (COPIES - len(part))]
            self.decoder.copy(_tensors({"sources": [one for one, _ in pairs], "targets": [one for _, one in pairs]}))

    def _read(self) -> None:
        """A lane with fewer prompts than readers names other rows, and gives those no tokens."""
        chunk, each = self.shape.chunk, list[tuple[int, int, _Row | None, int]]()
        for number, lane in enumerate(self._lanes):
            unread = [row.unread if row else 0 for row in lane]
            places = sorted(range(len(lane)), key=lambda place: -unread[place])[: self.shape.readers]
            each += [(number, place, lane[place], min(chunk, unread[place])) for place in places]
        _, places, rows, counts = map(list, zip(*(entry for entry in each if entry[0] in self.own), strict=True))
        segments = np.arange(chunk) < np.array(counts)[:, None]
        tokens, positions = np.zeros((2, len(rows), chunk), np.int32)
        for index, (row, count) in enumerate(zip(rows, counts, strict=True)):
            if row and count:
                tokens[index, :count] = row.tokens[row.filled : row.filled + count]
                positions[index, :count] = row.filled + row.shift + np.arange(count)
        filled = [row.filled if row else 0 for row in rows]
        batch = {"rows": places, "filled": filled, "tokens": tokens, "positions": positions, "segments": segments}
        self.decoder.read(_tensors(batch) | self._images(rows, tokens, counts))
        for *_, row, count in each:
            if row:
                row.filled += count

    def _images(self, rows: list[_Row | None], tokens: np.ndarray, counts: list[int]) -> Tensors:
        """A prompt with images is one chunk, since an image's tokens may see those that follow."""
        if not self.budget:
            return {}
        sequences = [
            [Example(own[:count], own[:count], images=() if row.filled else row.prompt.images)] if row and count else []
            for row, own, count in zip(rows, tokens, counts, strict=True)
        ]
        arrays = self.budget.vision_config.collate(sequences, self.shape.chunk, self.budget)
        for row, count, turned in zip(rows, counts, arrays.get(POSITIONS, ()), strict=False):
            if row and count:
                turned += row.filled + row.shift
                row.shift = int(turned[:, :count].max()) + 1 - row.filled - count
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _decode(self) -> None:
        requests = [row.request for lane in self._lanes for row in lane if row and row.request]
        steps = min(_STREAMED if self.events.token else BLOCK, max(request.left for request in requests))
        found = self.decoder.decode(self._to_decode(), steps, self.sampling.filters)
        own = zip(self.own, *(part.unflatten(0, (len(self.own), -1)).tolist() for part in found), strict=True)
        by_lane = {number: rest for part in self.process_group.gather(list(own)) for number, *rest in part}
        made = 0
        for number, lane in enumerate(self._lanes):
            for row, tokens, figures in zip(lane, *by_lane[number], strict=True):
                if row and row.request:
                    count = BLOCK - tokens.count(NO_TOKEN)
                    row.filled, made = row.filled + count, made + count
                    row.request.add(tokens[:count], figures[:count], self.events)
                    row.request.answer.entropies += figures[BLOCK : BLOCK + count]
        ended = set(requests) - going_on(requests, self.sampling, self.events)
        for lane in self._lanes:
            lane[:] = [None if row and row.request in ended else row for row in lane]
        self.events.progress(len(ended), made)

    def _to_decode(self) -> Tensors:
        blank = blank_batches(self.shape._replace(rows=self.shape.rows * len(self.own)), self.sampling)[2]
        batch = {name: tensor.numpy() for name, tensor in blank.items()}
        for index, row in enumerate(row for lane in self.own for row in self._lanes[lane]):
            batch["filled"][index] = row.filled if row else 0
            if row and (request := row.request):
                batch["token"][index], batch["position"][index] = (
                    (request.answer or row.prompt)[-1],
                    row.filled + row.shift,
                )
                batch["left"][index], batch["answered"][index] = request.left, len(request.answer)
                batch["keys"][index] = request.key
                if self.sampling.filters.penalty:
                    batch["history"][index] = np.resize(row.tokens, self.shape.capacity)
        return blank


def _compact(lane: Lane) -> list[tuple[int, int]]:
    """Move the last rows into the first gaps."""
    count = sum(map(bool, lane))
    late, gaps = [p for p in range(count, len(lane)) if lane[p]], [p for p in range(count) if not lane[p]]
    for source, target in zip(late, gaps, strict=True):
        lane[target], lane[source] = lane[source], None
    return list(zip(late, gaps, strict=True))


def _tensors(arrays: dict[str, object]) -> Tensors:
    return {name: torch.from_numpy(np.array(array, np.int32)) for name, array in arrays.items()}
