"""The example with images: `xlatune eval` before and after, and the same answers from transformers and peft alone.

python -m benchmarks.images [FOLDER_TO_KEEP]
"""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLES, MODEL, RUN = Path(__file__).parents[1] / "examples", "HuggingFaceTB/SmolVLM-256M-Instruct", "runs/shapes"


def by_peft(records):
    from peft import PeftModel
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(MODEL, dtype="float32"), RUN)
    processor = AutoProcessor.from_pretrained(RUN)
    for record in records:
        parts = [{"type": "image", "path": f"shapes/{record['image']}"}, {"type": "text", "text": record["question"]}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([{"role": "user", "content": parts}], **options)
        made = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        yield processor.decode(made, skip_special_tokens=True).strip()


def main(kept=None):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(kept or folder):
        xlatune = [sys.executable, "-m", "xlatune"]
        subprocess.run([sys.executable, EXAMPLES / "shapes.py"], check=True)
        subprocess.run([*xlatune, "sft", EXAMPLES / "images.yaml"], check=True)
        flags = ["--generate", "--max_new_tokens=6", r"--answer_pattern=\b[A-D]\b"]
        subprocess.run([*xlatune, "eval", RUN, *flags], check=True)
        records, lines = (
            [json.loads(line) for line in Path(name).read_text().splitlines()]
            for name in ("shapes/test.jsonl", f"{RUN}/answers.jsonl")
        )
        answers = list(by_peft(records))
    right = sum(answer == record["answer"] for answer, record in zip(answers, records, strict=True))
    same = sum(answers[line["example"]] == line["tuned"]["answer"].strip() for line in lines)
    print(f"transformers and peft alone: {right} of {len(records)} right, and {same} of {len(lines)} as xlatune's.")


if __name__ == "__main__":
    main(*sys.argv[1:])
