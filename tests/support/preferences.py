"""Made-up preference data, and each loss by its definition, with plain transformers on one answer at a time."""

import random

import torch
from torch.nn.functional import logsigmoid
from transformers import AutoTokenizer

from tests.support import tiny


def pairs(count, seed=0):
    """TRL's conversational form. Every third prompt has a history."""
    rng = random.Random(seed)

    def turn(role, most, more=""):
        return {"role": role, "content": tiny.sentence(rng, most) + more}

    return [
        {
            "prompt": [turn("user", 3), turn("assistant", 2)] * (number % 3 == 2) + [turn("user", 5)],
            "chosen": [turn("assistant", 6, " moon")],
            "rejected": [turn("assistant", 9, " owl")],
        }
        for number in range(count)
    ]


def labelled(count, seed=0):
    sides = [("chosen", True), ("rejected", False), ("chosen", True)]
    records = [(pair, *sides[number % 3]) for number, pair in enumerate(pairs(count, seed))]
    return [{"prompt": pair["prompt"], "completion": pair[side], "label": label} for pair, side, label in records]


def tokens_of(words, prompt, answer):
    start = words.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
    return start, words.apply_chat_template(prompt + answer)["input_ids"][len(start) :]


def log_prob(model, prompt, answer):
    logs = model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return logs[range(len(answer)), answer].sum()


def of_pairs(model, reference, folder, records, loss_type=("sigmoid",), loss_weights=None, beta=0.1, **more):
    """The mean loss, and the metrics."""
    words, flipped, rows = AutoTokenizer.from_pretrained(folder), more.get("label_smoothing", 0), []
    for record in records:
        sides = [tokens_of(words, record["prompt"], record[side]) for side in ("chosen", "rejected")]
        with torch.no_grad():
            before = [log_prob(reference, *side) for side in sides]
        rows.append([*(log_prob(model, *side) for side in sides), *before, *(torch.tensor(len(a)) for _, a in sides)])
    good, bad, good_before, bad_before, good_count, bad_count = map(torch.stack, zip(*rows, strict=True))
    gain, fall = good - good_before, bad - bad_before
    margin, mean_margin = beta * (gain - fall), beta * (good / good_count - bad / bad_count)
    odds = [(logs / count).exp() / (1 - (logs / count).exp()) for logs, count in ((good, good_count), (bad, bad_count))]
    losses = {
        "sigmoid": -(1 - flipped) * logsigmoid(margin) - flipped * logsigmoid(-margin),
        "robust": (-(1 - flipped) * logsigmoid(margin) + flipped * logsigmoid(-margin)) / (1 - 2 * flipped),
        "hinge": torch.relu(1 - margin),
        "ipo": (gain / good_count - fall / bad_count - 1 / (2 * beta)) ** 2,
        "apo_zero": 1 - torch.sigmoid(beta * gain) + torch.sigmoid(beta * fall),
        "apo_down": torch.sigmoid(beta * gain) + 1 - torch.sigmoid(margin),
        "sft": -good.sum() / good_count.sum(),
        "orpo": -good / good_count - beta * logsigmoid((odds[0] / odds[1]).log()),
        "simpo": -(1 - flipped) * logsigmoid(mean_margin - more.get("simpo_gamma", 0.5))
        - flipped * logsigmoid(more.get("simpo_gamma", 0.5) - mean_margin),
    }
    loss = sum(w * losses[name].mean() for name, w in zip(loss_type, loss_weights or [1] * 9, strict=False))
    metrics = {"rewards/chosen": beta * gain, "rewards/rejected": beta * fall, "rewards/margins": margin}
    metrics |= {"rewards/accuracies": (margin > 0).float(), "logps/chosen": good, "logps/rejected": bad}
    return loss, {name: values.mean().item() for name, values in metrics.items()}


def of_labelled(model, reference, folder, records, loss_type=("kto",), beta=0.1, **weights):
    words = AutoTokenizer.from_pretrained(folder)
    sides = [tokens_of(words, record["prompt"], record["completion"]) for record in records]
    with torch.no_grad():
        others = [(prompt, sides[number - 1][1]) for number, (prompt, _) in enumerate(sides)]
        kl = torch.stack([log_prob(model, *side) - log_prob(reference, *side) for side in others]).mean().clamp(min=0)
        before = torch.stack([log_prob(reference, *side) for side in sides])
    kl, is_good = kl * ("kto" in loss_type), torch.tensor([record["label"] for record in records])
    ratios = torch.stack([log_prob(model, *side) for side in sides]) - before
    good = weights.get("desirable_weight", 1) * (1 - torch.sigmoid(beta * (ratios[is_good] - kl)))
    bad = weights.get("undesirable_weight", 1) * (1 - torch.sigmoid(beta * (kl - ratios[~is_good])))
    rewards = {"rewards/chosen": beta * ratios[is_good].mean(), "rewards/rejected": beta * ratios[~is_good].mean()}
    return torch.cat([good, bad]).mean(), {name: value.item() for name, value in (rewards | {"kl": kl}).items()}
