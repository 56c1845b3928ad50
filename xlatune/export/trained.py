"""What a run has trained, read from a checkpoint or from its result."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from upath import UPath

from xlatune.checkpoint import retention
from xlatune.checkpoint.folds import check_is_one_model
from xlatune.checkpoint.format import INDEX, Checkpoint
from xlatune.checkpoint.record import read_run
from xlatune.checkpoint.resume import newest_sound, sound
from xlatune.checkpoint.tensorfile import Promise
from xlatune.distributed.process_group import ProcessGroup
from xlatune.errors import UserError
from xlatune.export.assets.chat_template import without_defaults
from xlatune.export.folder import read_folder
from xlatune.model.loading.pretrained import PretrainedTensors
from xlatune.utils.filenames import ADAPTER_CONFIG, holds_model


@dataclass(frozen=True)
class Trained:
    facts: dict[str, Any]  # a checkpoint's index, or run.json
    files: Mapping[str, bytes]  # with plain templates: publishing gives them the run's defaults
    weights: Mapping[str, Promise]  # under the names of the model that was trained, unless `is_published`
    buffers: Mapping[str, Promise]
    is_published: bool = False  # a whole model that is in its publisher's form already
    untouched: frozenset[str] = frozenset()  # weights that are known to be the base model's own

    @property
    def is_adapter(self) -> bool:
        return ADAPTER_CONFIG in self.files

    def reader(self, model: Any) -> PretrainedTensors:
        """Of a whole model's tensors, by the names that `model` has for them."""
        tensors = {**self.weights, **self.buffers}
        return PretrainedTensors.published({key: tensor.make for key, tensor in tensors.items()}, model)


def from_checkpoint(checkpoint: Checkpoint) -> Trained:
    def promises(group: str) -> dict[str, Promise]:
        saved = {key: checkpoint[name] for name in checkpoint.names(group) for key in (name, *aliases.get(name, ()))}
        return {key: Promise(tensor.shape, tensor.dtype, tensor.whole) for key, tensor in saved.items()}

    aliases = checkpoint.index["aliases"]
    return Trained(checkpoint.index, checkpoint.model_files(), promises("weights"), promises("buffers"))


def open_trained(source: UPath) -> Trained:
    """A checkpoint; or of a run's folder, its result, or its latest checkpoint while it has none."""
    run = read_run(source)
    if run and run.get("finished") and holds_model(source):
        files, tensors = read_folder(source, run["model_files"])
        if renamed := run.get("as_trained"):
            files[ADAPTER_CONFIG] = renamed["adapter_config"].encode()
            tensors = {renamed["keys"].get(key, key): tensor for key, tensor in tensors.items()}
        buffers = {name: tensors.pop(name) for name in run["buffers"]}
        return Trained(
            run | {"step": run["exported_step"]}, without_defaults(files), tensors, buffers, run.get("published", False)
        )
    if (source / INDEX).exists():
        return from_checkpoint(sound(source, ProcessGroup()))
    if retention.entries(source):
        return from_checkpoint(newest_sound(source, ProcessGroup())[0])
    check_is_one_model(source)
    what = "holds a model, but no record of its run" if holds_model(source) else "holds no run and no whole checkpoint"
    raise UserError(f"{source} {what}. Give the output_dir of a run, or one of its checkpoint folders.")
