"""Settings from a YAML file and from flags. A flag overrides the file."""

import argparse
from collections.abc import Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, NoReturn, get_origin

import yaml

from xlatune.config import RunConfig
from xlatune.config.help import by_group, help_of
from xlatune.config.refusals import all_at_once, has_refused, noted
from xlatune.config.registry import DEFAULT, OBJECTIVES
from xlatune.config.run import check_name
from xlatune.config.values import alternatives, coerce
from xlatune.errors import UserError, did_you_mean


class Parser(argparse.ArgumentParser):
    """Takes `_` or `-` in a flag's name, and raises UserError where argparse would exit."""

    def __init__(self, prog: str, description: str, add_help: bool = True) -> None:
        super().__init__(prog, "%(prog)s [options]", description, allow_abbrev=False, add_help=add_help)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def add_switch(self, flag: str, help: str, default: bool | None = False) -> None:
        self.add_argument(flag, nargs="?", const=True, default=default, type=_switch, metavar="true|false", help=help)

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        known, unknown = self.parse_known_args([_with_underscores(word) for word in argv])
        if unknown:
            self.refuse(unknown[0])
        return vars(known)

    def refuse(self, word: str) -> None:
        raise UserError(f"{self.prog} takes no argument {word}.{did_you_mean(word, self._option_string_actions)}")


def add_setting(group: Any, entry: Field[Any], text: str) -> None:
    kinds, text = alternatives(entry.type), text.replace("%", "%%")
    is_list = any(get_origin(kind) is list for kind in kinds)
    count = {"nargs": "?", "const": True} if bool in kinds else {"nargs": "+"} if is_list else {}
    group.add_argument(f"--{entry.name}", default=argparse.SUPPRESS, metavar="X", help=text, **count)


class SettingsParser(Parser):
    def __init__(self, prog: str, description: str, kind: type[RunConfig] = DEFAULT) -> None:
        super().__init__(prog, description)
        self.kind = kind
        self.usage = "%(prog)s [run.yaml] [--setting value ...]"
        self.add_argument("yaml_file", nargs="?", metavar="run.yaml", help="A YAML file of settings.")
        self.add_argument("--config", action="append", default=[], metavar="FILE", help="The same, as TRL spells it.")
        for title, entries in by_group(kind).items():
            group = self.add_argument_group(title)
            for entry in entries:
                add_setting(group, entry, help_of(entry))
        for name in sorted(kind.other_names - {entry.name for entry in fields(kind)}):
            self.add_argument(f"--{name}", nargs="?", const=True, default=argparse.SUPPRESS, help=argparse.SUPPRESS)

    def refuse(self, word: str) -> None:
        if word.startswith("--"):
            check_name(word[2:].partition("=")[0], self.kind)
        super().refuse(word)

    def _known(self, argv: Sequence[str]) -> list[str]:
        """Without the unknown flags, which are refused, and their values, which would pass for the file."""
        words, skips = [], False
        for word in map(_with_underscores, argv):
            if word.startswith("--"):
                skips = word != "--" and word.partition("=")[0] not in self._option_string_actions
                if skips:
                    with noted():
                        self.refuse(word)
            if not skips or (word.endswith((".yaml", ".yml")) and not word.startswith("--")):
                words.append(word)
        return words

    @all_at_once()
    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        given = super().read(self._known(argv))
        given.pop("objective", None)
        files = [name for name in dict.fromkeys((given.pop("yaml_file"), *given.pop("config"))) if name]
        if len(files) > 1:
            self.error("give one settings file, not two")
        given = {name: v[0] if isinstance(v, list) and len(v) == 1 else v for name, v in given.items()}
        if self.prog in ("xlatune inspect", "xlatune plan"):  # they never train, whatever the file says
            given["do_train"] = None
        written = read_yaml(files[0]) if files else {}
        settings = self.kind.combine({}, written, given)
        if has_refused():  # the caller will not come to build them
            names = {*written, *(entry.name for entry in fields(self.kind))}
            own = {name: value for name, value in settings.items() if name in names}
            self.kind(output_dir=own.pop("output_dir", "unused"), **own)
        return settings


def for_any_objective(prog: str, description: str, argv: Sequence[str]) -> SettingsParser:
    """For a command that takes the settings of `sft`, or with --objective those of another."""
    first = Parser(prog, description, add_help=False)
    option: dict[str, Any] = {"choices": list(OBJECTIVES), "default": "sft", "help": "Whose settings; default sft."}
    first.add_argument("--objective", **option)
    parser = SettingsParser(prog, description, OBJECTIVES[first.parse_known_args(argv)[0].objective].config)
    parser.add_argument("--objective", **option)
    return parser


def _switch(word: str) -> bool:
    try:
        return coerce("it", word, bool)
    except UserError:
        raise argparse.ArgumentTypeError(f"takes true or false, not {word!r}. Put a path before the flags") from None


def _with_underscores(word: str) -> str:
    if not word.startswith("--"):
        return word
    name, equals, value = word[2:].partition("=")
    name = name.replace("-", "_")
    return f"--{name[3:]}=false" if name.startswith("no_") and not equals else f"--{name}{equals}{value}"


class _Loader(yaml.SafeLoader):
    MOST_REPEATED = 10_000  # values. Ten lines of aliases can stand for billions

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._sizes: dict[yaml.Node, int] = {}  # of each finished node, with its aliases written out
        self._repeated = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, node = self.peek_event(), super().compose_node(parent, index)
        assert node is not None
        if isinstance(event, yaml.AliasEvent):
            if node not in self._sizes:
                _refuse(f"the alias *{event.anchor} stands inside what it names", event)
            self._repeated += self._sizes[node]
            if self._repeated > self.MOST_REPEATED:
                _refuse(f"the aliases repeat more than {self.MOST_REPEATED:,} values", event)
        elif isinstance(node, yaml.ScalarNode):
            self._sizes[node] = 1 + len(node.value) // 100
        elif isinstance(node, yaml.SequenceNode):
            self._sizes[node] = 1 + sum(self._sizes[item] for item in node.value)
        else:
            self._sizes[node] = 1 + sum(self._sizes[key] + self._sizes[value] for key, value in node.value)
            _refuse_twice_set(node)
        return node


def _refuse_twice_set(mapping: yaml.Node) -> None:
    seen = set()
    for key, _ in mapping.value:
        name = str(key.value).replace("-", "_")
        if name in seen:
            _refuse(f"{name} is set twice", key)
        seen.add(name)


def _refuse(problem: str, place: Any) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)


def read_yaml(path: str) -> dict[str, Any]:
    try:
        content = yaml.load(Path(path).expanduser().read_bytes(), _Loader)
    except OSError as error:
        raise UserError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: {error.problem}. Fix the YAML there.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be settings. Write one `name: value` a line.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path} is not readable YAML: {' '.join(str(error).split())}. Save it as UTF-8.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold one `name: value` a line.")
    return {str(name).replace("-", "_"): value for name, value in content.items()}


@all_at_once()
def build_config(settings: dict[str, Any], kind: type[RunConfig] = DEFAULT) -> RunConfig:
    return kind(**settings).with_model()
