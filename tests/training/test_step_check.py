"""The whole step is held to transformers before step 1, and a run goes on only along a path that agrees."""

from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from tests.support import any_model, oracle, runs, tiny
from tests.support.children import falling_back, train, train_until
from tests.support.miniatures import NAMES
from tests.training import faults
from xlatune import RunError
from xlatune.distributed.mesh import Mesh
from xlatune.training.step_check import small_model, trial
from xlatune.training.step_check.results import gradient_errors, sketch

CHECKED = {"data": "few", "check_step": True, "use_peft": True, "adam_epsilon": 1e-5}


def verdicts(given):
    return runs.facts(given["output_dir"])["step_checks"]


@pytest.mark.parametrize("seed", range(8))
def test_the_sketches_of_shards_add_up_and_keep_distances(seed):
    torch.manual_seed(seed)
    shape = tuple(torch.randint(3, 40, (1 + seed % 3,)).tolist())
    tensor, mesh = torch.randn(shape), Mesh(1, 4)
    regions = [mesh.region(device, shape, {seed % len(shape): ("fsdp",)}) for device in range(4)]
    whole = sketch(shape, (slice(None),) * len(shape), tensor)
    torch.testing.assert_close(sum(sketch(shape, own, tensor[own]) for own in regions), whole, atol=1e-3, rtol=1e-4)
    assert whole.square().mean().sqrt().item() == pytest.approx(tensor.norm().item(), rel=0.4)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow(but=["gemma4", "qwen3.5-moe"])
def test_a_right_step_of_each_family_passes(settings, miniature, name):
    train(given := settings(**CHECKED, backend="cpu", model_name_or_path=miniature(name), max_steps=1, max_length=300))
    (verdict,) = verdicts(given)
    assert verdict["fault"] is None and verdict["errors"]["gradient"] < 1e-3


@pytest.mark.slow(but=["embedding"])
@pytest.mark.parametrize(
    "changes",
    [
        {"use_peft": False, "optim": "adafactor", "gradient_accumulation_steps": 2},
        {"load_in_4bit": True, "use_dora": True, "lora_dropout": 0.2, "dtype": "bfloat16"},
        {"lora_target_modules": ["embed_tokens", "q_proj"], "lora_modules_to_save": ["norm"], "dtype": "float16"},
    ],
    ids=["full", "qdora", "embedding"],
)
def test_the_check_leaves_the_run_as_it_would_be_without(cpu, settings, changes):
    checked, plain = (settings(2, **CHECKED | changes | {"check_step": check}) for check in (True, False))
    states = [runs.final_state(cpu(2).train(given)) for given in (checked, plain)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert [verdict["fault"] for verdict in verdicts(checked)] == [None]


@pytest.mark.parametrize(
    ("fault", "backend", "paths"),
    [
        ("attention", "cpu", [{"attention_kernel": "plain"}]),
        ("compiled layers", "cpu", [{"torch_compile": False}]),
        ("scan", "xla", [{"scan_layers": False}]),
        ("tuned step", "xla", [None, None]),
    ],
    ids=["attention", "compiled", "scan", "tuned"],
)
@pytest.mark.slow(but=["attention", "scan"])
def test_a_wrong_gradient_is_caught_and_the_run_ends_right(cpu, xla, settings, chat_files, fault, backend, paths):
    if backend == "xla":
        said = xla(4).call(falling_back, faults.train_with, fault, given := xla(4).settings(settings(4, **CHECKED)))
    else:
        given = settings(2, **CHECKED, backend="cpu", torch_compile=fault == "compiled layers")
        said, _ = cpu(2).call(faults.train_with, fault, given)
    assert "differs from transformers on the host: the gradient of" in said
    assert [verdict["path"] for verdict in verdicts(given)] == paths
    runs.assert_matches_oracle(given["output_dir"], oracle.train(given, chat_files["few"][1]))


def test_in_bf16_a_gradient_that_is_mostly_rounding_passes_and_a_wrong_one_does_not(settings, tmp_path):
    """Doge adds nearly the same number to all of a query's scores, so that number's gradient nearly cancels."""
    shared = CHECKED | {"backend": "cpu", "dtype": "bfloat16", "max_steps": 1}
    train(noisy := settings(**shared, model_name_or_path=any_model.model(tmp_path, "doge")))
    (verdict,) = verdicts(noisy)
    assert verdict["fault"] is None and verdict["errors"]["gradient"] > trial.ALLOWED[torch.bfloat16].gradient
    assert "Going on with attention_kernel=plain" in faults.train_with("attention", settings(**shared))


@pytest.mark.parametrize(("fault", "cause"), [("cache", "greedy tokens differ"), ("every update", "gradient of")])
def test_with_no_right_path_nothing_is_trained(settings, fault, cause):
    given = settings(**CHECKED, backend="cpu")
    with pytest.raises(RunError, match=f"{cause}.*No plainer path agrees"):
        faults.train_with(fault, given)
    assert not list(Path(given["output_dir"]).rglob("*.safetensors"))


def test_a_resumed_run_keeps_its_verdict_until_a_version_changes(settings, chat_files, capsys):
    given = settings(**CHECKED, backend="cpu", max_steps=4)
    with faults.FAULTS["attention"]():
        train_until(given, 1)
        with patch.object(trial, "small_files", side_effect=AssertionError):
            train_until(given, 2)
        assert capsys.readouterr().err.count("Going on with attention_kernel=plain") == 2
    with patch("xlatune.utils.versions.VERSION", "9"):
        train(given)
    assert [bool(verdict["fault"]) for verdict in verdicts(given)] == [True, False]
    runs.assert_matches_oracle(given["output_dir"], oracle.train(given, chat_files["few"][1]))


@pytest.mark.parametrize("targets", [["model.layers.5.mlp.up_proj"], [r".*layers\.[3-5]\..*up_proj"]])
def test_an_adapter_on_late_layers_is_checked_too(settings, tmp_path, targets):
    adapter = {"lora_target_modules": targets, "lora_modules_to_save": ["layers.5.input_layernorm"]}
    given = settings(**CHECKED | adapter, backend="cpu", model_name_or_path=tiny.model(tmp_path, num_hidden_layers=6))
    with patch.object(trial, "gradient_errors", wraps=gradient_errors) as compared:
        train(given)
    names = {name.split(".", 5)[-1] for name in compared.call_args.args[1]}
    assert names == {"mlp.up_proj.lora_A.weight", "mlp.up_proj.lora_B.weight", "input_layernorm.weight"}
    assert [verdict["fault"] for verdict in verdicts(given)] == [None]


def test_a_run_that_overwrites_another_takes_none_of_its_verdicts(settings):
    train(given := settings(**CHECKED, backend="cpu"))
    train(given | {"overwrite_output_dir": True, "check_step": False})
    assert "step_checks" not in runs.facts(given["output_dir"])


def test_a_model_that_cannot_be_made_small_trains_with_a_warning(settings):
    with patch.object(small_model, "_MOST_WEIGHTS", 1000):
        train(given := settings(**CHECKED, backend="cpu"))
    facts = runs.facts(given["output_dir"])
    assert facts["finished"] and "The step is not checked" in facts["warnings"][0]


def test_tokens_past_the_small_vocabulary_and_a_new_template_are_no_obstacle(settings, tmp_path):
    model = tiny.model(tmp_path, words=tiny.tokenizer(None, ("<s>", "</s>")), vocab_size=9000, pad_token_id=8999)
    train(given := settings(**CHECKED, backend="cpu", model_name_or_path=model, chat_template_path="chatml"))
    assert [verdict["fault"] for verdict in verdicts(given)] == [None]
