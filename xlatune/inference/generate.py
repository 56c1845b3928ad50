"""`xlatune generate`: answer each record of a data set.

A first pass reads all prompts, to find faults and the longest. The second answers them in segments of fixed sizes,
each from an empty cache. A resumed command begins at a segment's start, so it repeats an unbroken one's batches, and
even its rounding.
"""

import json
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import xxhash

from xlatune.backends.contract import Backend
from xlatune.config import RunConfig
from xlatune.data.writers import Csv, Jsonl, Parquet, Row, format_of, row_of
from xlatune.distributed.signals import Stopper
from xlatune.errors import UserError
from xlatune.evaluation.base_and_tuned import Pair
from xlatune.evaluation.published import open_pair
from xlatune.generation.generator import Answer, Events
from xlatune.generation.on_device import DeviceGenerator
from xlatune.generation.sizing import Extent
from xlatune.inference.options import GenerateOptions
from xlatune.inference.output import Output
from xlatune.inference.pace import Pace
from xlatune.inference.prompts import Prompts
from xlatune.utils.console import heartbeat, say

# The most batches in a segment. At its end rows fall idle, which costs time only where shapes are static.
_BATCHES, _SHRINKING_BATCHES, _ON_THE_HOST = 8, 2, 8


class Sizes(NamedTuple):
    """Of segments, in records. They double, so that the first answers can soon be read."""

    first: int
    most: int

    def after(self, done: int) -> int:
        return min(self.most, max(self.first, done))


def generate(backend: Backend, config: RunConfig, options: GenerateOptions) -> dict[str, int]:
    """Returns the counts of the records, and of those that are done."""
    group, output = backend.process_group, Output(options.output_file, options.overwrite)
    pair = open_pair(backend, config, options.adapter)
    pair.is_for_answers, pair.keeps_one_side = True, not options.base
    pair.use("base" if options.base else "tuned")
    prompts = Prompts(pair, options)
    with ExitStack() as held:
        inputs = [path.path for source in prompts.sources for path in source.paths]
        group.first(lambda: held.enter_context(output.locked(inputs)))
        kept = group.first(lambda: output.state.get("kept", {}))
        form = _form(options)
        total, extent, digest = prompts.survey(form, kept.get("date"))
        identity = {
            "the data, its template or system prompt": digest,
            "the model": _digest([*pair.fingerprint, options.base]),
        }
        identity |= asdict(options.sampling) | {
            name: getattr(options, name) for name in ("num_generations", "logprobs")
        }
        state = group.first(lambda: output.begin(form, identity))
        done = state["records"]
        if state.get("finished"):
            say(f"{output.path} has the answers to all {total:,} record(s) already.")
            return {"records": total, "done": total}
        if done:
            say(f"Going on after the {done:,} record(s) that {output.path} has answers to.")
        sizes, rows = _segment_sizes(pair, prompts, extent, state["kept"].get("rows"))
        output.state["kept"] = {"rows": rows, "date": prompts.date.isoformat()}
        try:
            done = _answer(pair, prompts, output, options, sizes, done, total)
        except KeyboardInterrupt:
            if group.is_first:
                output.end(prompts.rows, False)
            raise
        group.first(lambda: output.end(prompts.rows, done == total))
    rest = "" if done == total else " It stopped for max_minutes, and the same command goes on from there."
    say(f"{output.path} has the answers to {done:,} of {total:,} record(s).{rest}")
    return {"records": total, "done": done}


def _segment_sizes(pair: Pair, prompts: Prompts, extent: Extent, rows: int | None) -> tuple[Sizes, int | None]:
    """In records, and the rows on a device. `rows` are those of an earlier attempt."""
    if not isinstance(generator := pair.generator(), DeviceGenerator):
        return Sizes(1, max(1, _ON_THE_HOST // extent.samples)), None
    pair.put()
    shape = generator.prepare(extent, rows)
    if not generator.fits:
        raise UserError(
            f"A device has no room beside the model for the {shape.capacity:,} tokens of one prompt and its answer. "
            f"Lower max_new_tokens, set load_in_4bit, or shorten the longest prompt, at {prompts.longest}."
        )
    at_once = shape.rows * pair.backend.mesh.batch_shards
    say(f"Making {extent.answers:,} answer(s), {at_once:,} at a time, to prompts of up to {extent.longest:,} tokens.")
    batches = _SHRINKING_BATCHES if generator.room.shrinks else _BATCHES
    first = max(pair.backend.mesh.batch_shards, at_once // extent.samples)
    return Sizes(first, batches * first), shape.rows


def _answer(
    pair: Pair, prompts: Prompts, output: Output, options: GenerateOptions, sizes: Sizes, done: int, total: int
) -> int:
    """Each attempt does one segment at least, or a short time limit would never let the work end."""
    group, count, asked = pair.backend.process_group, options.num_generations, prompts.asked(done, {})
    stopper, cut = Stopper(options.started, pair.config.max_minutes), 0
    heartbeat.stop()
    with Pace(done * count, total * count) as pace:
        while segment := list(islice(asked, sizes.after(done))):
            started, given = time.monotonic(), [one.prompt for one in segment if one.prompt]
            copies, samples = [one for one in given for _ in range(count)], [*range(count)] * len(given)
            answers = iter(pair.generate(copies, options.sampling, Events(progress=pace.add), samples))
            each = [[_told(pair, a, options) for a in islice(answers, count * bool(one.prompt))] for one in segment]
            made, rows = [_columns(own, options) for own in each], [row_of(one.record) for one in segment]
            group.first(lambda: output.add(rows, made))  # noqa: B023
            done, cut = done + len(segment), cut + sum(one["finish_reason"] == "length" for one in chain(*each))
            if any(group.gather(stopper.reason((time.monotonic() - started) * sizes.after(done) / len(segment)))):
                break
    if cut:
        say(f"{cut:,} answer(s) were cut before their end. max_new_tokens is {options.sampling.max_new_tokens:,}.")
    return done


def _told(pair: Pair, answer: Answer, options: GenerateOptions) -> Row:
    generator = pair.generator()
    reason = "stop" if generator.has_stopped(answer) else "length"
    told: Row = {"text": generator.text(pair.tokenizer, answer), "finish_reason": reason}
    if options.logprobs:  # with the digits that fp32 has
        told |= {"token_ids": list(answer), "log_probs": [float(str(np.float32(one))) for one in answer.log_probs]}
    return told


def _columns(answers: Sequence[Row], options: GenerateOptions) -> Row:
    """A CSV has no lists, so there each part of each answer is a column."""
    if format_of(options.output_file) is not Csv:
        return {"answers": list(answers)}
    return {
        name.replace("text", "generated_text") + f"_{number}" * (options.num_generations > 1): value
        for number, answer in enumerate(answers, 1)
        for name, value in answer.items()
    }


def _form(options: GenerateOptions) -> Jsonl:
    answer = {"text": "", "finish_reason": ""} | ({"token_ids": [0], "log_probs": [0.0]} if options.logprobs else {})
    kind, example = format_of(options.output_file), _columns([answer] * options.num_generations, options)
    return Parquet(example) if kind is Parquet else kind(list(example))


def _digest(content: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())
