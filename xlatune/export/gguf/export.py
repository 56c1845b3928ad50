"""From a checkpoint or a finished run to a GGUF file and a Modelfile."""

import json
import math
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from xlatune.checkpoint.lock import exporting_to
from xlatune.checkpoint.moved_inputs import run_of_model
from xlatune.data.task import Task
from xlatune.errors import UserError
from xlatune.export import hub
from xlatune.export.assets.files import side_files
from xlatune.export.base_model import check_is_as_it_says
from xlatune.export.export import Options, check_destination, export
from xlatune.export.gguf import BITS, architectures, tokens
from xlatune.export.gguf.adapter import check_adapter, rescale
from xlatune.export.gguf.card import ADAPTER_TEMPLATE, Usage, adapter_usage, gguf_card, model_usage
from xlatune.export.gguf.llama_cpp import LlamaCpp
from xlatune.export.gguf.modelfile import MODELFILE, modelfile
from xlatune.export.gguf.output import Output
from xlatune.export.gguf.prompt import llama_cpp_template, set_template
from xlatune.export.gguf.scratch import scratch_folder
from xlatune.export.trained import Trained, open_trained
from xlatune.model.loading.empty import empty_model
from xlatune.model.loading.files import ModelFiles, files_of
from xlatune.utils import storage
from xlatune.utils.console import say, warn
from xlatune.utils.filenames import ADAPTER_CONFIG, GENERATION, MODEL_CONFIG
from xlatune.utils.resources import check_disk, size_text

_SIXTEEN_BITS = {"f16": "float16", "bf16": "bfloat16"}
_TEMPLATE_KEY = "tokenizer.chat_template"


def export_gguf(source: str, output_dir: str, gguf: str, *, gguf_adapter: bool = False, **flags: Any) -> None:
    """`flags` are those of `Options`."""
    options, source = Options(**flags), run_of_model(source)
    origin, folder, quantises = storage.locate(source), storage.locate(output_dir), gguf == "q4_k_m"
    if gguf_adapter and (options.merge or quantises):
        raise UserError("A GGUF adapter is not merged, and is in f16, bf16 or q8_0. Or leave out --gguf_adapter.")
    with storage.reading_from(origin):
        recorded = open_trained(origin)
    trained = options.on_its_base(recorded, origin)
    check_is_as_it_says(trained)
    if Task.of_head(trained.facts):
        raise UserError("A GGUF file has no place for this head. Export with --merge, or train with head=label_tokens.")
    facts, revision = trained.facts, trained.facts["settings"].get("model_revision")
    if gguf_adapter and not trained.is_adapter:
        raise UserError(f"{origin} holds a whole model, and no adapter. Leave out --gguf_adapter.")
    if gguf_adapter:
        check_adapter(json.loads(trained.files[ADAPTER_CONFIG]), [*trained.weights, *trained.buffers])
    with storage.reading_from(folder):
        inputs = check_destination(folder, [recorded.facts["base_model"], facts["base_model"]], revision)
    name, companion = (f"adapter-{gguf}.gguf", ADAPTER_TEMPLATE) if gguf_adapter else (f"model-{gguf}.gguf", MODELFILE)
    output = Output(folder, name, options.overwrite_output_dir, inputs, companion)
    output.check()
    if trained.is_adapter:
        options.check_base_is_there(trained)
    base = files_of(facts["base_model"], revision, options.trust_remote_code)
    with exporting_to(folder), scratch_folder() as scratch:
        _check_room(_weight_count(trained, base, gguf_adapter), gguf, gguf_adapter, output)
        repository = options.open_repository(folder)
        conversion = _Conversion(source, trained, base, options, gguf, scratch, scratch / name)
        text, usage = conversion.adapter() if gguf_adapter else conversion.model(folder.name)
        size, written = conversion.file.stat().st_size, output.write(conversion.file, text, conversion.card(usage))
        say(" ".join([f"Exported step {facts['step']} to {folder / name} ({size_text(size)}).", *usage.remarks]))
        say("\n  ".join(["Run it in that folder:", *usage.commands]))
        if repository:
            hub.push(folder, written, repository)


class _Conversion:
    """It makes `file`. What llama.cpp does not know is refused as it is built, before the merge."""

    def __init__(
        self, source: str, trained: Trained, base: ModelFiles, options: Options, kind: str, scratch: Path, file: Path
    ) -> None:
        self._source, self._trained, self._base, self._options = source, trained, base, options
        self._kind, self._small, self._folder, self.file = kind, scratch / "small", scratch / "model", file
        self._tokenizer = _write_small_files(trained, base, self._small)
        set_template(self._tokenizer, trained.facts)
        self._llama_cpp = LlamaCpp(kind == "q4_k_m", scratch, tokens.pre_tokenizer(self._tokenizer))
        _prepare(self._small, self._tokenizer, options.trust_remote_code)
        self._llama_cpp.check(self._small, tokens.lacks_sentencepiece_file(self._tokenizer, self._small))
        self._config = files_of(str(self._small), None, options.trust_remote_code).config()
        architectures.check_layers(self._config)
        generation = trained.files.get(GENERATION) or (self._small / MODEL_CONFIG).read_bytes()
        self._stops = tokens.stop_tokens(self._tokenizer, generation)

    def model(self, name: str) -> tuple[str | None, Usage]:
        """Also returns the Modelfile."""
        # The export narrows to the type that the converter writes, since that would round a small update away.
        is_bf16 = (self._options.dtype or self._trained.facts["dtype"]) == "bfloat16"
        sixteen = self._kind if self._kind in _SIXTEEN_BITS else "bf16" if is_bf16 else "f16"
        self._export(self._trained.is_adapter, _SIXTEEN_BITS[sixteen])
        _prepare(self._folder, self._tokenizer, self._options.trust_remote_code)
        _say_what_is_left_out(self._trained.facts, self._folder)
        keys = tokens.gguf_keys(self._tokenizer, self._stops) | {_TEMPLATE_KEY: llama_cpp_template(self._tokenizer)}
        has_renderer = architectures.has_ollama_renderer(self._config.model_type)
        if has_renderer and self._tokenizer.chat_template:  # or Ollama would put a second before the template's
            keys["tokenizer.ggml.add_bos_token"] = False
        first = sixteen if self._kind == "q4_k_m" else self._kind  # the quantiser starts from 16 bits
        converted = self.file.with_name(f"model-{first}.gguf")
        say(f"Converting to {first}.")
        self._llama_cpp.convert(self._folder, converted, first, name, keys)
        for path in self._folder.glob("*.safetensors"):
            path.unlink()
        if converted != self.file:
            say(f"Quantising to {self._kind}.")
            self._llama_cpp.quantise(converted, self.file, self._kind)
            converted.unlink()
        text = modelfile(self._tokenizer, self._stops, self.file.name, has_renderer)
        return text, model_usage(self.file.name, self._tokenizer, has_modelfile=text is not None)

    def adapter(self) -> tuple[str, Usage]:
        """Also returns the chat template."""
        self._export(False, self._options.dtype)
        rescale(self._folder)
        _say_what_is_left_out(self._trained.facts, None)
        say(f"Converting to {self._kind}.")
        self._llama_cpp.convert_adapter(self._folder, self._small, self.file, self._kind)
        own, generation = self._base.tokenizer(), self._base.generation_config(self._base.config())
        theirs = tokens.gguf_keys(own, tokens.stop_tokens(own, generation.to_json_string().encode()))
        overrides = dict(sorted(tokens.gguf_keys(self._tokenizer, self._stops).items() - theirs.items()))
        return llama_cpp_template(self._tokenizer), adapter_usage(self.file.name, self._tokenizer, overrides)

    def card(self, usage: Usage) -> str:
        return gguf_card(self._folder, self.file.name, self._trained.facts.get("objective", "sft"), usage)

    def _export(self, merges: bool, dtype: str | None) -> None:
        say(f"{'Merging the adapter into' if merges else 'Writing'} a temporary folder, for llama.cpp to convert.")
        export(
            self._source,
            str(self._folder),
            is_scratch=True,
            wide_vectors=True,
            merge=merges,
            dtype=dtype,
            max_shard_size=self._options.max_shard_size,
            model_name_or_path=self._options.model_name_or_path,
            trust_remote_code=self._options.trust_remote_code,
        )


def _weight_count(trained: Trained, base: ModelFiles, as_adapter: bool) -> int:
    if trained.is_adapter and not as_adapter:
        return sum(weight.numel() for weight in empty_model(base, torch.bfloat16).parameters())
    return sum(math.prod(tensor.shape) for tensor in trained.weights.values())


def _check_room(count: int, kind: str, as_adapter: bool, output: Output) -> None:
    """Each file is removed once the next is made, so two exist at a time. An adapter is rewritten in float32."""
    scratch, final = tempfile.gettempdir(), int(count * BITS[kind] / 8)
    needed = count * (8 if as_adapter else 2) + (2 * count if kind == "q4_k_m" else final)
    check_disk(scratch, needed, "The conversion takes about", "Free some space, or set TMPDIR to a larger disk.")
    if storage.is_local(output.folder):
        remedy = "Free some space, or choose another output_dir."
        check_disk(output.folder.path, final, "The GGUF file takes about", remedy)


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
    architectures.name_the_router(folder)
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
