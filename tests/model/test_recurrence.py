"""Chunked recurrences and convolutions over packed sequences, against a token at a time on each example alone."""

import random

import pytest
import torch
from torch.nn import functional as F
from transformers.models.lfm2 import modeling_lfm2 as lfm2

from tests.backends.xla import inside
from tests.support import oracle
from xlatune.model.linear_attention import hybrids
from xlatune.model.linear_attention.recurrence import Recurrence, TpuRecurrence


def token_by_token(query, key, value, decay, beta):
    """Of one example: [length, heads, width]."""
    state, outputs = torch.zeros(key.shape[1], key.shape[2], value.shape[2]), []
    for token in range(len(key)):
        state = state * decay[token, :, :, None].exp()
        written = value[token] if beta is None else beta[token] * (value[token] - (key[token, :, None] @ state)[:, 0])
        state = state + key[token, :, :, None] * written[:, None]
        outputs.append((query[token, :, None] @ state)[:, 0])
    return torch.stack(outputs)


def random_lengths(seed):
    rng = random.Random(seed)
    lengths = [rng.choice([1, 2, 64, 128, rng.randint(3, 150)]) for _ in range(rng.randint(2, 5))]
    return lengths, torch.arange(1, len(lengths) + 1).repeat_interleave(torch.tensor(lengths))[None].int()


def largest_error(recurrence, seed, device="cpu"):
    """By turns: a gated delta net, one that decays by channel, and Mamba 2. The decay is slow, so a leak is large."""
    torch.manual_seed(seed)
    lengths, segments = random_lengths(seed)
    query, key, value, decay, beta = (torch.randn(1, sum(lengths), 2, n) for n in (8, 8, 6, [1, 8, 1][seed % 3], 1))
    given = [query, F.normalize(key + 1, dim=-1), value, -0.02 * decay.abs(), *[beta.sigmoid()] * (seed % 3 < 2)]
    grad = torch.randn(value.shape)

    ours = [tensor.to(device, copy=True).requires_grad_() for tensor in given]
    got = recurrence(*[*ours, None][:5], segments.to(device))
    pieces = zip(*(tensor.requires_grad_()[0].split(lengths) for tensor in given), strict=True)
    want = torch.cat([token_by_token(*[*piece, None][:5]) for piece in pieces])[None]
    found = got, *torch.autograd.grad(got, ours, grad.to(device))
    pairs = zip(found, (want, *torch.autograd.grad(want, given, grad)), strict=True)
    return max(((a.cpu() - b).norm() / b.norm()).item() for a, b in pairs)


@pytest.mark.parametrize("kind", [Recurrence, TpuRecurrence])
@pytest.mark.parametrize("seed", range(9))
def test_packed_examples_get_what_they_would_alone(kind, seed):
    assert largest_error(kind(), seed) < 1e-5


@pytest.mark.slow
def test_a_scan_that_is_wrong_is_dropped_and_the_run_is_still_right(xla, settings, chat_files, miniature):
    given = {"model_name_or_path": miniature("qwen3.5"), "data": "long", "max_length": 272, "max_steps": 1}
    given = xla(1).settings(settings(per_device_train_batch_size=4, attention_kernel="splash", use_peft=True, **given))
    said, result = xla(1).call(inside.train_with_forgetful_scan, given)
    assert "The scan over a recurrence's chunks is off by" in said
    with torch.no_grad():
        loss = oracle.mean_loss(oracle.load(miniature("qwen3.5")), list(oracle.labelled(None, chat_files["long"][1])))
    assert result.log_history[0]["loss"] == pytest.approx(loss.item(), abs=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_a_convolution_stays_within_its_example(miniature, seed):
    assert hybrids.prepare(oracle.load(miniature("lfm2")))
    torch.manual_seed(seed)
    (lengths, segments), size = random_lengths(seed), 2 + seed % 3
    tokens, weight, bias = torch.randn(1, 5, sum(lengths)), torch.randn(5, size), torch.randn(5)
    alone = [F.conv1d(F.pad(part, (size - 1, 0)), weight[:, None], bias, groups=5) for part in tokens.split(lengths, 2)]
    packed = lfm2.causal_conv1d_fn(tokens, weight, bias, seq_idx=hybrids.Packing(segments, Recurrence()))
    torch.testing.assert_close(packed, torch.cat(alone, 2))
    torch.testing.assert_close(lfm2.causal_conv1d_fn(tokens[..., : lengths[0]], weight, bias), alone[0])
