"""A run's folder with all that a report can show, and markup in every text that a user controls."""

import json
import math
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from tests.support import tiny

RELEASED = Path(__file__).parents[1] / "checkpoint/released"
MARKUP = """</title></text></svg></p>"'><script>document.title='ran'</script><img src=x.png> &amp; {{ 7*7 }} <!--"""
PLACES = ("run", "model", "setting", "warning", "source", "remark", "set", "prompt", "before", "between", "after")
PLACES += ("question", "reference", "base", "tuned")


def loss_at(step):
    return 0.8 + 1.6 * math.exp(-step / 60) + 0.05 * math.sin(step * 1.7)


def full_folder(folder, markup=MARKUP, steps=300):
    text = {place: f"{place} {markup}".strip() for place in PLACES}
    shutil.copy(RELEASED / "0.3/lora/run/run.json", folder)
    counts = {"examples": 1234, "sequences": 90, "tokens": 11000, "trained_tokens": 5500}
    counts |= {"median_length": 9, "longest": 77}
    run = json.loads((folder / "run.json").read_text()) | {"step": steps, "exported_step": steps, "finished": True}
    run["settings"] |= {"run_name": text["run"], "model_name_or_path": text["model"], "system_prompt": text["setting"]}
    source = {"name": text["source"], "records": 1234, "remarks": {text["remark"]: 1234}}
    run["data_summary"] = {"sequence_length": 128, "train": counts, "eval": counts, "sources": [source]}
    run["data_summary"]["eval_sets"] = {text["set"]: counts}
    (folder / "run.json").write_text(json.dumps(run | {"warnings": [text["warning"]]}))

    history = []
    for step in range(1, steps + 1):
        loss = loss_at(step)
        line = {"step": step, "loss": loss, "mean_token_accuracy": 1 - loss / 4, "seconds": 1.0, "mfu": None}
        history.append(line | {"learning_rate": 2e-4 * (1 - step / steps), "grad_norm": loss / 2 if step > 2 else None})
        if step % (steps // 6) == 0:
            losses = {"eval": loss + 0.2, f"eval_{text['set']}": loss + 0.1, "eval_maths": loss + 0.4}
            history.append({"step": step} | {f"{name}_loss": value for name, value in losses.items()})
            history[-1] |= {f"{name}_mean_token_accuracy": 1 - value / 4 for name, value in losses.items()}
    tiny.write_jsonl(folder / "metrics.jsonl", history)

    earlier = [{"step": 0, "answer": text["before"]}, {"step": 50, "answer": text["between"]}]
    samples = [{"prompt": text["prompt"], "answer": text["after"], "earlier": earlier}]
    tiny.write_jsonl(folder / "samples.jsonl", [*samples, {"prompt": "สวัสดี " + "long" * 90, "answer": ""}])

    base = {"examples": 200, "loss": 2.4, "mean_token_accuracy": 0.4, "answers": 50, "exact_match": 0.1, "stopped": 0.9}
    tuned = base | {"loss": 1.0, "mean_token_accuracy": 0.75, "exact_match": 0.12, "stopped": 0.5}
    ends = {
        "loss": (-1.5, -1.3),
        "mean_token_accuracy": (None, None),
        "exact_match": (-0.1, 0.14),
        "stopped": (-0.5, -0.3),
    }
    gaps = {key: {"value": tuned[key] - base[key], "low": low, "high": high} for key, (low, high) in ends.items()}
    both = {
        "base": base | {"sets": {text["set"]: base}},
        "tuned": tuned | {"sets": {text["set"]: tuned}, "difference": gaps},
    }
    (folder / "evaluation.json").write_text(json.dumps(both))
    answered = {
        "reference": text["reference"],
        "base": {"answer": text["base"], "stopped": False, "exact_match": False},
        "tuned": {"answer": text["tuned"], "stopped": True, "exact_match": True},
    }
    tiny.write_jsonl(folder / "answers.jsonl", [{"prompt": f"{text['question']} {n}"} | answered for n in range(50)])
    return text


def drawn(svg):
    """Each curve's points, in the units that the axes' labels give."""
    root = ElementTree.fromstring(svg)

    def on_axis(side, coordinate, pixel):
        ticks = root.findall(f".//{{*}}g[@class='axis {side}']/{{*}}g[@class='tick']")
        (start, first), *_, (end, last) = sorted(
            (float(tick.find("{*}line").get(coordinate)), float(tick.find("{*}text").text)) for tick in ticks
        )
        assert start - 1e-3 <= float(pixel) <= end + 1e-3
        return first + (last - first) * (float(pixel) - start) / (end - start)

    def pixels(shape):
        return [part.split() for part in shape.get("d", f"M{shape.get('cx')} {shape.get('cy')}")[1:].split("L")]

    shapes = [shape for shape in root.iter() if shape.tag.endswith(("path", "circle"))]
    return [
        np.array([(on_axis("bottom", "x1", x), on_axis("left", "y1", y)) for x, y in pixels(one)]) for one in shapes
    ]
