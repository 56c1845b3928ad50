"""What the step's check finds when nothing is wrong, and how long it takes.

python -m benchmarks.step_check BACKEND DTYPE MODEL ... [--SETTING=VALUE ...]

A model is a name on the hub, a folder, or a family of `benchmarks.models`, for which no weight is needed.
"""

import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks import models
from benchmarks.children import print_table
from xlatune import SFTConfig
from xlatune.training.launch import run_task


def measured(backend, config, name):
    from xlatune.backends.contract import Job
    from xlatune.data.collate import BatchShape
    from xlatune.model.loading.files import ModelFiles
    from xlatune.model.meta_model import MetaModel
    from xlatune.objectives.sft import SFT
    from xlatune.training.step_check.trial import CannotCheck, Trial

    files = ModelFiles(config, config_only=True)
    files.has_vision = config.train_vision_tower
    meta_model = MetaModel(config, files, backend.dtype, four_bit_layer=backend.four_bit_layer)
    backend.arrange(meta_model, config)
    job, started = Job(config, meta_model, SFT(), BatchShape(512, 512, 512, 1), None), time.perf_counter()
    try:
        errors, fault = Trial(backend, job).outcome(config)
    except CannotCheck as error:
        return [name, "", "", "", "", f"not checked: {error}"]
    return [name, *(f"{error:.2g}" for error in errors), f"{time.perf_counter() - started:.0f}", fault or "agrees"]


def row(backend, dtype, settings, name):
    with tempfile.TemporaryDirectory() as folder:
        if name in models.FAMILIES:
            Path(folder, "config.json").write_text(json.dumps(models.FAMILIES[name][0]))
        given = {"model_name_or_path": folder if name in models.FAMILIES else name, "use_peft": True} | settings
        config = SFTConfig(output_dir="unused", backend=backend, dtype=dtype, max_length=512, **given)
        return run_task(config, partial(measured, name=name))


def main(backend, dtype, *words):
    flags = [word.removeprefix("--").split("=") for word in words if word.startswith("--")]
    each = partial(row, backend, dtype, {name: json.loads(value) for name, value in flags})
    header = ["model", "loss", "gradient", "token", "seconds", "verdict"]
    print_table(header, map(each, [word for word in words if not word.startswith("--")]))


if __name__ == "__main__":
    main(*sys.argv[1:])
