"""From a checkpoint or a finished run to a GGUF file and a Modelfile."""

import json
import math
import shutil
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from xlatune.errors import UserError
from xlatune.export import hub
from xlatune.export.exporting import Options, check_destination, export
from xlatune.export.gguf import BITS, tokens
from xlatune.export.gguf.adapter import check_adapter, with_plain_scale
from xlatune.export.gguf.llama_cpp import LlamaCpp
from xlatune.export.gguf.modelfile import MODELFILE, modelfile
from xlatune.export.gguf.output import Output, gguf_card
from xlatune.export.side_files import side_files
from xlatune.export.trained import Trained, open_trained
from xlatune.model.empty import empty_model
from xlatune.model.hub import ModelFiles, files_of
from xlatune.utils import storage
from xlatune.utils.console import say, warn
from xlatune.utils.filenames import ADAPTER_CONFIG, GENERATION, MODEL_CONFIG
from xlatune.utils.resources import check_disk, size_text

_BASE_FILE = "base.gguf"  # which an adapter's Modelfile expects beside it


def export_gguf(source: str, output_dir: str, gguf: str, *, gguf_adapter: bool = False, **flags: Any) -> None:
    """`flags` are those of `Options`. `dtype` and `max_shard_size` are for the folder that llama.cpp converts."""
    options = Options(**flags)
    dtype, model_name_or_path, trust_remote_code = options.dtype, options.model_name_or_path, options.trust_remote_code
    origin, folder, quantises = storage.locate(source), storage.locate(output_dir), gguf == "q4_k_m"
    if gguf_adapter and (options.merge or quantises):
        raise UserError("A GGUF adapter is not merged, and is in f16, bf16 or q8_0. Or leave out --gguf_adapter.")
    with storage.reading_from(origin):
        trained = open_trained(origin)
    facts, revision = trained.facts, trained.facts["settings"].get("model_revision")
    if gguf_adapter and not trained.is_adapter:
        raise UserError(f"{origin} holds a whole model, and no adapter. Leave out --gguf_adapter.")
    if gguf_adapter:
        check_adapter(json.loads(trained.files[ADAPTER_CONFIG]), [*trained.weights, *trained.buffers])
    with storage.reading_from(folder):
        inputs = check_destination(folder, [facts["base_model"], model_name_or_path], revision)
    output = Output(
        folder, f"{'adapter' if gguf_adapter else 'model'}-{gguf}.gguf", options.overwrite_output_dir, inputs
    )
    output.check()
    if trained.is_adapter:
        options.check_base_is_there(trained)
    base = files_of(model_name_or_path or facts["base_model"], revision, trust_remote_code)
    count = _weight_count(trained, base, gguf_adapter)
    _check_room(count, dtype or facts["dtype"], gguf, output)
    repository = options.open_repository(folder)
    llama_cpp = LlamaCpp(quantises)

    with tempfile.TemporaryDirectory(prefix="xlatune-gguf-") as name:
        scratch = Path(name)
        small, model, file = scratch / "small", scratch / "model", scratch / output.name
        tokenizer = _write_small_files(trained, base, small)
        prepare = partial(_prepare, tokenizer=tokenizer, trust_remote_code=trust_remote_code)
        prepare(small)
        llama_cpp.check(small, scratch)
        stops = tokens.stop_tokens(tokenizer, trained.files.get(GENERATION) or (small / MODEL_CONFIG).read_bytes())
        weights = (_BASE_FILE, output.name) if gguf_adapter else (output.name, None)
        text = modelfile(tokenizer, stops, *weights)

        merges = trained.is_adapter and not gguf_adapter
        say(f"{'Merging the adapter into' if merges else 'Writing'} a temporary folder, for llama.cpp to convert.")
        export(
            source,
            str(model),
            is_scratch=True,
            merge=merges,
            dtype=dtype,
            max_shard_size=options.max_shard_size,
            model_name_or_path=model_name_or_path,
            trust_remote_code=trust_remote_code,
        )
        card = gguf_card(model, output.name, _BASE_FILE if gguf_adapter else None)
        # The quantiser starts from 16 bits.
        first = gguf if not quantises else "bf16" if (dtype or facts["dtype"]) == "bfloat16" else "f16"
        converted = scratch / f"{first}.gguf" if quantises else file
        say(f"Converting to {first}.")
        if gguf_adapter:
            with_plain_scale(model)
            llama_cpp.convert_adapter(model, small, file, gguf)
            _say_what_the_base_gives(base, tokenizer, stops)
        else:
            prepare(model)
            llama_cpp.convert(model, converted, first, folder.name, tokens.gguf_keys(tokenizer, stops))
        _say_what_is_left_out(facts, None if gguf_adapter else model)
        shutil.rmtree(model)
        if quantises:
            say(f"Quantising to {gguf}.")
            llama_cpp.quantise(converted, file, gguf)
            converted.unlink()
        size, written = file.stat().st_size, output.write(file, text, card)
    say(f"Exported step {facts['step']} to {folder / output.name} ({size_text(size)}), with a {MODELFILE} for Ollama.")
    if repository:
        hub.push(folder, written, repository)


def _weight_count(trained: Trained, base: ModelFiles, as_adapter: bool) -> int:
    if trained.is_adapter and not as_adapter:
        return sum(weight.numel() for weight in empty_model(base, torch.bfloat16).parameters())
    return sum(math.prod(tensor.shape) for tensor in trained.weights.values())


def _check_room(count: int, dtype: str, kind: str, output: Output) -> None:
    """Each file is removed once the next is made, so two exist at a time."""
    scratch, final = tempfile.gettempdir(), int(count * BITS[kind] / 8)
    needed = count * getattr(torch, dtype).itemsize + (2 * count if kind == "q4_k_m" else final)
    check_disk(scratch, needed, "The conversion takes about", "Free some space, or set TMPDIR to a larger disk.")
    if storage.is_local(output.folder):
        cure = "Free some space, or choose another output_dir."
        check_disk(output.folder.path, final, "The GGUF file takes about", cure)


def _write_small_files(trained: Trained, base: ModelFiles, folder: Path) -> Any:
    """The config and the tokenizer's files of the model to be, with no weights. Returns its tokenizer."""
    files = dict(trained.files)
    with suppress(UserError):  # a whole model can do without its base
        files = side_files(base, files, None if trained.is_adapter else trained.facts["dtype"])
    if files.pop(ADAPTER_CONFIG, None):
        base.config()
        files[MODEL_CONFIG] = json.dumps(base.raw_config()).encode()
    for name, content in files.items():
        storage.write(storage.locate(str(folder / name)), [content])
    tokenizer = files_of(str(folder), None, base.trust_remote_code).tokenizer()
    config = json.loads(files[MODEL_CONFIG])
    text = config.get("text_config") or config
    if text.get("vocab_size", math.inf) < len(tokenizer):  # the merge makes room for new tokens
        text["vocab_size"] = len(tokenizer)
        (folder / MODEL_CONFIG).write_text(json.dumps(config))
    return tokenizer


def _prepare(folder: Path, tokenizer: Any, trust_remote_code: bool) -> None:
    if (folder / "tokenizer.model").exists():
        tokens.list_added_tokens(tokenizer, folder)
    if not trust_remote_code:  # for some models the converter runs the folder's code unasked
        for path in folder.glob("*.py"):
            path.unlink()


def _say_what_is_left_out(facts: dict[str, Any], model: Path | None) -> None:
    if any(map(facts["settings"].get, ("train_projector", "train_vision_tower"))):
        warn(
            "The GGUF file lacks what the vision tower and the projector learned. Export with --merge too, and make "
            "their file from that with llama.cpp's convert_hf_to_gguf.py --mmproj."
        )
    elif model and {"vision_config", "audio_config"} & json.loads((model / MODEL_CONFIG).read_bytes()).keys():
        say(
            "The GGUF file holds the language model alone. The run left the vision and audio towers as they were, so "
            "give llama.cpp the base model's own file of them as --mmproj."
        )


def _say_what_the_base_gives(base: ModelFiles, tokenizer: Any, stops: list[int]) -> None:
    say(f"For Ollama, put a GGUF file of {base.name} beside the adapter as {_BASE_FILE}, or change the FROM line.")
    own = base.tokenizer()
    known = tokens.stop_tokens(own, base.generation_config(base.config()).to_json_string().encode())
    if own.chat_template != tokenizer.chat_template or set(stops) - set(known):
        warn(
            "The run changed the chat template or the stop tokens, and llama.cpp takes both from the base's file. "
            "Give it the run's template as --chat-template-file, or leave out --gguf_adapter."
        )
