"""What scripts/tpu.sh checks before a TPU is billed: the settings, the bucket, the data and the estimate.

python -m xlatune.plan.preflight TYPE [run.yaml] [--setting value ...]    (in a folder like a worker's)
"""

import os
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Sequence
from dataclasses import replace

from xlatune.backends.xla.runtime import environment
from xlatune.config import RunConfig
from xlatune.config.parsing import SettingsParser, build_config
from xlatune.errors import UserError, first_line
from xlatune.plan.target import Target
from xlatune.utils import storage
from xlatune.utils.console import printable, quieten_libraries, say, warn

_PATIENCE = 120  # seconds for one call of gcloud


def check(tpu: str, words: Sequence[str]) -> None:
    config = build_config(SettingsParser("tpu.sh", "").read(words))
    if not config.output_dir.startswith("gs://"):
        raise UserError("run deletes the TPU, so output_dir must be a gs:// URL.")
    if not config.dataset_name:
        raise UserError("There is no data. Set dataset_name.")
    _check_writing(config.output_dir)
    data = [*_names(config.dataset_name), *_names(config.eval_dataset_name)]
    for name in (*data, config.model_name_or_path, config.adapter_name_or_path or ""):
        if name.startswith(("/", "~")):
            warn(f"{name} is checked as it is here. A new TPU has only the files that --copy sends.")
    readable = [_is_readable(name) for name in data if name.startswith("gs://")]
    _check_fit(config, tpu, all(readable))


def _names(value: str | Sequence[str] | dict[str, str | list[str]] | None) -> list[str]:
    if isinstance(value, dict):
        return [name for names in value.values() for name in _names(names)]
    return [value] if isinstance(value, str) else list(value or ())


def _gcloud(failure: str, *words: str) -> None:
    try:
        done = subprocess.run(
            ["gcloud", "storage", *words, "--quiet"], capture_output=True, text=True, timeout=_PATIENCE
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"{failure}: gcloud did not answer in {_PATIENCE} s.") from None
    if done.returncode:
        raise UserError(f"{failure}:\n{done.stderr.strip()[-600:]}")


def _check_writing(folder: str) -> None:
    probe = f"{folder.rstrip('/')}/.{uuid.uuid4().hex}.probe"
    with tempfile.NamedTemporaryFile() as file:
        _gcloud(f"Cannot write to {folder}", "cp", file.name, probe)
    _gcloud(f"Cannot delete in {folder}", "rm", probe)


def _is_readable(url: str) -> bool:
    """By Python, whose credentials are not gcloud's."""
    _gcloud(f"Cannot find {url}", "ls", url)
    try:
        bucket = storage.locate(url)
        return bool(bucket.fs.glob(bucket.path) or bucket.fs.ls(bucket.path))
    except Exception as error:  # each client library raises kinds of its own
        warn(
            f"{url} is there, but its records are not checked ({first_line(error)}). "
            "That needs xlatune[gcs] and `gcloud auth application-default login`."
        )
        return False


def _check_fit(config: RunConfig, tpu: str, reads_data: bool) -> None:
    try:
        target = Target.named(tpu)
    except UserError:
        target = None
    environment.prepare(None, None)
    environment.hide_torch_xla()
    from xlatune.plan.planning import plan
    from xlatune.plan.text import as_text

    has_length = reads_data or config.max_length is not None
    if target is None or not has_length or config.backend not in ("auto", "xla") or config.xla_strategy == "classic":
        from xlatune.distributed.mesh import Mesh
        from xlatune.training.inputs import RunInputs
        from xlatune.training.setup import Placement, set_up

        set_up(config, Placement(Mesh(1, 1)), RunInputs(), reads_data=reads_data)
        say("There is no estimate of memory for this kind of run.")
        return
    report = plan(replace(config, backend="xla"), target, compiles=False, reads_data=reads_data)
    print(as_text(report), file=sys.stderr)
    if not report["fits"]:
        raise UserError(f"By estimate the run does not fit {target}.")


if __name__ == "__main__":
    quieten_libraries()
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    try:
        check(sys.argv[1], sys.argv[2:])
    except UserError as refusal:
        print(f"xlatune: error: {printable(str(refusal))}", file=sys.stderr)
        sys.exit(refusal.exit_status)
