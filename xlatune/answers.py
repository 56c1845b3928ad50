"""Load a run's result with plain transformers, and let it answer: python -m xlatune.answers FOLDER QUESTION..."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from xlatune.console import quieten_libraries


def load_result(folder: str, trust_remote_code: bool = False) -> tuple[Any, Any]:
    """The model and its tokenizer, on a GPU if there is one. A TPU would compile for each new length."""
    on_gpu = torch.cuda.is_available()
    options = {"trust_remote_code": trust_remote_code, "device_map": "auto" if on_gpu else "cpu"}
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if not Path(folder, "adapter_config.json").exists():
        return AutoModelForCausalLM.from_pretrained(folder, **options), tokenizer
    adapter = PeftConfig.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(adapter.base_model_name_or_path, revision=adapter.revision, **options)
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.generation_config = GenerationConfig.from_pretrained(folder)
    return PeftModel.from_pretrained(model, folder, torch_device=str(model.device)).eval(), tokenizer


def answer(model: Any, tokenizer: Any, questions: Sequence[str], most_tokens: int = 200) -> list[str]:
    answers = []
    for question in questions:
        if tokenizer.chat_template:
            turns = [{"role": "user", "content": question}]
            given = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        else:
            given = tokenizer(question, return_tensors="pt")
        prompt = given["input_ids"].to(model.device)
        tokens = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=most_tokens, do_sample=False
        )
        answers.append(tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True))
    return answers


if __name__ == "__main__":
    quieten_libraries()
    print(json.dumps(answer(*load_result(sys.argv[1]), sys.argv[2:])))
