"""A teacher on the devices. It gives its last hidden states, and its output layer goes to the student."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from xlatune.backends.contract import Backend, Job
from xlatune.checkpoint.moved_inputs import run_of_model
from xlatune.config import DistillationConfig
from xlatune.data.chat_template.stop_tokens import saved_stop_tokens
from xlatune.data.collate import BatchShape
from xlatune.data.examples import Examples
from xlatune.data.packing import PackedSequences
from xlatune.errors import RunError, UserError
from xlatune.evaluation.base_and_tuned import Pair
from xlatune.evaluation.published import Published
from xlatune.evaluation.settings import config_for_answers, config_of_model, find_record
from xlatune.model.checks.capabilities import capabilities_of
from xlatune.model.forward import Batch, Forward
from xlatune.model.loading.files import ModelFiles
from xlatune.model.meta_model import MetaModel
from xlatune.model.teacher_head import TeacherHead
from xlatune.objectives.contract import Objective
from xlatune.training import models
from xlatune.training.setup import Placement
from xlatune.utils.console import silence

_AS_THE_STUDENT = "trust_remote_code backend num_devices mesh xla_strategy attention_kernel experts_kernel scan_layers"
_AS_THE_STUDENT += " torch_compile max_length dtype bf16 fp16"


class LastStates(Objective):
    """What a teacher's pass computes. It has no loss."""

    def normaliser(self, examples: Examples) -> float:
        return 1.0

    def sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        return {"values": model.states(model.hidden_sharing_prefixes(batch), batch)}

    checked_sums = sums


class _Given(Pair):
    """One that a script has loaded, or that a plan knows by its config alone."""

    def __init__(self, backend: Backend, config: Any, files: ModelFiles) -> None:
        self.files = files
        super().__init__(backend, config)

    def _open(self, config: Any) -> None:
        self.config = config

    @cached_property
    def tokenizer(self) -> Any:
        return self.files.tokenizer()

    @cached_property
    def stop_tokens(self) -> list[int]:  # type: ignore[override]
        return saved_stop_tokens((), self.files.generation_config(self.files.config()).eos_token_id, self.tokenizer)

    @cached_property
    def _saved(self) -> models.Saved:
        dtype, layer = self.backend.dtype, self.backend.four_bit_layer
        return models.Saved(MetaModel(self.config, self.files, dtype, four_bit_layer=layer, is_frozen=True), {}, {})

    @property
    def fingerprint(self) -> list[Any]:
        return [self.meta_model.fingerprint(), None, self.config.load_in_4bit]


class Teacher:
    def __init__(
        self, config: DistillationConfig, placement: Placement, given: ModelFiles | None = None, is_plan: bool = False
    ) -> None:
        """No weight is read before it is `loaded`, but for its fingerprint."""
        self.name, self._config, self._placement = str(config.teacher_model_name_or_path), config, placement
        self._given, self._is_plan = given, is_plan
        self.pair = self._opened()

    def _opened(self) -> Pair:
        """A placement has all that a pair asks of its backend until it is loaded."""
        config, backend = self._config, cast(Backend, self._placement)
        changes = {name: getattr(config, name) for name in _AS_THE_STUDENT.split()}
        changes |= {"load_in_4bit": True} if config.teacher_load_in_4bit else {}
        changes |= {"model_revision": config.teacher_model_revision} if config.teacher_model_revision else {}
        if self._given:
            return _Given(backend, config_of_model(self.name, changes), self._given)
        if self._is_plan and os.path.isdir(self.name) and os.listdir(self.name) == ["config.json"]:
            own = config_of_model(self.name, changes)
            return _Given(backend, own, ModelFiles(own, config_only=True))
        try:
            record = find_record(name := run_of_model(self.name))
            is_plain = not record or (
                config.teacher_load_in_4bit and record.get("finished") and not record["settings"]["use_peft"]
            )
            pair = (
                Published(backend, config_of_model(name, changes))
                if is_plain
                else Pair(backend, config_for_answers(name, changes))
            )
        except UserError as error:
            raise UserError(f"The teacher cannot be loaded. {error}") from None
        if pair.files.head:
            raise UserError(
                f"The teacher {name} gives scores, and no answers. To distil a classifier, run `xlatune predict` with "
                "it, and `xlatune classify` on that file."
            )
        pair.keeps_one_side, pair.files.config_only = True, self._is_plan
        return pair

    @cached_property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(json.dumps(self.pair.fingerprint, sort_keys=True).encode())

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.pair.meta_model.weights)

    @cached_property
    def width(self) -> int:
        """Of its states."""
        rows, width = self._sides
        return rows if capabilities_of(self.pair.files).why_whole_logits else width

    @cached_property
    def _sides(self) -> tuple[int, int]:
        return self.pair.meta_model.build_plain().get_output_embeddings().weight.shape

    @property
    def rows(self) -> int:
        return self._sides[0]

    def head(self, vocabulary: int) -> TeacherHead:
        files, plain = self.pair.files, self.pair.meta_model.build_plain().get_output_embeddings()
        width = None if capabilities_of(files).why_whole_logits else self.width
        read = lambda name: self._of_head(name)[:vocabulary]  # noqa: E731
        return TeacherHead(vocabulary, width, plain.bias is not None, files.config().get_text_config(), read)

    @torch.no_grad()
    def _of_head(self, name: str) -> Tensor:
        """Its weight or its bias, with whatever an adapter adds."""
        with silence():
            job = self._opened().job(BatchShape(1, 1, 1, 1))  # loading has changed the first
        layer = job.meta_model.base.get_output_embeddings().eval()
        own = [
            weight for weight in job.meta_model.weights if any(slot[0] in {*layer.modules()} for slot in weight.slots)
        ]
        for weight in own:
            value = job.weight(weight)[(slice(None),) * len(weight.shape)]
            weight.put(nn.Parameter(value if type(layer) is nn.Linear or weight.is_packed else value.float(), False))
        if type(layer) is nn.Linear:
            return getattr(layer, name).detach()
        bias = layer(torch.zeros(1, self.width))[0]
        return bias if name == "bias" else (layer(torch.eye(self.width)) - bias).T

    @contextmanager
    def loaded(self, backend: Backend, shape: BatchShape, answers: bool = False) -> Iterator[None]:
        """Beside whatever `backend` holds, for batches of that shape. `answers` is whether it will generate too."""
        pair = self.pair
        pair.backend, pair.only_scores = backend.twin(), not answers
        with ExitStack() as held:
            held.callback(lambda: setattr(self, "pair", self._opened()))  # a model is loaded only once
            held.callback(pair.backend.unload)
            pair.put(shape)
            yield

    def states(self, data: PackedSequences, steps: Sequence[np.ndarray], shape: BatchShape) -> dict[int, np.ndarray]:
        """Of this process's examples in those micro-batches, by their keys."""
        found = dict(self.pair.engine.scorer.own_results("teacher", LastStates().sums, data, steps, shape))
        if not all(self.pair.backend.process_group.gather(all(np.isfinite(own).all() for own in found.values()))):
            raise RunError(f"The hidden states of the teacher {self.name} are not finite. Use a wider dtype.")
        return {data.examples[number].key: own for number, own in found.items()}

    def job(self, shape: BatchShape) -> Job:
        return replace(self.pair.job(shape), objective=LastStates())
