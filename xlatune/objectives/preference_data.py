"""Preference data as tokens. A corpus has a record for each side, and an example is a pair or one labelled answer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from xlatune.config import RunConfig
from xlatune.data.cache import Corpus
from xlatune.data.encoder import Encoder
from xlatune.data.examples import ENTRY, Examples, Fitting, fit
from xlatune.data.formats.image_slots import placed
from xlatune.data.formats.preference import TEXT_ONLY, to_members
from xlatune.data.notes import Kind, Note, Remark, Rule, applies, warning
from xlatune.data.tokenize import Tokenized
from xlatune.data.types import CHAT, BadRecord, Chat, Content, Example, Record, Span

# `length` and `trained` are those of both sides. The chosen one begins at `start`.
_PAIR = np.dtype([*ENTRY.descr, *((f"rejected_{name}", np.int64) for name in ("start", "length", "trained"))])
# With where its answer begins, and the stretch of another prompt's answer.
_LABELLED = np.dtype([*ENTRY.descr, ("is_good", bool), *((name, np.int64) for name in ("prompt", "other", "others"))])
_SLACK = 24


class PreferenceEncoder(Encoder):
    value_types = {"label": np.bool_}  # whether it is the good answer

    def convert(self, record: Any, note: Note) -> list[tuple[Content, dict[str, float]]]:
        sides: list[tuple[Any, dict[str, float]]] = [
            (placed(side, None, self.config, TEXT_ONLY, note) if isinstance(side, Chat) else side, {"label": label})
            for side, label in to_members(record, self.config, note, self.text_of)
        ]
        if len(sides) == 2 and isinstance(sides[0][0], Chat):  # if only one side reasons, both are asked to
            own = [self.template.switches(chat) for chat, _ in sides]
            if own[0] != own[1] and applies(Rule.ONE_PROMPT, note):
                for name in (switches := own[0] | own[1]):
                    note(Remark(Kind.SWITCH, name))
                return [(replace(one, template_options=switches | one.template_options), good) for one, good in sides]
        return sides

    def render(self, example: Content, note: Note) -> tuple[str, list[Span]]:
        """As in TRL, an answer takes in what the template writes after it."""
        text, spans = super().render(example, note)
        return text, [*spans[:-1], (spans[-1][0], len(text))] if spans and isinstance(example, Chat) else spans

    def finish(self, sides: Sequence[Tokenized], cells: Record, note: Note) -> Sequence[Tokenized]:
        if not all(side.loss_mask.any() for side in sides):
            note(warning("left out, as an answer has no token"))
        elif len(sides) == 2 and np.array_equal(sides[0].tokens, sides[1].tokens):
            note(warning("left out, as its two sides are equal"))
        else:
            return self._after_one_prompt(sides[0], sides[1], note) if len(sides) == 2 else sides
        return ()

    def fit(self, corpus: Corpus, config: RunConfig) -> tuple[Examples, Fitting]:
        return fit_sides(corpus, config.max_length, config.overlong_examples == "drop", config.group_size == 1)

    def _after_one_prompt(self, first: Tokenized, second: Tokenized, note: Note) -> Sequence[Tokenized]:
        """The answers begin where the tokens first differ, if that is before either would."""
        starts = [int(side.loss_mask.argmax()) for side in (first, second)]
        differs = np.flatnonzero(first.tokens[: min(starts)] != second.tokens[: min(starts)])
        start = int(differs[0]) if len(differs) else min(starts)
        if start == max(starts) or not applies(Rule.ONE_PROMPT, note):
            return first, second
        if not start and first.kind != CHAT:
            raise BadRecord("its prompt runs into an answer, and so gives other tokens. Begin both with a space.")
        if not start or max(starts) - start > self._longest_header:
            raise BadRecord(
                "the chat template writes another prompt for each of its two answers. Give both as many turns, or "
                "choose another template with chat_template_path (`chatml` is built in)."
            )
        for side, own in zip((first, second), starts, strict=True):
            side.loss_mask[start:own] = True
        return first, second

    @cached_property
    def _longest_header(self) -> int:
        """In tokens, with room for a text's spaces, or for the tags of a reasoning that is empty."""
        return _SLACK + len(self.tokenizer(self.header, add_special_tokens=False)["input_ids"])


class Pairs(Examples):
    """Going through them gives each pair's chosen side, and then its rejected one."""

    def members(self) -> Examples:
        both = np.zeros((len(self), 2), ENTRY)
        both["corpus"] = self.table["corpus"][:, None]
        for name in ("start", "length", "trained"):
            rejected = self.table[f"rejected_{name}"]
            both[name] = np.stack([self.table[name] - rejected * (name != "start"), rejected], 1)
        return Examples(self.corpora, both.ravel())


class Labelled(Examples):
    def mismatched(self) -> "Mismatched":
        table = self.table.copy()
        table["length"] = table["prompt"] + table["others"]
        stretches = zip(*(table[name].tolist() for name in ("corpus", "other", "others")), strict=True)
        table["trained"] = [np.count_nonzero(self.corpora[n].loss_mask[at : at + size]) for n, at, size in stretches]
        return Mismatched(self.corpora, table)


class Mismatched(Examples):
    """Each prompt with another's answer. KTO estimates the model's distance from the reference on them."""

    def __getitem__(self, index: int) -> Example:
        entry = self.table[index]
        corpus, start, other = self.corpora[entry["corpus"]], entry["start"], entry["other"]
        places = np.r_[start : start + entry["prompt"], other : other + entry["others"]]
        return Example(corpus.tokens[places], corpus.loss_mask[places])


def fit_sides(corpus: Corpus, max_length: int, drop: bool, is_unpaired: bool) -> tuple[Examples, Fitting]:
    """Each side keeps its start. An example that is then left with nothing to compare gets no trained token."""
    sides, fitting = fit(corpus, max_length, splits=False)
    lost = corpus.lengths - sides.table["length"]
    if is_unpaired:
        examples: Examples = _labelled(sides, max_length)
    else:
        examples, lost = _paired(sides, lost), lost.reshape(-1, 2).sum(1)
    kept, cut = examples.where((lost == 0) | (not drop)), (lost > 0) & (not drop)
    untrained = int((kept.table["trained"] == 0).sum())
    counts = int(cut.sum()), int(lost[cut].sum()), len(examples) - len(kept), 0, untrained
    return kept, Fitting(len(examples), fitting.longest, *counts)


def _paired(sides: Examples, lost: np.ndarray) -> Pairs:
    chosen, rejected = sides.table[::2], sides.table[1::2]
    table = np.zeros(len(chosen), _PAIR)
    for name in ("start", "length", "trained"):
        table[name], table[f"rejected_{name}"] = chosen[name] + rejected[name] * (name != "start"), rejected[name]
    is_useless = (chosen["trained"] == 0) | (rejected["trained"] == 0)
    for number in np.flatnonzero(lost.reshape(-1, 2).any(1)).tolist():
        is_useless[number] |= np.array_equal(sides[2 * number].tokens, sides[2 * number + 1].tokens)
    table["trained"][is_useless] = table["rejected_trained"][is_useless] = 0
    return Pairs(sides.corpora, table)


def _labelled(sides: Examples, max_length: int) -> Labelled:
    """The other answer is that of the nearest example before it which has another prompt, the first taking the last."""
    (corpus,), table = sides.corpora, np.zeros(len(sides), _LABELLED)
    for name in ("start", "length", "trained"):
        table[name] = sides.table[name]
    table["is_good"], table["prompt"] = corpus.values["label"], [np.argmax(trained) for _, trained in sides]
    usable = np.flatnonzero(table["trained"])
    prompts = [corpus.tokens[start : start + size] for start, size in table[["start", "prompt"]][usable].tolist()]
    opens = [not number or not np.array_equal(prompts[number - 1], prompt) for number, prompt in enumerate(prompts)]
    others = table[usable[np.flatnonzero(opens)[np.cumsum(opens, dtype=int) - 1] - 1]]
    table["other"][usable] = others["start"] + others["prompt"]
    table["others"][usable] = np.minimum(others["length"] - others["prompt"], max_length - table["prompt"][usable])
    return Labelled(sides.corpora, table)
