"""`xlatune eval`: both models on held-out data, and how sure each difference is."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from xlatune.backends.contract import Backend
from xlatune.checkpoint.ownership import Manifest, write_own
from xlatune.checkpoint.record import read_run
from xlatune.config import DPOConfig
from xlatune.data.batches import shuffled
from xlatune.data.images.loading import thumbnail
from xlatune.data.images.shown import images_of, shortened
from xlatune.errors import RunError, UserError
from xlatune.evaluation import held_out, intervals
from xlatune.evaluation.held_out import Question
from xlatune.evaluation.marking import MARKS, Marker
from xlatune.evaluation.measures import Figures, OfPreferences, OfTokens
from xlatune.evaluation.options import EvalOptions
from xlatune.evaluation.pair import Pair
from xlatune.generation.replies import Reader
from xlatune.generation.sampling import Sampling
from xlatune.metrics.report import write_report
from xlatune.training.on_host import Side
from xlatune.utils import storage
from xlatune.utils.console import say, warn
from xlatune.utils.filenames import ANSWERS, EVALUATION

_SIDES: tuple[Side, ...] = ("tuned", "base")  # in the order in which they are loaded
_MOST_NEW_TOKENS = 1024  # unless more are asked for
Line = dict[str, Any]


def compare(backend: Backend, options: EvalOptions) -> dict[str, Any]:
    """Returns what evaluation.json holds under "result", and the first answers."""
    pair, sampling = Pair(backend), Sampling(**options.sampling)
    data = held_out.read(pair, options.is_the_runs_own)
    config = backend.config = replace(backend.config, max_length=data.length // backend.config.sides)
    reader = Reader(pair.tokenizer, pair.stop_tokens)
    questions = _chosen(held_out.questions(pair, data, reader), options, pair) if options.generate else []
    marker, lines = Marker(questions, options.answer_pattern), [_line(pair, question) for question in questions]
    if questions and "max_new_tokens" not in options.sampling:
        longest = max(len(question.reference) for question in questions)
        sampling = replace(sampling, max_new_tokens=min(max(64, 2 * longest), max(longest + 1, _MOST_NEW_TOKENS)))
        say(f"An answer may have {sampling.max_new_tokens:,} tokens, as the longest reference has {longest:,}.")
    measure = OfPreferences(pair, data, config) if isinstance(config, DPOConfig) else OfTokens(pair, data)
    for pair.side in _SIDES:
        say(f"Evaluating the {pair.side} model.")
        measure.take()
        answers = pair.generate([question.prompt for question in questions], sampling) if questions else []
        for question, line, answer in zip(questions, lines, answers, strict=True):
            given, generator = reader.read(question.prompt, answer), pair.generator()
            marks = marker.marks(question.reply, given, generator.has_stopped(answer))
            line[pair.side] = {"answer": generator.text(pair.tokenizer, answer, with_special_tokens=True)} | marks
    names, scores = held_out.set_names(data), {side: measure.figures(side) for side in _SIDES}
    result = _summary(scores, np.full(len(names), True), lines)
    for name in data.sets:
        for side, own in _summary(scores, names == name, [line for line in lines if line["set"] == name]).items():
            result[side].setdefault("sets", {})[name] = own
    backend.process_group.first(lambda: _write(pair, options, result, lines))
    return {"result": result, "answers": lines[:2]}


def _chosen(questions: list[Question], options: EvalOptions, pair: Pair) -> list[Question]:
    limit = pair.generator().positions or np.inf
    if too_long := sum(len(question.prompt) > limit for question in questions):
        warn(f"{too_long:,} question(s) are longer than the {limit:,} tokens that this model can go on from.")
    questions = [question for question in questions if len(question.prompt) <= limit]
    drawn = shuffled(len(questions), pair.backend.config.seed, "questions")[: options.num_answers]
    return [questions[number] for number in sorted(drawn)]


def _line(pair: Pair, question: Question) -> Line:
    reference = pair.generator().text(pair.tokenizer, question.reference, with_special_tokens=True)
    about = {"example": question.example, "set": question.set_name}
    prompt = pair.tokenizer.decode(list(question.prompt))
    if images := [thumbnail(image.content()) for image in images_of(question.prompt)]:
        return about | {"prompt": shortened(prompt), "reference": reference, "images": images}
    return about | {"prompt": prompt, "reference": reference}


def _summary(scores: Mapping[Any, Figures], chosen: np.ndarray, lines: Sequence[Line]) -> dict[str, dict[str, Any]]:
    sides: dict[str, dict[str, Any]] = {side: {"examples": int(chosen.sum())} for side in ("base", "tuned")}
    differences = {}
    for name, (_, counted) in scores["base"].items():
        before, after = (scores[side][name].sums[chosen] for side in sides)
        counts = np.ones(len(before)) if counted is None else counted[chosen]
        if not counts.any():
            continue
        if counted is None:
            differences[name] = intervals.of_shares(before, after, np.arange(len(before)))
        else:
            differences[name] = intervals.of_means(before[counts > 0], after[counts > 0], counts[counts > 0])
        if name == "mean_token_accuracy":
            differences[name] = intervals.within_one(differences[name])
        for own, sums in zip(sides.values(), (before, after), strict=True):
            own[name] = float(sums.sum() / counts.sum())
    calls = sum("tool_calls_parsed" in line["base"] for line in lines)
    for own in sides.values():
        own |= {name: count for name, count in (("answers", len(lines)), ("tool_calls", calls)) if count}
    for name in MARKS:
        if marked := [line for line in lines if name in line["base"]]:
            marks = [np.array([line[side][name] for line in marked]) for side in sides]
            differences[name] = intervals.of_shares(marks[0], marks[1], np.array([line["example"] for line in marked]))
            for own, values in zip(sides.values(), marks, strict=True):
                own[name] = float(values.mean())
    sides["tuned"]["difference"] = differences
    return sides


def _write(pair: Pair, options: EvalOptions, result: dict[str, Any], lines: Sequence[Line]) -> None:
    """The figures are printed in any case."""
    folder = storage.locate(options.output_dir) if options.output_dir else pair.source
    if not options.output_dir and not read_run(folder):
        say("A checkpoint is left as it is. To keep the figures and the answers, give --output_dir.")
        return
    if options.output_dir and read_run(folder) and not storage.is_same(folder, pair.source):
        warn(f"The evaluation is not saved, since {folder} holds another run. Give a folder of its own.")
        return
    files = {EVALUATION: json.dumps(result, indent=2).encode()}
    if lines:
        files[ANSWERS] = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()
    try:
        write_own(folder, files, of_model=True)
        if not lines and (manifest := Manifest(folder)).is_ours(ANSWERS):  # they belong to the figures that went
            with storage.writing_to(folder):
                storage.remove(folder / ANSWERS)
                manifest.record({}, gone=[ANSWERS])
    except (UserError, RunError) as error:
        warn(f"The evaluation is not saved: {error} To save it elsewhere, give --output_dir.")
        return
    if not options.output_dir:
        write_report(folder)
    say(f"Wrote {' and '.join(files)} to {folder}.")
