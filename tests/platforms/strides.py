"""TorchTPU's `where` gives a contiguous result, and its backward program is compiled for the strides of torch's own."""

import json

import torch

torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE


def error(function):
    values, mask = torch.randn(3, 4, 5, 5), torch.ones(5, 5, dtype=torch.bool).tril()
    gradients = []
    for device, run in (("cpu", function), ("tpu", torch.compile(function, backend="tpu", dynamic=False))):
        leaf = values.to(device).detach().requires_grad_()
        run(leaf, mask.to(device)).sum().backward()
        gradients.append(leaf.grad.cpu())
    return float((gradients[1] - gradients[0]).norm() / gradients[0].norm())


view = error(lambda x, mask: torch.where(mask, x.transpose(0, 1), 0.0).exp().contiguous())
copy = error(lambda x, mask: torch.where(mask, x.transpose(0, 1).contiguous(), 0.0).exp())
print(json.dumps({"view": view, "copy": copy}))
