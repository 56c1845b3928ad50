"""Moving tensors to the mesh and back without torch_xla's private calls."""

from collections.abc import Sequence

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
from torch import Tensor

from xlatune.backends.xla.spmd.sharding import Sharding, Spec
from xlatune.distributed.mesh import AXES, Mesh


class PublicSharding(Sharding):
    @classmethod
    def of_this_host(cls, mesh: Mesh) -> "PublicSharding":
        """Each device is sent its own number, and this host reads those that it can."""
        everywhere = cls(mesh, range(mesh.size))
        numbers = torch.arange(mesh.size, dtype=torch.int32).split(1)
        sent = everywhere.from_shards(numbers, {0: AXES}, (mesh.size,))
        return cls(mesh, [int(number) for number in everywhere.shards_of(sent)])

    def from_shards(self, shards: Sequence[Tensor], spec: Spec, shape: Sequence[int]) -> Tensor:
        """torch_xla takes a whole tensor, but reads only this host's parts of it."""
        whole = torch.empty(tuple(shape), dtype=shards[0].dtype)
        for device, shard in zip(self.devices, shards, strict=True):
            part = whole[self.mesh.region(device, tuple(shape), spec)]
            part.copy_(shard[tuple(map(slice, part.shape))])
        partition = self.partition(spec, len(shape))
        if all(partition):  # a ShardingSpec needs one dimension whole. This way keeps a copy on the host
            return xs.mark_sharding(whole.to(torch_xla.device()), self.xla_mesh, partition).global_tensor
        return xm.send_cpu_data_to_device([whole], torch_xla.device(), xs.ShardingSpec(self.xla_mesh, partition))[0]

    def shards_of(self, tensor: Tensor) -> list[Tensor]:
        xm.wait_device_ops()
        return [shard.data for shard in xs.XLAShardedTensor(tensor.detach()).local_shards]
