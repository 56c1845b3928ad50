"""GRPO with LoRA on SmolLM2-135M-Instruct: what it learns, and its speed and memory beside TRL's, on the CPU.

python -m benchmarks.grpo learning [WORD ...]    (only the cases whose names hold one of the words)
python -m benchmarks.grpo speed GSM8K.jsonl [WORD ...]
"""

import json
import os
import random
import re
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.children import in_child, print_table

MODEL, END, HELD_OUT = "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 48
ADAPTER = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
SHARED = {"learning_rate": 2e-4, "lr_scheduler_type": "constant", "num_generations": 8, "logging_steps": 1}
SHARED |= {"gradient_checkpointing": False, "save_strategy": "no", "report_to": "none"}
SUMS = {"per_device_train_batch_size": 32, "max_completion_length": 16, "max_steps": 20}
LEARNING = {
    **{f"seed {seed}": {"seed": seed} for seed in (42, 1, 2)},
    "shuffled rewards": {"shuffles": True},
    "the default rate, 60 steps": {"learning_rate": None, "lr_scheduler_type": "linear", "max_steps": 60},
    "xla": {"backend": "xla", "num_devices": 2, "per_device_train_batch_size": 16},
}
JOBS = {
    "sums": SUMS | {"max_steps": 5},
    "GSM8K": {"per_device_train_batch_size": 16, "max_completion_length": 256, "max_steps": 2},
}
SPEEDS = {
    "xlatune": {},
    "xlatune, 8 answers a micro-batch": {"per_device_train_batch_size": 8},
    "TRL": {},
    "TRL, 8 answers and a static cache": {"per_device_train_batch_size": 8, "cache_implementation": "static"},
}


def sums():
    """The held-out ones come first."""
    pairs = [(first, second) for first in range(2, 31) for second in range(2, 10)]
    random.Random(0).shuffle(pairs)
    system = {"role": "system", "content": "Answer briefly."}
    return [{"prompt": [system, {"role": "user", "content": f"What is {a} + {b}?"}], "total": a + b} for a, b in pairs]


def gsm8k(path):
    records = map(json.loads, Path(path).read_text().splitlines()[:200])
    turns = (([{"role": "user", "content": one["question"]}], one["answer"].split()[-1]) for one in records)
    return [{"prompt": prompt, "total": total} for prompt, total in turns]


def _ends_in(text, total):
    return re.findall(r"\d+", text)[-1:] == [str(total)]


def right_and_ended(completions, completion_ids, total, **_):
    each = zip(completions, completion_ids, total, strict=True)
    return [float(END in ids and _ends_in(turn["content"], wanted)) for (turn,), ids, wanted in each]


def shuffled(**given):
    rewards = right_and_ended(**given)
    return random.sample(rewards, len(rewards))


def brevity(completions, **_):
    """It differs in every group, so that xlatune can skip none."""
    return [-len(turn["content"]) / 10_000 for (turn,) in completions]


def learned(folder, shuffles=False, **changes):
    """Each step's reward."""
    import xlatune

    settings = {"model_name_or_path": MODEL, "use_peft": True, "lora_r": 16, "lora_alpha": 32, "backend": "cpu"}
    settings |= SHARED | SUMS | {"reward_funcs": [shuffled if shuffles else right_and_ended]} | changes
    result = xlatune.train(xlatune.GRPOConfig(folder, **settings), train_dataset=sums()[HELD_OUT:])
    return [line["reward"] for line in result.log_history if "reward" in line]


def solved(adapter):
    """Of the held-out sums, by transformers and peft: greedily, within 16 tokens."""
    os.environ["USE_TORCH_XLA"] = "0"
    from transformers import AutoModelForCausalLM, AutoTokenizer

    words = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model, records = AutoModelForCausalLM.from_pretrained(adapter or MODEL, dtype="float32"), sums()[:HELD_OUT]
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    batch = words.apply_chat_template([one["prompt"] for one in records], **options)
    answers = model.generate(**batch, max_new_tokens=16, do_sample=False)[:, batch["input_ids"].shape[1] :].tolist()
    turns = [[{"content": text}] for text in words.batch_decode(answers, skip_special_tokens=True)]
    return int(sum(right_and_ended(turns, answers, [one["total"] for one in records])))


def chosen(names, words):
    return [name for name in names if not words or any(word in name for word in words)]


def learning(*words):
    def row(name):
        with tempfile.TemporaryDirectory() as folder:
            rewards = in_child(learned, folder, **LEARNING[name])
            return name, in_child(solved, folder), " ".join(f"{reward:.2f}" for reward in rewards)

    print(f"The base solves {in_child(solved, None)} of {HELD_OUT}.")
    print_table(["case", "solved", "rewards"], map(row, chosen(LEARNING, words)))


def timed(who, kind, settings, judge, records):
    """Seconds and sampled tokens a step, from the first step's start, and the process's peak resident bytes.

    `kind` begins the names of the trainer and its config, and `judge` is the rewards or the teacher.
    """
    os.environ["USE_TORCH_XLA"] = "0"
    with redirect_stdout(sys.stderr), tempfile.TemporaryDirectory() as folder:
        from datasets import Dataset
        from peft import LoraConfig
        from transformers import TrainerCallback

        times, module = [], __import__(who)

        class Clock(TrainerCallback):
            def on_train_begin(self, *args, **kwargs):
                times.append(time.perf_counter())

            on_log = on_train_begin

        args = getattr(module, f"{kind}Config")(folder, bf16=False, use_cpu=True, shuffle_dataset=False, **settings)
        given = {"callbacks": [Clock()], "peft_config": LoraConfig(**ADAPTER)}
        (trainer := getattr(module, f"{kind}Trainer")(MODEL, judge, args, Dataset.from_list(records), **given)).train()
    lengths = [line["completions/mean_length"] for line in trainer.state.log_history if "loss" in line]
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    return (times[len(lengths)] - times[0]) / len(lengths), sum(lengths) / len(lengths), peak


def speed(path, *words):
    def row(name):
        job, case = name.split(": ")
        settings = JOBS[job] | SPEEDS[case]
        count = JOBS[job]["per_device_train_batch_size"] // settings["per_device_train_batch_size"]
        rewards = [right_and_ended] if job == "sums" else [right_and_ended, brevity]
        records, who = sums()[HELD_OUT:] if job == "sums" else gsm8k(path), case.split(",")[0].lower()
        found = in_child(
            timed, who, "GRPO", SHARED | settings | {"gradient_accumulation_steps": count}, rewards, records
        )
        return name, f"{found[0]:.1f}", f"{found[1]:.0f}", f"{found[2] / 2**30:.2f}"

    names = [f"{job}: {case}" for job in JOBS for case in SPEEDS]
    print_table(["case", "seconds a step", "tokens an answer", "peak GiB"], map(row, chosen(names, words)))


if __name__ == "__main__":
    {"learning": learning, "speed": speed}[sys.argv[1]](*sys.argv[2:])
