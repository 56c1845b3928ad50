"""The estimate of the eager step's memory, beside the peak of torch's own allocator on the CPU.

python -m benchmarks.memory
"""

import json
import tempfile
from pathlib import Path
from unittest.mock import patch

from benchmarks.children import in_child, print_table

SIZES = {"vocab_size": 32_000, "hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2}
METHODS = {"full": {}, "LoRA": {"use_peft": True}, "LoRA, dropout": {"use_peft": True, "lora_dropout": 0.05}}
METHODS |= {"DoRA": {"use_peft": True, "use_dora": True}, "QLoRA": {"use_peft": True, "load_in_4bit": True}}
CHECKPOINTED = {"none": False, "MLPs": "mlp", "all": True}


def peak_and_estimate(model, settings):
    """In bytes. The loss takes the chunks that it takes on a GPU."""
    import torch

    import xlatune
    from gpu_backend import backend

    length = settings["max_length"]
    records = [{"input_ids": [2 + (start + place) % 200 for place in range(length // 2)]} for start in range(32)]
    with tempfile.TemporaryDirectory() as output, patch.object(backend, "CPU_CHUNK_DIVISOR", 1):
        config = xlatune.SFTConfig(model_name_or_path=model, output_dir=output, backend="cpu", max_steps=2, **settings)
        with torch.profiler.profile(profile_memory=True) as profile:
            xlatune.train(config, records)
        events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        estimate = json.loads(Path(output, "run.json").read_text())["estimated_memory_gib"] * 2**30
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak, estimate


def rows(model):
    shared = {"max_length": 1024, "per_device_train_batch_size": 4, "save_strategy": "no", "dtype": "bfloat16"}
    for method, settings in METHODS.items():
        for name, remat in CHECKPOINTED.items():
            peak, estimate = peak_and_estimate(model, shared | settings | {"gradient_checkpointing": remat})
            yield method, name, f"{peak / 2**20:,.0f}", f"{estimate / 2**20:,.0f}", f"{estimate / peak:.2f}"


def main():
    from xlatune.doctor.models import write_llama

    with tempfile.TemporaryDirectory() as folder:
        write_llama(Path(folder), SIZES)
        print_table(["method", "checkpointed", "peak MiB", "estimate", "estimate / peak"], rows(folder))


if __name__ == "__main__":
    in_child(main)
