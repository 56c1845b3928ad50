import json
from pathlib import Path

from tests.support import oracle
from tests.support.children import train


def test_the_samples_are_the_trained_models_answers(settings, tiny_model):
    from transformers import AutoTokenizer

    output = train(settings(backend="cpu", use_peft=True, learning_rate=1e-2, sample_prompts=["red cat"])).output_dir
    words = AutoTokenizer.from_pretrained(output)
    prompt = words.apply_chat_template(
        [{"role": "user", "content": "red cat"}], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = oracle.load_output(output, tiny_model).generate(**prompt, max_new_tokens=200)[
        0, prompt["input_ids"].shape[1] :
    ]
    expected = {"prompt": "red cat", "answer": words.decode(tokens, skip_special_tokens=True)}
    assert json.loads(Path(output, "samples.jsonl").read_text()) == expected
