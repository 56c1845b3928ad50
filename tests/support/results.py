"""The tensors in a model's files, as any other program finds them."""

from pathlib import Path

from safetensors.torch import load_file


def tensors(folder):
    return {key: tensor for path in Path(folder).glob("*.safetensors") for key, tensor in load_file(path).items()}


def shapes(folder):
    return {key: tuple(tensor.shape) for key, tensor in tensors(folder).items()}
