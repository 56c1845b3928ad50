"""Read some of a source's records again, for what their cached tokens do not tell."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from xlatune.config import RunConfig
from xlatune.data.encoder import Encoder, naming
from xlatune.data.formats.columns import FORMATTED, RANKED_BY, READ
from xlatune.data.notes import Rules, reading_by
from xlatune.data.readers.values import Repr, native
from xlatune.data.sources.source import Source
from xlatune.data.types import CHAT, Content, Item


class Original(NamedTuple):
    place: str
    columns: dict[str, Any]  # those that the settings ignore too
    contents: list[Content]


def cells_of(record: Mapping[str, Any]) -> dict[str, Any]:
    """As a function of the user's gets them."""
    return {str(name): cell.value if isinstance(cell, Repr) else native(cell) for name, cell in record.items()}


@dataclass(frozen=True)
class Originals:
    """Records go by their numbers in the source, which a corpus has as `rows`."""

    source: Source
    encoder: Encoder
    config: RunConfig
    rules: Rules

    def _items(self, encoder: Encoder, rows: Collection[int]) -> dict[int, Item]:
        items = islice(encoder.items(self.source, self.config), max(rows, default=-1) + 1)
        return {row: item for row, item in enumerate(items) if row in rows}

    def records(self, rows: Collection[int]) -> dict[int, Original]:
        found = {}
        with reading_by(self.rules):
            items = whole = self._items(self.encoder, rows)
            if self.config.dataset_ignore_columns:
                whole = self._items(self.encoder.with_settings(dataset_ignore_columns=None), rows)
            for row, item in items.items():
                with naming(item):
                    cells = cells_of(record) if isinstance(record := whole.get(row, item).record, Mapping) else {}
                    cells = {name: cell for name, cell in cells.items() if name not in (RANKED_BY, FORMATTED, READ)}
                    found[row] = Original(item.place, cells, self.encoder.contents_of(item.record))
        return found

    @property
    def has_response_template(self) -> bool:
        """In its collator, which alone then knows the answer in a text."""
        return bool(getattr(self.encoder.tokens.relabel, "response", None))

    def masks_only_answers(self, kind: int) -> bool:
        """Whether, in an example of that kind, the tokens with a loss are its answers."""
        if self.encoder.tokens.relabel:
            return kind != CHAT and self.has_response_template
        return self.config.assistant_only_loss and self.config.completion_only_loss

    def answer_masks(self, rows: Collection[int]) -> dict[bytes, np.ndarray]:
        """By an example's tokens."""
        encoder = self.encoder.with_settings(assistant_only_loss=True, completion_only_loss=True)
        with reading_by(self.rules):
            examples, _ = encoder.encode(list(self._items(encoder, rows).values()))
        return {np.asarray(one.tokens, np.int32).tobytes(): one.loss_mask for one in examples}
