"""Each family at its published widths and a few layers, as a v5e-8 would be given it. No libtpu is needed."""

import json
from unittest.mock import patch

import pytest
from torch.nn import functional as F

from benchmarks import models, seeing
from tests.platforms.audit import LENGTH, findings
from tests.support import miniatures
from xlatune.backends.xla.runtime import environment

LORA = {"use_peft": True, "max_length": LENGTH, "per_device_train_batch_size": 3}
FAMILIES = [*miniatures.NAMES, "starcoder2"]  # the last has LayerNorms


@pytest.fixture
def few_layers(tmp_path):
    def write(family, **changes):
        (tmp_path / "config.json").write_text(json.dumps(models.with_few_layers(family)))
        return LORA | {"model_name_or_path": str(tmp_path)} | changes

    return write


@pytest.mark.slow(but=["qwen3.5-moe", "starcoder2"])
@pytest.mark.parametrize("family", FAMILIES)
def test_fine_tuning(xla, few_layers, family):
    faults, kernels = xla(8).call(findings, few_layers(family), "training")
    assert faults == {} and kernels >= 3


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama3.2", "qwen3-moe"])
def test_fine_tuning_in_4_bits(xla, few_layers, family):
    assert xla(8).call(findings, few_layers(family, load_in_4bit=True), "training")[0] == {}


@pytest.mark.slow(but=["training-llama3.2"])
@pytest.mark.parametrize("family", ["llama3.2", "gpt-oss"])
@pytest.mark.parametrize("graphs", ["training", "evaluation"], ids=str)
def test_preference_tuning(xla, few_layers, family, graphs):
    faults, kernels = xla(8).call(findings, few_layers(family, objective="dpo", max_length=LENGTH // 2), graphs)
    assert faults == {} and kernels


@pytest.mark.slow(but=["training-qwen3"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3-moe", "qwen3.5"])
@pytest.mark.parametrize("graphs", ["training", "evaluation", "generation"], ids=str)
def test_rewards(xla, few_layers, family, graphs):
    given = few_layers(family, objective="grpo", beta=0.1, temperature=0.7, importance_sampling_level="sequence")
    assert xla(8).call(findings, given | {"max_completion_length": 1024, "top_p": 0.9}, graphs)[0] == {}


@pytest.mark.slow(but=["training-qwen3-moe"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3-moe", "qwen3.5"])
@pytest.mark.parametrize("graphs", ["training", "evaluation", "generation", "teacher"], ids=str)
def test_distillation(xla, few_layers, tmp_path, family, graphs):
    (teacher := tmp_path / "teacher").mkdir()
    (teacher / "config.json").write_text(json.dumps(models.with_few_layers(family)))
    given = few_layers(family.removesuffix("-moe"), objective="distill", teacher_model_name_or_path=str(teacher))
    assert xla(8).call(findings, given | {"beta": 0.5, "temperature": 0.7}, graphs)[0] == {}


@pytest.mark.slow(but=["training-classify-qwen3"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3-moe", "qwen3.5"])
@pytest.mark.parametrize("kind", ["classify", "label_tokens", "reward"])
@pytest.mark.parametrize("graphs", ["training", "evaluation"], ids=str)
def test_scores(xla, few_layers, family, kind, graphs):
    own = {"objective": "classify", "head": kind if kind == "label_tokens" else "linear"}
    own = {"objective": kind, "max_length": LENGTH // 2} if kind == "reward" else own
    faults, kernels = xla(8).call(findings, few_layers(family, **own), graphs)
    assert faults == {} and kernels


@pytest.mark.slow(but=["1-qwen3-moe", "3-qwen3"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("sequences", [1, 3])
def test_generation(xla, few_layers, family, sequences):
    faults, kernels = xla(8).call(findings, few_layers(family, per_device_train_batch_size=sequences), "generation")
    assert faults == {} and (kernels or family not in ("qwen3", "gemma3"))  # theirs can only be for the cache


@pytest.mark.slow(but=["gemma-3-4b"])
@pytest.mark.parametrize("model", seeing.MODELS)
def test_images(xla, tmp_path, model):
    folder, flags = seeing.write(tmp_path, model, layers=2)
    given = LORA | {"model_name_or_path": folder, "dataset_name": flags.split()[-1], "max_length": 2 * LENGTH}
    faults, kernels = xla(8).call(findings, given | {"per_device_train_batch_size": 1}, "training")
    assert faults == {} and kernels


def with_a_fault(name, *arguments):
    """Each was in a released step."""
    environment.prepare(None, 8)
    from xlatune.backends.xla.lowering import ops, rewrite
    from xlatune.backends.xla.spmd import cache
    from xlatune.model.attention import kv_cache

    faults = {
        "torch's layer norm": patch.object(rewrite, "_layer_norm", F.layer_norm),
        "a free query": patch.object(cache.ShardedCache, "attend", kv_cache.Cache.attend),
        "two roundings": patch.object(ops.XlaOps, "rounded", lambda self, logits: logits),
    }
    with faults[name]:
        return findings(*arguments)[0]


@pytest.mark.parametrize(
    ("name", "family", "graphs", "found"),
    [
        ("torch's layer norm", "starcoder2", "evaluation", "tokens move"),
        ("a free query", "qwen3-moe", "generation", "a cache moves"),
        ("two roundings", "starcoder2", "evaluation", "compared with their maximum"),
    ],
)
def test_it_finds_a_fault_that_is_put_back(xla, few_layers, name, family, graphs, found):
    given = few_layers(family, per_device_train_batch_size=1)
    assert any(found in fault for fault in xla(8).call(with_a_fault, name, given, graphs))
