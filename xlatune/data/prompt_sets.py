"""From the settings to the prompts that a run samples from. A sequence here is one prompt, with no token trained."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain, repeat
from typing import cast

from xlatune.config import RolloutConfig, RunConfig
from xlatune.data import build, holdout
from xlatune.data.build import Data, DataRequest
from xlatune.data.cache import Corpus
from xlatune.data.chat_template.prompt import Prompting
from xlatune.data.chat_template.setup import ChatFormat
from xlatune.data.examples import Examples, fit
from xlatune.data.formats import filters
from xlatune.data.formats.prompts import PromptSchema
from xlatune.data.length import longest_records, rounded, tell_of
from xlatune.data.mixing import mix
from xlatune.data.notes import Kind, Remark, reading_by, texts_of
from xlatune.data.packing import PackedSequences
from xlatune.data.prompt_records import RecordEncoder
from xlatune.data.sampler import sequences_needed
from xlatune.data.sources.resolve import find_sources, named_for_evaluation
from xlatune.data.sources.source import Source, first_share
from xlatune.data.toolbox import Toolbox
from xlatune.data.types import CHAT
from xlatune.distributed.mesh import parse_mesh
from xlatune.errors import UserError
from xlatune.utils.console import say, warn

_OBSERVATION = 1024  # tokens that an environment may add to a prompt, unless max_length says otherwise
_USUAL_PROMPT = 1024


class Prompts(PackedSequences):
    """`length` holds any of them with its answer."""

    def __init__(self, examples: Examples, encoder: RecordEncoder) -> None:
        super().__init__(examples, 0, packed=False)
        self.encoder = encoder

    @property
    def columns(self) -> list[str]:
        return texts_of(chain.from_iterable(corpus.notes for corpus in self.examples.corpora), Kind.COLUMN)


def build_prompts(request: DataRequest) -> Data:
    builder = _Builder(request)
    with reading_by(builder.reading.rules):
        return builder.data()


def build_held_out_prompts(request: DataRequest) -> PackedSequences:
    """The sets of eval_dataset_name alone."""
    builder = _Builder(request)
    with reading_by(builder.reading.rules):
        prompts = builder.evaluation(named_for_evaluation(builder.config, PromptSchema(builder.config)))
    prompts.length = builder.length([prompts], may_grow=True)
    return prompts


class _Builder:
    def __init__(self, request: DataRequest) -> None:
        self.reading = request.reading or build.new_reading(request.config, request.batch_shards)
        self.request = request._replace(reading=self.reading, encoder=RecordEncoder)
        config, self.chat, encoder = build.encoding_for(self.request, self.reading)
        self.config, self.encoder = cast(RolloutConfig, config), cast(RecordEncoder, encoder)
        self.encoder.toolbox = Toolbox(self.config)
        self.encoder.options = {**self.chat.switches, **(self.config.chat_template_kwargs or {})}
        self.encoder.has_own_template = bool(request.tokenizer.chat_template or config.chooses_template)

    def data(self) -> Data:
        request, config, encoder, given = self.request, self.config, self.encoder, self.request.config
        dataset = request.train_dataset
        if dataset is None and not config.dataset_name and encoder.toolbox.environments:
            dataset = self._blank_prompts()
        sources, for_evaluation = find_sources(config, PromptSchema(config), dataset, request.eval_dataset)
        filters.check_names([*sources, *for_evaluation], config)
        sources = list(map(first_share, sources, config.dataset_fractions or repeat(1)))
        with ExitStack() as held:
            streams = (build.corpora_of(one, encoder, request, self.reading.stream_tokens) for one in sources)
            as_read, train, held_out = self._training([held.enter_context(closing(one)) for one in streams])
        drawn = Prompts(held_out, encoder) if held_out else None
        evaluation = self.evaluation(for_evaluation) if for_evaluation else drawn
        sets: list[PackedSequences] = [train, *filter(None, [evaluation])]
        length, corpora = self.length(sets), [corpus for one in sets for corpus in one.examples.corpora]
        for role, prompts in zip(("Training", "Evaluation"), sets, strict=False):
            prompts.length, lengths = length, prompts.examples.table["length"]
            say(f"{role} data: {len(lengths):,} prompts, of up to {lengths.max():,} tokens.")
        if evaluation and (count := holdout.among(evaluation.examples, train.examples).sum()):
            warn(f"{count:,} of {len(evaluation):,} evaluation prompts are also trained on, which flatters the model.")
        has_chats = any((corpus.kinds == CHAT).any() for corpus in corpora)
        chat, added = self._checked_format(corpora, has_chats), build.added_tokens_in(train.examples, encoder.tokenizer)
        inherited = config.system_prompt if given.system_prompt is None else None
        if inherited and has_chats:
            say(f"A conversation with no system turn gets the one that the model was tuned with: {inherited!r}")
        is_templated = has_chats or not any(Remark(Kind.CONTINUES_TEXT) in corpus.notes for corpus in corpora)
        long = "" if given.max_length else longest_records(corpora, config, _USUAL_PROMPT)
        return Data(
            train=train,
            eval=evaluation,
            as_read=as_read,
            tokenizer=chat.tokenizer,
            new_tokens=(),
            end_tokens=tuple(sorted(encoder.control_tokens.stops))
            if is_templated and encoder.header or has_chats
            else (),
            added_tokens=added,
            reading=replace(
                self.reading, date=encoder.date, length=None if given.max_length else length, system_prompt=inherited
            ),
            has_chats=is_templated and bool(chat.tokenizer.chat_template),
            paths=tuple(path for source in (*sources, *for_evaluation) for path in source.paths),
            prompting=Prompting(not is_templated, dict(encoder.options), config.system_prompt),
            why_long=long and f" {long} Set max_length, which leaves longer prompts out.",
        )

    def _blank_prompts(self) -> list[dict[str, str]]:
        if None not in self.encoder.toolbox.environments:
            raise UserError("With several environments, the data must name each record's in a column environment.")
        if self.config.max_steps < 0:
            raise UserError("With no data the environment makes the prompts, and there are no epochs. Set max_steps.")
        return [{"prompt": ""}] * (
            self.config.generation_size(self.request.batch_shards) // self.config.num_generations
        )

    def _training(self, streams: Sequence[Iterator[Corpus]]) -> tuple[Examples, Prompts, Examples | None]:
        """The prompts as read, those to train on, and those held out. Streams are read on for as many as are needed."""
        config, needed = self.config, sequences_needed(self.config, self.request.batch_shards)

        def mixed(examples: Examples) -> Prompts:
            return Prompts(
                mix(examples, config.dataset_weights, config.seed) if config.dataset_weights else examples, self.encoder
            )

        latest = [next(stream) for stream in streams]
        as_read = [first := self._fitted(latest)]
        split = (
            self.request.holdout(first, config.eval_fraction, config.held_out_seed) if config.eval_fraction else None
        )
        train = mixed(first.where(~split.is_held_out) if split else first)
        while (needed is None or len(train) < needed) and any(further := [next(one, None) for one in streams]):
            latest = [new or old for new, old in zip(further, latest, strict=True)]
            as_read.append(more := self._fitted(latest if config.dataset_weights else [*filter(None, further)]))
            if len(more := more.where(~split.belong(more)) if split else more):
                train.extend(mixed(more))
        return Examples.joined(as_read), train, first.where(split.is_held_out) if split else None

    def evaluation(self, sources: list[Source]) -> PackedSequences:
        by_set = build.corpora_by_set(sources, self.encoder, self.request)
        sets = {name: Prompts(self._fitted(corpora), self.encoder) for name, corpora in by_set.items()}
        return sets.get(None) or PackedSequences.of_sets({str(name): part for name, part in sets.items()})

    def _fitted(self, corpora: list[Corpus]) -> Examples:
        """No prompt is cut."""
        config, limits, parts = self.config, self.request.limits, []
        most = None if config.max_length else limits.positions or limits.context
        if most and (long := longest_records(corpora, config, most - 1)):
            raise UserError(f"This model has {most:,} positions. {long}\nSet max_length, which leaves them out.")
        room = config.max_length - config.max_completion_length if config.max_length else 2**31
        for corpus in corpora:
            tell_of(corpus.notes, corpus.name)
            examples, fitting = fit(corpus, max(room, 2), drop=True, splits=False)
            cause = f"max_length={config.max_length} leaves {max(room, 0):,} tokens beside max_completion_length"
            if not len(examples := examples.where(examples.table["length"] <= room)):
                raise UserError(f"No prompt of {corpus.name} fits: {cause}. Remove max_length.")
            if dropped := fitting.records - len(examples):
                warn(f"{dropped:,} of {fitting.records:,} prompts in {corpus.name} are left out, as {cause}.")
            parts.append(examples)
        return Examples.joined(parts)

    def length(self, sets: Sequence[PackedSequences], may_grow: bool = False) -> int:
        """Of a sequence. A resumed run keeps its own, unless new prompts need more."""
        config, positions = self.config, self.request.limits.positions
        if positions and (config.max_length or 0) > positions:
            raise UserError(f"This model has {positions} positions, so set max_length to that or less.")
        longest = max(int(one.examples.table["length"].max()) for one in sets)
        longest += _OBSERVATION * bool(self.encoder.toolbox.environments)
        parts = parse_mesh(config.mesh).get("context", 1)
        needed = min(rounded(longest + config.max_completion_length, parts), (positions or 2**31) // parts * parts)
        length = config.max_length or max(needed, self.reading.length or 0)
        if not (config.max_length or may_grow) and self.reading.length not in (None, length):
            raise UserError(
                f"This run's sequence length is fixed by now, at {self.reading.length:,}, and a prompt has "
                f"{longest:,} tokens. `xlatune eval` takes evaluation data of any length."
            )
        return length

    def _checked_format(self, corpora: Sequence[Corpus], has_chats: bool) -> ChatFormat:
        given: RunConfig = self.request.config
        if given.system_prompt and not any(Remark(Kind.SYSTEM_PROMPT) in corpus.notes for corpus in corpora):
            build.tell_of_unused_system_prompt(has_chats)
        if not has_chats:
            return self.chat if self.encoder.has_own_template else self.chat._replace(tokenizer=self.request.tokenizer)
        if self.chat.new_tokens:
            names = " ".join(self.chat.tokenizer.convert_ids_to_tokens(list(self.chat.new_tokens)))
            raise UserError(
                f"The prompts are conversations, and this model has not learned the chat template's tokens {names}. "
                "Prompts alone cannot teach those. Start from the result of `xlatune sft`, or give plain text."
            )
        if unread := [
            name
            for name in self.config.chat_template_kwargs or ()
            if name not in str(self.chat.tokenizer.chat_template)
        ]:
            warn(f"chat_template_kwargs has {unread[0]}, which the chat template does not read.")
        return self.chat
