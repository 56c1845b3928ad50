"""The model and the tokenizer that a trainer holds for its script, kept in step with the run."""

import copy
import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft import LoraModel, get_peft_model
from transformers import AutoTokenizer

from xlatune.config import RunConfig
from xlatune.config.refusals import refuse
from xlatune.data.chat_template.defaults import split_defaults
from xlatune.data.task import Task
from xlatune.errors import UserError
from xlatune.export.trained import open_trained
from xlatune.generation import on_host
from xlatune.model.loading.empty import has_tower
from xlatune.model.loading.pretrained import sampled_digest
from xlatune.model.loading.tasks import check_task
from xlatune.model.lora.initial_adapter import InitialAdapter, adapter_of, check_lora
from xlatune.trl_compat import outcome, rounds
from xlatune.trl_compat.model_sync import in_place
from xlatune.trl_compat.model_sync.adapted import untie_for_merging
from xlatune.trl_compat.model_sync.changes import Change, History, history_of, recording
from xlatune.trl_compat.model_sync.loaded import GivenFiles, bare, check_loaded
from xlatune.utils import storage
from xlatune.utils.console import say

_STATE = ("loaded", "tokenizer", "stopped", "_as_on_disk", "_change")


@dataclass(frozen=True)
class Stop:
    """A run that stopped early, and whose last checkpoint the script's objects now hold."""

    config: RunConfig
    record: Any  # its run.json
    asked_dir: str  # the output_dir of the script's settings. A later round runs in a folder inside it
    before: dict[str, Any]  # the UserModel's state when the run began


class UserModel:
    def __init__(self, model: Any, tokenizer: Any, peft_config: Any, head: Task | None = None) -> None:
        """`model` is None if the script gave a name."""
        self._head = head
        if isinstance(tokenizer, str):
            refuse("processing_class must be a tokenizer, not its name. Leave it out to take the model's.")
            tokenizer = None
        self.loaded, self.tokenizer, self._peft_config = model, tokenizer, copy.deepcopy(peft_config)
        if head and peft_config is not None:  # or the head would be neither trained nor saved
            self._peft_config.task_type = "SEQ_CLS"
        self.finished: RunConfig | None = None  # the settings of the run that has ended
        self.stopped: Stop | None = None  # a later run that has not
        self._runs: dict[str, Any] = {}  # the run.json of each that has ended, by its output_dir
        self._as_on_disk: str | None = None  # the loaded model's digest while it equals the files that it came from
        self._change: Change | None = None  # this trainer's last to the script's objects
        self._is_named = model is None
        if model is not None:
            check_loaded(model, bool(head))
        if self._has_our_adapter and peft_config is None:
            self.loaded = self._history.adapted
        elif self.has_adapter and peft_config is not None and not self._has_our_adapter:
            refuse(
                "The model has an adapter already. To go on training it, pass its PeftModel and no peft_config. "
                "For a new one, load the model again."
            )

    @property
    def last(self) -> RunConfig | None:
        """The settings of the run that the weights are from."""
        return self.stopped.config if self.stopped else self.finished

    @property
    def has_adapter(self) -> bool:
        return bool(getattr(self.loaded, "peft_config", None))

    @property
    def is_adapted(self) -> bool:
        return self.has_adapter or (self._peft_config is not None and not self.last)

    @property
    def is_displaced(self) -> bool:
        """Whether a later trainer has taken back what this one did to the script's objects."""
        return bool(self._change and (self._change.of_tokenizer or self._change).is_undone)

    @property
    def is_on_disk(self) -> bool:
        """Whether files hold the model as it is now, so that looking at it has changed nothing."""
        return self.loaded is None or self.is_displaced or self._as_on_disk == self._digest()

    @property
    def _history(self) -> History:
        """A model that was given by name is this trainer's alone, and only the tokenizer can meet another."""
        return history_of(self._own_tokenizer if self._is_named else self.loaded)

    @property
    def _own_tokenizer(self) -> Any:
        return getattr(self.tokenizer, "tokenizer", self.tokenizer)  # a processor holds one

    @property
    def _has_our_adapter(self) -> bool:
        """Whether the script holds a plain model, into which a trainer has put the layers."""
        is_plain = self.has_adapter and self.loaded is bare(self.loaded)
        return is_plain and self._history.adapter is self.loaded.peft_config

    @property
    def _has_seen(self) -> bool:
        """Whether the last run had images."""
        return bool(outcome.facts_of(self.output_dir()).get("sees"))

    def _digest(self) -> str:
        return sampled_digest((name, weight.detach()) for name, weight in self.loaded.named_parameters())

    def begin_from_the_base(self, names: tuple[str, str | None]) -> None:
        """Take back what an earlier trainer did, if this one is given what that one was. `names` are the files'."""
        if self.last:
            return
        if self._is_named and self._history.model_names == names:
            self._history.undo()
        elif self._peft_config is not None and self._has_our_adapter:
            if any(getattr(layer, "merged_adapters", None) for layer in self.loaded.modules()):
                raise UserError("An earlier adapter is merged into this model. For a new one, load the model again.")
            say("Taking the last trainer's adapter off the model, to start from the base.")
            with self.off_the_device():
                self._history.undo()
        elif not (self._is_named or self.has_adapter):
            self._drop_another_models_defaults(names)

    def _drop_another_models_defaults(self, names: tuple[str, str | None]) -> None:
        """The script has loaded the base again, and kept the tokenizer that has a run's system prompt."""
        words, history = self._own_tokenizer, history_of(self._own_tokenizer)
        if history.tuned and history.model_names == names and history.tuned() is not bare(self.loaded):
            words.chat_template = split_defaults(words.chat_template)[0]

    def model(self, config: RunConfig) -> Any:
        if self.is_displaced and not self._is_named:
            saved = f" Load this one from {self.last.output_dir}." if self.last else ""
            raise UserError(f"A later trainer has taken this trainer's result off the model.{saved}")
        is_read = self.loaded is None
        if is_read and self.last:
            with outcome.as_folder(self.output_dir()) as folder, in_place.same_draws():
                self.loaded = on_host.load_result(folder, config.trust_remote_code, True, self._has_seen)[0]
        elif is_read:
            options: dict[str, Any] = {"revision": config.model_revision, "trust_remote_code": config.trust_remote_code}
            load = partial(on_host.load_classifier, task=self._head) if self._head else on_host.load_plain
            self.loaded = load(config.model_name_or_path, "cpu", **options)
        if self.is_adapted and not self.has_adapter:
            self.choose_layers(lambda: self.loaded.config)
            with recording(self.loaded) as change:
                self.loaded = get_peft_model(self.loaded, copy.deepcopy(self._peft_config))
            if not self._is_named:
                self._keep(change, adds_adapter=True)
        if is_read and self.last:
            untie_for_merging(self.loaded)
        if is_read:
            self._as_on_disk = self._digest()
        return self.loaded

    def _keep(self, change: Change, adds_adapter: bool) -> None:
        history, self._change = self._history, change
        if adds_adapter:
            history.forget()
            history.adapted = self.loaded
        if history.adapted is not None:
            history.adapter = getattr(bare(self.loaded), "peft_config", None)
        history.changes.append(change)

    def files(self, config: RunConfig, trains: bool = False) -> GivenFiles:
        is_named = self.loaded is None or (not self.last and self.is_on_disk)
        return GivenFiles(config, None if is_named else self.loaded, self.tokenizer, trains, self._head)

    def choose_layers(self, read_config: Callable[[], Any]) -> None:
        """For a peft_config that leaves them to peft, whose table lacks many models."""
        given = self._peft_config
        if given is None or given.target_modules is not None or given.target_parameters:
            return
        config = read_config()
        kinds = {config.model_type, config.get_text_config().model_type}
        if kinds.isdisjoint(LoraModel.target_module_mapping):
            say(f"peft has no default target_modules for {config.model_type}, so the adapter takes all-linear.")
            given.target_modules = "all-linear"

    def adapter(self) -> InitialAdapter | None:
        if not self.is_adapted:
            return None
        config, tensors = adapter_of(self.loaded) if self.has_adapter else (None, {})
        is_new = not any(tensor.any() for name, tensor in tensors.items() if "lora_B" in name)
        if is_new and self._peft_config is not None:  # its first values come from the seed, looked at or not
            config, tensors = self._peft_config, {}
        check_lora(config)
        if not self._head:
            check_task(vars(config), "The model's adapter" if tensors else None)
        given = InitialAdapter.checked(config, tensors, is_new)
        given.check_settings()
        return given

    def output_dir(self) -> str:
        """The folder with the result of the last run, or with its checkpoint if it stopped."""
        if self.last is None:
            raise UserError("There is no result yet. Call train().")
        folder = self.last.output_dir
        if rounds.record_of(folder) != (self.stopped.record if self.stopped else self._runs[folder]):
            raise UserError(f"Another run has since replaced this trainer's result in {folder}.")
        return rounds.result_of(folder)

    def has_run_in(self, output_dir: str) -> bool:
        return output_dir in self._runs and rounds.record_of(output_dir) == self._runs[output_dir]

    def next_folder(self, output_dir: str) -> str:
        folders = (rounds.folder_of(output_dir, number) for number in itertools.count(1))
        return next(folder for folder in folders if folder not in self._runs)

    @contextmanager
    def off_the_device(self) -> Iterator[None]:
        """The run makes its own copy, and the device may have no room for two."""
        devices = set() if self.loaded is None else {weight.device for weight in self.loaded.parameters()}
        if len(devices) != 1 or devices == {torch.device("cpu")}:
            yield
            return
        self.loaded.to("cpu")
        try:
            yield
        finally:
            if (device := devices.pop()).type == "cuda":  # on a TPU, generating would compile for each new length
                self.loaded.to(device)

    @contextmanager
    def at_the_start(self, asked_dir: str, resumes: bool) -> Iterator[bool]:
        """The objects as a stopped run began with them, if the next one is to be that run. Yields whether it is.

        The stop may be an earlier trainer's. Unless the block takes a result, they hold the stop's step again.
        """
        stop, history = self.stopped, self._history
        if stop:
            goes_on = (resumes or stop.asked_dir == asked_dir) and self.is_on_disk and not self.is_displaced
        else:
            goes_on = bool(history.stop and not self.last and history.stop == (asked_dir, self._digest()))
        if not goes_on:
            yield False
            return
        change = self._change if stop else history.changes[-1]
        assert change
        state, kept = self._state(), vars(history) | {"changes": list(history.changes)}
        change.swap()
        history.changes, history.stop = [other for other in history.changes if not other.is_undone], None
        if not history.changes:
            history.forget()
        vars(self).update(stop.before if stop else {})
        taken = self._change
        try:
            yield True
        finally:
            if self._change is taken:
                change.swap()
                vars(self).update(state)
                vars(history).update(kept)

    def _state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STATE}

    def take_result(self, config: RunConfig, is_finished: bool, asked_dir: str) -> None:
        """Bring the script's own objects up to date, as training them in place would have."""
        record, had_adapter = rounds.record_of(config.output_dir), self.has_adapter
        if is_finished:
            self.finished, self.stopped, self._runs[config.output_dir] = config, None, record
        else:
            self.stopped = Stop(config, record, asked_dir, self._state())
        if self.loaded is not None and self._has_seen and not has_tower(bare(self.loaded).config):
            self.loaded = None  # it was given by name, and looked at as its text class
        # A whole model's first weights are kept only until its run has ended.
        keeps_model = not is_finished or (config.use_peft and not self._is_named)
        with recording(self.loaded if keeps_model else None) as change, recording(self._own_tokenizer) as words:
            self._take(config)
        history, self._change, change.of_tokenizer = self._history, change, words
        of_words = history_of(self._own_tokenizer)
        of_words.model_names = of_words.model_names or (config.model_name_or_path, config.adapter_name_or_path)
        of_words.tuned = (lambda: None) if self._is_named else weakref.ref(bare(self.loaded))
        if self._is_named:
            history.changes.append(words)
        elif is_finished and not (config.use_peft and (history.adapted is not None or not had_adapter)):
            history.forget()
        else:
            adds_adapter = self.has_adapter and not had_adapter
            self._keep(change, adds_adapter)
            history.stop = None if is_finished or adds_adapter else (config.output_dir, str(self._as_on_disk))

    def _take(self, config: RunConfig) -> None:
        with outcome.as_folder(self.output_dir(), has_weights=False) as folder:
            saved = AutoTokenizer.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
            self.tokenizer = saved if self.tokenizer is None else self.tokenizer
            in_place.take_tokenizer(self._own_tokenizer, saved, bool(self._head))
            if self.loaded is not None:
                trained = open_trained(storage.locate(self.output_dir()))
                self.loaded = in_place.take_weights(self.loaded, trained, len(saved))
                on_host.take_generation_config(bare(self.loaded), folder)
                self._as_on_disk = self._digest()
