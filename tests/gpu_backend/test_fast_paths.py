from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from gpu_backend import device, update
from gpu_backend.attention import ByExample, Flex
from tests.model.test_attention import compare_with_sdpa, random_case
from tests.support import oracle, runs
from tests.support.children import train
from xlatune import UserError
from xlatune.backends.update import LossScale
from xlatune.model.attention import Rule, plain
from xlatune.model.loss import LossOps


@pytest.mark.parametrize("seed", range(12))
def test_attention_by_example_matches_torch(seed):
    assert compare_with_sdpa(lambda q, k, v, s, *rest: ByExample(s)(q, k, v, s, *rest), *random_case(seed)) < 1e-4


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (40, 2.0)])
def test_the_flex_mask_is_right(window, softcap):
    """Forward and uncompiled, which is as much of flex attention as a CPU has."""
    torch.manual_seed(0)
    tensors = [torch.randn(2, heads, 300, 16) for heads in (4, 2, 2)]
    sinks = torch.randn(2, 4) if window else None
    segments = torch.arange(300).int() // torch.tensor([[70], [200]])
    with patch("gpu_backend.attention._compiled", lambda function: function):
        got = Flex(segments)(*tensors, segments, Rule(0.3, window, softcap), sinks)
    torch.testing.assert_close(got, plain(*tensors, segments, Rule(0.3, window, softcap), sinks))


def test_paths_that_fail_their_checks_are_dropped_and_the_run_is_still_right(settings, chat_files, capsys):
    entropy = LossOps.cross_entropy
    given = settings(data="few", backend="cpu", adam_epsilon=1e-5, torch_compile=True)
    with (
        patch.object(ByExample, "__call__", lambda self, q, k, v, s, *rest: plain(q, k, v, s * 0, *rest)),
        patch.object(
            LossOps, "cross_entropy", lambda self, logits, *rest, **named: entropy(self, logits * 2, *rest, **named)
        ),
        patch.object(update, "adamw", side_effect=RuntimeError("no kernel")),
        patch("torch.compile", lambda forward, **_: lambda *args, **kwargs: forward(*args, **kwargs) * 1.1),
    ):
        train(given)
    said = capsys.readouterr().err
    assert "fused optimizer does not run here (no kernel)" in said
    assert all(f"{what} is off by" in said for what in ("sdpa attention kernel", "chunked loss", "compiled layer"))
    runs.assert_matches_oracle(given["output_dir"], oracle.train(given, chat_files["few"][1]))


def test_compiled_layers_match_transformers(cpu, settings, chat_files):
    given = settings(2, "few", adam_epsilon=1e-5, use_peft=True, torch_compile=True)
    output = cpu(2).train(given)
    assert runs.facts(output)["compiled_layers"]
    runs.assert_matches_oracle(output, oracle.train(given, chat_files["few"][1]))


def test_an_fp16_step_that_overflows_is_skipped_and_the_scale_falls(settings):
    given = settings(backend="cpu", dtype="float16", max_steps=8, lr_scheduler_type="constant")
    with patch.object(LossScale, "FIRST", 2.0**21):
        train(given)
    norms = runs.column(given["output_dir"], "grad_norm")
    skipped = norms.count(None)
    assert 0 < skipped < 8
    assert norms[0] is None
    assert norms[-1] is not None
    assert all(tensor.isfinite().all() for tensor in runs.final_state(given["output_dir"]).values())
    assert (
        f'"loss_scale": [{2.0 ** (21 - skipped)}'
        in Path(given["output_dir"], "checkpoint-8/checkpoint.json").read_text()
    )


def test_a_t4_gets_fp16_and_newer_gpus_bf16():
    assert [device.choose_dtype("auto", gpu) for gpu in (None, (7, 5), (8, 0))] == [
        torch.float32,
        torch.float16,
        torch.bfloat16,
    ]
    with pytest.raises(UserError, match="no bfloat16"):
        device.choose_dtype("bfloat16", (7, 5))
