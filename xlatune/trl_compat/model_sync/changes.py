"""What xlatune does in place to a script's model or tokenizer, kept so that it can be taken back.

A stopped run resumes from the objects that it began with, and a cell that is run again begins from them too.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from xlatune.trl_compat.model_sync.loaded import bare

_ABSENT = object()
_HISTORY = "xlatune_changes"


@dataclass(eq=False)
class Change:
    """It holds each entry and each weight as it is not now, so that undoing and redoing are the same swap."""

    entries: list[tuple[dict[str, Any], str, Any, Any]] = field(default_factory=list)  # with the present value last
    weights: list[tuple[nn.Parameter, Tensor | None, bool]] = field(default_factory=list)  # and requires_grad
    of_tokenizer: "Change | None" = None  # made with it. A later trainer may share the tokenizer alone
    is_undone: bool = False

    def swap(self) -> None:
        """What the script has set since then stays."""
        for table, key, other, present in self.entries:
            if table.get(key, _ABSENT) is present:
                table[key] = other
                if other is _ABSENT:
                    del table[key]
        self.entries = [(table, key, present, other) for table, key, other, present in self.entries]
        for index, (weight, values, trains) in enumerate(self.weights):
            self.weights[index] = weight, None if values is None else weight.data.cpu(), weight.requires_grad
            weight.data, weight.requires_grad = weight.data if values is None else values.to(weight), trains
        if self.of_tokenizer:
            self.of_tokenizer.swap()
        self.is_undone = not self.is_undone


@contextmanager
def recording(held: Any) -> Iterator[Change]:
    """Of a model, a tokenizer or None. It sees what is assigned, also to a weight's `data`, and no write into that."""
    objects, parameters = [] if held is None else [held], []
    if isinstance(held, nn.Module):
        config, parameters = bare(held).config, list(held.parameters())
        objects = [*held.modules(), config, config.get_text_config()]
    found = (table for one in objects for table in (vars(one), *vars(one).values()))
    tables = {id(table): table for table in found if isinstance(table, dict)}
    before = [(table, dict(table)) for table in tables.values()]
    weights = [(weight, weight.data, weight.requires_grad) for weight in parameters]
    yield (change := Change())
    for table, old in before:
        pairs = ((key, old.get(key, _ABSENT), table.get(key, _ABSENT)) for key in old | table)
        change.entries += [(table, key, then, now) for key, then, now in pairs if then is not now]
    for weight, values, trains in weights:
        is_replaced = weight.data_ptr() != values.data_ptr()
        if is_replaced or weight.requires_grad != trains:
            change.weights.append((weight, values.cpu() if is_replaced else None, trains))


@dataclass
class History:
    """The changes to one of a script's objects, oldest first. It is kept on that object, for the next trainer."""

    changes: list[Change] = field(default_factory=list)
    adapted: Any = None  # of a model: the PeftModel that xlatune has made of it
    adapter: Any = None  # that one's peft_config, by which its layers are known
    stop: tuple[str, str] | None = None  # of a model: the output_dir and the digest, if the last change is a stop's
    model_names: tuple[str, str | None] | None = None  # of a tokenizer: the model and adapter that it was given with
    tuned: Callable[[], Any] | None = None  # of a tokenizer: a weak reference to that model, if it was given loaded

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the object has none."""
        return History, ()

    def undo(self) -> None:
        for change in reversed(self.changes):
            change.swap()
        self.forget()

    def forget(self) -> None:
        vars(self).update(vars(History()))


def history_of(held: Any) -> History:
    return History() if held is None else vars(bare(held)).setdefault(_HISTORY, History())
