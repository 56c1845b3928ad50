"""Linear recurrences over packed sequences, a chunk of tokens at a time: gated delta nets and Mamba 2.

A head's state S is keys by values. Each token decays it, writes to it, and then reads it with its query:

    S = exp(decay) S;    S += key ⊗ beta (value - key S);    output = query S

With no beta it writes its value as it is. Within a chunk that is attention, so only the states between
chunks are found in turn. Masks keep examples apart, so nothing at all passes from one to the next.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class State(NamedTuple):
    """The size of one layer's state."""

    heads: int
    key_width: int
    value_width: int


class Recurrence:
    """As it suits eager torch. It computes in fp32."""

    chunk = 64  # tokens; a power of two
    continues = False  # the first example began before these tokens

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, segments: Tensor
    ) -> Tensor:
        """All are [sequences, length, heads, width]. beta's width is 1, and decay's is 1 or the keys'."""
        length, dtype = segments.shape[1], value.dtype

        def chunks(tensor: Tensor) -> Tensor:
            """[chunks, sequences, heads, tokens, width]"""
            padded = F.pad(tensor, (0, 0, 0, 0, 0, -length % self.chunk))
            # TorchTPU's compiled backward pass would misread what `where` makes of a view: see docs/backends.md.
            return padded.unflatten(1, (-1, self.chunk)).permute(1, 0, 3, 2, 4).contiguous()

        query, key, value, decay = (chunks(tensor).float() for tensor in (query, key, value, decay))
        examples = chunks(segments[:, :, None, None])
        places = torch.arange(self.chunk, device=segments.device, dtype=torch.int32)
        has_vision = ((examples == examples.mT) & (places[:, None] >= places))[..., None]
        last_before = torch.cat([examples[:1] - int(not self.continues), examples[:-1]])[..., -1:, :]

        so_far = torch.where(has_vision, decay[..., None, :, :], 0.0).sum(-2)  # since the example or the chunk began
        between = torch.where(has_vision, so_far[..., None, :] - so_far[..., None, :, :], -torch.inf).exp()
        from_state = torch.where(examples == last_before, so_far.exp(), 0.0)
        to_state, kept = (key * between[..., -1, :, :]).mT, from_state[..., -1, :, None]

        def scores(left: Tensor) -> Tensor:
            if decay.shape[-1] == 1:
                return (left @ key.mT) * between[..., 0]
            return (left[..., None, :] * key[..., None, :, :] * between).sum(-1)

        if beta is None:
            states = _States.apply(self, kept, None, to_state @ value)
        else:
            beta = chunks(beta).float()
            solver = self.inverse(torch.where(places[:, None] > places, scores(key * beta), 0.0), dtype)
            value, recalled = solver @ (value * beta), solver @ (key * beta * from_state)
            states = _States.apply(self, kept, -(to_state @ recalled), to_state @ value)
            value = value - recalled @ states
        output = (query * from_state) @ states + scores(query) @ value
        return output.to(dtype).permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length].contiguous()

    def states(self, kept: Tensor, mixed: Tensor | None, added: Tensor, reverse: bool) -> Tensor:
        """The state on reaching each chunk, from 0 by S = kept * S + mixed @ S + added. It needs no gradient."""
        found, way = [torch.zeros_like(added[0])], -1 if reverse else 1
        for index in range(len(added))[::way][:-1]:
            found.append(kept[index] * found[-1] + added[index] + (0 if mixed is None else mixed[index] @ found[-1]))
        return torch.stack(found[::way])

    def inverse(self, lower: Tensor, dtype: torch.dtype) -> Tensor:
        """Of the identity plus `lower`, which is 0 on and above its diagonal. The run computes in `dtype`."""
        identity = torch.eye(lower.shape[-1], device=lower.device).expand_as(lower)
        return torch.linalg.solve_triangular(lower, identity, upper=False, unitriangular=True)


class TpuRecurrence(Recurrence):
    """A TPU solves a triangular system a row at a time, so this inverts it by matmuls."""

    chunk = 128  # its lanes

    def matmul(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        return left @ right

    def inverse(self, lower: Tensor, dtype: torch.dtype) -> Tensor:
        return _Inverse.apply(lower, self, dtype)


class _States(torch.autograd.Function):
    """The gradient of what a chunk leaves follows the same recurrence, backwards and transposed."""

    @staticmethod
    def forward(ctx: Any, recurrence: Recurrence, kept: Tensor, mixed: Tensor | None, added: Tensor) -> Tensor:
        ctx.recurrence, states = recurrence, recurrence.states(kept, mixed, added, reverse=False)
        ctx.save_for_backward(kept, mixed, states)
        return states

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor | None, Tensor]:
        kept, mixed, states = ctx.saved_tensors
        left = ctx.recurrence.states(kept, None if mixed is None else mixed.mT, grad, reverse=True)
        return None, (left * states).sum_to_size(kept.shape), None if mixed is None else left @ states.mT, left


class _Inverse(torch.autograd.Function):
    """Each round doubles the inverted diagonal blocks: [[P, 0], [C, Q]]⁻¹ has -Q⁻¹ C P⁻¹ where C was."""

    @staticmethod
    def forward(ctx: Any, lower: Tensor, recurrence: TpuRecurrence, dtype: torch.dtype) -> Tensor:
        places = torch.arange(lower.shape[-1], device=lower.device, dtype=torch.int32)
        apart = places[:, None] ^ places  # its highest bit is the round that joins the two places
        inverse = (apart == 0).float() - torch.where(apart == 1, lower, 0.0)
        for bit in range(1, lower.shape[-1].bit_length() - 1):
            corners = torch.where(apart >> bit == 1, lower, 0.0)
            inverse = inverse - recurrence.matmul(recurrence.matmul(inverse, corners, dtype), inverse, dtype)
        ctx.recurrence, ctx.dtype = recurrence, dtype
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        matmul, flipped = ctx.recurrence.matmul, ctx.saved_tensors[0].mT
        return -matmul(matmul(flipped, grad, ctx.dtype), flipped, ctx.dtype), None, None
