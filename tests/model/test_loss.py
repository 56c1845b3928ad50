import pytest
import torch
from torch.nn import functional as F

from xlatune.model.loss import LossOps, chunk_length
from xlatune.model.ops import DeviceOps, TpuOps, WholeLogitsOps


@pytest.mark.parametrize("kind", [DeviceOps, TpuOps])
@pytest.mark.parametrize("length", [1, 4, 11])
def test_chunks_give_torchs_loss_accuracy_and_gradients_and_never_the_full_logits(kind, length):
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(8, 30), torch.randn(3, 11, 8, requires_grad=True)
    argmax = head(hidden).argmax(-1)
    targets = argmax.where(torch.rand(3, 11) < 0.5, torch.randint(30, (3, 11)))
    targets, widths = targets.masked_fill(torch.rand(3, 11) < 0.4, -1), []

    def capped(part):
        widths.append(part.shape[1])
        return torch.tanh(head(part)) * 9

    inputs = [hidden, *head.parameters()]
    ops = kind(None)
    ops.chunk_logits = 3 * length * 30
    got, hits = ops.loss(hidden, targets.int(), capped, inputs[1:], 30)
    with torch.no_grad():
        evaluated, evaluated_hits = ops.loss(hidden, targets.int(), capped, [], 30)
    logs, predicted = ops.predict(hidden, targets.int(), capped, 30)
    assert hits == evaluated_hits == (argmax == targets).sum() > 0 and predicted.equal(argmax.int())
    assert max(widths) == length
    want = F.cross_entropy(capped(hidden).flatten(0, 1), targets.flatten(), ignore_index=-1, reduction="sum")
    torch.testing.assert_close([got, evaluated, -logs.sum()], [want] * 3)
    torch.testing.assert_close(torch.autograd.grad(got / 7, inputs), torch.autograd.grad(want / 7, inputs))


@pytest.mark.parametrize(
    ("tokens", "rows", "expected"), [(8192, 1, 1024), (1024, 4, 256), (300, 1, 300), (64, 4096, 1)]
)
def test_a_chunk_of_a_large_vocabulary_stays_near_its_budget(tokens, rows, expected):
    assert chunk_length(tokens, rows, 128256, LossOps.chunk_logits) == expected


@pytest.mark.parametrize("kind", [DeviceOps, TpuOps, WholeLogitsOps])
@pytest.mark.parametrize("length", [1, 4, 11])
def test_log_probabilities_and_their_gradients_are_torchs(kind, length):
    torch.manual_seed(length)
    head, hidden, weights = torch.nn.Linear(8, 30), torch.randn(3, 11, 8, requires_grad=True), torch.randn(3, 11)
    targets = torch.randint(30, (3, 11)).masked_fill(torch.rand(3, 11) < 0.4, -1)
    inputs, widths, ops = [hidden, *head.parameters()], [], kind(None)
    want = -F.cross_entropy(head(hidden).mT, targets, ignore_index=-1, reduction="none")
    head.register_forward_hook(lambda module, args, logits: widths.append(logits.shape[1]))
    ops.chunk_logits = 3 * length * 30
    got = ops.log_probs(hidden, targets.int(), head, inputs[1:], 30)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(torch.autograd.grad(got, inputs, weights), torch.autograd.grad(want, inputs, weights))
    assert max(widths) == (11 if kind is WholeLogitsOps else length)


@pytest.mark.parametrize("kind", [DeviceOps, TpuOps])
def test_of_equal_logits_the_first_is_the_most_likely(kind):
    logits = torch.randint(3, (50, 7), generator=torch.Generator().manual_seed(0)).bfloat16()
    assert kind(None).argmax(logits).tolist() == [row.index(max(row)) for row in logits.tolist()]
