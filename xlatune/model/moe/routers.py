"""The balancing loss of a mixture's routers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from xlatune.patches import transformers_private


class Routers:
    """Collects the logits that the routers give in one forward pass."""

    def __init__(self, model: Any, coefficient: float) -> None:
        self.coefficient, config = coefficient, model.config.get_text_config()
        self._top = getattr(config, "num_experts_per_tok", None) or getattr(config, "moe_k", 0)
        self._routers = dict(_recorded(model)) if coefficient else {}
        self._given: list[Tensor] = []
        for router, index in self._routers.items():
            router.register_forward_hook(partial(_note, index))

    def __bool__(self) -> bool:
        return bool(self._routers and self._top)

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
        # Times 1, or a layer's gradient is a view of the stack's, and TorchTPU's compiled layers fail on that.
        chances = torch.stack([1 * logits for logits in layers]).float().softmax(-1)
        chances = chances.reshape(len(layers), *shares.shape, count)
        is_chosen = chances.topk(self._top).indices[..., None] == torch.arange(count, device=shares.device)
        sent = sum_by_example(is_chosen.float().sum((0, -2)))
        load = sent * self._top / sent.sum(-1, keepdim=True)
        return self.coefficient * count / len(layers) * (shares[..., None] * load * chances.sum(0)).sum()


def _note(index: int, router: nn.Module, args: Any, output: Any) -> None:
    """It reads and writes nothing that layers share, or each of them would be compiled by itself."""
    router.routed = output if isinstance(output, Tensor) else output[index]


def _recorded(model: nn.Module) -> Iterator[tuple[nn.Module, int]]:
    """The modules that the model itself names as its routers, and where in their output the logits are."""
    for owner in model.modules():
        for recorder in transformers_private.router_recorders(owner):
            kind: Any = getattr(recorder, "target_class", recorder)
            layer = getattr(recorder, "layer_name", None)
            for path, module in owner.named_modules() if isinstance(kind, type) else ():
                if isinstance(module, kind) and (not layer or f".{layer.strip('.')}." in f".{path}."):
                    yield module, getattr(recorder, "index", 1)
