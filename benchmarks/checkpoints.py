"""How long a save pauses training, and whether a run that is killed 20 times ends with the same bits.

python -m benchmarks.checkpoints [pause] [kills]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from benchmarks.children import in_child, print_table
from tests.support import tiny
from tests.support.children import train
from tests.support.kills import kill_and_resume


def pause(settings):
    """Before each save, with the last one written, time a bare copy of the same state to the host."""
    from xlatune.backends.xla.runtime import environment

    environment.prepare(None, settings["num_devices"])
    from xlatune.training.loop import Loop

    save, times = Loop._save, []

    def timed(loop, reason):
        loop.saver.wait()
        loop._catch_up()
        moments = [time.perf_counter()]
        copy = [*loop.backend.weight_shards(), *loop.backend.moment_shards()]
        moments.append(time.perf_counter())
        del copy
        moments.append(time.perf_counter())
        save(loop, reason)
        moments.append(time.perf_counter())
        loop.saver.wait()
        times.append((moments[1] - moments[0], moments[3] - moments[2], time.perf_counter() - moments[3]))

    with patch.object(Loop, "_save", timed):
        train(settings)
    return [statistics.median(column) for column in zip(*times, strict=True)]


def main(parts):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shared = {
            "dataset_name": tiny.write_jsonl(folder / "data.jsonl", tiny.chats(110)),
            "max_length": 128,
            "logging_steps": 1,
            "save_total_limit": 1,
        }
        if "pause" in parts:
            model = tiny.model(
                folder / "large", hidden_size=1024, intermediate_size=4096, num_hidden_layers=3, initializer_range=0.02
            )
            given = shared | {
                "model_name_or_path": model,
                "per_device_train_batch_size": 1,
                "max_steps": 5,
                "save_steps": 1,
            }
            rows = []
            for backend, devices in (("cpu", 1), ("xla", 4)):
                copy, paused, written = in_child(
                    pause, given | {"backend": backend, "num_devices": devices, "output_dir": f"{name}/{backend}"}
                )
                rows.append([backend, f"{copy:.3f}", f"{paused:.3f}", f"{paused / copy:.2f}", f"{written:.2f}"])
            print_table(["backend", "copy to the host, s", "pause, s", "ratio", "writing in the background, s"], rows)
        if "kills" in parts:
            given = shared | {
                "model_name_or_path": tiny.model(folder / "tiny"),
                "use_peft": True,
                "lora_dropout": 0.1,
                "max_steps": 60,
                "save_steps": 2,
            }
            rows = []
            for backend in ("cpu", "xla"):
                outputs = [folder / f"{backend}-{kind}" for kind in ("unbroken", "killed")]
                in_child(train, given | {"backend": backend, "output_dir": outputs[0]})
                inside = kill_and_resume(given | {"backend": backend, "output_dir": outputs[1]}, kills=20, seed=0)
                weights = {(output / "adapter_model.safetensors").read_bytes() for output in outputs}
                rows.append([backend, len(inside), sum(inside), "yes" if len(weights) == 1 else "NO"])
            print_table(["backend", "kills", "inside a save", "same bits as an unbroken run"], rows)


if __name__ == "__main__":
    main(sys.argv[1:] or ["pause", "kills"])
