"""Each named architecture on both engines, against plain transformers; and models that must not be packed."""

import json
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.llama import modeling_llama as llama

from tests.backends.xla import inside
from tests.support import any_model, oracle, runs
from xlatune import SFTConfig, UserError
from xlatune.model.checks.capabilities import capabilities_of
from xlatune.model.loading.files import ModelFiles

EXACT = {"data": "few", "adam_epsilon": 1e-4}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
NAMED = {
    "mistral": {},
    "qwen2": {},
    "qwen3": {"head_dim": 24},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 512},
    "olmo2": {},
    "granite": {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "residual_multiplier": 0.5},
    "smollm3": {},
    "gpt2": {"vocab_size": 515},  # which no mesh divides
    "gpt_neox": {},
    "mixtral": {"router_aux_loss_coef": 0.5},
    "qwen3_moe": {"router_aux_loss_coef": 0.5},
    "gemma3": {"multimodal": True},
    "deepseek_v2": {},  # its rotary layer computes with complex numbers
}


@pytest.mark.parametrize("model_type", NAMED)
@pytest.mark.slow(but=["gemma2"])
def test_a_named_architecture_matches_transformers(new_xla, cpu, settings, chat_files, tmp_path, model_type):
    """Full fine-tuning, so that every gradient is compared."""
    model = any_model.model(tmp_path, model_type, **NAMED[model_type])
    path, held_out = chat_files["held_out"]
    shared = {"model_name_or_path": model, "weight_decay": 0.1 * (model_type == "gemma3"), **EXACT}
    expected = oracle.train(settings(**shared), chat_files["few"][1])

    on_xla = settings(4, **shared)
    seen = new_xla(4).call(inside.watch, new_xla(4).settings(on_xla))
    runs.assert_matches_oracle(on_xla["output_dir"], expected)
    assert (seen["compilations"], seen["fallbacks"]) == ([0, 1, 1, 1], [])

    output = cpu(2).train(settings(2, eval_dataset_name=path, **shared))
    runs.assert_matches_oracle(output, expected)
    assert runs.facts(output)["path"]["why_unpacked"] is runs.facts(output)["path"]["why_whole_logits"] is None
    for folder in (output, on_xla["output_dir"]):
        assert runs.column(output, "eval_loss") == pytest.approx([oracle.saved_loss(folder, model, held_out)], abs=1e-4)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("qwen3_moe", {"scan_layers": False}),
        ("phimoe", {"gradient_checkpointing": False}),  # its router is a Linear that gives a tuple
        ("gemma3", {}),
        ("llava", {}),
    ],
)
@pytest.mark.slow(but=["gemma3-changes2"])
def test_an_adapter_on_experts_or_beside_a_vision_tower_reloads(
    xla, settings, chat_files, tmp_path, model_type, changes
):
    model = any_model.model(tmp_path, model_type, multimodal="moe" not in model_type)
    path, held_out = chat_files["held_out"]
    output = xla(4).train(settings(4, model_name_or_path=model, use_peft=True, eval_dataset_name=path, **changes))
    assert runs.column(output, "eval_loss") == pytest.approx([oracle.saved_loss(output, model, held_out)], abs=1e-4)
    assert not any("vision" in name or "projector" in name for name in runs.final_state(output))


def test_a_multimodal_checkpoint_trains_as_its_text_class_and_keeps_its_own(cpu, settings, chat_files, tmp_path):
    model, (path, held_out) = any_model.model(tmp_path, "qwen3_5", multimodal=True), chat_files["held_out"]
    output = cpu(1).train(settings(model_name_or_path=model, eval_dataset_name=path, eval_on_start=True, max_steps=1))
    expected = [oracle.saved_loss(folder, None, held_out) for folder in (model, output)]
    assert runs.column(output, "eval_loss") == pytest.approx(expected, abs=1e-4)
    assert json.loads(Path(output, "config.json").read_text())["architectures"] == ["Qwen3_5ForConditionalGeneration"]


@pytest.mark.slow(but=["phimoe-router"])
@pytest.mark.parametrize(
    ("model_type", "layer"), [("phimoe", "router"), ("deepseek_v4", "o_a_proj"), ("falcon_h1", "out_proj")]
)
def test_the_default_adapter_skips_a_layer_that_takes_none(cpu, settings, chat_files, tmp_path, model_type, layer):
    model, (path, held_out) = any_model.model(tmp_path, model_type), chat_files["held_out"]
    given = {"model_name_or_path": model, "use_peft": True, "eval_dataset_name": path, "max_steps": 1}
    with pytest.raises(UserError, match=f"{layer}.*Check lora_target_modules"):
        cpu(1).train(settings(lora_target_modules=[layer], **given))
    output = cpu(1).train(settings(**given))
    assert runs.column(output, "eval_loss") == pytest.approx([oracle.saved_loss(output, model, held_out)], abs=1e-4)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("llama4_text", {"attention_chunk_size": 32}), ("deepseek_v32", {"index_topk": 160})],
)
@pytest.mark.slow
def test_a_model_with_chunked_or_sparse_attention_gets_a_sequence_for_each_example(
    xla, cpu, settings, chat_files, tmp_path, model_type, changes
):
    model = any_model.model(tmp_path, model_type, **changes)
    expected = oracle.train(settings(model_name_or_path=model, **EXACT), chat_files["few"][1])
    for engine in (cpu(1), xla(1)):
        output = engine.train(settings(model_name_or_path=model, per_device_train_batch_size=19, **EXACT))
        assert "other means than causal attention" in runs.facts(output)["path"]["why_unpacked"]
        runs.assert_matches_oracle(output, expected)


KIMI = {"layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense", "sparse"]}


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("falcon_h1", {}), ("kimi_linear", KIMI | {"num_experts_per_token": 2, "num_experts_per_tok": 2})],
)
@pytest.mark.slow(but=["falcon*"])
def test_the_kin_of_a_hybrid_are_packed_too(xla, cpu, settings, chat_files, tmp_path, model_type, changes):
    """Mamba 2 beside attention, and a delta net that decays by channel."""
    shared = {"model_name_or_path": any_model.model(tmp_path, model_type, **changes), "data": "long"}
    shared |= {"max_length": 272, "max_steps": 1, "adam_epsilon": 1e-3}
    expected = oracle.train(settings(**shared), chat_files["long"][1])
    for engine, size in ((cpu(1), 4), (xla(4), 1)):
        output = engine.train(settings(per_device_train_batch_size=size, **shared))
        runs.assert_matches_oracle(output, expected, 3e-4, has_buffers=True)


def test_a_state_that_no_hook_reaches_keeps_the_model_unpacked(tmp_path):
    config = SFTConfig(
        model_name_or_path=any_model.model(tmp_path, "jamba", attn_layer_period=2, attn_layer_offset=1),
        output_dir="unused",
    )
    assert capabilities_of(ModelFiles(config)).why_unpacked


def test_a_weight_that_the_model_keeps_frozen_is_in_the_result(cpu, settings, chat_files, tmp_path):
    model, (path, held_out) = any_model.model(tmp_path, "ernie4_5_moe"), chat_files["held_out"]
    output = cpu(1).train(settings(model_name_or_path=model, eval_dataset_name=path, max_steps=1))
    assert not oracle.load(output, output_loading_info=True)[1]["missing_keys"]
    assert runs.column(output, "eval_loss") == pytest.approx([oracle.saved_loss(output, model, held_out)], abs=1e-4)


MIXTURE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}


@pytest.mark.parametrize(("looped", "recomputes", "changes"), [(0, True, MIXTURE), (4, False, {})])
@pytest.mark.slow
def test_layers_that_share_keys_get_their_gradients(
    xla, cpu, settings, chat_files, tmp_path, looped, recomputes, changes
):
    """Each has an embedding of its own. Those whose keys are read run in no scan, and those before and after in two."""
    alike = ["sliding_attention"] * (looped // 2)
    kinds = [*alike, "sliding_attention", "full_attention", *(alike or ["sliding_attention"]), "full_attention"]
    shape = {"layer_types": kinds, "num_kv_shared_layers": 3 if looped else 2, **changes}
    model = any_model.model(tmp_path / "model", "gemma4_text", layers=len(kinds), **shape)
    # Each layer scales its output by a buffer, which the loop must take from the right layer.
    scalars = {f"model.layers.{n}.layer_scalar": torch.tensor([0.5 + n / 4]) for n in range(len(kinds))}
    save_file(load_file(file := f"{model}/model.safetensors") | scalars, file, {"format": "pt"})
    # One step: this model's scores are not scaled down, and its sharp attention magnifies rounding.
    shared = {"model_name_or_path": model, "gradient_checkpointing": recomputes, "max_steps": 1, **EXACT}
    losses, norms, state = oracle.train(settings(**shared), chat_files["few"][1])
    on_xla, on_cpu = xla(4).train(settings(4, **shared)), cpu(2).train(settings(2, **shared))
    for output in (on_xla, on_cpu):
        runs.assert_matches_oracle(output, (losses, norms, state | scalars), 1e-3)
        assert runs.facts(output)["path"]["why_unpacked"] is None
    assert runs.facts(on_xla)["looped_layers"] == looped


def leaking(forward):
    """Each token gets a little of the one before it, past any mask."""
    return lambda self, x: forward(self, x + 0.1 * torch.nn.functional.pad(x, (0, 0, 1, -1)))


def with_bent_logits(forward):
    def bent(self, labels=None, **arguments):
        output = forward(self, **arguments)
        output["logits"] = output.logits + output.logits.sin()
        if labels is not None:
            output["loss"] = torch.nn.functional.cross_entropy(output.logits[0, :-1], labels[0, 1:])
        return output

    return bent


@pytest.mark.parametrize(
    ("kind", "change", "reason"),
    [(llama.LlamaMLP, leaking, "why_unpacked"), (llama.LlamaForCausalLM, with_bent_logits, "why_whole_logits")],
)
def test_what_nobody_listed_is_found_and_trained_rightly(cpu, settings, chat_files, capsys, kind, change, reason):
    given = settings(per_device_train_batch_size=19, **EXACT)
    with patch.object(kind, "forward", change(kind.forward)):
        output = cpu(1).train(given)
        runs.assert_matches_oracle(output, oracle.train(given, chat_files["few"][1]))
    path = runs.facts(output)["path"]
    assert [name for name in ("why_unpacked", "why_whole_logits") if path[name]] == [reason]
    assert path[reason] in capsys.readouterr().err


def test_a_model_that_looks_ahead_is_refused(cpu, settings, tmp_path):
    with pytest.raises(UserError, match="depends on what follows it"):
        cpu(1).train(settings(model_name_or_path=any_model.model(tmp_path, "bert", is_decoder=False)))


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
@pytest.mark.slow
def test_a_large_model_is_probed_from_its_config_alone(tmp_path, model_type):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    Path(tmp_path, "config.json").write_text(json.dumps({"model_type": model_type, "vocab_size": 128256} | sizes))
    path = capabilities_of(ModelFiles(SFTConfig(model_name_or_path=str(tmp_path), output_dir="unused")))
    assert (path.why_unpacked, path.why_whole_logits, bool(path.why_no_router_loss)) == (
        None,
        None,
        model_type == "llama",
    )
