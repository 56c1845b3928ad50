"""A miniature again, in the low-bit form that its publisher also gives."""

import json
import shutil
from pathlib import Path

import torch

from tests.support import miniatures
from tests.support.miniatures.files import save


def _again(source, folder, quantisation, convert):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*.safetensors*"), dirs_exist_ok=True)
    config = json.loads(Path(source, "config.json").read_text()) | {"quantization_config": quantisation}
    tensors = {key: part for name, tensor in miniatures.tensors(source).items() for key, part in convert(name, tensor)}
    save(folder, config, tensors, shards=3)
    return str(folder)


def mxfp4(source, folder):
    """openai/gpt-oss-20b: the experts alone, outputs by inputs, with an exponent for each 32 weights."""
    generator = torch.Generator().manual_seed(0)

    def convert(name, tensor):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return [(name, tensor)]
        grid = len(tensor), tensor.shape[2], tensor.shape[1] // 32
        blocks = torch.randint(256, (*grid, 16), generator=generator, dtype=torch.uint8)
        exponents = torch.randint(119, 124, grid, generator=generator, dtype=torch.uint8)
        return [(f"{name}_blocks", blocks), (f"{name}_scales", exponents)]

    left = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return _again(source, folder, {"modules_to_not_convert": left, "quant_method": "mxfp4"}, convert)


def fp8(source, folder):
    """Qwen/Qwen3-30B-A3B-FP8, with blocks of 32 by 32 where it has 128 by 128."""

    def convert(name, tensor):
        if not name.endswith("_proj.weight"):
            return [(name, tensor)]
        blocks = tensor.float().unflatten(1, (-1, 32)).unflatten(0, (-1, 32))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        codes = (blocks / scales).view(tensor.shape).to(torch.float8_e4m3fn)
        return [(name, codes), (f"{name}_scale_inv", scales[:, 0, :, 0].contiguous())]

    quantisation = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [32, 32]}
    return _again(source, folder, quantisation, convert)
