"""Torch functions that are traced differently for XLA, in any model and with no change to it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch_xla.core.xla_model as xm
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from xlatune.backends.xla.lowering import int8
from xlatune.backends.xla.lowering.matmul import einsum
from xlatune.backends.xla.spmd.sharding import ALL_TOKENS, BATCH, PARTS, TOKENS, Sharding, Spec
from xlatune.backends.xla.spmd.tensor_plan import ParallelStyle
from xlatune.utils.seeds import derive_seed

_WIDE = 512  # outputs; an adapter's narrow half has fewer
_MOST_EXPERTS, _MOST_CHOSEN = 1024, 16


class Rewrites(TorchFunctionMode):
    def __init__(
        self,
        sharding: Sharding,
        dropout_seeds: Tensor,
        styles: Mapping[nn.Module, ParallelStyle] | None = None,
        in_int8: Collection[nn.Module] = (),
        in_tower: Collection[nn.Module] = (),
    ) -> None:
        super().__init__()
        self._in_int8, self._in_tower = in_int8, in_tower
        self._sharding, self._dropout_seeds, self._styles = sharding, dropout_seeds, styles or {}
        self._style: ParallelStyle | None = None  # of the linear layer in progress
        self._rounds = False  # that layer's factors, to int8
        self._sees = False  # that layer is a vision tower's
        self._settled: tuple[Any, Any] = None, None  # the last wide matmul's input, and the same behind a barrier
        self._layer: int | Tensor = -1
        self._dropouts = 0  # so far in that layer
        self._places: dict[Tensor, tuple[Spec, str]] = {}  # of the weights that stay in place while generating
        self._of_base: Spec = {}  # the last of them that was no adapter's
        self._adapted: tuple[Tensor, Tensor, Tensor] | None = None  # an adapter's output, with its two factors

    def note_place(self, weight: Tensor, spec: Spec, path: str) -> Tensor:
        self._places[weight] = spec, path
        return weight

    @contextmanager
    def in_layer(self, number: int | Tensor, dropouts: int = 0) -> Iterator[None]:
        """A layer draws the same masks whether it is recomputed, in a scan or neither."""
        before = self._layer, self._dropouts
        self._layer, self._dropouts, self._settled = number, dropouts, (None, None)
        yield
        self._layer, self._dropouts = before

    def from_here(self) -> AbstractContextManager[None]:
        """To be entered later, around running again what follows now."""

        @contextmanager
        def again(number: int | Tensor, dropouts: int) -> Iterator[None]:
            with self, self.in_layer(number, dropouts):
                yield

        return again(self._layer, self._dropouts)

    @contextmanager
    def following_linears(self) -> Iterator[None]:
        notes: list[tuple[nn.Module, str, object]] = [(module, "_style", s) for module, s in self._styles.items()]
        notes += [(module, "_rounds", True) for module in self._in_int8]
        notes += [(module, "_sees", True) for module in self._in_tower]
        with ExitStack() as hooks:
            for module, name, value in notes:
                hooks.enter_context(module.register_forward_pre_hook(partial(self._note, name, value)))
                hooks.enter_context(module.register_forward_hook(partial(self._note, name, getattr(self, name))))
            yield

    def _note(self, name: str, value: object, *_: Any) -> None:
        setattr(self, name, value)

    def spec_after(self, module: nn.Module, output: Tensor) -> Spec:
        return self._spec(output, self._styles.get(module), is_output=True)

    def _spec(self, tensor: Tensor, style: ParallelStyle | None, is_output: bool) -> Spec:
        batch_size = len(self._dropout_seeds)
        if tensor.dim() < 3 or len(tensor) not in (batch_size, batch_size * self._sharding.mesh.context):
            return PARTS  # sequences and tokens in one dimension
        spec = TOKENS if len(tensor) == batch_size else PARTS
        is_split = style == ParallelStyle(is_output, tensor.shape[-1])
        return {**spec, tensor.dim() - 1: ("tensor",)} if is_split else spec

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        replacements: dict[Any, Callable[..., Any]] = {F.linear: self._linear, F.dropout: self._dropout}
        replacements |= {torch.topk: _topk, Tensor.topk: _topk, torch.gather: _gather, Tensor.gather: _gather}
        replacements |= {torch.rand_like: self._rand_like, F.layer_norm: _layer_norm}
        if func in (Tensor.mul, Tensor.__mul__) and self._adapted and args[0] is self._adapted[0]:
            return self._scaled(*args)
        return replacements.get(func, func)(*args, **(kwargs or {}))

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """torch's own merges sequences with tokens, which can lose their sharding."""
        batch_size = len(self._dropout_seeds)
        if self._sees:  # its rows are tiles or patches, sequence by sequence
            return self._sharding.constrain(F.linear(self._sharding.constrain(input, BATCH), weight, bias), BATCH)
        if input.dim() != 3 or len(input) not in (batch_size, batch_size * self._sharding.mesh.context):
            return F.linear(input, weight, bias)
        if self._places:
            output = self._where_it_lies(input, weight)
            self._adapted = (output, input, weight) if ".lora_B." in self._places.get(weight, ("", ""))[1] else None
            return output if bias is None else output + bias
        # With both sides constrained, the compiler gathers the weight and leaves activations in place.
        spec = self._spec(input, self._style, is_output=False)
        # The compiler would fuse the work that makes the input into the matmul, and repeat it for each of its tiles.
        if len(weight) >= _WIDE and self._settled[0] is not input:
            self._settled = input, self._sharding.constrain(input.detach(), spec).clone()
            xm.optimization_barrier_([self._settled[1]])
        is_settled = self._settled[0] is input and (len(weight) >= _WIDE or not torch.is_grad_enabled())
        constrained = self._sharding.constrain(input, spec)
        same = self._settled[1] if is_settled else constrained.detach()
        output = _Linear.apply(constrained, weight, same, self._rounds)
        output = self._sharding.constrain(output, self._spec(output, self._style, is_output=True))
        return output if bias is None else output + bias

    def _where_it_lies(self, input: Tensor, weight: Tensor) -> Tensor:
        """As in tensor parallelism: each device has all tokens, and an output stays split until another needs it whole.

        A weight that was expanded from 4 bits lies by its outputs.
        """
        spec, path = self._places.get(weight, ({0: ("fsdp", "expert", "context", "tensor")}, ""))
        if ".lora_A." in path:  # its input lies as its layer wants it, or the compiler would split that and gather it
            input = self._sharding.constrain(input, {**ALL_TOKENS, 2: self._of_base.get(1, ())})
        elif ".lora_B." in path:  # it is thin, and its output is added to its layer's
            weight = self._sharding.constrain(weight, spec := {0: self._of_base.get(0, ())})
        else:
            self._of_base = spec
        input = self._sharding.constrain(input, {**ALL_TOKENS, 2: spec.get(1, ())})
        return self._sharding.constrain(einsum("bsi,oi->bso", input, weight), {**ALL_TOKENS, 2: spec.get(0, ())})

    def _scaled(self, output: Tensor, factor: Any) -> Tensor:
        """An adapter's, on its thin side. Adapters of one width would share the broadcast factor, and so a layout."""
        assert self._adapted
        _, input, weight = self._adapted
        return output * factor if isinstance(factor, Tensor) else self._where_it_lies(input * factor, weight)

    def _dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if not training or p == 0:
            return input
        keep = self._random_bits(input) >= round(p * 2**24)
        return torch.where(keep, input / (1 - p) if p < 1 else input, 0.0)

    def _rand_like(self, input: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return (self._random_bits(input).float() / 2**24).to(dtype or input.dtype)

    def _random_bits(self, input: Tensor) -> Tensor:
        """24 for each value, hashed from its place. XLA's own are made whole on every device."""
        self._dropouts += 1
        batch_size = len(self._dropout_seeds)
        shape = input.shape[1:] if len(input) == batch_size else torch.Size([input.numel() // batch_size])
        places = input.new_zeros((), dtype=torch.int32)
        for size in shape:  # one arange of them all would be a constant of that size in the program
            places = places[..., None] * size + torch.arange(size, device=input.device, dtype=torch.int32)
        seeds = scramble(scramble(self._dropout_seeds ^ (derive_seed(self._dropouts) & 0x7FFFFFFF)) + self._layer)
        bits = scramble(places * _signed(0x9E3779B1) + seeds.view(batch_size, *[1] * len(shape)))
        return (bits & 0xFFFFFF).view(input.shape)


def _layer_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """torch_xla's is a batch norm with a feature for each token, which every device would run on all tokens."""
    dims, exact = tuple(range(-len(normalized_shape), 0)), input.float()
    centred = exact - exact.mean(dims, keepdim=True)
    output = centred * (centred.square().mean(dims, keepdim=True) + eps).rsqrt()
    output = output if weight is None else output * weight.float()
    return (output if bias is None else output + bias.float()).to(input.dtype)


def _is_routing(scores: Tensor, dim: int) -> bool:
    return scores.is_floating_point() and scores.dim() == 2 and dim in (1, -1) and scores.shape[1] <= _MOST_EXPERTS


def _gather(input: Tensor, dim: int, index: Tensor, **options: Any) -> Tensor:
    """A router's, by comparing. Every device would make the gather, and its gradient's scatter, for all tokens."""
    is_few = input.requires_grad or index.shape[-1:] <= (_MOST_CHOSEN,)
    if not (_is_routing(input, dim) and is_few) or len(index) != len(input):
        return torch.gather(input, dim, index, **options)
    experts = torch.arange(input.shape[1], device=input.device, dtype=torch.int32)
    return torch.where(index.int()[..., None] == experts, input[:, None], 0.0).sum(-1)


def _topk(input: Tensor, k: int, dim: int = -1, *more: Any, **options: Any) -> Any:
    if not (_is_routing(input, dim) and input.requires_grad):
        return torch.topk(input, k, dim, *more, **options)
    index = torch.topk(input.detach(), k, dim, *more, **options).indices
    return torch.return_types.topk((_gather(input, dim, index), index))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, same_input: Tensor, rounds: bool) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.rounds = rounds
        return int8.forward(same_input, weight) if rounds else einsum("bsi,oi->bso", same_input, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        input, weight = ctx.saved_tensors
        weight_grad = None
        if ctx.needs_input_grad[1]:
            # XLA on a CPU copies the first factor to transpose it, so the narrower one goes first.
            if input.shape[-1] < grad.shape[-1]:
                weight_grad = einsum("bsi,bso->io", input, grad).T
            else:
                weight_grad = einsum("bso,bsi->oi", grad, input)
        input_grad = int8.backward(grad, weight) if ctx.rounds else einsum("bso,oi->bsi", grad, weight)
        return input_grad, weight_grad, None, None


def scramble(bits: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser on int32, whose shifts need a mask to drop the sign."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ ((bits >> shift) & (2 ** (32 - shift) - 1))) * _signed(factor)
    return bits ^ ((bits >> 16) & 0xFFFF)


def _signed(bits: int) -> int:
    return bits - 2**32 if bits >= 2**31 else bits
