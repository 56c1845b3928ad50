"""The names that people give LoRA reach a mixture's experts, and so do the adapters of transformers 4."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from tests.model.test_adapters import meta_model
from tests.model.test_experts import LORA, STACKS
from tests.support import any_model, oracle, runs, tiny
from xlatune import SFTTrainer, UserError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::peft.utils.warning.PeftWarning")
SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
RECORDS = tiny.tokenised([30, 21])


@pytest.mark.parametrize(("name", "stacks"), [("qwen3-moe", {}), ("gpt-oss", STACKS)])
def test_the_usual_seven_names_train_the_experts_as_peft_does(cpu, settings, miniature, tmp_path, name, stacks):
    """peft reads them so by itself for Qwen3-MoE. For gpt-oss it must be told."""
    given = settings(model_name_or_path=miniature(name), lora_target_modules=SEVEN, **LORA)
    given |= {"dataset_name": tiny.write_jsonl(tmp_path / "data.jsonl", RECORDS), "max_length": 64}
    output = cpu(1).train(given)
    expected = oracle.train(given, RECORDS, target_modules=SEVEN, **stacks)
    assert sum("experts" in key and key.endswith("lora_B.weight") for key in expected[2]) >= 4
    runs.assert_matches_oracle(output, expected, 3e-4)


@pytest.mark.parametrize(
    ("adapter", "layers"),
    [
        ({"target_modules": "all-linear"}, {"0", "1"}),
        ({"target_modules": SEVEN, "layers_to_transform": [1]}, {"1"}),
        ({"target_modules": SEVEN[:4]}, set()),
    ],
)
def test_a_peft_config_reaches_the_experts_that_it_names(tmp_path, capfd, adapter, layers):
    base, output = any_model.model(tmp_path / "base", "granitemoe"), tmp_path / "run"
    given = {"backend": "cpu", "max_steps": 1, "max_length": 64, "learning_rate": 1e-2, "output_dir": str(output)}
    trainer = SFTTrainer(oracle.load(base), None, None, RECORDS, RECORDS, peft_config=LoraConfig(**adapter), **given)
    trainer.model.print_trainable_parameters()
    capfd.readouterr()
    trainer.train()
    saved = load_file(output / "adapter_model.safetensors")
    assert {key.split(".")[4] for key, tensor in saved.items() if "experts.lora_B" in key and tensor.any()} == layers
    examples, wanted = list(oracle.labelled(base, RECORDS)), runs.column(output, "eval_loss")[0]
    for model in (trainer.model, oracle.load_output(output, base)):
        assert oracle.mean_loss(model, examples).item() == pytest.approx(wanted, abs=1e-4)
    assert "target_parameters" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("qwen3-moe", {"lora_target_modules": [*SEVEN, "gate_prj"]}, "has no layer gate_prj"),
        ("gpt-oss", {"lora_target_modules": ["q_proj", "up_proj"]}, "gate_proj and up_proj are one"),
        ("qwen3-moe", {"lora_target_modules": SEVEN, "lora_dropout": 0.1}, "Set lora_dropout to 0"),
        ("gpt-oss", {"lora_target_modules": SEVEN, "lora_dropout": 0.1}, "Set lora_dropout to 0"),
    ],
)
def test_names_that_cannot_be_honoured_are_refused(miniature, name, changes, words):
    with pytest.raises(UserError, match=words):
        meta_model(miniature(name), **changes)


def by_expert(base, folder, names, **settings):
    """Saves an adapter with a LoRA on each named matrix of the base's files, and the base with it added."""
    merged, adapter, draws = shutil.copytree(base, folder / "merged"), {}, torch.Generator().manual_seed(0)
    for file in merged.glob("*.safetensors"):
        weights = {key: tensor.float() for key, tensor in load_file(file).items()}
        for key in (key for key in weights if key.split(".")[-2] in names):
            first, second = (0.1 * torch.randn(size, 2, generator=draws) for size in reversed(weights[key].shape))
            weights[key] += 6 / (2**0.5 if settings.get("use_rslora") else 2) * second @ first.T
            path = f"base_model.model.{key.removesuffix('.weight')}"
            adapter |= {f"{path}.lora_A.weight": first.T.contiguous(), f"{path}.lora_B.weight": second}
        save_file(weights, file, {"format": "pt"})
    assert any(".experts.1." in key for key in adapter)
    save_file(adapter, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 6, "target_modules": names}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    return merged


@pytest.mark.parametrize(
    ("name", "names", "adapter"),
    [("qwen3-moe", SEVEN, {}), ("mixtral", ["q_proj", "w1", "w2", "w3", "gate"], {"use_rslora": True})],
)
def test_an_adapter_with_a_lora_for_each_expert_is_trained_on(cpu, settings, miniature, tmp_path, name, names, adapter):
    base = any_model.model(tmp_path / "base", name) if name == "mixtral" else miniature(name)
    merged, data = by_expert(base, tmp_path, names, **adapter), tiny.write_jsonl(tmp_path / "data.jsonl", RECORDS)
    given = settings(model_name_or_path=base, use_peft=True, adapter_name_or_path=str(tmp_path), max_length=64)
    output = cpu(1).train(given | {"dataset_name": data, "eval_dataset_name": data, "eval_on_start": True})
    first, last = runs.column(output, "eval_loss")
    assert first == pytest.approx(oracle.saved_loss(merged, None, RECORDS), abs=1e-4)
    if not adapter:  # peft gives rsLoRA's fused matrices another scale than they were trained with
        assert first == pytest.approx(oracle.saved_loss(tmp_path, base, RECORDS), abs=1e-4)
    assert first > last == pytest.approx(oracle.saved_loss(output, base, RECORDS), abs=1e-4)
