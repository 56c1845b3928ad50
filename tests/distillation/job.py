"""A small teacher, the loss as its definition has it, and TRL's trainer on the answers that a run of ours sampled."""

import json
from dataclasses import fields
from pathlib import Path
from unittest.mock import patch

import torch
from torch.distributions import Categorical, kl_divergence

from tests.support import children, oracle, tiny
from xlatune import SFTConfig

CHATS = tiny.chats(8, seed=5)
TOKENS = len(tiny.tokenizer())


def teacher(folder, model_type="qwen3", **changes):
    """Of another family and width than the student, and with more rows that only pad its output layer."""
    sizes = {"hidden_size": 192, "head_dim": 32, "vocab_size": 448, "tie_word_embeddings": False}
    return tiny.model(folder, model_type, **sizes | changes)


def divergence(student, teacher, beta):
    ours, theirs = (Categorical(logits=logits) for logits in (student, teacher))
    if beta in (0, 1):
        return kl_divergence(ours, theirs) if beta else kl_divergence(theirs, ours)
    mixture = Categorical(probs=beta * theirs.probs + (1 - beta) * ours.probs)
    return beta * kl_divergence(theirs, mixture) + (1 - beta) * kl_divergence(ours, mixture)


def mean_divergence(model, teacher, examples, beta, temperature=1.0):
    values = []
    for ids, labels in examples:
        with torch.no_grad():
            wanted = teacher(input_ids=ids).logits
        both = (one[0, :-1, :TOKENS][labels[0, 1:] != -100] / temperature for one in (model(ids).logits, wanted))
        values.append(divergence(*both, beta))
    return torch.cat(values).mean()


def by_definition(settings, teacher=None):
    """As `oracle.train`, on CHATS."""
    teacher = teacher or oracle.load(settings["teacher_model_name_or_path"])

    def loss_of(model, examples):
        loss = mean_divergence(model, teacher, examples, settings.get("beta", 1), settings.get("temperature", 1))
        return loss + settings.get("label_loss_weight", 0) * oracle.mean_loss(model, examples)

    return oracle.train(
        {one.name: settings[one.name] for one in fields(SFTConfig) if one.name in settings}, CHATS, None, loss_of
    )


def sampled(settings):
    """Train, and return each prompt that the student has answered, with its answer."""
    from xlatune.distillation.source import Taught

    with patch.object(Taught, "_example", side_effect=Taught._example, autospec=True) as made:
        children.train(settings)
    return [call.args[1:] for call in made.call_args_list]


def by_trl(settings, answers):
    """Its log, and its optimizer's first moments. The data is not shuffled."""
    import trl
    from datasets import Dataset

    waiting = iter(answers)

    class Replaying(trl.DistillationTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            prompts, found = zip(*(next(waiting) for _ in prompt_ids), strict=True)
            assert list(prompts) == prompt_ids
            return list(found)

    known = {entry.name for entry in fields(trl.DistillationConfig)} - {"teacher_model_name_or_path"}
    own = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "disable_tqdm": True}
    own |= {"output_dir": settings["output_dir"] + "-trl", "save_strategy": "no"}
    args = trl.DistillationConfig(**{name: settings[name] for name in known & settings.keys()} | own)
    records = Dataset.from_list(list(map(json.loads, Path(settings["dataset_name"]).read_text().splitlines())))
    trainer = Replaying(settings["model_name_or_path"], settings["teacher_model_name_or_path"], args, records)
    trainer.train()
    named, state = trainer.model.named_parameters(), trainer.optimizer.state
    return trainer.state.log_history[:-1], {name: state[own]["exp_avg"].numpy() for name, own in named}
