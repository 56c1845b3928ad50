"""What rounding the large matmuls to int8 costs in held-out loss.

python -m benchmarks.int8 MESSAGES.jsonl [STEPS]

The file's last 32 records are held out.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.children import in_child, print_table

HELD_OUT = 32
SETTINGS = {"model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct", "backend": "xla", "dtype": "float32"}
SETTINGS |= {"use_peft": True, "max_length": 384, "per_device_train_batch_size": 1, "learning_rate": 5e-4}
SETTINGS |= {"gradient_checkpointing": False, "save_strategy": "no"}


def held_out_loss(**settings):
    import xlatune

    with tempfile.TemporaryDirectory() as output:
        return xlatune.train(xlatune.SFTConfig(output_dir=output, **SETTINGS, **settings)).log_history[-1]["eval_loss"]


def main(data, steps=100):
    lines = Path(data).read_text().splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as folder:
        given = {"dataset_name": f"{folder}/train.jsonl", "eval_dataset_name": f"{folder}/held_out.jsonl"}
        Path(given["dataset_name"]).write_text("".join(lines[:-HELD_OUT]))
        Path(given["eval_dataset_name"]).write_text("".join(lines[-HELD_OUT:]))
        rounded, plain = (
            in_child(held_out_loss, matmul_precision=precision, max_steps=int(steps), **given)
            for precision in ("int8", "default")
        )
    print_table(
        ["unrounded", "int8", "difference"], [[f"{plain:.4f}", f"{rounded:.4f}", f"{rounded / plain - 1:+.2%}"]]
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
