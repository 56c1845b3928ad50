"""The settings of a run, checked when built. One that TRL also has keeps TRL's name and meaning."""

import functools
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, Literal, Self

from xlatune.config import trl_names
from xlatune.config.values import coerce
from xlatune.distributed.mesh import parse_mesh
from xlatune.errors import UserError, did_you_mean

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


def setting(default: Any, help: str, *, least: float | None = None, below: float | None = None) -> Any:
    return field(default=default, metadata={"help": help, "least": least, "below": below})


@dataclass(kw_only=True)
class SFTConfig:
    # Model
    model_name_or_path: str = setting("", "A hub id, or a folder with a config, a tokenizer and safetensors.")
    model_revision: str | None = setting(None, "The branch, tag or commit of a hub model.")
    trust_remote_code: bool = setting(False, "Run the Python code that a model's repository ships.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto", "The type to compute in; auto suits the device. Trained weights always have float32 masters."
    )
    bf16: bool = setting(False, "The same as dtype=bfloat16.")
    fp16: bool = setting(False, "The same as dtype=float16.")

    # Adapters
    use_peft: bool = setting(False, "Train a LoRA adapter, not the whole model.")
    adapter_name_or_path: str | None = setting(None, "An adapter to go on training, with its own rank and layers.")
    lora_r: int = setting(16, "The adapter's rank.", least=1)
    lora_alpha: int = setting(32, "The adapter's output is scaled by lora_alpha / lora_r.", least=1)
    lora_dropout: float = setting(0.0, "Dropout on the adapter's input.", least=0, below=1)
    lora_target_modules: list[str] | None = setting(None, "Layer names, or one regular expression. Unset: all-linear.")
    lora_modules_to_save: list[str] | None = setting(None, "Layers to train whole, beside the adapter.")
    use_rslora: bool = setting(False, "Scale by lora_alpha / sqrt(lora_r).")
    use_dora: bool = setting(False, "Train each output's magnitude apart from its direction (DoRA).")
    load_in_4bit: bool = setting(False, "Hold the frozen linear layers in 4 bits (QLoRA).")
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = setting("nf4", "Their number format.")
    use_bnb_nested_quant: bool = setting(False, "Round their scales as double quantisation does.")

    # Data
    dataset_name: str | list[str] | None = setting(None, "Training data: files, folders, globs, URLs or hub ids.")
    dataset_weights: list[float] | None = setting(None, "Each set's share of an epoch's examples. Unset: its size.")
    dataset_config: str | None = setting(None, "The configuration of a hub data set.")
    dataset_train_split: str = setting("train", "The split to train on.")
    dataset_test_split: str = setting("test", "The split to evaluate on.")
    dataset_streaming: bool = setting(False, "Read only as much as max_steps or max_examples needs.")
    max_examples: int | None = setting(None, "Read at most this many records of each set.", least=1)
    eval_dataset_name: str | list[str] | None = setting(None, "Evaluation data, given like dataset_name.")
    eval_fraction: float | None = setting(
        None, "Hold this share of the training data out for evaluation.", least=1e-9, below=1
    )
    dataset_text_field: str | None = setting(None, "The column to learn as plain text.")
    dataset_messages_field: str | None = setting(None, "The column that holds a conversation.")
    dataset_prompt_field: list[str] | None = setting(None, "The column of the question; several are joined.")
    dataset_completion_field: str | None = setting(None, "The column of the answer.")
    dataset_system_field: str | None = setting(None, "The column of the system prompt.")
    dataset_columns: list[str] | None = setting(None, "The columns' names, for a table with no header row.")
    dataset_encoding: str | None = setting(None, "The encoding of files that are not Unicode, such as cp1252.")
    dataset_num_proc: int | None = setting(None, "Processes that tokenise. Unset: one a core, up to 16.", least=1)
    chat_template_path: str | None = setting(None, "A Jinja file, a tokenizer to take the template from, or chatml.")
    use_chat_template: bool | None = setting(
        None, "For a question and its answer. Unset: unless they are named prompt and completion."
    )
    allow_dropped_content: bool = setting(False, "Train although the template leaves out tools or a turn.")
    eos_token: str | None = setting(None, "The token that ends a text. Unset: the tokenizer's.")
    overlong_examples: Literal["cut", "drop"] = setting("cut", "What to do with an example longer than max_length.")
    split_long_text: bool = setting(True, "Spread a long plain text over rows, where it would count as over-long.")
    max_length: int = setting(1024, "Tokens in a row, and so in the longest example.", least=2)
    packing: bool = setting(True, "Put several examples in a row. They never see each other.")
    assistant_only_loss: bool = setting(True, "In a conversation, learn the assistant's turns only.")
    completion_only_loss: bool = setting(True, "Of a prompt and a completion, learn the completion only.")
    train_sampling_strategy: Literal["random", "sequential"] = setting("random", "The order of rows in an epoch.")
    data_seed: int | None = setting(None, "Decides that order. Unset: seed.", least=0, below=2**53)
    dataloader_drop_last: bool = setting(False, "Leave out an epoch's last step if it has too few rows.")

    # Optimisation
    per_device_train_batch_size: int = setting(4, "Rows on each device in one pass.", least=1)
    per_device_eval_batch_size: int | None = setting(None, "The same for evaluation. Unset: as in training.", least=1)
    batch_is_global: bool = setting(False, "Read those two as the rows of all devices together.")
    gradient_accumulation_steps: int = setting(1, "Passes in one step.", least=1)
    gradient_checkpointing: Remat | None = setting(
        None, "Recompute each layer in the backward pass, or only its MLP. Unset: as little as fits; on a CPU, all."
    )
    auto_fit: bool = setting(True, "Split a pass, and recompute more, as memory needs. The global batch stays.")
    device_memory_gib: float | None = setting(None, "The memory to fit into. Unset: all of a device's.", least=1e-9)
    num_train_epochs: float = setting(3.0, "Passes over the data.", least=0)
    max_steps: int = setting(-1, "Steps to train for. When positive, it overrides num_train_epochs.", least=-1)
    optim: Literal["adamw_torch", "adamw_torch_fused", "adamw_torch_xla", "adamw", "adafactor"] = setting(
        "adamw_torch", "The optimizer. All spellings of AdamW mean the same."
    )
    learning_rate: float | None = setting(None, "The peak rate. Unset: 2e-4 for an adapter, else 2e-5.", least=0)
    lr_scheduler_type: Scheduler = setting("linear", "The schedule, as transformers defines it.")
    lr_scheduler_kwargs: dict[str, Any] | None = setting(None, 'Its arguments, such as {"min_lr_rate": 0.1}.')
    warmup_steps: float = setting(0, "Steps of warm-up; below 1, a share of the run.", least=0)
    weight_decay: float = setting(0.0, "Decoupled weight decay, on all but biases and norms.", least=0)
    adam_beta1: float = setting(0.9, "AdamW's decay of the mean gradient.", least=0, below=1)
    adam_beta2: float = setting(0.999, "AdamW's decay of the mean squared gradient.", least=0, below=1)
    adam_epsilon: float = setting(1e-8, "Added to AdamW's denominator.", least=1e-30)
    max_grad_norm: float = setting(1.0, "Clip the gradient to this norm; 0 does not clip.", least=0)
    router_aux_loss_coef: float | None = setting(
        None, "The weight of a mixture of experts' balancing loss. Unset: the model's own.", least=0
    )
    seed: int = setting(42, "Decides the order of the data, new weights and dropout.", least=0, below=2**53)

    # Output
    output_dir: str = setting(MISSING, "A folder or URL for the model, the metrics and the checkpoints.")
    logging_steps: float = setting(10, "Steps between log lines; below 1, a share of the run.", least=1e-9)
    eval_strategy: Strategy | None = setting(None, "When to evaluate, besides at the end. Unset: by eval_steps.")
    eval_steps: float | None = setting(None, "Steps between evaluations; below 1, a share of the run.", least=1e-9)
    eval_on_start: bool = setting(False, "Evaluate before the first step too.")
    report_to: list[Literal["tensorboard", "wandb", "all"]] | None = setting(None, "Where else the metrics go.")
    run_name: str | None = setting(None, "The run's name in Weights & Biases. Unset: that of output_dir.")
    sample_prompts: list[str] | None = setting(None, "Questions for the trained model to answer at the end.")
    profile_steps: list[int] | None = setting(None, "The step to profile, or the first and the last.")
    push_to_hub: bool = setting(False, "Upload the result to the Hugging Face hub.")
    hub_model_id: str | None = setting(None, "Its name there. Unset: that of output_dir.")
    hub_private_repo: bool = setting(True, "Make a new repository private.")

    # Checkpoints
    save_strategy: Strategy = setting("steps", "When to save a checkpoint. Unless it is no, also at the end.")
    save_steps: float = setting(500, "Steps between checkpoints; below 1, a share of the run.", least=1e-9)
    save_minutes: float | None = setting(
        None, "The longest time with no checkpoint. Unset: 30, or never with save_strategy=no.", least=1e-9
    )
    save_total_limit: int | None = setting(None, "Checkpoints to keep. Unset: all.", least=1)
    load_best_model_at_end: bool = setting(False, "Make the step with the lowest evaluation loss the result.")
    max_minutes: float | None = setting(None, "Save and stop before this much time has passed.", least=1e-9)
    resume_from_checkpoint: bool | str | None = setting(
        None, "A checkpoint, or true for the latest. Unset: resume if there is one."
    )
    overwrite_output_dir: bool = setting(False, "Replace a finished run, or another run, in output_dir.")

    # Hardware
    backend: Literal["auto", "xla", "torchtpu", "cuda", "cpu"] = setting(
        "auto", "The engine. auto prefers a TPU, then a GPU."
    )
    num_devices: int | None = setting(
        None, "GPUs, CPU processes, or virtual devices for XLA on a CPU. Unset: every accelerator.", least=1
    )
    mesh: str | None = setting(
        None,
        "Sizes of the axes data, fsdp, context and tensor, as in data=2,fsdp=4. Unset: all on fsdp.",
    )
    attention_kernel: Literal["auto", "plain", "splash", "flex", "sdpa"] = setting(
        "auto", "auto takes the device's fast kernel. On a CPU, splash runs through Pallas' interpreter."
    )
    xla_strategy: Literal["spmd", "classic"] = setting("spmd", "classic is XlaFullyShardedDataParallel.")
    scan_layers: bool = setting(True, "On XLA, compile layers that are alike once, and run them in a loop.")
    torch_compile: bool | None = setting(None, "Compile each layer, on any backend but xla. Unset: unless it is cpu.")
    compilation_cache: bool = setting(True, "Keep compiled TPU programs on disk for the next run.")

    def __post_init__(self) -> None:
        for entry in fields(self):
            value = coerce(entry.name, getattr(self, entry.name), entry.type)
            setattr(self, entry.name, value)
            least, below = entry.metadata["least"], entry.metadata["below"]
            if value is not None and least is not None and value < least:
                bound = "above 0" if 0 < least < 1 else f"at least {least}"
                raise UserError(f"{entry.name} must be {bound}, not {value}.")
            if value is not None and below is not None and value >= below:
                raise UserError(f"{entry.name} must be below {below}, not {value}.")
        if self.max_length % parse_mesh(self.mesh).get("context", 1):
            raise UserError(f"The context axis of mesh={self.mesh} must divide max_length={self.max_length}.")
        self._check_together()
        self._check_data()

    def _check_together(self) -> None:
        if self.max_steps == 0 or (self.max_steps < 0 and self.num_train_epochs == 0):
            raise UserError("The run would have no step. Set max_steps or num_train_epochs above 0.")
        for name in ("logging_steps", "eval_steps", "save_steps", "warmup_steps"):
            value = getattr(self, name)
            if value and value > 1 and not value.is_integer():
                raise UserError(f"{name} is a whole number of steps or a share below 1, not {value}.")
        if self.bf16 + self.fp16 + (self.dtype in ("bfloat16", "float16") and self.dtype != self.asked_dtype) > 1:
            raise UserError("dtype, bf16 and fp16 ask for different types. Set only one of them.")
        if not self.use_peft:
            self._refuse_changed(
                ("lora_", "use_rslora", "use_dora", "load_in_4bit", "adapter_"),
                "only an adapter has it. Add use_peft=true",
            )
        if self.adapter_name_or_path:
            self.check_adapter_is_left_alone()
        if not self.load_in_4bit:
            self._refuse_changed(("bnb_", "use_bnb_"), "load_in_4bit is not set")
        if self.optim == "adafactor":
            self._refuse_changed(("adam_",), "optim is adafactor. Remove one of the two")
        if self.eval_strategy in ("no", "epoch"):
            self._refuse_changed(("eval_steps",), f"eval_strategy is {self.eval_strategy}. Remove one of the two")
        if self.save_strategy != "steps":
            self._refuse_changed(("save_steps",), f"save_strategy is {self.save_strategy}. Remove one of the two")
        if (steps := self.profile_steps) and not (len(steps) <= 2 and 1 <= steps[0] <= steps[-1]):
            raise UserError(f"profile_steps is one step, or the first and the last, not {steps}.")
        if self.sample_prompts and "://" in self.output_dir:
            raise UserError("sample_prompts needs a local output_dir, to load the result from.")
        if not self.auto_fit:
            self._refuse_changed(("device_memory_gib",), "auto_fit is false")
        if not self.push_to_hub:
            self._refuse_changed(("hub_",), "push_to_hub is not set")
        if self.lr_scheduler_type == "constant":
            self._refuse_changed(("warmup_steps",), "a constant schedule has none. Use constant_with_warmup")

    def _check_data(self) -> None:
        if any(weight <= 0 for weight in self.dataset_weights or ()):
            raise UserError("dataset_weights must all be above 0. To leave a set out, remove it from dataset_name.")
        pair = self.dataset_prompt_field or self.dataset_completion_field
        if sum(map(bool, (self.dataset_text_field, self.dataset_messages_field, pair))) > 1:
            raise UserError("Name the columns of one shape only: a text, a conversation, or a prompt and a completion.")
        if self.dataset_columns and len(self.dataset_columns) == 1:  # typed as a,b
            self.dataset_columns = self.dataset_columns[0].split(",")
        try:
            "".encode(self.dataset_encoding or "utf-8")
        except LookupError:
            raise UserError(f"dataset_encoding {self.dataset_encoding} is no encoding that Python knows.") from None

    def _refuse_changed(self, prefixes: tuple[str, ...], because: str) -> None:
        for entry in fields(self):
            if entry.name.startswith(prefixes) and getattr(self, entry.name) != entry.default:
                raise UserError(f"{entry.name} would have no effect: {because}.")

    def check_adapter_is_left_alone(self) -> None:
        self._refuse_changed(("lora_", "use_rslora", "use_dora"), "the given adapter has settings of its own")

    def with_model(self) -> Self:
        """A trainer is told its model apart from its settings, so only a run insists on it."""
        if not self.model_name_or_path:
            raise UserError("Set model_name_or_path: a run needs a model.")
        return self

    def for_devices(self, count: int) -> Self:
        """With batch sizes that are per device, for `count` devices that compute different rows."""
        if not self.batch_is_global:
            return self
        rows, evaluated = self.per_device_train_batch_size, self.per_device_eval_batch_size
        if rows % count:
            raise UserError(
                f"per_device_train_batch_size is here the batch of all {count} devices, so {rows} cannot be."
            )
        sizes: dict[str, Any] = {
            "per_device_train_batch_size": rows // count,
            "per_device_eval_batch_size": evaluated and -(-evaluated // count),
        }
        return replace(self, batch_is_global=False, **sizes)

    @property
    def asked_dtype(self) -> str:
        """`dtype`, with the `bf16` and `fp16` switches applied."""
        return "bfloat16" if self.bf16 else "float16" if self.fp16 else self.dtype

    @property
    def remat(self) -> Remat:
        return True if self.gradient_checkpointing is None else self.gradient_checkpointing

    @property
    def wants_evaluation(self) -> bool:
        return bool(
            self.eval_strategy in ("steps", "epoch")
            or self.eval_steps
            or self.eval_on_start
            or self.load_best_model_at_end
        )

    @property
    def peak_learning_rate(self) -> float:
        if self.learning_rate is not None:
            return self.learning_rate
        return 2e-4 if self.use_peft else 2e-5


def check_name(name: str) -> None:
    known = [entry.name for entry in fields(SFTConfig)]
    if name not in known and name not in trl_names.NAMES:
        raise UserError(f"There is no setting {name}.{did_you_mean(name, known) or ' `xlatune sft --help` lists all.'}")


def _taking_trls_names(initialise: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialise)
    def translating(self: SFTConfig, output_dir: str | None = None, **given: Any) -> None:
        for name in given:
            check_name(name)
        if not output_dir:
            raise UserError("Set output_dir: a run needs a folder to save to.")
        given = trl_names.translate(given)
        if given.get("report_to") in ([], ["none"]):
            del given["report_to"]
        initialise(self, output_dir=output_dir, **given)

    return translating


SFTConfig.__init__ = _taking_trls_names(SFTConfig.__init__)  # type: ignore[method-assign]
