"""Find a model's files, in a folder or on the hub."""

import copy
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, list_repo_files, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from xlatune.config import RunConfig
from xlatune.data.images.processing import FILES, Processing
from xlatune.data.task import Task
from xlatune.errors import UserError, first_line
from xlatune.model.loading.low_bit import decoded
from xlatune.model.loading.pretrained import PretrainedTensors
from xlatune.patches import transformers_private
from xlatune.utils.resources import check_disk


def lasting_name(name: str) -> str:
    """The name that finds a model from any working folder."""
    return os.path.abspath(name) if os.path.isdir(name) else name


class ModelFiles:
    model_class: Any = None  # if it is known without asking transformers
    has_vision = False  # the run shows it images, so it is built with its tower
    pads_by_config = False  # see the migration of this name
    head: Task | None = None  # it is built with one, in place of its output layer
    saved_processor: Mapping[str, bytes] | None = None  # in place of the published files
    inherited_processor: Mapping[str, bytes] | None = None  # a given adapter's, which a run on text passes on

    def __init__(self, config: RunConfig, config_only: bool = False) -> None:
        self.config_only = config_only  # no weight may be fetched
        self.max_length = config.max_length or 0  # if it is left to the data, `set_up` gives it
        self.capabilities: Any = None  # once the model has been probed
        self.name = os.path.expanduser(config.model_name_or_path)
        self.lasting_name = lasting_name(self.name)
        self._most_image_tokens = config.max_image_tokens
        self.revision = config.model_revision
        self.trust_remote_code = config.trust_remote_code
        self._options: dict[str, Any] = {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def config(self) -> Any:
        if not os.path.isdir(self.name) and self.name.startswith(("/", ".")):
            raise UserError(f"model_name_or_path: there is no folder {self.name}.")
        with self._explained("config"):
            if self._find("config.json") is None and self._find("adapter_config.json"):
                raise UserError(
                    f"{self.name} is an adapter. "
                    "Give its base model as model_name_or_path, and it as adapter_name_or_path."
                )
            config = AutoConfig.from_pretrained(self.name, **self._options)
        if config.model_type == "mistral3" and "tie_word_embeddings" not in self.raw_config():
            # transformers assumes a tie for Ministral's sake, and undoes it on finding Mistral Small's own head.
            config.tie_word_embeddings = config.text_config.tie_word_embeddings
        return config

    def raw_config(self) -> dict[str, Any]:
        """config.json as it is written. What transformers fills in depends on its version."""
        with self._explained("config"):
            return json.loads(Path(str(self._find("config.json"))).read_text())

    def tokenizer(self) -> Any:
        with self._explained("tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(self.name, **self._options)
            if not tokenizer.chat_template and (path := self._find("chat_template.json")):  # the processor's
                tokenizer.chat_template = json.loads(path.read_bytes())["chat_template"]
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # transformers invents an empty one
            raise UserError(f"{self.name} has no tokenizer files. Save the tokenizer into that folder.")
        return tokenizer

    def without_head(self) -> "ModelFiles":
        other = copy.copy(self)
        other.head = None
        return other

    def settle_padding(self, embedding: Any) -> None:
        """Which row of a newly built one gets no gradient. Here the config has said."""

    def use_vision(self) -> None:
        if not self.has_vision:
            self.has_vision, self.capabilities = True, None

    @cached_property
    def processing(self) -> Processing:
        with self._explained("processor"):
            files = self.saved_processor or self.inherited_processor
            files = files or {name: path.read_bytes() for name in FILES if (path := self._find(name))}
        return Processing(files, self.tokenizer(), self.config(), self._most_image_tokens)

    def generation_config(self, model_config: Any) -> Any:
        with self._explained("generation config"):
            if self._find("generation_config.json"):
                return GenerationConfig.from_pretrained(self.name, revision=self.revision)
        return GenerationConfig.from_model_config(model_config)

    def added_tokens(self) -> tuple[list[int], list[int]]:
        """What the caller has added to the published tokenizer: with new rows, and on rows that were spare."""
        return [], []

    def tensors(self, model: Any) -> PretrainedTensors:
        decode = partial(decoded, config=self.raw_config(), name=self.name)
        return PretrainedTensors.in_files(self.weights(), model, decode)

    def check_shape(self, name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
        if found != wanted:
            raise UserError(f"{name} of {self.name} has the shape {found}, but its config.json asks for {wanted}.")

    def weights(self) -> list[Path]:
        """The safetensors files, downloaded if need be."""
        with self._explained("weights"):
            index = self._find("model.safetensors.index.json")
            names = sorted({*json.loads(index.read_text())["weight_map"].values()}) if index else ["model.safetensors"]
            self._check_room_for(names)
            paths = [self._find(name) for name in names]
        for name, path in zip(names, paths, strict=True):
            if path is None:
                raise UserError(
                    f"{self.name} has no {name}. xlatune reads safetensors only; to convert older weights, "
                    "load the model in transformers and call save_pretrained."
                )
        return [path for path in paths if path]

    def small_files(self, is_wanted: Callable[[str], bool]) -> dict[str, bytes]:
        """Those with a wanted name, as they are published. Without the hub, those that its cache holds."""
        with self._explained("files"):
            config = self._find("config.json")
            if config is None:
                raise UserError(f"{self.name} has no config.json. Check model_name_or_path.")
            folder = config.parent
            if not os.path.isdir(self.name):
                self._complete(folder, is_wanted)
            paths = {path.relative_to(folder).as_posix(): path for path in [*folder.glob("*"), *folder.glob("*/*")]}
            return {one: paths[one].read_bytes() for one in sorted(paths) if is_wanted(one) and paths[one].is_file()}

    def _complete(self, snapshot: Path, is_wanted: Callable[[str], bool]) -> None:
        """A snapshot in the hub's cache is named for its commit."""
        try:
            names = list_repo_files(self.name, revision=snapshot.name)
        except Exception:  # each version of the hub's client has network errors of its own
            return
        for name in filter(is_wanted, names):
            if not (snapshot / name).exists():
                transformers_private.file_if_there(self.name, name, snapshot.name)

    def _check_room_for(self, names: list[str]) -> None:
        if os.path.isdir(self.name) or constants.HF_HUB_OFFLINE:
            return
        needed = 0
        for name in names:
            if not isinstance(try_to_load_from_cache(self.name, name, revision=self.revision), str):
                with suppress(OSError):  # the download will say what is wrong
                    needed += get_hf_file_metadata(hf_hub_url(self.name, name, revision=self.revision)).size or 0
        remedy = "Free some space, or set HF_HOME to a folder on a larger disk."
        check_disk(constants.HF_HUB_CACHE, needed, f"Downloading {self.name} takes", remedy)

    def has(self, name: str) -> bool:
        with self._explained("files"):
            return self._find(name) is not None

    def read(self, name: str) -> bytes | None:
        with self._explained("files"):
            return path.read_bytes() if (path := self._find(name)) else None

    def _find(self, name: str) -> Path | None:
        path = transformers_private.file_if_there(self.name, name, self.revision)
        return Path(path) if path else None

    @contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except (OSError, ValueError, KeyError) as error:
            remedy = "Check model_name_or_path; for a private or gated model, set HF_TOKEN."
            if "gated repo" in str(error) or isinstance(error, GatedRepoError):
                remedy = (
                    f"Accept its licence at https://huggingface.co/{self.name}, and set HF_TOKEN to a token of that "
                    "account. On Colab or Kaggle, add it to the notebook's secrets."
                )
            elif "trust_remote_code" in str(error):
                remedy = "If you trust that code, set trust_remote_code=true."
            raise UserError(f"Cannot load the {what} of {self.name}: {first_line(error)}\n{remedy}") from None


def files_of(name: str, revision: str | None, trust_remote_code: bool, head: Task | None = None) -> ModelFiles:
    """Whether to run a model's code is for the person who exports to say, not for a file."""
    settings: dict[str, Any] = {"model_revision": revision, "trust_remote_code": trust_remote_code}
    files = ModelFiles(RunConfig(output_dir="unused", model_name_or_path=name, **settings))
    files.head = head
    return files
