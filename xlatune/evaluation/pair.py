"""A saved run on a backend, as its tuned model or as its base. The two share one copy and all compiled programs."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from xlatune.backends.contract import Backend, Job, Sliceable
from xlatune.checkpoint import places
from xlatune.checkpoint.model_files import stop_tokens
from xlatune.checkpoint.record import read_run
from xlatune.data.batches import BatchShape
from xlatune.errors import UserError
from xlatune.export import rebuilt
from xlatune.export.trained import open_trained
from xlatune.generation.generator import Generator, OnToken
from xlatune.generation.on_device import DeviceGenerator
from xlatune.generation.prompts import Prompting
from xlatune.generation.sampling import Sampling
from xlatune.model.blueprint import Blueprint, model_fingerprint
from xlatune.model.cache_probe import caching_of
from xlatune.model.empty import empty_model, has_tower
from xlatune.model.hub import ModelFiles
from xlatune.model.initial_adapter import InitialAdapter
from xlatune.model.weights import Weight
from xlatune.objectives.sft import SFT
from xlatune.training.evaluation import load_for_inference
from xlatune.training.on_host import HostModels, Side
from xlatune.utils import storage
from xlatune.utils.console import say
from xlatune.utils.filenames import GENERATION, is_weights, kind_of


@dataclass(frozen=True)
class _Tuned(Job):
    tensors: Mapping[str, Callable[[], Tensor]] = field(default_factory=dict)

    def weight(self, weight: Weight) -> Sliceable:
        """An adapter may carry a frozen layer too."""
        if weight.trained:
            return self.tensors[weight.name]()
        carried = next((self.tensors[path] for path in weight.paths if path in self.tensors), None)
        return carried() if carried else self.blueprint.read(weight)


class Pair:
    def __init__(self, backend: Backend, adapter: str | None = None) -> None:
        """`adapter` is where the one that preference tuning started from is now."""
        self.backend, self.source, self._adapter = backend, storage.locate(backend.config.output_dir), adapter
        with storage.reading_from(self.source):
            self.trained = open_trained(self.source)
        backend.config = replace(backend.config, model_name_or_path=self._base())
        self.files, self.tokenizer = self._files_of(backend.config.model_name_or_path), self._saved_tokenizer()
        saved = json.loads(self.trained.files.get(GENERATION, "{}")).get("eos_token_id")
        published = saved or self.files.generation_config(self.files.config()).eos_token_id
        self.stop_tokens = stop_tokens((), published, self.tokenizer)
        self.prompting = Prompting.read(self.trained.facts)
        self.side: Side = "tuned"
        self._job: Job | None = None
        self._on_device: Side | None = None
        self._generator: Generator | None = None

    def _files_of(self, name: str) -> ModelFiles:
        files = ModelFiles(replace(self.backend.config, model_name_or_path=name))
        rebuilt.see_as_trained(files, self.trained)
        return files

    def _base(self) -> str:
        """A copy of a run finds one in the old place and one in the new. Building the model checks the one taken."""
        facts, name = self.trained.facts, self.backend.config.model_name_or_path
        found = places.of_base(facts, self.source)
        wanted = (facts.get("loaded") or {}).get("fingerprint", facts["fingerprints"]["model"])
        for place in found if len(found) > 1 and found[0] == name else ():
            with suppress(UserError):
                files = self._files_of(place)
                if model_fingerprint(files, files.tensors(empty_model(files, torch.float32))) == wanted:
                    return place
        return name

    def see(self) -> None:
        """Be ready for images, also after a run on text. It comes before the model is built."""
        if not has_tower(self.files.config()):
            raise UserError(f"{self.files.name} has no vision tower, so it cannot be shown an image.")
        self.trained = replace(self.trained, facts=self.trained.facts | {"sees": True})
        rebuilt.see_as_trained(self.files, self.trained)

    def _saved_tokenizer(self) -> Any:
        with storage.scratch_folder() as folder:
            for name, content in self.trained.files.items():
                if not is_weights(name) and (not kind_of(name) or not self.trained.is_adapter):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(content)
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=self.backend.config.trust_remote_code)

    @cached_property
    def _built(self) -> tuple[Blueprint, dict[str, Callable[[], Tensor]]]:
        backend, trained = self.backend, self.trained
        if trained.is_adapter:
            blueprint, adapter = rebuilt.with_adapter(trained, backend.config, backend.dtype, backend.four_bit_layer)
            return blueprint, {name: tensor.make for name, tensor in adapter.items()}
        blueprint = rebuilt.whole(trained, backend.config, backend.dtype)
        stored = trained.reader(blueprint.base)
        names = {weight.name: next(path for path in weight.paths if path in stored) for weight in blueprint.trained}
        return blueprint, {name: partial(stored.read, path) for name, path in names.items()}

    @property
    def blueprint(self) -> Blueprint:
        return self._built[0]

    @property
    def is_checkpoint(self) -> bool:
        return "tensors" in self.trained.facts and not read_run(self.source)

    @property
    def base_is_the_start(self) -> bool:
        facts = self.trained.facts
        may_be_changed = facts.get("loaded") == {}  # a whole model that a script had loaded
        return (facts.get("starts_from_base", False) and not may_be_changed) or bool(self.start)

    @property
    def start(self) -> str | None:
        """The adapter that preference tuning started from. What the run added to that is the question."""
        return self._given[0]

    @cached_property
    def _given(self) -> tuple[str | None, dict[str, Callable[[], Tensor]]]:
        facts, blueprint = self.trained.facts, self.blueprint
        if facts.get("starts_from_base", True):
            return None, {}
        name = facts.get("given_adapter_name")  # one that was passed loaded has none
        found = places.places(name, facts, self.source) or [name] * (not os.path.isabs(name)) if name else []
        for place in [self._adapter] if self._adapter else found:
            with suppress(*[UserError] * (not self._adapter)):
                given = InitialAdapter.load(os.path.expanduser(place)).for_model(blueprint.build_plain(), self.files)
                if given.fingerprint() == facts["fingerprints"]["adapter"]:
                    say(f"The base is the model that the run started from, with {place}.")
                    tensors = {weight: given.find((weight.name, *weight.aliases)) for weight in blueprint.trained}
                    return os.path.expanduser(place), {
                        weight.name: partial(blueprint.read, weight) if tensor is None else tensor.clone
                        for weight, tensor in tensors.items()
                    }
        if self._adapter:
            problem = f"{self._adapter} is not the adapter that this run started from."
        else:
            problem = (
                f"The adapter that this run started from {f'is no longer in {name}' if name else 'had no folder'}."
            )
        raise UserError(f"{problem} That one is part of the base. Give its place as --adapter_name_or_path.")

    def use(self, side: Side) -> None:
        """It stays as it is, if the base lacks its adapter."""
        if side == "base" or self._adapter:
            _ = self._given
        self.side = side

    def put(self, shape: BatchShape) -> None:
        """Have the present side's weights on the devices. `shape` is that of the batches to be scored."""
        if not self._job:
            self.backend.arrange(self.blueprint)
            self._job = Job(self.blueprint, SFT(), shape, None)
            tuned = _Tuned(**vars(self._job), tensors=self._built[1])
            load_for_inference(self.backend, tuned)  # with what the adapter carries
            self._on_device = "tuned"
        if self._on_device != self.side:
            tensors = self._built[1] if self.side == "tuned" else self._given[1]
            self.backend.put_weights(_Tuned(**vars(self._job), tensors=tensors) if tensors else self._job)
            self._on_device = self.side

    def generator(self, longest_prompt: int = 1) -> Generator:
        if self._generator is None:
            caching = caching_of(self.blueprint.files)
            if caching.why_not:
                say(f"transformers answers on the host, as {caching.why_not}.")
                config = replace(self.backend.config, model_name_or_path=self.files.lasting_name)
                self._generator = HostModels(self.source, config, self.stop_tokens, caching.positions, None)
            else:
                self._generator = DeviceGenerator(self.backend, caching, self.stop_tokens, longest_prompt)
        return self._generator

    def generate(
        self, prompts: Sequence[Sequence[int]], sampling: Sampling, on_token: OnToken = lambda number, token: None
    ) -> list[list[int]]:
        generator, parts = self.generator(), self.backend.mesh.context
        if isinstance(generator, HostModels):
            generator.use(self.side, self.start if self.side == "base" else None)
            return self.backend.process_group.first(lambda: generator.generate(prompts, sampling, on_token))
        self.put(BatchShape(128 * parts, 128, 128, 1, parts))
        return generator.generate(prompts, sampling, on_token)
