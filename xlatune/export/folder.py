"""Write a plain Hugging Face folder, holding one tensor in memory at a time."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from upath import UPath

from xlatune.checkpoint.inputs import keep_off_inputs
from xlatune.checkpoint.ownership import Manifest
from xlatune.checkpoint.tensorfile import Promise, TensorFile, in_files, serialise
from xlatune.errors import UserError
from xlatune.export.assets.chat_template import say_what_it_holds, with_run_defaults
from xlatune.utils import storage
from xlatune.utils.console import say
from xlatune.utils.filenames import ADAPTER_CONFIG, CARD, MODEL_CONFIG, is_weights, kind_of

SHARD_BYTES = 5 * 10**9
_OF_MODEL = {"of_model": True}


@dataclass(frozen=True)
class Target:
    """A folder to write a model to, and what may become of the files that are there."""

    folder: UPath
    overwrite: bool = False
    flag: str = "overwrite_output_dir=true"  # how the user asks for that
    inputs: Sequence[UPath] = ()
    keeps_other_kind: bool = False  # a whole model beside an adapter, or the reverse
    is_this_model: bool = False  # a model there is the one being written, or an earlier state of it
    sets_aside: bool = False  # what is in the way, since a refusal would now cost a run's work
    is_scratch: bool = False  # in a `scratch_folder`, which explains a full disk. The user is not told of it

    def make_room(self, files: Mapping[str, bytes]) -> tuple[Manifest, list[str], list[str]]:
        """Changes nothing. Returns the names in the way of a model with these files, and those to set aside."""
        manifest, kind = Manifest(self.folder), ADAPTER_CONFIG if ADAPTER_CONFIG in files else MODEL_CONFIG
        names = manifest.in_the_way(files, kind, self.keeps_other_kind)
        changed = [one for one in names if kind_of(one) or one not in files or not manifest.holds(one, files[one])]
        keep_off_inputs(self.folder, changed, self.inputs)
        blocking = manifest.blocking(changed, self.overwrite)
        if blocking and not self.sets_aside:
            aside = manifest.saved_by_a_script(blocking, files, self.is_this_model)
            if refused := [name for name in blocking if name not in aside]:
                raise manifest.refusal(refused, self.flag)
        return manifest, names, blocking


def write_folder(
    target: Target, tensors: Mapping[str, Promise], files: Mapping[str, bytes], shard_bytes: int
) -> list[str]:
    """Returns the files' names."""
    folder, files = target.folder, dict(files)
    if ADAPTER_CONFIG in files:  # peft reads one file only
        shards = {"adapter_model.safetensors": list(tensors)}
    else:
        groups = list(in_files(tensors, lambda name: tensors[name].nbytes, shard_bytes))
        shards = {f"model-{number:05}-of-{len(groups):05}.safetensors": group for number, group in enumerate(groups, 1)}
        if len(groups) == 1:
            shards = {"model.safetensors": groups[0]}
        else:
            index = {
                "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
                "weight_map": {name: file for file, group in shards.items() for name in group},
            }
            files["model.safetensors.index.json"] = json.dumps(index, indent=2).encode()

    def write(place: UPath, file: str) -> dict[str, Any]:
        return storage.write_verified(place / file, serialise({name: tensors[name] for name in shards[file]}))

    with nullcontext() if target.is_scratch else storage.writing_to(folder):
        if not storage.is_local(folder):
            return _replace_model(target, files, {file: partial(write, folder, file) for file in shards})
        with _draft(folder) as draft:
            return _move_in(target, files, draft, {file: write(draft, file) for file in shards})


def save_into(target: Target, *objects: Any, facts: Mapping[str, Any] | None = None) -> list[str]:
    """Their own save_pretrained, which would overwrite and delete what it finds, writes to a draft on a disk."""
    with storage.writing_to(target.folder), _draft(target.folder) as draft:
        for saved in objects:
            saved.save_pretrained(draft.path)
        names = [path.path.removeprefix(f"{draft.path}/") for path in draft.rglob("*") if path.is_file()]
        weights = {name: storage.checksum(draft / name) for name in names if name.endswith(".safetensors")}
        files = {name: (draft / name).read_bytes() for name in names if name not in weights}
        files = with_run_defaults(files, facts) if facts else files
        say_what_it_holds(files)
        is_this_model = has_same_tensors(target.folder, read_folder(draft, list(weights))[1])
        return _move_in(replace(target, is_this_model=is_this_model), files, draft, weights)


def has_same_tensors(folder: UPath, tensors: Mapping[str, Promise]) -> bool:
    """Whether weights in the folder are these, however they were serialised. Tensors of one side alone do not count."""
    try:
        there = read_folder(folder, [path.name for path in storage.children(folder) if is_weights(path.name)])[1]
    except (UserError, KeyError, AttributeError, TypeError):
        return False
    pairs = ((there[key].make(), tensors[key]) for key in there.keys() & tensors.keys())
    alike = (torch.equal(one, other.make().to(one)) for one, other in pairs)
    return next(alike, False) and all(alike)


def read_folder(folder: UPath, names: list[str]) -> tuple[dict[str, bytes], dict[str, Promise]]:
    """The small files and the tensors, of the files that `write_folder` named."""
    files = {name: (folder / name).read_bytes() for name in names if not is_weights(name) and name != CARD}
    shards = [TensorFile(folder / name) for name in names if name.endswith(".safetensors")]
    return files, {key: tensor for shard in shards for key, tensor in shard.promises().items()}


@contextmanager
def _draft(folder: UPath) -> Iterator[UPath]:
    """On a disk, an earlier model stays until the new one is written and verified."""
    draft = folder / ".export.partial"
    storage.remove(draft)
    try:
        yield draft
    finally:
        storage.remove(draft)


def _move_in(target: Target, files: Mapping[str, bytes], draft: UPath, drafted: Mapping[str, Any]) -> list[str]:
    def move(name: str) -> dict[str, Any]:
        storage.move(draft / name, target.folder / name)
        return drafted[name]

    return _replace_model(target, files, {name: partial(move, name) for name in drafted})


def _replace_model(
    target: Target, files: Mapping[str, bytes], weights: Mapping[str, Callable[[], dict[str, Any]]]
) -> list[str]:
    """The config goes first and arrives last, so a folder that has one is whole."""
    folder, card = target.folder, {CARD: files[CARD]} if CARD in files else {}
    files = {name: content for name, content in files.items() if name != CARD}
    manifest, old, blocking = target.make_room(files)
    if not manifest.foreign(card):  # a README that someone else wrote or edited is left alone
        files = card | files
    for name in blocking:
        manifest.set_aside(name)
    if given_up := [name for name in old if name not in manifest.files and name not in blocking]:
        say(f"Replacing the model in {folder}, as asked: {', '.join(given_up)}.")
    elif any(map(is_weights, {*old} - {*blocking})) and not (target.is_this_model or target.sets_aside):
        say(f"Replacing the model that was saved in {folder} earlier.")
    kept = [name for name in files if not kind_of(name) and manifest.holds(name, files[name])]
    new = {name: content for name, content in files.items() if name not in kept}
    old = [name for name in old if name not in kept]
    manifest.record(dict.fromkeys([*old, *weights, *new], _OF_MODEL))
    for name in sorted(old, key=lambda name: name != kind_of(name)):
        storage.remove(folder / name)
    written = {name: _OF_MODEL | place() for name, place in weights.items()}
    for name in sorted(new, key=lambda name: name == kind_of(name)):
        written[name] = _OF_MODEL | storage.replace(folder / name, new[name])
    manifest.record(written, gone=old)
    return [*weights, *files]
