"""Every patch to transformers and every use of its private names, each with its reason. A test fails when one moves."""

import sys
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import Tensor
from transformers import masking_utils
from transformers.utils import cached_file

from xlatune.utils.patching import patched


def from_config(model_class: Any) -> Callable[..., Any]:
    """What an auto class calls once it has chosen a class. The constructor takes no dtype and no attention."""
    return model_class._from_config


def file_if_there(name: str, file: str, revision: str | None) -> str | None:
    """A missing file would otherwise raise the same OSError as a missing model, or a hub that is down."""
    return cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)


def layer_class_names(model: Any) -> set[str]:
    """The blocks that are not to be split over devices. A repository's own code marks its layers in no other way."""
    return set(getattr(model, "_no_split_modules", None) or ())


def forget_ties(model: Any) -> None:
    """Of a model that has lost its output layer. peft would look for it."""
    model._tied_weights_keys, model.all_tied_weights_keys = None, {}


def ignored_tensors(module: Any) -> list[str]:
    """Patterns for the stored tensors that the class is known to leave unused."""
    return list(getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ())


def router_recorders(module: Any) -> list[Any]:
    """Where the model finds its routers' logits. Its public `output_router_logits` does not work in a scan."""
    named = (getattr(module, "_can_record_outputs", None) or {}).get("router_logits", [])
    return named if isinstance(named, list) else [named]


def gate_of(experts: Any) -> Callable[[Tensor], Tensor]:
    """The experts' own gated activation, which transformers' implementations call too."""
    return experts._apply_gate


def set_experts_implementation(config: Any, name: str) -> None:
    """For this config alone. The public setter is the model's, and would change its towers too."""
    config._experts_implementation_internal = name


def set_attention_implementation(config: Any, name: str) -> None:
    """The public setter would look for a flash kernel's package, on finding that word in the name."""
    config._attn_implementation_internal = name


def keep_apart_from_model_config(generation_config: Any) -> None:
    """Or transformers rebuilds it from config.json when it loads the model."""
    generation_config._from_model_config = False


def as_if_traced() -> AbstractContextManager[None]:
    """transformers then does not read masks back to look for short cuts. It knows torch's tracers, and not a TPU's."""
    return patched(masking_utils, "is_tracing", lambda *_: True)


def without_check_of_parts(processor_class: type) -> AbstractContextManager[None]:
    """A processor can then be built without its parts for sound and video, which need torchvision."""
    return patched(processor_class, "check_argument_for_proper_class", lambda *_: None)


Wrap = Callable[[str, Callable[..., Any]], Callable[..., Any]]  # of a function's name and the function
_wrapped: set[Callable[..., Any]] = set()


def _functions(modules: Iterable[Any], names: Container[str]) -> list[tuple[Any, str]]:
    sources = filter(None, map(sys.modules.get, {type(module).__module__ for module in modules}))
    return [(source, name) for source in sources for name in list(vars(source)) if name in names]


@contextmanager
def functions_wrapped(modules: Iterable[Any], names: Container[str], wrap: Wrap) -> Iterator[None]:
    """In the source files of a model's modules, where layers call them by name and no hook reaches.

    `rotate_half` becomes a matmul on XLA. A vision tower's `get_vision_*` loop over values, so the host runs them.
    """
    with ExitStack() as undo:
        for source, name in _functions(modules, names):
            undo.enter_context(patched(source, name, wrap(name, getattr(source, name))))
        yield


def wrap_for_good(modules: Iterable[Any], names: Container[str], wrap: Wrap) -> bool:
    """The same for recurrences and convolutions, which a backward pass may call again. Says if there are any."""
    found = _functions(modules, names)
    for source, name in found:
        if (original := getattr(source, name)) and original not in _wrapped:
            setattr(source, name, wrapped := wrap(name, original))
            _wrapped.add(wrapped)
    return bool(found)
