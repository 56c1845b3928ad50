"""Callbacks that generate, and compute_metrics, against plain transformers."""

import numpy as np
import pytest
import torch
from peft import LoraConfig
from transformers import AutoTokenizer, TrainerCallback

from tests.support import oracle, tiny
from tests.trl_compat.test_rounds import SETTINGS
from xlatune import SFTConfig, SFTTrainer, UserError


def test_a_callback_generates_with_the_weights_of_that_moment(tiny_model, chat_files, tmp_path):
    held, words = oracle.load(tiny_model), AutoTokenizer.from_pretrained(tiny_model, padding_side="left")
    prompts = words(["red cat", "the owl sings under the moon"], padding=True, return_tensors="pt")
    before = held.generate(**prompts, max_new_tokens=6)
    width, seen = prompts["input_ids"].shape[1], {}
    stopping = {"max_length": width + 5, "eos_token_id": int(before[0, width + 1]), "pad_token_id": 7}
    stopped = held.generate(**prompts, **stopping)

    class Asking(TrainerCallback):
        def on_train_begin(self, args, state, control, model=None, **others):
            seen["before"] = model.eval().generate(**prompts.to(model.device), max_new_tokens=6)
            seen["stopped"] = model.generate(**prompts, **stopping)
            seen["drawn"] = model.generate(**prompts, max_new_tokens=6, do_sample=True, num_return_sequences=2)
            assert not hasattr(model, "module")
            with pytest.raises(UserError, match="cannot honour num_beams, streamer"):
                model.generate(**prompts, num_beams=2, streamer=print)

        def on_train_end(self, args, state, control, model=None, **others):
            seen["after"] = [own.generate(**prompts, max_new_tokens=6) for own in (model, held, trainer.model)]

    args, adapter = SFTConfig(str(tmp_path), **SETTINGS), LoraConfig(target_modules="all-linear", lora_alpha=64)
    trainer = SFTTrainer(held, args, None, chat_files["few"][1], callbacks=[Asking], peft_config=adapter)
    trainer.train()
    after = oracle.load_output(tmp_path, tiny_model).generate(**prompts, max_new_tokens=6).tolist()
    assert seen["before"].tolist() == before.tolist() != after
    assert seen["stopped"].tolist() == stopped.tolist() and 7 in stopped[0]
    assert [answers.tolist() for answers in seen["after"]] == [after] * 3
    assert len({tuple(row) for row in seen["drawn"].tolist()}) == 4
    assert "generate" not in vars(held)


def scores(predicted, labels):
    """The sum tells any two predictions apart, where a tiny model's accuracy is near 0."""
    predicted, labels = predicted[:, :-1], labels[:, 1:]
    trained = labels != -100
    return {
        "accuracy": (predicted == labels)[trained].mean(),
        "sum": predicted[trained].sum(),
        "first": trained[0].sum(),
    }


@torch.no_grad()
def expected(model, folder, records, prefix):
    examples = list(oracle.labelled(folder, records))
    pairs = [(model(ids).logits[0, :-1].argmax(-1), labels[0, 1:]) for ids, labels in examples]
    predicted, labels = (torch.cat([pair[side][pair[1] != -100] for pair in pairs]) for side in (0, 1))
    accuracy, first = (predicted == labels).float().mean(), (pairs[0][1] != -100).sum()
    found = {"accuracy": accuracy, "mean_token_accuracy": accuracy, "sum": predicted.sum(), "first": first}
    return {f"{prefix}_{name}": v.item() for name, v in (found | {"loss": oracle.mean_loss(model, examples)}).items()}


def test_compute_metrics_on_named_sets_in_a_run_and_after_it(tiny_model, chat_files, tmp_path):
    sets = {"a": tiny.chats(3, seed=5), "b": tiny.chats(5, seed=6)}
    trainer = SFTTrainer(
        tiny_model,
        SFTConfig(str(tmp_path), **SETTINGS | {"max_length": None}),
        train_dataset=chat_files["few"][1],
        eval_dataset=sets,
        compute_metrics=lambda given: scores(*given),
        preprocess_logits_for_metrics=lambda logits, labels: torch.argmax(logits, dim=-1),
    )
    trainer.train()
    model, line = oracle.load(tmp_path), trainer.state.log_history[-2]
    want = expected(model, tiny_model, sets["a"], "eval_a") | expected(model, tiny_model, sets["b"], "eval_b")
    for found in (line, trainer.evaluate()):
        assert {name: found[name] for name in want} == pytest.approx(want, abs=1e-4)
    assert line["epoch"] == trainer.state.log_history[-3]["epoch"]

    trainer.preprocess_logits_for_metrics = None
    trainer.compute_metrics = lambda given: scores(np.argmax(given.predictions[..., :, :], axis=-1), given.label_ids)
    assert trainer.evaluate("b", "test") == pytest.approx(expected(model, tiny_model, sets["b"], "test"), abs=1e-4)


@pytest.mark.parametrize(
    ("compute", "preprocess"),
    [
        (lambda given: {"most": np.exp(given.predictions).max()}, None),
        (lambda given: {"most": torch.from_numpy(given.predictions).max()}, None),
        (lambda given: {"yes": given.predictions.argmax(-1).sum() + given.predictions[:, -1, 3].sum()}, None),
        (lambda given: {"place": given.predictions.argmax(1).sum()}, None),
        (lambda given: {"most": given.predictions.max()}, lambda logits, labels: logits),
        (print, lambda logits, labels: logits.topk(5).indices),
        (print, lambda logits, labels: torch.softmax(logits, -1)),
    ],
)
def test_a_metric_that_needs_the_logits_is_refused_before_training(compute, preprocess):
    with pytest.raises(UserError, match="it needs the logits"):
        SFTTrainer("m", compute_metrics=compute, preprocess_logits_for_metrics=preprocess)
