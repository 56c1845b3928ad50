import contextlib
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from gpu_backend import attention, device, recompiles, update
from gpu_backend.attention import ByExample, Flex
from tests.model.test_attention import compare_with_sdpa, random_case
from tests.support import oracle, runs
from tests.support.children import train
from xlatune import RunError, UserError
from xlatune.backends.update import LossScale
from xlatune.model.attention.packed import Rule, plain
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
    with patch("gpu_backend.attention._compiled", lambda function, *_: function):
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


@pytest.mark.slow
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


def test_a_t4_gets_sdpa_unless_flex_is_asked_for():
    asked = [("auto", (7, 5)), ("auto", (8, 0)), ("flex", (7, 5))]
    assert [device.attention_kernels(*case)[0] for case in asked] == ["sdpa", "flex", "flex"]


@pytest.mark.parametrize("steps", [3, 200])
def test_a_run_that_skips_every_step_stops_with_the_cause(settings, steps):
    given = settings(backend="cpu", dtype="float16", max_steps=steps, per_device_train_batch_size=1, use_peft=True)

    def overflow(module, _, output):
        if isinstance(module, torch.nn.Linear) and output.requires_grad:
            output.register_hook(lambda gradient: gradient * torch.inf)

    with (
        torch.nn.modules.module.register_module_forward_hook(overflow),
        pytest.raises(RunError, match="Set dtype=float32"),
    ):
        train(given)
    assert not list(Path(given["output_dir"]).glob("*.safetensors"))


def test_there_is_room_for_every_layer_to_differ_and_the_end_of_it_is_announced(capsys):
    """With dynamo alone, which keeps the count."""
    graphs = []
    compiled = torch.compile(
        lambda values: values * 2, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False
    )
    with recompiles.room_for(8) as watch:
        for size in range(1, 65):
            compiled(torch.ones(size))
        assert (len(graphs), watch.is_reached) == (64, False)
        compiled(torch.ones(65))
    assert (len(graphs), watch.is_reached) == (64, True)
    assert "reached its limit of variants" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_at_the_limit_falls_to_sdpa_and_never_holds_every_score():
    torch.manual_seed(0)
    graphs, compile = [], torch.compile
    counting = partial(compile, backend=lambda graph, _: graphs.append(graph) or graph)
    attention._compiled.cache_clear()
    with (
        patch(
            "torch.compile", lambda function, **named: counting(function, **named) if named["fullgraph"] else function
        ),
        torch._dynamo.config.patch(recompile_limit=1),
        patch.object(ByExample, "__call__", autospec=True, side_effect=ByExample.__call__) as sdpa,
    ):
        for length in (128, 256):
            tensors, segments = torch.randn(3, 1, 2, length, 16), torch.arange(length).int()[None] // 70
            rest = segments, Rule(0.3, None, None), None
            torch.testing.assert_close(Flex(segments)(*tensors, *rest), plain(*tensors, *rest))
    attention._compiled.cache_clear()
    assert (len(graphs), sdpa.call_count) == (1, 1)


@pytest.mark.parametrize(
    ("capability", "last", "remedy"),
    [
        ((6, 0), "sm_90", "T4"),
        ((12, 0), "sm_90a", "newer torch"),
        ((8, 9), "sm_90", None),
        ((12, 0), "compute_90", None),
    ],
)
def test_a_gpu_that_torch_has_no_kernels_for_is_refused(capability, last, remedy):
    with pytest.raises(UserError, match=remedy) if remedy else contextlib.nullcontext():
        device.check_built_for("GPU", capability, ["sm_75", "sm_80", "sm_86", last])
