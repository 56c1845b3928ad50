"""A real mixture learns on XLA with an adapter on its experts, and peft alone gives its evaluation loss.

python -m benchmarks.experts MESSAGES.jsonl [STEPS]

The file's last 12 records are held out.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.children import in_child, print_table

MODEL, HELD_OUT = "ibm-granite/granite-3.1-1b-a400m-instruct", 12
SETTINGS = {"backend": "xla", "use_peft": True, "dtype": "float32", "max_length": 512, "learning_rate": 5e-4}
SETTINGS |= {"per_device_train_batch_size": 1, "logging_steps": 1, "eval_on_start": True, "save_strategy": "no"}


def train(**settings):
    import xlatune

    return xlatune.train(xlatune.SFTConfig(model_name_or_path=MODEL, **SETTINGS, **settings)).log_history


def losses_in_peft(output, records):
    """With the whole adapter, and with its part on the experts taken out."""
    import torch
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    model = AutoPeftModelForCausalLM.from_pretrained(output, dtype="float32").requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(output)

    def loss():
        losses = []
        for *asked, answer in (record["messages"] for record in records):
            prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
            tokens = torch.tensor(tokenizer.apply_chat_template([*asked, answer], return_dict=False))
            logits = model(input_ids=tokens[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
            losses.append(torch.nn.functional.cross_entropy(logits, tokens[len(prompt) :], reduction="none"))
        return torch.cat(losses).mean().item()

    whole = loss()
    for name, weight in model.named_parameters():
        if ".experts." in name and "lora_B" in name:
            weight.zero_()
    return whole, loss()


def main(data, steps=4):
    lines = Path(data).read_text().splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as folder:
        kept, held_out, output = (f"{folder}/{name}" for name in ("train.jsonl", "held_out.jsonl", "run"))
        Path(kept).write_text("".join(lines[:-HELD_OUT]))
        Path(held_out).write_text("".join(lines[-HELD_OUT:]))
        logged = in_child(train, dataset_name=kept, eval_dataset_name=held_out, output_dir=output, max_steps=int(steps))
        in_peft = in_child(losses_in_peft, output, list(map(json.loads, lines[-HELD_OUT:])))
    first, *later = (line["seconds"] for line in logged if "seconds" in line)
    losses = [f"{loss:.5f}" for loss in (*(line["eval_loss"] for line in logged if "eval_loss" in line), *in_peft)]
    print_table(
        ["first step, s", "later ones, s", "held-out loss before", "after", "in peft", "without the experts' part"],
        [[f"{first:.0f}", f"{statistics.median(later):.1f}", *losses]],
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
