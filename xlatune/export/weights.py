"""A whole model's tensors, under the names and in the layouts of its publisher's files."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from xlatune.checkpoint.tensorfile import Promise
from xlatune.model.loading.pretrained import PretrainedTensors, default_layout
from xlatune.model.loading.unused import OF_FOUR_BITS


def as_published(
    weights: Mapping[str, Promise],
    untouched: Collection[str],
    model: Any,
    stored: PretrainedTensors | None,
    dtype: torch.dtype,
) -> dict[str, Promise]:
    """`model` is weightless, and has the names of `weights`. `stored` are the base's files, if they can be had.

    A trained tensor gets `dtype`, unless the publisher keeps it wider than the rest. Any other stays as it is stored,
    but for one in MXFP4 or FP8, which is expanded to `dtype`.
    """
    stored, untouched = (stored, untouched) if stored else (default_layout(model, weights), ())
    twins: dict[Any, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        twins.setdefault(parameter, []).append(name)
    # A tied tensor is trained under one name, and files may hold it under either or both.
    sources = {name: twin for names in twins.values() for name in names for twin in names if twin in weights}
    sources |= {name: name for name in weights}
    tensors, covered = _laid_out(weights, sources, untouched, stored, dtype, getattr(model, "replaced_by_head", ()))
    if new := {name: tensor for name, tensor in weights.items() if name not in covered}:  # an untied head, a bias
        tensors |= _laid_out(new, {name: name for name in new}, (), default_layout(model, new), dtype)[0]
    return tensors


def _laid_out(
    weights: Mapping[str, Promise],
    sources: Mapping[str, str],
    untouched: Collection[str],
    stored: PretrainedTensors,
    dtype: torch.dtype,
    gone: Collection[str] = (),
) -> tuple[dict[str, Promise], set[str]]:
    """Also returns the weights that have found a place."""
    about = {key: (shape, kind or dtype) for key in stored.keys() for shape, kind in [stored.about(key)]}  # noqa: SIM118
    sizes = Counter[int]()
    for shape, kind in about.values():
        sizes[kind.itemsize] += torch.Size(shape).numel() * kind.is_floating_point
    usual = max(sizes, key=sizes.__getitem__, default=4)

    def dtype_of(key: str, source: str) -> torch.dtype:
        kind = about[key][1]
        if not weights[source].dtype.is_floating_point:
            return weights[source].dtype
        return kind if kind.is_floating_point and kind.itemsize > max(usual, dtype.itemsize) else dtype

    @lru_cache(1)  # a file's tensors are written in order, so those of one group come together
    def parts(names: tuple[str, ...]) -> dict[str, Tensor]:
        return stored.split({name: weights[sources[name]].make() for name in names})

    def part(names: tuple[str, ...], key: str) -> Tensor:
        return parts(names)[key]

    tensors: dict[str, Promise] = {}
    covered: set[str] = set()
    for names, keys in stored.groups():
        if names[0].partition(".")[0] in gone:
            continue
        own = [sources[name] for name in names if name in sources]
        covered.update(own)
        for key in keys:
            if re.search(OF_FOUR_BITS, key):  # a merge has expanded those weights
                continue
            if len(own) < len(names) or all(source in untouched for source in own):
                tensors[key] = Promise(*about[key], partial(stored.raw, key))
            elif stored.is_converted(names[0]):
                tensors[key] = Promise(about[key][0], dtype_of(key, own[0]), partial(part, names, key))
            else:
                tensors[key] = weights[own[0]]._replace(dtype=dtype_of(key, own[0]))
    return tensors, covered
