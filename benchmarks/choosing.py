"""Choosing a model, with LoRA on SmolLM2-135M-Instruct: the best step by exact match, and a sweep's time on XLA.

python -m benchmarks.choosing best GSM8K.jsonl
python -m benchmarks.choosing sweep GSM8K.jsonl
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas

from benchmarks.children import print_table
from benchmarks.grpo import MODEL

RATES = [1e-4, 2e-4, 5e-4, 1e-3]
BEST = (
    "--backend cpu --max_length 512 --per_device_train_batch_size 1 --max_steps 18 --eval_steps 6 --eval_fraction 160"
)
BEST += " --learning_rate 1e-3 --eval_max_new_tokens 6 --metric_for_best_model exact_match"
SWEEP = "--backend xla --max_length 256 --per_device_train_batch_size 1 --max_steps 3 --max_examples 64"
SWEEP += " --overlong_examples drop --eval_fraction 2"


def _seconds(*words):
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "xlatune", *map(str, words)], check=True, stdout=sys.stderr)
    return time.perf_counter() - started


def _train(data, folder, flags, *others):
    shared = "--model_name_or_path", MODEL, "--use_peft", "--dataset_name", data, "--output_dir", folder
    return _seconds("sft", *shared, *flags.split(), *others)


def best(data):
    """It learns the final numbers alone. So small a model rarely ends a worked solution, and then all steps get 0."""
    with tempfile.TemporaryDirectory() as top:
        table = pandas.read_json(data, lines=True)
        table.assign(answer=table.answer.str.split().str[-1]).to_csv(short := f"{top}/final-numbers.csv", index=False)
        _train(short, folder := f"{top}/run", BEST)
        _seconds("eval", folder)
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        rows = [
            ("logged", one["step"], one["eval_exact_match"], one["eval_loss"]) for one in lines if "eval_loss" in one
        ]
        saved = json.loads(Path(folder, "evaluation.json").read_text())["tuned"]
    print_table(
        ["figure", "step", "exact match", "loss"], [*rows, ("eval", saved["step"], saved["exact_match"], saved["loss"])]
    )


def sweep(data):
    with tempfile.TemporaryDirectory() as folder:
        alone = [_train(data, f"{folder}/{rate}", SWEEP, "--learning_rate", rate) for rate in RATES]
        swept = _train(data, f"{folder}/sweep", SWEEP, "--sweep", json.dumps({"learning_rate": RATES}))
        names = (*RATES, *(f"sweep/trial-{number + 1}" for number in range(len(RATES))))
        results = [Path(folder, str(name), "adapter_model.safetensors").read_bytes() for name in names]
    row = (
        f"{sum(alone):.0f}",
        f"{swept:.0f}",
        f"{swept / sum(alone):.0%}",
        results[: len(RATES)] == results[len(RATES) :],
    )
    print_table(["seconds alone", "seconds as a sweep", "share", "same bits"], [row])


if __name__ == "__main__":
    {"best": best, "sweep": sweep}[sys.argv[1]](*sys.argv[2:])
