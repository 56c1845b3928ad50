"""Measure a model that answers: on its tokens, its preferences or its rewards, and by what it generates."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np

from xlatune.config import DistillationConfig, DPOConfig, RolloutConfig
from xlatune.data.images.budget import shortened
from xlatune.data.images.loading import thumbnail
from xlatune.data.packing import PackedSequences
from xlatune.data.sampler import shuffled
from xlatune.evaluation.base_and_tuned import Pair
from xlatune.evaluation.measures import OfPreferences, OfTokens
from xlatune.evaluation.options import EvalOptions
from xlatune.evaluation.rewards import rewards_of
from xlatune.evaluation.summary import Figures, Line
from xlatune.generation.replies import Reader
from xlatune.grading.grader import Grader, Grading
from xlatune.grading.questions import Question, drawn, questions_in
from xlatune.training.host_generation import Side
from xlatune.utils.console import say

_OF_DISTILLATION = "xlatune.distillation.judging:measure_for"  # a teacher is opened as any model here is


def sampled_prompts(pair: Pair, numbers: np.ndarray, options: EvalOptions) -> np.ndarray:
    """After GRPO every figure is one of answers, so num_answers chooses among the examples."""
    if not isinstance(pair.config, RolloutConfig):
        return numbers
    return np.sort(numbers[shuffled(len(numbers), pair.config.held_out_seed, "questions")[: options.num_answers]])


def measured(
    pair: Pair,
    data: PackedSequences,
    chosen: np.ndarray,
    sides: tuple[Side, ...],
    options: EvalOptions,
    is_asked: Callable[[Question], bool] = lambda _: True,
) -> tuple[dict[Any, Figures], list[Line]]:
    """Each side's figures of those examples, and the marked answers."""
    pair.config = config = replace(pair.config, max_length=data.length // pair.config.group_size)
    pair.use(sides[-1])  # which may stop, so it comes before the work
    if isinstance(config, RolloutConfig):
        return rewards_of(pair, data, chosen, sides, options)
    whole, measure, teaching = data, None, []
    if len(chosen) < len(data.examples):
        is_packed = len(data) < len(data.examples)
        data = PackedSequences(data.examples.where(chosen), data.length, packed=is_packed)
    if isinstance(config, DistillationConfig):  # before the student's engine, which must know the teacher's head
        measure = resolve_name(_OF_DISTILLATION)(pair, data, config, options.has_own_reference)
    grader = _grader(pair, whole, chosen, options, is_asked) if options.generate else None
    lines = [_line(pair, question) for question in grader.questions] if grader else []

    def answer(model: Pair, side: str) -> None:
        if grader:
            answers, step = model.generate(grader.prompts, grader.sampling), pair.trained.facts["step"] or 0
            marked = grader.marks(answers, model.generator(), pair.backend.process_group, step * (side == "tuned"))
            for line, marks in zip(lines, marked, strict=True):
                line[side] = marks

    if measure and measure.has_teacher:
        teaching = ["teacher"] * (len(sides) > 1)
        measure.take_of_teacher(partial(answer, side="teacher") if teaching else lambda _: None)
    elif isinstance(config, DPOConfig):
        measure = OfPreferences(pair, data, config, options.has_own_reference)
    measure = measure or OfTokens(pair, data)
    for side in dict.fromkeys([*sides, *measure.sides]):
        pair.use(side)
        say(f"Evaluating the {side} model." if len(sides) > 1 else f"Evaluating {pair.source}.")
        measure.take()
        if side in sides:
            answer(pair, side)
    return {side: measure.figures(side) for side in (*sides, *teaching)}, lines


def _grader(
    pair: Pair, data: PackedSequences, chosen: np.ndarray, options: EvalOptions, is_asked: Callable[[Question], bool]
) -> Grader:
    reader, seed = Reader(pair.tokenizer, pair.stop_tokens), pair.config.seed
    questions = list(filter(is_asked, questions_in(data, chosen, reader, pair.stop_tokens)))
    questions = drawn(questions, pair.generator().positions, options.num_answers, pair.config.held_out_seed)
    most = {"max_new_tokens": pair.config.max_completion_length} if any(one.record for one in questions) else {}  # type: ignore[attr-defined]
    if most and "max_new_tokens" not in options.sampling:
        say(f"An answer may have {most['max_new_tokens']:,} tokens, as in the run. For more, give --max_new_tokens.")
    grading = Grading(options.metric_funcs, options.answer_pattern, most | options.sampling, seed)
    return Grader(data, questions, reader, pair.tokenizer, grading)


def _line(pair: Pair, question: Question) -> Line:
    reference = pair.generator().text(pair.tokenizer, question.reference)
    about = {"example": question.example, "set": question.set_name} | (
        {"later_answers": question.later} if question.later else {}
    )
    prompt = pair.tokenizer.decode(list(question.prompt))
    if images := [thumbnail(image.content()) for image in question.prompt.images]:
        return about | {"prompt": shortened(prompt), "reference": reference, "images": images}
    return about | {"prompt": prompt, "reference": reference}
