"""Runs in vLLM's environment: builds its models on the CPU, and loads adapters into them. No kernel runs."""

import json
import sys
import typing
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file
from vllm import distributed
from vllm.config import LoRAConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.config.lora import MaxLoRARanks
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.fused_moe import RoutedExperts, TritonExperts
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import ModelRegistry, supports_lora
from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

MAX_RANK = max(typing.get_args(MaxLoRARanks))


def traits(architectures):
    found = {}
    for name in ModelRegistry.get_supported_archs() & architectures:
        kind = ModelRegistry.models[name].load_model_cls()
        ModelRegistry.register_model(name, kind)  # or vLLM starts a process to inspect it
        found[name] = {"lora": supports_lora(kind), "stacked": getattr(kind, "is_3d_moe_weight", False)}
    return found


def faults(base, adapters, store):
    """adapter -> why it is not served, or None."""
    model = ModelConfig(base, config_format="hf", dtype="float32", max_model_len=64, enforce_eager=True)
    try:
        config = VllmConfig(model_config=model, lora_config=LoRAConfig(max_lora_rank=MAX_RANK))
    except ValueError as error:
        if "SupportsLoRA" not in str(error):
            raise
        return dict.fromkeys(adapters, str(error))
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, store.as_uri(), 0, "gloo")
        distributed.initialize_model_parallel()
        runner, built = LoRAModelRunnerMixin(), initialize_model(config)
        for layer in built.modules():
            if isinstance(layer, RoutedExperts):  # for other layers, this needs vLLM's compiled CPU operations
                layer.quant_method.process_weights_after_loading(layer)
        runner.load_lora_model(built, config, torch.device("cpu"))
        found = {adapter: fault(runner.lora_manager, built, adapter) for adapter in adapters}
        distributed.destroy_model_parallel()
    return found


def fault(manager, model, adapter):
    """Each tensor of the adapter is filled with a number of its own, so the numbers in vLLM's buffers count them."""
    manager.remove_all_adapters()
    try:
        manager.add_adapter(LoRARequest("adapter", 1, adapter))
    except Exception as error:
        return repr(error)
    numbers = set()
    for layer in model.lora_manager.modules.values():
        for name, buffers in vars(layer).items():
            if name.endswith(("lora_a_stacked", "lora_b_stacked")):
                numbers.update(*(buffer[buffer != 0].unique().tolist() for buffer in buffers))
    stored = len(load_file(Path(adapter, "adapter_model.safetensors")))
    return None if len(numbers) == stored else f"{len(numbers)} of {stored} tensors land on a layer"


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    asked = json.loads((folder / "asked.json").read_text())
    report = {"max_rank": MAX_RANK, "classes": traits(asked["architectures"]), "faults": {}}
    # The only experts that take adapters have a kernel for GPUs alone.
    with mock.patch.object(TritonExperts, "_supports_current_device", return_value=True):
        for base, adapters in asked["adapters"].items():
            report["faults"] |= faults(base, adapters, folder / "store")
    (folder / "report.json").write_text(json.dumps(report))
