"""Packed examples with images have the loss and every gradient of plain transformers on one example at a time."""

import pytest

from tests.backends.xla import inside
from tests.support import images, oracle, runs

EVERYTHING = {"train_projector": True, "train_vision_tower": True}
ON_XLA = {
    "smolvlm": {"max_steps": 2},
    "gemma3": {"gradient_checkpointing": False},
    "gemma4": {},
    "gemma4-large": {},
    "qwen3-vl": {"attention_kernel": "splash"},
    "qwen3.5": {"mesh": "fsdp=2,context=2", "per_device_train_batch_size": 2},
    "qwen2.5-vl": {},
    "llava": {},
}


def expected(given, records, model=None, **adapter):
    examples = list(images.labelled(given["model_name_or_path"], records))
    return oracle.train(given, records, model, images.mean_loss, examples, **adapter)


@pytest.mark.parametrize("name", ON_XLA)
def test_every_gradient_matches_transformers(xla, cpu, seeing, pictured, name):
    on_xla = seeing(name, 4, **EVERYTHING | ON_XLA[name])
    watching = xla(4).submit(inside.with_tpu_lowering, inside.watch, xla(4).settings(on_xla))
    wanted = expected(on_xla, pictured[1])
    on_cpu = cpu(2).train(seeing(name, 2, max_steps=on_xla["max_steps"], **EVERYTHING))
    runs.assert_matches_oracle(on_cpu, wanted, has_buffers=True)
    seen = watching.result()
    runs.assert_matches_oracle(on_xla["output_dir"], wanted, has_buffers=True)
    facts = runs.facts(on_xla["output_dir"])
    assert facts["data_summary"]["train"]["sequences"] < len(pictured[1])
    assert (facts["graphs"], seen["fallbacks"], len(set(seen["compilations"][1:]))) == (["train"], [], 1)
    assert all(shard * 4 == whole for whole, shard in seen["sizes"].values() if whole >= 2**15)
