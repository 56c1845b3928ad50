"""The tokens that the answers teach a model to stop with."""

from collections.abc import Callable

import numpy as np

from xlatune.data.corpus import Corpus
from xlatune.data.encode import CHAT, Encoder
from xlatune.data.examples import Examples
from xlatune.utils.console import warn

_TAIL = 3  # tokens that may follow a stop token, such as a line break or a second end
_PIECE = 2**22  # tokens at a time, as a corpus can be larger than the memory


def end_tokens(examples: Examples, encoder: Encoder, assistant_only: bool = True) -> tuple[int, ...]:
    """The tokens that end a last answer under the template, as far as the examples train them.

    Warns of the conversations whose last answer ends neither in one of these nor in a stop token of the model's.
    """
    ending = encoder.control_tokens.stops()
    stops = list((ending | {*encoder.stop_tokens, encoder.tokenizer.eos_token_id}) - {None})
    found: set[int] = set()
    chats = cut = unended = inner = 0
    for number, corpus in enumerate(examples.corpora):
        table = examples.table[(examples.table["corpus"] == number) & (examples.table["trained"] > 0)]
        table = table[corpus.kinds[np.searchsorted(np.cumsum(corpus.lengths), table["start"], "right")] == CHAT]
        if len(table):
            trained_stops, is_cut, is_ended, inside = _last_answers(corpus, table["start"] + table["length"], stops)
            inner += inside
            found |= trained_stops & ending
            chats, cut, unended = chats + len(table), cut + is_cut.sum(), unended + (~is_ended & ~is_cut).sum()
    if inner and assistant_only:
        warn(
            f"{inner:,} trained stop token(s) stand inside an answer, so the model learns to stop before its end. "
            "`xlatune inspect` shows where. If the template puts them there, choose another with chat_template_path."
        )
    if cut:
        warn(f"{cut:,} of {chats:,} conversations are cut inside an answer, so that no stop token ends it.")
    if unended:
        warn(
            f"In {unended:,} of {chats:,} conversations the last answer ends in no trained stop token, so the model "
            "will not learn to stop there. "
            "If turns with no loss follow that answer, remove them. If `xlatune inspect` shows that it ends in a "
            "special token, name that with eos_token. Or choose another template with chat_template_path "
            "(`chatml` is built in)."
        )
    return tuple(sorted(found))


def _last_answers(corpus: Corpus, ends: np.ndarray, stops: list[int]) -> tuple[set[int], np.ndarray, np.ndarray, int]:
    """The stop tokens that are trained; whether each example's last answer is cut short, and whether it stops; and
    how many stop tokens have more of an answer after them."""
    tokens, trained = corpus.tokens, corpus.trained
    at = _places(len(tokens), lambda piece: trained[piece] & np.isin(tokens[piece], stops))
    # A record's first token is never trained, so no run of trained tokens crosses into the next record.
    edges = 1 + _places(len(tokens) - 1, lambda piece: trained[1:][piece] != trained[:-1][piece])
    lows, highs = edges[::2], np.append(edges[1::2], len(tokens))
    run = np.searchsorted(lows, ends) - 1
    last_stop = np.append(-1, at)[np.searchsorted(at, ends)]
    is_cut = (highs[run] > ends) & (last_stop < ends - 1)
    in_chats = at[corpus.kinds[np.searchsorted(np.cumsum(corpus.lengths), at, "right")] == CHAT]
    inside = highs[np.searchsorted(lows, in_chats, "right") - 1] - in_chats > _TAIL + 1
    return set(np.unique(tokens[at]).tolist()), is_cut, last_stop >= lows[run], int(inside.sum())


def _places(length: int, holds: Callable[[slice], np.ndarray]) -> np.ndarray:
    return np.concatenate([low + np.flatnonzero(holds(slice(low, low + _PIECE))) for low in range(0, length, _PIECE)])
