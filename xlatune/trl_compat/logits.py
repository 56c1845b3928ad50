"""Stands in for logits, which an evaluation never holds. It knows only where each one's largest is."""

from typing import Any, NoReturn

import numpy as np
import torch

from xlatune.errors import UserError


class NeedsLogits(UserError):
    pass


class Logits:
    """`tokens` is a tensor or an array. It may be sliced, but not along the vocabulary."""

    def __init__(self, tokens: Any, vocabulary: int) -> None:
        self._tokens, self.shape = tokens, (*tokens.shape, vocabulary)
        self.ndim = len(self.shape)

    def argmax(self, axis: int | None = None, *, dim: int | None = None, **others: Any) -> Any:
        if (axis if dim is None else dim) not in (-1, self.ndim - 1) or any(others.values()):
            self._refuse("an argmax that is not over the last axis")
        return self._tokens.clone() if isinstance(self._tokens, torch.Tensor) else np.array(self._tokens)[()]

    def __getitem__(self, index: Any) -> "Logits":
        parts = index if isinstance(index, tuple) else (index,)
        reaches_vocabulary = len(parts) >= self.ndim or any(part is Ellipsis for part in parts[:-1])
        if reaches_vocabulary and not (isinstance(parts[-1], slice) and parts[-1] == slice(None)):
            self._refuse("a part of the vocabulary")
        return Logits(self._tokens[parts[:-1] if reaches_vocabulary else index], self.shape[-1])

    def __len__(self) -> int:
        return self.shape[0]

    def _same(self, *args: Any, **kwargs: Any) -> "Logits":
        return self

    contiguous = cpu = detach = float = _same

    def numpy(self) -> "Logits":
        return Logits(np.asarray(self._tokens), self.shape[-1])

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.argmax:
            cls._refuse(function.__name__)
        return args[0].argmax(*args[1:], **(kwargs or {}))

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse("their values")

    @staticmethod
    def _refuse(what: str) -> NoReturn:
        raise NeedsLogits(what)
