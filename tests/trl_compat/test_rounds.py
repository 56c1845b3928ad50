"""A second `train()`, against a new trainer that is given the first one's saved model."""

import pytest
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoTokenizer

from tests.support import oracle, runs
from tests.trl_compat.test_trainer import TOKENS, losses
from xlatune import SFTConfig, SFTTrainer, UserError
from xlatune.cli import main

SETTINGS = {"backend": "cpu", "max_steps": 2, "max_length": 128, "logging_steps": 1, "learning_rate": 1e-2}


def assert_same(model, other):
    torch.testing.assert_close(model(TOKENS).logits, other(TOKENS).logits, atol=1e-4, rtol=0)


@pytest.mark.slow(but=["a loaded model"])
@pytest.mark.parametrize(
    ("load", "given"),
    [(oracle.load, {}), (str, {"use_peft": True, "lora_r": 4})],
    ids=["a loaded model", "a name and an adapter"],
)
def test_it_starts_a_new_schedule_loses_nothing_and_resumes(tiny_model, chat_files, tmp_path, load, given):
    output, few, many = tmp_path / "run", chat_files["few"][1], chat_files["many"][1]

    def script(**second):
        trainer = SFTTrainer(load(tiny_model), SFTConfig(str(output), **SETTINGS, **given), train_dataset=few)
        trainer.train()
        trainer.train_dataset = many
        vars(trainer.args).update(second)
        trainer.train()
        return trainer

    assert script(max_minutes=1e-6).state.global_step == 1
    first = oracle.load_output(output, tiny_model)
    trainer = script()
    assert runs.facts(output / "train-2")["sitting"] == 2
    assert runs.column(output / "train-2", "learning_rate") == [1e-2, 5e-3]

    start = PeftModel.from_pretrained(oracle.load(tiny_model), output, is_trainable=True) if given else load(output)
    other = SFTTrainer(start, SFTConfig(str(tmp_path / "other"), **SETTINGS), train_dataset=many)
    other.train()
    assert losses(trainer) == pytest.approx(losses(other), abs=1e-5)

    trainer.save_model()
    assert_same(oracle.load_output(output, tiny_model), other.model)
    assert_same(oracle.load_output(output / "train-1", tiny_model), first)
    assert_same(script().model, other.model)  # each train() finds its own result


@pytest.mark.parametrize("use_peft", [False, True])
def test_the_commands_take_a_saved_model_with_the_run_that_made_it(tiny_model, tmp_path, capsys, use_peft):
    output, export = tmp_path / "run", ["export", str(tmp_path / "run"), "--merge", "--output_dir"]
    args = SFTConfig(str(output), **SETTINGS, use_peft=use_peft, system_prompt="first")
    trainer = SFTTrainer(tiny_model, args, train_dataset=[{"question": "red", "answer": "owl"}])
    trainer.train()
    trainer.args.system_prompt = "second"
    trainer.train()
    trainer.save_model()
    assert main([*export, str(tmp_path / "a")]) == 0
    assert '"second"' in (tmp_path / "a/chat_template.jinja").read_text()
    assert_same(oracle.load(tmp_path / "a"), trainer.model)
    next(weight for weight in trainer.model.parameters() if weight.requires_grad).data += 1
    trainer.save_model()
    assert main([*export, str(tmp_path / "b")]) == 2 and "train-1, train-2" in capsys.readouterr().err


def test_a_base_that_is_loaded_again_does_not_get_the_last_runs_system_prompt(tiny_model, tmp_path):
    words, data = AutoTokenizer.from_pretrained(tiny_model), [{"question": "red", "answer": "owl"}]
    for name, prompt in (("a", "secret"), ("b", None)):
        args = SFTConfig(str(tmp_path / name), **SETTINGS, system_prompt=prompt)
        SFTTrainer(oracle.load(tiny_model), args, train_dataset=data, processing_class=words).train()
        assert ("secret" in (tmp_path / name / "chat_template.jinja").read_text()) == bool(prompt)


def test_resuming_makes_the_finished_run_longer(tiny_model, chat_files, tmp_path):
    args = SFTConfig(str(tmp_path), **SETTINGS, load_in_4bit=True, use_peft=True)
    trainer = SFTTrainer(tiny_model, args, train_dataset=chat_files["few"][1], peft_config=LoraConfig(r=2))
    trainer.train()
    before = losses(trainer)
    trainer.args.max_steps = 3
    assert trainer.train(resume_from_checkpoint=True).global_step == 3
    assert losses(trainer)[:2] == before
    assert_same(trainer.model, oracle.load_output(tmp_path, tiny_model))


def test_a_model_that_was_trained_in_place_cannot_be_resumed(tiny_model, chat_files, tmp_path):
    trainer = SFTTrainer(oracle.load(tiny_model), SFTConfig(str(tmp_path), **SETTINGS), None, chat_files["few"][1])
    trainer.train()
    with pytest.raises(UserError, match=r"Call train\(\) for a new schedule"):
        trainer.train(resume_from_checkpoint=True)


def test_a_padding_token_that_is_named_after_loading_still_learns(tiny_model, chat_files, tmp_path):
    def rows(name, pads):
        model, words = oracle.load(tiny_model), AutoTokenizer.from_pretrained(tiny_model)
        model.config.pad_token_id = words.eos_token_id if pads else None
        SFTTrainer(model, SFTConfig(str(tmp_path / name), **SETTINGS), None, chat_files["few"][1]).train()
        return model.get_input_embeddings().weight

    assert rows("named", True).equal(rows("unnamed", False))
