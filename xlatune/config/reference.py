"""The settings, for people: the groups of `--help`, and the tables of docs/settings.md.

python -m xlatune.config.reference PAGE    writes the tables anew
"""

import sys
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any

from xlatune.config.dpo import DPOConfig, PreferenceSettings
from xlatune.config.sft import SFTConfig
from xlatune.config.values import alternatives, describe

MARK = "<!-- `make settings` writes the rest of this page from xlatune/config/groups.py. -->\n"


def by_group(kind: type[SFTConfig] = DPOConfig) -> dict[str, tuple[Field[Any], ...]]:
    groups = [*reversed(SFTConfig.__bases__), *[PreferenceSettings] * issubclass(kind, DPOConfig)]
    return {str(group.__doc__).rstrip("."): fields(group) for group in groups}


def type_of(entry: Field[Any]) -> str:
    return " or ".join(describe(kind) for kind in alternatives(entry.type) if kind is not type(None))


def default_of(entry: Field[Any]) -> str:
    default = " ".join(entry.default) if isinstance(entry.default, tuple) else entry.default
    return "" if default in (MISSING, None, "") else str(default).lower()


def with_tables(page: str) -> str:
    lines = []
    for title, entries in by_group().items():
        lines += ["", f"### {title}", "", "| Setting | Meaning | Value | Default | On resuming |", "|" + " --- |" * 5]
        for entry in entries:
            about, default = entry.metadata, default_of(entry)
            cells = [f"`{entry.name}`", about["help"], _bounded(entry), default and f"`{default}`", about["role"].value]
            lines.append(f"| {' | '.join(cells)} |")
    return page.partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


def _bounded(entry: Field[Any]) -> str:
    least, below = entry.metadata["least"], entry.metadata["below"]
    lower = "" if least is None else ", above 0" if 0 < least < 1 else f", at least {least}"
    return type_of(entry) + lower + ("" if below is None else f", below {below}")


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_tables(path.read_text()))
