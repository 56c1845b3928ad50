"""transformers 4.57 beside this environment's torch. As a script, it reports what that version makes of results."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

VERSION = "4.57.6"
PINS = (f"transformers=={VERSION}", "tokenizers==0.22.2", "huggingface_hub==0.36.2")
CHAT = [{"role": "user", "content": "red cat runs under 12 moons"}, {"role": "assistant", "content": "blue owl sings"}]


def packages():
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "xlatune-ci", "+".join(PINS))
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as draft:  # a stopped install must not be taken for whole
            install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
            subprocess.run([*install, "--target", f"{draft}/packages", *PINS], check=True, timeout=600)
            Path(draft, "packages").rename(folder)
    return folder


def reports(folders):
    """folder -> its `report`, from one child process."""
    variables = os.environ | {"PYTHONPATH": str(packages()), "HF_HUB_OFFLINE": "1"}
    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, "-m", __name__, file.name, *map(str, folders)]
        root = Path(__file__).parents[2]
        done = subprocess.run(command, env=variables, cwd=root, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr[-4000:]
        return dict(zip(folders, torch.load(file.name), strict=True))


@torch.no_grad()
def report(model, tokenizer):
    tokens = tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"]
    return {
        "vocabulary": tokenizer.get_vocab(),
        "special_tokens": [tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token],
        "tokens": [tokens, tokenizer.encode(CHAT[0]["content"])],
        "logits": model(input_ids=torch.tensor([tokens])).logits,
    }


def _load(folder):
    import transformers

    assert transformers.__version__ == VERSION
    kind = getattr(transformers, json.loads(Path(folder, "config.json").read_text())["architectures"][0])
    model, loading = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    extras = {"missing": loading["missing_keys"], "stops": model.generation_config.eos_token_id}
    return report(model, transformers.AutoTokenizer.from_pretrained(folder)) | extras


if __name__ == "__main__":
    torch.save([_load(folder) for folder in sys.argv[2:]], sys.argv[1])
