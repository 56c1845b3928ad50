"""From what was trained to the base model, changed only where it was trained."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from xlatune.checkpoint.tensorfile import Promise
from xlatune.data.task import Task
from xlatune.errors import UserError, first_line
from xlatune.export import classifier
from xlatune.export.assets.chat_template import with_run_defaults
from xlatune.export.assets.files import side_files
from xlatune.export.rounding import SIXTEEN_BITS, narrowed
from xlatune.export.trained import Trained
from xlatune.export.weights import as_published
from xlatune.model.loading.empty import other_parts
from xlatune.model.loading.files import ModelFiles, files_of
from xlatune.model.loading.pretrained import PretrainedTensors
from xlatune.model.lora import key_mapping
from xlatune.model.lora.initial_adapter import InitialAdapter, config_json
from xlatune.model.meta_model import model_fingerprint
from xlatune.utils import storage
from xlatune.utils.console import say, warn
from xlatune.utils.filenames import ADAPTER_CONFIG, MODEL_CONFIG


class _DoesNotFit(UserError):
    """An adapter that named this base model would not load."""


@dataclass(frozen=True)
class Published:
    files: dict[str, bytes]
    tensors: dict[str, Promise]
    base: ModelFiles | None  # None if it cannot be had
    facts: dict[str, Any] = field(default_factory=dict)  # with which `open_trained` reads it back
    original: Callable[[str], Tensor | None] = lambda key: None  # a tensor as it was before training, if that is known


def write_result(trained: Trained, dtype: str | None, trust_remote_code: bool, wide_vectors: bool = False) -> Published:
    """`dtype` is for all tensors. Unset, an adapter is in float32, and only what was trained takes the run's type.

    `wide_vectors` keeps norms and biases in float32, as a GGUF file does.
    """
    facts = trained.facts
    base = files_of(
        facts["base_model"], facts["settings"].get("model_revision"), trust_remote_code, Task.of_head(facts)
    )
    if trained.is_published:
        original = partial(_original, cache(partial(_tensors_if_there, base)))
        result = Published(dict(trained.files), {**trained.weights, **trained.buffers}, if_there(base), {}, original)
        result.files[MODEL_CONFIG] = _with_dtype(result.files[MODEL_CONFIG], dtype)
    else:
        convert = _adapter if trained.is_adapter else _whole
        try:
            result = convert(trained, base, dtype)
        except UserError as error:
            if isinstance(error, _DoesNotFit) and facts.get("trained_on", facts["base_model"]) != facts["base_model"]:
                raise UserError(f"{error} Give its own base as --model_name_or_path, or leave the flag out.") from None
            warn(
                "The result is written in transformers' own form and not in its publisher's, which other programs "
                f"may need. {first_line(error)}\nTo fix that, export with --model_name_or_path set to the base model."
            )
            result = convert(trained, None, dtype)

    def typed(key: str, tensor: Promise) -> Promise:
        if not (tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1):
            return tensor
        kind = torch.float32 if wide_vectors and len(tensor.shape) < 2 else getattr(torch, dtype or "", tensor.dtype)
        return Promise(tensor.shape, kind, partial(_made, tensor, kind, key, result.original))

    tensors = {key: typed(key, tensor) for key, tensor in result.tensors.items()}
    return replace(result, files=with_run_defaults(result.files, facts), tensors=tensors)


def _made(tensor: Promise, dtype: torch.dtype, key: str, original: Callable[[str], Tensor | None]) -> Tensor:
    value = tensor.make()
    return narrowed(value, dtype, key, original(key)) if dtype in SIXTEEN_BITS and value.dtype != dtype else value


def _original(stored: Callable[[], PretrainedTensors | None], key: str) -> Tensor | None:
    tensors = stored()
    return tensors.raw(key) if tensors and key in tensors.keys() else None  # noqa: SIM118


def _tensors_if_there(base: ModelFiles) -> PretrainedTensors | None:
    with suppress(ValueError):
        return base.tensors(key_mapping.classes_of(base)[0])
    return None


def small_files(
    saved: Mapping[str, bytes], base: ModelFiles, dtype: str, facts: Mapping[str, Any] | None = None
) -> dict[str, bytes]:
    """Those that a result made from `saved` will have, but for the names in an adapter's config."""
    with suppress(UserError):
        saved = side_files(base, saved, None if ADAPTER_CONFIG in saved else dtype)
    return with_run_defaults(saved, facts) if facts else dict(saved)


def if_there(base: ModelFiles) -> ModelFiles | None:
    try:
        base.raw_config()
    except UserError:
        return None
    return base


def _adapter(trained: Trained, base: ModelFiles | None, dtype: str | None) -> Published:
    files, tensors = dict(trained.files), {**trained.weights, **trained.buffers}
    if base is None:
        return Published(files, tensors, None)
    as_trained, facts = files[ADAPTER_CONFIG], {}
    settings = InitialAdapter.of_config(as_trained).config
    model = key_mapping.classes_of(base)[0]
    settings, keys = key_mapping.for_model(settings, tensors, model, base)
    if not any(key_mapping.fits([key], model) for key in keys.values()):
        raise _DoesNotFit(f"{base.name} has none of the layers that this adapter was trained on.")
    if base.head:
        settings.task_type = "SEQ_CLS"
    if not (settings.task_type or settings.auto_mapping):  # peft's auto classes need one of the two
        settings.auto_mapping = key_mapping.auto_mapping(model)
        files[ADAPTER_CONFIG] = config_json(settings)
    if renamed := {new: old for old, new in keys.items() if new != old}:
        say(f"The adapter loads on {type(model).__name__}, the base's published class, and not on its text class.")
        files[ADAPTER_CONFIG] = config_json(settings)
        facts = {"as_trained": {"adapter_config": as_trained.decode(), "keys": renamed}}
    frozen = {keys[key]: tensor for key, tensor in trained.buffers.items()}
    files, tensors = side_files(base, files, None), {keys[key]: tensor for key, tensor in tensors.items()}
    return Published(files, tensors, base, facts, lambda key: frozen[key].make() if key in frozen else None)


def _whole(trained: Trained, base: ModelFiles | None, dtype: str | None) -> Published:
    dtype, weights = dtype or trained.facts["dtype"], {**trained.weights, **trained.buffers}
    files = dict(trained.files) | {MODEL_CONFIG: _with_dtype(trained.files[MODEL_CONFIG], dtype)}
    stored, untouched = None, set(trained.untouched)
    with _own_files(trained) as own:
        model = _model_of(weights, own)
        if own.head and not base:
            files[MODEL_CONFIG] = classifier.with_head(files[MODEL_CONFIG], own.head, own)
    if model is None:  # transformers renames nothing in a model that brings its own code
        if base is None:
            tensors = {name: tensor._replace(dtype=getattr(torch, dtype)) for name, tensor in trained.weights.items()}
            return Published(files, tensors | dict(trained.buffers), None)
        model = key_mapping.classes_of(base)[-1]
    if base:
        stored = _base_tensors(trained, base, model)
        files = side_files(base, files, dtype)
        if base.head:
            files[MODEL_CONFIG] = classifier.with_head(files[MODEL_CONFIG], base.head, base)
        towers = tuple(f"{part}." for part in other_parts(model))
        unused = (name for name in weights.keys() - untouched if name in trained.buffers or name.startswith(towers))
        untouched |= {name for name in unused if name in stored and _is_same(weights[name], stored.read(name))}
    tensors = as_published(weights, untouched, model, stored, getattr(torch, dtype))
    facts = {"published": base is not None, "buffers": []}
    return Published(files, tensors, base, facts, partial(_original, lambda: stored))


@contextmanager
def _own_files(trained: Trained) -> Iterator[ModelFiles]:
    with storage.scratch_folder() as folder:
        (folder / MODEL_CONFIG).write_bytes(trained.files[MODEL_CONFIG])
        yield files_of(str(folder), None, False, Task.of_head(trained.facts))


def _model_of(weights: Mapping[str, Promise], files: ModelFiles) -> Any:
    try:
        return max(key_mapping.classes_of(files), key=lambda model: len(weights.keys() & model.state_dict().keys()))
    except (UserError, ValueError):
        return None


def _base_tensors(trained: Trained, base: ModelFiles, model: Any) -> PretrainedTensors:
    """A script may have changed the weights of a model that it loaded. Its files must still have the same layers."""

    def layers(of: Any) -> dict[str, Any]:
        ends = {of.get_input_embeddings().weight, of.get_output_embeddings().weight}
        named = of.named_parameters(remove_duplicate=False)
        return {name: weight not in ends and weight.shape for name, weight in named if not name.endswith(".bias")}

    if all(layers(other) != layers(model) for other in key_mapping.classes_of(base)):
        raise UserError(f"{base.name} has other layers than the model that was trained.")
    stored = base.tensors(model)
    is_named = trained.facts.get("loaded", True) is None
    if is_named and model_fingerprint(base, stored) != trained.facts["fingerprints"]["model"]:
        raise UserError(f"{base.name} is no longer the model that was trained.")
    return stored


def _is_same(trained: Promise, stored: Tensor) -> bool:
    return trained.shape == stored.shape and torch.equal(trained.make(), stored.to(trained.dtype))


def _with_dtype(config: bytes, dtype: str | None) -> bytes:
    def changed(part: dict[str, Any]) -> dict[str, Any]:
        return part | {key: dtype for key in ("dtype", "torch_dtype") if part.get(key)}

    if dtype is None:
        return config
    content = json.loads(config, object_hook=changed)
    return json.dumps(content if content.get("torch_dtype") else content | {"dtype": dtype}, indent=2).encode()
