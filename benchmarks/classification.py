"""Classifiers and reward models with LoRA on SmolLM2-135M-Instruct, on the CPU: what they learn, and how fast.

python -m benchmarks.classification learning BANKING77-TRAIN.csv BANKING77-TEST.csv
python -m benchmarks.classification speed BANKING77-TRAIN.csv
python -m benchmarks.classification reward PAIRS.json
"""

import os
import sys
import tempfile
import time

import pandas

from benchmarks.children import in_child, print_table

MODEL, A_CLASS, BATCH = "HuggingFaceTB/SmolLM2-135M-Instruct", 20, 16
SHARED = {"model_name_or_path": MODEL, "use_peft": True, "backend": "cpu"}


def few_of_each(path):
    return pandas.read_csv(path).groupby("category").head(A_CLASS)


def _train_and_evaluate(command, folder, *flags, evaluating=()):
    from xlatune.cli import main

    shared = (f"--{name}={value}" for name, value in SHARED.items())
    for words in ([command, *shared, "--output_dir", folder, *flags], ["eval", folder, *evaluating]):
        if status := in_child(main, words):
            sys.exit(status)


def learning(train, test):
    with tempfile.TemporaryDirectory() as folder:
        few_of_each(train).to_csv(data := f"{folder}/train.csv", index=False)
        flags = "--dataset_name", data, "--num_train_epochs", "2"
        _train_and_evaluate("classify", f"{folder}/run", *flags, evaluating=("--eval_dataset_name", test))


def reward(pairs):
    with tempfile.TemporaryDirectory() as folder:
        flags = "--dataset_name", pairs, "--eval_fraction", "0.25", "--num_train_epochs", "1"
        _train_and_evaluate("reward", folder, *flags)


def by_xlatune(table):
    """The seconds of an epoch's steps."""
    import xlatune
    from xlatune.metrics.hooks import Hook
    from xlatune.training.inputs import RunInputs
    from xlatune.training.launch import launch

    times = []

    class Clock(Hook):
        def before_step(self, step):
            times.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        steps = -(-len(table) // BATCH) + 1  # the last only stops the clock
        config = xlatune.ClassificationConfig(folder, max_steps=steps, save_strategy="no", **SHARED)
        launch(config, RunInputs(train_dataset=table, hooks=[Clock()]))
    return times[-1] - times[0]


def by_transformers(table):
    os.environ["USE_TORCH_XLA"] = "0"
    import peft
    import torch
    import transformers

    words, classes = transformers.AutoTokenizer.from_pretrained(MODEL), pandas.factorize(table.category)[0]
    options = {"num_labels": classes.max().item() + 1, "pad_token_id": words.pad_token_id, "dtype": "float32"}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, **options)
    model = peft.get_peft_model(
        model, peft.LoraConfig(task_type="SEQ_CLS", r=16, lora_alpha=32, target_modules="all-linear")
    )
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, started = torch.optim.AdamW(trained, 5e-4), time.perf_counter()
    for rows in torch.randperm(len(table), generator=torch.manual_seed(0)).split(BATCH):
        inputs = words(table.text.iloc[rows].tolist(), padding=True, return_tensors="pt")
        optimizer.zero_grad()
        model(**inputs, labels=torch.tensor(classes)[rows]).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
    return time.perf_counter() - started


def speed(train):
    cases = {"xlatune": by_xlatune, "transformers and peft": by_transformers}
    rows = ((name, f"{in_child(run, few_of_each(train)):.0f}") for name, run in cases.items())
    print_table(["program", "seconds an epoch"], rows)


if __name__ == "__main__":
    {"learning": learning, "speed": speed, "reward": reward}[sys.argv[1]](*sys.argv[2:])
