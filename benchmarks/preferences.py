"""DPO with LoRA on the cpu backend: what it learns, and its speed beside TRL's, with the reference counted in both.

python -m benchmarks.preferences learning|speed PAIRS.json

The file is a list of records with instruction, input, chosen and rejected.
"""

import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.children import in_child, print_table

MODEL, TIMED, TRAINED, HELD_OUT = "HuggingFaceTB/SmolLM2-135M-Instruct", 32, 600, 100
SPEEDS = {
    "TRL, 8 pairs a micro-batch": ("trl", {"per_device_train_batch_size": 8}),
    "TRL, 4 pairs, with the reference computed first": (
        "trl",
        {"per_device_train_batch_size": 4, "precompute_ref_log_probs": True},
    ),
    "TRL, 1 pair": ("trl", {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}),
    "xlatune, one sequence of 1,024": ("xlatune", {"per_device_train_batch_size": 1, "packing": True}),
    "xlatune, one sequence of 320": ("xlatune", {"per_device_train_batch_size": 1, "packing": True, "max_length": 160}),
}


def different(data):
    records = [record for record in json.loads(Path(data).read_text()) if record["chosen"] != record["rejected"]]
    return random.Random(0).sample(records, len(records))


def learning(data):
    import xlatune
    from xlatune.cli import main

    records, settings = different(data), {"max_length": 256, "per_device_train_batch_size": 2, "learning_rate": 3e-4}
    with tempfile.TemporaryDirectory() as folder:
        for name, part in (("dataset_name", records[:TRAINED]), ("eval_dataset_name", records[-HELD_OUT:])):
            settings[name] = Path(folder, f"{name}.json")
            settings[name].write_text(json.dumps(part))
        settings |= {"model_name_or_path": MODEL, "use_peft": True, "num_train_epochs": 1, "backend": "cpu"}
        xlatune.train(xlatune.DPOConfig(output_dir=f"{folder}/run", gradient_checkpointing=False, **settings))
        main(["eval", f"{folder}/run"])


def seconds_of(who, settings, records):
    """From a loaded model to the end of one epoch."""
    os.environ["USE_TORCH_XLA"] = "0"
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

    import xlatune

    def turn(role, *texts):
        return [{"role": role, "content": "\n\n".join(filter(None, texts))}]

    pairs = [
        {"prompt": turn("user", r["instruction"], r["input"])}
        | {s: turn("assistant", r[s]) for s in ("chosen", "rejected")}
        for r in records
    ]
    ends = []

    class Clock(TrainerCallback):
        def on_log(self, *args, **kwargs):
            ends.append(time.perf_counter())

    module = {"trl": trl, "xlatune": xlatune}[who]
    shared = {"max_length": 512, "num_train_epochs": 1, "gradient_checkpointing": False, "bf16": False, "use_cpu": True}
    given = {
        "model": AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32", use_kernels=False),
        "processing_class": AutoTokenizer.from_pretrained(MODEL),
        "peft_config": LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        "train_dataset": Dataset.from_list(pairs),
    }
    trainer_class = module.DPOTrainer
    with tempfile.TemporaryDirectory() as folder:
        args = module.DPOConfig(output_dir=folder, save_strategy="no", report_to="none", **shared | settings)
        started = time.perf_counter()
        trainer_class(args=args, callbacks=[Clock()], **given).train()
    return ends[-1] - started


def speed(data):
    timed = ((name, in_child(seconds_of, *case, different(data)[:TIMED])) for name, case in SPEEDS.items())
    print_table(["case", "seconds", "pairs a second"], ([name, f"{s:.1f}", f"{TIMED / s:.2f}"] for name, s in timed))


if __name__ == "__main__":
    {"learning": learning, "speed": speed}[sys.argv[1]](sys.argv[2])
