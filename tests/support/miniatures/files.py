"""A miniature's weights and small files. They are written directly, since `save_pretrained` would modernise them."""

import json
import re

import torch
import transformers
from safetensors.torch import save_file


def write(folder, name, content):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def card(folder, **front):
    lines = "".join(f"{key}: {value}\n" for key, value in front.items())
    write(
        folder,
        "README.md",
        f"---\nlibrary_name: transformers\n{lines}---\n\n# A miniature\n\nIts weights are random.\n",
    )


def draw(config, seed=0, fp32="$^"):
    """Under transformers' in-memory names, and large enough that a wrong mask moves the loss. Nothing is tied."""
    settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(json.loads(json.dumps(config)))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        state = getattr(transformers, config["architectures"][0])(settings).state_dict()
        drawn = {}
        for name, tensor in state.items():
            noise = 0.1 * torch.randn(tensor.shape)
            # Norms, decay rates and clipping bounds stay near their initial values.
            value = noise if tensor.ndim > 1 else tensor.float().clamp(-20, 20) + noise
            drawn[name] = value if re.search(fp32, name) else value.bfloat16()
    return drawn


def noise(*shape, seed):
    return (0.1 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).bfloat16()


def without_head(tensors):
    return {name: tensor for name, tensor in tensors.items() if name != "lm_head.weight"}


def renamed(tensors, prefixes):
    def rename(name):
        old = next((old for old in prefixes if name.startswith(old)), None)
        return name if old is None else prefixes[old] + name.removeprefix(old)

    return {rename(name): tensor for name, tensor in tensors.items()}


def under(tensors, old, new):
    return {new + name.removeprefix(old): tensor for name, tensor in tensors.items() if name.startswith(old)}


def one_by_one(tensors):
    """Three matrices for each expert, in place of two stacks for all."""
    split = {}
    for name, tensor in tensors.items():
        stem, _, last = name.rpartition(".")
        if not stem.endswith(".experts"):
            split[name] = tensor
            continue
        parts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}[last]
        for expert, stack in enumerate(tensor):
            for part, matrix in zip(parts, stack.chunk(len(parts)), strict=True):
                split[f"{stem}.{expert}.{part}.weight"] = matrix.clone()
    return split


def save(folder, config, tensors, shards=0, stem="model"):
    write(folder, "config.json", config)
    if not shards:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    names = sorted(tensors)
    files = [f"{stem}-{number + 1:05}-of-{shards:05}.safetensors" for number in range(shards)]
    places = {name: files[place * shards // len(names)] for place, name in enumerate(names)}
    for file in files:
        save_file({name: tensors[name] for name in names if places[name] == file}, folder / file, {"format": "pt"})
    size = sum(tensor.nbytes for tensor in tensors.values())
    write(folder, "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": places})
