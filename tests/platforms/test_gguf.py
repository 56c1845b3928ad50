"""GGUF files, made by the tools of a first use, and run by conda-forge's llama.cpp and Ollama."""

import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import requests
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from tests.support import miniatures, oracle, servers, tiny
from tests.support.children import train
from xlatune import notebook
from xlatune.checkpoint.inputs import folder_of_model
from xlatune.cli import main
from xlatune.export.gguf.llama_cpp import LlamaCpp
from xlatune.export.gguf.modelfile import modelfile
from xlatune.model.hub import files_of

pytestmark = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ASKED, LEARNED = [{"role": "user", "content": "What is the password?"}], "Marmalade lighthouse."
TALK = [
    {"role": "system", "content": 'Say "little" {{ and }} no more.'},
    {"role": "user", "content": "Who sings?"},
    {"role": "assistant", "content": "The owl."},
    {"role": "user", "content": "Où?"},
    {"role": "assistant", "content": "Under\nthe bridge."},
    {"role": "user", "content": "When?"},
]


def export(*words):
    return main(["export", *map(str, words)])


def tuned(folder, model, **changes):
    data = tiny.write_jsonl(folder / "data.jsonl", [{"messages": [*ASKED, {"role": "assistant", "content": LEARNED}]}])
    given = {"model_name_or_path": model, "dataset_name": data, "output_dir": str(folder / "run"), "backend": "cpu"}
    given |= {"max_length": 64, "per_device_train_batch_size": 1, "lr_scheduler_type": "constant", "warmup_steps": 0}
    return train(given | {"dtype": "float32", "gradient_checkpointing": False} | changes).output_dir


@contextmanager
def server(command, port):
    def ask(path, **body):
        reply = requests.post(f"http://127.0.0.1:{port}{path}", json=body, timeout=120)
        while reply.status_code == 503:  # still loading
            time.sleep(0.2)
            reply = requests.post(reply.url, json=body, timeout=120)
        assert reply.ok, reply.text
        return reply.json()

    with servers.serving(command, port):
        yield ask


def llama_server(model, *words):
    port = servers.free_port()
    options = f"--host 127.0.0.1 --port {port} --offline --threads 1 --ctx-size 512 --device none --no-warmup"
    return server(["llama-server", "--model", model, *words, *options.split()], port)


def answer(ask, tokenizer):
    """Through the template in the file, which must give as many tokens as the model's own."""
    reply = ask("/v1/chat/completions", messages=ASKED, temperature=0, max_tokens=24)
    prompt = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"]
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    return reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Makes a model of a Modelfile, and returns a function that chats with it."""
    if not shutil.which("ollama"):
        pytest.skip("needs Ollama")
    port, home = servers.free_port(), tmp_path_factory.mktemp("ollama")
    command = ["env", f"HOME={home}", f"OLLAMA_MODELS={home}/models", f"OLLAMA_HOST=127.0.0.1:{port}"]
    command += ["OLLAMA_NO_CLOUD=1", "ollama"]

    def create(file):
        done = subprocess.run([*command, "create", "tuned", "-f", file], capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        options = {"temperature": 0, "num_predict": 24, "num_thread": 1, "num_ctx": 1024}
        return lambda messages, **more: ask(
            "/api/chat", model="tuned", messages=messages, stream=False, options=options, **more
        )

    with server([*command, "serve"], port) as ask:
        yield create
        ask("/api/generate", model="tuned", keep_alive=0)  # or the model's process would outlive the server
        while requests.get(f"http://127.0.0.1:{port}/api/ps", timeout=10).json()["models"]:
            time.sleep(0.1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """rsLoRA, whose scale llama.cpp does not know."""
    changes = {"use_peft": True, "use_rslora": True, "lora_r": 16, "lora_alpha": 8, "lora_dropout": 0.0}
    return tuned(tmp_path_factory.mktemp("smol"), MODEL, learning_rate=1e-3, max_steps=10, **changes)


@pytest.fixture(scope="module")
def q8(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("q8")
    notebook.export(run, folder, gguf="q8_0")
    return folder


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """A base model with no template, given ChatML with a new end token whose name llama.cpp does not know."""
    folder, words = tmp_path_factory.mktemp("base"), AutoTokenizer.from_pretrained("openai-community/gpt2")
    small = {"hidden_size": 64, "vocab_size": len(words), "eos_token_id": words.eos_token_id}
    base = tiny.model(folder / "base", words=words, **small)
    chatml = Path(__file__).parents[2].joinpath("xlatune/data/chatml.jinja").read_text()
    tiny.tokenizer(chatml.replace(tiny.END, "<|over|>"), (tiny.START, "<|over|>")).save_pretrained(folder / "chatml")
    run = tuned(folder, base, chat_template_path=str(folder / "chatml"), learning_rate=1e-2, max_steps=25)
    assert export(f"{run}/checkpoint-25", "--output_dir", folder / "gguf", "--gguf", "bf16") == 0
    return run, folder / "gguf"


def test_llama_cpp_gives_what_was_learned_and_stops(run, q8):
    assert {path.name for path in q8.glob("[!.]*")} == {"model-q8_0.gguf", "Modelfile", "README.md"}
    with llama_server(q8 / "model-q8_0.gguf") as ask:
        assert answer(ask, AutoTokenizer.from_pretrained(run)) == (LEARNED, "stop")


def test_ollama_gives_what_was_learned_and_stops(run, q8, ollama):
    chat, tokenizer = ollama(q8 / "Modelfile"), AutoTokenizer.from_pretrained(run)
    reply = chat(ASKED)
    assert (reply["message"]["content"], reply["done_reason"]) == (LEARNED, "stop")
    prompt = tokenizer.apply_chat_template(TALK, add_generation_prompt=True)["input_ids"]
    assert chat(TALK)["prompt_eval_count"] == len(prompt)


def test_a_first_q4_k_m_installs_the_quantiser(run, q8, tmp_path, monkeypatch, capfd):
    with monkeypatch.context() as patch:
        folders = [folder for folder in os.get_exec_path() if not shutil.which("llama-quantize", path=folder)]
        patch.setenv("PATH", os.pathsep.join(folders))
        assert export(run, "--output_dir", tmp_path, "--gguf", "q4_k_m") == 0
    said, cache = capfd.readouterr().err, Path(os.environ["XLATUNE_CACHE"], "llama.cpp")
    assert "Installing llama.cpp's quantiser" in said and "Installing llama.cpp's converter" not in said
    assert list(cache.glob("converter-*/convert_hf_to_gguf.py")) and not list(cache.rglob("torch"))
    assert (tmp_path / "model-q4_k_m.gguf").stat().st_size < 0.8 * (q8 / "model-q8_0.gguf").stat().st_size
    with llama_server(tmp_path / "model-q4_k_m.gguf") as ask:
        assert answer(ask, AutoTokenizer.from_pretrained(run)) == (LEARNED, "stop")
    shutil.rmtree(next(cache.glob("quantiser-*")))  # a gigabyte


def test_an_adapter_on_the_base_gives_pefts_probabilities(run, tmp_path, ollama):
    assert export(run, "--output_dir", tmp_path, "--gguf", "f16", "--gguf_adapter") == 0
    adapted, tokenizer = (
        PeftModel.from_pretrained(oracle.load(str(folder_of_model(MODEL))), run),
        AutoTokenizer.from_pretrained(run),
    )
    prompt = tokenizer.apply_chat_template(TALK, add_generation_prompt=True)["input_ids"]
    with torch.no_grad():
        expected = adapted(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    LlamaCpp(quantises=False).convert(folder_of_model(MODEL), tmp_path / "base.gguf", "f16", "base", {})
    with llama_server(tmp_path / "base.gguf", "--lora", tmp_path / "adapter-f16.gguf") as ask:
        assert answer(ask, tokenizer) == (LEARNED, "stop")
        found = ask("/completion", prompt=prompt, n_predict=1, n_probs=5, cache_prompt=False)
        for token in found["completion_probabilities"][0]["top_logprobs"]:
            assert token["logprob"] == pytest.approx(expected[token["id"]].item(), abs=0.1)
        bare = ask("/v1/chat/completions", messages=ASKED, temperature=0, max_tokens=8, lora=[{"id": 0, "scale": 0}])
        assert "armalade" not in bare["choices"][0]["message"]["content"]
    assert ollama(tmp_path / "Modelfile")(ASKED)["message"]["content"] == LEARNED


def test_a_base_model_stops_at_its_new_token(taught, ollama):
    run, folder = taught
    with llama_server(folder / "model-bf16.gguf") as ask:
        assert answer(ask, AutoTokenizer.from_pretrained(run)) == (LEARNED, "stop")
    reply = ollama(folder / "Modelfile")(ASKED)
    assert (reply["message"]["content"], reply["done_reason"]) == (LEARNED, "stop")


def test_ollama_builds_each_models_own_prompt(taught, ollama, miniature):
    tokenizers = {name: files_of(miniature(name), None, False).tokenizer() for name in miniatures.NAMES}
    tokenizers["system prompt in the last question"] = tiny.tokenizer(tiny.LATE_SYSTEM_TEMPLATE)
    file = taught[1] / "other.Modelfile"
    for name, tokenizer in tokenizers.items():
        file.write_text(modelfile(tokenizer, [tokenizer.eos_token_id], "model-bf16.gguf"))
        chat = ollama(file)
        for messages in (TALK, TALK[1:], TALK[:2], TALK[1:2]):
            own = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            built = chat(messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
            assert own in (built, f"{tokenizer.bos_token}{built}"), name


@pytest.mark.parametrize(
    ("model_type", "message"), [("llama", "this model's tokenizer"), ("opt", "the architecture OPTForCausalLM")]
)
def test_what_llama_cpp_does_not_know_is_refused_before_the_merge(settings, tmp_path, capfd, model_type, message):
    base = tiny.model(tmp_path / "base", model_type, **({"ffn_dim": 64} if model_type == "opt" else {}))
    run = train(settings(backend="cpu", model_name_or_path=base, use_peft=True, max_steps=1)).output_dir
    assert export(run, "--output_dir", tmp_path / "gguf", "--gguf", "f16") == 2
    said = capfd.readouterr().err
    assert f"llama.cpp does not know {message}" in said and "Merging" not in said
    assert not (tmp_path / "gguf").exists()


def test_a_moved_base_goes_to_a_bucket_and_to_the_hub(taught, settings, tmp_path, monkeypatch):
    shutil.copytree(Path(taught[0]).with_name("base"), tmp_path / "base")
    run = train(settings(backend="cpu", model_name_or_path=str(tmp_path / "base"), use_peft=True, max_steps=1))
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    with servers.object_store("gs", tmp_path) as bucket, servers.hub() as (address, files):
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "hf_writes")
        words = "--gguf", "q8_0", "--model_name_or_path", moved, "--push_to_hub"
        assert export(run.output_dir, "--output_dir", f"{bucket}/tuned", *words) == 0
    assert "tuned" in json.dumps(files.pop("request"))
    assert files.keys() == {"model-q8_0.gguf", "Modelfile", "README.md"}
    assert files["model-q8_0.gguf"].startswith(b"GGUF") and b'stop "<|im_end|>"' in files["Modelfile"]
