"""A classifier is not trained as a language model, nor a language model saved as a classifier."""

import json
from pathlib import Path
from unittest.mock import patch

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification

from tests.support import preferences, runs, tiny
from tests.support.children import train, train_until
from tests.trl_compat.test_stopped import build
from xlatune import DPOTrainer, SFTTrainer, UserError
from xlatune.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def classifier(tiny_model, tmp_path_factory):
    """The folders of a classifier and of an adapter for one, and the loaded classifier without and with it."""
    whole, adapter = (str(tmp_path_factory.mktemp(name)) for name in ("classifier", "adapter"))
    plain, other = (AutoModelForSequenceClassification.from_pretrained(tiny_model) for _ in range(2))
    plain.save_pretrained(whole)
    tiny.tokenizer().save_pretrained(whole)
    adapted = get_peft_model(other, LoraConfig(task_type="SEQ_CLS"))
    adapted.save_pretrained(adapter)
    return whole, adapter, plain, adapted


@pytest.mark.parametrize("kind", [SFTTrainer, DPOTrainer])
def test_the_trainers_refuse_one(tiny_model, classifier, tmp_path, kind):
    whole, adapter, *loaded = classifier
    tasks = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION")
    ways = [(tiny_model, {"peft_config": LoraConfig(task_type=task)}) for task in tasks]
    ways += [(model, {}) for model in (whole, *loaded)]
    ways += [(tiny_model, {"use_peft": True, "adapter_name_or_path": adapter})]
    ways += [(tiny_model, {"ref_model": model}) for model in (whole, loaded[0]) if kind is DPOTrainer]
    for model, given in ways:
        with pytest.raises(UserError, match="xlatune trains causal language models"):
            build(kind, model, tmp_path, **given).train()
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("command", ["sft", "dpo", "plan", "inspect"])
def test_the_commands_refuse_one(tiny_model, classifier, tmp_path, capsys, command):
    data = tiny.write_jsonl(tmp_path / "data.jsonl", preferences.pairs(4) if command == "dpo" else tiny.chats(4))
    shared = [command, "--dataset_name", data, "--output_dir", str(tmp_path / "run"), "--max_steps", "1"]
    shared += ["--tpu", "v5e-4"] * (command == "plan")
    for model in ([classifier[0]], [tiny_model, "--use_peft", "--adapter_name_or_path", classifier[1]]):
        assert main([*shared, "--model_name_or_path", *model]) == 2
        assert "xlatune trains causal language models" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_run_that_began_with_another_task_type_ends_as_a_language_model(settings):
    given = settings(backend="cpu", use_peft=True, max_steps=2)
    with patch(
        "xlatune.model.lora.targets.LoraConfig", lambda **values: LoraConfig(**values | {"task_type": "SEQ_CLS"})
    ):
        output = Path(train_until(given, 1))
    assert "SEQ_CLS" in (output / "checkpoint-1/model/adapter_config.json").read_text()
    train(given)
    assert runs.facts(output)["sitting"] == 2
    assert json.loads((output / "adapter_config.json").read_text())["task_type"] == "CAUSAL_LM"
