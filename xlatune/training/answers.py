"""A run's own figures of generated answers, at each evaluation."""

from collections.abc import Iterator
from typing import cast

import numpy as np

from xlatune.config.groups import AnswerSettings
from xlatune.data.packing import PackedSequences
from xlatune.errors import UserError
from xlatune.generation.replies import Reader
from xlatune.grading.grader import Grader, Grading
from xlatune.grading.questions import drawn, questions_in
from xlatune.metrics.hooks import Hook
from xlatune.model.checks.kv_cache import caching_of
from xlatune.training.engine import Engine
from xlatune.training.setup import Setup
from xlatune.utils.console import say


def hooks_of(setup: Setup) -> list[Hook]:
    return [GradedAnswers(setup)] if setup.config.grades_answers and setup.data.eval else []


class GradedAnswers(Hook):
    """Greedy, so `xlatune eval` of the saved step gives the same."""

    def __init__(self, setup: Setup) -> None:
        config, data, tokenizer = cast(AnswerSettings, setup.config), setup.data.eval, setup.data.tokenizer
        assert data
        if (caching := caching_of(setup.files)).why_not:
            raise UserError(
                f"This model cannot answer during a run, as {caching.why_not}. Judge it by its loss, and afterwards "
                "run `xlatune eval --generate` on its checkpoints."
            )
        reader, seed = Reader(tokenizer, stops := setup.stop_tokens), setup.config.seed
        questions = questions_in(data, np.arange(len(data.examples)), reader, stops)
        questions = drawn(questions, caching.positions, config.eval_num_answers, setup.config.held_out_seed)
        most = config.eval_max_new_tokens or (questions[0].record and getattr(config, "max_completion_length", None))
        sampling = {"max_new_tokens": most} if most else {}
        grading = Grading(config.metric_funcs or (), config.answer_pattern, sampling, seed)
        self._grader = Grader(data, questions, reader, tokenizer, grading)
        self.logs = list(dict.fromkeys(key for _, _, key in self._keys()))
        say(
            f"Each evaluation answers {len(questions):,} question(s)."
            + " To ask fewer, set eval_num_answers." * (len(questions) > 200)
        )

    def _keys(self) -> Iterator[tuple[int, str, str]]:
        """Each question's number, with the name of a mark and a key of the log under which that counts."""
        for number, question in enumerate(self._grader.questions):
            for name in dict.fromkeys(self._grader.names(question)):
                yield number, name, f"eval_{name}"
                yield from [(number, name, f"eval_{question.set_name}_{name}")] * bool(question.set_name)

    def setup(self, engine: Engine) -> None:
        self._generator, self._group = engine.generator(), engine.backend.process_group

    def evaluated(self, step: int, data: PackedSequences) -> dict[str, float]:
        answers = self._generator.generate(self._grader.prompts, self._grader.sampling)
        marks, values = self._grader.marks(answers, self._generator, self._group, step), dict[str, list[float]]()
        for number, name, key in self._keys():
            if marks[number][name] is not None:
                values.setdefault(key, []).append(marks[number][name])
        return {key: float(np.mean(own)) for key, own in values.items()}
