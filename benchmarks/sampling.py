"""8 samples of up to 256 tokens for each of 32 questions, at temperature 1, on the CPU in fp32.

python -m benchmarks.sampling GSM8K.jsonl [CASE ...]

A case is xlatune or memory; or with N rows a batch, llama.cpp-N, or transformers as generate-N, static-N (its static
cache) or continuous-N. Loading is not timed.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from benchmarks.children import PeakMemory, in_child, print_table

MODEL, SAMPLES, NEW = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 256
CASES = ["xlatune", "static-64", "llama.cpp-256", "memory"]


def ours(questions):
    import xlatune
    from xlatune.backends.eager_decoding import InPlaceDecoder
    from xlatune.generation.programs import Programs
    from xlatune.generation.scheduler import Scheduler

    seen, (run, step, decode) = (
        dict.fromkeys(("seconds", "rows", "steps", "calls", "bytes"), 0),
        (Scheduler.run, Programs.step, InPlaceDecoder._decoded),
    )

    def timed(self, groups):
        started = time.perf_counter()
        run(self, groups)
        seen["seconds"] += time.perf_counter() - started

    def stepped(self, held, batch, *rest):
        seen["rows"], seen["steps"] = seen["rows"] + len(batch["token"]), seen["steps"] + 1
        return step(self, held, batch, *rest)

    def called(*args):
        held, made = decode(*args)
        seen["calls"], seen["bytes"] = seen["calls"] + 1, seen["bytes"] + made.tokens.nbytes + made.log_probs.nbytes
        return held, made

    options = {
        "num_generations": SAMPLES,
        "max_new_tokens": NEW,
        "temperature": 1.0,
        "logprobs": True,
        "backend": "cpu",
    }
    with (
        patch.object(Scheduler, "run", timed),
        patch.object(Programs, "step", stepped),
        patch.object(InPlaceDecoder, "_decoded", called),
    ):
        rows = xlatune.generate(MODEL, questions, **options)
    tokens = sum(len(answer["token_ids"]) for row in rows for answer in row["answers"])
    notes = f"{tokens / seen['rows']:.1%} of rows useful; {seen['bytes'] / tokens:.1f} bytes read a token"
    return tokens, seen["seconds"], f"{notes}; {seen['steps'] / seen['calls']:.2f} tokens a call"


def prompts_of(questions):
    from transformers import AutoTokenizer

    words = AutoTokenizer.from_pretrained(MODEL)
    chats = ([{"role": "user", "content": question}] for question in questions)
    return words, sorted(
        (words.apply_chat_template(c, add_generation_prompt=True)["input_ids"] for c in chats), key=len
    )


def in_transformers(questions, kind, rows):
    """Prompts of like length share a batch."""
    import torch
    import transformers

    torch.manual_seed(0)
    (words, prompts), model = (
        prompts_of(questions),
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
    )
    drawn = {"do_sample": True, "top_k": 0, "max_new_tokens": NEW, "eos_token_id": words.eos_token_id}
    config, tokens, started = (
        transformers.GenerationConfig(**drawn, pad_token_id=words.pad_token_id),
        0,
        time.perf_counter(),
    )
    if kind == "continuous":
        sizes = {"page_size": 32, "num_blocks": 16 * rows, "max_requests_per_batch": rows, "max_batch_tokens": 256}
        batching = transformers.ContinuousBatchingConfig(**sizes)
        made = model.generate_batch([one for one in prompts for _ in range(SAMPLES)], config, batching)
        return sum(len(one.generated_tokens) for one in made.values()), time.perf_counter() - started, ""
    config.update(num_return_sequences=SAMPLES, cache_implementation="static" if kind == "static" else None)
    for start in range(0, len(prompts), rows // SAMPLES):
        batch = words.pad(
            {"input_ids": prompts[start : start + rows // SAMPLES]}, padding_side="left", return_tensors="pt"
        )
        made = model.generate(**batch, generation_config=config)[:, batch["input_ids"].shape[1] :]
        tokens += int(((made != words.eos_token_id).cumprod(1).sum(1) + 1).clamp(max=NEW).sum())
    return tokens, time.perf_counter() - started, ""


def in_llama_cpp(questions, rows):
    """llama-batched-bench, which must be on the PATH. It takes no questions, and neither samples nor stops."""
    from huggingface_hub import snapshot_download

    from xlatune.export.gguf.llama_cpp import LlamaCpp

    prompts = prompts_of(questions)[1]
    length, new = sum(map(len, prompts)) // len(prompts), 16
    with tempfile.TemporaryDirectory() as folder:
        source = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
        LlamaCpp(False, Path(folder)).convert(Path(source), Path(folder, "model.gguf"), "f32", "model", {})
        flags = f"--device none -c {256 * rows} -npp {length} -ntg {new} -npl {rows} -pps --output-format jsonl"
        command = ["llama-batched-bench", "-m", f"{folder}/model.gguf", *flags.split()]
        said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = json.loads(next(line for line in said.splitlines() if line.startswith("{")))
    return rows * new, found["t_tg"], f"{new} tokens after a prompt of {length}"


def peak_memory(questions, count):
    """Of the command, with a tiny model, so that what grows with the prompts would show."""
    from tests.support import tiny
    from xlatune.cli import main

    with tempfile.TemporaryDirectory() as folder:
        model, data = tiny.model(f"{folder}/model"), Path(folder, "prompts.jsonl")
        with data.open("w") as file:
            file.writelines(
                json.dumps({"prompt": f"{n} {questions[n % len(questions)][:40]}"}) + "\n" for n in range(count)
            )
        with PeakMemory() as memory:
            main(
                [
                    "generate",
                    model,
                    f"--dataset_name={data}",
                    f"--output_file={folder}/a.jsonl",
                    "--max_new_tokens=4",
                    "--backend=cpu",
                ]
            )
    return f"{memory.peak / 2**20:,.0f} MiB at {count:,} prompts"


def row(case, questions):
    kind, _, rows = case.partition("-")
    if kind == "memory":
        return [case, "", "", "", "; ".join(in_child(peak_memory, questions, count) for count in (1000, 10_000))]
    work = {"xlatune": (ours,), "llama.cpp": (in_llama_cpp,)}.get(kind, (in_transformers, kind))
    tokens, seconds, notes = in_child(work[0], questions, *work[1:], *[int(rows or 0)] * bool(rows))
    return [case, f"{tokens:,}", f"{seconds:.0f}", f"{tokens / seconds:.1f}", notes]


if __name__ == "__main__":
    os.environ["USE_TORCH_XLA"] = "0"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--questions", type=int, default=32)
    args = parser.parse_args()
    asked = [json.loads(line)["question"] for line in Path(args.data).read_text().splitlines()[: args.questions]]
    print_table(["case", "tokens", "seconds", "tokens a second", ""], (row(case, asked) for case in args.cases))
