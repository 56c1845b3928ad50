"""A model's pretrained tensors, read one at a time under the names that the model gives them."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from xlatune.errors import RunError, UserError, first_line
from xlatune.model.loading.low_bit import Decoded, Readers


class PretrainedTensors:
    @classmethod
    def in_files(cls, paths: list[Path], model: Any, decode: Callable[[Readers], Readers]) -> "PretrainedTensors":
        readers: dict[str, Callable[[], Tensor]] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    readers |= {key: partial(_mapped, path, key) for key in file.keys()}  # noqa: SIM118
            except (SafetensorError, OSError) as error:
                raise UserError(f"{path} is damaged ({first_line(error)}). Download or copy it again.") from None
        return cls(decode(readers), model, get_model_conversion_mapping(model), readers)

    @classmethod
    def published(cls, readers: Readers, model: Any) -> "PretrainedTensors":
        """Of tensors under the names that files give them."""
        return cls(readers, model, get_model_conversion_mapping(model))

    def __init__(self, readers: Readers, model: Any, rules: Sequence[Any] = (), encoded: Readers | None = None) -> None:
        """`model` is a plain transformers model, usually on the meta device. `rules` lead to its names.

        `encoded` are the files' own tensors, where `readers` make others of them.
        """
        self._model, self._readers, self._encoded = model, readers, encoded or readers
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self._rename = partial(loading.rename_source_key, weight_renamings=renamings, weight_converters=[])
        self._converters = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        expected = model.state_dict()
        # name -> the stored keys that make it, each with the pattern of its converter, if any
        self._sources: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        self._first_target: dict[str, str] = {}  # one converter may split a tensor into several
        for key in sorted(self._readers, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
            if name not in expected and key in expected:
                name, pattern = key, None
            self._sources[name].append((key, pattern))
            targets = self._converters[pattern].target_patterns if pattern else []
            self._first_target |= {name.replace(targets[0], target): name for target in targets} | {name: name}

    def __contains__(self, name: str) -> bool:
        return name in self._first_target

    def names(self) -> list[str]:
        return list(self._first_target)

    def keys(self) -> list[str]:
        return list(self._readers)

    def groups(self) -> list[tuple[tuple[str, ...], list[str]]]:
        """The model's names and the files' keys, in the smallest sets that make each other."""
        names: dict[str, list[str]] = defaultdict(list)
        for name, first in self._first_target.items():
            names[first].append(name)
        return [(tuple(group), self.keys_of(first)) for first, group in names.items()]

    def is_converted(self, name: str) -> bool:
        """Whether it is stored in another layout, as a layer's experts are one by one."""
        return self._sources[self._first_target[name]][0][1] is not None

    def split(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The reverse of `read`, for the names of one group that is converted."""
        first = self._first_target[next(iter(tensors))]
        reverse = self._converters[str(self._sources[first][0][1])].reverse_transform()
        for name in sorted(tensors, key=loading.dot_natural_key):
            target, pattern = loading.rename_source_key(name, [], [reverse])
            reverse.add_tensor(target, name, pattern, tensors[name])
        made = reverse.convert(target, model=self._model, config=self._model.config)
        # The files' keys differ from these in what was only renamed, which leaves them in the same order.
        keys = sorted(self.keys_of(first), key=lambda key: loading.dot_natural_key(self._rename(key)[0]))
        parts = (made[name] for name in sorted(made, key=loading.dot_natural_key))
        split = {key: part[0] if isinstance(part, list) else part for key, part in zip(keys, parts, strict=True)}
        if wrong := next((key for key, part in split.items() if part.shape != self.about(key)[0]), None):
            raise RunError(f"transformers cannot turn {first} back into {wrong}. The run's checkpoints are unharmed.")
        return split

    def keys_of(self, name: str) -> list[str]:
        """Those in the files that make the tensor `name`."""
        return [key for key, _ in self._sources[self._first_target[name]]]

    def read(self, name: str) -> Tensor:
        first = self._first_target[name]
        key, pattern = self._sources[first][0]
        if pattern is None:
            return self.raw(key)
        converter = copy.deepcopy(self._converters[pattern])
        for key, pattern in self._sources[first]:
            converter.add_tensor(first, key, str(pattern), partial(self.raw, key))
        made: Any = converter.convert(first, model=self._model, config=self._model.config)[name]
        return made[0] if isinstance(made, list) else made

    def fingerprint(self) -> str:
        return sampled_digest((key, self.encoded(key)) for key in sorted(self._encoded))

    def about(self, key: str) -> tuple[tuple[int, ...], torch.dtype | None]:
        """A tensor's shape and type. One that is decoded has no type of its own."""
        reader = self._readers[key]
        return (reader.shape, None) if isinstance(reader, Decoded) else (tuple((raw := reader()).shape), raw.dtype)

    def is_decoded(self, name: str) -> bool:
        return name in self and isinstance(self._readers[self.keys_of(name)[0]], Decoded)

    def encoded(self, key: str) -> Tensor:
        return self._encoded[key]()

    def raw(self, key: str) -> Tensor:
        return self._readers[key]()


def default_layout(model: Any, names: Iterable[str]) -> PretrainedTensors:
    """The files that save_pretrained would write of these tensors, with shapes and no values."""
    state = model.state_dict()
    keys = loading.revert_weight_conversion(model, {name: state[name].to("meta") for name in names})
    return PretrainedTensors.published({key: partial(Tensor.detach, tensor) for key, tensor in keys.items()}, model)


def sampled_digest(tensors: Iterable[tuple[str, Tensor]]) -> str:
    """Covers a small tensor whole, and 16 stretches of a large one: all of a 70B model would take minutes."""
    digest = xxhash.xxh3_128()
    for key, tensor in tensors:
        content = tensor.reshape(-1).view(torch.uint8)
        digest.update(f"{key} {tuple(tensor.shape)} {tensor.dtype}".encode())
        for stretch in [content] if len(content) <= 2**22 else [part[: 2**12] for part in content.chunk(16)]:
            digest.update(stretch.cpu().numpy().data)
    return digest.hexdigest()


def _mapped(path: Path, key: str) -> Tensor:
    """A view of the file: only the parts that are used get read, and they go with the tensor."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(key)
