"""The teacher's part in `xlatune eval`: its own figures and answers, and each student's KL from it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from xlatune.config import DistillationConfig
from xlatune.data.examples import Examples
from xlatune.data.packing import PackedSequences
from xlatune.data.types import Example
from xlatune.distillation import matching
from xlatune.distillation.teacher import Teacher
from xlatune.errors import UserError
from xlatune.evaluation.base_and_tuned import Pair
from xlatune.evaluation.measures import OfTokens
from xlatune.evaluation.summary import Figure, Figures
from xlatune.generation.sampling import Sampling
from xlatune.model.checks.capabilities import capabilities_of, limits_of
from xlatune.model.divergence import Divergence
from xlatune.model.forward import Batch, Forward
from xlatune.objectives.distillation import STATES, Distillation
from xlatune.training.setup import Placement
from xlatune.utils.console import say, warn
from xlatune.utils.resources import check_memory


def measure_for(pair: Pair, data: PackedSequences, config: DistillationConfig, is_its_own: bool) -> OfTokens:
    """All but the KL can be measured with no teacher. `is_its_own` says that `pair` is the run which it taught."""
    try:
        teacher = Teacher(config, Placement.of(pair.backend))
    except UserError as error:
        warn(f"There is no kl. If the teacher has moved, give it as --teacher_model_name_or_path. {error}")
        return _without_a_teacher(pair, data, config)
    if is_its_own and teacher.fingerprint != pair.trained.facts["fingerprints"]["reference"]:
        raise UserError(f"{teacher.name} is not the teacher of this run. Give that as --teacher_model_name_or_path.")
    rows = max(limits_of(pair.files).vocabulary, len(pair.tokenizer))
    try:
        shared = matching.shared_tokens(teacher, pair.tokenizer, rows, (), config)
    except UserError:
        warn(f"There is no kl, since {pair.source} has other tokens than the teacher {teacher.name}.")
        return _without_a_teacher(pair, data, config)
    return OfDistillation(pair, data, config, teacher, shared)


def _without_a_teacher(pair: Pair, data: PackedSequences, config: DistillationConfig) -> OfTokens:
    return (_OfPrompts if config.lmbda == 1 else OfTokens)(pair, data)


class _OfPrompts(OfTokens):
    def take(self) -> None:
        self._pair.put(self._pair.engine.scorer.shape_for(self._scored)._replace(targets=1))

    def figures(self, side: str) -> Figures:
        return {}


class OfDistillation(OfTokens):
    """The KL is forward, at temperature 1, and on the same tokens for every student: the data's answers, or else the
    teacher's greedy ones. The teacher is let go before the student is loaded."""

    has_teacher = True

    def __init__(
        self, pair: Pair, data: PackedSequences, config: DistillationConfig, teacher: Teacher, shared: matching.Shared
    ) -> None:
        super().__init__(pair, data)
        self._config, self._has_answers, self._objective = config, config.lmbda < 1, Distillation(config)
        self._teacher, self._shared = teacher, shared
        pair.meta_model.add_teacher_head(teacher.head(self._shared.vocabulary))
        self._kl: dict[str, np.ndarray] = {}

    def take_of_teacher(self, meanwhile: Callable[[Pair], None]) -> None:
        teacher, (data,), length = self._teacher, self._scored, self._config.max_length
        scorer, config = self._pair.engine.scorer, self._config
        self._shape = scorer.shape_for([PackedSequences(data.examples, length, False)])
        self._shape = self._shape._replace(targets=length // self._shape.parts, longest_example=length)
        say(f"Evaluating the teacher {teacher.name}.")
        with teacher.loaded(self._pair.backend, self._shape, answers=True):
            own, examples = teacher.pair, data.examples
            own.stop_tokens = list(dict.fromkeys([*self._pair.stop_tokens, *self._shared.stop_tokens]))
            own.tokenizer = self._pair.tokenizer
            if not self._has_answers:
                examples = self._answered(own, examples)
            may_pack = not (self._pair.meta_model.why_unpacked or capabilities_of(own.files).why_unpacked)
            self._data = PackedSequences(examples, length, may_pack)
            if self._has_answers:
                sizes = replace(own.config, per_device_eval_batch_size=config.eval_batch_size)
                self._scores["teacher"] = [replace(own.engine.scorer, config=sizes).scores(self._data)]
            check_memory(int(examples.table["trained"].sum()) * teacher.width * 4, " Evaluate on fewer examples.")
            self._objective.width = teacher.width
            self._objective.states = teacher.states(self._data, scorer.micro_batches(self._data), self._shape)
            meanwhile(own)
        self._kl["teacher"] = np.zeros(len(examples))

    def _answered(self, teacher: Pair, prompts: Examples) -> Examples:
        given, most = [one.tokens.tolist() for one in prompts], self._config.max_length
        answers = teacher.generate(given, Sampling(self._config.max_completion_length))
        known = ([token if token < self._shared.vocabulary else 0 for token in own] for own in answers)
        whole = [np.array((prompt + answer)[:most], np.int32) for prompt, answer in zip(given, known, strict=True)]
        return Examples.of([Example(own, np.arange(len(own)) >= len(p)) for own, p in zip(whole, given, strict=True)])

    def take(self) -> None:
        pair = self._pair
        pair.put(self._shape)
        if self._has_answers:
            super().take()
        scorer = pair.engine.scorer
        found = scorer.own_results(
            "KL", _kl, self._data, scorer.micro_batches(self._data), self._shape, self._objective.collate
        )
        parts = pair.backend.process_group.gather([(number, float(own.sum(dtype=float))) for number, own in found])
        sums = dict(entry for part in parts for entry in part)
        self._kl[pair.side] = np.array([sums[number] for number in range(len(self._data.examples))])

    def figures(self, side: str) -> Figures:
        kl = Figure(self._kl[side], self._data.examples.table["trained"].astype(float))
        return {"kl": kl} | (super().figures(side) if self._has_answers else {})


def _kl(model: Forward, batch: Batch) -> dict[str, Tensor]:
    return {"values": model.divergences(model.hidden(batch), batch[STATES], batch, Divergence(0))}
