"""Which tokens end an answer: by the template, as the data trains them, and as the tuned model is saved."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from xlatune.config import RunConfig
from xlatune.data.chat_template.turn_endings import Endings
from xlatune.data.notes import is_lenient
from xlatune.errors import UserError
from xlatune.utils.console import warn

STOP_TAIL = 3  # tokens that may follow a stop token, such as a line break or a second end
_ANOTHER_TEMPLATE = "another template with chat_template_path (`chatml` is built in)"
_PIECE = 2**22  # tokens at a time, as a corpus can be larger than the memory


def added_tokens_in(text: str, tokenizer: Any) -> list[int]:
    added, tokens = tokenizer.added_tokens_decoder, tokenizer(text, add_special_tokens=False)["input_ids"]
    return [token for token in tokens if token in added and added[token].content.strip()]


def template_stop_tokens(tokenizer: Any, all_endings: Sequence[Endings]) -> set[int]:
    """Those that end a last answer, and that the template never writes inside one."""
    found = set()
    for ending in (ending for endings in all_endings for ending in (endings.answer, endings.call)):
        last = added_tokens_in(ending.last + ending.closer, tokenizer)
        found.update(last[-1:])
        # Phi-3 ends every answer with <|end|>, and only then the conversation with its EOS.
        if last[-1:] == [tokenizer.eos_token_id]:
            found.update(set(last[-2:-1]) & set(added_tokens_in(ending.earlier, tokenizer)))
    insides = (text for endings in all_endings for text in endings.insides())
    return found.difference(token for text in insides for token in added_tokens_in(text, tokenizer))


def saved_stop_tokens(trained: Sequence[int], published: list[int] | int | None, tokenizer: Any) -> list[int]:
    """The tuned model keeps all that it was published with."""
    known = published if isinstance(published, list) else [published]
    return [token for token in dict.fromkeys([*trained, *known, tokenizer.eos_token_id]) if token is not None]


class Conversations(NamedTuple):
    """Those that are trained on, among a source's records."""

    tokens: np.ndarray  # of all the records, end to end
    loss_mask: np.ndarray
    are_in_chats: Callable[[np.ndarray], np.ndarray]  # of positions
    ends: np.ndarray  # of the conversations, as far as they fit


def trained_stop_tokens(
    sources: Iterable[Conversations], of_template: set[int], all_stops: set[int], config: RunConfig, has_own_mask: bool
) -> tuple[int, ...]:
    """Those of the template's that the examples train.

    Refuses data from which the model would learn to stop too early, or not at all. `has_own_mask` is a collator's.
    """
    found: set[int] = set()
    chats = cut = unended = inner = 0
    for source in (source for source in sources if len(source.ends)):
        trained_stops, is_cut, is_ended, inside = _last_answers(source, list(all_stops))
        found |= trained_stops & of_template
        chats, inner = chats + len(source.ends), inner + inside
        cut, unended = cut + is_cut.sum(), unended + (~is_ended & ~is_cut).sum()
    may_refuse = not (has_own_mask or is_lenient())
    if inner and config.assistant_only_loss and not has_own_mask:
        early = f"{inner:,} trained stop token(s) stand inside an answer, so the model learns to stop before its end."
        if may_refuse and not config.allow_dropped_content:
            raise UserError(
                f"{early} Some templates write one after the text beside a tool call. Remove that text, choose "
                f"{_ANOTHER_TEMPLATE}, or set allow_dropped_content=true."
            )
        warn(early)
    if cut:
        warn(f"{cut:,} of {chats:,} conversations are cut inside an answer, so that no stop token ends it.")
    if unended:
        never = (
            f"In {unended:,} of {chats:,} conversations the last answer ends in no trained stop token, so they do not "
            "teach the model to stop. If turns with no loss follow that answer, remove them. "
            f"Or choose {_ANOTHER_TEMPLATE}."
        )
        if may_refuse and unended == chats and config.assistant_only_loss:
            raise UserError(never)
        warn(never)
    return tuple(sorted(found))


def _last_answers(source: Conversations, stops: list[int]) -> tuple[set[int], np.ndarray, np.ndarray, int]:
    """The stop tokens that are trained; whether each example's last answer is cut short, and whether it stops; and
    how many stop tokens have more of an answer after them."""
    tokens, trained, are_in_chats, ends = source
    at = _places(len(tokens), lambda piece: trained[piece] & np.isin(tokens[piece], stops))
    # A record's first token is never trained, so no run of trained tokens crosses into the next record.
    edges = 1 + _places(len(tokens) - 1, lambda piece: trained[1:][piece] != trained[:-1][piece])
    lows, highs = edges[::2], np.append(edges[1::2], len(tokens))
    run = np.searchsorted(lows, ends) - 1
    last_stop = np.append(-1, at)[np.searchsorted(at, ends)]
    is_cut = (highs[run] > ends) & (last_stop < ends - 1)
    in_chats = at[are_in_chats(at)]
    inside = highs[np.searchsorted(lows, in_chats, "right") - 1] - in_chats > STOP_TAIL + 1
    return set(np.unique(tokens[at]).tolist()), is_cut, last_stop >= lows[run], int(inside.sum())


def _places(length: int, holds: Callable[[slice], np.ndarray]) -> np.ndarray:
    return np.concatenate([low + np.flatnonzero(holds(slice(low, low + _PIECE))) for low in range(0, length, _PIECE)])
