"""Preparing data: how full the rows are, the time against TRL's, and how time and memory grow.

python -m benchmarks.data QUESTIONS_AND_ANSWERS.jsonl
"""

import argparse
import itertools
import json
import os
import tempfile
import time
from pathlib import Path

from benchmarks.children import PeakMemory, in_child, print_table

MODEL, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 2048


def ours(data):
    from xlatune import SFTConfig
    from xlatune.data.build import DataRequest, build_data
    from xlatune.data.tokenize import ModelLimits
    from xlatune.model.loading.files import ModelFiles

    config = SFTConfig(model_name_or_path=MODEL, output_dir="unused", dataset_name=data, max_length=LENGTH)
    tokenizer = ModelFiles(config).tokenizer()
    with PeakMemory() as memory:
        started = time.perf_counter()
        rows = build_data(DataRequest(config, tokenizer, ModelLimits(None, None, len(tokenizer)), 1)).train
        return time.perf_counter() - started, rows.fullness, memory.peak


def trl(data):
    """From the file to packed rows, with one process a core. Making the trainer around them is not counted."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    spent = []

    class Timed(SFTTrainer):
        def _prepare_dataset(self, *args, **kwargs):
            started = time.perf_counter()
            prepared = super()._prepare_dataset(*args, **kwargs)
            spent.append(time.perf_counter() - started)
            return prepared

    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        table = Dataset.from_json(data, cache_dir=folder)
        spent.append(time.perf_counter() - started)
        workers = os.cpu_count() if len(table) > 5000 else None  # starting them costs a small set more than it saves
        config = SFTConfig(
            folder,
            packing=True,
            max_length=LENGTH,
            assistant_only_loss=True,
            use_cpu=True,
            bf16=False,
            dataset_num_proc=workers,
        )
        rows = Timed(MODEL, config, train_dataset=table).train_dataset
        return sum(spent), sum(map(sum, rows["seq_lengths"])) / len(rows) / LENGTH, None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    args = parser.parse_args()
    records = [json.loads(line) for line in Path(args.data).read_text().splitlines()]
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(XLATUNE_CACHE=folder, USE_TORCH_XLA="0")

        def as_messages(count):
            """TRL needs them so. A number makes each one different."""
            path = Path(folder, f"{count}.jsonl")
            with path.open("w") as file:
                for number, record in zip(range(count), itertools.cycle(records)):
                    question = record["question"] if count == len(records) else f"{number}. {record['question']}"
                    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": record["answer"]}]
                    file.write(json.dumps({"messages": turns}) + "\n")
            return str(path)

        cases = [
            (ours, len(records)),
            (trl, len(records)),
            (ours, 20_000),
            (trl, 20_000),
            *((ours, size) for size in args.sizes),
        ]
        for function, count in cases:
            seconds, fullness, peak = in_child(
                function, args.data if function is ours and count == len(records) else as_messages(count)
            )
            name = "xlatune" if function is ours else "TRL"
            rows.append(
                [
                    name,
                    f"{count:,}",
                    f"{seconds:.1f}",
                    f"{1e6 * seconds / count:.0f}",
                    f"{fullness:.2%}",
                    f"{peak / 2**20:,.0f}" if peak else "",
                ]
            )
    print_table(["", "examples", "seconds", "µs an example", "rows full", "peak private MiB"], rows)


if __name__ == "__main__":
    main()
