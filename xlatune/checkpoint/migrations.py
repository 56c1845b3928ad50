"""All that knows what an earlier release stored, or did otherwise. A record is a run.json or a checkpoint's index.

A run that began before version 0.5 reads leniently: it keeps the records, the held-out split and the length that it
began with, also where a new run would stop and ask. What its release misread is corrected, with a warning.
The command line imports this before a backend has started, so it imports no torch.
"""

from __future__ import annotations

import datetime
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from xlatune.config import RunConfig
from xlatune.config.registry import DEFAULT, OBJECTIVES
from xlatune.data.notes import CURRENT, Kind, Rule, Rules, texts_of
from xlatune.data.task import Task
from xlatune.data.types import Reading
from xlatune.errors import UserError
from xlatune.utils import storage
from xlatune.utils.console import say, silence, warn
from xlatune.utils.filenames import RUN

if TYPE_CHECKING:
    from xlatune.data.build import Data, DataRequest
    from xlatune.data.cache import Corpus
    from xlatune.data.chat_template.prompt import Prompting
    from xlatune.data.examples import Examples
    from xlatune.data.holdout import Split
    from xlatune.data.packing import Stage
    from xlatune.distributed.process_group import ProcessGroup

Record = Mapping[str, Any]
Read = Callable[["DataRequest"], "Data"]

# Version 0.1 lacked every rule, and 0.2 to 0.4 these.
_SINCE_0_5 = frozenset(
    {Rule.CONTROL_TOKEN_AS_TEXT, Rule.DEEP_IMAGE, Rule.NUMBER_AS_SHOWN, Rule.IMAGE_IN_RESULT}
    | {Rule.TURNS_AS_REPR, Rule.CLASS_BY_NAME, Rule.ONE_PROMPT, Rule.UNKNOWN_NULL}
)
_EARLIER = Rules("earlier", True)
_UNCORRECTED = Rules("uncorrected", True, _SINCE_0_5)  # to find such a run's split, and to check its data
RULES = {rules.name: rules for rules in (CURRENT, _EARLIER, _UNCORRECTED)}
# Data that was misread may now be refused until one of these is set, so its run may change them.
REMEDIES = (
    *(f"dataset_{part}_field" for part in ("text", "messages", "prompt", "completion")),
    *(f"dataset_{name}" for name in ("filter", "ignore_columns", "quoted_cells", "good_label")),
    "allow_dropped_content",
)
# Version 0.1 knew a given adapter by all but these, which its adapter_config.json holds as they were given.
_OVERLOOKED = ("layers_to_transform", "layers_pattern", "init_lora_weights", "alpha_pattern")
_FIRST_DAY = datetime.date(2026, 12, 24)  # on which version 0.1 can have run, in any time zone
_DAY = datetime.timedelta(days=1)
_SEARCH_DAYS, _SEARCH_SECONDS = 400, 120


def _is_first_version(record: Record) -> bool:
    return "reading" not in record


def config_class(record: Record) -> type[RunConfig]:
    entry = OBJECTIVES.get(record.get("objective", ""))
    return entry.config if entry else DEFAULT


def settings_in(record: Record) -> dict[str, Any]:
    """One that is newer than the record had its default, and one that is gone had no effect."""
    return {entry.name: record["settings"].get(entry.name, entry.default) for entry in fields(config_class(record))}


def reading_of(record: Record) -> Reading:
    if _is_first_version(record):
        settings = record["settings"]
        is_bounded = settings["max_steps"] > 0 and not settings["max_examples"]
        tokens = settings["max_steps"] * record["global_batch"] * settings["max_length"] if is_bounded else None
        return Reading(None, tokens, None, False, _EARLIER)
    stored = {"takes_images": False, "rules": _EARLIER.name} | record["reading"]  # these came in 0.4 and in 0.5
    date = stored["date"] and datetime.date.fromisoformat(stored["date"])
    return Reading(**stored | {"date": date, "rules": RULES[stored["rules"]], "task": Task.of_run(record)})


def readings_of(record: Record) -> list[Reading]:
    """One of them gives the stored fingerprints. What is now corrected no longer does."""
    reading = reading_of(record)
    return [reading, *[replace(reading, rules=_UNCORRECTED)] * reading.rules.is_lenient]


def prompting_of(record: Record) -> Prompting:
    """Before version 0.5 it had no system prompt, nor had the saved template. It missed some pairs of texts too."""
    from xlatune.data.chat_template.prompt import Prompting

    stored = record.get("prompting", {})
    if "system_prompt" in stored:
        return Prompting(**stored)
    as_text = stored.get("as_text", False) or (record.get("objective") == "dpo" and not record.get("has_chats", True))
    return Prompting(as_text, stored.get("chat_template_kwargs", {}), record.get("settings", {}).get("system_prompt"))


def rounds_experts(record: Record) -> bool:
    """Whether the run's experts were rounded to 4 bits. Before version 0.3 none were."""
    return record.get("adapter", {}).get("experts_in_4bit", False)


def pads_by_config(record: Record) -> bool:
    """Whether a padding token that a script has set in a loaded model's config freezes that embedding row."""
    return record.get("pads_by_config", True)


def took_adapters_template(record: Record) -> bool:
    """Before version 0.5, only preference tuning did."""
    return not reading_of(record).rules.is_lenient or record.get("objective") == "dpo"


def cut_by_default(record: Record) -> bool:
    """Before version 0.5 the default max_length was a limit."""
    return reading_of(record).rules.is_lenient and record["settings"]["max_length"] == RunConfig.max_length


def remedy_for_other_data(record: Record) -> str | None:
    remedy = "(if you fixed data that is now refused, name the checkpoint in resume_from_checkpoint)"
    return remedy if _is_first_version(record) else None


def remedy_for_other_base(record: Record) -> str:
    """To follow another sentence."""
    remedy = " Version 0.1 kept no record of a loaded model's files: merge such an adapter with peft."
    return "" if "loaded" in record else remedy


def working_folder(record: Mapping[str, Any]) -> str:
    """Before version 0.4 it was not recorded, but a local base model's two names tell it."""
    given, base = os.path.normpath(record["settings"]["model_name_or_path"]), record["base_model"]
    told = base.removesuffix(given) if os.path.isabs(base) and base.endswith(os.sep + given) else os.getcwd()
    return record.get("working_directory") or told


class Corrections(NamedTuple):
    """Why a stored run's data may give other tokens now, though it has not changed."""

    uncorrected: str | None = None  # the training data's fingerprint as version 0.4 read it, if that misread any
    reasons: Sequence[str] = ()  # for version 0.1, whose tokens cannot be made again
    adapter_config: str | None = None  # of the run's checkpoint

    def applied(self, record: Record, now: Record) -> Record:
        """The record as this release would have written it, as far as the corrections explain a difference."""
        prints, settings = record["fingerprints"], settings_in(record)
        if _is_first_version(record):
            given = json.loads(self.adapter_config or "{}")
            record = {**record, "given_adapter": {name: given[name] for name in _OVERLOOKED if name in given}}
        is_same = _data_names(settings) == _data_names(now["settings"])
        is_explained = _is_first_version(record) and self.reasons and is_same
        if self.uncorrected != prints["data"] and not is_explained:
            return record
        prints = prints | {name: now["fingerprints"][name] for name in ("data", "stream", "eval_data")}
        settings |= {name: now["settings"][name] for name in REMEDIES if name in now["settings"]}
        return {**record, "fingerprints": prints, "settings": settings}


def _data_names(settings: Mapping[str, Any]) -> list[str]:
    """The data may have moved to another folder."""
    names = settings["dataset_name"] or []
    last_parts = [os.path.basename(name.rstrip("/")) for name in ([names] if isinstance(names, str) else names)]
    return [*last_parts, settings["dataset_config"], settings["dataset_train_split"]]


def read_data(
    request: DataRequest, read: Read, resumed: Record | None = None, process_group: ProcessGroup | None = None
) -> tuple[Data, Corrections]:
    """As the request's reading has it. `resumed` is the record of the run that is to go on with this data."""
    if not (request.reading and request.reading.rules.is_lenient):
        return read(request), Corrections()
    if resumed and process_group and _is_first_version(resumed):
        return _read_as_first_version(request, read, resumed, process_group)
    data, uncorrected = _read_leniently(request, read)
    if resumed and data.train.fingerprint != uncorrected == resumed["fingerprints"]["data"]:
        reasons = "; ".join(_applied(data.corpora, _SINCE_0_5))
        warn(f"The version that began this run misread its data. Now {reasons}. {_what_follows(resumed)}.")
    return data, Corrections(uncorrected)


def _read_leniently(request: DataRequest, read: Read, **changes: Any) -> tuple[Data, str | None]:
    """With the fingerprint that version 0.4 gave the training data, if it misread any. `changes` are to the reading."""
    assert request.reading
    reading = replace(request.reading, **changes)

    @cache
    def as_then() -> Data:
        with silence():
            return read(request._replace(reading=replace(reading, rules=_UNCORRECTED), holdout=_split_by_example))

    def split(examples: Examples, fraction: float, seed: int) -> Split:
        held_out = as_then().eval if is_corrected(examples.corpora) else None
        return _split_by_example(examples, fraction, seed, held_out.examples if held_out else None)

    def is_corrected(corpora: Iterable[Corpus]) -> bool:
        return bool(_applied(corpora, _SINCE_0_5 - reading.rules.waived))

    data = read(request._replace(reading=reading, holdout=split))
    return data, as_then().train.fingerprint if is_corrected(data.corpora) else None


def _applied(corpora: Iterable[Corpus], among: Iterable[Rule]) -> list[str]:
    noted = texts_of((remark for corpus in corpora for remark in corpus.notes), Kind.RULE)
    return sorted(set(noted) & set(among))


def _split_by_example(examples: Examples, fraction: float, seed: int, as_then: Examples | None = None) -> Split:
    """By a hash of the tokens, so only duplicates stay together. `as_then` was held out, before a correction."""
    from xlatune.data import holdout

    if as_then:
        then = set(_origins(as_then))
        is_held_out = np.array([origin in then for origin in _origins(examples)])
    else:
        keys = holdout.contents_of(examples, seed)
        groups, sizes = np.unique(keys, return_counts=True)
        count = holdout.count_to_hold_out(examples, fraction, len(groups))
        is_held_out = keys <= groups[np.abs(np.cumsum(sizes)[:-1] - count).argmin()]
    return holdout.Split(is_held_out, partial(holdout.among, others=examples.where(is_held_out)))


def _origins(examples: Examples) -> Sequence[tuple[int, ...]]:
    """Each one's source, its row there, and its member of that row or its offset in a text that is split."""
    rows, within = examples.of_records("rows"), np.zeros(len(examples), np.int64)
    for number, corpus in enumerate(examples.corpora):
        own = examples.table["corpus"] == number
        starts, records = examples.table["start"][own], examples.records()[own]
        within[own] = starts - (corpus.ends - corpus.lengths)[records] + records - corpus.rows.searchsorted(rows[own])
    return list(zip(examples.table["corpus"].tolist(), rows.tolist(), within.tolist(), strict=True))


def _read_as_first_version(
    request: DataRequest, read: Read, record: Record, process_group: ProcessGroup
) -> tuple[Data, Corrections]:
    """It stored no date, so the day is sought that gives its fingerprint."""
    likely = [datetime.date.fromisoformat(day) for day in process_group.first(lambda: _likely_days(record["folder"]))]
    (data, uncorrected), config = _read_leniently(request, read, date=likely[0]), request.config
    wanted, then = record["fingerprints"]["data"], settings_in(record)
    reasons = _applied(data.corpora, set(Rule) - _SINCE_0_5)
    if remedies := {name: then[name] for name in REMEDIES if name in then and then[name] != getattr(config, name)}:
        try:
            with silence():
                _read_leniently(request._replace(config=replace(config, **remedies), caches=False), read)
        except UserError:
            reasons.append(f"it is now refused without {' and '.join(remedies)}")
    if isinstance(config.resume_from_checkpoint, str):
        reasons.append("resume_from_checkpoint names the checkpoint, so the data is taken to have been fixed")
    if not (data.reading.date and data.has_chats) or data.train.fingerprint == wanted:
        return data, Corrections(uncorrected, reasons)

    def search() -> tuple[str | None, bool]:
        """The day, and whether every possible one was tried."""
        say("This run's date was not stored. Looking for the day that gives its tokens.")
        deadline, untried = time.monotonic() + _SEARCH_SECONDS, list(dict.fromkeys([*likely, *_days_back()]))[1:]
        while untried and (untried[0] in likely or time.monotonic() < deadline):
            with silence():
                found, _ = _read_leniently(request._replace(caches=False), read, date=(day := untried.pop(0)))
            if found.train.fingerprint == wanted:
                return day.isoformat(), True
        return None, all(day < _FIRST_DAY for day in untried)

    day, is_sure = process_group.first(search)
    if day:
        data, uncorrected = _read_leniently(request, read, date=datetime.date.fromisoformat(day))
    return data, Corrections(uncorrected, reasons + ["the day on which it began could not be found"] * (not is_sure))


def _likely_days(name: str) -> list[str]:
    """Files tell when they were written, unless they were copied. The tokens may be from the day before."""
    folder, days = storage.locate(name), []
    for path in (folder / "checkpoint.json", folder / RUN, folder.parent / RUN):
        with suppress(OSError):
            days.append(datetime.date.fromtimestamp(path.stat().st_mtime))
    days = [*sorted(days), datetime.date.today()]
    return [day.isoformat() for day in dict.fromkeys([*days, days[0] - _DAY, days[0] + _DAY])]


def _days_back() -> Iterator[datetime.date]:
    day = datetime.date.today() + _DAY
    while day > _FIRST_DAY - _SEARCH_DAYS * _DAY:
        yield day
        day -= _DAY


def _what_follows(record: Record) -> str:
    """For a run whose data has been corrected."""
    if record.get("finished"):
        return "To train on the corrected data, set overwrite_output_dir=true"
    return f"It goes on from step {record['step']} with the corrected data, so its curve will differ"


def warn_of_faults(corrections: Corrections, record: Record, run: Record | None, stages: Sequence[Stage]) -> None:
    """Of the release that began the run. `run` is the folder's run.json, which says where it was trained."""
    if not _is_first_version(record):
        return
    reasons = corrections.reasons if stages[0].fingerprint != record["fingerprints"]["data"] else []
    if len(stages) > 1 and stages[0].sequences < record["settings"]["max_steps"] * record["global_batch"]:
        reasons = [*reasons, "too little of the stream was read, so that examples would repeat"]
    if reasons:
        warn(
            f"Version 0.1 began this run and made other tokens of its data, unless the data itself has changed: "
            f"{'; '.join(reasons)}. {_what_follows(record)}."
        )
    is_four_bit = record.get("adapter", {}).get("load_in_4bit") and record["dtype"] != "float32"
    if is_four_bit and run and run["backend"] == "cuda" and run["num_devices"] > 1:
        warn(
            "Version 0.1 corrupted 4-bit weights as it gathered them on several GPUs, and this adapter was trained "
            "against those. It is best trained again, in another output_dir."
        )
