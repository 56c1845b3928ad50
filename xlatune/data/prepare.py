"""From the settings to the rows of a run, saying on the way what became of the data."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from xlatune.config import SFTConfig
from xlatune.console import say, warn
from xlatune.data.batches import shuffled
from xlatune.data.chat_format import chat_format
from xlatune.data.corpus import Corpus, Tokeniser
from xlatune.data.encode import CHAT, Encoder
from xlatune.data.example import CORRECTED, ModelLimits
from xlatune.data.examples import Examples, fit
from xlatune.data.mixing import hold_out, mix
from xlatune.data.roles import find_sources
from xlatune.data.rows import Rows
from xlatune.data.stops import end_tokens
from xlatune.errors import UserError, did_you_mean

_MOST_REMARKS = 12
_MOST_WORKERS = 16  # one process reads for them all


@dataclass(frozen=True)
class Data:
    train: Rows
    eval: Rows | None
    as_read: Examples  # the training sources in their order, before anything is held out, repeated or left out
    tokenizer: Any  # with the template and the tokens that the run uses
    new_tokens: tuple[int, ...]
    end_tokens: tuple[int, ...]  # that the answers teach the model to stop with
    added_tokens: tuple[int, ...]  # the tokenizer's added tokens that the training data holds, special or not


def order_seed(config: SFTConfig) -> int | None:
    seed = config.seed if config.data_seed is None else config.data_seed
    return seed if config.train_sampling_strategy == "random" else None


def prepare(
    config: SFTConfig,
    tokenizer: Any,
    limits: ModelLimits,
    devices: int,
    train_dataset: Any = None,
    eval_dataset: Any = None,
) -> Data:
    if limits.positions and config.max_length > limits.positions:
        raise UserError(f"This model has {limits.positions} positions, so set max_length to that or less.")
    if config.eos_token:
        if config.eos_token not in tokenizer.get_vocab():
            near = did_you_mean(config.eos_token, tokenizer.get_added_vocab())
            raise UserError(f"eos_token {config.eos_token} is not in the model's vocabulary.{near}")
        tokenizer.eos_token = config.eos_token
    chat = chat_format(tokenizer, config)
    vocabulary = max([limits.vocabulary, *(token + 1 for token in chat.new_tokens)])
    encoder = Encoder(chat.tokenizer, config, vocabulary, stop_tokens=limits.stop_tokens)
    tokeniser = Tokeniser(
        encoder, config.dataset_num_proc or min(os.cpu_count() or 1, _MOST_WORKERS), config.max_examples
    )
    train_sources, eval_sources = find_sources(config, train_dataset, eval_dataset)
    rows_needed = config.max_steps * devices * config.per_device_train_batch_size * config.gradient_accumulation_steps
    enough = rows_needed * config.max_length if config.max_steps > 0 and not config.max_examples else None

    as_read = _fitted([tokeniser.corpus(source, enough) for source in train_sources], config)
    train = as_read.with_loss()
    evaluation = (
        _fitted([tokeniser.corpus(source) for source in eval_sources], config).with_loss() if eval_sources else None
    )
    if config.eval_fraction:
        train, evaluation = hold_out(train, config.eval_fraction, config.seed)
    if config.dataset_weights:
        train = mix(train, config.dataset_weights, config.seed)
        counts = zip(train.corpora, np.bincount(train.table["corpus"]), strict=True)
        say("An epoch takes " + ", ".join(f"{count:,} examples from {corpus.name}" for corpus, count in counts) + ".")

    corpora = [*train.corpora, *(evaluation.corpora if evaluation else ())]
    has_chats = any((corpus.kinds == CHAT).any() for corpus in corpora)
    if not (has_chats or config.chat_template_path or any(corpus.tokens.max() >= len(tokenizer) for corpus in corpora)):
        chat = chat._replace(tokenizer=tokenizer, new_tokens=())  # a base model that learns plain text stays one
    elif not (tokenizer.chat_template or config.chat_template_path):
        say("The model has no chat template, so it gets ChatML, which is saved with the result.")
    if chat.new_tokens:
        say(
            "Training the template's new tokens too: "
            f"{' '.join(chat.tokenizer.convert_ids_to_tokens(list(chat.new_tokens)))}"
        )
    if config.packing and limits.why_unpacked:
        warn(f"Each example takes a row of its own: this model cannot be packed, as {limits.why_unpacked}.")
    packed = config.packing and not limits.why_unpacked
    return Data(
        _rows("Training", train, config.max_length, packed, order_seed(config)),
        _rows("Evaluation", evaluation, config.max_length, packed, None) if evaluation else None,
        as_read,
        chat.tokenizer,
        chat.new_tokens,
        end_tokens(train, encoder) if has_chats else (),
        _added_tokens(train, chat.tokenizer),
    )


def _fitted(corpora: list[Corpus], config: SFTConfig) -> Examples:
    tables, limit = [], f"max_length={config.max_length}"
    for number, corpus in enumerate(corpora):
        notes = sorted(corpus.notes.items(), key=lambda note: not note[0].startswith("warning"))
        notes = [note for note in notes if not note[0].startswith(CORRECTED)]
        for remark, (count, place) in notes[:_MOST_REMARKS]:
            if remark.startswith("warning: "):
                warn(f"{count:,} record(s), the first at {place}: {remark.removeprefix('warning: ')}.")
            else:
                say(f"{corpus.name}, {count:,} record(s): {remark}.")
        examples, fitting = fit(corpus, config.max_length, config.overlong_examples == "drop", config.split_long_text)
        longest = f"The longest has {fitting.longest:,} tokens"
        if fitting.untrained == len(examples):
            cure = (
                f"{longest}, so raise max_length."
                if fitting.longest > config.max_length
                else "Check its answers and their weights."
            )
            raise UserError(f"No token of {corpus.name} carries loss within {limit}. {cure}")
        of_all = f"of {fitting.records:,} examples in {corpus.name}"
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
            warn(f"{fitting.untrained:,} {of_all} have no token with a loss within {limit}, and are left out.")
        examples.table["corpus"] = number
        tables.append(examples.table)
    return Examples(corpora, np.concatenate(tables))


def _rows(role: str, examples: Examples, length: int, packed: bool, seed: int | None) -> Rows:
    rows = Rows(examples, length, packed, shuffled(len(examples), seed, "packing"))
    share = rows.trained_tokens.sum() / rows.tokens.sum()
    say(
        f"{role} data: {len(examples):,} examples in {len(rows):,} rows of {length}, {rows.fullness:.1%} full; "
        f"{share:.0%} of {rows.tokens.sum():,} tokens carry loss."
    )
    return rows


def _added_tokens(examples: Examples, tokenizer: Any) -> tuple[int, ...]:
    pieces = (
        piece for corpus in examples.corpora for piece in np.array_split(corpus.tokens, 1 + len(corpus.tokens) // 2**24)
    )
    held = set().union(*(np.flatnonzero(np.bincount(piece)).tolist() for piece in pieces))
    return tuple(sorted(held & tokenizer.added_tokens_decoder.keys()))
