"""`xlatune eval`: both models on held-out data, and how sure each difference is."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from xlatune.backends.contract import Backend
from xlatune.config import DPOConfig, RolloutConfig, RunConfig
from xlatune.data.images.budget import shortened
from xlatune.data.images.loading import thumbnail
from xlatune.data.packing import PackedSequences
from xlatune.data.sampler import shuffled
from xlatune.data.task import Task
from xlatune.data.types import images_of
from xlatune.evaluation import held_out, intervals, saving
from xlatune.evaluation.base_and_tuned import Pair
from xlatune.evaluation.grading import MARKS, Marker
from xlatune.evaluation.held_out import HeldOut, Question
from xlatune.evaluation.measures import Figures, OfPreferences, OfTokens
from xlatune.evaluation.options import EvalOptions
from xlatune.evaluation.published import open_pair
from xlatune.evaluation.rewards import rewards_of
from xlatune.evaluation.seen import seen_in_training
from xlatune.generation.replies import Reader
from xlatune.generation.sampling import Sampling
from xlatune.training.host_generation import Side
from xlatune.utils import storage
from xlatune.utils.console import say, warn

_MOST_NEW_TOKENS = 1024  # unless more are asked for
Line = dict[str, Any]


def compare(backend: Backend, config: RunConfig, options: EvalOptions) -> dict[str, Any]:
    """Returns what evaluation.json holds under "result", the first answers, and where the base model is."""
    source = storage.locate(config.output_dir)
    backend.process_group.first(lambda: saving.check_folder(source, options.output_dir, options.generate))
    pair = open_pair(backend, config, options.adapter, is_for_scores=True)
    if Task.of_run(pair.trained.facts):
        from xlatune.evaluation.classifiers import score  # scikit-learn is slow to import

        scored = score(pair, options)
        backend.process_group.first(lambda: saving.write(source, pair.trained.facts, options.output_dir, scored, ()))
        return {"result": scored, "answers": []}
    found = held_out.read(pair, options)
    data, seen = found.data, seen_in_training(pair, found)
    pair.config = replace(pair.config, max_length=data.length // config.group_size)
    if seen is None:
        _say_what_is_unknown(pair, found)
    unseen = np.arange(len(data.examples)) if seen is None else np.flatnonzero(~seen)
    if isinstance(config, RolloutConfig):  # every figure is one of answers
        unseen = np.sort(unseen[shuffled(len(unseen), config.seed, "questions")[: options.num_answers]])
    scores, lines = _measured(pair, found, unseen, options) if len(unseen) else (dict.fromkeys(_sides(pair), {}), [])
    names = held_out.set_names(data)

    def summary(chosen: np.ndarray, answered: Sequence[Line]) -> dict[str, dict[str, Any]]:
        sides = _summary(scores, chosen[unseen], answered)
        sides["tuned"]["seen_in_training"] = None if seen is None else int(seen[chosen].sum())
        if seen is None and not found.is_the_runs_own:  # an interval is a verdict
            for difference in sides["tuned"]["difference"].values():
                difference |= {"low": None, "high": None}
        return sides

    result: dict[str, Any] = summary(np.full(len(names), True), lines)
    for name in data.sets:
        for side, own in summary(names == name, [line for line in lines if line["set"] == name]).items():
            result[side].setdefault("sets", {})[name] = own
    result = {"base": None} | result  # of a whole model that is no run's
    result["tuned"]["step"] = pair.trained.facts["step"]
    backend.process_group.first(lambda: saving.write(source, pair.trained.facts, options.output_dir, result, lines))
    return {"result": result, "answers": lines[:2], "base": pair.files.name}


def _sides(pair: Pair) -> tuple[Side, ...]:
    """In the order in which they are loaded."""
    return ("tuned", "base") if pair.has_base else ("tuned",)


def _say_what_is_unknown(pair: Pair, found: HeldOut) -> None:
    facts = pair.trained.facts
    if not pair.is_run:
        say("Nothing tells what this model was trained on, so it may have seen these examples.")
    if found.is_the_runs_own or not pair.is_run:
        return
    warn(
        "This run has no digests of what it trained on, and no data was found that gives its tokens. So it may have "
        "seen these examples, and there is no verdict. If its training data is unchanged, give it as --dataset_name."
    )
    if "collator" not in facts and facts.get("objective", "sft") == "sft":
        warn(
            "It did not record a collator either. If a trainer gave it one, other tokens carry loss here than in "
            "training, and only trainer.evaluate() has the run's mask."
        )


def _measured(
    pair: Pair, found: HeldOut, unseen: np.ndarray, options: EvalOptions
) -> tuple[dict[Any, Figures], list[Line]]:
    """Each side's figures of those examples, and the marked answers."""
    pair.use(_sides(pair)[-1])  # which may stop, so it comes before the work
    if isinstance(pair.config, RolloutConfig):
        return rewards_of(pair, found.data, unseen, _sides(pair), options)
    config, data, sampling = pair.config, found.data, Sampling(**options.sampling)
    reader = Reader(pair.tokenizer, pair.stop_tokens)
    questions = _chosen(held_out.questions(pair, found, unseen, reader), options, pair) if options.generate else []
    marker, lines = Marker(questions, options.answer_pattern), [_line(pair, question) for question in questions]
    if questions and "max_new_tokens" not in options.sampling:
        longest = max(len(question.reference) for question in questions)
        sampling = replace(sampling, max_new_tokens=min(max(64, 2 * longest), max(longest + 1, _MOST_NEW_TOKENS)))
        say(f"An answer may have {sampling.max_new_tokens:,} tokens, as the longest reference has {longest:,}.")
    if len(unseen) < len(data.examples):
        data = PackedSequences(data.examples.where(unseen), data.length, packed=len(data) < len(data.examples))
    measure = OfPreferences(pair, data, config) if isinstance(config, DPOConfig) else OfTokens(pair, data)
    for side in _sides(pair):
        pair.use(side)
        say(f"Evaluating the {side} model." if pair.has_base else "Evaluating the model.")
        measure.take()
        answers = pair.generate([question.prompt for question in questions], sampling) if questions else []
        for question, line, answer in zip(questions, lines, answers, strict=True):
            given, generator = reader.read(question.prompt, answer), pair.generator()
            marks = marker.marks(question.reply, given, generator.has_stopped(answer))
            line[side] = {"answer": generator.text(pair.tokenizer, answer)} | marks
    return {side: measure.figures(side) for side in _sides(pair)}, lines


def _chosen(questions: list[Question], options: EvalOptions, pair: Pair) -> list[Question]:
    limit = pair.generator().positions or np.inf
    if too_long := sum(len(question.prompt) > limit for question in questions):
        warn(f"{too_long:,} question(s) are longer than the {limit:,} tokens that this model can go on from.")
    questions = [question for question in questions if len(question.prompt) <= limit]
    drawn = shuffled(len(questions), pair.config.seed, "questions")[: options.num_answers]
    return [questions[number] for number in sorted(drawn)]


def _line(pair: Pair, question: Question) -> Line:
    reference = pair.generator().text(pair.tokenizer, question.reference)
    about = {"example": question.example, "set": question.set_name}
    prompt = pair.tokenizer.decode(list(question.prompt))
    if images := [thumbnail(image.content()) for image in images_of(question.prompt)]:
        return about | {"prompt": shortened(prompt), "reference": reference, "images": images}
    return about | {"prompt": prompt, "reference": reference}


def _summary(scores: Mapping[Any, Figures], chosen: np.ndarray, lines: Sequence[Line]) -> dict[str, dict[str, Any]]:
    names = [side for side in ("base", "tuned") if side in scores]
    sides: dict[str, dict[str, Any]] = {side: {"examples": int(chosen.sum())} for side in names}
    differences = {}
    for name, (_, counted) in scores["tuned"].items():
        sums = [scores[side][name].sums[chosen] for side in sides]
        counts = np.ones(len(sums[0])) if counted is None else counted[chosen]
        if not counts.any():
            continue
        for own, values in zip(sides.values(), sums, strict=True):
            own[name] = float(values.sum() / counts.sum())
        if "base" not in sides:
            continue
        before, after = sums
        if counted is None:
            differences[name] = intervals.of_shares(before, after, np.arange(len(before)))
        else:
            differences[name] = intervals.of_means(before[counts > 0], after[counts > 0], counts[counts > 0])
        if name == "mean_token_accuracy":
            differences[name] = intervals.within_one(differences[name])
    calls = sum("tool_calls_parsed" in line["tuned"] for line in lines)
    answers = sum(line.get("samples", 1) for line in lines)
    for own in sides.values():
        own |= {name: count for name, count in (("answers", answers), ("tool_calls", calls)) if count}
    for name in MARKS:
        if marked := [line for line in lines if name in line["tuned"]]:
            marks = [np.array([line[side][name] for line in marked]) for side in sides]
            for own, values in zip(sides.values(), marks, strict=True):
                own[name] = float(values.mean())
            if "base" in sides:
                examples = np.array([line["example"] for line in marked])
                differences[name] = intervals.of_shares(marks[0], marks[1], examples)
    sides["tuned"]["difference"] = differences
    return sides
