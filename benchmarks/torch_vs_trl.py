"""xlatune and TRL in turn on the cpu or cuda backend: one epoch of the same examples, LoRA r=16, checkpointing.

python -m benchmarks.torch_vs_trl MESSAGES.jsonl
"""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks import trl_peer, xlatune_runs
from benchmarks.children import PeakMemory, in_child, print_table


def measure(who, args, data, settings):
    os.environ["USE_TORCH_XLA"] = "0"
    import torch

    on_gpu = args.backend == "cuda"
    settings = settings | {"num_train_epochs": 1, "dtype": "bfloat16" if on_gpu else "float32", "logging_steps": 10}
    with PeakMemory() as memory:
        if who == "xlatune":
            steps, _ = xlatune_runs.train(
                args.model,
                data,
                settings
                | {"backend": args.backend, "num_devices": 1, "use_peft": True, "gradient_checkpointing": True},
            )
        else:
            steps = trl_peer.train(
                args.model, data, settings | {"bf16": on_gpu, "use_cpu": not on_gpu}, lora=True, xla=False
            )
    seconds, tokens = map(sum, zip(*steps[on_gpu:], strict=True))  # a GPU's first step compiles
    return tokens, seconds, torch.cuda.max_memory_allocated() if on_gpu else memory.peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--examples", type=int, default=24)
    args = parser.parse_args()
    cases = {
        "TRL, defaults (8 examples a step, padded)": ("trl", {}),
        "TRL, packed (4 rows of 512)": ("trl", {"packing": True, "max_length": 512, "per_device_train_batch_size": 4}),
        "TRL, one example a pass (no padding)": ("trl", {"per_device_train_batch_size": 1}),
        "xlatune (2 rows of 1,024)": ("xlatune", {"per_device_train_batch_size": 2}),
        "xlatune (1 row of 512)": ("xlatune", {"per_device_train_batch_size": 1, "max_length": 512}),
    }
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        few = Path(folder, "few.jsonl")
        few.write_text("".join(Path(args.data).read_text().splitlines(keepends=True)[: args.examples]))
        for name, (who, settings) in cases.items():
            tokens, seconds, peak = in_child(measure, who, args, str(few), settings)
            rows.append([name, tokens, f"{seconds:.1f}", f"{tokens / seconds:.1f}", f"{peak / 2**20:,.0f}"])
    print_table(["case", "trained tokens", "seconds", "trained tokens a second", "peak MiB"], rows)


if __name__ == "__main__":
    main()
