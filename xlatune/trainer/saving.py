"""`trainer.save_model`: the model and the tokenizer as they are now, into a folder that may hold other things."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from upath import UPath

from xlatune.checkpoint import export, storage
from xlatune.checkpoint.folder import Target, save_into
from xlatune.checkpoint.names import ADAPTER_CONFIG, MODEL_CONFIG
from xlatune.checkpoint.ownership import write_own
from xlatune.config import SFTConfig
from xlatune.console import say, warn
from xlatune.errors import UserError
from xlatune.trainer.held import Held


def save(held: Held, config: SFTConfig, tokenizer: Any, folder: UPath, overwrite: bool) -> None:
    is_result = held.finished and held.is_on_disk
    trained = export.open_trained(storage.locate(held.output_dir())) if is_result else None
    is_own_run = storage.is_same(folder, storage.locate((held.finished or config).output_dir))
    if trained and is_own_run:
        write_own(folder, _files_of(tokenizer), of_model=True, overwrite=overwrite)
        return
    if not (trained or storage.is_local(folder)):
        raise UserError("Only a run's own result can be saved to a URL. Save this model to a folder.")
    model = None if trained else held.model(config)
    is_adapter = trained.is_adapter if trained else held.has_adapter
    with storage.reading_from(folder):
        bases = config.model_name_or_path, config.adapter_name_or_path
        inputs = export.check_destination(folder, bases, config.model_revision, is_own_run)
        has_other_kind = (folder / (MODEL_CONFIG if is_adapter else ADAPTER_CONFIG)).exists()
    if has_other_kind and not overwrite:
        if is_adapter:
            raise UserError(
                f"{folder} holds a whole model, and this is an adapter. Choose another folder, or pass "
                "overwrite=True to replace that model."
            )
        warn(f"{folder} holds an adapter too, which transformers will load. A folder of its own is safer.")
    target = Target(folder, overwrite, "overwrite=True", inputs, keeps_other_kind=not overwrite)
    if trained:
        export.write_trained(replace(trained, files={**trained.files, **_files_of(tokenizer)}), target)
    else:
        save_into(target, model, tokenizer)
    say(f"Saved the {'adapter' if is_adapter else 'model'} to {folder}.")


def _files_of(tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as name:
        tokenizer.save_pretrained(name)
        return {str(path.relative_to(name)): path.read_bytes() for path in Path(name).rglob("*") if path.is_file()}
