import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.evaluation.conftest import printed, trained  # noqa: F401
from tests.support import oracle

NEW = 6


@pytest.fixture
def generated(tiny_model, tmp_path):
    """generated(data, flags...) gives the lines that the command writes."""

    def run(data, *flags, model=tiny_model):
        output = tmp_path / "answers.jsonl"
        given = "--dataset_name", data, "--output_file", output, "--overwrite", f"--max_new_tokens={NEW}"
        printed("generate", model, *given, "--backend=cpu", *flags)
        return lines_of(output)

    return run


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def greedy(model, folder, prompts, **options):
    """By plain transformers. A prompt is a conversation, or a text to go on from."""
    words = AutoTokenizer.from_pretrained(folder)
    given = [
        (words(one) if isinstance(one, str) else words.apply_chat_template(one, add_generation_prompt=True, **options))
        for one in prompts
    ]
    answers = oracle.greedy(model, [one["input_ids"] for one in given], NEW, [words.eos_token_id])
    return [words.decode(answer).removesuffix(words.eos_token) for answer in answers]


def asking(text, *before):
    return [*before, {"role": "user", "content": text}]


def texts(lines):
    return [line["answers"][0]["text"] for line in lines]
