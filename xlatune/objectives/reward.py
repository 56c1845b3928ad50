"""A reward model: TRL's Bradley-Terry loss, averaged over a step's pairs. A pair lies in one packed sequence."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from xlatune.config import RewardConfig
from xlatune.config.filters import number_in
from xlatune.data import truncation
from xlatune.data.build import Data, DataRequest
from xlatune.data.chat_template.template import Template
from xlatune.data.classification.build import with_padding
from xlatune.data.collate import Arrays, BatchShape, MicroBatch, Sequences
from xlatune.data.encoder import Encoder
from xlatune.data.examples import Examples
from xlatune.data.notes import Note, warning
from xlatune.data.packing import PackedSequences
from xlatune.data.readers.values import column_name, copy_of, native
from xlatune.data.task import REWARD
from xlatune.data.tokenize import ModelLimits, Tokenized
from xlatune.data.types import CHAT, BadRecord, Chat, Content, Record, Span, Text
from xlatune.model.forward import Batch, Forward
from xlatune.objectives.preference_data import PreferenceEncoder
from xlatune.objectives.scored import Scored, ends_of

_MARGIN = "margin"
_OF_MODEL = ("tokens", "positions", "segments", "shares", "ends")


class RewardEncoder(PreferenceEncoder):
    """A side is what apply_chat_template gives, or a text with its end of text, as in TRL."""

    @cached_property
    def template(self) -> Template:
        return Template(self.tokenizer, self.config, self.date, to_train=False)

    def convert(self, record: Any, note: Note) -> list[tuple[Content, dict[str, float]]]:
        names = record if isinstance(record, Mapping) else ()
        name = next((name for name in names if column_name(str(name)) == _MARGIN), None)
        cell = "" if name is None or native(record[name]) is None else str(native(record[name])).strip()
        if (margin := number_in(cell or "0")) is None:
            raise BadRecord(f"its margin is {cell[:80]!r}, which is no number.")
        if name is not None:
            record = copy_of(record, {key: value for key, value in record.items() if key != name})
            note("its margin is added to the loss")
        return [(side, values | {_MARGIN: margin}) for side, values in super().convert(record, note)]

    def render(self, content: Content, note: Note) -> tuple[str, list[Span]]:
        """With the characters that may be cut."""
        text = Encoder.render(self, content, note)[0]
        if isinstance(content, Chat):
            return text, truncation.span_of_turns(text, content.messages)
        return text, [(0, len(text))] * isinstance(content, Text)

    def _text_and_spans(self, content: Chat, note: Note) -> tuple[str, list[Span]]:
        return self.template.whole(content, note), []

    def finish(self, sides: Sequence[Tokenized], cells: Record, note: Note) -> Sequence[Tokenized]:
        sides = [self.scored(side, note) for side in sides]
        if len(sides) == 2 and np.array_equal(sides[0].tokens, sides[1].tokens):
            note(warning("left out, as its two sides are equal"))
            return ()
        return sides

    def scored(self, side: Tokenized, note: Note) -> Tokenized:
        config: Any = self.config
        if side.kind != CHAT:
            side.loss_mask[0], side.loss_mask[-1] = not self.tokens.opening, False
        if config.max_length and config.overlong_examples == "cut":
            side = truncation.cut(side, config.max_length, config.truncation_side, note)
        return truncation.for_a_head(side, self.tokenizer.pad_token_id)


def losses(chosen: Tensor, rejected: Tensor, margins: Tensor, centring: float | None) -> Tensor:
    return -F.logsigmoid(chosen - rejected - margins) + (centring or 0.0) * (chosen + rejected).square()


class Reward(Scored):
    name, encoder, example_values = "reward", RewardEncoder, (_MARGIN,)
    metrics = "accuracy", "margin", "mean_reward"

    def __init__(self, config: RewardConfig) -> None:
        limit = config.max_length if config.overlong_examples == "cut" else None
        self.task = replace(REWARD, max_length=limit, truncation_side=config.truncation_side)
        self.centring = config.center_rewards_coefficient

    @classmethod
    def from_config(cls, config: RewardConfig) -> Self:
        return cls(config)

    def setup(self, limits: ModelLimits) -> None:
        self._is_split = bool(limits.why_unpacked)  # each side is then a sequence of its own to the model

    def read(self, request: DataRequest) -> Data:
        data = super().read(request._replace(tokenizer=with_padding(request)))
        self.task = replace(self.task, pad_token_id=data.tokenizer.pad_token_id, uses_chat_template=data.has_chats)
        return replace(data, reading=replace(data.reading, task=self.task))

    def read_evaluation(self, request: DataRequest) -> PackedSequences:
        """In the form that the model was trained on, whatever the columns are called."""
        assert request.reading and request.reading.task
        config = replace(request.config, use_chat_template=request.reading.task.uses_chat_template)
        return super().read_evaluation(request._replace(config=config))

    def normaliser(self, examples: Examples) -> float:
        return len(examples)

    def collate(self, sequences: Sequences, shape: BatchShape) -> Arrays:
        count = len(sequences)
        if self._is_split:
            sequences = [pair[member : member + 1] for pair in sequences for member in (0, 1)]
            shape = shape._replace(length=shape.length // 2, targets=1, examples=1)
        arrays = super().collate(sequences, shape) | {"ends": ends_of(sequences, shape.examples)}
        return {name: arrays[name].reshape(count, -1) for name in (*_OF_MODEL, _MARGIN)}

    def filler(self, shape: BatchShape, group_size: int = 1, constants: Mapping[str, float] = {}) -> MicroBatch:
        return super().filler(shape, 2)

    def sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        count = len(batch["tokens"])
        rows = {name: batch[name].reshape(count * (1 + self._is_split), -1) for name in _OF_MODEL}
        rewards = model.logits_at(model.hidden_sharing_prefixes(rows), rows["ends"])
        chosen, rejected = rewards.view(count, -1, 2).unbind(2)
        is_pair, margins = (batch[name].view(count, -1, 2)[..., 0] for name in ("ends", _MARGIN))
        found = {"accuracy": (chosen > rejected).float(), "margin": chosen - rejected}
        found = {name: value.detach() for name, value in (found | {"mean_reward": (chosen + rejected) / 2}).items()}
        found["loss"] = losses(chosen, rejected, margins, self.centring)
        sums = {name: torch.where(is_pair >= 0, values, 0.0).sum() for name, values in found.items()}
        return sums | {"loss": model.with_router_loss(sums["loss"], {**rows, "shares": rows["shares"] / 2})}
