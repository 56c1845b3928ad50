"""The class that a TRL script builds."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from peft import PeftModel, get_peft_model, set_peft_model_state_dict
from transformers import AutoTokenizer, GenerationConfig, TrainerState
from transformers.trainer_utils import TrainOutput

from xlatune import answers, sft
from xlatune.checkpoint import export, push, storage
from xlatune.checkpoint.resume import read_run
from xlatune.config import SFTConfig
from xlatune.console import speaking
from xlatune.errors import UserError
from xlatune.given import Given
from xlatune.model.given_adapter import GivenAdapter, adapter_of
from xlatune.trainer import arguments
from xlatune.trainer.callbacks import Callbacks, checked
from xlatune.trainer.loaded import GivenFiles, bare, check_loaded
from xlatune.trl_settings import translate

_REFUSED = {
    "data_collator": "xlatune builds its own rows. To learn answers only, set assistant_only_loss or give labels.",
    "compute_loss_func": "The loss is cross-entropy, taken inside the compiled step.",
    "compute_metrics": "An evaluation never holds the logits. Compute other metrics on trainer.model afterwards.",
    "preprocess_logits_for_metrics": "An evaluation never holds the logits.",
    "optimizers": "Set optim and lr_scheduler_type.",
    "optimizer_cls_and_kwargs": "Set optim.",
    "model_init": "Pass the model itself.",
}


class SFTTrainer:
    """Takes what TRL's does. Any further keyword is a setting, and overrides `args`."""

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
        settings["data_collator"] = data_collator
        for name, cure in _REFUSED.items():
            if settings.pop(name, None) not in (None, (None, None)):
                raise UserError(f"xlatune cannot honour {name}. {cure}")
        self._loaded = None if model is None or isinstance(model, str) or hasattr(model, "__fspath__") else model
        self._peft_config, self._format = peft_config, formatting_func
        self._tokenizer = processing_class if tokenizer is None else tokenizer
        self._callbacks = [checked(callback) for callback in callbacks or ()]
        self.train_dataset, self.eval_dataset, self.state = train_dataset, eval_dataset, TrainerState()
        self._model: Any = self._loaded
        self._trained: Given | None = None  # what the finished run was given

        has_adapter = bool(getattr(self._loaded, "peft_config", None))
        if has_adapter and peft_config is not None:
            raise UserError("The model has an adapter already, so leave peft_config out.")
        values = arguments.settings_of(args) | translate(settings)
        if model is not None:
            values["model_name_or_path"] = (bare(model).name_or_path or "unnamed") if self._loaded else model
        if quantization_config is not None:
            values |= arguments.four_bit_settings(quantization_config)
        values["use_peft"] = has_adapter or peft_config is not None or values.get("use_peft", False)
        if self._loaded is not None:
            check_loaded(model)
        if "dtype" not in values and args is not None and not (values.get("bf16") or values.get("fp16")):
            values["dtype"] = bare(model).dtype if self._loaded else "float32"
        field = "text" if formatting_func else values.get("dataset_text_field")
        values["dataset_text_field"] = field if formatting_func else arguments.text_field(train_dataset, field)
        self.config = SFTConfig(**values).with_model()
        self.args = self.config if args is None else args
        self._adapter()  # to refuse it now, if it must be

    @property
    def processing_class(self) -> Any:
        if self._tokenizer is None:
            self._tokenizer = GivenFiles(self.config, None, None).tokenizer()
        return self._tokenizer

    tokenizer = processing_class

    @property
    def model(self) -> Any:
        """After `train`, the trained model. One that was given by name is loaded when it is first asked for."""
        if self._model is None and self._trained:
            with self._result() as folder:
                self._model = answers.load_result(folder, self.config.trust_remote_code)[0]
        elif self._model is None:
            options = {"revision": self.config.model_revision, "trust_remote_code": self.config.trust_remote_code}
            self._model = self._loaded = answers.load_plain(self.config.model_name_or_path, "cpu", **options)
        if self._peft_config is not None and not getattr(self._model, "peft_config", None):
            self._model = self._loaded = get_peft_model(self._model, self._peft_config)
        return self._model

    def add_callback(self, callback: Any) -> None:
        self._callbacks.append(checked(callback))

    def train(self, resume_from_checkpoint: bool | str | None = None) -> TrainOutput:
        started, config = time.monotonic(), self.config
        if resume_from_checkpoint is not None:
            config = replace(config, resume_from_checkpoint=resume_from_checkpoint)
        given = self._trained or self._given()
        watcher = Callbacks(self._callbacks, self.args, self.state, self._tokenizer)
        with self._off_the_device():
            result = sft.run_given(config, replace(given, watchers=[watcher]))
            if result.finished:
                self._trained = given
                self._take_result()
        self.state.log_history, self.state.global_step = list(result.log_history), result.step
        if result.finished and config.sample_prompts and speaking.get():
            answers.show_samples(config, lambda: (self.model, self.processing_class))
        lines = [line for line in result.log_history if "loss" in line]
        ends = [0, *(line["step"] for line in lines)]
        total = sum(line["loss"] * (line["step"] - before) for line, before in zip(lines, ends, strict=False))
        loss = total / max(ends[-1], 1)
        return TrainOutput(result.step, loss, {"train_loss": loss, "train_runtime": time.monotonic() - started})

    def evaluate(self, eval_dataset: Any = None, metric_key_prefix: str = "eval") -> dict[str, float]:
        """The loss of the model as it is now: before `train`, or after it."""
        given, config = self._trained or self._given(), self.config
        if eval_dataset is not None:
            given = replace(given, eval_dataset=self._as_read(eval_dataset))
            config = replace(config, eval_dataset_name=None, eval_fraction=None)
        given = replace(given, only_evaluates=True, trained=config.output_dir if self._trained else None)
        with self._off_the_device():
            loss = sft.run_given(replace(config, eval_on_start=True), given).eval_loss
        assert loss is not None
        metrics = {f"{metric_key_prefix}_loss": loss}
        self.state.log_history.append({"step": self.state.global_step} | metrics)
        return metrics

    def save_model(self, output_dir: str | None = None) -> None:
        """`train` has saved to `args.output_dir` already."""
        self._check_trained("save_model")
        is_elsewhere = output_dir and storage.locate(str(output_dir)) != storage.locate(self.config.output_dir)
        if is_elsewhere and speaking.get():
            export.export(self.config.output_dir, str(output_dir), overwrite_output_dir=True)

    def push_to_hub(self, commit_message: str | None = None, dataset_name: str | None = None) -> None:
        """The model card, written when the run ended, is uploaded as it is."""
        self._check_trained("push_to_hub")
        if speaking.get():
            output, private = storage.locate(self.config.output_dir), bool(self.args.hub_private_repo)
            self.hub_model_id = push.open_repository(self.args.hub_model_id, output, private)
            push.push(output, (read_run(output) or {})["model_files"], self.hub_model_id, commit_message)

    def _check_trained(self, what: str) -> None:
        if not self._trained:
            raise UserError(
                f"{what} needs a finished run. Call train() first; a stopped run goes on when it is called again."
            )

    def _adapter(self) -> GivenAdapter | None:
        if getattr(self._loaded, "peft_config", None):
            config, tensors = adapter_of(self._loaded)
            is_new = not any(tensor.any() for name, tensor in tensors.items() if "lora_B" in name)
        elif self._peft_config is not None:
            config, tensors, is_new = self._peft_config, {}, True
        else:
            return None
        arguments.check_lora(config)
        return GivenAdapter.checked(config, tensors, is_new)

    def _as_read(self, dataset: Any) -> Any:
        return arguments.formatted(dataset, self._format) if self._format and dataset is not None else dataset

    def _given(self) -> Given:
        files = GivenFiles(self.config, self._loaded, self._tokenizer)
        return Given(self._as_read(self.train_dataset), self._as_read(self.eval_dataset), files, self._adapter())

    @contextmanager
    def _off_the_device(self) -> Iterator[None]:
        """The run makes its own copy, and the device may have no room for two."""
        devices = {weight.device for weight in self._model.parameters()} if self._model else set()
        if len(devices) != 1 or devices == {torch.device("cpu")}:
            yield
            return
        self._model.to("cpu")
        try:
            yield
        finally:
            if (device := devices.pop()).type == "cuda":  # on a TPU, generating would compile for each new length
                self._model.to(device)

    @contextmanager
    def _result(self) -> Iterator[str]:
        if storage.is_local(output := storage.locate(self.config.output_dir)):
            yield output.path
        else:
            with tempfile.TemporaryDirectory() as folder:
                export.export(self.config.output_dir, folder)
                yield folder

    @torch.no_grad()
    def _take_result(self) -> None:
        """Bring the caller's own objects up to date, as training them in place would have."""
        with self._result() as folder:
            saved, own = AutoTokenizer.from_pretrained(folder), self.processing_class
            own = getattr(own, "tokenizer", own)
            own.add_tokens(list(saved.added_tokens_decoder.values()))
            own.chat_template, own.eos_token = saved.chat_template, saved.eos_token
            if self._loaded is None:
                self._model = None
                return
            trained, base = export.open_trained(storage.locate(self.config.output_dir)), bare(self._loaded)
            if len(saved) > base.get_input_embeddings().num_embeddings:
                base.resize_token_embeddings(len(saved), mean_resizing=False)
            base.generation_config = GenerationConfig.from_pretrained(folder)
            if not trained.is_adapter:
                for name, tensor in trained.weights.items():
                    base.get_parameter(name).copy_(tensor.make())
            elif getattr(self._model, "peft_config", None):
                lead = "" if isinstance(self._model, PeftModel) else "base_model.model."
                tensors = {name.removeprefix(lead): tensor.make() for name, tensor in trained.weights.items()}
                set_peft_model_state_dict(self._model, tensors, next(iter(self._model.peft_config)))
            else:
                self._model = PeftModel.from_pretrained(base, folder, is_trainable=True, torch_device="cpu")
        self._model.eval()
