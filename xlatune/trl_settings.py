"""TRL's settings that are not ours, today's and those of 2024. Each is translated, noted as idle, or refused."""

import json
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from xlatune.console import say
from xlatune.errors import UserError, first_line
from xlatune.values import coerce

RENAMED = {
    "max_seq_length": "max_length",
    "warmup_ratio": "warmup_steps",
    "evaluation_strategy": "eval_strategy",
    "torch_dtype": "dtype",
    "tpu_num_cores": "num_devices",
    "activation_checkpointing": "gradient_checkpointing",
    "streaming": "dataset_streaming",
    "test_split_size": "eval_fraction",
}

# They tune the Trainer's own machinery, or what xlatune always does.
IDLE = frozenset(
    """
    accelerator_config activation_checkpointing_kwargs activation_offloading attn_implementation auto_find_batch_size
    batch_eval_metrics bf16_full_eval bnb_4bit_quant_storage dataloader_in_order dataloader_multiprocessing_context
    dataloader_num_workers dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor
    dataset_batch_size ddp_backend ddp_broadcast_buffers ddp_bucket_cap_mb ddp_find_unused_parameters ddp_static_graph
    ddp_timeout debug disable_tqdm do_eval do_predict do_train enable_jit_checkpoint eval_accumulation_steps
    eval_do_concat_batches eval_packing eval_use_gather_object fp16_full_eval fsdp full_determinism
    gradient_checkpointing_kwargs hub_always_push hub_strategy ignore_bias_buffers include_for_metrics
    include_num_input_tokens_seen label_names length_column_name liger_kernel_config local_rank log_level
    log_level_replica log_on_each_node logging_dir logging_first_step logging_nan_inf_filter logging_strategy
    pad_to_multiple_of pad_token padding_free prediction_loss_only project remove_unused_columns
    restore_callback_states_from_checkpoint save_on_each_node save_only_model save_safetensors skip_memory_metrics tf32
    torch_compile_backend torch_compile_mode torch_empty_cache_steps trackio_bucket_id trackio_space_id
    trackio_static_space_id use_cache use_liger_kernel
    """.split()  # noqa: SIM905
)

_OFF = ("none", "false", "0", "0.0", "", "[]", "{}")
# The values that ask for what xlatune does, and what to say of any other.
LIMITED: dict[str, tuple[tuple[str, ...], str]] = {
    "average_tokens_across_devices": (("true", "none"), "The loss is always the mean over a whole step's tokens."),
    "deepspeed": (_OFF, "xlatune shards the model itself."),
    "env": (_OFF, "Export those variables before the command."),
    "eval_delay": (_OFF, "Use eval_steps."),
    "greater_is_better": (_OFF, "The best step is the one with the lowest evaluation loss."),
    "group_by_length": (_OFF, "Packing leaves no padding to save."),
    "hub_revision": (_OFF, "Uploads go to the main branch."),
    "hub_token": (_OFF, "Settings are saved with the run, so set HF_TOKEN."),
    "ignore_data_skip": (_OFF, "A resumed run always goes on where it was."),
    "label_smoothing_factor": (_OFF, "The loss is plain cross-entropy."),
    "load_in_8bit": (_OFF, "Use load_in_4bit."),
    "lora_target_parameters": (_OFF, "Pass a LoraConfig to SFTTrainer; all-linear already covers experts."),
    "lora_task_type": (("causal_lm",), "xlatune trains causal language models."),
    "loss_type": (("nll", "chunked_nll", "none"), "The loss is plain cross-entropy."),
    "metric_for_best_model": (("none", "loss", "eval_loss"), "The only metric is the evaluation loss."),
    "neftune_noise_alpha": (_OFF, "No noise is added to embeddings."),
    "optim_args": (_OFF, "Use the adam_ settings."),
    "optim_target_modules": (_OFF, "The optimizer is AdamW or Adafactor."),
    "packing_strategy": (("bfd",), "An example is never split between rows."),
    "parallelism_config": (_OFF, "Use mesh."),
    "truncation_mode": (("keep_start",), "A long example keeps its start, or goes with overlong_examples=drop."),
}


def _mapping(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, str) and value.endswith(".json"):
        try:
            value = json.loads(Path(value).read_text())
        except (OSError, ValueError) as error:
            raise UserError(f"{name}: cannot read {value}: {first_line(error)}") from None
    return coerce(name, value, dict[str, Any] | None) or {}


def _only(name: str, given: Mapping[str, Any], known: str) -> None:
    if unknown := sorted(key for key, value in given.items() if key not in known.split() and value is not None):
        raise UserError(f"xlatune cannot honour {unknown[0]} in {name}. Remove it.")


def _fsdp(value: Any) -> dict[str, Any]:
    options = {key.removeprefix("fsdp_"): entry for key, entry in _mapping("fsdp_config", value).items()}
    found: dict[str, Any] = {}
    if options.get("xla"):
        found = {"backend": "xla", "batch_is_global": bool(options.get("xla_fsdp_v2"))}
        meaning = ", and makes per_device_train_batch_size the batch of all devices together" * found["batch_is_global"]
        say(f"fsdp_config selects the xla backend{meaning}, as in transformers.")
    is_recomputed = options.get("xla_fsdp_grad_ckpt") or options.get("activation_checkpointing")
    return found | ({"gradient_checkpointing": True} if is_recomputed else {})


def _model_options(value: Any) -> dict[str, Any]:
    options = _mapping("model_init_kwargs", value)
    ours = {
        "dtype": "dtype",
        "torch_dtype": "dtype",
        "revision": "model_revision",
        "trust_remote_code": "trust_remote_code",
    }
    _only(
        "model_init_kwargs",
        options,
        " ".join(ours) + " attn_implementation use_cache device_map low_cpu_mem_usage use_kernels",
    )
    return {ours[key]: entry for key, entry in options.items() if key in ours and entry is not None}


def _dataset_options(value: Any) -> dict[str, Any]:
    """Tokenised rows are recognised, and no special token is added to a text that has it."""
    _only(
        "dataset_kwargs",
        _mapping("dataset_kwargs", value),
        "skip_prepare_dataset add_special_tokens append_concat_token",
    )
    return {}


def _mixture(value: Any) -> dict[str, Any]:
    if not value:
        return {}
    if not isinstance(value, list) or not all(isinstance(entry, dict) and "path" in entry for entry in value):
        raise UserError("datasets must be a list of mappings, each with a path.")
    names: list[str] = []
    for entry in value:
        _only("datasets", entry, "path name split data_files")
        is_files = entry["path"] in ("json", "csv", "parquet", "text", "arrow")
        if is_files != bool(entry.get("data_files")):
            raise UserError("In datasets, data_files goes with a path such as json. Or use dataset_name.")
        names += coerce("data_files", entry["data_files"] if is_files else entry["path"], list[str])
    parts = {(entry.get("name"), entry.get("split", "train")) for entry in value}
    if len(parts) > 1:
        raise UserError("All entries of datasets must have the same name and split.")
    return dict(zip(("dataset_config", "dataset_train_split"), parts.pop(), strict=True), dataset_name=names)


def _switch(name: str, meaning: dict[str, Any]) -> Callable[[Any], dict[str, Any]]:
    return lambda value: meaning if coerce(name, value, bool | None) else {}


TRANSLATED: dict[str, Callable[[Any], dict[str, Any]]] = {
    "fsdp_config": _fsdp,
    "model_init_kwargs": _model_options,
    "dataset_kwargs": _dataset_options,
    "datasets": _mixture,
    "use_cpu": _switch("use_cpu", {"backend": "cpu"}),
    "shuffle_dataset": _switch("shuffle_dataset", {"train_sampling_strategy": "random"}),
}
NAMES = {*RENAMED, *IDLE, *LIMITED, *TRANSLATED}


def translate(given: Mapping[str, Any]) -> dict[str, Any]:
    """The same settings under our names."""
    ours = {name: value for name, value in given.items() if name not in NAMES}
    for name, value in given.items():
        if name in LIMITED and str(value).lower() not in LIMITED[name][0]:
            shown = "" if name in ("hub_token", "env") else f"={value}"
            raise UserError(f"xlatune cannot honour {name}{shown}. {LIMITED[name][1]}")
        if name in RENAMED and value is not None:
            if ours.setdefault(RENAMED[name], value) != value:
                raise UserError(f"{name} is another name for {RENAMED[name]}, and the two differ. Keep one.")
            if name == "warmup_ratio" and coerce(name, value, float) >= 1:
                raise UserError("warmup_ratio is a share of the run, below 1. For a count, use warmup_steps.")
    for name in given.keys() & TRANSLATED.keys():
        ours |= TRANSLATED[name](given[name])
    if ours.get("optim") in ("paged_adamw_32bit", "adamw_apex_fused"):
        ours["optim"] = "adamw_torch"
    if idle := sorted(name for name in given.keys() & IDLE if str(given[name]).lower() not in _OFF):
        say(f"Not used, and with no effect on the result: {', '.join(idle)}.")
    return ours


def without_moot(settings: Mapping[str, Any], droppable: Collection[str], noted: Collection[str]) -> dict[str, Any]:
    """TRL passes over a setting that another makes moot, and its files and objects are full of them."""

    def word(name: str) -> str:
        return str(settings.get(name)).lower().replace("false", "no")

    moot = {
        "adam_": word("optim") == "adafactor",
        "eval_steps": word("eval_strategy") in ("no", "epoch"),
        "save_steps": word("save_strategy") in ("no", "epoch"),
        "hub_": word("push_to_hub") in ("no", "none"),
        "warmup_steps": word("lr_scheduler_type") == "constant",
    }
    names = [name for name in droppable if name.startswith(tuple(start for start, holds in moot.items() if holds))]
    if shown := [name for name in names if name in noted]:
        say(f"With no effect beside the other settings, as in TRL: {', '.join(shown)}.")
    return {name: value for name, value in settings.items() if name not in names}
