"""Find out what a model's cache holds, and whether its logits with that cache are its own. It takes no weights."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xlatune.errors import first_line
from xlatune.model.attention import packed as attention
from xlatune.model.attention.kv_cache import BLOCK, Cache, CacheShape, Held, Kind, Slot, written
from xlatune.model.checks.capabilities import capabilities_of, limits_of, noise_model, plain_words
from xlatune.model.forward import Batch, Call, Capabilities, Forward, LanguageModel, plain_arguments
from xlatune.model.linear_attention import hybrids
from xlatune.model.loading.empty import find_layers, steady_positions
from xlatune.model.loading.files import ModelFiles
from xlatune.model.ops import DeviceOps
from xlatune.model.vision.traits import Vision

_TOTAL = 10
_PARTS = ((4, 4), (2, 4), (1, 1), (1, 1), (1, 1), (1, 1))  # the tokens of each, and its length with padding


class Caching(NamedTuple):
    why_not: str | None
    slots: tuple[Slot, ...]
    positions: int | None  # the most tokens in a prompt and its answer, if there is a limit
    vision: Vision | None = None
    heads: int = 0  # of queries, in the widest layer
    vocabulary: int = 0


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
    positions, config = min(filter(None, (positions, *steady)), default=None), files.config().get_text_config()
    # The noise model has a shorter window.
    windows = {getattr(model.config.get_text_config(), "sliding_window", 0): getattr(config, "sliding_window", None)}
    slots = tuple(slot._replace(window=slot.window and windows.get(slot.window, slot.window)) for slot in slots)
    heads = max((heads.queries for heads in capabilities.heads), default=0)
    return Caching(None, slots, positions, capabilities.vision, heads, config.vocab_size)


class _Discovering(Cache):
    """Makes each slot when it is first asked for."""

    def __init__(self) -> None:
        super().__init__(CacheShape((), 1, BLOCK, 0), (), torch.zeros(1, dtype=torch.int32))
        self.layer: int | None = None
        self.slots: list[Slot] = []

    def _next(self, kind: Kind, sizes: tuple[int, ...], window: int | None = None) -> Held:
        if self.layer is None:
            raise ValueError("it mixes tokens outside its layers")
        self.slots.append(Slot(kind, sizes, self.layer, window))
        self.held.append(Held(torch.zeros(self.slots[-1].shape(1, BLOCK))))
        self._hidden[window] = self._hidden_from(window)
        return self.held[-1]


def _slots_if_right(model: Any, capabilities: Capabilities) -> tuple[Slot, ...] | None:
    tokens = torch.tensor(plain_words(model)[::-1][:_TOTAL])
    wanted = model(**plain_arguments(model, tokens[None])).logits[0].float()
    hybrids.prepare(model)
    model.set_attn_implementation(attention.NAME)
    cache: Cache
    cache = first = _Discovering()
    for number, layer in enumerate(find_layers(model)):
        layer.register_forward_pre_hook(partial(_note_layer, first, number))
        layer.register_forward_hook(partial(_note_layer, first, None))
    ours, ops, found = LanguageModel(model, capabilities).eval(), DeviceOps(attention.plain), []
    for count, length in _PARTS:
        places = (cache.filled + torch.arange(length, dtype=torch.int32))[None]
        batch = {"tokens": tokens[places], "positions": places, "segments": (places < cache.filled + count).int()}
        logits = ours(Call(partial(_following, cache), batch, ops))
        found += [logits] * (length == 1)
        held = [
            Held(written(old.tensor, new, cache.filled, torch.tensor([count])) if slot.kind == "by_token" else new)
            for slot, old, new in zip(first.slots, cache.held, cache.updates, strict=True)
        ]
        cache = Cache(CacheShape(tuple(first.slots), 1, BLOCK, 0), held, cache.filled + count)
    wanted = wanted[-len(found) :]
    return tuple(first.slots) if (torch.cat(found) - wanted).abs().max() <= 1e-3 * wanted.abs().max() else None


def _following(cache: Cache, model: Forward, batch: Batch) -> Tensor:
    return model.following(model.hidden(batch, cache))


def _note_layer(cache: _Discovering, number: int | None, *_: Any) -> None:
    cache.layer = number
