"""An evaluation as a person reads it."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from xlatune.metrics.verdicts import baseline_table, comparison_table, form_of, settings_table, span, verdict
from xlatune.utils.console import table_lines

_ENDING = 160  # characters of a question or an answer


def table(result: Mapping[str, Any], title: str = "") -> list[str]:
    base, tuned, teacher = result["base"], result["tuned"], result.get("teacher")
    counts = (f"{tuned[k]:,} {k.replace('_', ' ')}" for k in ("examples", "answers", "tool_calls") if k in tuned)
    seen = tuned["seen_in_training"]
    lines = [f"{title}{', '.join(counts)}; seen_in_training: {_seen(seen)}"]
    if "baselines" in result and tuned["examples"]:
        named = (["", *table(own, f"{name}: ")] for name, own in result.get("sets", {}).items())
        return [*lines, *_beside_baselines(result), *(line for own in named for line in own)]
    rows = []
    for name, difference in tuned["difference"].items():
        form, value = form_of(name), difference["value"]
        interval = "none from one example" if difference["low"] is None else span(difference, f"+{form}")
        said = verdict(name, difference, tuned).replace("unclear", "could be chance")
        interval, said = ("none", "no verdict") if difference["low"] is None and seen is None else (interval, said)
        taught = [f"{teacher[name]:{form}}" if name in teacher else ""] if teacher else []
        rows.append(
            [name, *taught, f"{base[name]:{form}}", f"{tuned[name]:{form}}", f"{value:+{form}}", interval, said]
        )
    if tuned["examples"] and not base:
        figures = ([name, f"{value:{form_of(name)}}"] for name, value in tuned.items() if isinstance(value, float))
        lines += table_lines(figures, "lr")
    elif tuned["examples"]:
        lines += table_lines(
            rows,
            "l" + "r" * bool(teacher) + "rrrll",
            ["", *["teacher"] * bool(teacher), "base", "tuned", "change", "95% interval", ""],
        )
    else:
        lines.append("No verdict: the model was trained on all of them. Give other data as --eval_dataset_name.")
    for name, own in tuned.get("sets", {}).items():
        lines += [
            "",
            *table(
                {"base": base and base["sets"][name], "tuned": own, "teacher": teacher and teacher["sets"][name]},
                f"{name}: ",
            ),
        ]
    return lines


def comparison(result: Mapping[str, Any]) -> list[str]:
    lines = []
    for title, models in [("", result["models"]), *((f"\n{k}: ", own) for k, own in result.get("sets", {}).items())]:
        counts = (
            f"{models[0][k]:,} {k.replace('_', ' ')}" for k in ("examples", "answers", "tool_calls") if k in models[0]
        )
        seen = "" if title else f"; seen_in_training: {_seen(result['seen_in_training'])}"
        header, rows = comparison_table(models)
        lines += [f"{title}{', '.join(counts)}{seen}", *table_lines(rows, "llrrll", header)]
    header, rows = settings_table(result)
    rows = [[cell[:40].replace("\n", " ") + "..." * (len(cell) > 40) for cell in row] for row in rows]
    return [*lines, *(["", *table_lines(rows, "l" * len(header), header)] if rows else []), "", *result["notes"]]


def _beside_baselines(result: Mapping[str, Any]) -> list[str]:
    header, rows = baseline_table(result)
    return table_lines(rows, "lrr" + "rrl" * len(result["baselines"]), header)


def _seen(count: int | None) -> str:
    return "unknown" if count is None else f"{count:,}" + " more, which are left out" * bool(count)


def endings(answers: Sequence[Mapping[str, Any]]) -> list[str]:
    def ending(text: str) -> str:
        return "..." * (len(text) > _ENDING) + text[-_ENDING:].replace("\n", "\\n")

    lines = []
    for line in answers:
        texts = {"question": line["prompt"]} | ({"reference": line["reference"]} if line["reference"] else {})
        texts |= {side: line[side]["answer"] for side in ("teacher", "base", "tuned") if side in line}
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
