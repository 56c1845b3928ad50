"""A saved run on a backend, as its tuned model or as its base. The two share one copy and all compiled programs."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from transformers import AutoTokenizer

from xlatune.backends.contract import Backend, Job, Lazy, Sliceable
from xlatune.checkpoint import migrations, moved_inputs
from xlatune.checkpoint.record import read_run
from xlatune.config import RunConfig
from xlatune.data.chat_template.stop_tokens import saved_stop_tokens
from xlatune.data.collate import BatchShape
from xlatune.errors import UserError
from xlatune.export import rebuilt
from xlatune.export.trained import open_trained
from xlatune.generation.generator import Answer, Events, Generator
from xlatune.generation.sampling import Sampling
from xlatune.model.loading.empty import empty_model, has_tower
from xlatune.model.loading.files import ModelFiles
from xlatune.model.lora.initial_adapter import InitialAdapter
from xlatune.model.meta_model import MetaModel, model_fingerprint
from xlatune.objectives.sft import SFT
from xlatune.training import models
from xlatune.training.engine import Engine
from xlatune.training.host_generation import HostModels, Side
from xlatune.utils import storage
from xlatune.utils.console import say
from xlatune.utils.filenames import GENERATION, is_weights, kind_of


class Pair:
    is_run = has_base = was_tuned_here = True
    # To be set before the model is built: it scores no batches; it does nothing else; and the other side will not be
    # asked for.
    is_for_answers = only_scores = keeps_one_side = False

    def __init__(self, backend: Backend, config: RunConfig, adapter: str | None = None) -> None:
        """`adapter` is where the one that preference tuning started from is now."""
        self.backend, self.source, self._adapter = backend, storage.locate(config.output_dir), adapter
        self.side: Side = "tuned"
        self._on_device: Side = "tuned"
        self._generator: Generator | None = None
        self._open(config)

    def _open(self, config: RunConfig) -> None:
        with storage.reading_from(self.source):
            self.trained = open_trained(self.source)
        self.config = replace(config, model_name_or_path=self._base(config))
        self.files, self.tokenizer = self._files_of(self.config), self._saved_tokenizer()
        saved = json.loads(self.trained.files.get(GENERATION, "{}")).get("eos_token_id")
        published = saved or self.files.generation_config(self.files.config()).eos_token_id
        self.stop_tokens = saved_stop_tokens((), published, self.tokenizer)
        self.prompting = migrations.prompting_of(self.trained.facts)

    def _files_of(self, config: RunConfig) -> ModelFiles:
        files = ModelFiles(config)
        rebuilt.build_as_trained(files, self.trained)
        return files

    def _base(self, config: RunConfig) -> str:
        """A copy of a run finds one in the old place and one in the new. Building the model checks the one taken."""
        facts, name = self.trained.facts, config.model_name_or_path
        found = moved_inputs.of_base(facts, self.source)
        wanted = (facts.get("loaded") or {}).get("fingerprint", facts["fingerprints"]["model"])
        for place in found if len(found) > 1 and found[0] == name else ():
            with suppress(UserError):
                files = self._files_of(replace(config, model_name_or_path=place))
                if model_fingerprint(files, files.tensors(empty_model(files, torch.float32))) == wanted:
                    return place
        return name

    def use_vision(self) -> None:
        """Be ready for images, also after a run on text. It comes before the model is built."""
        if not has_tower(self.files.config()):
            raise UserError(f"{self.files.name} has no vision tower, so it cannot be shown an image.")
        self.trained = replace(self.trained, facts=self.trained.facts | {"sees": True})
        rebuilt.build_as_trained(self.files, self.trained)

    def _saved_tokenizer(self) -> Any:
        with storage.scratch_folder() as folder:
            for name, content in self.trained.files.items():
                if not is_weights(name) and (not kind_of(name) or not self.trained.is_adapter):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(content)
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=self.config.trust_remote_code)

    @cached_property
    def _saved(self) -> models.Saved:
        return models.saved(self.trained, self.config, self.backend, self.keeps_one_side)

    @cached_property
    def engine(self) -> Engine:
        few_tokens, parts = (
            replace(self.config, per_device_train_batch_size=1, max_length=128),
            self.backend.mesh.context,
        )
        self.backend.arrange(self.meta_model, few_tokens if self.is_for_answers else self.config)
        job = self.job(BatchShape(128 * parts, 128, 128, 1, parts))
        return Engine.for_inference(self.backend, job, self.tokenizer, self.stop_tokens)

    def job(self, shape: BatchShape) -> Job:
        meta_model, weights, carried = self._saved
        return Job(self.config, meta_model, SFT(), shape, saved=weights, carried=carried, only_scores=self.only_scores)

    @property
    def meta_model(self) -> MetaModel:
        return self._saved.meta_model

    @property
    def fingerprint(self) -> list[Any]:
        """Of the tuned model."""
        facts = self.trained.facts
        return [facts["fingerprints"], facts["step"], facts["settings"], self.config.load_in_4bit]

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
    def _given(self) -> tuple[str | None, dict[str, Sliceable]]:
        facts, meta_model = self.trained.facts, self.meta_model
        if facts.get("starts_from_base", True):
            return None, {}
        name = facts.get("given_adapter_name")  # one that was passed loaded has none
        found = moved_inputs.places(name, facts, self.source) or [name] * (not os.path.isabs(name)) if name else []
        found += moved_inputs.earlier_rounds(self.source)
        for place in [self._adapter] if self._adapter else found:
            with suppress(*[UserError] * (not self._adapter)):
                given = InitialAdapter.load(os.path.expanduser(place)).for_model(meta_model.build_plain(), self.files)
                if given.fingerprint() == facts["fingerprints"]["adapter"]:
                    say(f"The base is the model that the run started from, with {place}.")
                    tensors = {weight: given.find((weight.name, *weight.aliases)) for weight in meta_model.trained}
                    return os.path.expanduser(place), {
                        weight.name: Lazy(partial(meta_model.read, weight) if tensor is None else tensor.clone)
                        for weight, tensor in tensors.items()
                    }
        if self._adapter:
            problem = f"{self._adapter} is not the adapter that this run started from."
        else:
            problem = f"The adapter this run started from {f'is no longer in {name}' if name else 'had no folder'}."
        raise UserError(f"{problem} That one is part of the base. Give its place as --adapter_name_or_path.")

    def use(self, side: Side) -> None:
        """It stays as it is, if the base lacks its adapter."""
        if side == "base" or self._adapter:
            _ = self._given
        self.side = side

    def put(self, shape: BatchShape | None = None) -> None:
        """Have the present side's weights on the devices. `shape` is that of the batches to be scored."""
        self.engine.load(shape)
        if self._on_device != self.side:
            self.engine.use_weights(self._saved.weights if self.side == "tuned" else self._given[1] or None)
            self._on_device = self.side

    def generator(self, longest_prompt: int = 1) -> Generator:
        if self._generator is None:
            caching = self.engine.caching
            if caching.why_not:
                say(f"transformers answers on the host, as {caching.why_not}.")
                self._generator = self._on_host()
            else:
                self._generator = self.engine.generator(longest_prompt)
        return self._generator

    def _on_host(self) -> HostModels:
        config = replace(self.config, model_name_or_path=self.files.lasting_name)
        return HostModels(self.source, config, self.stop_tokens, self.engine.caching.positions, None)

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        events: Events | None = None,
        samples: Sequence[int] | None = None,
    ) -> list[Answer]:
        generator = self.generator()
        make = partial(generator.generate, prompts, sampling, events, 0, samples)
        if not isinstance(generator, HostModels):
            self.put()
            return make()
        generator.use(self.side, self.start if self.side == "base" else None)
        made = self.backend.process_group.first(lambda: [(answer, answer.log_probs) for answer in make()])
        return [Answer(*answer) for answer in made]
