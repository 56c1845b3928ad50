"""xlatune and TRL in turn on XLA: the same model, examples, fp32, LoRA r=16 on all linear layers, checkpointing.

python -m benchmarks.xla_vs_trl MESSAGES.jsonl
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from benchmarks import trl_peer, xlatune_runs
from benchmarks.children import in_child, print_table

WARM_UP, TIMED = 3, 12  # steps; TRL compiles in each of its first three


def trl(args, data, **settings):
    os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES=str(args.devices), TF_CPP_MIN_LOG_LEVEL="2")
    import torch_xla.debug.metrics as metrics

    # Under SPMD the Trainer takes this batch size as the global one.
    settings |= {"dtype": "float32", "bf16": False, "per_device_train_batch_size": args.devices}
    steps = trl_peer.train(args.model, data, settings | {"max_length": args.max_length}, lora=True, xla=True)
    return steps, metrics.counter_value("UncachedCompile")


def ours(args, data, **settings):
    settings |= {"backend": "xla", "num_devices": args.devices, "per_device_train_batch_size": 1, "use_peft": True}
    return xlatune_runs.train(args.model, data, settings | {"dtype": "float32", "max_length": args.max_length})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, help="keep only the model's first layers")
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--max_length", type=int, default=512)
    parser.add_argument("--examples", type=int, default=32, help="in the epoch that is timed with its compilations")
    parser.add_argument("--cases", nargs="+", default=["trl-warm", "xlatune-warm", "trl-cold", "xlatune-cold"])
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        if args.layers:
            args.model = in_child(xlatune_runs.first_layers, args.model, args.layers, folder)
        few = Path(folder, "few.jsonl")
        few.write_text("".join(Path(args.data).read_text().splitlines(keepends=True)[: args.examples]))
        warm = {"max_steps": WARM_UP + TIMED, "logging_steps": WARM_UP}
        cold = {"num_train_epochs": 1, "logging_steps": 10}
        cases = {
            "trl-warm": (trl, args.data, warm | {"packing": True, "pad_to_multiple_of": args.max_length}),
            "xlatune-warm": (ours, args.data, warm),
            "trl-cold": (trl, str(few), cold),
            "xlatune-cold": (ours, str(few), cold),
        }
        rows = []
        for name in args.cases:
            function, data, settings = cases[name]
            steps, compilations = in_child(function, args, data, **settings)
            seconds, tokens = map(sum, zip(*steps[WARM_UP if name.endswith("warm") else 0 :], strict=True))
            rows.append([name, tokens, f"{seconds:.1f}", f"{tokens / seconds:.1f}", compilations])
            print(time.strftime("%X"), *rows[-1], steps, flush=True)
    print_table(["case", "trained tokens", "seconds", "trained tokens a second", "compilations"], rows)


if __name__ == "__main__":
    main()
