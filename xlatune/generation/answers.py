"""Load a result with plain transformers and let it answer.

python -m xlatune.generation.answers FOLDER QUESTION...
"""

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import metadata_load
from peft import PeftConfig, PeftModel
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from yaml import YAMLError

from xlatune.model.loading.empty import auto_class
from xlatune.model.loading.files import files_of
from xlatune.model.lora.initial_adapter import InitialAdapter
from xlatune.utils.console import quieten_libraries
from xlatune.utils.filenames import CARD, GENERATION, TEXT_TAG


def load_plain(name: str, device_map: str, has_vision: bool = False, **source: Any) -> Any:
    return auto_class(AutoConfig.from_pretrained(name, **source), name, has_vision).from_pretrained(
        name, device_map=device_map, **source
    )


def take_generation_config(model: Any, folder: str) -> None:
    """A result has none if its base has none, and the run changed nothing in it."""
    if Path(folder, GENERATION).exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)


def load_result(
    folder: str, trust_remote_code: bool = False, is_trainable: bool = False, has_vision: bool = False
) -> tuple[Any, Any]:
    """The model and its tokenizer, on a GPU if there is one. A TPU would compile for each new length."""
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    adapter = PeftConfig.from_pretrained(folder) if Path(folder, "adapter_config.json").exists() else None
    name, revision = (adapter.base_model_name_or_path, adapter.revision) if adapter else (folder, None)
    device = "auto" if torch.cuda.is_available() else "cpu"
    model = load_plain(name, device, has_vision, revision=revision, trust_remote_code=trust_remote_code)
    if adapter is None:
        return model, tokenizer
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    take_generation_config(model, folder)
    with InitialAdapter.load(folder).for_model(model, files_of(name, revision, trust_remote_code)).as_folder() as named:
        adapted = PeftModel.from_pretrained(model, named, is_trainable=is_trainable, torch_device=str(model.device))
        return adapted.eval(), tokenizer


def learned_text(folder: str) -> bool:
    """An export has no record of its run, so its card tells."""
    with suppress(OSError, ValueError, YAMLError):
        return TEXT_TAG in ((metadata_load(Path(folder, CARD)) or {}).get("tags") or ())
    return False


def answer(
    model: Any, tokenizer: Any, questions: Sequence[str], most_tokens: int = 200, as_text: bool = False
) -> list[str]:
    answers, ends = [], model.generation_config.eos_token_id
    stops = ends if isinstance(ends, list) else [ends]
    for question in questions:
        if tokenizer.chat_template and not as_text:
            turns = [{"role": "user", "content": question}]
            given = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        else:
            given = tokenizer(question, return_tensors="pt")
        prompt = given["input_ids"].to(model.device)
        tokens = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=most_tokens, do_sample=False
        )
        *body, last = tokens[0, prompt.shape[1] :].tolist()
        answers.append(tokenizer.decode(body if last in stops else [*body, last]))
    return answers


if __name__ == "__main__":
    quieten_libraries()
    print(json.dumps(answer(*load_result(sys.argv[1]), sys.argv[2:], as_text=learned_text(sys.argv[1]))))
