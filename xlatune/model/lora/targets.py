"""Choose LoRA's targets: the layers that the settings name or all linear ones, tied layers, tokens and experts."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from peft import LoraConfig
from torch import nn

from xlatune.config import RunConfig
from xlatune.errors import UserError
from xlatune.model.lora.expert_targets import NO_DROPOUT, as_peft_reads, is_of_experts, names_in, stacks_of
from xlatune.model.lora.layers import is_named, only_looks_linear
from xlatune.patches.peft_private import check_target_module_exists, convert_peft_config_for_transformers
from xlatune.utils.console import warn


def lora_settings(model: Any, config: RunConfig) -> Any:
    names = config.lora_target_modules or ["all-linear"]
    is_pattern = len(names) == 1 and not re.fullmatch(r"[\w.]+", names[0])
    whole = config.lora_modules_to_save or []
    settings = LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora_r,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        target_modules=names[0] if is_pattern else names,
        modules_to_save=list(whole) or None,
        use_rslora=config.use_rslora,
        use_dora=config.use_dora,
    )
    if not is_pattern:
        _check_layers_exist(model, "lora_target_modules", names, lambda name: is_of_experts(name, settings, model))
    _check_layers_exist(model, "lora_modules_to_save", whole, lambda name: False)
    return settings


def _check_layers_exist(model: nn.Module, setting: str, names: list[str], is_known: Callable[[str], bool]) -> None:
    # peft is content when one name of several matches, so a typing slip would train less in silence.
    layers = [path for path, module in model.named_modules() if next(module.parameters(), None) is not None]
    for name in names:
        if not (any(is_named(path, [name]) for path in layers) or is_known(name)):
            known = sorted({last for path in layers if (last := path.rpartition(".")[2]) and not last.isdigit()})
            raise UserError(f"{setting}: the model has no layer {name}. It has {', '.join(known)}.")


# peft refuses an adapter on their out_proj, whose weight a fused kernel reads past it.
_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


def token_layers(model: Any) -> list[str]:
    """The paths of the embedding and of the output layer."""
    paths = {module: path for path, module in model.named_modules()}
    return [paths[model.get_input_embeddings()], paths[model.get_output_embeddings()]]


def _is_tied(model: Any) -> bool:
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


def complete(settings: Any, model: Any, idle: Sequence[str], is_own: bool, has_experts: bool) -> None:
    """Keep tied layers tied, reach the experts that are meant, and stay out of the parts that text never reaches.

    `is_own` is whether the settings came from ours, and not from a LoraConfig.
    """
    trains_an_end = any(is_named(path, settings.modules_to_save or []) for path in token_layers(model))
    settings.ensure_weight_tying |= trains_an_end and _is_tied(model)
    left_out = list(idle)
    if has_experts and not settings.target_parameters:
        _cover_experts(settings, model, idle, is_own)
    if settings.target_modules == "all-linear":
        left_out += [path for path, module in model.named_modules() if only_looks_linear(module)]
        if model.config.model_type in _MAMBAS:
            left_out += [path for path, _ in model.named_modules() if is_named(path, ["out_proj"])]
    if left_out and not settings.exclude_modules:
        settings.exclude_modules = rf"({'|'.join(map(re.escape, left_out))})(\..*)?"


def _cover_experts(settings: Any, model: Any, idle: Sequence[str], is_own: bool) -> None:
    """Experts are stacked into bare weights, which peft finds by itself in only some families."""
    by_peft = as_peft_reads(settings, model).target_parameters or []
    whole = [path for path, _ in model.named_modules() if is_named(path, settings.modules_to_save or [])]
    missed = [
        stack
        for stack in stacks_of(model)
        if not (stack.startswith(tuple(f"{part}." for part in (*idle, *whole))) or is_named(stack, by_peft))
        if all(names_in(settings, stack).values())
    ]
    names = sorted({".".join(name.split(".")[-2:]) for name in missed})
    if [name for name, _ in model.named_parameters() if is_named(name, names)] != missed:
        names = missed
    if not missed:
        return
    if not (settings.lora_dropout or settings.use_dora):
        settings.target_parameters = names
    elif is_own and settings.target_modules != "all-linear":
        raise UserError(f"lora_target_modules names the experts, and {NO_DROPOUT}")
    else:
        warn("As in peft, the experts get no adapter: it allows neither lora_dropout nor use_dora there.")


def rank_experts(settings: Any, model: Any, rank: int) -> None:
    """Give the experts' adapter `rank`, at the scale of the rest. With 0, they and their routers get none."""
    with suppress(ValueError):  # adding the adapter will say it again
        convert_peft_config_for_transformers(settings, model, None)
    targets = settings.target_parameters or []
    stacks = {
        ".".join(name.split(".")[-2:]): any(re.match(rf"({key})$", name) for key in settings.rank_pattern)
        for name, weight in model.named_parameters()
        if weight.dim() == 3 and is_named(name, targets)
    }
    if not stacks and (rank or not any("Experts" in type(module).__name__ for module in model.modules())):
        raise UserError("lora_experts_r would have no effect: the adapter covers no experts. Remove it.")
    if isinstance(settings.target_modules, set):
        # peft reads a bare gate_proj as the experts' too, and does so again whenever it loads the adapter.
        named = (path for path, _ in model.named_modules() if check_target_module_exists(settings, path))
        settings.target_modules = {
            max(".".join(path.split(".")[-2:]), *(n for n in settings.target_modules if is_named(path, [n])), key=len)
            for path in named
        }
    settings.rank_pattern, settings.alpha_pattern = {}, {}
    if not rank:
        settings.target_parameters = None
    for name, is_fused in stacks.items() if rank else ():  # peft gives two fused matrices twice the rank
        own = settings.rank_pattern[re.escape(name)] = rank * (1 + is_fused)
        change = rank / settings.r
        alpha = settings.lora_alpha * own // rank * (change**0.5 if settings.use_rslora else change)
        settings.alpha_pattern[re.escape(name)] = int(alpha) if alpha.is_integer() else alpha


def cover_tokens(settings: Any, model: Any, tokens: Sequence[int], is_new: bool) -> None:
    """Make the rows of `tokens` trainable, after any that `settings` has. peft allows none in a layer with LoRA."""
    embedding, head = token_layers(model)
    listed = settings.trainable_token_indices or {}
    listed = dict(listed) if isinstance(listed, dict) else {embedding: listed}
    _check_tokens(listed, model)
    adapted = [path for path in (embedding, head) if _has_lora(settings, path)]
    frozen = [path for path in (embedding, head) if not is_named(path, settings.modules_to_save or [])]
    if not _is_tied(model):
        paths = [path for path in frozen if path not in adapted]
    elif adapted or (len(frozen) < 2 and settings.ensure_weight_tying):
        paths = []
        if tokens and adapted == [embedding] and head in frozen:
            remedy = f"Add {head} to the target modules" if is_new else "Merge the adapter, and train on that"
            raise UserError(f"With LoRA on {embedding} alone, the model can hardly learn new tokens. {remedy}.")
    else:  # peft ties the output layer's rows to the embedding's by itself
        paths = [
            path
            for path in frozen
            if path == frozen[0] or is_named(path, list(listed))  # a layer that has rows of its own keeps them
        ]
    for path in paths if tokens else ():
        key = next((key for key in listed if is_named(path, [key])), path)
        listed[key] = list(dict.fromkeys([*listed.get(key, ()), *tokens]))
        settings.trainable_token_indices = listed


def _has_lora(settings: Any, path: str) -> bool:
    by_module = settings.target_modules and check_target_module_exists(settings, path)
    return bool(by_module) or is_named(f"{path}.weight", settings.target_parameters or [])


def _check_tokens(listed: dict[str, list[int]], model: nn.Module) -> None:
    for path, layer in model.named_modules():
        for tokens in (tokens for key, tokens in listed.items() if is_named(path, [key])):
            rows = len(layer.weight) if isinstance(layer, nn.Embedding | nn.Linear) else 0
            if len(set(tokens)) < len(tokens) or not all(0 <= token < rows for token in tokens):
                raise UserError(
                    f"The adapter's trainable_token_indices must be distinct rows of {path}, which has {rows}. "
                    "If the adapter added tokens, merge it, and train on that."
                )
