"""The tokens that the answers teach a model to stop with."""

import numpy as np

from xlatune.console import warn
from xlatune.data.encode import Encoder
from xlatune.data.examples import Examples


def end_tokens(examples: Examples, encoder: Encoder) -> tuple[int, ...]:
    """The special tokens that close answers, in a sample of the examples. The last word may be a line break."""
    special = {number for number, token in encoder.tokenizer.added_tokens_decoder.items() if token.special}
    found: set[int] = set()
    for index in np.linspace(0, len(examples) - 1, min(len(examples), 200), dtype=int):
        tokens, trained = examples[index]
        ends = np.flatnonzero(trained & ~np.append(trained[1:], False))
        for end in ends:
            found.update(
                [
                    token
                    for token in tokens[max(0, end - 2) : end + 1][trained[max(0, end - 2) : end + 1]].tolist()
                    if token in special
                ][-1:]
            )
    if not found:
        warn(
            "No answer ends in a special token, so the model will not learn to stop. Check the template and max_length."
        )
    return tuple(sorted(found))
