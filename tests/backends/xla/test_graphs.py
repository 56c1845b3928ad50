"""What the step compiles to, and what it does not do."""

import math
import re

import numpy as np
import pytest

from tests.backends.xla import inside
from tests.support import oracle, runs
from tests.support.compiler import flops_of


@pytest.mark.parametrize(
    ("changes", "compilations"),
    [({}, 1), ({"gradient_accumulation_steps": 2, "use_peft": True, "lora_r": 256, "optim": "adafactor"}, 2)],
)
def test_a_run_compiles_once_reads_only_to_log_and_is_sharded(new_xla, settings, changes, compilations):
    given = settings(4, max_steps=8, logging_steps=4, warmup_steps=3, weight_decay=0.0123, **changes)
    seen = new_xla(4).call(inside.watch, new_xla(4).settings(given))

    assert seen["compilations"] == [0] + [compilations] * 8
    assert seen["fallbacks"] == []
    assert len(set(seen["reads"][1:4])) == len(set(seen["reads"][4:])) == 1  # the first step is on trial
    assert seen["reads"][4] > seen["reads"][3]
    assert len(set(runs.column(given["output_dir"], "learning_rate"))) == 2

    large = {name: sizes for name, sizes in seen["sizes"].items() if sizes[0] >= 2**15}
    assert {name for name, (whole, shard) in large.items() if shard * 4 != whole} == set()
    expected = ("lora_A.weight", "lora_B.weight/summed_grad") if changes else ("weight/exp_avg", "weight/exp_avg_sq")
    assert all(any(name.endswith(ending) for name in large) for ending in (*expected, "embed_tokens.weight"))


@pytest.mark.slow
def test_the_work_of_a_device_falls_with_each_mesh_axis(xla, settings):
    """With no loop, whose body the compiler would count once."""
    meshes = [(1, 1, "fsdp=1"), (4, 4, "fsdp=4"), (8, 8, "data=2,fsdp=4"), (8, 2, "fsdp=2,context=2,tensor=2")]
    modules = [
        (devices, xla(devices).call(inside.step_module, xla(devices).settings(given))[0])
        for devices, batch_shards, mesh in meshes
        for given in [settings(batch_shards, mesh=mesh, scan_layers=False)]
    ]
    one, four, eight, within_rows = flops_of(modules)
    assert (four, eight) == pytest.approx((one / 4, four / 2), rel=0.1)
    assert within_rows < four * 0.7  # some work on each token is repeated over the tensor axis


def test_fp32_asks_a_tpu_for_full_precision_in_every_matmul(xla, settings, chat_files):
    given = xla(4).settings(settings(4, "few", use_peft=True, adam_epsilon=1e-5))
    _, text = xla(4).call(inside.with_tpu_matmuls, inside.step_module, given)
    assert len(re.findall(r" dot\(.*operand_precision={highest,highest}", text)) == text.count(" dot(") > 0
    xla(4).call(inside.with_tpu_matmuls, inside.train, given)
    runs.assert_matches_oracle(given["output_dir"], oracle.train(given, chat_files["few"][1]))


def test_dropout_masks_are_fair_and_unrelated(xla, settings):
    first, second = xla(1).call(inside.dropout_masks, xla(1).settings(settings()), 0.25)
    assert np.unique(first) == pytest.approx([0, 1 / 0.75])
    assert (first == 0).mean() == pytest.approx(0.25, abs=4 * math.sqrt(0.25 * 0.75 / first.size))
    for a, b in [
        (first, second),
        (first[0], first[1]),
        (first[:, 1:], first[:, :-1]),
        (first[..., 1:], first[..., :-1]),
    ]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 4 / math.sqrt(a.size)


@pytest.mark.parametrize(("window", "softcap"), [(None, None), (50, 2.0)])
def test_attention_in_blocks_matches_torch_across_block_edges(xla, settings, window, softcap):
    given = xla(1).settings(settings())
    assert (
        xla(1).call(inside.blocked_attention_error, given, 600, [140, 1, 200, 190, 30], window, softcap, bool(window))
        < 1e-4
    )


@pytest.mark.slow
def test_a_graph_of_3200_parameters_runs(xla):
    """From that count on, torch_xla passes them as one tuple. A large model that is not scanned has so many."""
    expected = [[number + place + 1.0 for place in range(4)] for number in range(3200)]
    assert xla(4).call(inside.with_many_parameters, 3200) == expected
