"""An adapter's names on another class of the same model.

A model can be published as a multimodal class and trained as its text class, where the same layers have other paths.
"""

import copy
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights

from xlatune.model.heads import put_head
from xlatune.model.loading.empty import auto_class, has_tower
from xlatune.model.loading.files import ModelFiles
from xlatune.patches import transformers_private
from xlatune.patches.peft_private import check_target_module_exists

_LEAD = "base_model.model."
_OF_ADAPTER = re.compile(
    r"\.(base_layer|token_adapter|lora_\w+|trainable_tokens_\w+|modules_to_save|original_module)\b.*"
)


def classes_of(files: ModelFiles) -> list[Any]:
    """Weightless models: of the class that was published, then of the one that xlatune trains, if that is another."""
    config = files.config()
    vars(config).pop("quantization_config", None)
    published = getattr(transformers, name := (config.architectures or [""])[0], None)
    if name.endswith("ForSequenceClassification") and has_tower(config):
        published = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    with init_empty_weights(include_buffers=False):
        trained = auto_class(config, files.name).from_config(
            copy.deepcopy(config), trust_remote_code=files.trust_remote_code, attn_implementation="eager"
        )
        is_other = published and not isinstance(trained, published) and config.get_text_config() is not config
        whole = transformers_private.from_config(published)(config, attn_implementation="eager") if is_other else None
    models = [whole, trained] if whole and isinstance(whole.get_output_embeddings(), torch.nn.Module) else [trained]
    for model in models:
        model.tie_weights()
        if files.head:
            put_head(model, len(files.head.labels))
    return models


def fits(keys: Collection[str], model: Any) -> bool:
    """Whether the model, which has no adapter, has a place for each of an adapter's tensors."""
    paths = set(_paths(model))
    return all(_OF_ADAPTER.sub("", key.removeprefix(_LEAD)) in paths for key in keys)


def for_model(settings: Any, keys: Collection[str], model: Any, files: ModelFiles) -> tuple[Any, dict[str, str]]:
    """The LoraConfig and the new keys that mean the same on `model`. They stay if they are of no class of it."""
    source = None if fits(keys, model) else next((other for other in classes_of(files) if fits(keys, other)), None)
    if source is None:
        return settings, {key: key for key in keys}
    move, given, settings = _mover(source, model), settings, copy.deepcopy(settings)

    def meant(entry: str, matches: Callable[[str, str], bool]) -> list[str]:
        return [moved for path in _paths(source) if matches(entry, path) and (moved := move(path))]

    # Whole paths, so that peft refuses the other class. With short names it would load nothing there, and only warn.
    if given.target_modules:
        modules = (path for path, _ in source.named_modules() if check_target_module_exists(given, path))
        settings.target_modules = {moved for path in modules if (moved := move(path))}
    settings.exclude_modules = settings.layers_to_transform = settings.layers_pattern = None
    for name in ("modules_to_save", "target_parameters"):
        if entries := getattr(given, name):
            setattr(settings, name, sorted({path for entry in entries for path in meant(entry, _is_suffix)}))
    for name in ("rank_pattern", "alpha_pattern", "trainable_token_indices"):
        if isinstance(table := getattr(given, name), dict):  # of two entries that match, the first holds
            matches = _is_pattern if name.endswith("pattern") else _is_suffix
            setattr(settings, name, {path: table[entry] for entry in reversed(table) for path in meant(entry, matches)})
    if settings.auto_mapping:
        settings.auto_mapping = auto_mapping(model)
    return settings, {key: _LEAD + moved if (moved := move(key.removeprefix(_LEAD))) else key for key in keys}


def auto_mapping(model: Any) -> dict[str, str]:
    return {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}


def _mover(source: Any, target: Any) -> Callable[[str], str | None]:
    def parts(model: Any) -> list[str]:
        paths = {module: path for path, module in model.named_modules()}
        return [f"{paths[part]}." for part in (model.get_output_embeddings(), model.get_decoder())]

    pairs = list(zip(parts(source), parts(target), strict=True))

    def move(path: str) -> str | None:
        """None outside the language model."""
        moved = (new + f"{path}.".removeprefix(old) for old, new in pairs if f"{path}.".startswith(old))
        return next((name.removesuffix(".") for name in moved), None)

    return move


def _paths(model: Any) -> list[str]:
    named = (*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False))
    return [path for path, _ in named]


def _is_suffix(entry: str, path: str) -> bool:
    return path == entry or path.endswith(f".{entry}")


def _is_pattern(entry: str, path: str) -> bool:
    return bool(re.match(rf"(.*\.)?({entry})$", path))
