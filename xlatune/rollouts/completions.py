"""What is kept of a run's answers: all of them in completions.jsonl if asked, and a few groups for the report."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from upath import UPath

from xlatune.checkpoint.ownership import Manifest
from xlatune.grading.rollout import Rollout
from xlatune.rollouts.figures import Scored
from xlatune.utils import storage
from xlatune.utils.filenames import COMPLETIONS

_SAMPLE_GROUPS, _CHARACTERS = 6, 1500  # that are kept of each end of a text


class CompletionsLog:
    """In the first process. An object store cannot append, so there a local copy is uploaded at each save."""

    def __init__(self, output: UPath, file: IO[bytes]) -> None:
        self._output, self._file = output, file

    @classmethod
    @contextmanager
    def opened(cls, output: UPath, done: int) -> Iterator["CompletionsLog"]:
        """What an attempt logged after its last checkpoint goes."""
        with storage.scratch_folder() as folder:
            path = Path(output.path if storage.is_local(output) else folder, COMPLETIONS)
            with storage.writing_to(output):
                Manifest(output).record({COMPLETIONS: {}})
                if not storage.is_local(output) and (output / COMPLETIONS).exists():
                    storage.write_verified(UPath(path), storage.blocks(output / COMPLETIONS))
                file = path.open("a+b")
            with file:
                file.seek(0)
                file.truncate(sum(len(line) for line in file if _is_before(line, done + 1)))
                yield (log := cls(output, file))
                log.flush()

    def add(self, step: int, rollouts: Sequence[Rollout], scored: Scored, advantages: np.ndarray, extra: Any) -> None:
        rewards, totals = scored.rewards.reshape(len(rollouts), -1), scored.totals.ravel()
        with storage.writing_to(self._output):
            for number, one in enumerate(rollouts):
                line = {
                    "step": step,
                    "prompt": one.record.prompt,
                    "completion": one.completion,
                    "prompt_ids": one.prompt,
                    "completion_ids": one.answer,
                    "reward": _number(totals[number]),
                    "rewards": dict(zip(scored.names, map(_number, rewards[number]), strict=True)),
                    "advantage": float(advantages[number]),
                } | ({} if all(one.drawn) else {"tool_mask": list(map(int, one.drawn))})
                line |= {name: values[number] for name, values in extra.items() if name not in line}
                text = json.dumps(line, ensure_ascii=False, default=lambda value: f"<{type(value).__name__}>")
                self._file.write(text.encode(errors="backslashreplace") + b"\n")
            self._file.flush()

    def flush(self) -> None:
        if not storage.is_local(self._output):
            with storage.writing_to(self._output):
                storage.write_verified(self._output / COMPLETIONS, storage.blocks(UPath(self._file.name)))


def _is_before(line: bytes, step: int) -> bool:
    """A killed run may leave half a line."""
    number = line.removeprefix(b'{"step": ').partition(b",")[0]
    return line.endswith(b"\n") and number.isdigit() and int(number) < step


def _number(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def with_sample_group(
    groups: list[dict[str, Any]], step: int, total: int, rollouts: Sequence[Rollout], scored: Scored, tokenizer: Any
) -> list[dict[str, Any]]:
    """One for each stretch of the run: the first whose rewards differ, and in the last stretch the latest."""

    def stretch(of: int) -> int:
        return (of - 1) * _SAMPLE_GROUPS // total

    def text(tokens: Sequence[int]) -> str:
        whole = tokenizer.decode(list(tokens))
        return f"{whole[:_CHARACTERS]} […] {whole[-_CHARACTERS:]}" if len(whole) > 2 * _CHARACTERS else whole

    totals = scored.totals
    if np.isnan(totals).all():
        return groups
    group = int(np.nanargmax(np.fmax.reduce(totals, 1) - np.fmin.reduce(totals, 1)))
    own, members = totals[group], rollouts[group * totals.shape[1] :]
    sides = {"best": int(np.nanargmax(own)), "worst": int(np.nanargmin(own))}
    entry: dict[str, Any] = {"step": step, "prompt": text(members[0].prompt)}
    entry |= {side: {"text": text(members[at].answer), "reward": float(own[at])} for side, at in sides.items()}
    if not groups or stretch(groups[-1]["step"]) != stretch(step):
        return [*groups, entry]
    differs, differed = (one["best"]["reward"] > one["worst"]["reward"] for one in (entry, groups[-1]))
    return [*groups[:-1], entry] if differs and (not differed or stretch(step) == _SAMPLE_GROUPS - 1) else groups
