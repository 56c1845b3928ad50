"""Which of a model's layers are held in 4 bits, and where their codes come from."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from xlatune.config import RunConfig
from xlatune.errors import UserError
from xlatune.model.loading import low_bit
from xlatune.model.loading.files import ModelFiles
from xlatune.model.loading.pretrained import PretrainedTensors
from xlatune.model.lora.layers import plain_name
from xlatune.model.moe import experts
from xlatune.model.quantization import four_bit


class FourBitLayers:
    def __init__(
        self,
        config: RunConfig,
        files: ModelFiles,
        dtype: torch.dtype,
        stored: Callable[[], PretrainedTensors],
        read: Callable[[Sequence[str], tuple[int, ...]], Tensor],
    ) -> None:
        """`stored` opens the model's files, and `read` gives the tensor of some paths in plain floats."""
        self._config, self._files, self._dtype, self._stored, self._read = config, files, dtype, stored, read
        self._form = low_bit.form_of(files.raw_config(), files.name)
        self._last: tuple[nn.Module, four_bit.Codes] | None = None

    def convert_linears(self, model: Any, held_as: type[four_bit.FourBitLinear] | None) -> None:
        if held_as is None:
            raise UserError("xla_strategy=classic has no 4-bit weights. Use xla_strategy=spmd, or a 16-bit model.")
        if not self._config.use_peft:
            raise UserError(f"{self._files.name} is in 4 bits, which cannot be trained whole. Add use_peft=true.")
        head = set(model.get_output_embeddings().modules())
        for path, layer in list(model.named_modules()):
            if four_bit.can_quantise(layer) and layer not in head and (kind := self._kind_of(path)):
                held_as.convert(layer, kind, self._dtype)

    def _kind_of(self, path: str) -> str | None:
        if self._form != low_bit.BITSANDBYTES:
            return self._config.bnb_4bit_quant_type
        name = plain_name(f"{path}.weight")
        if not self._files.config_only:
            return four_bit.published_kind(self._stored(), name)
        settings = self._files.raw_config()["quantization_config"]
        is_skipped = any(f".{layer}." in f".{name}" for layer in settings.get("llm_int8_skip_modules") or ())
        return None if is_skipped else settings.get("bnb_4bit_quant_type", "fp4")

    def convert_experts(self, model: Any, held_as: type[four_bit.FourBitLinear], rounds: bool) -> None:
        """Those in MXFP4 stay as they are, asked or not. Rounding them again would only lose."""
        paths = {module: path for path, module in model.named_modules()}
        for module in experts.expert_modules(model):
            for name in experts.stack_names(module):
                weight = getattr(module, name)
                is_mxfp4 = self._form == low_bit.MXFP4 and (
                    self._files.config_only or self._stored().is_decoded(plain_name(f"{paths[module]}.{name}"))
                )
                can_round = rounds and weight[0].numel() % four_bit.BLOCK == 0
                if not weight.requires_grad and (is_mxfp4 or can_round):
                    delattr(module, name)
                    kind = low_bit.MXFP4 if is_mxfp4 else self._config.bnb_4bit_quant_type
                    stack = four_bit.FourBitStack(weight, module.is_transposed, held_as, kind, self._dtype)
                    setattr(module, name, stack)

    def codes_of(self, layer: four_bit.FourBit, path: str) -> four_bit.Codes:
        # A layer's codes, scales and DoRA magnitudes are asked for one after the other.
        if self._last is None or self._last[0] is not layer:
            self._last = layer, self._read_codes(layer, path)
        return self._last[1]

    def _read_codes(self, layer: four_bit.FourBit, path: str) -> four_bit.Codes:
        stored, is_nested = self._stored(), self._config.use_bnb_nested_quant
        quantise = partial(four_bit.quantise, kind=layer.kind, dtype=self._dtype, nested=is_nested)
        if layer.kind == low_bit.MXFP4:
            name = plain_name(path)
            self._files.check_shape(name, stored.about(stored.keys_of(name)[0])[0], layer.shape)
            return four_bit.read_mxfp4(stored, name)
        if isinstance(layer, four_bit.FourBitStack):
            weight = self._read([path], layer.shape)
            return four_bit.stacked(map(quantise, weight.mT if layer.is_transposed else weight))
        if self._form == low_bit.BITSANDBYTES:
            return four_bit.read_published(stored, plain_name(f"{path}.weight"), layer.kind)
        weight = self._read([f"{path}.weight"], layer.shape[::-1] if layer.is_transposed else layer.shape)
        return quantise(weight.T if layer.is_transposed else weight)
