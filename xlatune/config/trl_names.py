"""TRL's settings that are not ours, today's and those of 2024. Each is translated, noted as idle, or refused."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from xlatune.config import alignment_handbook
from xlatune.config.ignored import ignored_settings, is_default
from xlatune.config.mappings import four_bit_settings, mapping, only
from xlatune.config.precedence import Choice, settle
from xlatune.config.refusals import all_at_once, noted, refuse
from xlatune.config.values import coerce, plain
from xlatune.errors import UserError
from xlatune.utils.console import say, warn

RENAMED = {
    "max_seq_length": "max_length",
    "warmup_ratio": "warmup_steps",
    "evaluation_strategy": "eval_strategy",
    "torch_dtype": "dtype",
    "tpu_num_cores": "num_devices",
    "activation_checkpointing": "gradient_checkpointing",
    "streaming": "dataset_streaming",
    "test_split_size": "eval_fraction",
    "preprocessing_num_workers": "dataset_num_proc",
}

_OFF = ("none", "false", "0", "0.0", "", "[]", "{}")
_REMAT_KEYS = {"xla_fsdp_grad_ckpt", "activation_checkpointing"}  # in fsdp_config
_ADAMW = ("paged_adamw_32bit", "adamw_apex_fused", "adamw_torch_npu_fused", "adamw_hf")
_LOW_BIT_ADAMW = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit", "adamw_torch_4bit")
_BY_LENGTH = ("group_by_length", "batch_rebalance")  # values of train_sampling_strategy

# In TRL these change what a user gets, though not what is learned. The values that ask for what
# xlatune does, and what to say of any other.
OTHERWISE: dict[str, tuple[tuple[str, ...], str]] = {
    "bf16_full_eval": (_OFF, "An evaluation computes in the run's own dtype."),
    "do_eval": (("true",), "A run evaluates if it has evaluation data, or eval_strategy asks for it."),
    "do_predict": (_OFF, "No predictions are written. Use sample_prompts."),
    "fp16_full_eval": (_OFF, "An evaluation computes in the run's own dtype."),
    "full_determinism": (_OFF, "The seed fixes data and new weights, but a GPU's kernels may round differently."),
    "hub_strategy": (("end",), "Only the finished result is uploaded. To keep checkpoints, make output_dir a URL."),
    "include_num_input_tokens_seen": ((*_OFF, "no"), "The log has tokens_per_second, and no count."),
    "logging_dir": (_OFF, "TensorBoard's files go to the tensorboard folder of output_dir."),
    "logging_first_step": (_OFF, "A line is logged every logging_steps, and at the end."),
    "logging_strategy": (("steps",), "A line is logged every logging_steps, and at the end."),
    "pad_token": (_OFF, "Padding needs no token here, and the saved tokenizer keeps its own."),
    "restore_callback_states_from_checkpoint": (_OFF, "Callbacks start afresh in a resumed run."),
    "save_on_each_node": (_OFF, "Each process saves only its shards, so all hosts must share output_dir."),
    "save_only_model": (_OFF, "A checkpoint holds the optimizer's state too. To save disk, set save_total_limit."),
    "save_safetensors": (("true",), "Weights are always saved as safetensors."),
    "tf32": (_OFF, "A float32 matmul keeps its full precision. For speed, use bf16."),
    "torch_compile_backend": (("inductor",), "torch_compile turns compiling on, with the device's usual compiler."),
    "torch_compile_mode": (("default",), "torch_compile turns compiling on, in the default mode."),
}

# Those, and the ones that tune the Trainer's own machinery or ask for what xlatune always does.
IDLE = frozenset(OTHERWISE) | frozenset(
    """
    activation_checkpointing_kwargs activation_offloading attn_implementation batch_eval_metrics bnb_4bit_quant_storage
    dataloader_in_order dataloader_multiprocessing_context dataloader_num_workers dataloader_persistent_workers
    dataloader_pin_memory dataloader_prefetch_factor dataset_batch_size ddp_backend ddp_broadcast_buffers
    ddp_bucket_cap_mb ddp_find_unused_parameters ddp_static_graph ddp_timeout debug disable_tqdm enable_jit_checkpoint
    eval_accumulation_steps eval_do_concat_batches eval_packing eval_use_gather_object fsdp
    gradient_checkpointing_kwargs hub_always_push ignore_bias_buffers include_for_metrics label_names length_column_name
    liger_kernel_config local_rank log_level log_level_replica log_on_each_node logging_nan_inf_filter
    pad_to_multiple_of padding_free prediction_loss_only project remove_unused_columns skip_memory_metrics
    torch_empty_cache_steps trackio_bucket_id trackio_space_id trackio_static_space_id use_cache use_liger_kernel
    chars_per_token num_of_sequences use_flash_attention_2 use_liger use_mps_device
    """.split()  # noqa: SIM905
)

# The values that ask for what xlatune does, and what to say of any other.
LIMITED: dict[str, tuple[tuple[str, ...], str]] = {
    "average_tokens_across_devices": (("true", "none"), "The loss is always the mean over a whole step's tokens."),
    "deepspeed": (_OFF, "xlatune shards the model itself."),
    "env": (_OFF, "Export those variables before the command."),
    "eval_delay": (_OFF, "Use eval_steps."),
    "hub_revision": (_OFF, "Uploads go to the main branch."),
    "hub_token": (_OFF, "Settings are saved with the run, so set HF_TOKEN."),
    "ignore_data_skip": (_OFF, "A resumed run always goes on where it was."),
    "label_smoothing_factor": (_OFF, "The loss is plain cross-entropy."),
    "load_in_8bit": (_OFF, "Use load_in_4bit."),
    "lora_target_parameters": (_OFF, "The default adapter covers experts. For others, pass a LoraConfig."),
    "lora_task_type": (("causal_lm",), "xlatune trains causal language models."),
    "loss_type": (
        ("nll", "chunked_nll", "none"),
        "This objective has one loss. `xlatune dpo` and `grpo` have several.",
    ),
    "optim_args": (_OFF, "Use the adam_ settings."),
    "optim_target_modules": (_OFF, "The optimizer is AdamW or Adafactor."),
    "packing_strategy": (("bfd", "ffd"), "An example is never split between sequences."),
    "parallelism_config": (_OFF, "Use mesh."),
    "truncation_mode": (("keep_start",), "A long example keeps its start, or goes with overlong_examples=drop."),
}


def _note_idle(names: Iterable[str]) -> None:
    if listed := ", ".join(sorted(names)):
        say(f"Not used, and with no effect on the result: {listed}.")


def _is_on(value: Any) -> bool:
    return str(value).lower() not in _OFF


def _fsdp(value: Any) -> Iterator[Choice]:
    options = {key.removeprefix("fsdp_"): entry for key, entry in mapping("fsdp_config", value).items()}
    on = {key for key, entry in options.items() if _is_on(entry)}
    if "xla" in on:
        is_global = "xla_fsdp_v2" in on
        meaning = ", and makes per_device_train_batch_size the batch of all devices together" * is_global
        say(f"fsdp_config selects the xla backend{meaning}, as in transformers.")
        yield Choice("backend", "xla", "fsdp_config.xla")
        yield Choice("batch_is_global", is_global, "fsdp_config.xla_fsdp_v2", is_implied=not is_global)
    for key in sorted(on & _REMAT_KEYS):
        yield Choice("gradient_checkpointing", True, f"fsdp_config.{key}")
    if unused := sorted(on - _REMAT_KEYS - {"xla", "xla_fsdp_v2"}):
        say(f"Not used in fsdp_config, since xlatune shards the model itself: {', '.join(unused)}.")


def _accelerator(value: Any) -> Iterator[Choice]:
    options = mapping("accelerator_config", value)
    if _is_on(options.pop("split_batches", None)):
        yield Choice("batch_is_global", True, "accelerator_config.split_batches")
    name = "accelerator_config.gradient_accumulation_kwargs"
    if steps := mapping(name, options.pop("gradient_accumulation_kwargs", None)).get("num_steps"):
        yield Choice("gradient_accumulation_steps", steps, name)
    _note_idle(f"accelerator_config.{key}" for key, entry in options.items() if _is_on(entry))


def _model_options(value: Any) -> Iterator[Choice]:
    options = mapping("model_init_kwargs", value)
    if (quantisation := options.pop("quantization_config", None)) is not None:
        with noted():
            for name, entry in four_bit_settings(quantisation).items():
                yield Choice(name, entry, "model_init_kwargs.quantization_config")
    ours = {"dtype": "dtype", "torch_dtype": "dtype", "revision": "model_revision"}
    ours["trust_remote_code"] = "trust_remote_code"
    idle = "attn_implementation use_cache device_map low_cpu_mem_usage use_kernels"
    only("model_init_kwargs", options, " ".join([*ours, idle]))
    _note_idle(f"model_init_kwargs.{key}" for key in options.keys() - ours.keys() if _is_on(options[key]))
    for key, entry in options.items():
        if key in ours and entry is not None:
            yield Choice(ours[key], entry, f"model_init_kwargs.{key}")


def _dataset_options(value: Any) -> Iterable[Choice]:
    """Tokenised records are recognised, and no special token is added to a text that has it."""
    options = mapping("dataset_kwargs", value)
    only("dataset_kwargs", options, "skip_prepare_dataset add_special_tokens append_concat_token")
    if unused := sorted(options.keys() & {"add_special_tokens", "append_concat_token"}):
        warn(f"dataset_kwargs has {' and '.join(unused)}, which is not used. `xlatune inspect` shows the tokens.")
    return ()


def _mixture(value: Any) -> Iterator[Choice]:
    if not value:
        return
    if not isinstance(value, list) or not all(isinstance(entry, dict) and "path" in entry for entry in value):
        raise UserError("datasets must be a list of mappings, each with a path.")
    names: list[str] = []
    for entry in value:
        only("datasets", entry, "path name split data_files")
        is_files = entry["path"] in ("json", "csv", "parquet", "text", "arrow")
        if is_files != bool(entry.get("data_files")):
            raise UserError("In datasets, data_files goes with a path such as json. Or use dataset_name.")
        names += coerce("data_files", entry["data_files"] if is_files else entry["path"], list[str])
    (name, split), *others = ((entry.get("name"), entry.get("split", "train")) for entry in value)
    if any(other != (name, split) for other in others):
        raise UserError("All entries of datasets must have the same name and split.")
    yield Choice("dataset_name", names, "datasets")
    yield Choice("dataset_config", name, "the name in datasets")
    yield Choice("dataset_train_split", split, "the split in datasets", not any("split" in entry for entry in value))


def _training(value: Any) -> Iterable[Choice]:
    if coerce("do_train", value, bool | None) is False:
        raise UserError(
            "do_train is false, but this would train. Remove it to train. To look without training, "
            "use `xlatune inspect`, or SFTTrainer's evaluate() with no do_train."
        )
    return ()


def _grouping(value: Any) -> Iterable[Choice]:
    return [_shuffled("group_by_length")] if coerce("group_by_length", value, bool | None) else []


def _shuffled(spelling: str) -> Choice:
    say(
        f"{spelling} shuffles the examples here, and does not group them: a TPU's sequences all have one length, "
        "and other devices pad none. What saves padding is packing=true."
    )
    return Choice("train_sampling_strategy", "random", spelling)


def _switch(spelling: str, name: str, meaning: Any) -> Callable[[Any], Iterable[Choice]]:
    return lambda value: [Choice(name, meaning, spelling)] if coerce(spelling, value, bool | None) else []


TRANSLATED: dict[str, Callable[[Any], Iterable[Choice]]] = {
    "fsdp_config": _fsdp,
    "accelerator_config": _accelerator,
    "model_init_kwargs": _model_options,
    "dataset_kwargs": _dataset_options,
    "datasets": _mixture,
    "do_train": _training,
    "group_by_length": _grouping,
    "use_cpu": _switch("use_cpu", "backend", "cpu"),
    "shuffle_dataset": _switch("shuffle_dataset", "train_sampling_strategy", "random"),
    "auto_find_batch_size": _switch("auto_find_batch_size", "auto_fit", True),
    **alignment_handbook.TRANSLATED,
}
NAMES = {*RENAMED, *IDLE, *LIMITED, *TRANSLATED}


def _choices(given: Mapping[str, Any]) -> list[Choice]:
    choices: list[Choice] = []
    idle = []
    for name, value in given.items():
        word = str(getattr(value, "value", value))[:200]
        if name in LIMITED and word.lower() not in LIMITED[name][0]:
            written = "" if name in ("hub_token", "env") else f"={word}"
            refuse(f"xlatune cannot honour {name}{written}. {LIMITED[name][1]}")
        elif name in OTHERWISE and value is not None and word.lower() not in OTHERWISE[name][0]:
            warn(f"{name}={word} is not used. {OTHERWISE[name][1]}")
        elif name in IDLE and _is_on(value):
            idle.append(name)
        else:
            with noted():
                choices += _meaning(name, value, word)
    _note_idle(idle)
    if any(choice.name == "save_steps" and plain(choice.value) == 0 for choice in choices):
        choices = _never_saving(choices)
    spellings = {choice.spelling for choice in choices}
    return [choice for choice in choices if not _is_formality(choice, spellings)]


def _meaning(name: str, value: Any, word: str) -> Iterable[Choice]:
    if name in RENAMED and value is not None:
        if name == "warmup_ratio" and coerce(name, value, float) >= 1:
            raise UserError("warmup_ratio is a share of the run, below 1. For a count, use warmup_steps.")
        return [Choice(RENAMED[name], value, f"{name} (another name for {RENAMED[name]})")]
    if name in TRANSLATED:
        return TRANSLATED[name](value)
    if name == "train_sampling_strategy" and word in _BY_LENGTH:
        return [_shuffled(f"{name}={word}")]
    if name == "optim" and word in _LOW_BIT_ADAMW:
        say(f"optim={word} is taken as AdamW with float32 state, 8 bytes a trained weight. adafactor needs less.")
    if name == "optim" and word in (*_ADAMW, *_LOW_BIT_ADAMW):
        value = "adamw_torch"
    return [] if name in NAMES else [Choice(name, value, name)]


def _never_saving(choices: list[Choice]) -> list[Choice]:
    """To transformers, save_steps=0 means that no count of steps leads to a checkpoint."""
    by_steps = [c for c in choices if c.name == "save_steps" or (c.name, plain(c.value)) == ("save_strategy", "steps")]
    return [*(c for c in choices if c not in by_steps), Choice("save_strategy", "no", "save_steps=0", is_implied=True)]


def _is_formality(choice: Choice, spellings: Collection[str]) -> bool:
    """Whether TRL itself needs this value beside another setting, which is then the one that is meant."""
    if choice.spelling == "dataset_train_split":  # it calls a mixture train, whichever splits that is made of
        return choice.value == "train" and "datasets" in spellings
    is_off = choice.name == "gradient_checkpointing" and plain(choice.value) == 0
    if is_off and "fsdp_config.activation_checkpointing" in spellings:  # it refuses to have both on
        say(f"fsdp_config.activation_checkpointing checkpoints each layer though {choice.spelling} is off, as in TRL.")
        return True
    return False


def _note_ignored(names: Collection[str]) -> None:
    if names:
        say(f"With no effect beside the other settings, as in TRL: {', '.join(names)}.")


@all_at_once()
def translate(given: Mapping[str, Any]) -> dict[str, Any]:
    """The same settings under our names."""
    settings = {name: choice.value for name, (_, choice) in settle([_choices(given)]).items()}
    # The hub's settings stay, since a script may call trainer.push_to_hub.
    ignored = [k for k in ignored_settings(settings) if not (k.startswith("hub_") or is_default(k, settings[k]))]
    _note_ignored(ignored)
    return {name: value for name, value in settings.items() if name not in ignored}


@all_at_once()
def combine(defaults: Mapping[str, Any], written: Mapping[str, Any], overriding: Mapping[str, Any]) -> dict[str, Any]:
    """Under our names. Flags override a file and keywords an object, and all of them what the object merely holds."""
    written = {name: value for name, value in written.items() if name not in overriding}
    settled = settle([_choices(layer) for layer in (defaults, written, overriding)])
    settings = {name: choice.value for name, (_, choice) in settled.items()}
    in_writing, last = ([name for name in settled if settled[name][0] == layer] for layer in (1, 2))
    ignored = ignored_settings(settings)
    _note_ignored([name for name in in_writing if name in ignored])
    for name in last:
        if name in ignored and not is_default(name, settings[name]):
            refuse(f"{name} would have no effect: {ignored[name]}.")
    steps = plain(settings.get("max_steps"))
    if "num_train_epochs" in in_writing + last and isinstance(steps, float) and steps > 0:
        say("max_steps overrides num_train_epochs, as in TRL. To go by epochs, set max_steps=-1.")
    return {name: value for name, value in settings.items() if name not in ignored}
