"""Find out how a model may be run, by trying its own code before any weight is fetched.

The model is built from its config, whole. Its weights are views of a little noise, and its large
matmuls are taken at a low rank, so that a 70B model costs a second and no memory.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from transformers.utils import logging

from xlatune.data.collate import Arrays, BatchShape, Sequences, collate
from xlatune.data.images.budget import Budget
from xlatune.data.images.processing import Processing
from xlatune.data.tokenize import ModelLimits
from xlatune.data.types import Example
from xlatune.errors import UserError, first_line
from xlatune.model.attention import packed as attention
from xlatune.model.attention.packed import Rule
from xlatune.model.checks.vision import vision_of
from xlatune.model.forward import Batch, Call, Capabilities, Forward, LanguageModel, plain_arguments
from xlatune.model.linear_attention import hybrids
from xlatune.model.linear_attention.recurrence import Recurrence, State
from xlatune.model.loading.empty import empty_model, has_tower
from xlatune.model.loading.files import ModelFiles
from xlatune.model.moe import experts
from xlatune.model.ops import WholeLogitsOps
from xlatune.patches.torch_private import parameters_of
from xlatune.utils.console import warn

_LENGTHS = (9, 14)  # of the two examples
_TOLERANCE = 5e-4  # of a token's mean loss. A leak between examples gives a hundred times as much
_RANK, _LARGE = 16, 2**18
_UNPROBED = "it could not be probed"


def limits_of(files: ModelFiles) -> ModelLimits:
    model = empty_model(files, torch.float32)
    config = model.config.get_text_config()
    # Rotary positions and ALiBi go on past the trained length; a table of positions does not.
    tables = sum(isinstance(module, nn.Embedding) for module in model.modules())
    has_table = tables > 1 and not getattr(config, "rope_parameters", None)
    positions = getattr(config, "max_position_embeddings", None) if has_table else None
    stops = files.generation_config(model.config).eos_token_id
    stops = tuple(stops) if isinstance(stops, list) else () if stops is None else (stops,)
    vision_config = _VisionConfig(files) if has_tower(files.config()) else None
    return ModelLimits(
        capabilities_of(files).why_unpacked, positions, config.vocab_size, stops, vision_config=vision_config
    )


class _VisionConfig(NamedTuple):
    files: ModelFiles

    @property
    def processing(self) -> Processing:
        return self.files.processing

    def collate(self, sequences: Sequences, length: int, budget: Budget) -> Arrays:
        vision = capabilities_of(self.files).vision
        assert vision
        return vision.collate(sequences, length, budget)


def capabilities_of(files: ModelFiles) -> Capabilities:
    if files.capabilities is None:
        mixtures: dict[Tensor, experts.Mixture] = {}
        with noise_model(files, mixtures) as model:
            found = _try(model)._replace(mixtures=tuple(mixtures.values()))
            if files.has_vision:
                with noise_model(files, {}) as own:
                    vision = vision_of(own, model, found, files.processing)
                found = found._replace(vision=vision)
        files.capabilities = found
    return files.capabilities


@contextmanager
def noise_model(files: ModelFiles, mixtures: dict[Tensor, experts.Mixture]) -> Iterator[Any]:
    """`mixtures` gets the sizes of the experts that are then run."""
    with _quietly(), torch.random.fork_rng([]), _LowRank():
        model = _with_noise(empty_model(files.without_head(), torch.float32))
        experts.use_kernel(model, partial(_blind, mixtures))
        config = model.config.get_text_config()
        if isinstance(getattr(config, "sliding_window", None), int):
            config.sliding_window = min(config.sliding_window, 5)  # so that short examples meet it
        yield model


def plain_words(model: Any) -> list[int]:
    config = model.config.get_text_config()
    special = [getattr(config, f"{kind}_token_id", None) for kind in ("pad", "bos", "mask")]
    return [word for word in range(min(config.vocab_size, 100)) if word not in special]


def _blind(
    seen: dict[Tensor, experts.Mixture], layer: experts.Experts, hidden: Tensor, chosen: Tensor, shares: Tensor
) -> Tensor:
    """Rounding can tip a close choice between two experts, so in the probe they are all the same."""
    (count, width, up), inner = layer.up.weight.matrices().shape, layer.down.weight.matrices().shape[1]
    seen[layer.up.weight.parts[0]] = experts.Mixture(count, chosen.shape[1], width, up, inner)
    return hidden.tanh() * shares.sum(-1, keepdim=True)


class _Noting(WholeLogitsOps, Recurrence):
    """Notes the sizes that the layers call it with."""

    def __init__(self) -> None:
        super().__init__(self._attend)
        self.recurrence, self.chunk = self, 16
        self.heads: list[attention.Heads] = []
        self.sizes: list[State] = []

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Tensor, rule: Rule, sinks: Tensor | None = None
    ) -> Tensor:
        sizes = query.shape[1], key.shape[1], query.shape[3], value.shape[3]
        self.heads.append(attention.Heads(*sizes, rule.softcap, bool(rule.window), sinks is not None))
        return attention.plain(query, key, value, segments, rule, sinks)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Tensor:
        self.sizes.append(State(value.shape[2], key.shape[3], value.shape[3]))
        return super().__call__(query, key, value, *others)


def _try(model: Any) -> Capabilities:
    name, words = type(model).__name__, plain_words(model)
    first, second, other = (torch.tensor(np.random.RandomState(n).choice(words, n)) for n in (*_LENGTHS, 7))

    def own(tokens: Tensor, **options: Any) -> Any:
        return model(**plain_arguments(model, tokens[None]) | options)

    try:
        with torch.no_grad():
            logits = [own(tokens).logits[0].float() for tokens in (first, second)]
            followed = own(torch.cat([second, other])).logits[0, : len(second)].float()
    except Exception as error:
        if not torch.cuda.is_available():
            raise UserError(f"{name} does not run on text alone here: {first_line(error)}") from None
        warn(f"{name} cannot be probed on a CPU ({first_line(error)}), so it trains unpacked, with whole logits.")
        return Capabilities(_UNPROBED, _UNPROBED, _UNPROBED)
    if not (followed - logits[1]).abs().max() <= 1e-3 * logits[1].abs().max():
        raise UserError(
            f"In {name}, a token's prediction depends on what follows it, so it cannot learn to predict the next one. "
            "For a model of BERT's kind, set is_decoder in its config."
        )
    losses = [F.cross_entropy(z[:-1], tokens[1:]).item() for z, tokens in zip(logits, (first, second), strict=True)]

    def fault(capabilities: Capabilities, sequences: Sequence[Sequence[Tensor]], wrong: str) -> str | None:
        """Each example's loss by our way, against that of the model's own logits."""
        try:
            with torch.no_grad():
                ours = [_loss(model, capabilities, sequences, tokens) for tokens in (first, second)]
        except Exception as error:
            return wrong if isinstance(error, UserError) else f"{wrong} ({first_line(error).rstrip('.')})"
        return None if all(abs(a - b) <= _TOLERANCE for a, b in zip(ours, losses, strict=True)) else wrong

    capabilities = Capabilities(why_unpacked=_UNPROBED)
    capabilities = capabilities._replace(
        why_whole_logits=fault(capabilities, [[first], [second]], "it forms its logits in its own way")
    )
    if capabilities.why_whole_logits and (
        why := fault(capabilities, [[first], [second]], "its loss changes with the sequences beside it")
    ):
        raise UserError(f"xlatune cannot train {name}: {why}.")
    capabilities = capabilities._replace(why_no_router_loss=_router_fault(model, capabilities, second, own))
    is_hybrid = hybrids.prepare(model)
    if why := attention.why_unpacked(model, is_hybrid):
        return capabilities._replace(why_unpacked=why)
    model.set_attn_implementation(attention.NAME)
    packed = capabilities._replace(why_unpacked=None, is_hybrid=is_hybrid)
    if why := fault(packed, [[first, second]], "examples in one sequence do not keep their losses"):
        return capabilities._replace(why_unpacked=why)
    noted = _Noting()
    loss = _loss(model, packed, [[first, second]], second, ops=noted)
    # Noise may decay a state so fast that a leak is slight. Where there is none, not one bit changes.
    if is_hybrid and loss != _loss(model, packed, [[first.flip(0), second]], second, ops=_Noting()):
        return capabilities._replace(why_unpacked="its state passes from one example to the next")
    return packed._replace(heads=tuple(noted.heads), states=tuple(noted.sizes))


def _router_fault(model: Any, capabilities: Capabilities, tokens: Tensor, own: Callable[..., Any]) -> str | None:
    if not hasattr(model.config.get_text_config(), "output_router_logits"):
        return "it is no mixture of experts with one"
    try:
        with torch.no_grad():
            wanted = float(own(tokens, output_router_logits=True).aux_loss)
        found = _loss(model, capabilities, [[tokens]], tokens, router_weight=1.0) - _loss(
            model, capabilities, [[tokens]], tokens
        )
    except Exception as error:
        return f"it gives none ({first_line(error).rstrip('.')})"
    return None if math.isclose(found, wanted, rel_tol=0.02) else "its own is of another form"


def _loss(
    model: Any,
    capabilities: Capabilities,
    sequences: Sequence[Sequence[Tensor]],
    trained: Tensor,
    router_weight: float = 0,
    ops: WholeLogitsOps | None = None,
) -> float:
    """The mean loss of the example `trained`, among those of `sequences`."""

    def summed(forward: Forward, batch: Batch) -> Tensor:
        return forward.with_router_loss(forward.cross_entropy(forward.hidden(batch), batch), batch)

    length = sum(_LENGTHS) + 3
    marked = [[Example(ids.numpy(), np.full(len(ids), ids is trained)) for ids in examples] for examples in sequences]
    arrays = collate(marked, BatchShape(length, length, length, len(sequences)))
    batch = {name: torch.from_numpy(array) for name, array in arrays.items()}
    with torch.set_grad_enabled(bool(router_weight)):
        total = LanguageModel(model, capabilities, (), router_weight)(Call(summed, batch, ops or _Noting()))
    return total.item() / (len(trained) - 1)


def _with_noise(model: Any) -> Any:
    generator, made = torch.Generator().manual_seed(0), {}
    for module in model.modules():
        for name, empty in parameters_of(module).items():
            if empty is not None:
                if empty not in made:
                    made[empty] = nn.Parameter(_noise(empty, name, isinstance(module, nn.Embedding), generator), False)
                parameters_of(module)[name] = made[empty]
    return model.eval()


def _noise(empty: Tensor, name: str, is_table: bool, generator: torch.Generator) -> Tensor:
    if not empty.is_floating_point():
        return torch.zeros(empty.shape, dtype=empty.dtype)
    if empty.dim() < 2:
        return 0.2 * torch.randn(empty.shape, generator=generator) + ("bias" not in name)
    noise = torch.randn(sum(empty.shape), generator=generator) / math.sqrt(empty.shape[-1]) * (1 + is_table)
    view = noise.as_strided(empty.shape, [1] * empty.dim())
    return view.contiguous() if view.numel() <= _LARGE else view


class _LowRank(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_linear = func is F.linear and len(args) > 1 and args[1].dim() == 2
        if is_linear and args[1].numel() > _LARGE and args[1].stride(0) == 1:
            input, weight = args[:2]
            narrow = F.linear(input, weight[-_RANK:]) * math.sqrt(weight.shape[1] / _RANK)
            return F.linear(narrow[..., : weight.shape[1]], weight[:, : narrow.shape[-1]], *args[2:], **kwargs or {})
        return func(*args, **kwargs or {})


@contextmanager
def _quietly() -> Iterator[None]:
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(level)
