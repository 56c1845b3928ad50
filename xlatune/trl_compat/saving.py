"""`trainer.save_model`: the model and the tokenizer as they are now, into a folder that may hold other things."""

import copy
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from torch import Tensor
from upath import UPath

from xlatune.checkpoint import digests
from xlatune.checkpoint.lock import exporting_to
from xlatune.checkpoint.model_files import config_file
from xlatune.checkpoint.ownership import write_own
from xlatune.checkpoint.tensorfile import Promise
from xlatune.config import RunConfig
from xlatune.data.task import REWARD, Task
from xlatune.errors import UserError
from xlatune.export import export
from xlatune.export.assets.chat_template import with_run_defaults
from xlatune.export.assets.names import is_of_processor
from xlatune.export.folder import Target, save_into
from xlatune.export.result import small_files
from xlatune.export.trained import Trained, open_trained
from xlatune.model.loading.files import ModelFiles, lasting_name
from xlatune.model.lora.initial_adapter import InitialAdapter
from xlatune.patches import transformers_private
from xlatune.trl_compat import outcome, rounds
from xlatune.trl_compat.model_sync.loaded import bare
from xlatune.trl_compat.model_sync.user_model import UserModel
from xlatune.utils import storage
from xlatune.utils.console import say
from xlatune.utils.filenames import ADAPTER_CONFIG, GENERATION, MODEL_CONFIG, TASK, is_side_file, kind_of


def save(
    user_model: UserModel,
    config: RunConfig,
    tokenizer: Any,
    folder: UPath,
    overwrite: bool,
    repository: str | None = None,
) -> list[str]:
    """Returns the names of the files. `repository` is where they will be pushed, for the card."""
    last = user_model.last
    is_own_run = storage.is_same(folder, storage.locate(rounds.result_of((last or config).output_dir)))
    is_first_run = storage.is_same(folder, storage.locate(config.output_dir)) and user_model.has_run_in(
        config.output_dir
    )
    run = outcome.facts_of(last.output_dir) if last else {}
    trained: Trained | None
    if last and user_model.is_on_disk:
        trained = open_trained(storage.locate(user_model.output_dir()))
        trained = trained if user_model.is_displaced else _with_tokenizer(trained, tokenizer, config)
        if is_own_run and not user_model.stopped:
            files = trained.files if trained.is_published else small_files(trained.files, ModelFiles(config), "")
            files = with_run_defaults({name: files[name] for name in files if not kind_of(name)}, trained.facts)
            write_own(folder, files, True, overwrite)
            return list(files)
    else:
        trained = _as_it_is(user_model.model(config), tokenizer, config, run)
    if not (trained or storage.is_local(folder)):
        raise UserError("A model in 4 bits cannot be saved to a URL. Save it to a folder.")
    is_adapter = bool(trained and trained.is_adapter)
    with storage.reading_from(folder):
        bases = config.model_name_or_path, config.adapter_name_or_path
        inputs = export.check_destination(folder, bases, config.model_revision, is_own_run or is_first_run)
    with nullcontext() if is_own_run or is_first_run else exporting_to(folder):
        if not overwrite:
            _check_kind(folder, is_adapter)
        if is_first_run and not is_own_run:
            rounds.keep_first_result(folder)
        target = Target(folder, overwrite, "overwrite=True", inputs, keeps_other_kind=not overwrite)
        if trained:
            options = {"trust_remote_code": config.trust_remote_code, "repository": repository}
            names = export.write_trained(trained, target, **options)["model_files"]  # type: ignore[arg-type]
        else:
            names = save_into(target, user_model.loaded, tokenizer, facts=run)
        if last and not (is_own_run or is_first_run):
            digests.pass_on(storage.locate(last.output_dir), run, folder)
    step = f" of step {trained.facts['step']}" if trained and "step" in trained.facts else ""
    untrained = "" if last else " This trainer has not trained it."
    say(f"Saved the {'adapter' if is_adapter else 'model'}{step} to {folder}.{untrained}")
    return names


def _check_kind(folder: UPath, is_adapter: bool) -> None:
    """Of a folder with both, transformers loads the whole model and adds the adapter, which it may hold already."""
    with storage.reading_from(folder):
        has_other_kind = (folder / (MODEL_CONFIG if is_adapter else ADAPTER_CONFIG)).exists()
    if has_other_kind:
        there, this = ("a whole model", "an adapter") if is_adapter else ("an adapter", "a whole model")
        raise UserError(
            f"{folder} holds {there}, and this is {this}. Choose another folder, or pass overwrite=True to replace it."
        )


def _with_tokenizer(trained: Trained, tokenizer: Any, config: RunConfig) -> Trained:
    """The script may have changed it since the run."""
    saved = {name: content for name, content in trained.files.items() if kind_of(name) or name in (GENERATION, TASK)}
    saved |= _files_of(tokenizer)
    if trained.facts.get("sees"):  # the run may have changed the images' size
        saved = {name: content for name, content in saved.items() if not is_of_processor(name)}
        saved |= {name: content for name, content in trained.files.items() if is_of_processor(name)}
    if not trained.is_published:
        return replace(trained, files=saved)
    files = small_files(saved, ModelFiles(config), trained.facts["dtype"])
    own = {name: content for name, content in trained.files.items() if not is_side_file(name)}
    return replace(trained, files=own | files | {MODEL_CONFIG: trained.files[MODEL_CONFIG]})


def _as_it_is(model: Any, tokenizer: Any, config: RunConfig, run: dict[str, Any]) -> Trained | None:
    """None for a whole model in 4 bits, which only transformers can write. `run` is the last one's record."""
    base, files = bare(model), _files_of(tokenizer)
    dtype = str(base.dtype).removeprefix("torch.")
    facts = {"base_model": lasting_name(config.model_name_or_path), "settings": vars(config), "dtype": dtype}
    facts |= {name: run[name] for name in ("prompting", "has_chats") if name in run}
    if config.has_head:
        task = Task.of_run(run) or replace(REWARD, pad_token_id=tokenizer.pad_token_id)
        facts["reading"], files[TASK] = {"task": asdict(task)}, task.as_file()
    if getattr(model, "peft_config", None):
        with storage.scratch_folder() as folder:
            model.save_pretrained(str(folder))  # peft knows which frozen layers it must carry
            tensors = InitialAdapter.load(str(folder)).tensors
            files[ADAPTER_CONFIG] = (folder / ADAPTER_CONFIG).read_bytes()
    elif getattr(base.config, "quantization_config", None):
        return None
    else:
        tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
        tensors = {name: tensor for name, tensor in model.state_dict().items() if name not in tied}
        files[MODEL_CONFIG] = config_file(model)
    if not config.has_head:
        generation = copy.deepcopy(base.generation_config)
        transformers_private.keep_apart_from_model_config(generation)
        files[GENERATION] = generation.to_json_string().encode()
    promises = {name: Promise(tuple(t.shape), t.dtype, partial(Tensor.cpu, t)) for name, t in tensors.items()}
    return Trained(facts, files, promises, {})


def _files_of(tokenizer: Any) -> dict[str, bytes]:
    with storage.scratch_folder() as folder:
        tokenizer.save_pretrained(str(folder))
        return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
