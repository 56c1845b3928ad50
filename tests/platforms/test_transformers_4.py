"""Tuned results load in transformers 4.57, which llama.cpp's converter and many servers pin, and answer alike."""

import pytest
import torch
from huggingface_hub import snapshot_download
from peft import PeftModel
from transformers import AutoTokenizer

from tests.support import miniatures, oracle, transformers_4
from tests.support.children import train
from xlatune.export.export import export

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A model, and how it is tuned. ChatML brings new tokens and a new end token to those two.
CASES = [
    (SMOL, "merged"),
    *((name, "merged") for name in miniatures.KNOWN_TO_TRANSFORMERS_4),
    *((name, "full") for name in ("qwen3-moe", "mistral3")),
    ("llama3.2", "merged with ChatML"),
    ("gemma3", "full with ChatML"),
    ("qwen3", "merged with a system prompt"),
]
SYSTEM = 'Say "arr" {{ é }}\n\\ <b>'


@pytest.fixture(scope="module")
def results(miniature, settings, tmp_path_factory):
    """case -> what this transformers makes of the run, and what 4.57 makes of the whole model."""
    ours, folders = {}, {}
    for name, how in CASES:
        is_lora = "merged" in how
        changes = {"chat_template_path": "chatml"} if "ChatML" in how else {}
        changes |= {"system_prompt": SYSTEM} if "system" in how else {}
        changes |= {"max_steps": 2, "per_device_train_batch_size": 1, "use_peft": is_lora, "backend": "cpu"}
        base = SMOL if name == SMOL else miniature(name)
        run = settings(data="few", model_name_or_path=base, **changes)
        train(run | {"max_length": 128 if name == SMOL else 512})
        folder = output = run["output_dir"]
        tokenizer = AutoTokenizer.from_pretrained(output)
        if is_lora:
            model = oracle.load(snapshot_download(SMOL, allow_patterns="config.json") if name == SMOL else base)
            if len(tokenizer) > model.get_input_embeddings().num_embeddings:
                model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
            model = PeftModel.from_pretrained(model, output).eval()
            export(output, folder := str(tmp_path_factory.mktemp("merged")), merge=True)
        else:
            model = oracle.load(output)
        ours[name, how], folders[name, how] = transformers_4.report(model, tokenizer), folder
    theirs = transformers_4.reports(list(folders.values()))
    return {case: (ours[case], theirs[folders[case]]) for case in CASES}


@pytest.mark.parametrize(("name", "how"), CASES)
def test_a_result_gives_our_tokens_and_logits(results, miniature, name, how):
    ours, theirs = results[name, how]
    assert not theirs["missing"]
    for key in ("vocabulary", "special_tokens", "tokens"):
        assert theirs[key] == ours[key]
    torch.testing.assert_close(theirs["logits"], ours["logits"], atol=1e-3, rtol=0)
    print(f"Largest difference: {(theirs['logits'] - ours['logits']).abs().max():.1e}")
    if "system" in how:
        assert SYSTEM in AutoTokenizer.from_pretrained(miniature(name)).decode(theirs["tokens"][0])
    if "ChatML" in how:
        assert theirs["special_tokens"][1] == "<|im_end|>"
        assert theirs["vocabulary"]["<|im_end|>"] in theirs["stops"]
