import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional as F

from gpu_backend import lean_linears, onednn
from tests.support import oracle, runs, tiny


@pytest.mark.parametrize("shape", [(40,), (3, 17)])
@pytest.mark.parametrize("layout", ["rows", "columns", "strided"])
def test_it_gives_torchs_result_and_gradients(shape, layout):
    torch.manual_seed(0)
    weights = {
        "rows": torch.randn(400, 300),
        "columns": torch.randn(300, 400).T,
        "strided": torch.randn(400, 600)[:, ::2],
    }
    given = [tensor.requires_grad_() for tensor in (torch.randn(*shape, 300), weights[layout], torch.randn(400))]
    ours, theirs, grad = onednn.linear(*given[:2]).mul_(1) + given[2], F.linear(*given), torch.randn(*shape, 400)
    assert "_Linear" in onednn.linear(*given[:2]).grad_fn.name()
    torch.testing.assert_close([ours, onednn.linear(*given)], [theirs] * 2, atol=1e-3, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(one, given, grad) for one in (ours, theirs)), atol=1e-3, rtol=0)


def test_so_it_does_for_a_few_rows_that_decode():
    given = torch.randn(3, 1, 300), torch.randn(400, 300), torch.randn(400)
    with torch.no_grad(), torch.profiler.profile() as seen:
        ours = onednn.linear(*given)
    assert any("mkldnn" in event.name for event in seen.events())
    torch.testing.assert_close(ours, F.linear(*given), atol=1e-3, rtol=0)


def test_packed_weights_hold_the_adapter_as_it_is_now(monkeypatch):
    monkeypatch.setattr(onednn, "is_faster", lambda: True)
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(300, 400), nn.Linear(400, 300, bias=False), nn.Linear(300, 5))
    model = get_peft_model(layers, LoraConfig(target_modules=["0", "2"], init_lora_weights=False)).eval()
    given = torch.randn(4, 1, 300)
    for _ in range(2):
        with torch.no_grad():
            expected = model(given)
            with lean_linears.lean(model, rows=4), torch.profiler.profile() as seen:
                torch.testing.assert_close(model(given), expected, atol=1e-4, rtol=0)
            assert sum(event.name == "mkldnn::_linear_pointwise" for event in seen.events()) == 2
            torch.testing.assert_close(model(given), expected, atol=0, rtol=0)
            layers[0].lora_B["default"].weight.mul_(3)


def test_a_model_that_is_wide_enough_for_it_trains_as_in_transformers(cpu, settings, chat_files, tmp_path):
    model, plain = tiny.model(tmp_path, hidden_size=320, intermediate_size=384, initializer_range=0.05), F.linear
    given = settings(2, "few", model_name_or_path=model, adam_epsilon=1e-4)
    expected = oracle.train(given, chat_files["few"][1])
    runs.assert_matches_oracle(cpu(2).train(given), expected)
    runs.assert_matches_oracle(cpu(1).train(settings(1, "few", model_name_or_path=model, adam_epsilon=1e-4)), expected)
    assert F.linear is plain
