"""Mixtures of experts: a form of them with static shapes, and their routers' balancing loss."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from xlatune.model import transformers_private

STATIC = "xlatune_static"


def _every_expert(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Each token passes every expert, weighted by 0 where it was not sent. No shape depends on the routing."""

    def matrices(name: str) -> Tensor:
        return getattr(experts, name).mT if experts.is_transposed else getattr(experts, name)

    first = "gate_up_proj" if experts.has_gate else "up_proj"
    up, down = matrices(first), matrices("down_proj")
    shares = (_one_hot(chosen, len(up)) * weights[..., None]).sum(1).to(hidden.dtype)
    inner = F.linear(
        hidden, up.flatten(0, 1), getattr(experts, f"{first}_bias").flatten() if experts.has_bias else None
    )
    inner = (transformers_private.gate_of(experts) if experts.has_gate else experts.act_fn)(inner.view(-1, up.shape[1]))
    inner = inner.view(len(hidden), len(up), -1) * shares[..., None]
    output = inner.flatten(1) @ down.mT.flatten(0, 1)
    return output + shares @ experts.down_proj_bias if experts.has_bias else output


def _one_hot(chosen: Tensor, count: int) -> Tensor:
    return (chosen[..., None] == torch.arange(count, device=chosen.device)).float()


ALL_EXPERTS_FUNCTIONS.register(STATIC, _every_expert)


def expert_modules(model: nn.Module) -> list[Any]:
    """Those that go through transformers' experts interface."""
    return [module for module in model.modules() if hasattr(module, "has_gate") and hasattr(module, "is_transposed")]


def use_experts(model: nn.Module, name: str) -> None:
    for experts in expert_modules(model):
        if not getattr(experts, "has_post_expert_norm", False):
            transformers_private.set_experts_implementation(experts.config, name)


class Routers:
    """Collects the logits that the routers give in one forward pass."""

    def __init__(self, model: Any, coefficient: float) -> None:
        self.coefficient, config = coefficient, model.config.get_text_config()
        self._top = getattr(config, "num_experts_per_tok", None) or getattr(config, "moe_k", 0)
        self._indexes = dict(_recorded(model)) if coefficient else {}
        self._given: list[Tensor] = []
        for router in self._indexes:
            router.register_forward_hook(self._note)

    def __bool__(self) -> bool:
        return bool(self._indexes and self._top)

    def _note(self, router: nn.Module, args: Any, output: Any) -> None:
        # On the module, since a compiled layer would be compiled again for each length of a list.
        router.routed = output if isinstance(output, Tensor) else output[self._indexes[router]]

    def take(self, module: nn.Module) -> list[Tensor]:
        """From the routers in `module`, for a backend that has to bring them out of a layer itself."""
        return [vars(part).pop("routed") for part in module.modules() if "routed" in vars(part)] if self else []

    def clear(self, model: nn.Module) -> None:
        """Forget the logits of an earlier forward pass, or of its recomputation."""
        self.take(model)
        self._given = []

    def give(self, logits: Sequence[Tensor]) -> None:
        self._given += logits

    def loss(self, model: nn.Module, shares: Tensor, sum_by_example: Callable[[Tensor], Tensor]) -> Tensor:
        """transformers' balancing loss of each example alone, times its count of trained tokens, summed.

        Taken over a whole micro-batch, it would depend on how a step is split over devices.
        """
        layers, self._given = [*self._given, *self.take(model)], []
        count = layers[0].shape[-1]
        chances = [logits.float().softmax(-1).reshape(*shares.shape, count) for logits in layers]
        sent = sum_by_example(sum(_one_hot(chance.topk(self._top).indices, count).sum(-2) for chance in chances))  # type: ignore[arg-type]
        load = sent * self._top / sent.sum(-1, keepdim=True)
        return self.coefficient * count / len(layers) * (shares[..., None] * load * sum(chances)).sum()


def _recorded(model: nn.Module) -> Iterator[tuple[nn.Module, int]]:
    """The modules that the model itself names as its routers, and where in their output the logits are."""
    for owner in model.modules():
        for recorder in transformers_private.router_recorders(owner):
            kind: Any = getattr(recorder, "target_class", recorder)
            layer = getattr(recorder, "layer_name", None)
            for path, module in owner.named_modules() if isinstance(kind, type) else ():
                if isinstance(module, kind) and (not layer or f".{layer.strip('.')}." in f".{path}."):
                    yield module, getattr(recorder, "index", 1)
