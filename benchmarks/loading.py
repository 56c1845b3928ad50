"""Host memory while a random model of about 1B weights is loaded onto 4 ranks, and onto 4 virtual XLA devices.

python -m benchmarks.loading
"""

import tempfile
from contextlib import suppress
from pathlib import Path

from benchmarks.children import PeakMemory, in_child, print_table
from tests.support import tiny
from tests.support.children import Child, Ranks

LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
MIB = 2**20


def write_model(folder):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from xlatune.checkpoint import tensorfile
    from xlatune.utils import storage

    config = LlamaConfig(**LLAMA_1B, tie_word_embeddings=True, dtype="bfloat16")
    with torch.device("meta"):
        shapes = {name: tuple(p.shape) for name, p in LlamaForCausalLM(config).named_parameters()}
    noise = (torch.randn(2**20) * 0.02).bfloat16()
    tensors = {
        name: tensorfile.Promise(
            shape,
            torch.bfloat16,
            lambda shape=shape: noise.repeat(torch.Size(shape).numel() // 2**20 + 1)[: torch.Size(shape).numel()],
        )
        for name, shape in shapes.items()
    }
    storage.write(storage.locate(f"{folder}/model.safetensors"), tensorfile.serialise(tensors))
    config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)


class _Loaded(Exception):
    pass


def load(settings):
    """Stops after loading. Returns, in bytes: the peak above a bare start, what devices hold, the largest tensor."""
    from unittest.mock import patch

    import xlatune
    from xlatune.result import TrainResult
    from xlatune.training import launch

    figures, start = [], launch.start

    def measured_start(*args):
        backend = start(*args)
        from xlatune.training import run

        whole_run, load = run.run, backend.load

        def measured_load(job):
            load(job)
            meta_model = job.meta_model
            held = sum(weight.nbytes for weight in meta_model.weights) + 2 * sum(
                weight.nbytes for weight in meta_model.trained
            )
            figures.extend(
                [held * len(backend.devices) / backend.mesh.fsdp, max(weight.nbytes for weight in meta_model.weights)]
            )
            raise _Loaded

        def until_loaded(*args):
            run.run = whole_run
            with PeakMemory() as memory, suppress(_Loaded):
                whole_run(*args)
            figures.insert(0, memory.peak - memory.start)
            return TrainResult("", 0, None, [])

        backend.load, run.run = measured_load, until_loaded
        return backend

    with patch.object(launch, "start", measured_start):
        xlatune.train(xlatune.SFTConfig(**settings))
    return figures


def main():
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        in_child(write_model, folder)
        data = tiny.write_jsonl(Path(folder, "data.jsonl"), tiny.chats(20))
        shared = {
            "model_name_or_path": folder,
            "dataset_name": data,
            "output_dir": f"{folder}/out",
            "dtype": "bfloat16",
            "use_peft": True,
        }
        for name, changes in {
            "cpu, LoRA": {},
            "cpu, QLoRA": {"load_in_4bit": True},
            "xla, LoRA": {"backend": "xla", "num_devices": 4},
        }.items():
            processes = Child(4) if name.startswith("xla") else Ranks(4)
            results = processes.call(load, shared | {"backend": "cpu"} | changes)
            processes.close()
            peak, held, largest = results if name.startswith("xla") else max(results)
            rows.append([name, *(f"{size / MIB:,.0f}" for size in (peak, held, peak - held, 2 * largest))])
    print_table(
        ["case", "peak above a bare start, MiB", "held on its devices", "the rest", "twice the largest tensor"], rows
    )


if __name__ == "__main__":
    main()
