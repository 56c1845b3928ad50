"""xlatune from a notebook. All work runs in child processes, so the kernel never holds the TPU or imports torch."""

import html
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml
from upath import UPath

from xlatune.checkpoint.folds import fold_name, read_folds
from xlatune.checkpoint.record import read_run
from xlatune.checkpoint.sweeps import ranked, read_sweep
from xlatune.config.functions import FUNCTIONS, Function, for_each
from xlatune.config.parsing import build_config
from xlatune.config.registry import OBJECTIVES
from xlatune.errors import RunError, UserError
from xlatune.inference.api import returned
from xlatune.metrics.plot import loss_plot
from xlatune.result import TrainResult, read_history
from xlatune.utils import storage
from xlatune.utils.filenames import COMPARISON_PAGE, REPORT
from xlatune.utils.paths import child_environment

# Settings for a first try, on 24 model-written chats in which a pirate answers.
EXAMPLE = {"dataset_name": str(Path(__file__).parent / "pirate.jsonl"), "num_train_epochs": 20}


def doctor(backend: str = "auto", thorough: bool = False) -> None:
    _command("doctor", "--backend", backend, f"--thorough={thorough}")


def inspect(settings: Mapping[str, Any], examples: int = 2, objective: str = "sft") -> None:
    with _as_file(settings) as path:
        found = _returned("--thumbnails_file", "inspect", path, f"--examples={examples}", f"--objective={objective}")
    shown = [(number, images) for number, images in enumerate(found, 1) if images]
    for number, images in shown:
        from IPython.display import HTML, display

        display(HTML(f"<p>Example {number}</p>" + " ".join(f'<img src="{image}">' for image in images)))


def plan(settings: Mapping[str, Any], objective: str = "sft") -> None:
    """Whether the run fits this machine, by arithmetic. It downloads no weights."""
    with _as_file(settings) as path:
        _command("plan", path, "--compile=false", "--objective", objective)


def train(settings: Mapping[str, Any], objective: str = "sft") -> TrainResult:
    """Train, with a live plot. An interrupt saves and stops; running it again goes on from there."""
    from IPython.display import SVG, display

    if objective not in OBJECTIVES:
        raise UserError(f"objective is {' or '.join(OBJECTIVES)}, not {objective!r}.")
    config = build_config(dict(settings), OBJECTIVES[objective].config)
    top, shown = UPath(os.path.expanduser(name := config.output_dir)), display(SVG(loss_plot([])), display_id=True)
    folds = 0 if getattr(config, "fold", None) else getattr(config, "folds", None) or 0

    def current() -> UPath:
        """Of several trials or folds, the first that is not finished."""
        begun = [one for one in (read_sweep(top) or {}).get("trials", ()) if one["state"] != "waiting"]
        trial = next((one["name"] for one in begun if one["state"] in ("running", "stopped")), None)
        run = top / (trial or begun[-1]["name"]) if begun else top
        folders = [run / fold_name(number + 1) for number in range(folds)] or [run]
        return next((one for one in folders[:-1] if not (read_run(one) or {}).get("finished")), folders[-1])

    known: list[dict[str, Any]] = []
    with suppress(OSError, ValueError):
        known += read_history(current())  # which may be another run's, until this one has written its own

    def redraw() -> None:
        with suppress(OSError, ValueError):  # a line may be half written
            if (history := read_history(current())) != known and shown:
                known[:] = history
                shown.update(SVG(loss_plot(history)))

    with _as_file(settings) as path:
        try:
            _command(objective, path, meanwhile=redraw)
            known.clear()
        finally:
            redraw()
    if (sweep := read_sweep(top) if config.sweep else None) and sweep["finished"]:
        winner, step = f"{name.rstrip('/')}/{sweep['winner']}", ranked(sweep)[0]["step"]
        return TrainResult(name, step, None, read_history(top / sweep["winner"]), winner)
    facts = json.loads(((output := current()) / "run.json").read_text())
    out_of_fold = (read_folds(top) or {}).get("out_of_fold", {})
    last = [{"step": facts["step"]} | {f"eval_{key}": value for key, value in out_of_fold.items()}]
    return TrainResult(
        name,
        facts["step"],
        None
        if facts["finished"] and not sweep and (out_of_fold or not folds)
        else facts.get("stopped_for", "max_minutes"),
        last if out_of_fold else read_history(output),
    )


def evaluate(output_dir: str, **options: Any) -> dict[str, Any]:
    """Show the base model beside the tuned one, and return what `xlatune eval --json` prints.

    `options` are its flags, such as generate=True. None leaves one unset.
    """
    with storage.scratch_folder() as folder:
        return _returned("--json_file", "eval", str(output_dir), *_flags(_with_functions(options, folder)))


def compare(*models: str, output_dir: str = "comparison", **options: Any) -> dict[str, Any]:
    """Show runs, exports, hub models or a sweep's trials side by side. Returns what `xlatune compare --json` prints."""
    with storage.scratch_folder() as folder:
        flags = _flags(_with_functions(options | {"output_dir": output_dir}, folder))
        result = _returned("--json_file", "compare", *map(str, models), *flags)
    _show(UPath(os.path.expanduser(output_dir)) / COMPARISON_PAGE)
    return result


def report(output_dir: str) -> None:
    """Show the report.html of a run, a sweep, or the first fold."""
    folder = UPath(os.path.expanduser(output_dir))
    path = (folder / fold_name(1) if read_folds(folder) else folder) / REPORT
    if not path.exists():
        raise UserError(f"There is no {path} yet. A run writes it when it ends or stops.")
    _show(path)


def _show(path: UPath) -> None:
    from IPython.display import HTML, display

    page = html.escape(path.read_text("utf-8"))  # in a frame, so that its style stays its own
    display(HTML(f'<div><iframe sandbox srcdoc="{page}" style="width:100%;height:700px;border:0"></iframe></div>'))


def ask(output_dir: str, *questions: str, **options: Any) -> list[str]:
    """The model's answer to each question by itself. `options` are flags of `xlatune chat`, such as base=True."""
    if not questions:
        return []
    flags = _flags({"max_new_tokens": 200} | options)
    try:
        return _returned("--json_file", "chat", str(output_dir), *flags, *(f"--ask={q}" for q in questions))
    except UserError as error:
        raise RunError(f"The model in {output_dir} did not answer. {error}") from None


def generate(model: str, prompts: Any, output_file: str | None = None, **options: Any) -> Any:
    """As `xlatune.generate`: each of `prompts`, a list or a DataFrame, with its `answers`."""

    def write(name: str) -> None:
        with storage.scratch_folder() as folder:
            (given := folder / "prompts").write_bytes(pickle.dumps(prompts))
            _command("generate", str(model), f"--pickled_prompts={given}", f"--output_file={name}", *_flags(options))

    return returned(write, prompts, output_file)


def predict(model: str, records: Any, output_file: str | None = None, **options: Any) -> Any:
    """As `xlatune.predict`: each of `records`, a list or a DataFrame, with its `prediction`."""

    def write(name: str) -> None:
        with storage.scratch_folder() as folder:
            (given := folder / "records").write_bytes(pickle.dumps(records))
            _command("predict", str(model), f"--pickled_records={given}", f"--output_file={name}", *_flags(options))

    return returned(write, records, output_file)


def export(source: str, output_dir: str, **options: Any) -> None:
    """`options` are the flags of `xlatune export`, such as merge=True or gguf="q8_0". None leaves one unset."""
    _command("export", str(source), *_flags({"output_dir": output_dir, **options}))


def _flags(options: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in options.items():
        if isinstance(value, list | tuple):
            words += [f"--{name}", *map(str, value)]
        elif value is not None:
            words.append(f"--{name}={json.dumps(value, default=str) if isinstance(value, dict) else value}")
    return words


def _environment(**variables: str) -> dict[str, str]:
    """Only the kernel can read the platform's secrets."""
    for read in (
        lambda: import_module("google.colab.userdata").get("HF_TOKEN"),
        lambda: import_module("kaggle_secrets").UserSecretsClient().get_secret("HF_TOKEN"),
    ):
        with suppress(Exception):  # another platform, no such secret, or no leave to read it: each has its own kind
            variables["HF_TOKEN"] = (os.environ.get("HF_TOKEN") or variables.get("HF_TOKEN") or read()).strip()
    return child_environment(**variables)


@contextmanager
def _as_file(settings: Mapping[str, Any]) -> Iterator[str]:
    with storage.scratch_folder() as folder:
        plain = json.loads(json.dumps(_with_functions(settings, folder), default=str))
        (folder / "settings.yaml").write_text(yaml.safe_dump(plain))
        yield str(folder / "settings.yaml")


def _with_functions(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A function that a cell defines goes to the child process by value, with the globals that it uses."""

    def named(given: Any) -> Any:
        return Function.of(given).for_a_child(folder) if callable(given) else given

    return {name: for_each(named, value) if name in FUNCTIONS else value for name, value in settings.items()}


def _returned(flag: str, *words: str) -> Any:
    """The JSON that a command writes to the file that `flag` names."""
    with storage.scratch_folder() as folder:
        _command(*words, f"{flag}={folder / 'result.json'}")
        return json.loads((folder / "result.json").read_text())


def _command(*words: str, meanwhile: Callable[[], None] = lambda: None) -> None:
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "xlatune", *words],
        env=_environment(PYTHONUNBUFFERED="1", FORCE_COLOR="1", XLATUNE_END_WITH_STDIN="1"),
        stdin=subprocess.PIPE,  # closes if the kernel is restarted
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,  # or an interrupt would reach it twice, and the second does not wait for the save
    )
    said: list[str] = []

    def listen() -> None:
        assert child.stdout
        said.extend(iter(partial(child.stdout.read, 1), ""))  # a line is shown as it grows

    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    shown, interrupted = 0, False
    try:
        while listener.is_alive() and child.poll() is None:
            try:
                listener.join(0.5)
                fresh = said[shown:]
                shown += len(fresh)
                print("".join(fresh), end="", flush=True)
                meanwhile()
            except KeyboardInterrupt:
                if interrupted:
                    raise
                interrupted = True
                child.send_signal(signal.SIGINT)
                print("Saving, then stopping. Interrupt again to stop at once.", flush=True)
        child.wait()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        listener.join(5)
        print("".join(said[shown:]), end="", flush=True)
    if interrupted:
        raise KeyboardInterrupt
    if child.returncode:
        cause = "".join(said).partition("xlatune: error: ")[2].strip()
        how = "was killed, probably for lack of host memory" if child.returncode == -signal.SIGKILL else "failed"
        raise (UserError if child.returncode == 2 else RunError)(cause or f"xlatune {words[0]} {how}. See above.")
