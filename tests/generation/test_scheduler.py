"""The schedule, on a device whose model is a checksum of all that a row has read."""

import random

import pytest
import torch

from xlatune.data.types import Prompt
from xlatune.distributed.mesh import Mesh
from xlatune.distributed.process_group import ProcessGroup
from xlatune.generation.generator import Events, Request
from xlatune.generation.sampling import Sampling
from xlatune.generation.scheduler import Scheduler
from xlatune.generation.sizing import Extent, Room, cache_shape
from xlatune.model.attention.kv_cache import BLOCK, CacheShape, Slot
from xlatune.model.checks.kv_cache import Caching

STOP = 0


def following(tokens, key):
    return hash((key, *tokens)) % 23


class Checksums:
    def __init__(self, shape, lanes):
        self.rows, self.shape, self.tokens_read = [[] for _ in range(shape.rows * lanes)], shape, 0

    def _of(self, index, count, row):
        return index // count * self.shape.rows + row

    def read(self, batch):
        places = [self._of(n, self.shape.readers, row) for n, row in enumerate(batch["rows"].tolist())]
        assert len(set(places)) == len(places)
        for place, filled, tokens, segments in zip(
            places, *map(batch.get, ("filled", "tokens", "segments")), strict=True
        ):
            self.rows[place] = self.rows[place][:filled] + tokens[segments > 0].tolist()
            self.tokens_read += int(segments.sum())

    def copy(self, batch):
        sources, targets = (
            [self._of(n, 4, row) for n, row in enumerate(batch[k].tolist())] for k in ("sources", "targets")
        )
        for target, row in zip(targets, [self.rows[source] for source in sources], strict=True):
            self.rows[target] = row

    def decode(self, batch, steps, filters):
        made = torch.full((len(self.rows), BLOCK), -1)
        for place, (filled, token, left, key) in enumerate(
            zip(*(batch[k].tolist() for k in ("filled", "token", "left", "keys")), strict=True)
        ):
            for step in range(min(steps, left)):
                self.rows[place] = [*self.rows[place][: filled + step], token]
                made[place, step] = token = following(self.rows[place], key[0])
                if token == STOP:
                    break
        return made, torch.zeros(made.shape)


@pytest.mark.parametrize("seed", range(60))
def test_every_answer_is_that_of_its_own_history(seed):
    rng = random.Random(seed)
    rows, lanes, given = rng.randint(1, 7), rng.randint(1, 3), [1] * rng.randint(0, 12)
    shape, groups = CacheShape((), rows, 128, 8, rng.randint(1, rows)), []
    starts = [rng.choices(range(1, 99), k=rng.randint(0, 40) * (seed >= 20)) for _ in range(3)]
    for number in range(rng.randint(1, 20)):
        prompt = Prompt(rng.choice(starts) + [100 + number] + rng.choices(range(1, 99), k=rng.randint(0, 29)))
        groups.append([Request(number, prompt, (key, 0), rng.randint(1, 60)) for key in range(rng.randint(1, 9))])
    device, events = (
        Checksums(shape, lanes),
        Events(follow_ups=lambda own: [a.count(STOP) < 3 and given for _, a in own]),
    )
    Scheduler(device, shape, lanes, range(lanes), ProcessGroup(), Sampling(60, (STOP,)), events, None, seed % 2).run(
        groups
    )
    followed = 0
    for request in (request for group in groups for request in group):
        wanted = []
        while len(wanted) < request.most and wanted[-1:] != [STOP]:
            wanted.append(following(request.prompt + wanted, request.key[0]))
            if wanted[-1] == STOP and wanted.count(STOP) < 3 and len(wanted) + len(given) < request.most:
                wanted, followed = wanted + given, followed + len(given)
        assert request.answer == wanted
    unshared = followed + sum(len(group[0].prompt) - 1 for group in groups)
    assert rows == 1 or device.tokens_read == unshared or (seed >= 20 and device.tokens_read < unshared)


@pytest.mark.parametrize(("compacts", "shared"), [(False, (16, 8)), (True, (21, 11))])
def test_a_prefix_is_read_once_in_a_lane(compacts, shared):
    starts = [[1] * 21] * 5 + [[2] * 11] * 3 + [[3] * 30]
    prompts = [Prompt([*start, 10 + number, 5, 6]) for number, start in enumerate(starts)]
    device = Checksums(shape := CacheShape((), 9, 64, 8, 2), 1)
    groups = [[Request(number, prompt, (0, 0), 1)] for number, prompt in enumerate(prompts)]
    Scheduler(device, shape, 1, [0], ProcessGroup(), Sampling(1, (STOP,)), Events(), None, compacts).run(groups)
    assert [group[0].answer for group in groups] == [[following(prompt, 0)] for prompt in prompts]
    assert device.tokens_read == sum(len(prompt) - 1 for prompt in prompts) - 4 * shared[0] - 2 * shared[1]


def shape_of(slots, extent, gib):
    caching = Caching(None, slots, None, None, 32, 128256)
    return cache_shape(caching, extent, Mesh(1, 8), torch.bfloat16, Room(gib * 2**30))


def test_the_batch_is_as_large_as_the_work_and_the_memory_allow():
    slots = (Slot("by_token", (8, 128), 0),) * 64  # of an 8B Llama
    shape = shape_of(slots, Extent(10_000, 512, 512), 12)
    assert (shape.capacity, shape.rows, shape.bytes_per_device(torch.bfloat16)) == (1024, 80, 10 * 2**30)
    assert [shape_of(slots, Extent(count, 512, 512, samples), 12).rows for count, samples in ((3, 1), (72, 8))] == [
        1,
        16,
    ]


def test_a_windowed_layer_keeps_only_its_window():
    shape = shape_of((Slot("by_token", (8, 128), 0, 128), Slot("by_token", (8, 128), 1)), Extent(8, 4000, 96), 1)
    assert shape.bytes_per_device(torch.bfloat16) == (128 + 4096) * 8 * 128 * 2
