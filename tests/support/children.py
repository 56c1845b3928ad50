"""Child processes that outlive a test: XLA fixes its device count once a process, and starting one is slow."""

import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import pytest

import xlatune
from tests.support.servers import free_port
from xlatune.config.registry import OBJECTIVES
from xlatune.training import fallback
from xlatune.training.inputs import RunInputs
from xlatune.training.launch import launch

# Tiny models spend their time in LLVM, not in the code that it makes.
QUICK_COMPILER = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1 --xla_cpu_multi_thread_eigen=false"
)
# Its processes start with the slow imports done, and with no runtime started.
WARM = multiprocessing.get_context("forkserver")
WARM.set_forkserver_preload(["tests.support.preloaded"])


class Child:
    def __init__(self, devices, **environment):
        self.devices = devices
        self._pool = ProcessPoolExecutor(1, WARM, _start, (environment,))

    def call(self, function, *args, **kwargs):
        return self.submit(function, *args, **kwargs).result(timeout=900)

    def submit(self, function, *args, **kwargs):
        return self._pool.submit(function, *args, **kwargs)

    def settings(self, settings):
        return settings | {"backend": "xla", "num_devices": self.devices}

    def train(self, settings):
        self.call(train, self.settings(settings))
        return settings["output_dir"]

    def close(self):
        self._pool.shutdown()


class Ranks:
    """Processes that stay in one real process group, and take run after run as torchrun's would."""

    def __init__(self, devices, backend="cpu"):
        self.devices, self._backend = devices, backend
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
        shared |= {"WORLD_SIZE": str(devices), "LOCAL_WORLD_SIZE": str(devices)}
        self._children = [Child(1, RANK=str(index), LOCAL_RANK=str(index), **shared) for index in range(devices)]

    def call(self, function, *args):
        futures = [child.submit(function, *args) for child in self._children]
        return [future.result(timeout=900) for future in futures]

    def train(self, settings):
        self.call(train, settings | {"backend": self._backend})
        return settings["output_dir"]

    def close(self):
        for child in self._children:
            child.close()


def without_xla():
    """A new process in which transformers does not see torch_xla. TRL's own trainer fails on the CPU if it does."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _hide_xla)


def _hide_xla():
    os.environ["USE_TORCH_XLA"] = "0"


class ThisProcess:
    def train(self, settings):
        train(settings | {"backend": "cpu"})
        return settings["output_dir"]

    def close(self):
        pass


_FALL_BACK = fallback.instead_of_tuned


def _no_fallback(config, error):
    """A fault of the tuned step must fail its test, which fsdpv2 would pass."""
    raise error


def falling_back(function, *args):
    with patch.object(fallback, "instead_of_tuned", _FALL_BACK):
        return function(*args)


def _start(environment):
    fallback.instead_of_tuned = _no_fallback
    os.environ.pop("USE_TORCH_XLA", None)
    os.environ.update({"XLA_FLAGS": QUICK_COMPILER} | environment)
    if "RANK" in environment:
        import torch

        torch.set_num_threads(1)


def config_of(settings):
    """The key "objective" chooses the class of the settings."""
    settings = dict(settings)
    return OBJECTIVES[settings.pop("objective", "sft")].config(**settings)


def train(settings, **objects):
    return xlatune.train(config_of(settings), **objects)


def train_until(settings, step, **objects):
    """Interrupt the run with a real signal in that step. Only the last process of a group gets it."""
    from xlatune.metrics.hooks import Hook

    class Interrupt(Hook):
        def before_step(self, now):
            if now == step and int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
                signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        launch(config_of(settings), RunInputs(hooks=[Interrupt()], **objects))
    return settings["output_dir"]
