"""What `xlatune inspect` prints. It loads no weights and starts no device."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from xlatune.backends.choose import expected_devices, look_around
from xlatune.config import RunConfig
from xlatune.data.build import Data
from xlatune.data.images.budget import shortened
from xlatune.data.images.loading import thumbnail
from xlatune.data.prompt_sets import Prompts
from xlatune.distributed.mesh import fit_mesh
from xlatune.training.inputs import RunInputs
from xlatune.training.schedule import Schedule
from xlatune.training.setup import Placement, set_up
from xlatune.utils.console import printable, table_lines

_BINS, _BAR = 10, 40


def inspect(config: RunConfig, as_json: bool, shown: int, thumbnails: str | None = None) -> None:
    """`thumbnails` is a file for those of the examples that are shown."""
    mesh = fit_mesh(config.mesh, expected_devices(config, look_around()))
    setup = set_up(config, Placement(mesh), RunInputs())
    config, data, devices, source = setup.config, setup.data, mesh.batch_shards, setup.batch_source
    counts = data.as_read.over_images(None)
    if as_json:
        for index in range(len(data.as_read)):
            sides = {
                name: {"text": "".join(text for text, _ in parts), "trained": [text for text, on in parts if on]}
                for name, parts in _sides(data, index).items()
            }
            images = {"images": int(counts[index])} if counts[index] else {}
            print(json.dumps(sides.get("", sides) | images | _label(data, index)))
        return
    _show_examples(data, shown)
    _show_lengths(np.concatenate([corpus.lengths for corpus in data.as_read.corpora]), config.max_length)
    if counts.any():
        _show_images(data, counts)
    if thumbnails:
        examples = map(data.as_read.__getitem__, range(min(shown, len(counts)) * bool(counts.any())))
        Path(thumbnails).write_text(json.dumps([[thumbnail(one.content()) for one in e.images] for e in examples]))
    schedule, noun = Schedule(config, source.steps_per_epoch), "pairs" if config.group_size == 2 else "examples"
    if isinstance(data.train, Prompts):
        print(f"\n{len(data.train):,} prompts, whose answers carry the loss. Columns: {', '.join(data.train.columns)}.")
    elif config.counts_examples:
        print(f"\n{len(data.train.examples):,} {noun}.")
    else:
        print(
            f"\n{len(data.train.examples):,} {noun} make {len(data.train):,} sequences, {data.train.fullness:.1%} full."
        )
    print(
        f"On {devices} device(s) a step takes {source.global_batch} {source.unit}: {schedule.steps_per_epoch:,} steps "
        f"an epoch, {schedule.total:,} in all."
    )
    if advice := source.advice(schedule.total):
        print(advice)


def _sides(data: Data, index: int) -> dict[str, list[tuple[str, bool]]]:
    """By "chosen" and "rejected", of which a labelled answer has one. An example of a fine-tune has no name."""
    names: dict[float | None, str] = {None: "", True: "chosen", False: "rejected"}
    own, task = data.as_read.where(np.array([index])), data.reading.task
    return {"" if task and not task.is_reward else names[one.values.get("label")]: _parts(data, *one) for one in own}


def _label(data: Data, index: int) -> dict[str, Any]:
    if not (task := data.reading.task) or task.is_reward:
        return {}
    target: Any = data.as_read[index].values["label"]
    return {"label": task.labels[target] if task.is_hard else dict(zip(task.labels, target, strict=True))}


def _parts(data: Data, tokens: np.ndarray, trained: np.ndarray) -> list[tuple[str, bool]]:
    """An example's text in stretches, each with whether it carries loss. It is decoded from the very tokens."""
    edges = [0, *(np.flatnonzero(np.diff(trained)) + 1).tolist(), len(tokens)]
    # Each stretch is cut from a longer decoding, since a tokenizer may drop a text's first space.
    texts = [data.tokenizer.decode(tokens[:edge].tolist(), clean_up_tokenization_spaces=False) for edge in edges]
    ends = [len(os.path.commonprefix([text, texts[-1]])) for text in texts]
    return [(texts[-1][start:end], bool(trained[at])) for start, end, at in zip(ends, ends[1:], edges, strict=False)]


def _show_examples(data: Data, count: int) -> None:
    in_colour = not os.environ.get("NO_COLOR") and (sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR")))
    before, after = ("\x1b[1;32m", "\x1b[0m") if in_colour else ("[[", "]]")
    what = "The token that the head reads" if data.reading.task and data.reading.task.has_head else "What carries loss"
    print(f"{what} is shown {before}like this{after}.")
    for index in range(min(count, len(data.as_read))):
        entry = data.as_read.table[index]
        print(f"\n--- Example {index + 1}: {entry['length']:,} tokens, {entry['trained']:,} with a loss ---")
        images = data.as_read[index].images
        for number, image in enumerate(images, 1):
            print(f"Image {number}: {image.width:,} × {image.height:,} pixels, {image.length:,} tokens")
        for name, parts in _sides(data, index).items():
            parts = [(shortened(text) if images else text, counts) for text, counts in parts]
            marked = (f"{before}{printable(text)}{after}" if counts else printable(text) for text, counts in parts)
            print(f"{name}:\n" * bool(name) + "".join(marked))
        for label in _label(data, index).values():
            print(printable(f"Label: {label}"))


def _show_images(data: Data, counts: np.ndarray) -> None:
    table = np.concatenate([corpus.images.table for corpus in data.as_read.corpora if corpus.images])
    by_size = table[np.argsort(table["width"] * table["height"])][[0, len(table) // 2, -1]]
    smallest, median, largest = (f"{image['width']:,} × {image['height']:,}" for image in by_size)
    different, having = len(np.unique(table["key"])), np.count_nonzero(counts)
    print(f"\n{len(table):,} images, {different:,} of them different, in {having:,} of {len(counts):,} examples.")
    print(f"Pixels: smallest {smallest}, median {median}, largest {largest}")
    print(f"Tokens in an image: median {np.median(table['length']):,.0f}, most {table['length'].max():,}")


def _show_lengths(lengths: np.ndarray, max_length: int) -> None:
    print(f"\nTokens in a record: median {np.median(lengths):,.0f}, longest {lengths.max():,}")
    fitting = lengths[lengths <= max_length]
    width = -(-int(fitting.max(initial=1)) // _BINS)
    counts = np.bincount((fitting - 1) // width).tolist()
    rows = [(f"{bin * width + 1}-{min((bin + 1) * width, max_length)}", count) for bin, count in enumerate(counts)]
    rows.append((f"over {max_length}", len(lengths) - len(fitting)))
    most = max(count for _, count in rows)
    bars = ([label, f"{count:,}", "#" * -(-_BAR * count // most)] for label, count in rows)
    print(*table_lines(bars, "rrl", indent="  "), sep="\n")
