"""torch_xla's own activation checkpointing, for the strategies that trace at every step."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch_xla.utils.checkpoint import checkpoint

from xlatune.backends.xla.layers import shared_kv
from xlatune.model.moe.routers import Routers
from xlatune.patches.torch_private import pytree


def checkpoint_part(
    part: nn.Module, routers: Routers, replaying: Callable[[], AbstractContextManager[Any]] = nullcontext
) -> None:
    """It follows gradients only through plain arguments and results, so shared KV and routers' logits become such.

    `replaying` is called before the first pass, and what it gives is entered for the second.
    """
    own = part.forward

    def forward(_: nn.Module, *args: Any, **kwargs: Any) -> Any:
        leaves, arguments = pytree.tree_flatten(shared_kv.opened((args, kwargs)))
        if not any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves):
            return own(*args, **kwargs)
        again = replaying()
        results: list[Any] = []  # their structure

        def flat(_: nn.Module, *leaves: Any) -> tuple[Any, ...]:
            args, kwargs = shared_kv.closed(pytree.tree_unflatten(leaves, arguments))
            stored = shared_kv.watching((args, kwargs))
            with again if results else nullcontext():
                outputs, tree = pytree.tree_flatten((own(*args, **kwargs), routers.take(part), stored()))
            results.append(tree)
            return tuple(outputs)

        # As a method of `part`, whose weights then pass the barrier too.
        output, routed, stored = pytree.tree_unflatten(checkpoint(MethodType(flat, part), *leaves), results[0])
        for shared, entries in zip(shared_kv.among((args, kwargs)), stored, strict=True):
            shared.update(entries)
        routers.give(routed)
        return output

    part.forward = MethodType(forward, part)  # the FSDP wrappers take only a method
