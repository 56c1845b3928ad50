"""Gives TorchTPU's device XLA's CPU runtime to run on. It is installed as sitecustomize, so children get it too."""

import importlib.abc
import importlib.util
import os
import sys


class _OneChip(importlib.abc.MetaPathFinder):
    """Changes TorchTPU's count of chips as its module loads, so that nothing has to import torch early."""

    def find_spec(self, name, path, target=None):
        if name != "torch_tpu._internal.utils.hardware":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        load = spec.loader.exec_module

        def load_and_change(module):
            load(module)
            module.get_tpu_device_count = lambda: 1
            sys.modules["torch"].backends.cuda.enable_flash_sdp(False)  # only a TPU runs that kernel

        spec.loader.exec_module = load_and_change
        return spec


os.environ.update(TPU_SKIP_MDS_QUERY="1", TORCH_TPU_TIER2_COMPILATION_CACHE="disabled")
os.environ["TPU_LIBRARY_PATH"] = os.path.join(os.path.dirname(__file__), "plugin.so")
sys.meta_path.insert(0, _OneChip())
