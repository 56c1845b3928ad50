"""What the trainers of every objective share. Each is a class that a TRL script builds."""

import json
import os
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from types import SimpleNamespace
from typing import Any

from transformers import TrainerState
from transformers.trainer_utils import PredictionOutput, TrainOutput

from xlatune.checkpoint.ownership import write_own
from xlatune.config import RunConfig
from xlatune.config.groups import AdapterSettings
from xlatune.config.refusals import all_at_once, noted, refuse
from xlatune.data.sources.iterators import replayable
from xlatune.data.task import Task
from xlatune.distributed.rank import is_first_process
from xlatune.errors import OtherRun, UserError
from xlatune.export import export, hub
from xlatune.export.local_paths import hub_name
from xlatune.metrics.hooks import Hook
from xlatune.objectives.contract import Objective
from xlatune.result import TrainResult
from xlatune.training.inputs import RunInputs
from xlatune.training.launch import launch
from xlatune.trl_compat import outcome, saving
from xlatune.trl_compat.args import after_a_run, keyword_settings, settings_of, without_idle_evaluation
from xlatune.trl_compat.callbacks import Callbacks, checked
from xlatune.trl_compat.model_sync.loaded import bare
from xlatune.trl_compat.model_sync.user_model import UserModel
from xlatune.trl_compat.outcome import Outcome
from xlatune.trl_compat.predictions import Predictions
from xlatune.utils import storage
from xlatune.utils.console import say, speaking
from xlatune.utils.patching import replaced

_REFUSED = {
    "compute_loss_func": "The loss is cross-entropy, taken inside the compiled step.",
    "optimizers": "Set optim and lr_scheduler_type.",
    "optimizer_cls_and_kwargs": "Set optim.",
    "model_init": "Pass the model itself.",
}
_OF_CARD = {"dataset", "dataset_args", "dataset_tags", "finetuned_from", "language", "license", "model_name", "tags"}


class Trainer:
    """A subclass takes what TRL's does. Any further keyword is a setting, and overrides `args`."""

    is_fsdp_enabled = False  # scripts ask, in order to gather the weights. `model` is always whole
    settings_class: type[RunConfig]
    data_collator: Any = None
    head: Task | None = None  # that its model has
    predictions_class: type[Predictions] | None = None  # what `compute_metrics` and `predict` get

    @all_at_once()
    def __init__(
        self, model: Any, args: Any, train_dataset: Any, eval_dataset: Any, processing_class: Any, **settings: Any
    ) -> None:
        tokenizer, peft_config = settings.pop("tokenizer", None), settings.pop("peft_config", None)
        callbacks, quantization_config = settings.pop("callbacks", None), settings.pop("quantization_config", None)
        self.compute_metrics = settings.pop("compute_metrics", None)
        self.preprocess_logits_for_metrics = settings.pop("preprocess_logits_for_metrics", None)
        self._tried: tuple[Any, Any] = None, None
        self._is_first = is_first_process(os.environ, socket.gethostname())
        for name, remedy in _REFUSED.items():
            if settings.pop(name, None) not in (None, (None, None)):
                refuse(f"xlatune cannot honour {name}. {remedy}")
        is_named = model is None or isinstance(model, str | os.PathLike)
        processor = processing_class if tokenizer is None else tokenizer
        self._user_model = UserModel(None if is_named else model, processor, peft_config, self.head)
        if tokenizer is not None and processing_class is not None and tokenizer is not processing_class:
            refuse("tokenizer is another name for processing_class, and the two differ. Keep one.")
        if self._user_model.is_adapted and settings.get("use_peft") is False:
            refuse("use_peft is false, but peft_config or the model has an adapter. Keep one.")
        named = model if is_named else bare(model).name_or_path or "unnamed"
        self._settings = keyword_settings(settings, named, quantization_config)
        self._own_dtype = "float32" if is_named else bare(model).dtype
        self._callbacks = [checked(callback) for callback in callbacks or ()]
        self.args = self.settings_class(output_dir="trainer_output") if args is None else args
        self.train_dataset, self.eval_dataset, self.state = train_dataset, eval_dataset, TrainerState()
        self.state.is_world_process_zero = self._is_first
        self._read: tuple[str, dict[str, Any]] = "", {}
        self._lengthens = False  # the last train() made a finished run longer, and did not get to its end
        self._saved_nothing = False  # the last train() ended before it had saved a step
        self._running: Callbacks | None = None
        with noted():
            self._metrics()
        with noted():
            self._begin()  # so that what must be refused is refused now
        self._user_model.adapter()

    def _begin(self) -> RunConfig:
        config = self._config()
        self._user_model.begin_from_the_base((config.model_name_or_path, config.adapter_name_or_path))
        return config

    def _config(self) -> RunConfig:
        """From `args` as it is now: a script may change it after building the trainer."""
        self.train_dataset, self.eval_dataset = replayable(self.train_dataset), replayable(self.eval_dataset)
        now = repr((getattr(self.args, "__dict__", None), type(getattr(self.args, "max_length", None))))
        if self._read[0] != now:
            self._read = now, settings_of(self.args, self._settings, self.settings_class)
        values = dict(self._read[1])
        if self.eval_dataset is None:
            values = without_idle_evaluation(values)
        values["use_peft"] = self._user_model.is_adapted or values.get("use_peft", False)
        if last := self._user_model.last:
            has_adapter = last.use_peft if self._user_model.loaded is None else self._user_model.has_adapter
            values = after_a_run(values | {"use_peft": has_adapter or values["use_peft"]}, has_adapter)
        if "dtype" not in values and not (values.get("bf16") or values.get("fp16")):
            values["dtype"] = self._own_dtype
        if values.get("sweep"):
            raise UserError("A trainer has one model. For a sweep, give its settings to xlatune.train.")
        config = self.settings_class(**self._completed(values)).with_model()
        if self._user_model.is_adapted:
            config.check_adapter_is_left_alone()
        return config

    def _completed(self, settings: dict[str, Any]) -> dict[str, Any]:
        return settings

    def _objective(self) -> Objective | None:
        """None for that of the settings."""
        return None

    def _metrics(self, keeps_predictions: bool = False) -> list[Predictions]:
        if not (self.predictions_class and (self.compute_metrics or keeps_predictions)):
            return []
        functions = self.compute_metrics, self.preprocess_logits_for_metrics
        hook = self.predictions_class(*functions, self.args, keeps_predictions)
        if functions != self._tried:
            hook.check()
            self._tried = functions
        return [hook]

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
        model = self._user_model.model(self._config() if self._running else self._begin())
        if self._running:
            self._running.redirect(model)
        return model

    @model.setter
    def model(self, model: Any) -> None:
        self._user_model.loaded = model

    def train(self, resume_from_checkpoint: bool | str | None = None) -> TrainOutput:
        """A run that stopped goes on. Once it has finished, the next call starts a new schedule from the model."""
        self._check_is_idle("train")
        started, user_model, asked_dir = time.monotonic(), self._user_model, self._begin().output_dir
        self._saved_nothing = True
        with user_model.off_the_device(), user_model.at_the_start(asked_dir, bool(resume_from_checkpoint)) as goes_on:
            self._lengthens &= goes_on
            config, inputs = self._next_run(resume_from_checkpoint)
            callbacks = Callbacks(self._callbacks, self.args, self.state, user_model.tokenizer)
            callbacks.redirect(user_model.loaded)
            result = None
            try:
                with replaced(self, "_running", callbacks):
                    result = self._run(config, replace(inputs, hooks=[*self._metrics(), callbacks]))
            finally:  # an interrupt is raised again once its step is saved
                if result or callbacks.steps_per_epoch:  # so what the folder holds is this run's
                    left = self._take(config, inputs, result, asked_dir)
                    metrics = {"train_loss": left.loss, "train_runtime": time.monotonic() - started}
                    left.put_into(self.state, metrics, callbacks.steps_per_epoch)
        return TrainOutput(left.step, left.loss, metrics)

    def _take(self, config: RunConfig, inputs: RunInputs, result: TrainResult | None, asked_dir: str) -> Outcome:
        if result and result.finished:
            left = Outcome(result.step, tuple(result.log_history), is_finished=True)
        else:
            left = Outcome() if result and not result.step else Outcome.read(config.output_dir)
        if not left.step:
            return left
        self._user_model.take_result(config, left.is_finished, asked_dir)
        self._start, self._saved_nothing = inputs, False
        self._lengthens &= not left.is_finished
        if not left.is_finished:
            say(f"The trainer holds step {left.step}, the last that was saved. train() goes on from there.")
        elif best := outcome.best_step_of(config):
            self.state.best_model_checkpoint = f"{config.output_dir}/checkpoint-{best}"
        return left

    def _next_run(self, resume: bool | str | None) -> tuple[RunConfig, RunInputs]:
        user_model = self._user_model
        is_round_begun = user_model.finished and outcome.facts_of(user_model.next_folder(self._config().output_dir))
        is_round_open = is_round_begun and not is_round_begun.get("finished")
        if user_model.finished and not user_model.stopped and (self._lengthens or (resume and not is_round_open)):
            if self._start.origin == {}:
                raise UserError(
                    "The finished run began from weights that it has since changed, so this trainer cannot resume it. "
                    "Call train() for a new schedule, or make the run longer and start the script again."
                )
            config, self._lengthens = replace(self._as_begun(), output_dir=user_model.finished.output_dir), True
            data = self._inputs(config, trains=False)
            inputs = replace(self._start, train_dataset=data.train_dataset, eval_dataset=data.eval_dataset)
            return replace(config, resume_from_checkpoint=resume or True), inputs
        if user_model.last:
            user_model.model(self._config())
        config = self._config()
        if (folder := user_model.next_folder(config.output_dir)) != config.output_dir or user_model.stopped:
            say(f"This train() starts a new schedule from the trained weights, in {folder}.")
            name = config.hub_model_id or (storage.locate(config.output_dir).name if config.push_to_hub else None)
            config = replace(config, output_dir=folder, resume_from_checkpoint=None, hub_model_id=name)
        if not config.eval_steps and self._read[1].get("eval_steps"):
            say("eval_steps has no effect, as in TRL: there is no evaluation data.")
        if resume is not None:
            config = replace(config, resume_from_checkpoint=resume)
        follows = user_model.last.output_dir if user_model.last else None
        return config, replace(self._inputs(config, trains=True), follows=follows)

    def _as_begun(self) -> RunConfig:
        """The settings as they are now, for the model that the last run began from."""
        then = {entry.name: getattr(self._user_model.last, entry.name) for entry in fields(AdapterSettings)}
        return replace(self._config(), **then)

    def _run(self, config: RunConfig, inputs: RunInputs) -> TrainResult:
        try:
            result = launch(config, inputs)
        except OtherRun as error:
            if self._user_model.loaded is None or not error.model_differs:
                raise
            remedy = (
                "If an earlier train() has changed this model, load it again. "
                "A script that draws weights, as resize_token_embeddings does, must call set_seed before that."
            )
            raise OtherRun(f"{error}\n{remedy}", model_differs=True) from None
        self._is_first = speaking.get()  # a slice's worker 0 need not be its process 0
        return result

    def evaluate(self, eval_dataset: Any = None, metric_key_prefix: str = "eval") -> dict[str, float]:
        """The metrics of the model as it is now: before `train`, or after it."""
        self._check_is_idle("evaluate")
        metrics = self._evaluated(eval_dataset, metric_key_prefix, self._metrics())
        self.state.log_history.append({"step": self.state.global_step} | metrics)
        return metrics

    def predict(self, test_dataset: Any, ignore_keys: Any = None, metric_key_prefix: str = "test") -> PredictionOutput:
        """The metrics, with what `compute_metrics` would be given."""
        self._check_is_idle("predict")
        if test_dataset is None:
            raise UserError("predict needs a test_dataset.")
        metrics = self._evaluated(test_dataset, metric_key_prefix, hooks := self._metrics(keeps_predictions=True))
        return PredictionOutput(*(hooks[0].kept if hooks else (None, None)), metrics)

    def log(self, logs: Mapping[str, Any], start_time: float | None = None) -> None:
        """During a run they join its log, and in `on_evaluate` they can choose the best step."""
        if self._running:
            self._running.log(logs)
        else:
            self.state.log_history.append({"epoch": self.state.epoch, **logs, "step": self.state.global_step})

    def _evaluated(self, eval_dataset: Any, prefix: str, hooks: Sequence[Hook]) -> dict[str, float]:
        config, user_model = self._begin(), self._user_model
        if isinstance(eval_dataset, str) and isinstance(self.eval_dataset, Mapping):
            if eval_dataset not in self.eval_dataset:
                raise UserError(f"There is no evaluation set {eval_dataset}. Name one of {list(self.eval_dataset)}.")
            eval_dataset = self.eval_dataset[eval_dataset]
        if user_model.last and user_model.is_on_disk:
            config, inputs = self._as_begun(), replace(self._start, trained=user_model.output_dir())
        else:
            inputs = self._inputs(config, trains=False)
        config = replace(config, eval_on_start=True)
        if eval_dataset is not None:
            config = replace(config, eval_dataset_name=None, eval_fraction=None)
        data = self._as_read(
            self.eval_dataset if eval_dataset is None else replayable(eval_dataset), config.dataset_test_split
        )
        callbacks = Callbacks(self._callbacks, self.args, self.state, user_model.tokenizer)
        callbacks.redirect(user_model.loaded)
        inputs = replace(inputs, eval_dataset=data, objective=self._objective(), hooks=[*hooks, callbacks])
        with user_model.off_the_device(), replaced(self, "_running", callbacks):
            line = self._run(config, replace(inputs, only_evaluates=True)).log_history[-1]
        return {f"{prefix}_{name.removeprefix('eval_')}": line[name] for name in line if name != "step"}

    def save_model(self, output_dir: str | None = None, *, overwrite: bool = False) -> None:
        """The model and the tokenizer as they are now. A `train` that finished has saved them to `args.output_dir`.

        It replaces what it saved there before. With `overwrite` it replaces any model.
        """
        self._check_can_save("save_model")
        if self._is_first:
            config = self._config()
            folder = storage.locate(str(output_dir or config.output_dir))
            saving.save(self._user_model, config, self.processing_class, folder, overwrite)

    def _check_is_idle(self, method: str) -> None:
        if self._running:
            raise UserError(
                f"A callback calls trainer.{method}, but during a run the weights are on the devices. "
                "Set control.should_save or control.should_evaluate."
            )

    def _check_can_save(self, method: str) -> None:
        self._check_is_idle(method)
        if self._saved_nothing and not self._user_model.last:
            raise UserError("train() ended before it had saved a step, so nothing trained is here. Call it again.")

    def push_to_hub(self, commit_message: str | None = None, dataset_name: str | None = None, **card: Any) -> None:
        """The run's result or the step at which it stopped, with its model card."""
        if unknown := sorted(card.keys() - _OF_CARD - {"blocking"}):
            raise UserError(f"push_to_hub cannot honour {', '.join(unknown)}. Set HF_TOKEN and hub_model_id.")
        if unused := sorted(card.keys() - {"blocking"}):
            say(f"Not used, since the run has written its own model card: {', '.join(unused)}.")
        self._check_can_save("push_to_hub")
        user_model, config = self._user_model, self._config()
        output = storage.locate(user_model.output_dir())
        if not user_model.is_on_disk:
            raise UserError("The model has changed since its run. Upload it with trainer.model.push_to_hub.")
        if self._is_first:
            named, is_private = storage.locate(config.output_dir), bool(self.args.hub_private_repo)
            self.hub_model_id = hub.open_repository(self.args.hub_model_id, named, is_private)
            names = saving.save(user_model, config, self.processing_class, output, False, self.hub_model_id)
            if user_model.stopped:
                hub.push(output, names, self.hub_model_id, commit_message, hub_name(user_model.stopped.record))
            else:
                export.push_result(output, self.hub_model_id, commit_message)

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

    def create_model_card(self, *args: Any, **facts: Any) -> None:
        say(f"The run has written its own model card into {self._user_model.output_dir()}.")

    def _write(self, name: str, content: dict[str, Any]) -> None:
        if self._is_first:
            files = {name: json.dumps(content, indent=2).encode()}
            write_own(storage.locate(self._config().output_dir), files, overwrite=True)  # the call names its file

    @staticmethod
    def _split(dataset: Any, name: str) -> Any:
        return dataset[name] if isinstance(dataset, Mapping) and name in dataset else dataset

    def _as_read(self, dataset: Any, split: str) -> Any:
        return self._split(dataset, split)

    def _inputs(self, config: RunConfig, trains: bool) -> RunInputs:
        training = self._as_read(self.train_dataset, config.dataset_train_split)
        evaluation = self._as_read(self.eval_dataset, config.dataset_test_split)
        files = self._user_model.files(config, trains)
        self._user_model.choose_layers(files.config)
        return RunInputs(
            training,
            evaluation,
            self._objective(),
            files=files,
            origin=files.origin(config) if trains else None,
            adapter=self._user_model.adapter(),
        )
