"""The `xlatune` command. Each subcommand has a module, which imports torch only once it runs."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from xlatune.cli import chat, compare, doctor, evaluate, export, generate, inspect, plan, predict, train
from xlatune.config.registry import OBJECTIVES
from xlatune.distributed.signals import stop_with_stdin
from xlatune.errors import RunError, UserError, did_you_mean
from xlatune.training import fallback
from xlatune.utils.console import printable, quieten_libraries, table_lines
from xlatune.utils.versions import VERSION

COMMANDS: dict[str, Any] = {
    **{name: train.Command(name) for name in OBJECTIVES},
    "inspect": inspect,
    "plan": plan,
    "eval": evaluate,
    "compare": compare,
    "chat": chat,
    "generate": generate,
    "predict": predict,
    "export": export,
    "doctor": doctor,
}


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        print("usage: xlatune COMMAND [--help]\n")
        print(*table_lines(([word, own.SUMMARY] for word, own in COMMANDS.items()), "ll", indent="  "), sep="\n")
        return 0
    if name == "--version":
        print(VERSION)
        return 0
    quieten_libraries()
    fallback.owns_process.set(argv is None)
    if os.environ.pop("XLATUNE_END_WITH_STDIN", None):
        stop_with_stdin()
    try:
        if name not in COMMANDS:
            raise UserError(f"There is no command {name}.{did_you_mean(name, COMMANDS) or ' See `xlatune --help`.'}")
        return COMMANDS[name].run(rest)
    except (UserError, RunError) as error:
        print(f"xlatune: error: {printable(str(error))}", file=sys.stderr)
        return error.exit_status
    except BrokenPipeError:  # as when piped into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("xlatune: interrupted.", file=sys.stderr)
        return 130
