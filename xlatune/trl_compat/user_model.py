"""The model and the tokenizer that a trainer holds for its script, kept in step with the run."""

import copy
import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraModel, PeftModel, get_peft_model, set_peft_model_state_dict
from transformers import AutoTokenizer

from xlatune.checkpoint.record import read_run
from xlatune.config import SFTConfig
from xlatune.config.refusals import refuse
from xlatune.errors import UserError
from xlatune.export import exporting
from xlatune.export.trained import Trained, open_trained
from xlatune.generation import answers
from xlatune.model.empty import has_tower
from xlatune.model.initial_adapter import InitialAdapter, active_name, adapter_of, check_lora
from xlatune.model.stored import sampled_digest
from xlatune.trl_compat import rounds
from xlatune.trl_compat.adapted import take_adapter_off, untie_for_merging
from xlatune.trl_compat.loaded import GivenFiles, bare, check_loaded
from xlatune.utils import storage
from xlatune.utils.console import say
from xlatune.utils.filenames import ADAPTER_CONFIG


class UserModel:
    def __init__(self, model: Any, tokenizer: Any, peft_config: Any) -> None:
        """`model` is None if the script gave a name."""
        if isinstance(tokenizer, str):
            refuse("processing_class must be a tokenizer, not its name. Leave it out to take the model's.")
        self.loaded, self.tokenizer, self._peft_config = model, tokenizer, copy.deepcopy(peft_config)
        self.finished: SFTConfig | None = None  # the settings of the run that has ended
        self._runs: dict[str, Any] = {}  # the run.json of each that has ended, by its output_dir
        self._as_on_disk: str | None = None  # the loaded model's digest while it equals the files that it came from
        if model is not None:
            check_loaded(model)
        if self.has_adapter and peft_config is not None:
            refuse("The model has an adapter already, so leave peft_config out.")

    @property
    def has_adapter(self) -> bool:
        return bool(getattr(self.loaded, "peft_config", None))

    @property
    def is_adapted(self) -> bool:
        return self.has_adapter or (self._peft_config is not None and not self.finished)

    @property
    def is_on_disk(self) -> bool:
        """Whether files hold the model as it is now, so that looking at it has changed nothing."""
        return self.loaded is None or self._as_on_disk == self._digest()

    @property
    def _has_seen(self) -> bool:
        """Whether the finished run had images."""
        return bool((read_run(storage.locate(self.output_dir())) or {}).get("sees"))

    def _digest(self) -> str:
        return sampled_digest((name, weight.detach()) for name, weight in self.loaded.named_parameters())

    def model(self, config: SFTConfig) -> Any:
        is_read = self.loaded is None
        if is_read and self.finished:
            with self._result() as folder:
                self.loaded = answers.load_result(folder, config.trust_remote_code, True, self._has_seen)[0]
        elif is_read:
            options: dict[str, Any] = {"revision": config.model_revision, "trust_remote_code": config.trust_remote_code}
            self.loaded = answers.load_plain(config.model_name_or_path, "cpu", **options)
        if self.is_adapted and not self.has_adapter:
            self.choose_layers(lambda: self.loaded.config)
            self.loaded = get_peft_model(self.loaded, copy.deepcopy(self._peft_config))
        if is_read and self.finished:
            untie_for_merging(self.loaded)
        if is_read:
            self._as_on_disk = self._digest()
        return self.loaded

    def files(self, config: SFTConfig, trains: bool = False) -> GivenFiles:
        is_named = self.loaded is None or (not self.finished and self.is_on_disk)
        return GivenFiles(config, None if is_named else self.loaded, self.tokenizer, trains)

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
        given = InitialAdapter.checked(config, tensors, is_new)
        given.check_settings()
        return given

    def output_dir(self) -> str:
        """The folder with the result of the last finished run."""
        if self.finished is None:
            raise UserError("There is no result yet. Call train(); a stopped run goes on when it is called again.")
        if rounds.record_of(self.finished.output_dir) != self._runs[self.finished.output_dir]:
            raise UserError(f"Another run has since replaced this trainer's result in {self.finished.output_dir}.")
        return rounds.result_of(self.finished.output_dir)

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
    def _result(self) -> Iterator[str]:
        if storage.is_local(output := storage.locate(self.output_dir())):
            yield output.path
        else:
            with tempfile.TemporaryDirectory() as folder:
                exporting.export(self.output_dir(), folder)
                yield folder

    def take_result(self, config: SFTConfig) -> None:
        """Bring the script's own objects up to date, as training them in place would have."""
        self.finished, self._runs[config.output_dir] = config, rounds.record_of(config.output_dir)
        with self._result() as folder:
            saved = AutoTokenizer.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
            self.tokenizer = saved if self.tokenizer is None else self.tokenizer
            own = getattr(self.tokenizer, "tokenizer", self.tokenizer)
            own.add_tokens(list(saved.added_tokens_decoder.values()))
            own.chat_template, own.eos_token = saved.chat_template, saved.eos_token
            if self.loaded is not None and self._has_seen and not has_tower(bare(self.loaded).config):
                self.loaded = None  # it was given by name, and looked at as its text class
            if self.loaded is not None:
                self._take_weights(folder, len(saved))
                self._as_on_disk = self._digest()

    @torch.no_grad()
    def _take_weights(self, folder: str, tokens: int) -> None:
        trained, base = open_trained(storage.locate(self.output_dir())), bare(self.loaded)
        name = active_name(self.loaded) if self.has_adapter else None
        must_grow = tokens > base.get_input_embeddings().num_embeddings
        if name and (must_grow or not self._has_layers_of(trained)):
            take_adapter_off(self.loaded)
        if must_grow:
            base.resize_token_embeddings(tokens, mean_resizing=False)
        answers.take_generation_config(base, folder)
        if not trained.is_adapter:
            result, named = trained.reader(base), list(base.named_parameters(remove_duplicate=False))
            for names in ([key for key, other in named if other is weight] for weight in base.parameters()):
                base.get_parameter(names[0]).copy_(result.read(next(key for key in names if key in result)))
        elif getattr(base, "peft_config", None):
            lead = "" if isinstance(self.loaded, PeftModel) else "base_model.model."
            tensors = {key.removeprefix(lead): tensor.make() for key, tensor in trained.weights.items()}
            set_peft_model_state_dict(self.loaded, tensors, name)
        else:
            config = InitialAdapter.of_config(trained.files[ADAPTER_CONFIG]).config
            tensors = {key: tensor.make() for key, tensor in {**trained.weights, **trained.buffers}.items()}
            with InitialAdapter(config, tensors).as_folder() as own:  # the result has the published class's names
                adapted = PeftModel.from_pretrained(base, own, name or "default", is_trainable=True, torch_device="cpu")
            if isinstance(self.loaded, PeftModel):  # the script still holds this object
                vars(self.loaded).update(vars(adapted))
            elif not name:
                self.loaded = adapted
        untie_for_merging(self.loaded)
        self.loaded.eval()

    def _has_layers_of(self, trained: Trained) -> bool:
        """The run may have given the adapter tokens, or the second of two tied layers."""
        own, tensors = adapter_of(self.loaded)
        saved = InitialAdapter.of_config(trained.files[ADAPTER_CONFIG]).config
        is_alike = all(
            getattr(own, key) == getattr(saved, key) for key in ("trainable_token_indices", "ensure_weight_tying")
        )
        return is_alike and trained.weights.keys() <= tensors.keys() and not trained.facts["new_tokens"]
