"""Labelled records that a tiny model can learn, and what plain transformers and peft make of them."""

import json
import random
import re
from pathlib import Path
from unittest.mock import patch

import pandas
import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.support import children, oracle, tiny

ANIMALS = ["cat", "dog", "owl"]
COLOURS = ["blue", "green", "red"]
SINGLE, MULTI, REGRESSION = "single_label_classification", "multi_label_classification", "regression"
PROBLEMS = {"single": SINGLE, "soft": SINGLE, "multi": MULTI, "regression": REGRESSION}
_OTHERS = [word for word in tiny.WORDS if word not in (*ANIMALS, *COLOURS)]


def records(count, kind="single", seed=0):
    """Each text is unique, and ends in the animal that is its class."""
    rng, made = random.Random(seed), []
    for number in range(count):
        animal, colours = ANIMALS[number % 3], sorted(rng.sample(COLOURS, rng.randint(0, 2)))
        words = [f"{seed}.{number}", *rng.choices(_OTHERS, k=rng.randint(0, 9)), *colours, animal]
        label = {
            "single": animal,
            "soft": {name: 0.7 if name == animal else 0.15 for name in ANIMALS},
            "multi": colours,
            "regression": ANIMALS.index(animal) + len(colours) / 4 - 0.6,
        }
        made.append({"text": " ".join(words), "label": label[kind]})
    return made


def write_csv(path, rows):
    pandas.DataFrame(rows).to_csv(path, index=False)
    return str(path)


def target_of(label):
    if isinstance(label, str):
        return ANIMALS.index(label)
    if isinstance(label, list):
        return [float(name in label) for name in COLOURS]
    return list(label.values()) if isinstance(label, dict) else [label]


def classifier(folder, outputs, **options):
    """transformers' own class, with the head that a run starts from."""
    options |= {"pad_token_id": AutoTokenizer.from_pretrained(folder).pad_token_id}
    model = _loaded(folder, outputs, **options)
    torch.nn.init.zeros_(model.score.weight)
    return model


def _loaded(folder, outputs, pad_token_id, **options):
    model = AutoModelForSequenceClassification.from_pretrained(
        folder, num_labels=outputs, dtype=torch.float32, attn_implementation="eager", **options
    )
    model.config.get_text_config().pad_token_id = pad_token_id
    return model


def _own_loss(model, examples, **_):
    return sum(model(input_ids=ids, labels=labels, use_cache=False).loss for ids, labels in examples) / len(examples)


def _soft_loss(model, examples, **_):
    logits = torch.cat([model(input_ids=ids, use_cache=False).logits for ids, _ in examples])
    return torch.nn.functional.cross_entropy(logits, torch.cat([labels for _, labels in examples]))


def trained_by_transformers(settings, rows, kind, loss_of=None):
    folder = settings["model_name_or_path"]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    examples = [
        (tokenizer(one["text"], return_tensors="pt").input_ids, torch.tensor([target_of(one["label"])])) for one in rows
    ]
    model = classifier(folder, 1 if kind == "regression" else 3, problem_type=PROBLEMS[kind])
    return train(settings, model, loss_of or (_soft_loss if kind == "soft" else _own_loss), examples)


def train(settings, model, loss_of, examples):
    """As `oracle.train`. xlatune loads no vision tower for text."""
    shared = ("output_dir", "model_name_or_path", "learning_rate", "max_steps", "use_peft", "adam_epsilon")
    own = {name: settings[name] for name in shared if name in settings}
    losses, norms, state = oracle.train(own, None, model, loss_of, examples, task_type="SEQ_CLS")
    return losses, norms, {k.replace("language_model.", ""): v for k, v in state.items() if ".visual." not in k}


def train_sharded(settings):
    """A miniature's matrices are too small to be sharded otherwise."""
    with patch("xlatune.backends.xla.spmd.layout.SMALLEST_SHARDED", 2**10):
        return children.train(settings).output_dir


def load_result(output, base):
    """With no help from xlatune."""
    task = json.loads(Path(output, "classifier.json").read_text())
    if not Path(output, "adapter_config.json").exists():
        return AutoModelForSequenceClassification.from_pretrained(output, dtype=torch.float32)
    return PeftModel.from_pretrained(_loaded(base, len(task["labels"]), task["pad_token_id"]), output).eval()


@torch.no_grad()
def logits_of(output, base, texts):
    model, tokenizer = load_result(output, base), AutoTokenizer.from_pretrained(output)
    return torch.cat([model(**tokenizer(text, return_tensors="pt"), use_cache=False).logits for text in texts])


def run_card(folder, monkeypatch):
    """The variables that the card's code leaves."""
    monkeypatch.chdir(folder)
    (code,) = re.findall(r"```python\n(.*?)```", Path("README.md").read_text(), re.S)
    exec(code, found := {"__name__": __name__})
    return found
