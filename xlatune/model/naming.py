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
from peft.tuners.tuners_utils import check_target_module_exists

from xlatune.model.empty import auto_class, other_parts
from xlatune.model.hub import ModelFiles

_LEAD = "base_model.model."
_OF_ADAPTER = re.compile(
    r"\.(base_layer|token_adapter|lora_\w+|trainable_tokens_\w+|modules_to_save|original_module)\b.*"
)


def classes_of(files: ModelFiles) -> list[Any]:
    """Weightless models: of the class that was published, then of the one that xlatune trains, if that is another."""
    config = files.config()
    vars(config).pop("quantization_config", None)
    published = getattr(transformers, (config.architectures or [""])[0], None)
    with init_empty_weights(include_buffers=False):
        trained = auto_class(config, files.name).from_config(
            copy.deepcopy(config), trust_remote_code=files.trust_remote_code, attn_implementation="eager"
        )
        is_other = published and not isinstance(trained, published) and config.get_text_config() is not config
        whole = published._from_config(config, attn_implementation="eager") if is_other else None  # type: ignore[union-attr]
    models = [whole, trained] if whole and isinstance(whole.get_output_embeddings(), torch.nn.Module) else [trained]
    for model in models:
        model.tie_weights()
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
    move, settings = _mover(source, model), copy.deepcopy(settings)
    before, after = _paths(source), _paths(model)

    def carried(entry: str, matches: Callable[[str, str], Any]) -> list[str]:
        """`entry` itself if it still means the same, since other programs read short names best."""
        meant = sorted(moved for path in before if matches(entry, path) and (moved := move(path)))
        return [entry] if meant == sorted(path for path in after if matches(entry, path)) else meant

    _carry_targets(settings, source, model, move)
    for name in ("modules_to_save", "target_parameters"):
        if entries := getattr(settings, name):
            setattr(settings, name, [new for entry in entries for new in carried(entry, _is_suffix)])
    for name, matches in (
        ("rank_pattern", _is_pattern),
        ("alpha_pattern", _is_pattern),
        ("trainable_token_indices", _is_suffix),
    ):
        if isinstance(table := getattr(settings, name), dict):
            pairs = [(new, value) for entry, value in table.items() for new in carried(entry, matches)]
            setattr(settings, name, {new: next(v for key, v in pairs if key == new) for new, _ in pairs})
    if settings.auto_mapping:
        settings.auto_mapping = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    return settings, {key: _LEAD + moved if (moved := move(key.removeprefix(_LEAD))) else key for key in keys}


def _carry_targets(settings: Any, source: Any, model: Any, move: Callable[[str], str | None]) -> None:
    def targets(of: Any) -> set[str]:
        return {path for path, _ in of.named_modules() if check_target_module_exists(settings, path)}

    if not settings.target_modules:
        return
    meant = {moved for path in targets(source) if (moved := move(path))}
    if targets(model) == meant:
        return
    towers = other_parts(model)
    settings.exclude_modules = rf"({'|'.join(map(re.escape, towers))})(\..*)?" if towers else None
    if targets(model) == meant:
        return
    settings.layers_to_transform = settings.layers_pattern = None
    settings.target_modules = {path.rpartition(".")[2] for path in meant}
    if targets(model) != meant:
        settings.target_modules = meant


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
