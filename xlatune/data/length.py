"""Choose the sequence length, fit the examples to it, and say what became of them."""

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from xlatune.config import RunConfig
from xlatune.config.setting import AtLeast
from xlatune.data.cache import Corpus
from xlatune.data.encoder import Encoder
from xlatune.data.examples import Examples
from xlatune.data.notes import Kind, Notes, is_lenient
from xlatune.data.packing import PackedSequences
from xlatune.data.tokenize import ModelLimits
from xlatune.data.types import DOCUMENT
from xlatune.distributed.mesh import parse_mesh
from xlatune.errors import UserError
from xlatune.utils.console import say, warn

_MOST_REMARKS = 12
# The attention kernels' smallest and largest block. Short sequences would waste too much of the largest.
_TILE, _BLOCK, _SHORT = 128, 512, 1024


def is_open(config: RunConfig) -> bool:
    """Whether the data decides. Whoever drops long examples means the default for a limit."""
    is_unset = isinstance(config.max_length, AtLeast) and config.overlong_examples == "cut"
    return is_unset or config.max_length is None


def longest_records(corpora: Sequence[Corpus], config: RunConfig, limit: int) -> str:
    """Names those that are longer, and cannot be split. Empty if there are none."""
    corpora = list({corpus.digest: corpus for corpus in corpora}.values())
    long = [one for corpus in corpora for one in corpus.longest if one.tokens > limit and _is_whole(one.kind, config)]
    if not long:
        return ""
    count = sum(len(np.unique(c.rows[(c.lengths > limit) & _is_whole(c.kinds, config)])) for c in corpora)
    places = {one.place: one.tokens for one in sorted(long)}  # of a pair's sides, the longer
    named = "; ".join(f"{place} has {places[place]:,}" for place in sorted(places, key=places.__getitem__)[:-4:-1])
    return f"{count:,} record(s) have more than {limit:,} tokens: {named}."


def to_cut(limit: int) -> str:
    return f"Set max_length={limit} to cut them, and with it overlong_examples=drop to leave them out."


def _is_whole(kinds: Any, config: RunConfig) -> Any:
    return (kinds != DOCUMENT) | (not config.split_long_text)


def choose_length(
    streams: Sequence[Iterator[Corpus]],
    evaluation: Sequence[Corpus],
    config: RunConfig,
    limits: ModelLimits,
    needed: int | None,
) -> tuple[int, list[Iterator[Corpus]]]:
    """Also returns the streams, back at their start. Each is read until it would fill `needed` sequences."""
    stages = [[next(stream)] for stream in streams]
    while True:
        training = list(itertools.chain.from_iterable(stages))
        length, reason = (_at_least if config.max_length else _fitting)([*training, *evaluation], config, limits)
        if needed and sum(len(corpus.tokens) for corpus in training) >= needed * length * config.group_size:
            break
        further = [list(itertools.islice(stream, 1)) for stream in streams]
        if not any(further):
            break
        stages = [read + more for read, more in zip(stages, further, strict=True)]
    if reason:
        say(reason)
    if limits.context and length > limits.context and not config.max_length:
        warn(f"The model was made for {limits.context:,} positions. To stay within them, set max_length.")
    return length, [itertools.chain(read, stream) for read, stream in zip(stages, streams, strict=True)]


def _longest_whole(corpora: Sequence[Corpus], config: RunConfig) -> int:
    """A text that is split loses nothing, so it is no reason for a longer sequence."""
    return max(int(corpus.lengths[_is_whole(corpus.kinds, config)].max(initial=0)) for corpus in corpora)


def _too_long(corpora: Sequence[Corpus], config: RunConfig, most: int) -> UserError:
    images = " max_image_tokens makes images shorter." * any(corpus.images for corpus in corpora)
    return UserError(
        f"This model has too few positions to hold every example whole. {longest_records(corpora, config, most)}\n"
        f"{to_cut(most)}{images}"
    )


def _at_least(corpora: Sequence[Corpus], config: RunConfig, limits: ModelLimits) -> tuple[int, str]:
    """The length, and what to say if it is not the usual one."""
    parts, whole, least = parse_mesh(config.mesh).get("context", 1), _longest_whole(corpora, config), config.max_length
    ceiling = limits.positions or (limits.context and max(limits.context, least))
    most = ceiling - ceiling % parts if ceiling else sys.maxsize
    if whole > most:
        raise _too_long(corpora, config, most)
    if whole <= least:
        return min(int(least), most), f"The sequence length is {most:,}, the model's positions." * (most < least)
    length = min(rounded(whole, parts), most)
    longest = longest_records(corpora, config, least)
    return length, f"The sequence length is {length:,}, so that nothing is cut. {longest}"


def _fitting(corpora: Sequence[Corpus], config: RunConfig, limits: ModelLimits) -> tuple[int, str]:
    """The length, and how it follows from the longest example."""
    longest, whole = max(int(corpus.lengths.max()) for corpus in corpora), _longest_whole(corpora, config)
    parts, ceiling = parse_mesh(config.mesh).get("context", 1), limits.positions or limits.context
    if not ceiling or rounded(longest, parts) <= ceiling:
        length, reason = rounded(longest, parts), f", rounded up to a multiple of {_unit(longest, parts)}"
    elif whole <= (most := ceiling - ceiling % parts):
        length, reason = most, f", and the model has {ceiling:,} positions"
    elif limits.positions:
        raise _too_long(corpora, config, most)
    else:
        split = "" if whole == longest else f", but is a text that can be split. The longest other has {whole:,}"
        length, reason = rounded(whole, parts), f"{split}, rounded up to a multiple of {_unit(whole, parts)}"
    lead = f"max_length is None, so the sequence length is {length:,}"
    return length, f"{lead}: the longest example has {longest:,} tokens{reason}."


def _unit(tokens: int, parts: int) -> int:
    return math.lcm(_TILE if tokens <= _SHORT else _BLOCK, parts)


def rounded(tokens: int, parts: int) -> int:
    return tokens + -tokens % _unit(tokens, parts)


def refuse_to_cut(corpora: list[Corpus], config: RunConfig) -> None:
    """For a run whose length followed from its data, and can no longer grow."""
    if not is_lenient() and (records := longest_records(corpora, config, config.max_length)):
        raise UserError(
            f"This run's sequence length is fixed by now. {records}\nSet max_length={config.max_length} to cut them. "
            "`xlatune eval` takes evaluation data of any length."
        )


def fitted(corpora: list[Corpus], encoder: Encoder, config: RunConfig, needs_loss: bool = True) -> Examples:
    parts, limit = [], f"max_length={config.max_length}"
    for corpus in corpora:
        tell_of(corpus.notes, corpus.name)
        examples, fitting = encoder.fit(corpus, config)
        longest = f"The longest has {fitting.longest:,} tokens"
        if corpus.images and fitting.longest > config.max_length:
            longest += f", and an image up to {corpus.images.table['length'].max():,}, which max_image_tokens can lower"
        if needs_loss and fitting.untrained == len(examples):
            remedy = (
                f"{longest}{'. Or' if corpus.images else ', so'} raise max_length."
                if fitting.longest > config.max_length
                else "Check its answers and their weights."
            )
            if config.counts_examples and fitting.dropped:
                raise UserError(f"All of {corpus.name} is longer than {limit}. {remedy} Or set overlong_examples=cut.")
            raise UserError(f"No token of {corpus.name} carries loss within {limit}. {remedy}")
        of_all = f"of {fitting.records:,} {_noun(config)} in {corpus.name}"
        if fitting.cut:
            warn(
                f"{fitting.cut:,} {of_all} are cut to {limit}, losing {fitting.cut_tokens:,} tokens and their "
                f"endings. {longest}; overlong_examples=drop leaves them out."
            )
        if fitting.dropped:
            warn(f"{fitting.dropped:,} {of_all} are dropped, being longer than {limit}. {longest}.")
        if fitting.split:
            say(f"Long text in {corpus.name} is split to fit {limit}, with nothing lost.")
        if fitting.untrained:
            lack = "two different answers" if config.group_size == 2 else "token with a loss"
            warn(f"{fitting.untrained:,} {of_all} have no {lack} within {limit}, and are left out.")
        parts.append(examples)
    return Examples.joined(parts)


def _noun(config: RunConfig) -> str:
    return "pairs" if config.group_size == 2 else "examples"


def announced(role: str, sequences: PackedSequences, config: RunConfig) -> PackedSequences:
    if config.counts_examples:
        lengths = sequences.examples.member_lengths()
        tokens = f"{lengths.mean():,.0f} tokens on average, and up to {lengths.max():,}"
        say(f"{role} data: {len(lengths):,} {_noun(config)}, of {tokens}.")
        return sequences
    share = sequences.trained_tokens.sum() / (tokens := sequences.tokens.sum())
    say(
        f"{role} data: {len(sequences.examples):,} {_noun(config)} in {len(sequences):,} sequences of "
        f"{sequences.length}, {sequences.fullness:.1%} full; {share:.0%} of {tokens:,} tokens carry loss."
    )
    if (budget := sequences.image_budget) and budget.sequence:
        count, patches = (sequences.examples.over_images(column).sum() for column in (None, "patches"))
        say(
            f"{role} images: {count:,}, in {sequences.examples.over_images('length').sum():,} tokens. They fill "
            f"{patches / (budget.sequence * len(sequences)):.0%} of a budget of {budget.sequence:,} "
            f"{budget.vision_config.processing.unit} a sequence."
        )
    return sequences


def tell_of(notes: Notes, source: str) -> None:
    warnings_first = sorted(notes.items(), key=lambda note: note[0].kind != Kind.WARNING)
    for remark, (count, place) in [note for note in warnings_first if note[0].is_shown][:_MOST_REMARKS]:
        if remark.kind == Kind.WARNING:
            warn(f"{count:,} record(s), the first at {place}: {remark.text}.")
        else:
            say(f"{source}, {count:,} record(s): {remark.text}.")
