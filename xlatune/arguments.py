"""Settings from a YAML file and from flags. A flag overrides the file."""

import argparse
from collections.abc import Sequence
from dataclasses import MISSING, fields
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, get_origin

import yaml

from xlatune import trl_settings
from xlatune.config import SFTConfig, check_name
from xlatune.errors import UserError, did_you_mean
from xlatune.values import alternatives, coerce, describe


class Parser(argparse.ArgumentParser):
    """Takes `_` or `-` in a flag's name, and raises UserError where argparse would exit."""

    def __init__(self, prog: str, description: str) -> None:
        super().__init__(prog=prog, usage="%(prog)s [options]", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def add_switch(self, flag: str, help: str, default: bool = False) -> None:
        self.add_argument(
            flag,
            nargs="?",
            const=True,
            default=default,
            type=partial(coerce, flag, kind=bool),
            metavar="true|false",
            help=help,
        )

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        known, unknown = self.parse_known_args([_with_underscores(word) for word in argv])
        if unknown:
            self.refuse(unknown[0])
        return vars(known)

    def refuse(self, word: str) -> None:
        raise UserError(f"{self.prog} takes no argument {word}.{did_you_mean(word, self._option_string_actions)}")


class SettingsParser(Parser):
    def __init__(self, prog: str, description: str) -> None:
        super().__init__(prog, description)
        self.usage = "%(prog)s [run.yaml] [--setting value ...]"
        self.add_argument("yaml_file", nargs="?", metavar="run.yaml", help="A YAML file of settings.")
        self.add_argument("--config", metavar="FILE", help="The same, as TRL spells it.")
        for entry in fields(SFTConfig):
            kinds = [kind for kind in alternatives(entry.type) if kind is not type(None)]
            options: dict[str, Any] = {}
            if bool in kinds:
                options = {"nargs": "?", "const": True}
            elif any(get_origin(kind) is list for kind in kinds):
                options = {"nargs": "+"}
            default = "" if entry.default in (MISSING, None, "") else f"; default {entry.default}"
            text = f"{entry.metadata['help']} [{' or '.join(map(describe, kinds))}{default}]".replace("%", "%%")
            self.add_argument(f"--{entry.name}", default=argparse.SUPPRESS, metavar="X", help=text, **options)
        for name in sorted(trl_settings.NAMES):
            self.add_argument(f"--{name}", nargs="?", const=True, default=argparse.SUPPRESS, help=argparse.SUPPRESS)

    def refuse(self, word: str) -> None:
        if word.startswith("--"):
            check_name(word[2:].partition("=")[0])
        super().refuse(word)

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        given = super().read(argv)
        files = [name for name in (given.pop("yaml_file"), given.pop("config")) if name]
        if len(files) > 1:
            self.error("give one settings file, not two")
        given = {
            name: value[0] if isinstance(value, list) and len(value) == 1 else value for name, value in given.items()
        }
        written, given = trl_settings.translate(read_yaml(files[0]) if files else {}), trl_settings.translate(given)
        in_file = [name for name in written if name not in given]
        return trl_settings.without_moot(written | given, in_file, in_file)


def _with_underscores(word: str) -> str:
    if not word.startswith("--"):
        return word
    name, equals, value = word[2:].partition("=")
    name = name.replace("-", "_")
    return f"--{name[3:]}=false" if name.startswith("no_") and not equals else f"--{name}{equals}{value}"


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            name = str(key.value).replace("-", "_")
            if name in seen:
                raise yaml.MarkedYAMLError(problem=f"{name} is set twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


def read_yaml(path: str) -> dict[str, Any]:
    try:
        content = yaml.load(Path(path).expanduser().read_bytes(), _Loader)
    except OSError as error:
        raise UserError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: {error.problem}. Mend the YAML there.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not readable YAML: {' '.join(str(error).split())}. Save it as UTF-8.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold one `name: value` a line.")
    return {str(name).replace("-", "_"): value for name, value in content.items()}


def build_config(settings: dict[str, Any]) -> SFTConfig:
    return SFTConfig(**settings).with_model()
