"""The small files of a Hugging Face folder: config, tokenizer, chat template and generation config."""

import copy
from collections.abc import Sequence
from typing import Any

from xlatune.data.chat_template.stop_tokens import saved_stop_tokens
from xlatune.data.task import Task
from xlatune.model.meta_model import MetaModel
from xlatune.patches import transformers_private
from xlatune.utils import storage
from xlatune.utils.filenames import MODEL_CONFIG, TASK


def config_file(model: Any) -> bytes:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    return config.to_json_string().encode()


def model_files(
    meta_model: MetaModel, tokenizer: Any, end_tokens: Sequence[int], task: Task | None = None
) -> dict[str, bytes]:
    """`end_tokens` are those that the data teaches the model to stop with."""
    generation = meta_model.files.generation_config(meta_model.base.config)
    stops = saved_stop_tokens(end_tokens, generation.eos_token_id, tokenizer)
    generation.eos_token_id = stops if len(stops) != 1 else stops[0]
    transformers_private.keep_apart_from_model_config(generation)
    with storage.scratch_folder() as folder:
        tokenizer.save_pretrained(folder)
        # save_pretrained would refuse the flags of many published generation configs.
        generation.to_json_file(folder / "generation_config.json", use_diff=True)
        if task:
            (folder / TASK).write_bytes(task.as_file())
        if meta_model.is_adapter:
            adapter = copy.deepcopy(meta_model.model.peft_config["default"])
            adapter.inference_mode, adapter.base_model_name_or_path = True, meta_model.files.lasting_name
            adapter.save_pretrained(str(folder))
        else:
            (folder / MODEL_CONFIG).write_bytes(config_file(meta_model.base))
        processor = files.processing.files if (files := meta_model.files).has_vision else files.inherited_processor
        return dict(processor or {}) | {
            str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()
        }
