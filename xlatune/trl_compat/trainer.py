"""The class that a TRL script builds."""

import json
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from types import SimpleNamespace
from typing import Any

from transformers import TrainerState
from transformers.trainer_utils import TrainOutput

from xlatune.checkpoint.ownership import write_own
from xlatune.checkpoint.record import read_run
from xlatune.config import SFTConfig
from xlatune.data.replay import replayable
from xlatune.distributed.rank import is_first_process
from xlatune.errors import UserError
from xlatune.export import exporting, hub
from xlatune.result import TrainResult
from xlatune.training.inputs import RunInputs
from xlatune.training.launch import run_given
from xlatune.trl_compat import arguments, datasets, saving
from xlatune.trl_compat.callbacks import Callbacks, checked
from xlatune.trl_compat.loaded import bare
from xlatune.trl_compat.user_model import UserModel
from xlatune.utils import storage
from xlatune.utils.console import say, speaking

_REFUSED = {
    "data_collator": "xlatune builds its own sequences. To learn answers only, set assistant_only_loss or give labels.",
    "compute_loss_func": "The loss is cross-entropy, taken inside the compiled step.",
    "compute_metrics": "An evaluation never holds the logits. Compute other metrics on trainer.model afterwards.",
    "preprocess_logits_for_metrics": "An evaluation never holds the logits.",
    "optimizers": "Set optim and lr_scheduler_type.",
    "optimizer_cls_and_kwargs": "Set optim.",
    "model_init": "Pass the model itself.",
}


class SFTTrainer:
    """Takes what TRL's does. Any further keyword is a setting, and overrides `args`."""

    is_fsdp_enabled = False  # scripts ask, in order to gather the weights. `model` is always whole

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        callbacks: Sequence[Any] | None = None,
        peft_config: Any = None,
        quantization_config: Any = None,
        formatting_func: Callable[[Any], Any] | None = None,
        tokenizer: Any = None,
        **settings: Any,
    ) -> None:
        self._is_first = is_first_process(os.environ, socket.gethostname())
        settings["data_collator"] = data_collator
        for name, cure in _REFUSED.items():
            if settings.pop(name, None) not in (None, (None, None)):
                raise UserError(f"xlatune cannot honour {name}. {cure}")
        is_named = model is None or isinstance(model, str | os.PathLike)
        self._user_model = UserModel(
            None if is_named else model, processing_class if tokenizer is None else tokenizer, peft_config
        )
        if tokenizer is not None and processing_class is not None and tokenizer is not processing_class:
            raise UserError("tokenizer is another name for processing_class, and the two differ. Keep one.")
        if self._user_model.is_adapted and settings.get("use_peft") is False:
            raise UserError("use_peft is false, but peft_config or the model has an adapter. Keep one.")
        named = model if is_named else bare(model).name_or_path or "unnamed"
        self._settings, self._format = arguments.keyword_settings(settings, named, quantization_config), formatting_func
        self._own_dtype = "float32" if is_named else bare(model).dtype
        self._callbacks = [checked(callback) for callback in callbacks or ()]
        self.args = SFTConfig(output_dir="trainer_output") if args is None else args
        self.train_dataset, self.eval_dataset, self.state = train_dataset, eval_dataset, TrainerState()
        self.state.is_world_process_zero = self._is_first
        self._read: tuple[str, dict[str, Any]] = "", {}
        self._config()  # so that what must be refused is refused now
        self._user_model.adapter()

    def _config(self) -> SFTConfig:
        """From `args` as it is now: a script may change it after building the trainer."""
        self.train_dataset, self.eval_dataset = replayable(self.train_dataset), replayable(self.eval_dataset)
        if self._read[0] != (now := repr(getattr(self.args, "__dict__", None))):
            self._read = now, arguments.settings_of(self.args, self._settings)
        values = dict(self._read[1])
        values["use_peft"] = self._user_model.is_adapted or values.get("use_peft", False)
        if "dtype" not in values and not (values.get("bf16") or values.get("fp16")):
            values["dtype"] = self._own_dtype
        field = datasets.text_field(self._split(self.train_dataset, "train"), values.get("dataset_text_field"))
        values["dataset_text_field"] = "text" if self._format else field
        config = SFTConfig(**values).with_model()
        if self._user_model.is_adapted:
            config.check_adapter_is_left_alone()
        return config

    @property
    def processing_class(self) -> Any:
        if self._user_model.tokenizer is None:
            self._user_model.tokenizer = self._user_model.files(self._config()).tokenizer()
        return self._user_model.tokenizer

    @processing_class.setter
    def processing_class(self, tokenizer: Any) -> None:
        self._user_model.tokenizer = tokenizer

    tokenizer = processing_class

    @property
    def model(self) -> Any:
        """After `train`, the trained model. One that was given by name is loaded when it is first asked for."""
        return self._user_model.model(self._config())

    @model.setter
    def model(self, model: Any) -> None:
        self._user_model.loaded = model

    def train(self, resume_from_checkpoint: bool | str | None = None) -> TrainOutput:
        started, config = time.monotonic(), self._config()
        if self._user_model.finished:
            raise UserError("This trainer has finished its run. To train on, give trainer.model to a new one.")
        if resume_from_checkpoint is not None:
            config = replace(config, resume_from_checkpoint=resume_from_checkpoint)
        self._start = self._inputs(config, trains=True)
        hook = Callbacks(self._callbacks, self.args, self.state, self._user_model.tokenizer)
        with self._user_model.off_the_device():
            result = self._run(config, replace(self._start, hooks=[hook]))
            if result.finished:
                self._user_model.take_result(config)
        lines = [line for line in result.log_history if "loss" in line]
        ends = [0, *(line["step"] for line in lines)]
        total = sum(line["loss"] * (line["step"] - before) for line, before in zip(lines, ends, strict=False))
        metrics = {"train_loss": total / max(ends[-1], 1), "train_runtime": time.monotonic() - started}
        self.state.log_history, self.state.global_step = (
            [*result.log_history, {"step": result.step} | metrics],
            result.step,
        )
        if result.finished and config.load_best_model_at_end:
            best = (read_run(storage.locate(config.output_dir)) or {})["exported_step"]
            self.state.best_model_checkpoint = f"{config.output_dir}/checkpoint-{best}"
        return TrainOutput(result.step, metrics["train_loss"], metrics)

    def _run(self, config: SFTConfig, inputs: RunInputs) -> TrainResult:
        try:
            result = run_given(config, inputs)
        except UserError as error:
            if self._user_model.loaded is None or "the base model differs" not in str(error):
                raise
            cure = "A script that draws weights, as resize_token_embeddings does, must call set_seed before that."
            raise UserError(f"{error}\n{cure}") from None
        self._is_first = speaking.get()  # a slice's worker 0 need not be its process 0
        return result

    def evaluate(self, eval_dataset: Any = None, metric_key_prefix: str = "eval") -> dict[str, float]:
        """The loss of the model as it is now: before `train`, or after it."""
        config, user_model = replace(self._config(), eval_on_start=True), self._user_model
        if user_model.finished and user_model.is_on_disk:
            inputs = replace(self._start, trained=user_model.output_dir())
            config = replace(config, use_peft=user_model.finished.use_peft)
        else:
            inputs = self._inputs(config, trains=False)
        if eval_dataset is not None:
            config = replace(config, eval_dataset_name=None, eval_fraction=None)
        data = self._as_read(
            self.eval_dataset if eval_dataset is None else replayable(eval_dataset), config.dataset_test_split
        )
        with user_model.off_the_device():
            loss = self._run(config, replace(inputs, eval_dataset=data, only_evaluates=True)).eval_loss
        assert loss is not None
        metrics = {f"{metric_key_prefix}_loss": loss}
        self.state.log_history.append({"step": self.state.global_step} | metrics)
        return metrics

    def save_model(self, output_dir: str | None = None, *, overwrite: bool = False) -> None:
        """The model and the tokenizer as they are now. `train` has saved its result to `args.output_dir` already.

        It replaces what it saved there before. With `overwrite` it replaces any model.
        """
        if self._is_first:
            config = self._config()
            folder = storage.locate(str(output_dir or config.output_dir))
            saving.save(self._user_model, config, self.processing_class, folder, overwrite)

    def push_to_hub(self, commit_message: str | None = None, dataset_name: str | None = None) -> None:
        """The run's result, with the model card that it ended with."""
        output = storage.locate(self._user_model.output_dir())
        if not self._user_model.is_on_disk:
            raise UserError("The model has changed since its run. Upload it with trainer.model.push_to_hub.")
        if self._is_first:
            self.save_model(str(output))
            self.hub_model_id = hub.open_repository(self.args.hub_model_id, output, bool(self.args.hub_private_repo))
            exporting.push_result(output, self.hub_model_id, commit_message)

    def add_callback(self, callback: Any) -> None:
        self._callbacks.append(checked(callback))

    def remove_callback(self, callback: Any) -> None:
        self._callbacks = [other for other in self._callbacks if callback not in (other, type(other))]

    def is_world_process_zero(self) -> bool:
        return self._is_first

    @property
    def accelerator(self) -> Any:
        """What scripts ask of it after a run. There is no Accelerator."""
        shows = print if self._is_first else lambda *args, **kwargs: None
        return SimpleNamespace(is_main_process=self._is_first, print=shows, unwrap_model=lambda model: model)

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        say(f"{split}: " + ", ".join(f"{name} {value}" for name, value in metrics.items()))

    def save_metrics(self, split: str, metrics: Mapping[str, Any], combined: bool = False) -> None:
        self._write(f"{split}_results.json", dict(metrics))

    def save_state(self) -> None:
        self._write("trainer_state.json", asdict(self.state))

    def create_model_card(self, **facts: Any) -> None:
        say(f"The run has written its own model card into {self._user_model.output_dir()}.")

    def _write(self, name: str, content: dict[str, Any]) -> None:
        if self._is_first:
            files = {name: json.dumps(content, indent=2).encode()}
            write_own(storage.locate(self._config().output_dir), files, overwrite=True)  # the call names its file

    @staticmethod
    def _split(dataset: Any, name: str) -> Any:
        return dataset[name] if isinstance(dataset, Mapping) and name in dataset else dataset

    def _as_read(self, dataset: Any, split: str) -> Any:
        dataset = self._split(dataset, split)
        return datasets.formatted(dataset, self._format) if self._format and dataset is not None else dataset

    def _inputs(self, config: SFTConfig, trains: bool) -> RunInputs:
        training = self._as_read(self.train_dataset, config.dataset_train_split)
        evaluation = self._as_read(self.eval_dataset, config.dataset_test_split)
        files = self._user_model.files(config, trains)
        return RunInputs(
            training,
            evaluation,
            files=files,
            origin=files.origin(config) if trains else None,
            adapter=self._user_model.adapter(),
        )
