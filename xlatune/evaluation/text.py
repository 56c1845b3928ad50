"""An evaluation as a person reads it."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from xlatune.metrics.verdicts import baseline_table
from xlatune.utils.console import table_lines

_ENDING = 160  # characters of a question or an answer


def table(result: Mapping[str, Any], title: str = "") -> list[str]:
    base, tuned = result["base"], result["tuned"]
    counts = (f"{tuned[k]:,} {k.replace('_', ' ')}" for k in ("examples", "answers", "tool_calls") if k in tuned)
    seen = tuned["seen_in_training"]
    lines = [f"{title}{', '.join(counts)}; seen_in_training: {_seen(seen)}"]
    if "baselines" in result and tuned["examples"]:
        named = (["", *table(own, f"{name}: ")] for name, own in result.get("sets", {}).items())
        return [*lines, *_beside_baselines(result), *(line for own in named for line in own)]
    rows = []
    for name, difference in tuned["difference"].items():
        form, (value, low, high) = _form(name), map(difference.get, ("value", "low", "high"))
        span = f"{low:+{form}} to {high:+{form}}" if low is not None else "none from one example"
        verdict = "better" if (value < 0) == (name == "loss") else "worse"
        verdict = "could be chance" if low is None or low <= 0 <= high else verdict
        span, verdict = ("none", "no verdict") if low is None and seen is None else (span, verdict)
        rows.append([name, f"{base[name]:{form}}", f"{tuned[name]:{form}}", f"{value:+{form}}", span, verdict])
    if tuned["examples"] and not base:
        figures = ([name, f"{value:{_form(name)}}"] for name, value in tuned.items() if isinstance(value, float))
        lines += table_lines(figures, "lr")
    elif tuned["examples"]:
        lines += table_lines(rows, "lrrrll", ["", "base", "tuned", "change", "95% interval", ""])
    else:
        lines.append("No verdict: the model was trained on all of them. Give other data as --eval_dataset_name.")
    for name, own in tuned.get("sets", {}).items():
        lines += ["", *table({"base": base and base["sets"][name], "tuned": own}, f"{name}: ")]
    return lines


def _beside_baselines(result: Mapping[str, Any]) -> list[str]:
    header, rows = baseline_table(result)
    return table_lines(rows, "lrr" + "rrl" * len(result["baselines"]), header)


def _form(name: str) -> str:
    is_a_number = name == "loss" or (name.startswith("reward") and name != "rewards/accuracies")
    return ".4f" if is_a_number else ".1%"


def _seen(count: int | None) -> str:
    return "unknown" if count is None else f"{count:,}" + " more, which are left out" * bool(count)


def endings(answers: Sequence[Mapping[str, Any]]) -> list[str]:
    def ending(text: str) -> str:
        return "..." * (len(text) > _ENDING) + text[-_ENDING:].replace("\n", "\\n")

    lines = []
    for line in answers:
        texts = {"question": line["prompt"]} | ({"reference": line["reference"]} if line["reference"] else {})
        texts |= {side: line[side]["answer"] for side in ("base", "tuned") if side in line}
        lines += ["", *table_lines([[name, ending(text)] for name, text in texts.items()], "ll")]
    return lines


def harness_command(source: str, record: Mapping[str, Any], base: str) -> str:
    """lm-evaluation-harness gives an adapter to peft on the unrounded model's text class, with no new tokens."""
    settings, merged = record["settings"], f"{source.rstrip('/')}-merged"
    is_loadable = record.get("finished") and "://" not in source
    is_plain = not any(map(record.get, ("as_trained", "sees", "new_tokens", "resized_tokens")))
    is_plain &= not settings["load_in_4bit"]
    export, model = [], f"pretrained={source}"
    if not is_loadable or (settings["use_peft"] and not is_plain):
        export, model = ["xlatune", "export", source, "--merge", "--output_dir", merged], f"pretrained={merged}"
    elif settings["use_peft"]:
        model = f"pretrained={base},peft={source},tokenizer={source}"
    chat = ["--apply_chat_template"] * record.get("has_chats", True)
    harness = ["lm_eval", "--model", "hf", "--model_args", model, *chat, "--tasks", "gsm8k"]
    return " && ".join(shlex.join(words) for words in (export, harness) if words)
