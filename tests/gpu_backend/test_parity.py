"""The cpu backend, which is the cuda backend's code over gloo, against plain transformers and against XLA."""

import json
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from transformers import BitsAndBytesConfig

from tests.support import oracle, runs, tiny
from tests.support.children import train

EXACT = {"data": "few", "weight_decay": 0.1, "adam_epsilon": 1e-5}


def in_4bit(folder, **options):
    """transformers' own 4-bit model."""
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    model = oracle.load(folder, quantization_config=config, device_map="cpu")
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # or an evaluation repacks the weights
    return model


@pytest.mark.slow(but=["full", "lora"])
@pytest.mark.parametrize("method", runs.METHODS)
def test_losses_gradients_and_saved_model_match_transformers(cpu, settings, chat_files, tiny_model, method):
    path, held_out = chat_files["held_out"]
    given = settings(2, eval_dataset_name=path, eval_steps=1, **EXACT, **runs.METHODS[method])
    output = cpu(2).train(given)
    runs.assert_matches_oracle(output, oracle.train(given, chat_files["few"][1]))
    assert runs.column(output, "eval_loss")[-1] == pytest.approx(
        oracle.saved_loss(output, tiny_model, held_out), abs=1e-4
    )
    assert runs.pieces(output, "down_proj") == {2}
    facts = runs.facts(output)
    assert (facts["attention_kernel"], facts["chunked_loss"], facts["fused_optimizer"]) == ("sdpa", True, True)


@pytest.mark.parametrize("method", runs.METHODS)
@pytest.mark.slow(but=["lora"])
def test_xla_and_one_and_two_processes_give_the_same_20_losses(xla, cpu, settings, method):
    shared = {"max_steps": 20, "warmup_steps": 2, **runs.METHODS[method]}
    on_xla = runs.column(xla(4).train(settings(4, **shared)))
    assert len(on_xla) == 20
    assert on_xla[-1] < on_xla[0] - 1
    assert runs.column(cpu(1).train(settings(1, **shared))) == pytest.approx(on_xla, abs=1e-3)
    two = cpu(2).train(settings(2, gradient_accumulation_steps=2, **shared))
    assert runs.column(two) == pytest.approx(on_xla, abs=1e-3)


@pytest.mark.parametrize("changes", [{"optim": "adafactor"}, {"adam_epsilon": 1e-5, "attention_kernel": "plain"}])
def test_hybrid_sharding_of_uneven_sizes_matches_transformers(cpu, settings, chat_files, tmp_path, changes):
    model = tiny.model(tmp_path, vocab_size=387, intermediate_size=261, tie_word_embeddings=False)
    given = settings(4, "few", model_name_or_path=model, mesh="data=2,fsdp=2", weight_decay=0.1, **changes)
    runs.assert_matches_oracle(cpu(4).train(given), oracle.train(given, chat_files["few"][1]))


def train_where_gloo_only_sums(settings):
    """As in torch 2.8, whose reduce-scatter passes over the operation that it is given."""
    name = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
    scatter = getattr(dist, name)
    with patch.object(dist, name, lambda *args, op, **kwargs: scatter(*args, **kwargs)):
        train(settings)


def test_gradients_keep_their_size_where_gloo_cannot_average(cpu, settings, chat_files):
    given = settings(2, backend="cpu", max_steps=1, **EXACT)
    cpu(2).call(train_where_gloo_only_sums, given)
    runs.assert_matches_oracle(given["output_dir"], oracle.train(given, chat_files["few"][1]))


def test_a_process_with_no_example_and_no_row_of_a_tensor_keeps_step(cpu, settings, chat_files):
    given = settings(4, **EXACT, use_peft=True, lora_r=2, per_device_train_batch_size=8)
    runs.assert_matches_oracle(cpu(4).train(given), oracle.train(given, chat_files["few"][1]))


@pytest.mark.parametrize("method", ["lora", "dora"])
@pytest.mark.slow
def test_4bit_adapters_shard_with_no_wrap_policy_or_storage_type(cpu, settings, chat_files, tiny_model, method):
    """Elsewhere: peft and accelerate disagree on the policy, and FSDP cannot flatten integer tensors."""
    shared = {
        "load_in_4bit": True,
        "eval_dataset_name": chat_files["held_out"][0],
        "eval_steps": 7,
        **runs.METHODS[method],
    }
    one, two = (runs.column(cpu(n).train(settings(n, max_steps=20, **shared))) for n in (1, 2))
    assert two == pytest.approx(one, abs=1e-3)
    given = settings(2, **EXACT, **shared)
    runs.assert_matches_oracle(cpu(2).train(given), oracle.train(given, chat_files["few"][1], in_4bit(tiny_model)))


@pytest.mark.slow(but=["options0"])
@pytest.mark.parametrize(
    "options", [{}, {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "o_proj"]}]
)
def test_a_model_published_in_4_bits_loads_as_it_is(cpu, settings, chat_files, tiny_model, tmp_path, options):
    model = in_4bit(tiny_model, **options)
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    given = settings(2, model_name_or_path=str(tmp_path), use_peft=True, **EXACT)
    runs.assert_matches_oracle(cpu(2).train(given), oracle.train(given, chat_files["few"][1], model))


@pytest.mark.parametrize(
    ("dtype", "changes"),
    [("bfloat16", {}), ("float16", {}), ("bfloat16", {"use_peft": True, "use_dora": True, "load_in_4bit": True})],
)
@pytest.mark.slow
def test_16_bit_runs_save_and_go_on_unchanged(cpu, settings, chat_files, tiny_model, dtype, changes):
    """Elsewhere: saving under pure bf16 ends in "Expects full precision"."""
    path, held_out = chat_files["held_out"]
    quiet = cpu(2).train(settings(2, dtype=dtype, **changes))
    busy = cpu(2).train(settings(2, dtype=dtype, eval_dataset_name=path, eval_steps=1, save_steps=1, **changes))
    assert Path(busy, "checkpoint-1").exists()
    torch.testing.assert_close(runs.final_state(busy), runs.final_state(quiet), rtol=0, atol=0)
    assert runs.column(busy) == pytest.approx(runs.column(cpu(2).train(settings(2, **changes))), abs=0.1)
    if not changes:
        assert json.loads(Path(busy, "config.json").read_text())["dtype"] == dtype
        assert runs.column(busy, "eval_loss")[-1] == pytest.approx(
            oracle.saved_loss(busy, tiny_model, held_out), abs=0.02
        )


def test_small_updates_survive_bf16(cpu, settings):
    state = runs.final_state(cpu(1).train(settings(dtype="bfloat16", learning_rate=1e-5)))
    assert 0 < (state["model.norm.weight"] - 1).abs().max() < 2**-9


def test_sliding_windows_and_soft_caps_match_transformers(cpu, settings, chat_files, tmp_path):
    for name, changes in {"gemma2": {"attn_logit_softcapping": 2.0, "head_dim": 32}, "mistral": {}}.items():
        model = tiny.model(tmp_path / name, name, sliding_window=9, **changes)
        given = settings(model_name_or_path=model, use_peft=True, **EXACT)
        runs.assert_matches_oracle(cpu(1).train(given), oracle.train(given, chat_files["few"][1]))


def test_a_run_prints_nothing_on_standard_output(cpu, settings, capfd):
    cpu(1).train(settings(max_steps=1))
    assert capfd.readouterr().out == ""
