"""Seeded properties of packing, masks and the order of steps."""

import itertools

import numpy as np
import pytest

from xlatune.data import collate
from xlatune.data.cache import Corpus
from xlatune.data.examples import fit
from xlatune.data.packing import PackedSequences, pack
from xlatune.data.sampler import EMPTY, epoch, steps_from, steps_per_epoch
from xlatune.data.types import CHAT, DOCUMENT


def random_corpus(rng, longest, documents=False):
    """Each token is its own place in the corpus, so a row shows where its tokens came from."""
    lengths = rng.randint(2, longest + 1, rng.randint(1, 120))
    trained = np.ones(lengths.sum(), bool) if documents else rng.rand(lengths.sum()) < 0.6
    trained[np.cumsum(lengths) - 1] = True
    trained[np.cumsum(lengths) - lengths] = False
    return Corpus(
        "random",
        np.arange(lengths.sum(), dtype=np.int32),
        trained,
        lengths,
        np.full(len(lengths), DOCUMENT if documents else CHAT),
        *[np.arange(len(lengths))] * 3,
        "",
        {},
    )


@pytest.mark.parametrize("seed", range(60))
def test_packing_places_every_example_once_and_overfills_no_sequence(seed):
    rng = np.random.RandomState(seed)
    size = int(rng.choice([2, 7, 64, 2048]))
    lengths = rng.randint(1, rng.randint(1, size + 1) + 1, rng.randint(1, 400))
    rows = pack(lengths, size, rng.permutation(len(lengths)))
    assert sorted(itertools.chain(*rows)) == list(range(len(lengths)))
    filled = sorted(lengths[row].sum() for row in rows)
    assert filled[-1] <= size
    assert len(filled) == 1 or filled[0] + filled[1] > size  # no two rows could have been one


@pytest.mark.parametrize("seed", range(20))
def test_an_epoch_trains_each_marked_token_once_and_nothing_crosses_between_examples(seed):
    rng = np.random.RandomState(seed)
    documents = seed % 4 == 0
    corpus = random_corpus(rng, 200 if documents else 48, documents)
    examples, _ = fit(corpus, 48)
    rows = PackedSequences(examples, 48, seed % 5 != 0, rng.permutation(len(examples)))
    record_of = np.repeat(np.arange(len(corpus.lengths)), corpus.lengths)
    predicted = []
    for numbers in epoch(rows, rng.randint(1, 9), seed):
        batch = collate.collate([list(rows.examples_in([number])) for number in numbers], collate.shape_of(rows, 1))
        arrays = (batch[name] for name in ("tokens", "positions", "segments", "order", "targets", "shares"))
        for tokens, positions, segments, order, targets, shares in zip(*arrays, strict=True):
            assert shares.sum() == pytest.approx((targets >= 0).sum())
            assert sorted(order) == list(range(48))
            for segment in set(segments) - {0}:
                own = tokens[segments == segment]
                assert len(set(record_of[own])) == 1
                assert positions[segments == segment].tolist() == (own - own[0]).tolist() == list(range(len(own)))
            places, targets = order[: len(targets)][targets >= 0], targets[targets >= 0]
            assert (tokens[places] + 1 == targets).all()
            assert (segments[places] == segments[places + 1]).all()
            predicted += targets.tolist()
    assert sorted(predicted) == np.flatnonzero(corpus.loss_mask).tolist()
    assert rows.trained_tokens.sum() == len(predicted)


def test_steps_go_on_from_any_point_and_epochs_differ():
    examples, _ = fit(random_corpus(np.random.RandomState(3), 48), 48)
    rows = PackedSequences(examples, 48, True, np.arange(len(examples)))
    per_epoch = steps_per_epoch(rows, 4)

    def steps(done, seed=7):
        return [step.tolist() for step in itertools.islice(steps_from(rows, 4, seed, done), 3 * per_epoch - done)]

    assert all(steps(done) == steps(0)[done:] for done in range(2 * per_epoch))
    assert steps(0)[:per_epoch] != steps(0)[per_epoch : 2 * per_epoch]
    assert steps(0) != steps(0, seed=8)


@pytest.mark.parametrize("padding", ["all", "tokens", "none"])
@pytest.mark.parametrize("numbers", [[0, 1, EMPTY], [EMPTY] * 3])
def test_less_padding_keeps_the_targets_and_the_shape_stays_true(padding, numbers):
    examples, _ = fit(random_corpus(np.random.RandomState(3), 48), 48)
    packed = PackedSequences(examples, 48, True, np.arange(len(examples)))
    whole = [list(packed.examples_in([number])) for number in numbers]
    sequences, shape = collate.unpadded(whole, collate.shape_of(packed, 3), padding)
    batch = collate.collate(sequences, shape)
    assert batch["tokens"].shape == (shape.sequences_per_device, shape.length)
    assert batch["targets"].shape == (shape.sequences_per_device, shape.targets) and batch["targets"].size
    wanted = [token for tokens, trained in packed.examples_in(numbers) for token in tokens[trained]]
    assert batch["targets"][batch["targets"] >= 0].tolist() == wanted
