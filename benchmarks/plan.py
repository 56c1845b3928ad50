"""Large runs, compiled for TPUs by `xlatune plan`: memory, cycles and compilation time, beside the arithmetic estimate.

python -m benchmarks.plan [WORD ...]    (only the cases whose names hold one of the words)
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import models, seeing
from benchmarks.children import print_table

LORA, QLORA, ALL = "--use_peft", "--use_peft --load_in_4bit", "--gradient_checkpointing"
ATTENTION = "--lora_target_modules q_proj k_proj v_proj o_proj"
# name: model, TPU, sequence length, flags
FAMILIES = {
    "Qwen3.5-9B, v5e-8, 2,048": ("Qwen3.5-9B", "v5e-8", 2048, LORA),
    "Qwen3-30B-A3B, v5e-8, 4,096": ("Qwen3-30B-A3B", "v5e-8", 4096, LORA),
    "Qwen3.5-35B-A3B, v5e-8, 2,048": ("Qwen3.5-35B-A3B", "v5e-8", 2048, LORA),
    "gpt-oss-20b, v5e-8, 2,048": ("gpt-oss-20b", "v5e-8", 2048, LORA),
    "gpt-oss-20b, v5e-1, 2,048, QLoRA on attention": ("gpt-oss-20b in MXFP4", "v5e-1", 2048, f"{QLORA} {ATTENTION}"),
    "Qwen3-30B-A3B, v6e-1, 2,048, QLoRA, rank 4": ("Qwen3-30B-A3B", "v6e-1", 2048, f"{QLORA} --lora_experts_r 4"),
    "Gemma 4 E4B, v6e-1, 2,048": ("Gemma 4 E4B", "v6e-1", 2048, LORA),
    "Gemma 4 E4B, v5e-8, 2,048": ("Gemma 4 E4B", "v5e-8", 2048, LORA),
}
IMAGES = {
    "gemma-3-4b, v6e-1, 2,048 with two images": ("gemma-3-4b", "v6e-1", 2048, LORA),
    "gemma-3-4b, v5e-1, 2,048 with two images, QLoRA": ("gemma-3-4b", "v5e-1", 2048, QLORA),
    "gemma-3-4b, v5e-8, 2,048 with two images, QLoRA": ("gemma-3-4b", "v5e-8", 2048, QLORA),
    "qwen3-vl-8b, v5e-8, 4,096 with three images": ("qwen3-vl-8b", "v5e-8", 4096, LORA),
}
GRPO = "--objective grpo --max_completion_length 1024 --gradient_accumulation_steps"
ROLLOUTS = {
    "GRPO of Qwen3-8B, v5e-8, 128 answers": ("Qwen3-8B", "v5e-8", 1536, f"{LORA} {GRPO} 16"),
    "GRPO of Qwen3-30B-A3B, v5e-8, 64 answers": ("Qwen3-30B-A3B", "v5e-8", 1536, f"{LORA} {GRPO} 8"),
    "GRPO of Qwen3-4B, v5e-1, QLoRA, 32 answers": ("Qwen3-4B", "v5e-1", 1536, f"{QLORA} {GRPO} 32"),
}
SCORES = {
    "a classifier of Qwen3.5-9B, v5e-8, 2,048": ("Qwen3.5-9B", "v5e-8", 2048, f"{LORA} --objective classify"),
    "a reward model of Qwen3-8B, v5e-8, 2 × 2,048": ("Qwen3-8B", "v5e-8", 2048, f"{LORA} --objective reward"),
}
TEACHER = "Qwen3-30B-A3B"
TAUGHT = {"Qwen3-1.7B taught by Qwen3-30B-A3B, v5e-8": ("Qwen3-1.7B", "v5e-8", 1024, f"{LORA} --objective distill")}
CASES = {
    "8B, v5e-8, 8,192, with gradient_checkpointing": ("8B", "v5e-8", 8192, f"{LORA} {ALL}"),
    "the same, LoRA dropout 0.05": ("8B", "v5e-8", 8192, f"{LORA} {ALL} --lora_dropout 0.05"),
    "the same, 2 layers, no dropout": ("2-layer", "v5e-8", 8192, f"{LORA} {ALL}"),
    "8B, v5e-8, 2,048": ("8B", "v5e-8", 2048, LORA),
    "DPO of 8B, v5e-8, 2 × 1,024": ("8B", "v5e-8", 1024, f"{LORA} --objective dpo"),
    "8B, v5e-8, 65,536 over context=8": ("8B", "v5e-8", 65536, f"{LORA} --mesh context=8"),
    "8B, v5e-8, 2,048, full, Adafactor": ("8B", "v5e-8", 2048, "--optim adafactor"),
    "8B, v5e-1, 4,096, QLoRA": ("8B", "v5e-1", 4096, QLORA),
    "70B, v5e-8, 2,048, QLoRA": ("70B", "v5e-8", 2048, QLORA),
    "70B, v6e-32, 8,192": ("70B", "v6e-32", 8192, LORA),
    "too large: 8B, v5e-1, 2,048": ("8B", "v5e-1", 2048, LORA),
    "too large: 70B, v5e-8, 2,048": ("70B", "v5e-8", 2048, LORA),
    "too large: 8B, v5e-8, 8,192, full, AdamW": ("8B", "v5e-8", 8192, ""),
}
CASES |= FAMILIES | IMAGES | ROLLOUTS | SCORES | TAUGHT
CHECKPOINTED = {True: "all", "mlp": "MLPs", False: "none"}
HEADER = [
    "case",
    "checkpointed",
    "peak GiB",
    "estimate",
    "compile s",
    "cycles / floor",
    "kernel / floor",
    "GiB received",
]


def arguments(folder, tpu, length, flags):
    given = f"--tpu {tpu} --max_length {length} --per_device_train_batch_size 1 {flags} --json"
    return ["plan", "--model_name_or_path", folder, *given.split()]


def prepared(folder, model, tpu, length, flags):
    """The same, for a model that is first written to the folder."""
    path, data = seeing.write(folder, model) if model in seeing.MODELS else (models.write(folder, model), "")
    if "distill" in flags:
        (teacher := Path(folder, "teacher")).mkdir(exist_ok=True)
        flags += f" --teacher_model_name_or_path {models.write(teacher, TEACHER)}"
    return arguments(path, tpu, length, f"{flags} {data}")


def plan(*case):
    command = [sys.executable, "-m", "xlatune", *prepared(*case)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def row(name, found):
    def memory(report):
        return f"{report['peak_hbm_gib']:.2f}" + ("" if report["fits"] else ", no fit")

    recomputed = CHECKPOINTED[found["gradient_checkpointing"]]
    cells = [name, recomputed, memory(found), memory(found["estimate"]), f"{found['compile_seconds']:.0f}"]
    if not found["fits"]:
        return [*cells, "", "", ""]
    shares = [f"{found[key] / found['floor_cycles']:.2f}" for key in ("cycles", "kernel_cycles_at_peak")]
    return [*cells, *shares, f"{sum(found['collective_gib'].values()):.1f}"]


def main(words):
    chosen = {name: case for name, case in CASES.items() if not words or any(word in name for word in words)}
    with tempfile.TemporaryDirectory() as folder:
        print_table(HEADER, (row(name, plan(folder, *case)) for name, case in chosen.items()))


if __name__ == "__main__":
    main(sys.argv[1:])
