"""Short runs on the real device. Those of a tiny model are held against plain transformers on the CPU.

python -m xlatune.doctor.self_test FOLDER BACKEND CHECK
"""

import json
import statistics
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from xlatune.backends.choose import choose, look_around
from xlatune.backends.xla.runtime import environment
from xlatune.config import RunConfig, SFTConfig
from xlatune.doctor import models
from xlatune.doctor.findings import REPORT_IT, Finding
from xlatune.training.launch import train

FINDINGS = "findings.json"
TIMED_SETTINGS = "timed.json"  # for `xlatune plan`
_WARM_UP, _TIMED = 3, 10  # steps


def _loss(model: Any, records: list[dict[str, Any]]) -> float:
    import torch

    sequences = [torch.tensor([record["input_ids"]]) for record in records]
    with torch.no_grad():
        total = sum(model(input_ids=ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in sequences)
    return total / sum(sequence.numel() - 1 for sequence in sequences)


def _facts(config: RunConfig) -> dict[str, Any]:
    return json.loads(Path(config.output_dir, "run.json").read_text())


def _compared(text: str, found: float, wanted: float, dtype: str) -> Finding:
    is_close = abs(found - wanted) <= (1e-3 if dtype == "float32" else 0.02) * wanted
    return Finding("ok" if is_close else "problem", f"{text}: {found:.4f}, {wanted:.4f}.", REPORT_IT)


def _step_checked(verdicts: list[dict[str, Any]]) -> Finding:
    if not verdicts:
        return Finding("warning", "Gradients and generation were not checked.", REPORT_IT)
    if fault := verdicts[-1]["fault"]:
        return Finding("warning", f"A plainer path was needed, since {fault}.", REPORT_IT)
    return Finding("ok", "Gradients and greedy generation agree with plain transformers'.")


def _learns(config: RunConfig) -> list[Finding]:
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    models.write_llama(Path(config.model_name_or_path), models.TINY)
    records = models.counting(120)
    lines = train(replace(config, eval_on_start=True, check_step=True), records, records[:8]).log_history
    facts, model = _facts(config), AutoModelForCausalLM.from_pretrained(config.model_name_or_path, dtype="float32")
    if facts.get("xla_strategy", config.xla_strategy) != config.xla_strategy:
        return [Finding("problem", "It could not take a step.", REPORT_IT)]
    first, last = (line["eval_loss"] for line in lines if "eval_loss" in line)
    expected = _loss(model, records[:8])
    reloaded = _loss(PeftModel.from_pretrained(model, config.output_dir, torch_device="cpu"), records[:8])
    is_fast = facts["attention_kernel"] != "plain" or facts["device"] == "CPU" or config.xla_strategy != "spmd"
    return [
        Finding("ok", f"Ran on {facts['num_devices']} {facts['device']} device(s), in {facts['dtype']}."),
        Finding(
            "ok" if is_fast else "warning",
            f"Attention: {facts['attention_kernel']}.",
            "The fast kernel was dropped, so long sequences take more memory.",
        ),
        _step_checked(facts.get("step_checks", [])),
        _compared("The first loss, and plain transformers'", first, expected, facts["dtype"]),
        Finding("ok" if last < first else "problem", f"Six steps took it to {last:.4f}.", REPORT_IT),
        _compared("The last loss, and that of the saved adapter", last, reloaded, facts["dtype"]),
    ]


def _resumes(config: RunConfig) -> list[Finding]:
    models.write_llama(Path(config.model_name_or_path), models.TINY)
    records, config = models.counting(120), replace(config, load_in_4bit=True, logging_steps=1)
    first, *_, last = (line["loss"] for line in train(config, records).log_history)
    broken = replace(config, output_dir=f"{config.output_dir}-broken")
    stopped = train(replace(broken, max_minutes=1e-6), records).step
    resumed = train(broken, records).log_history[-1]["loss"]
    return [
        Finding("ok" if last < first else "problem", f"Six steps took {first:.4f} to {last:.4f}.", REPORT_IT),
        _compared(f"Resumed from step {stopped}, and unbroken", resumed, last, _facts(config)["dtype"]),
    ]


def _timed(config: RunConfig, folder: Path, is_rehearsal: bool) -> list[Finding]:
    name, sizes, length = ("tiny", models.TINY, 256) if is_rehearsal else ("1B", models.ONE_BILLION, 2048)
    models.write_llama(Path(config.model_name_or_path), sizes)
    data = folder / "timed.jsonl"
    data.write_text("".join(json.dumps(record) + "\n" for record in models.like_chats(2000, length)))
    given: dict[str, Any] = {"dataset_name": str(data), "max_length": length, "max_steps": _WARM_UP + _TIMED}
    lines = train(replace(config, logging_steps=1, save_strategy="no", **given)).log_history
    given |= {name: getattr(config, name) for name in ("model_name_or_path", "use_peft", "per_device_train_batch_size")}
    (folder.parent / TIMED_SETTINGS).write_text(json.dumps(given))
    seconds, speed, mfu = (
        statistics.median(line[key] or 0 for line in lines[_WARM_UP:])
        for key in ("seconds", "tokens_per_second", "mfu")
    )
    text = f"Measured on a {name} Llama with LoRA, at {length:,} tokens a device: {seconds:.3f} s a step, "
    text += f"{speed:,.0f} tokens a second" + (f", MFU {mfu:.1%}" if mfu else "")
    return [Finding("ok", f"{text}. The first step took {lines[0]['seconds']:.0f} s.")]


def run(folder: Path, backend: Any, check: str) -> list[Finding]:
    config = SFTConfig(
        model_name_or_path=str(folder / "model"),
        output_dir=str(folder / "run"),
        backend=backend,
        use_peft=True,
        use_dora=check == "QDoRA",
        xla_strategy="fsdpv2" if check == "fsdpv2" else "spmd",
        max_length=256,
        per_device_train_batch_size=1,
        learning_rate=3e-3,
        max_steps=6,
        logging_steps=3,
    )
    if (choice := choose(config, look_around())).name == "xla":
        environment.prepare(choice.tpu, None)  # before transformers imports torch_xla
    if check == "speed":
        return _timed(config, folder, not choice.tpu and choice.name != "cuda")
    return _resumes(config) if check in ("QLoRA", "QDoRA") else _learns(config)


if __name__ == "__main__":
    Path(sys.argv[1], FINDINGS).write_text(json.dumps(run(Path(sys.argv[1]), *sys.argv[2:])))
