"""Runs in Colab's environment: trains each of the given settings, noting what TorchTPU does."""

import json
import sys
import time
from unittest.mock import patch

import torch

import xlatune
from xlatune.backends.torchtpu import private
from xlatune.backends.torchtpu.backend import TorchTpuBackend


def watch(settings):
    seen, step = {"compilations": []}, TorchTpuBackend.train_step

    def keep(tensor):
        if tensor.shape[:-1].numel() == settings["per_device_train_batch_size"] * settings["max_length"]:
            seen["widest_kept"] = max(seen.get("widest_kept", 0), tensor.shape[-1])
        return tensor

    def noting(self, *args):
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            ticket = step(self, *args)
        seen["compilations"].append(private.compilations())
        return ticket

    torch._dynamo.utils.counters.clear()
    with patch.object(TorchTpuBackend, "train_step", noting):
        xlatune.train(xlatune.SFTConfig(**settings))
    return seen | {"graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"]}


def compiled_unasked():
    """Programs compiled for a long run of repeated operations, before anything reads their result."""
    value = torch.ones(37, 11).to("tpu")
    torch.accelerator.synchronize()
    before = private.compilations()
    for _ in range(300):
        value = (value * value).sin()
    time.sleep(1)  # it would happen on another thread
    return private.compilations() - before


runs = [watch(settings) for settings in json.loads(sys.argv[1])]
runs[-1]["compiled_unasked"] = compiled_unasked()
print(json.dumps(runs))
