"""Each miniature is packed, and has the loss and every gradient of plain transformers on unpacked examples."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.backends.xla import inside
from tests.support import miniatures, oracle, runs

LONG = {"data": "long", "max_length": 272, "max_steps": 1, "adam_epsilon": 1e-3}
MIXTURES = ("qwen3-moe", "qwen3.5-moe", "gpt-oss", "glm4.7-flash")
ON_XLA = {
    "qwen3-moe": {"mesh": "fsdp=2,expert=2", "experts_kernel": "megablox"},
    "qwen3.5": {"mesh": "fsdp=2,context=2", "per_device_train_batch_size": 2},
    "qwen3.5-moe": {"mesh": "expert=4"},
    "gpt-oss": {"attention_kernel": "splash"},
}


def as_trained(folder, name):
    """Its text class, where it has one."""
    if name in ("qwen3.5", "qwen3.5-moe"):
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return oracle.load(folder)


@pytest.mark.slow(but=["llama3.2", "qwen3.5-moe"])
@pytest.mark.parametrize("name", miniatures.FAMILIES)
def test_packed_it_matches_transformers(xla, cpu, settings, chat_files, miniature, name):
    shared = {"model_name_or_path": miniature(name), **LONG}
    expected = oracle.train(settings(**shared), chat_files["long"][1], as_trained(miniature(name), name))
    on_xla = settings(**{"per_device_train_batch_size": 1} | shared | ON_XLA.get(name, {}))
    watching = xla(4).submit(inside.with_tpu_lowering, inside.watch, xla(4).settings(on_xla))
    on_cpu = cpu(2).train(settings(per_device_train_batch_size=2, **shared))
    seen = watching.result()

    for output in (on_cpu, on_xla["output_dir"]):
        assert runs.facts(output)["path"]["why_unpacked"] is None
        runs.assert_matches_oracle(output, expected, 1e-3 if name == "gemma4" else 2e-4, has_buffers=True)
    assert seen["fallbacks"] == []
    assert all(shard * 4 == whole for whole, shard in seen["sizes"].values() if whole >= 2**15)
    facts, experts = (
        runs.facts(on_xla["output_dir"]),
        on_xla.get("experts_kernel", "plain") if name in MIXTURES else None,
    )
    assert (facts["attention_kernel"], facts["experts_kernel"]) == (on_xla.get("attention_kernel", "plain"), experts)
