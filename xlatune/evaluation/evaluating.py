"""`xlatune eval`: a tuned model and its base on held-out data, and how sure each difference is."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xlatune.backends.contract import Backend
from xlatune.config import RunConfig
from xlatune.data.task import Task
from xlatune.evaluation import held_out, saving
from xlatune.evaluation.base_and_tuned import Pair
from xlatune.evaluation.held_out import HeldOut
from xlatune.evaluation.language_models import measured, sampled_prompts
from xlatune.evaluation.options import EvalOptions
from xlatune.evaluation.published import open_pair
from xlatune.evaluation.seen import seen_in_training
from xlatune.evaluation.summary import Line, summary_of
from xlatune.training.host_generation import Side
from xlatune.utils import storage
from xlatune.utils.console import say, warn


def evaluate(backend: Backend, config: RunConfig, options: EvalOptions) -> dict[str, Any]:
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
    if seen is None:
        _say_what_is_unknown(pair, found)
    unseen = sampled_prompts(pair, np.arange(len(data.examples)) if seen is None else np.flatnonzero(~seen), options)
    sides: tuple[Side, ...] = ("tuned", "base") if pair.has_base else ("tuned",)  # in the order of loading
    scores, lines = measured(pair, data, unseen, sides, options) if len(unseen) else (dict.fromkeys(sides, {}), [])
    names = data.set_names()

    def summary(chosen: np.ndarray, answered: Sequence[Line]) -> dict[str, dict[str, Any]]:
        sides = summary_of(scores, chosen[unseen], answered, options)
        if "teacher" in scores:
            marked = [line | {"tuned": line["teacher"]} for line in answered]
            sides["teacher"] = summary_of({"tuned": scores["teacher"]}, chosen[unseen], marked, options)["tuned"]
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
