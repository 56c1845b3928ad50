"""The sequence length of a run whose max_length is None: the least that cuts nothing, rounded up."""

import itertools
import math
from collections.abc import Iterator, Sequence

from xlatune.config import SFTConfig
from xlatune.data.corpus import Corpus
from xlatune.data.encode import DOCUMENT
from xlatune.data.example import ModelLimits
from xlatune.distributed.mesh import parse_mesh
from xlatune.errors import UserError
from xlatune.utils.console import say, warn

# The attention kernels' smallest and largest block. Short sequences would waste too much of the largest.
_TILE, _BLOCK, _SHORT = 128, 512, 1024


def choose_length(
    streams: Sequence[Iterator[Corpus]],
    evaluation: Sequence[Corpus],
    config: SFTConfig,
    limits: ModelLimits,
    needed: int | None,
) -> tuple[int, list[Iterator[Corpus]]]:
    """Also returns the streams, back at their start. Each is read until it would fill `needed` sequences."""
    stages = [[next(stream)] for stream in streams]
    while True:
        training = list(itertools.chain.from_iterable(stages))
        length, longest, reason = _fitting([*training, *evaluation], config, limits)
        if needed and sum(len(corpus.tokens) for corpus in training) >= needed * length * config.sides:
            break
        further = [list(itertools.islice(stream, 1)) for stream in streams]
        if not any(further):
            break
        stages = [read + more for read, more in zip(stages, further, strict=True)]
    say(
        f"max_length is None, so the sequence length is {length:,}: the longest example has {longest:,} tokens{reason}."
    )
    if limits.context and length > limits.context:
        warn(f"The model was made for {limits.context:,} positions. To stay within them, set max_length.")
    return length, [itertools.chain(read, stream) for read, stream in zip(stages, streams, strict=True)]


def _fitting(corpora: Sequence[Corpus], config: SFTConfig, limits: ModelLimits) -> tuple[int, int, str]:
    """The length, the longest example, and how the one follows from the other."""
    longest = max(int(corpus.lengths.max()) for corpus in corpora)
    parts, ceiling = parse_mesh(config.mesh).get("context", 1), limits.positions or limits.context
    if not ceiling or _rounded(longest, parts) <= ceiling:
        return _rounded(longest, parts), longest, f", rounded up to a multiple of {_unit(longest, parts)}"
    # A text that is split loses nothing, so it is no reason to go past the model's positions.
    whole, name = max(
        (int(corpus.lengths[(corpus.kinds != DOCUMENT) | (not config.split_long_text)].max(initial=0)), corpus.name)
        for corpus in corpora
    )
    if whole <= (most := ceiling - ceiling % parts):
        return most, longest, f", and the model has {ceiling:,} positions"
    if limits.positions:
        raise UserError(
            f"max_length is None, but an example of {name} has {whole:,} tokens and this model has {ceiling:,} "
            f"positions. Set max_length={most} to cut it, and overlong_examples=drop to leave it out."
        )
    split = "" if whole == longest else f", but is a text that can be split. The longest other has {whole:,}"
    return _rounded(whole, parts), longest, f"{split}, rounded up to a multiple of {_unit(whole, parts)}"


def _unit(tokens: int, parts: int) -> int:
    return math.lcm(_TILE if tokens <= _SHORT else _BLOCK, parts)


def _rounded(tokens: int, parts: int) -> int:
    return tokens + -tokens % _unit(tokens, parts)
