"""After a train() that stopped early, the trainer holds that step, and goes on from it."""

import json
import signal

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel
from safetensors.torch import load, load_file
from transformers import AutoTokenizer, TrainerCallback

from tests.support import oracle, preferences, runs, servers, tiny
from tests.trl_compat.test_rounds import assert_same
from tests.trl_compat.test_trainer import load_with_adapter, losses
from xlatune import DPOTrainer, SFTTrainer, UserError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SETTINGS = {"backend": "cpu", "max_steps": 3, "max_length": 128, "learning_rate": 1e-3, "logging_steps": 1}
SETTINGS |= {"per_device_train_batch_size": 1}
DATA = {SFTTrainer: tiny.chats(8), DPOTrainer: preferences.pairs(8)}


class Interrupting(TrainerCallback):
    """A second signal does not wait for the save."""

    def __init__(self, step, times=1):
        self.step, self.times = step, times

    def on_step_end(self, args, state, control, **others):
        while state.global_step == self.step and self.times:
            self.times -= 1
            signal.raise_signal(signal.SIGINT)


def build(kind, model, output, **changes):
    given = {"train_dataset": DATA[kind], "eval_dataset": DATA[kind][:2], "args": kind.settings_class(str(output))}
    return kind(model, **given | SETTINGS | changes)


def interrupt(trainer, step, times=1):
    trainer.add_callback(Interrupting(step, times))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()


def assert_holds(folder, checkpoint):
    saved = load_file(next(folder.glob("*.safetensors")))
    wanted = load_file(next(checkpoint.glob("weights-*.safetensors")))
    torch.testing.assert_close({name: saved[name] for name in wanted}, wanted, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("kind", "load", "given"),
    [
        pytest.param(SFTTrainer, str, {"peft_config": LoraConfig()}, id="sft, a name, lora"),
        pytest.param(SFTTrainer, oracle.load, {}, id="sft, loaded, full"),
        pytest.param(SFTTrainer, load_with_adapter, {}, id="sft, a PeftModel"),
        pytest.param(DPOTrainer, str, {}, id="dpo, a name, full"),
        pytest.param(DPOTrainer, oracle.load, {"peft_config": LoraConfig()}, id="dpo, loaded, lora"),
    ],
)
@pytest.mark.slow(but=["dpo, loaded, lora"])
def test_all_is_of_that_step_and_the_run_resumes_on_its_curve(tiny_model, tmp_path, kind, load, given):
    whole, output, model = tmp_path / "whole", tmp_path / "run", load(tiny_model)
    unbroken = build(kind, load(tiny_model), whole, eval_steps=1, save_steps=1, **given)
    unbroken.train()

    trainer = build(kind, model, output, **given)
    interrupt(trainer, 1)
    trainer.save_model()
    assert_holds(output, whole / "checkpoint-1")
    for held in [trainer.model] + [model] * (load is not str):
        assert_same(held, oracle.load_output(output, tiny_model))
    assert (trainer.state.global_step, losses(trainer)) == (1, losses(unbroken)[:1])
    assert trainer.evaluate()["eval_loss"] == pytest.approx(runs.column(whole, "eval_loss")[0], abs=1e-5)

    interrupt(trainer, 2)
    trainer = build(kind, model, output, **given)  # its cell is run again
    trainer.train()
    assert (losses(trainer), runs.facts(output)["sitting"]) == (losses(unbroken), 3)
    assert_same(trainer.model, unbroken.model)
    assert_same(oracle.load_output(output, tiny_model), unbroken.model)


def test_max_minutes_gives_the_loss_so_far_and_that_step_is_pushed(tiny_model, chat_files, tmp_path, monkeypatch):
    records = chat_files["few"][1]
    given = {"max_minutes": 1e-6, "logging_steps": 10, "per_device_train_batch_size": 8}
    trainer = build(SFTTrainer, tiny_model, tmp_path, train_dataset=records, peft_config=LoraConfig(), **given)
    result = trainer.train()
    first = oracle.mean_loss(oracle.load(tiny_model), list(oracle.labelled(tiny_model, records))).item()
    assert (result.global_step, result.training_loss) == (1, pytest.approx(first, abs=1e-4))
    with servers.hub() as (address, files):
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "hf_writes")
        trainer.push_to_hub()
    wanted = load_file(next((tmp_path / "checkpoint-1").glob("weights-*")))
    torch.testing.assert_close(load(files["adapter_model.safetensors"]), wanted, atol=0, rtol=0)
    assert str(tmp_path.parent) not in str(files)


def test_steps_that_were_not_saved_are_not_claimed(tiny_model, tmp_path):
    trainer = build(SFTTrainer, oracle.load(tiny_model), tmp_path / "run", save_steps=2, max_steps=4)
    interrupt(trainer, 1, times=2)
    for call in (trainer.save_model, trainer.push_to_hub):
        with pytest.raises(UserError, match="before it had saved a step"):
            call()
    assert (trainer.state.global_step, list(tmp_path.rglob("*.safetensors"))) == (0, [])

    interrupt(trainer, 3, times=2)
    trainer.save_model(tmp_path / "copy")
    assert_holds(tmp_path / "copy", tmp_path / "run/checkpoint-2")
    assert (trainer.state.global_step, len(losses(trainer))) == (2, 2)

    trainer.args.weight_decay = 0.5
    with pytest.raises(UserError, match="weight_decay was"):
        trainer.train()
    assert_same(trainer.model, oracle.load(tmp_path / "copy"))

    trainer.args.output_dir = str(tmp_path / "next")
    start = oracle.mean_loss(trainer.model, list(oracle.labelled(tiny_model, DATA[SFTTrainer][:2]))).item()
    trainer.args.eval_on_start = True
    trainer.train()
    assert runs.column(tmp_path / "next", "eval_loss")[0] == pytest.approx(start, abs=1e-4)


@pytest.fixture(scope="module")
def without_template(tmp_path_factory):
    """A run gives it a template, and rows for that template's tokens."""
    words = tiny.tokenizer(template=None, specials=("<end>",))
    folder = tmp_path_factory.mktemp("base")
    return tiny.model(folder, words=words, attention_bias=True, vocab_size=len(words), eos_token_id=0)


@pytest.mark.slow(but=["a name"])
@pytest.mark.parametrize("load", [str, oracle.load], ids=["a name", "loaded"])
def test_a_second_train_goes_on_from_an_adapter_with_token_rows(without_template, tmp_path, load):
    given = {"peft_config": LoraConfig(), "eval_on_start": True, "max_steps": 2}
    model, words = load(without_template), AutoTokenizer.from_pretrained(without_template)
    interrupt(build(SFTTrainer, model, tmp_path, processing_class=words, **given), 1)
    trainer = build(SFTTrainer, model, tmp_path, processing_class=words, **given)  # the cell is run again
    trainer.train()
    interrupt(trainer, 1)
    trainer = build(SFTTrainer, load(without_template), tmp_path, **given)  # the script is started again
    for _ in range(2):
        trainer.train()
    assert runs.facts(tmp_path / "train-2")["sitting"] == 2
    first, second = (runs.column(folder, "eval_loss") for folder in (tmp_path, tmp_path / "train-2"))
    assert second[0] == pytest.approx(first[-1], abs=1e-5) and second[-1] < second[0]
    trainer.save_model()
    assert json.loads((tmp_path / "adapter_config.json").read_text())["trainable_token_indices"]
    examples = list(oracle.labelled(tmp_path, DATA[SFTTrainer][:2]))
    for model in (trainer.model, AutoPeftModelForCausalLM.from_pretrained(tmp_path)):
        assert oracle.mean_loss(model, examples).item() == pytest.approx(second[-1], abs=1e-4)


@pytest.mark.parametrize("kind", [SFTTrainer, DPOTrainer])
def test_the_cell_run_again_is_a_fresh_run_from_the_base(without_template, tmp_path, kind):
    """The first run adds rows and tokens, and trains the base's own biases."""
    model, words = oracle.load(without_template), tiny.tokenizer(template=None, specials=("<end>",))

    def cell(name):
        adapter = LoraConfig(bias="all", task_type="CAUSAL_LM")
        return build(kind, model, tmp_path / name, processing_class=words, peft_config=adapter, max_steps=2)

    assert isinstance(cell("looked at").model, PeftModel)
    first = cell("first")
    first.train()
    second = cell("second")
    torch.testing.assert_close(model.state_dict(), oracle.load(without_template).state_dict(), atol=0, rtol=0)
    assert (len(words), words.chat_template) == (model.config.vocab_size, None)
    first.save_model(tmp_path / "copy")
    with pytest.raises(UserError, match="A later trainer has taken"):
        _ = first.model
    second.train()
    assert losses(second) == losses(first)
    assert_same(second.model, AutoPeftModelForCausalLM.from_pretrained(tmp_path / "copy"))

    onward = build(kind, model, tmp_path / "onward", processing_class=words)
    assert onward.model is second.model
