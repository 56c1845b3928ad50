"""The XLA backend against plain transformers, and against itself on other meshes."""

import pytest

from tests.support import oracle, runs, tiny

# A larger epsilon keeps AdamW from turning rounding noise in a near-zero gradient into a full step.
EXACT = {"data": "few", "weight_decay": 0.1, "adam_epsilon": 1e-5}


@pytest.mark.slow(but=["full", "lora"])
@pytest.mark.parametrize("method", runs.METHODS)
def test_losses_gradients_and_saved_model_match_transformers(new_xla, settings, chat_files, tiny_model, method):
    path, held_out = chat_files["held_out"]
    given = settings(4, eval_dataset_name=path, per_device_eval_batch_size=5, **EXACT, **runs.METHODS[method])
    output = new_xla(4).train(given)

    runs.assert_matches_oracle(output, oracle.train(given, chat_files["few"][1]))
    last = runs.lines(output)[-1]
    expected = {f"eval_{name}": value for name, value in oracle.saved_scores(output, tiny_model, held_out).items()}
    assert last == pytest.approx({"step": 3} | expected, abs=1e-4)
    assert (runs.facts(output)["compilations"], runs.facts(output)["cpu_fallbacks"]) == (2, 0)


def test_adafactor_on_shards_of_uneven_size_matches_transformers(xla, settings, chat_files, tmp_path):
    model = tiny.model(
        tmp_path,
        vocab_size=387,
        intermediate_size=262,
        hidden_size=130,
        head_dim=32,
        num_attention_heads=2,
        tie_word_embeddings=False,
    )
    given = settings(
        4, "few", model_name_or_path=model, optim="adafactor", weight_decay=0.1, gradient_checkpointing=False
    )
    runs.assert_matches_oracle(xla(4).train(given), oracle.train(given, chat_files["few"][1]))


@pytest.mark.parametrize("method", runs.METHODS)
@pytest.mark.slow(but=["full"])
def test_the_curve_is_the_same_on_any_mesh_and_with_accumulation(xla, settings, method):
    shared = {"max_steps": 7, "warmup_steps": 2, **runs.METHODS[method]}  # crosses an epoch's edge
    one = runs.column(xla(1).train(settings(1, **shared)))
    assert one[-1] < one[0] - 0.1
    for devices, layout in [(4, {"gradient_accumulation_steps": 2}), (8, {"mesh": "data=2,fsdp=4"})]:
        assert runs.column(xla(devices).train(settings(devices, **shared, **layout))) == pytest.approx(one, abs=1e-4)


@pytest.mark.slow
def test_dropout_masks_depend_on_neither_the_mesh_nor_the_scan_nor_remat(xla, settings):
    shared = {"use_peft": True, "learning_rate": 1e-2}
    without = runs.column(xla(1).train(settings(1, **shared)))
    shared["lora_dropout"] = 0.3
    one = runs.column(xla(1).train(settings(1, gradient_checkpointing=False, scan_layers=False, **shared)))
    four = runs.column(xla(4).train(settings(4, gradient_accumulation_steps=2, **shared)))
    assert four == pytest.approx(one, abs=1e-4)
    assert abs(one[-1] - without[-1]) > 1e-2


@pytest.mark.parametrize("method", runs.METHODS)
@pytest.mark.slow(but=["lora"])
def test_the_splash_kernel_matches_transformers(xla, settings, chat_files, method):
    devices = 1 if method == "dora" else 4
    given = settings(devices, attention_kernel="splash", **EXACT, **runs.METHODS[method])
    output = xla(devices).train(given)
    assert runs.facts(output)["attention_kernel"] == "splash"
    runs.assert_matches_oracle(output, oracle.train(given, chat_files["few"][1]))


@pytest.mark.parametrize(
    ("model_type", "changes", "kernel"),
    [
        (
            "gemma2",
            {"sliding_window": 9, "head_dim": 32, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
            "splash",
        ),
        ("gpt2", {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "num_key_value_heads": 4}, "plain"),
        ("bloom", {}, "model"),
    ],
)
@pytest.mark.slow(but=["gpt2-*"])
def test_other_architectures_match_transformers(xla, settings, chat_files, tmp_path, model_type, changes, kernel):
    given = settings(4, model_name_or_path=tiny.model(tmp_path, model_type, **changes), use_peft=True, **EXACT)
    if kernel == "splash":
        given |= {"attention_kernel": kernel, "max_length": 200}  # not a multiple of the kernel's tile
    if kernel == "model":
        given["per_device_train_batch_size"] = 5  # ALiBi cannot be packed, so each example takes a row
    output = xla(4).train(given)
    assert runs.facts(output)["attention_kernel"] == kernel
    runs.assert_matches_oracle(output, oracle.train(given, chat_files["few"][1]))
