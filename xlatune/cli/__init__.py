"""The `xlatune` command."""

import json
import os
import sys
from collections.abc import Callable, Sequence

import xlatune
from xlatune.backends.hardware import keep_off_metadata_server
from xlatune.backends.xla.runtime import environment
from xlatune.config.parsing import Parser, SettingsParser, build_config
from xlatune.distributed.signals import stop_with_stdin
from xlatune.errors import RunError, UserError, did_you_mean
from xlatune.export.gguf import BITS
from xlatune.plan.target import Target
from xlatune.utils.console import printable, quieten_libraries


def _sft(argv: Sequence[str]) -> int:
    """Fine-tune a model."""
    xlatune.train(build_config(SettingsParser("xlatune sft", str(_sft.__doc__)).read(argv)))
    return 0


def _inspect(argv: Sequence[str]) -> int:
    """Show what a run would learn from its data."""
    parser = SettingsParser("xlatune inspect", str(_inspect.__doc__))
    parser.add_switch("--json", "Print every example as a line of JSON, and nothing else.")
    parser.add_argument("--examples", type=int, default=3, help="How many examples to show; default 3.")
    given = parser.read(argv)
    as_json, shown = given.pop("json"), given.pop("examples")
    config = build_config({"output_dir": "unused"} | given)
    _without_devices()
    from xlatune.cli.inspect import inspect

    inspect(config, as_json, shown)
    return 0


def _plan(argv: Sequence[str]) -> int:
    """Compile a run for a TPU, with none at hand: does it fit, and what does it cost?"""
    parser = SettingsParser("xlatune plan", str(_plan.__doc__))
    parser.add_argument("--tpu", required=True, help="Such as v5e-1, v5e-8, v6e-32 or v4-8.")
    parser.add_switch("--json", "Print the plan as JSON.")
    parser.add_switch("--compile", "false gives only the arithmetic estimate.", default=True)
    parser.add_argument("--save_hlo", metavar="FILE", help="Keep the step's module: as text, or as a proto in a .pb.")
    given = parser.read(argv)
    target, as_json = Target.named(given.pop("tpu")), given.pop("json")
    options = given.pop("save_hlo"), given.pop("compile")
    config = build_config({"output_dir": "unused"} | given)
    environment.prepare(None, target.devices)
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", target.accelerator_type)  # torch_xla asks, if it sees chips
    from xlatune.plan.planning import plan
    from xlatune.plan.text import as_text

    report = plan(config, target, *options)
    print(json.dumps(report) if as_json else as_text(report))
    return 0


def _without_devices() -> None:
    keep_off_metadata_server()
    os.environ.setdefault("USE_TORCH_XLA", "0")  # or transformers imports torch_xla just because it is there


def _export(argv: Sequence[str]) -> int:
    """Write a checkpoint or a finished run as an adapter, a merged model or a GGUF file."""
    parser = Parser("xlatune export", str(_export.__doc__))
    parser.usage = "%(prog)s SOURCE --output_dir FOLDER [options]"
    parser.add_argument("source", help="A checkpoint, or a run's output_dir.")
    parser.add_argument("--output_dir", required=True, help="A folder or URL.")
    parser.add_switch("--merge", "Fold the adapter into its base model.")
    parser.add_argument(
        "--gguf", type=str.lower, choices=list(BITS), help="Write a merged GGUF file of this type, and a Modelfile."
    )
    parser.add_switch("--gguf_adapter", "With --gguf, write the adapter alone.")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="Unset: as the run saves it.")
    parser.add_argument("--max_shard_size", default="5GB", help="Of a model's files; default 5GB.")
    parser.add_argument("--model_name_or_path", help="Where the base model is, if it has moved.")
    parser.add_switch("--trust_remote_code", "Run the base model's own code, to merge.")
    parser.add_switch("--overwrite_output_dir", "Replace a model that is there.")
    parser.add_switch("--push_to_hub", "Upload the result.")
    parser.add_argument("--hub_model_id", help="Its name on the hub. Unset: that of output_dir.")
    parser.add_switch("--hub_private_repo", "Make a new repository private; default true.", default=True)
    given = parser.read(argv)
    kind, as_adapter = given.pop("gguf"), given.pop("gguf_adapter")
    if as_adapter and not kind:
        raise UserError("--gguf_adapter needs a type. Add --gguf f16.")
    _without_devices()
    if kind:
        from xlatune.export.gguf.export import export_gguf

        export_gguf(gguf=kind, gguf_adapter=as_adapter, **given)
    else:
        from xlatune.export.exporting import export

        export(**given)
    return 0


def _doctor(argv: Sequence[str]) -> int:
    """Check this machine, try a short run on it, and print a report."""
    parser = Parser("xlatune doctor", str(_doctor.__doc__))
    parser.add_argument("--backend", default="auto", help="The one to try; default auto.")
    backend, as_given = parser.read(argv)["backend"], dict(os.environ)
    build_config({"model_name_or_path": "unused", "output_dir": "unused", "backend": backend})
    keep_off_metadata_server()
    from xlatune.doctor.report import examine

    report, is_well = examine(backend, as_given)
    print(report)
    return 0 if is_well else 1


COMMANDS: dict[str, Callable[[Sequence[str]], int]] = {
    "sft": _sft,
    "inspect": _inspect,
    "plan": _plan,
    "export": _export,
    "doctor": _doctor,
}


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        print("usage: xlatune COMMAND [--help]\n")
        print("\n".join(f"  {word:9}{command.__doc__}" for word, command in COMMANDS.items()))
        return 0
    if name == "--version":
        print(xlatune.__version__)
        return 0
    quieten_libraries()
    if os.environ.pop("XLATUNE_END_WITH_STDIN", None):
        stop_with_stdin()
    try:
        if name not in COMMANDS:
            raise UserError(f"There is no command {name}.{did_you_mean(name, COMMANDS) or ' See `xlatune --help`.'}")
        return COMMANDS[name](rest)
    except (UserError, RunError) as error:
        print(f"xlatune: error: {printable(str(error))}", file=sys.stderr)
        return error.exit_status
    except BrokenPipeError:  # as when piped into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("xlatune: interrupted.", file=sys.stderr)
        return 130
