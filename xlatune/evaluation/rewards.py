"""What is measured on each held-out prompt of a run on rewards."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from xlatune.config import RolloutConfig
from xlatune.data.packing import PackedSequences
from xlatune.evaluation.base_and_tuned import Pair
from xlatune.evaluation.options import EvalOptions
from xlatune.evaluation.summary import Figure, Figures
from xlatune.objectives.advantages import mean
from xlatune.rollouts.actor import Actor
from xlatune.rollouts.figures import Scored
from xlatune.training.host_generation import Side
from xlatune.training.trained import room_beside
from xlatune.utils.console import say

_AT_ONCE = 128  # answers, at least


def rewards_of(
    pair: Pair, data: PackedSequences, chosen: np.ndarray, sides: tuple[Side, ...], options: EvalOptions
) -> tuple[dict[Any, Figures], list[dict[str, Any]]]:
    """Each side's figures, and its first answer to each prompt. Both draw as the run's own evaluations did."""
    config, prompts, names = cast(RolloutConfig, pair.config), data.examples.where(chosen), data.set_names()
    config = replace(config, metric_funcs=list(options.metric_funcs))
    actor = Actor(config, [data], pair.stop_tokens, pair.backend.process_group)
    actor.state.global_step = actor.state.max_steps = pair.trained.facts["step"] or 0
    actor.sampler.sampling = sampling = replace(actor.sampler.sampling, **options.sampling)
    count = (config.num_generations_eval or config.num_generations) if sampling.temperature else 1
    pair.is_for_answers, at_once = True, max(_AT_ONCE, pair.trained.facts["global_batch"])
    actor.generator = generator = pair.generator(int(prompts.table["length"].max()))
    lines: list[dict[str, Any]] = [{"example": example, "set": names[example]} for example in chosen.tolist()]
    found: dict[Any, dict[str, np.ndarray]] = {}
    backend, answered = pair.backend, {}
    wanted = sum(one.describe(backend.dtype, backend.four_bit_layer) for one in actor.rewards.models)
    pair.use(sides[0])
    pair.put()
    with actor.with_reward_models(backend, bool(room_beside(backend, pair.meta_model, wanted))):
        for side in sides:
            pair.use(side)
            pair.put()
            say(f"Rewarding {count} answer(s) of the {side} model to each of {len(prompts):,} prompts.")
            answered[side] = [
                (rollouts[::count], scored) for rollouts, scored in actor.evaluate(prompts, count, at_once)
            ]
    for side, batches in answered.items():
        parts, rest = [scored for _, scored in batches], iter(lines)
        for firsts, scored in batches:
            for one, reward, line in zip(firsts, scored.totals[:, 0].tolist(), rest, strict=False):
                reference = "" if one.record.reference is None else str(one.record.reference)
                line |= {"prompt": pair.tokenizer.decode(one.prompt), "reference": reference, "samples": count}
                line[side] = {"answer": generator.text(pair.tokenizer, one.answer), "stopped": one.has_stopped}
                line[side]["reward"] = None if np.isnan(reward) else reward
        scored = Scored.joined(parts)
        each = {f"rewards/{name}": scored.rewards[..., at] for at, name in enumerate(scored.names)}
        found[side] = {"reward": scored.totals} | (each if len(each) > 1 else {}) | scored.marks
    return {side: {name: _figure(found, side, name) for name in found[side]} for side in sides}, lines


def _figure(found: dict[Any, dict[str, np.ndarray]], side: Side, name: str) -> Figure:
    """A prompt is one draw, with the mean of its answers. It counts where both sides have one."""
    both = np.array([own[name] for own in found.values()])
    is_known = ~np.isnan(both).all(2).any(0)
    means = np.where(is_known, mean(found[side][name], 1)[:, 0], 0.0)
    return Figure(means, None if np.isin(both, (0, 1)).all() else is_known.astype(float))
