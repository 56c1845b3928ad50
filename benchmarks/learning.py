"""LoRA on 4 virtual XLA devices learns a habit of its data, and `xlatune eval` and peft alone both show it.

python -m benchmarks.learning MESSAGES.jsonl [FOLDER_TO_KEEP]

Every answer in the file must end in "!!!". Its last 24 records are held out.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL, HELD_OUT, ASKED, NEW = "HuggingFaceTB/SmolLM2-135M-Instruct", 24, 6, 250
FLAGS = (
    "--backend xla --num_devices 4 --use_peft --max_length 256 --overlong_examples drop --learning_rate 2e-3 "
    "--per_device_train_batch_size 1 --gradient_checkpointing false --max_steps 20 --warmup_steps 2 --eval_on_start"
)
EVAL_FLAGS = f"--backend xla --num_devices 4 --max_length 512 --generate --max_new_tokens {NEW} --answer_pattern !!!$"


def main(data, kept=None):
    lines = Path(data).read_text().splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as folder:
        train, held_out, output = (Path(kept or folder, name) for name in ("train.jsonl", "held_out.jsonl", "run"))
        train.write_text("".join(lines[:-HELD_OUT]))
        held_out.write_text("".join(lines[-HELD_OUT:]))
        paths = ["--dataset_name", train, "--eval_dataset_name", held_out, "--output_dir", output]
        xlatune = [sys.executable, "-m", "xlatune"]
        subprocess.run([*xlatune, "sft", "--model_name_or_path", MODEL, *paths, *FLAGS.split()], check=True)
        subprocess.run([*xlatune, "eval", output, *EVAL_FLAGS.split()], check=True)
        answers = [json.loads(line) for line in (output / "answers.jsonl").read_text().splitlines()][:ASKED]

        from peft import AutoPeftModelForCausalLM
        from transformers import AutoTokenizer

        model = AutoPeftModelForCausalLM.from_pretrained(output, dtype="float32")
        tokenizer = AutoTokenizer.from_pretrained(output, padding_side="left")
    prompts = tokenizer([line["prompt"] for line in answers], padding=True, return_tensors="pt")
    generated = model.generate(**prompts, max_new_tokens=NEW, do_sample=False)[:, prompts["input_ids"].shape[1] :]
    own = [text.partition(tokenizer.eos_token)[0] for text in tokenizer.batch_decode(generated)]
    same = sum(text == line["tuned"]["answer"] for text, line in zip(own, answers, strict=True))
    print(f"peft alone gives the same answer to {same} of the first {ASKED} questions.")


if __name__ == "__main__":
    main(*sys.argv[1:])
