import random

import pytest
import torch
from torch.nn import functional as F

from xlatune.model.attention.packed import Rule, plain


def one_example(query, key, value, window, softcap, sinks):
    key, value = (tensor.repeat_interleave(len(query) // len(key), 0) for tensor in (key, value))
    allowed = torch.ones(query.shape[1], query.shape[1], dtype=torch.bool).tril().triu(1 - (window or 10**6))
    if softcap is None and sinks is None:
        return F.scaled_dot_product_attention(query, key, value, allowed, scale=0.3)
    scores = query @ key.mT * 0.3
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores).masked_fill(~allowed, -torch.inf)
    if sinks is None:
        return scores.softmax(-1) @ value
    return torch.cat([scores, sinks[0, :, None, None].expand(-1, scores.shape[1], 1)], -1).softmax(-1)[..., :-1] @ value


def compare_with_sdpa(kernel, length, lengths, window, softcap, has_sinks=False, device="cpu"):
    """The largest error of the output and the gradients, against each example attended alone."""
    torch.manual_seed(0)
    used = sum(lengths)
    tensors = [torch.randn(1, heads, length, 16, device=device, requires_grad=True) for heads in (6, 2, 2)]
    numbers = torch.arange(1, len(lengths) + 1).repeat_interleave(torch.tensor(lengths))
    segments = F.pad(numbers, (0, length - used))[None].int().to(device)
    sinks = torch.randn(1, 6, device=device, requires_grad=True) if has_sinks else None
    got = kernel(*tensors, segments, Rule(0.3, window, softcap), sinks)[0, :used]
    pieces = zip(*(tensor[0, :, :used].split(lengths, 1) for tensor in tensors), strict=True)
    with torch.device(device):
        want = torch.cat([one_example(*piece, window, softcap, sinks) for piece in pieces], 1).transpose(0, 1)
    weights = torch.randn_like(want)
    results = [(output, *torch.autograd.grad(output, tensors + [sinks] * has_sinks, weights)) for output in (got, want)]
    return max((a - b).abs().max().item() for a, b in zip(*results, strict=True))


def random_case(seed):
    rng = random.Random(seed)
    lengths = [rng.randint(1, 30) for _ in range(rng.randint(1, 5))]
    return sum(lengths) + rng.randint(0, 9), lengths, rng.choice([None, 1, 7]), rng.choice([None, 1.5]), seed % 2 == 1


@pytest.mark.parametrize("seed", range(12))
def test_packed_examples_get_what_they_would_alone(seed):
    assert compare_with_sdpa(plain, *random_case(seed)) < 1e-4
