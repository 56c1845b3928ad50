"""The settings that all objectives share, in groups. One that TRL also has keeps TRL's name and meaning."""

from dataclasses import MISSING, dataclass
from typing import TYPE_CHECKING, Any, Literal

from xlatune.config.functions import Function
from xlatune.config.setting import AtLeast, Condition, Role, setting, token_setting

Scheduler = Literal[
    "linear",
    "cosine",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "warmup_stable_decay",
]
Strategy = Literal["no", "steps", "epoch"]
Remat = bool | Literal["mlp"]
if TYPE_CHECKING:  # typeshed's MaybeNone: a caller may give None, and what reads a run that is set up need not check
    NoneUntilSetUp = Any
else:
    NoneUntilSetUp = None

FIXED, FREE, INDIRECT, LENGTH = Role.FIXED, Role.FREE, Role.INDIRECT, Role.LENGTH

_ADAPTER = Condition(lambda c: c.use_peft, "only an adapter has it. Add use_peft=true")
NEW_ADAPTER = Condition(lambda c: not c.adapter_name_or_path, "the given adapter has settings of its own")
_FOUR_BITS = Condition(lambda c: c.load_in_4bit, "load_in_4bit is not set")
_IMAGES = Condition(lambda c: not c.ignore_images, "ignore_images is set")
_ADAMW = Condition(lambda c: c.optim != "adafactor", "optim is adafactor. Remove one of the two")
_WARMUP = Condition(
    lambda c: c.lr_scheduler_type != "constant", "a constant schedule has none. Use constant_with_warmup"
)
_FITTING = Condition(lambda c: c.auto_fit, "auto_fit is false")
PUSH = Condition(lambda c: c.push_to_hub, "push_to_hub is not set")
_PATIENCE = Condition(lambda c: c.early_stopping_patience, "early_stopping_patience is not set")
_SWEEP = Condition(lambda c: c.sweep, "sweep is not set")
_ANSWERS = Condition(lambda c: c.grades_answers, "no evaluation generates answers. Set eval_generate")
_EVAL_BY_STEPS = Condition(
    lambda c: c.eval_strategy in (None, "steps"), "eval_strategy is {eval_strategy}. Remove one of the two"
)
_SAVE_BY_STEPS = Condition(
    lambda c: c.save_strategy == "steps", "save_strategy is {save_strategy}. Remove one of the two"
)


@dataclass(kw_only=True)
class ModelSettings:
    """Model."""

    model_name_or_path: str = setting(INDIRECT, "", "A hub id, or a model's folder with safetensors. Required.")
    model_revision: str | None = setting(INDIRECT, None, "The branch, tag or commit of a hub model.")
    trust_remote_code: bool = setting(FREE, False, "Run the Python code that a model's repository ships.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        FREE, "auto", "The type to compute in; auto suits the device. Trained weights always have float32 masters."
    )
    bf16: bool = setting(FREE, False, "The same as dtype=bfloat16.")
    fp16: bool = setting(FREE, False, "The same as dtype=float16.")


@dataclass(kw_only=True)
class AdapterSettings:
    """Adapters."""

    use_peft: bool = setting(FIXED, False, "Train a LoRA adapter, not the whole model.")
    adapter_name_or_path: str | None = setting(
        INDIRECT, None, "An adapter to go on training, with its own rank and layers.", needs=[_ADAPTER]
    )
    lora_r: int = setting(FIXED, 16, "The adapter's rank.", least=1, needs=[_ADAPTER, NEW_ADAPTER])
    lora_experts_r: int | None = setting(
        FIXED,
        None,
        "Its rank on a mixture's experts, at the same scale; 0 leaves them out. Unset: lora_r.",
        least=0,
        needs=[_ADAPTER, NEW_ADAPTER],
    )
    lora_alpha: int = setting(
        FIXED, 32, "The adapter's output is scaled by lora_alpha / lora_r.", least=1, needs=[_ADAPTER, NEW_ADAPTER]
    )
    lora_dropout: float = setting(FIXED, 0.0, "Dropout on its input.", least=0, below=1, needs=[_ADAPTER, NEW_ADAPTER])
    lora_target_modules: list[str] | None = setting(
        FIXED, None, "Layer names, or one regular expression. Unset: all-linear.", needs=[_ADAPTER, NEW_ADAPTER]
    )
    lora_modules_to_save: list[str] | None = setting(
        FIXED, None, "Layers to train whole, beside the adapter.", needs=[_ADAPTER, NEW_ADAPTER]
    )
    use_rslora: bool = setting(FIXED, False, "Scale by lora_alpha / sqrt(lora_r).", needs=[_ADAPTER, NEW_ADAPTER])
    use_dora: bool = setting(
        FIXED, False, "Train each output's magnitude apart from its direction (DoRA).", needs=[_ADAPTER, NEW_ADAPTER]
    )
    load_in_4bit: bool = setting(FIXED, False, "Hold frozen linears and experts in 4 bits (QLoRA).", needs=[_ADAPTER])
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = setting(FIXED, "nf4", "The 4-bit format.", needs=[_FOUR_BITS])
    use_bnb_nested_quant: bool = setting(FIXED, False, "Quantise the 4-bit scales too.", needs=[_FOUR_BITS])


@dataclass(kw_only=True)
class DataSettings:
    """Data."""

    dataset_name: str | list[str] | None = setting(INDIRECT, None, "Files, folders, globs, URLs or hub ids.")
    dataset_weights: list[float] | None = setting(FIXED, None, "Each set's share of an epoch. Unset: its size.")
    dataset_fractions: list[float] | None = setting(
        FIXED, None, "For each set, the share of its training records to take, from its start. Unset: all."
    )
    dataset_config: str | None = setting(INDIRECT, None, "The configuration of a hub data set.")
    dataset_train_split: str = setting(INDIRECT, "train", "The split to train on.")
    dataset_test_split: str = setting(INDIRECT, "test", "The split to evaluate on.")
    dataset_streaming: bool = setting(INDIRECT, False, "Read only as much as max_steps or max_examples needs.")
    max_examples: int | None = token_setting(FIXED, None, "Read at most this many records of each set.", least=1)
    eval_dataset_name: dict[str, str | list[str]] | str | list[str] | None = setting(
        INDIRECT, None, "Evaluation data, given like dataset_name. A mapping names sets with their own metrics."
    )
    eval_fraction: float | None = setting(
        FIXED, None, "Hold this share of the training data out for evaluation; above 1, this many examples.", least=1e-9
    )
    split_seed: int | None = setting(
        FIXED,
        None,
        "The seed of what is held out, of the folds, and of the questions asked. Unset: seed.",
        least=0,
        below=2**53,
    )
    dataset_messages_field: str | None = token_setting(FIXED, None, "The column that holds a conversation.")
    dataset_prompt_field: list[str] | None = token_setting(FIXED, None, "The question's column; several are joined.")
    dataset_completion_field: str | None = token_setting(FIXED, None, "The column of the answer.")
    dataset_filter: list[str] | None = token_setting(
        FIXED, None, "Take only the records that meet each entry, such as safe=true, lang!=de or score>=4."
    )
    dataset_ignore_columns: list[str] | None = token_setting(FIXED, None, "Read the records without these columns.")
    dataset_system_field: str | None = token_setting(FIXED, None, "The column of the system prompt.")
    system_prompt: str | None = token_setting(
        FIXED, None, "The system turn of each conversation that has none. Unset: the one of a tuned model. '': none."
    )
    dataset_columns: list[str] | None = token_setting(INDIRECT, None, "Column names, for a table with no header.")
    dataset_encoding: str | None = token_setting(INDIRECT, None, "That of files that are not Unicode, as cp1252.")
    dataset_quoted_cells: bool | None = token_setting(
        FIXED, None, "Whether quotes in a TSV enclose a cell, or are characters. Unset: as the file shows."
    )
    dataset_num_proc: int | None = setting(FREE, None, "Processes that tokenise. Unset: one a core, up to 16.", least=1)
    chat_template_path: str | None = token_setting(INDIRECT, None, "A Jinja file, a tokenizer's name, or chatml.")
    chat_template: str | None = token_setting(INDIRECT, None, "Jinja text, in place of chat_template_path.")
    use_chat_template: bool | None = token_setting(
        FIXED, None, "For a question and its answer. Unset: unless they are named prompt and completion."
    )
    allow_dropped_content: bool = token_setting(FIXED, False, "Train although the template leaves out tools or a turn.")
    eos_token: str | None = token_setting(FIXED, None, "The token that ends a text. Unset: the tokenizer's.")
    overlong_examples: Literal["cut", "drop"] = setting(FIXED, "cut", "For an example longer than max_length.")
    max_length: int | NoneUntilSetUp = setting(
        FIXED,
        AtLeast(1024),
        "The sequence length. Unset, it grows to hold every example whole. None fits the longest, however short.",
        least=2,
    )
    packing: bool = setting(FIXED, True, "Pack several examples into a sequence. They never see each other.")
    train_sampling_strategy: Literal["random", "sequential"] = setting(
        FIXED, "random", "The order of the packed sequences in an epoch."
    )
    data_seed: int | None = setting(FIXED, None, "The seed of the data's order. Unset: seed.", least=0, below=2**53)
    dataloader_drop_last: bool = setting(FIXED, False, "Leave out an epoch's last step if it has too few sequences.")


@dataclass(kw_only=True)
class ImageSettings:
    """Images."""

    dataset_image_field: str | None = token_setting(FIXED, None, "Unset: image or images.", needs=[_IMAGES])
    ignore_images: bool = token_setting(FIXED, False, "Train on the text alone, without the images and their marks.")
    fetch_image_urls: bool = token_setting(FREE, False, "Download images from web addresses.", needs=[_IMAGES])
    max_image_tokens: int | None = token_setting(
        FIXED, None, "Scale images down to this many tokens. Unset: the processor's size.", least=1, needs=[_IMAGES]
    )
    train_projector: bool = setting(
        FIXED, False, "Train the layers between the tower and the language model, whole.", needs=[_IMAGES, NEW_ADAPTER]
    )
    train_vision_tower: bool = setting(
        FIXED, False, "Train the vision tower too; with use_peft, through the adapter.", needs=[_IMAGES, NEW_ADAPTER]
    )


@dataclass(kw_only=True)
class OptimisationSettings:
    """Optimisation."""

    per_device_train_batch_size: int = setting(INDIRECT, 4, "Packed sequences a device and micro-batch.", least=1)
    per_device_eval_batch_size: int | None = setting(FREE, None, "For evaluation. Unset: as in training.", least=1)
    batch_is_global: bool = setting(INDIRECT, False, "Read both batch sizes as those of all devices together.")
    gradient_accumulation_steps: int = setting(INDIRECT, 1, "Micro-batches in a step.", least=1)
    gradient_checkpointing: Remat | None = setting(
        FREE, None, "Activation checkpointing of layers or MLPs. Unset: as little as fits; on a CPU or TorchTPU, all."
    )
    auto_fit: bool = setting(FREE, True, "Split micro-batches and checkpoint as memory needs. The global batch stays.")
    device_memory_gib: float | None = setting(
        FREE, None, "The memory to fit into. Unset: all of a device's.", least=1e-9, needs=[_FITTING]
    )
    num_train_epochs: float = setting(LENGTH, 3.0, "Epochs to train for.", least=0)
    max_steps: int = setting(LENGTH, -1, "Steps to train for. When positive, it overrides num_train_epochs.", least=-1)
    optim: Literal["adamw_torch", "adamw_torch_fused", "adamw_torch_xla", "adamw", "adafactor"] = setting(
        FIXED, "adamw_torch", "The optimizer. All spellings of AdamW mean the same."
    )
    learning_rate: float | None = setting(FIXED, None, "The peak rate. Unset: 2e-4 for an adapter, else 2e-5.", least=0)
    lr_scheduler_type: Scheduler = setting(FIXED, "linear", "The schedule, as transformers defines it.")
    lr_scheduler_kwargs: dict[str, Any] | None = setting(FIXED, None, 'Such as {"min_lr_rate": 0.1}.')
    warmup_steps: float = setting(FIXED, 0, "Steps of warm-up; below 1, a share of the run.", least=0, needs=[_WARMUP])
    weight_decay: float = setting(FIXED, 0.0, "Decoupled weight decay, on all but biases and norms.", least=0)
    adam_beta1: float = setting(FIXED, 0.9, "AdamW's decay of the mean gradient.", least=0, below=1, needs=[_ADAMW])
    adam_beta2: float = setting(FIXED, 0.999, "AdamW's decay of its second moment.", least=0, below=1, needs=[_ADAMW])
    adam_epsilon: float = setting(FIXED, 1e-8, "Added to AdamW's denominator.", least=1e-30, needs=[_ADAMW])
    max_grad_norm: float = setting(FIXED, 1.0, "Clip the gradient to this norm; 0 does not clip.", least=0)
    router_aux_loss_coef: float | None = setting(
        FIXED, None, "The weight of a mixture of experts' balancing loss. Unset: the model's own.", least=0
    )
    neftune_noise_alpha: float | None = setting(
        FIXED, None, "Add noise of this size to the embeddings while training (NEFTune). Usually 5 to 15.", least=0
    )
    seed: int = setting(FIXED, 42, "Decides the order of the data, new weights and dropout.", least=0, below=2**53)


@dataclass(kw_only=True)
class OutputSettings:
    """Output."""

    output_dir: str = setting(FREE, MISSING, "A folder or URL for the model, metrics and checkpoints. Required.")
    logging_steps: float = setting(FREE, 10, "Steps between log lines; below 1, a share of the run.", least=1e-9)
    eval_strategy: Strategy | None = setting(FREE, None, "When to evaluate, besides at the end. Unset: by eval_steps.")
    eval_steps: float | None = setting(
        FREE, None, "Steps between evaluations; below 1, a share of the run.", least=1e-9, needs=[_EVAL_BY_STEPS]
    )
    eval_on_start: bool = setting(FREE, False, "Evaluate before the first step too.")
    report_to: list[Literal["tensorboard", "wandb", "trackio", "mlflow", "all"]] | None = setting(
        FREE, None, "Where else the metrics go. all takes those that are installed."
    )
    run_name: str | None = setting(FREE, None, "The run's name in those trackers. Unset: that of output_dir.")
    sample_prompts: list[str] | None = setting(
        FREE, None, "Questions for the model to answer before training, at each evaluation and at the end."
    )
    sample_max_tokens: int = setting(FREE, 200, "The most tokens in such an answer.", least=1)
    profile_steps: list[int] | None = setting(FREE, None, "The step to profile, or the first and the last.")
    push_to_hub: bool = setting(FREE, False, "Upload the result to the Hugging Face hub.")
    hub_model_id: str | None = setting(FREE, None, "Its name on the hub. Unset: that of output_dir.", needs=[PUSH])
    hub_private_repo: bool = setting(FREE, True, "Make a new repository private.", needs=[PUSH])


@dataclass(kw_only=True)
class CheckpointSettings:
    """Checkpoints."""

    save_strategy: Literal["no", "steps", "epoch", "best"] = setting(
        FREE, "steps", "When to save a checkpoint. Unless it is no, also at the end."
    )
    save_steps: float = setting(
        FREE, 500, "Steps between checkpoints; below 1, a share of the run.", least=1e-9, needs=[_SAVE_BY_STEPS]
    )
    save_minutes: float | None = setting(
        FREE, None, "The longest time with no checkpoint. Unset: 30, or never with save_strategy=no.", least=1e-9
    )
    save_total_limit: int | None = setting(FREE, None, "Checkpoints to keep. Unset: all.", least=1)
    load_best_model_at_end: bool | NoneUntilSetUp = setting(
        FIXED, None, "Make the best step the result. Unset: if it is told by another figure than the loss or reward."
    )
    metric_for_best_model: str | None = setting(
        INDIRECT, None, "The figure of an evaluation that tells the best step. Unset: its loss, or its reward."
    )
    greater_is_better: bool | None = setting(INDIRECT, None, "Unset: unless its name is an error's, as loss or rmse.")
    early_stopping_patience: int | None = setting(
        FIXED, None, "End after this many evaluations in a row with no gain, and keep the best step.", least=1
    )
    early_stopping_threshold: float = setting(
        FIXED, 0.0, "A smaller gain does not count as one.", least=0, needs=[_PATIENCE]
    )
    max_minutes: float | None = setting(FREE, None, "Save and stop before this much time has passed.", least=1e-9)
    resume_from_checkpoint: bool | str | None = setting(
        FREE, None, "A checkpoint, or true for the latest. Unset: resume if there is one."
    )
    overwrite_output_dir: bool = setting(FREE, False, "Replace a finished run, or another run, in output_dir.")


@dataclass(kw_only=True)
class SweepSettings:
    """Sweeps."""

    sweep: dict[str, Any] | None = setting(FREE, None, 'A grid of trials, as {"learning_rate": [1e-4, 3e-4]}.')
    sweep_prune: bool = setting(FREE, False, "Drop a trial that is clearly behind an earlier one.", needs=[_SWEEP])


@dataclass(kw_only=True)
class AnswerSettings:
    """Generated answers, for `xlatune sft` and `xlatune dpo`."""

    metric_funcs: list[Function] | None = setting(
        FREE, None, "Score the answers of each evaluation. They are called as rewards are, with a column reference."
    )
    answer_pattern: str | None = setting(FREE, None, "A regular expression whose last match is the final answer.")
    eval_generate: bool = setting(FREE, False, "Answer the held-out questions, also if no metric asks for that.")
    eval_num_answers: int | None = setting(
        FREE, None, "Ask only this many of them, always the same.", least=1, needs=[_ANSWERS]
    )
    eval_max_new_tokens: int | None = setting(
        FREE, None, "The most tokens in an answer. Unset: twice the longest reference.", least=1, needs=[_ANSWERS]
    )


@dataclass(kw_only=True)
class HardwareSettings:
    """Hardware."""

    backend: Literal["auto", "xla", "torchtpu", "cuda", "cpu"] = setting(FREE, "auto", "auto takes a TPU, else a GPU.")
    num_devices: int | None = setting(
        FREE, None, "GPUs, CPU processes, or virtual devices for XLA on a CPU. Unset: every accelerator.", least=1
    )
    mesh: str | None = setting(
        FREE, None, "Sizes of data, fsdp, expert, context and tensor, as in data=2,fsdp=4. Unset: fsdp and expert."
    )
    attention_kernel: Literal["auto", "plain", "splash", "flex", "sdpa"] = setting(
        FREE, "auto", "auto takes the device's fast kernel. On a CPU, splash runs through Pallas' interpreter."
    )
    experts_kernel: Literal["auto", "plain", "megablox", "grouped_mm"] = setting(
        FREE, "auto", "The same for a mixture's grouped matmuls. megablox is interpreted on a CPU too."
    )
    matmul_precision: Literal["default", "int8"] = setting(
        FIXED, "default", "int8 rounds both factors of the large matmuls while training, on XLA."
    )
    xla_strategy: Literal["spmd", "fsdpv2", "classic"] = setting(
        FREE, "spmd", "spmd is the tuned step. fsdpv2 and classic are torch_xla's two FSDP wrappers."
    )
    scan_layers: bool = setting(FREE, True, "On XLA, compile layers that are alike once, and run them in a scan.")
    torch_compile: bool | None = setting(FREE, None, "Compile each layer, except on xla. Unset: unless on cpu.")
    check_step: bool | None = setting(
        FREE, None, "Before step 1, hold a few layers' step to transformers on the host. Unset: on a TPU or a GPU."
    )


class OfSomeObjectives:
    """Settings that shared code reads and only some objectives have, as they are for the others."""

    assistant_only_loss: bool = True
    completion_only_loss: bool = True
    split_long_text: bool = True
    dataset_text_field: str | None = None
    dataset_chosen_field: str | None = None
    dataset_rejected_field: str | None = None
    dataset_label_field: str | None = None
    dataset_good_label: str | bool | None = None
    ref_model_name_or_path: str | None = None
    disable_dropout: bool = False
    metric_funcs: list[Function] | None = None
    answer_pattern: str | None = None
