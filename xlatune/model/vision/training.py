"""Which of a seeing model's parts are trained."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from xlatune.config import RunConfig
from xlatune.model.vision.traits import Vision


def frozen_parts(beside_text: Sequence[str], vision: Vision, config: RunConfig) -> list[str]:
    """`beside_text` are the paths of all parts that text never reaches."""
    seeing = (*vision.tower, *vision.projector)
    unseen = [path for path in beside_text if not any(f"{own}.".startswith(f"{path}.") for own in seeing)]
    tower, projector = vision.tower * (not config.train_vision_tower), vision.projector * (not config.train_projector)
    return [*unseen, *tower, *projector]


def projector_layers(model: Any, vision: Vision) -> list[str]:
    """For an adapter to hold whole. peft can wrap no list of modules, and a projector may have no Linear."""

    def holding(module: nn.Module, path: str) -> Iterator[str]:
        if next(module.parameters(recurse=False), None) is not None:
            yield path
        else:
            for name, child in module.named_children():
                yield from holding(child, f"{path}.{name}")

    return [found for path in vision.projector for found in holding(model.get_submodule(path), path)]
