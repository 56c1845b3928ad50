"""From the settings to a run's packed sequences, stage by stage, saying on the way what became of the data.

A source's records are read, filtered, encoded and cached. Its examples are then fitted, held out, mixed and packed.
"""

import datetime
import functools
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import chain, islice, repeat, starmap
from typing import Any, NamedTuple

import numpy as np
from upath import UPath

from xlatune.config import RunConfig
from xlatune.config.setting import AtLeast
from xlatune.data import cache
from xlatune.data.cache import Chunk, Corpus, Origin
from xlatune.data.chat_template.prompt import Prompting
from xlatune.data.chat_template.setup import ChatFormat, chat_format
from xlatune.data.chat_template.stop_tokens import Conversations, trained_stop_tokens
from xlatune.data.encoder import Encoder
from xlatune.data.examples import Examples
from xlatune.data.formats import filters
from xlatune.data.formats.schema import Schema
from xlatune.data.formats.sft import NO_TOWER
from xlatune.data.holdout import Split, among, by_prompt
from xlatune.data.images.loading import weight_of
from xlatune.data.length import announced, choose_length, fitted, is_open, longest_records, refuse_to_cut, to_cut
from xlatune.data.mixing import mix
from xlatune.data.notes import CURRENT, Kind, Remark, is_lenient, reading_by
from xlatune.data.originals import Originals
from xlatune.data.packing import PackedSequences
from xlatune.data.sampler import order_seed, sequences_needed, shuffled
from xlatune.data.sources.resolve import find_sources, named_for_evaluation
from xlatune.data.sources.source import Source, first_share
from xlatune.data.tokenize import ModelLimits
from xlatune.data.types import CHAT, Item, Reading, Relabel
from xlatune.errors import UserError, did_you_mean
from xlatune.utils.console import say, warn
from xlatune.utils.workers import forked_map

Streams = list[Iterator[Corpus]]  # each training source, a stage at a time
_MOST_WORKERS = 16  # one process reads for them all
_TASK_RECORDS, _TASK_CHARACTERS = 500, 2**19


@dataclass(frozen=True)
class Data:
    train: PackedSequences
    eval: PackedSequences | None
    as_read: Examples  # the training sources in their order, before anything is held out, repeated or left out
    tokenizer: Any  # with the template and the tokens that the run uses
    new_tokens: tuple[int, ...]
    end_tokens: tuple[int, ...]  # that the answers teach the model to stop with
    added_tokens: tuple[int, ...]  # the tokenizer's added tokens that the training data holds, special or not
    reading: Reading
    has_chats: bool
    paths: tuple[UPath, ...]  # of the files that were read
    prompting: Prompting
    why_long: str = ""  # the records for which max_length grew, with the flags, to follow another sentence

    @property
    def eval_sets(self) -> dict[str, range]:
        """Each named set's sequences in `eval`. Empty if there are no names."""
        return self.eval.sets if self.eval else {}

    @property
    def has_images(self) -> bool:
        return any(sequences.examples.vision_config for sequences in (self.train, self.eval) if sequences)

    @property
    def corpora(self) -> list[Corpus]:
        return [corpus for sequences in (self.train, self.eval) if sequences for corpus in sequences.examples.corpora]


class DataRequest(NamedTuple):
    """All that decides a run's data."""

    config: RunConfig
    tokenizer: Any
    limits: ModelLimits
    batch_shards: int
    train_dataset: Any = None
    eval_dataset: Any = None
    reading: Reading | None = None  # that of an earlier attempt, if there was one
    caches: bool = True
    relabel: Relabel | None = None
    encoder: Callable[..., Encoder] = Encoder
    holdout: Callable[[Examples, float, int], Split] = by_prompt
    sources: tuple[list[Source], list[Source]] | None = None  # to train and to evaluate on, if they have been found


def new_reading(config: RunConfig, devices: int) -> Reading:
    needed, length = sequences_needed(config, devices), config.max_length or RunConfig.max_length
    return Reading(datetime.date.today(), needed and needed * config.group_size * length)


def build_data(request: DataRequest) -> Data:
    reading = request.reading or new_reading(request.config, request.batch_shards)
    with reading_by(reading.rules):
        return _build(request._replace(reading=reading), reading)


def _build(request: DataRequest, reading: Reading) -> Data:
    given, tokenizer, limits, devices, train_dataset, eval_dataset, *_ = request
    if limits.positions and not is_open(given) and given.max_length > limits.positions:
        raise UserError(f"This model has {limits.positions} positions, so set max_length to that or less.")
    config, chat, encoder = encoding_for(request, reading)
    train_sources, eval_sources = request.sources or find_sources(
        config, Schema(encoder.config), train_dataset, eval_dataset
    )
    filters.check_names([*train_sources, *eval_sources], config)
    train_sources = list(map(first_share, train_sources, config.dataset_fractions or repeat(1)))
    if config.packing and limits.why_unpacked:
        warn(f"Each example takes a sequence of its own: this model cannot be packed, as {limits.why_unpacked}.")
    packed = _packs(config, limits)
    eval_corpora = functools.cache(lambda: corpora_by_set(eval_sources, encoder, request))
    needed, length = sequences_needed(config, devices), reading.length if is_open(config) else None
    with ExitStack() as reading_streams:
        streams: Streams = [
            reading_streams.enter_context(closing(corpora_of(source, encoder, request, reading.stream_tokens)))
            for source in train_sources
        ]
        if is_open(config) and not length:
            evaluated = list(chain.from_iterable(eval_corpora().values()))
            length, streams = choose_length(streams, evaluated, config, limits, needed)
        elif length and length != RunConfig.max_length:
            say(f"The sequence length stays {length:,}, as it was when this run began.")
        config = replace(config, max_length=length) if length else config
        if length:
            refuse_to_cut(list(chain.from_iterable(eval_corpora().values())), config)
            streams = [_whole(stream, config) for stream in streams]
        as_read, sequences, held_out = _training(streams, encoder, config, packed, needed, request)
    eval_sequences = _evaluation(eval_corpora(), held_out, encoder, config, packed)
    train, evaluation = sequences.examples, eval_sequences.examples if eval_sequences else None
    if evaluation and (count := among(evaluation, train).sum()):
        warn(
            f"{count:,} of {len(evaluation):,} evaluation examples are also trained on, so eval_loss will flatter "
            "the model. Remove them from one of the two."
        )

    corpora = [*train.corpora, *(evaluation.corpora if evaluation else ())]
    has_chats = any((corpus.kinds == CHAT).any() for corpus in corpora)
    if not (tokenizer.chat_template or config.chooses_template):
        if has_chats or any(corpus.tokens.max() >= len(tokenizer) for corpus in corpora):
            say("The model has no chat template, so it gets ChatML, which is saved with the result.")
        else:  # a base model that learns plain text stays one
            chat = chat._replace(tokenizer=tokenizer, new_tokens=())
    if given.system_prompt and not any(Remark(Kind.SYSTEM_PROMPT) in corpus.notes for corpus in train.corpora):
        tell_of_unused_system_prompt(any((corpus.kinds == CHAT).any() for corpus in train.corpora))
    inherited = config.system_prompt if given.system_prompt is None else None
    if inherited and has_chats:
        say(f"A conversation with no system turn gets the one that the model was tuned with: {inherited!r}")
    long = longest_records(corpora, config, given.max_length) if length and given.max_length else ""
    if chat.new_tokens:
        names = chat.tokenizer.convert_ids_to_tokens(list(chat.new_tokens))
        say(f"Training the template's new tokens too: {' '.join(names)}")
    if encoder.date and has_chats:
        say(f"The chat template writes the date. For this run it is {encoder.date}, the day on which it began.")
    learns_to_stop = has_chats and not config.has_head
    return Data(
        train=announced("Training", sequences, config),
        eval=announced("Evaluation", eval_sequences, config) if eval_sequences else None,
        as_read=as_read,
        tokenizer=chat.tokenizer,
        new_tokens=chat.new_tokens,
        end_tokens=_end_tokens(train.members(), encoder, config, bool(request.relabel)) if learns_to_stop else (),
        added_tokens=added_tokens_in(train, chat.tokenizer),
        reading=replace(reading, date=encoder.date, length=length, system_prompt=inherited),
        has_chats=has_chats,
        paths=tuple(path for source in (*train_sources, *eval_sources) for path in source.paths),
        prompting=Prompting.of((own.notes for own in train.corpora), has_chats, given.system_prompt or inherited),
        why_long=long and f" {long} {to_cut(given.max_length)}",
    )


def _packs(config: RunConfig, limits: ModelLimits) -> bool:
    """Where a step counts examples, each step's are packed by themselves."""
    return config.packing and not (limits.why_unpacked or config.counts_examples)


def _whole(stream: Iterator[Corpus], config: RunConfig) -> Iterator[Corpus]:
    for corpus in stream:
        refuse_to_cut([corpus], config)
        yield corpus


def tell_of_unused_system_prompt(has_chats: bool) -> None:
    if has_chats:
        warn(
            "system_prompt reaches no training record, as each conversation has a system turn of its own. "
            "It is still what the result takes where it is given none."
        )
    elif not is_lenient():
        raise UserError(
            "system_prompt would have no effect: no training record goes through the chat template. Remove it, or "
            "for a prompt and a completion set use_chat_template=true."
        )


def build_evaluation(request: DataRequest) -> PackedSequences:
    """The sets of eval_dataset_name alone, for a run whose training data may be gone."""
    config, limits = request.config, request.limits
    reading = request.reading or new_reading(config, request.batch_shards)
    encoder = encoding_for(request, reading)[2]
    with reading_by(reading.rules):
        sources = request.sources[1] if request.sources else named_for_evaluation(config, Schema(encoder.config))
        corpora = corpora_by_set(sources, encoder, request._replace(reading=reading))
    if is_open(config):
        evaluated = list(chain.from_iterable(corpora.values()))
        config = replace(config, max_length=AtLeast(reading.length)) if reading.length else config
        config = replace(config, max_length=choose_length([], evaluated, config, limits, None)[0])
    sequences = _evaluation(corpora, None, encoder, config, _packs(config, limits))
    assert sequences
    return announced("Evaluation", sequences, config)


def encoding_for(request: DataRequest, reading: Reading) -> tuple[RunConfig, ChatFormat, Encoder]:
    """The settings have the system prompt that is in force."""
    config, limits, tokenizer = request.config, request.limits, request.tokenizer
    if config.eos_token:
        if config.eos_token not in tokenizer.get_vocab():
            near = did_you_mean(config.eos_token, tokenizer.get_added_vocab())
            raise UserError(f"eos_token {config.eos_token} is not in the model's vocabulary.{near}")
        tokenizer.eos_token = config.eos_token
    chat = chat_format(tokenizer, config)
    if config.system_prompt is None and (inherited := reading.system_prompt or chat.system_prompt):
        config = replace(config, system_prompt=inherited)
    vocabulary = max([limits.vocabulary, *(token + 1 for token in chat.new_tokens)])
    seeing = (limits.vision_config, NO_TOWER) if reading.takes_images else (None, "this run began without images")
    stops, relabel = limits.stop_tokens, request.relabel
    encoder = request.encoder(chat.tokenizer, config, vocabulary, reading.date, stops, relabel, *seeing)
    return config, chat, encoder


def corpora_of(
    source: Source, encoder: Encoder, request: DataRequest, first_tokens: int | None = None
) -> Generator[Corpus, None, None]:
    def encode(items: list[Item]) -> Chunk:
        return Chunk.of(*encoder.encode(items), items, encoder.value_types)

    def chunks() -> Generator[Chunk, None, None]:
        items = islice(encoder.items(source, request.config), encoder.config.max_examples)
        workers = request.config.dataset_num_proc or min(os.cpu_count() or 1, _MOST_WORKERS)
        return forked_map(encode, _tasks(items, bool(encoder.vision_config)), workers)

    is_cached = request.caches and source.fingerprint and encoder.key
    key = f"{source.fingerprint}/{encoder.key}/{request.reading and request.reading.rules.name}" if is_cached else None
    originals = Originals(source, encoder, request.config, request.reading.rules if request.reading else CURRENT)
    origin = Origin(source.name, repr([os.getcwd(), *map(str, source.paths)]), encoder.vision_config, originals)
    return cache.corpora(origin, chunks, key, None if source.fingerprint else first_tokens)


def _tasks(items: Iterator[Item], weighs_images: bool) -> Iterator[list[Item]]:
    task: list[Item] = []
    size = 0
    for item in items:
        task.append(item)
        size += item.size + (weight_of(item.record) if weighs_images else 0)
        if len(task) == _TASK_RECORDS or size >= _TASK_CHARACTERS:
            yield task
            task, size = [], 0
    if task:
        yield task


def corpora_by_set(sources: list[Source], encoder: Encoder, request: DataRequest) -> dict[str | None, list[Corpus]]:
    by_set: dict[str | None, list[Corpus]] = {}
    for source in sources:
        by_set.setdefault(source.eval_set, []).extend(corpora_of(source, encoder, request))
    return by_set


def _training(
    streams: Streams, encoder: Encoder, config: RunConfig, packed: bool, needed: int | None, request: DataRequest
) -> tuple[Examples, PackedSequences, Examples | None]:
    """The examples as read, their sequences, and those held out. Streams are read on to fill `needed` of them."""
    latest = [next(stream) for stream in streams]
    as_read = [fitted(latest, encoder, config)]
    train, held_out = as_read[0].with_loss(), None
    split = request.holdout(train, config.eval_fraction, config.held_out_seed) if config.eval_fraction else None
    if split:
        train, held_out = train.where(~split.is_held_out), train.where(split.is_held_out)
    if config.dataset_weights:
        train = mix(train, config.dataset_weights, config.seed)
        counts = zip(train.corpora, np.bincount(train.table["corpus"]), strict=True)
        say("An epoch takes " + ", ".join(f"{count:,} examples from {corpus.name}" for corpus, count in counts) + ".")
    sequences = _packed(train, config, packed, order_seed(config))
    while needed is None or len(sequences) < needed:
        further = [next(stream, None) for stream in streams]
        if not any(further):
            break
        # A set that has ended repeats, if it has a share to keep.
        latest = [new or old for new, old in zip(further, latest, strict=True)]
        as_read.append(fitted(latest if config.dataset_weights else [*filter(None, further)], encoder, config, False))
        train = as_read[-1].with_loss()
        if split:
            train = train.where(~split.belong(train))
        if config.dataset_weights:
            train = mix(train, config.dataset_weights, config.seed)
        if len(train):
            sequences.extend(_packed(train, config, packed, order_seed(config)))
    return Examples.joined(as_read), sequences, held_out


def _evaluation(
    by_set: dict[str | None, list[Corpus]], held_out: Examples | None, encoder: Encoder, config: RunConfig, packed: bool
) -> PackedSequences | None:
    if not by_set:
        return _packed(held_out, config, packed, None) if held_out else None
    sets = {k: _packed(fitted(own, encoder, config).with_loss(), config, packed, None) for k, own in by_set.items()}
    return sets.get(None) or PackedSequences.of_sets({str(name): part for name, part in sets.items()})


def _packed(examples: Examples, config: RunConfig, packed: bool, seed: int | None) -> PackedSequences:
    return PackedSequences(examples, config.sequence_length, packed, shuffled(len(examples), seed, "packing"))


def _end_tokens(examples: Examples, encoder: Encoder, config: RunConfig, has_own_mask: bool) -> tuple[int, ...]:
    def conversations(number: int, corpus: Corpus) -> Conversations:
        def are_in_chats(positions: np.ndarray) -> np.ndarray:
            return corpus.kinds[corpus.number_at(positions)] == CHAT

        table = examples.table[(examples.table["corpus"] == number) & (examples.table["trained"] > 0)]
        table = table[are_in_chats(table["start"])]
        return Conversations(corpus.tokens, corpus.loss_mask, are_in_chats, table["start"] + table["length"])

    sources = starmap(conversations, enumerate(examples.corpora))
    return trained_stop_tokens(sources, encoder.control_tokens.stops, encoder.tokens.all_stops, config, has_own_mask)


def added_tokens_in(examples: Examples, tokenizer: Any) -> tuple[int, ...]:
    pieces = (piece for own in examples.corpora for piece in np.array_split(own.tokens, 1 + len(own.tokens) // 2**24))
    held = set().union(*(np.flatnonzero(np.bincount(piece)).tolist() for piece in pieces))
    return tuple(sorted(held & tokenizer.added_tokens_decoder.keys()))
