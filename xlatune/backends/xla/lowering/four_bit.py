"""4-bit layers on XLA. A plan's estimate builds them where torch_xla is not installed."""

from torch import Tensor

from xlatune.model.quantization.tiled import TiledFourBitLinear


class XlaFourBitLinear(TiledFourBitLinear):
    def barrier(self, tensor: Tensor) -> Tensor:
        if tensor.device.type == "xla":
            import torch_xla.core.xla_model as xm

            xm.optimization_barrier_([tensor])
        return tensor
