"""SmolLM2-360M-Instruct teaches sums to the 135M, on prompts alone: what it learns, and its speed beside TRL's.

python -m benchmarks.distillation learning
python -m benchmarks.distillation speed [WORD ...]    (only the cases whose names hold one of the words)
"""

import sys
import tempfile

from benchmarks import grpo
from benchmarks.children import in_child, print_table

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
JOB = {name: value for name, value in (grpo.SHARED | grpo.SUMS).items() if name != "num_generations"}
PROMPTS = [{"prompt": one["prompt"]} for one in grpo.sums()[grpo.HELD_OUT :]]


def learned(folder):
    """Each step's loss."""
    import xlatune

    settings = {"model_name_or_path": grpo.MODEL, "teacher_model_name_or_path": TEACHER, "backend": "cpu"}
    config = xlatune.DistillationConfig(folder, use_peft=True, lora_r=16, lora_alpha=32, **settings | JOB)
    return [line["loss"] for line in xlatune.train(config, train_dataset=PROMPTS).log_history if "loss" in line]


def learning():
    with tempfile.TemporaryDirectory() as folder:
        print("Losses:", *(f"{loss:.3f}" for loss in in_child(learned, folder)))
        models = {"student before": None, "student after": folder, "teacher": TEACHER}
        print_table(["model", "solved"], ((name, in_child(grpo.solved, own)) for name, own in models.items()))


def speed(*words):
    def row(name):
        settings = JOB | {"max_steps": 4} | grpo.SPEEDS[name]
        count = JOB["per_device_train_batch_size"] // settings["per_device_train_batch_size"]
        # Left alone, TRL keeps the teacher in its published bf16, which is slow on a CPU.
        settings |= {"gradient_accumulation_steps": count, "teacher_model_init_kwargs": {"dtype": "float32"}}
        found = in_child(grpo.timed, name.split(",")[0].lower(), "Distillation", settings, TEACHER, PROMPTS)
        return name, f"{found[0]:.1f}", f"{found[1]:.0f}", f"{found[2] / 2**30:.2f}"

    print_table(["case", "seconds a step", "tokens an answer", "peak GiB"], map(row, grpo.chosen(grpo.SPEEDS, words)))


if __name__ == "__main__":
    {"learning": learning, "speed": speed}[sys.argv[1]](*sys.argv[2:])
