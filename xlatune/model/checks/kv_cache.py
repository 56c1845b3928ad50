"""Find out what a model's cache holds, and whether its logits with that cache are its own. It takes no weights."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xlatune.errors import first_line
from xlatune.model.attention import packed as attention
from xlatune.model.attention.kv_cache import Cache, Kind, Slot, left_padded, write_in_place
from xlatune.model.checks.capabilities import capabilities_of, limits_of, noise_model, plain_words
from xlatune.model.forward import Call, Capabilities, LanguageModel, next_token, plain_arguments
from xlatune.model.linear_attention import hybrids
from xlatune.model.loading.empty import find_layers, steady_positions
from xlatune.model.loading.files import ModelFiles
from xlatune.model.ops import DeviceOps
from xlatune.model.vision.traits import Vision

_CHUNK, _PADDED, _PROMPT, _TOTAL = 4, 8, 7, 10


class Caching(NamedTuple):
    why_not: str | None
    slots: tuple[Slot, ...]
    positions: int | None  # the most tokens in a prompt and its answer, if there is a limit
    vision: Vision | None = None


def caching_of(files: ModelFiles) -> Caching:
    capabilities, positions = capabilities_of(files), limits_of(files).positions
    if capabilities.why_unpacked:
        return Caching(capabilities.why_unpacked, (), positions)
    with noise_model(files, {}) as model, torch.no_grad():
        try:
            slots = _slots_if_right(model, capabilities)
        except Exception as error:  # the model's own code runs
            return Caching(f"it does not run on one token at a time ({first_line(error).rstrip('.')})", (), positions)
    if slots is None:
        return Caching("its logits change when it reads a few tokens at a time", (), positions)
    # Past that, keys in the cache would have been turned by other frequencies.
    steady = (steady_positions(module) for module in model.modules())
    return Caching(None, slots, min(filter(None, (positions, *steady)), default=None), capabilities.vision)


class _Discovering(Cache):
    """Makes each slot when it is first asked for."""

    def __init__(self) -> None:
        super().__init__((), torch.tensor(0, dtype=torch.int32))
        self.layer: int | None = None
        self.slots: list[Slot] = []
        self.made: list[Tensor] = []

    def _next(self, kind: Kind, sizes: tuple[int, ...]) -> Tensor:
        if self.layer is None:
            raise ValueError("it mixes tokens outside its layers")
        self.slots.append(Slot(kind, sizes, self.layer))
        self.made.append(torch.zeros(self.slots[-1].shape(1, _PADDED + _TOTAL)))
        return self.made[-1]


def _slots_if_right(model: Any, capabilities: Capabilities) -> tuple[Slot, ...] | None:
    tokens = torch.tensor(plain_words(model)[::-1][:_TOTAL])
    wanted = model(**plain_arguments(model, tokens[None])).logits[0, _PROMPT - 1 :].float()
    hybrids.prepare(model)
    model.set_attn_implementation(attention.NAME)
    first = _Discovering()
    for number, layer in enumerate(find_layers(model)):
        layer.register_forward_pre_hook(partial(_note_layer, first, number))
        layer.register_forward_hook(partial(_note_layer, first, None))
    ours, ops = LanguageModel(model, capabilities).eval(), DeviceOps(attention.plain)
    batch, found = left_padded([tokens.tolist()], _PADDED + _TOTAL - _PROMPT), []
    edges = [*range(0, _PADDED, _CHUNK), *range(_PADDED, _PADDED + _TOTAL - _PROMPT + 1)]
    for start, end in zip(edges, edges[1:], strict=False):
        cache = Cache(first.made, torch.tensor(start, dtype=torch.int32)) if start else first
        part = {name: tensor[:, start:end] for name, tensor in batch.items()}
        found.append(ours(Call(partial(next_token, cache), part, ops))["logits"][0])
        write_in_place(first.made, first.slots, cache)
    error = (torch.stack(found[-len(wanted) :]) - wanted).abs().max()
    return tuple(first.slots) if error <= 1e-3 * wanted.abs().max() else None


def _note_layer(cache: _Discovering, number: int | None, *_: Any) -> None:
    cache.layer = number
