"""Find out how a model takes images, by watching its own pass, and hold ours to that. It takes no weights."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from xlatune.data.collate import BatchShape, collate
from xlatune.data.images.budget import Budget
from xlatune.data.images.loading import load
from xlatune.data.images.processing import Processing
from xlatune.data.types import Example
from xlatune.errors import UserError, first_line
from xlatune.model.attention import packed as attention
from xlatune.model.forward import Call, Capabilities, Forward, LanguageModel
from xlatune.model.loading.empty import find_layers, other_parts
from xlatune.model.ops import DeviceOps
from xlatune.model.vision import attention as tower_attention
from xlatune.model.vision.forward import tower_of
from xlatune.model.vision.traits import GRID, PIXELS, Ahead, GridFunction, Vision
from xlatune.patches.transformers_private import functions_wrapped
from xlatune.utils.patching import replaced

_SIZES = (200, 48), (40, 170)  # narrow, so that they make few tiles
_TOLERANCE = 1e-3  # of the largest value


class _Unlike(Exception):
    pass


def vision_of(own: Any, ours: Any, capabilities: Capabilities, processing: Processing) -> Vision:
    """The two models have the same noise for weights. `ours` runs with our attention."""
    try:
        if capabilities.why_unpacked or capabilities.why_whole_logits:
            raise _Unlike(capabilities.why_unpacked or capabilities.why_whole_logits)
        with torch.no_grad():
            return _try(own, ours, capabilities, processing)
    except Exception as error:  # the model's own code runs
        unfixed = f"its tower does not run in fixed shapes ({first_line(error)})"
        cause = str(error) if isinstance(error, _Unlike) else unfixed
        raise UserError(
            f"xlatune cannot show images to {type(own).__name__}: {cause}. To train on the text alone, set "
            "ignore_images=true."
        ) from None


def _try(own: Any, ours: Any, capabilities: Capabilities, processing: Processing) -> Vision:
    draws = np.random.RandomState(0)
    images = [Image.fromarray(draws.randint(256, size=(height, width, 3), dtype=np.uint8)) for width, height in _SIZES]
    text = f"It is\n{processing.mark}and {processing.mark}\nto see"
    loaded = [load(image, None, False) for image in images]
    inputs, example = processing.inputs(images, text), processing.example(text, loaded)
    if inputs["input_ids"][0].tolist() != example.tokens.tolist():
        raise _Unlike("its processor writes other tokens for an image among text than for one alone")
    for model in (own, ours):
        _shorten(tower_of(model))
    with suppress(ValueError):  # eager attention would hold gigabytes of scores
        tower_of(own).set_attn_implementation("sdpa")
    tower_attention.use_in(tower_of(ours))
    with (
        _watching(own) as seen,
        replaced(own.get_output_embeddings(), "forward", lambda hidden: seen.setdefault("hidden", hidden).clone()),
    ):
        own(**inputs, use_cache=False)
    vision, ops = _traits(own, processing, inputs, seen), _Noting()
    # Behind other examples, and in a second sequence.
    plain = Example(example.tokens[:2], example.loss_mask[:2])
    sequences = [[processing.example(f"A {processing.mark}", loaded[1:]), plain], [plain, example]]
    length = len(example.tokens) + len(plain.tokens) + 3
    budget = Budget.of(sequences, replace(vision, ahead="all"))
    arrays = collate(sequences, BatchShape(length, length, length, 2, images=budget))
    batch, wanted = {name: torch.from_numpy(array) for name, array in arrays.items()}, seen["hidden"][0]
    tower, first = ours.base_model.get_image_features, dict[str, Any]()
    once = cache(lambda: tower(**first))

    def error(ahead: Ahead) -> float:
        model = LanguageModel(ours, capabilities._replace(vision=replace(vision, ahead=ahead))).eval()
        with replaced(ours.base_model, "get_image_features", lambda **given: first.update(given) or once()):
            hidden = model(Call(Forward.hidden, batch, ops))[1, len(plain.tokens) :][: len(wanted)]
        return float((hidden - wanted).abs().max() / wanted.abs().max())

    kinds: tuple[Ahead, ...] = ("none", "all", "windowed")
    errors: dict[Ahead, float] = {}
    for ahead in kinds:
        errors[ahead] = error(ahead)
        if errors[ahead] <= _TOLERANCE / 20:  # a pass takes seconds
            break
    ahead = min(errors, key=errors.__getitem__)
    if not errors[ahead] <= _TOLERANCE:
        raise _Unlike("packed examples with images do not give what each gives by itself")
    return replace(
        vision, ahead=ahead, heads=tuple(ops.heads), tokens_per_patch=ops.tokens // (2 * vision.patches(budget))
    )


def _shorten(tower: nn.Module) -> None:
    """Its first layer and its last may attend differently. The others only take time."""
    for layer in find_layers(tower)[1:-1]:
        layer.forward = lambda hidden, *_, **__: hidden


@contextmanager
def _watching(model: Any) -> Iterator[dict[str, Any]]:
    """Notes the modules that run, what the tower calls on its grids, and the rows that its embeddings are asked for."""
    tower = tower_of(model)
    seen: dict[str, Any] = {"ran": set(), "grid_functions": {}, "rows": {}}
    names = [name for name in vars(sys.modules[type(tower).__module__]) if name.startswith("get_vision_")]

    def noting(name: str, function: Callable[..., Any], grids: Tensor, *args: Any, **kwargs: Any) -> Any:
        result, kwargs = function(grids, *args, **kwargs), kwargs | {"kwargs": None}
        outputs = len(result) if isinstance(result, tuple) else None
        seen["grid_functions"][name] = GridFunction(lambda grids: function(grids, *args, **kwargs), outputs)
        return result

    def ran(path: str, module: nn.Module, args: Any) -> None:
        seen["ran"].add(path)
        if isinstance(module, nn.Embedding) and module in set(tower.modules()):
            seen["rows"][path] = args[0]

    with functions_wrapped([tower], names, lambda *function: partial(noting, *function)), ExitStack() as undo:
        for path, module in model.named_modules():
            undo.enter_context(module.register_forward_pre_hook(partial(ran, path)))
        yield seen


def _traits(model: Any, processing: Processing, inputs: dict[str, Tensor], seen: dict[str, Any]) -> Vision:
    tower, inner, token = tower_of(model), model.base_model, model.config.image_token_id
    is_by_example, has_grids = inputs[PIXELS].dim() == 5, GRID in inputs
    taken = inputs.keys() & inspect.signature(inner.get_image_features).parameters.keys() - {GRID}
    # The processor pads tiles only to those of other images, so a mask of them hides nothing.
    given = {
        name: inputs[name][0] if is_by_example else inputs[name]
        for name in sorted(taken)
        if "mask" not in name or not inputs[name].all()
    }
    patches = len(given[PIXELS])
    if uneven := [name for name, array in given.items() if len(array) != patches or name.endswith(("sizes", "shapes"))]:
        raise _Unlike(f"the shape of its tower's work follows {uneven[0]}")
    if has_grids and not seen["grid_functions"]:
        raise _Unlike("this version of transformers reads its grids inside the tower. Upgrade it")
    per_patch = Fraction(int((inputs["input_ids"] == token).sum()), patches)
    if pooling := getattr(tower.config, "pooling_kernel_size", None):  # each image is padded to one count of patches
        per_patch = Fraction(given[PIXELS].shape[1] // pooling**2)
    (path,) = (path for path, module in model.named_modules() if module is tower)
    children = [f"{path}.{name}" for name, _ in tower.named_children()]
    mergers = [child for child in children if "merger" in child]
    beside = [part for part in other_parts(model) if part in seen["ran"] and part != path]
    return Vision(
        processing,
        token,
        {name: (tuple(array.shape[1:]), array.dtype) for name, array in given.items()},
        is_by_example,
        per_patch,
        tuple(child for child in children if child not in mergers) if mergers else (path,),
        (*mergers, *beside),
        seen["grid_functions"] if has_grids else {},
        {name: rows[:1].clone() for name, rows in seen["rows"].items() if given.keys() == {PIXELS} and not has_grids},
        getattr(inner, "get_rope_index", None) if has_grids else None,
    )


class _Noting(DeviceOps):
    """Notes the sizes of the tower's attention."""

    def __init__(self) -> None:
        super().__init__(attention.plain)
        self.heads: list[attention.Heads] = []
        self.tokens = 0

    def kernel_for(self, segments: Tensor) -> attention.Kernel:
        return self._attend

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Tensor, rule: attention.Rule, sinks: Any = None
    ) -> Tensor:
        sizes = query.shape[1], key.shape[1], query.shape[3], value.shape[3]
        self.heads.append(attention.Heads(*sizes, None, bool(rule.window), is_causal=False))
        self.tokens = segments.numel()
        mask = attention.visible(segments, rule.window, rule.ahead)[:, None]
        return F.scaled_dot_product_attention(query, key, value, mask, scale=rule.scale, enable_gqa=True).transpose(
            1, 2
        )
