"""From the command to the first step: how long it takes, and the longest time in which a pipe gets no output.

python -m benchmarks.startup MESSAGES.jsonl
"""

import itertools
import subprocess
import sys
import tempfile
import time

from benchmarks.children import print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED = "--use_peft --dtype float32 --max_length 512 --per_device_train_batch_size 1 --max_steps 1 --save_strategy no"
CASES = ["--backend cpu", "--backend cpu --num_devices 2", "--backend xla --num_devices 4"]


def row(case, data):
    with tempfile.TemporaryDirectory() as folder:
        words = f"sft --model_name_or_path {MODEL} --dataset_name {data} --output_dir {folder} {SHARED} {case}".split()
        times, said = [time.monotonic()], b""
        with subprocess.Popen([sys.executable, "-m", "xlatune", *words], stderr=subprocess.PIPE) as child:
            while b"step 1/1" not in said and (chunk := child.stderr.read1()):
                times.append(time.monotonic())
                said += chunk
            said += child.stderr.read()
    assert child.returncode == 0, said.decode()
    return [f"`{case}`", f"{times[-1] - times[0]:.0f}", f"{max(b - a for a, b in itertools.pairwise(times)):.1f}"]


if __name__ == "__main__":
    print_table(["case", "to the first step's end, s", "longest silence, s"], (row(c, sys.argv[1]) for c in CASES))
