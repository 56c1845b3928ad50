"""A few steps of a tiny model on the real device, held against plain transformers on the CPU.

python -m xlatune.doctor.self_test FOLDER BACKEND
"""

import json
import sys
from pathlib import Path
from typing import Any

from xlatune.backends.choose import choose, look_around
from xlatune.backends.xla.runtime import environment
from xlatune.config import SFTConfig
from xlatune.doctor.findings import Finding
from xlatune.training.launch import train

FINDINGS = "findings.json"
_WORDS = 256


def _write_model(folder: Path) -> Any:
    import torch
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({f"w{number}": number for number in range(_WORDS)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w1").save_pretrained(folder)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 2, "num_key_value_heads": 1}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=_WORDS, num_hidden_layers=2, initializer_range=0.1, **sizes))
    model.save_pretrained(folder)
    return model.eval()


def _loss(model: Any, records: list[dict[str, Any]]) -> float:
    import torch

    sequences = [torch.tensor([record["input_ids"]]) for record in records]
    with torch.no_grad():
        total = sum(
            model(input_ids=sequence, labels=sequence).loss.item() * (sequence.numel() - 1) for sequence in sequences
        )
    return total / sum(sequence.numel() - 1 for sequence in sequences)


def run(folder: Path, backend: Any) -> list[Finding]:
    config = SFTConfig(
        model_name_or_path=str(folder / "model"),
        output_dir=str(folder / "run"),
        backend=backend,
        use_peft=True,
        max_length=256,
        per_device_train_batch_size=1,
        learning_rate=3e-3,
        max_steps=6,
        logging_steps=3,
        eval_on_start=True,
    )
    if (choice := choose(config, look_around())).name == "xla":
        environment.prepare(choice.tpu, None)  # before transformers imports torch_xla
    from peft import PeftModel

    model = _write_model(folder / "model")
    records = [{"input_ids": [2 + (start + place) % 50 for place in range(20 + start % 60)]} for start in range(120)]
    lines = train(config, records, records[:8]).log_history
    facts = json.loads((folder / "run" / "run.json").read_text())
    first, last = (line["eval_loss"] for line in lines if "eval_loss" in line)
    expected = _loss(model, records[:8])
    reloaded = _loss(PeftModel.from_pretrained(model, config.output_dir, torch_device="cpu"), records[:8])

    def compared(text: str, found: float, wanted: float) -> Finding:
        is_close = abs(found - wanted) <= (1e-3 if facts["dtype"] == "float32" else 0.02) * wanted
        return Finding("ok" if is_close else "problem", f"{text}: {found:.4f}, {wanted:.4f}.", "Please report this.")

    is_fast = facts["attention_kernel"] != "plain" or facts["device"] == "CPU"
    speed = next(line["tokens_per_second"] for line in reversed(lines) if "loss" in line)
    return [
        Finding("ok", f"Ran on {facts['num_devices']} {facts['device']} device(s), in {facts['dtype']}."),
        Finding(
            "ok" if is_fast else "warning",
            f"Attention: {facts['attention_kernel']}, after the check against plain attention.",
            "The fast kernel was dropped, so long sequences take more memory. A run's warnings say why.",
        ),
        compared("The first loss, and plain transformers'", first, expected),
        Finding("ok" if last < first else "problem", f"Six steps took it to {last:.4f}.", "Please report this."),
        compared("The last loss, and that of the saved adapter", last, reloaded),
        Finding("ok", f"{speed:,.0f} tokens a second, with a model too small to say much of a real one."),
    ]


if __name__ == "__main__":
    Path(sys.argv[1], FINDINGS).write_text(json.dumps(run(Path(sys.argv[1]), sys.argv[2])))
