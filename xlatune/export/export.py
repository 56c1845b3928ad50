"""From a checkpoint or a finished run to a folder that loads without xlatune."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from upath import UPath

from xlatune.checkpoint import digests
from xlatune.checkpoint.format import INDEX, MODEL_FILES
from xlatune.checkpoint.inputs import folder_of_model
from xlatune.checkpoint.lock import exporting_to
from xlatune.checkpoint.moved_inputs import run_of_model
from xlatune.checkpoint.ownership import Manifest, write_own
from xlatune.checkpoint.record import read_run
from xlatune.data.chat_template.defaults import Defaults
from xlatune.errors import UserError
from xlatune.export import hub
from xlatune.export.assets.chat_template import defaults_in, say_what_it_holds, what_it_holds, with_run_defaults
from xlatune.export.base_model import check_is_as_it_says, found_again, rebased
from xlatune.export.card import model_card
from xlatune.export.folder import SHARD_BYTES, Target, has_same_tensors, write_folder
from xlatune.export.local_paths import hub_name
from xlatune.export.merge import merged
from xlatune.export.result import if_there, write_result
from xlatune.export.trained import Trained, open_trained
from xlatune.export.vllm import why_not_served
from xlatune.model.loading.files import ModelFiles, files_of, lasting_name
from xlatune.utils import storage
from xlatune.utils.console import say
from xlatune.utils.filenames import ADAPTER_CONFIG, CARD, holds_model, is_weights
from xlatune.utils.resources import check_disk


def write_trained(
    trained: Trained,
    target: Target,
    dtype: str | None = None,
    shard_bytes: int = SHARD_BYTES,
    trust_remote_code: bool = False,
    repository: str | None = None,
    wide_vectors: bool = False,
) -> dict[str, Any]:
    """Returns what a run records of its result, with the names of the files under `model_files`."""
    folder, result = target.folder, write_result(trained, dtype, trust_remote_code, wide_vectors)
    with storage.reading_from(folder):
        if not target.overwrite and not target.sets_aside:  # save_pretrained may have written them by either name
            is_this_model = any(has_same_tensors(folder, tensors) for tensors in (result.tensors, trained.weights))
            target = replace(target, is_this_model=is_this_model)
        target.make_room(result.files)  # so that a refusal comes before the work
    # A model that a script has changed since its run is no longer what a card would say.
    card = {}
    if "step" in trained.facts:
        card[CARD] = model_card(trained.facts, trained.is_adapter, result.base, repository, result.files).encode()
    if storage.is_local(folder):
        needed = sum(tensor.nbytes for tensor in result.tensors.values())
        other = "set TMPDIR to a larger disk" if target.is_scratch else "choose another output_dir"
        check_disk(folder.path, needed, "The model takes", f"Free some space, or {other}.")
    names = write_folder(target, result.tensors, result.files | card, shard_bytes)
    if not target.is_scratch:
        say_what_it_holds(result.files)
    if trained.is_adapter and result.base and not (target.is_scratch or result.base.head):
        adapter = json.loads(result.files[ADAPTER_CONFIG])
        why = why_not_served(adapter, result.tensors, result.base.raw_config())
        if not why and what_it_holds(result.files) and defaults_in(result.files) != _defaults_of(result.base):
            why = "it takes the chat template from the base model, which lacks these defaults"
        if why:
            say(f"vLLM cannot serve this adapter as it is, since {why}. For vLLM, use `xlatune export --merge`.")
    return {"model_files": names, "buffers": list(trained.buffers)} | result.facts


def _defaults_of(base: ModelFiles) -> Defaults:
    names = ("chat_template.jinja", "tokenizer_config.json")
    return defaults_in({name: content for name in names if (content := base.read(name))})


def push_result(output: UPath, repository: str, commit_message: str | None = None) -> None:
    """Of a finished run. Its card was written before the repository was known, so its snippet is made to name it."""
    run = read_run(output) or {}
    with storage.reading_from(output):
        names = [name for name in run["model_files"] if (output / name).exists()]
        stored = {name: (output / name).read_bytes() for name in names if not is_weights(name)}
        edited = Manifest(output).foreign(stored)
    files = with_run_defaults(stored, run)  # which a stored result may lack
    names = [name for name in names if name in files or is_weights(name)]
    files |= {name: stored[name] for name in edited}
    if CARD in stored and CARD not in edited:
        base = if_there(files_of(run["base_model"], run["settings"].get("model_revision"), False))
        facts = run | {"step": run["exported_step"]}
        files[CARD] = model_card(facts, ADAPTER_CONFIG in names, base, repository, files).encode()
    write_own(output, files, of_model=True)
    say_what_it_holds(files)
    hub.push(output, names, repository, commit_message, hub_name(run))


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of `xlatune export` that every format has."""

    merge: bool = False
    dtype: str | None = None
    max_shard_size: str = "5GB"
    model_name_or_path: str | None = None
    trust_remote_code: bool = False
    overwrite_output_dir: bool = False
    push_to_hub: bool = False
    hub_model_id: str | None = None
    hub_private_repo: bool = True

    def __post_init__(self) -> None:
        if self.hub_model_id and not self.push_to_hub:
            raise UserError("hub_model_id would have no effect: push_to_hub is not set.")

    def on_its_base(self, trained: Trained, source: UPath) -> Trained:
        if self.model_name_or_path:
            return rebased(trained, lasting_name(os.path.expanduser(self.model_name_or_path)))
        return found_again(trained, source, self.trust_remote_code)

    def check_base_is_there(self, trained: Trained) -> None:
        base = trained.facts["base_model"]
        if not self.model_name_or_path and os.path.isabs(base) and not os.path.isdir(base):
            raise UserError(f"The run's base model is no longer in {base}. Give its place as --model_name_or_path.")

    def open_repository(self, folder: UPath) -> str | None:
        return hub.open_repository(self.hub_model_id, folder, self.hub_private_repo) if self.push_to_hub else None


def export(source: str, output_dir: str, is_scratch: bool = False, wide_vectors: bool = False, **flags: Any) -> None:
    """`flags` are those of `Options`. Nothing is said of a scratch folder. `write_result` explains `wide_vectors`."""
    options, source = Options(**flags), source if is_scratch else run_of_model(source)
    origin, folder, shard_bytes = storage.locate(source), storage.locate(output_dir), _bytes_in(options.max_shard_size)
    with storage.reading_from(origin):
        recorded = open_trained(origin)
    trained = options.on_its_base(recorded, origin)
    merges, trusts = options.merge and trained.is_adapter, options.trust_remote_code
    if merges:
        options.check_base_is_there(trained)
    if not is_scratch:
        check_is_as_it_says(trained)
    bases = [recorded.facts["base_model"], trained.facts["base_model"]]
    with storage.reading_from(folder):
        inputs = check_destination(folder, bases, trained.facts["settings"].get("model_revision"))
    with nullcontext() if is_scratch else exporting_to(folder):
        with storage.reading_from(folder):
            if holds_model(folder) and not options.overwrite_output_dir:
                raise UserError(
                    f"{folder} already holds a model. Choose another output_dir, or add --overwrite_output_dir."
                )
        repository = options.open_repository(folder)
        trained = merged(trained, trusts) if merges else trained
        target = Target(folder, options.overwrite_output_dir, "--overwrite_output_dir", inputs, is_scratch=is_scratch)
        written = write_trained(trained, target, options.dtype, shard_bytes, trusts, repository, wide_vectors)
        if not is_scratch:
            digests.pass_on(origin, recorded.facts, folder)
            kind = "adapter" if trained.is_adapter else "model"
            say(f"Exported the {kind} of step {trained.facts['step']} to {folder}.")
        if repository:
            hub.push(folder, written["model_files"], repository, base=hub_name(trained.facts))


def check_destination(
    folder: UPath, bases: Iterable[str | None], revision: str | None, is_own_run: bool = False
) -> list[UPath]:
    """Returns the base model's files, which may be links into the folder."""
    models = [found for base in bases if base and (found := folder_of_model(base, revision))]
    real = storage.locate(os.path.realpath(folder.path)) if storage.is_local(folder) else folder
    is_checkpoint = (folder / INDEX).exists() or (real.name == MODEL_FILES and (real.parent / INDEX).exists())
    if is_checkpoint or (read_run(folder) and not is_own_run) or any(storage.is_same(folder, one) for one in models):
        raise UserError(f"{folder} is a checkpoint, a run's own folder or the base model. Export into a new one.")
    return [path for model in models for path in storage.children(model)]


def _bytes_in(size: str) -> int:
    """huggingface_hub refuses 2GiB and 500M. datasets and accelerate read 5gb as gigabits."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", size.upper())
    if match is None:
        raise UserError(f"max_shard_size must be a size such as 500MB or 5GB, not {size!r}.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))
