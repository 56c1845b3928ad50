"""Conversations with generated images, and plain transformers on one of them at a time."""

import json
import random
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from trl.chat_template_utils import get_training_chat_template

from tests.support import oracle, runs, tiny

SIZES = [(64, 64), (130, 40), (50, 90), (96, 70), (33, 120)]


def noise(size, seed):
    """Smooth, so that it outlasts resizing."""
    values = np.random.RandomState(seed).randint(256, size=(5, 5, 3), dtype=np.uint8)
    return Image.fromarray(values).resize(size)


def chats(folder, counts=(1, 0, 2, 1, 1, 0, 1), seed=0):
    """Returns the file and its records. With two images, the second is in a second question."""
    rng, records = random.Random(seed), []

    def text(least):
        return {"type": "text", "text": " ".join(rng.choices(tiny.WORDS, k=rng.randint(least, 6)))}

    Path(folder).mkdir(exist_ok=True)
    for number, count in enumerate(counts):
        messages = []
        for turn in range(max(1, count)):
            parts = [text(1)]
            if count:
                noise(SIZES[(number + turn) % 5], 100 * seed + 10 * number + turn).save(f"{folder}/{number}-{turn}.png")
                parts.insert((number + turn) % 2, {"type": "image", "image": f"{folder}/{number}-{turn}.png"})
            messages += [{"role": "user", "content": parts}, {"role": "assistant", "content": [text(2)]}]
        records.append({"messages": messages})
    return tiny.write_jsonl(Path(folder, "chats.jsonl"), records), records


def processor_of(folder):
    """transformers' own. Its part for video needs torchvision, and is left out."""
    with (
        patch("transformers.models.auto.video_processing_auto.AutoVideoProcessor", spec=["from_pretrained"]) as video,
        patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"),
    ):
        video.from_pretrained.return_value = None
        return transformers.AutoProcessor.from_pretrained(folder)


def inputs_of(processor, messages, **options):
    options |= {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return dict(processor.apply_chat_template(messages, **options))


def labelled(folder, records):
    """Each answer's tokens, as TRL's template marks them, are looked for among the processor's."""
    processor = processor_of(folder)
    template = get_training_chat_template(processor.tokenizer)
    for record in records:
        inputs = inputs_of(processor, record["messages"], chat_template=template)
        marked = processor.tokenizer.apply_chat_template(
            record["messages"], chat_template=template, return_assistant_tokens_mask=True
        )
        ids, place = inputs["input_ids"][0].tolist(), 0
        labels = torch.full_like(inputs["input_ids"], -100)
        for low, high in np.flatnonzero(np.diff(marked["assistant_masks"], prepend=0, append=0)).reshape(-1, 2):
            answer = marked["input_ids"][low:high]
            start = next(at for at in range(place, len(ids)) if ids[at : at + len(answer)] == answer)
            place = start + len(answer)
            labels[0, start:place] = torch.tensor(answer)
        yield inputs, labels


def mean_loss(model, examples, **options):
    counts = [(labels[:, 1:] != -100).sum() for _, labels in examples]
    losses = [model(**inputs, labels=labels, **options).loss for inputs, labels in examples]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def trained(settings, records, model=None, **adapter):
    examples = list(labelled(settings["model_name_or_path"], records))
    return oracle.train(settings, records, model, mean_loss, examples, **adapter)


def assert_matches(output, expected, tolerance=1e-4):
    """The first moments hold each gradient. A key's bias has none but for rounding, as softmax ignores a shift."""
    losses, norms, state = expected
    found = runs.final_state(output)
    noise = {name for name, want in state.items() if "k_proj.bias/" in name and want.norm() < 1e-8}
    assert all(found[name].norm() < 1e-8 for name in noise)
    excused = {name: found[name] for name in state if name in noise or name.endswith("/exp_avg_sq")}
    runs.assert_matches_oracle(output, (losses, norms, state | excused), tolerance, has_buffers=True)


@torch.no_grad()
def answer(model, processor, turns, count, **options):
    inputs = inputs_of(processor, turns, add_generation_prompt=True, **options)
    made = model.generate(**inputs, max_new_tokens=count, do_sample=False, repetition_penalty=1.0)
    return made[0, inputs["input_ids"].shape[1] :].tolist()


def assert_trains_as_here(platform, cpu, settings, miniature, folder, names, **changes):
    """A platform's transformers is another version, with other towers and processors."""
    shared = {"dataset_name": chats(folder)[0], "max_length": 256, "max_steps": 2, "per_device_train_batch_size": 4}
    shared |= {"use_peft": True, "train_projector": True, "train_vision_tower": True}
    given = [settings(model_name_or_path=miniature(name), **shared, **changes) for name in names]
    program = "import json, sys, xlatune; [xlatune.train(xlatune.SFTConfig(**one)) for one in json.loads(sys.argv[1])]"
    platform.run("-c", program, json.dumps(given))
    for name, one in zip(names, given, strict=True):
        here = cpu(1).train(settings(model_name_or_path=miniature(name), **shared))
        for column in ("loss", "grad_norm"):
            assert runs.column(one["output_dir"], column) == pytest.approx(runs.column(here, column), rel=1e-3), name
