"""GGUF files, made by the tools of a first use, and run by conda-forge's llama.cpp and Ollama."""

import io
import json
import multiprocessing
import os
import re
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from huggingface_hub import metadata_load
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils import sentencepiece_model_pb2_new as sentencepiece

from tests.support import miniatures, oracle, servers, tiny
from tests.support.children import train
from tests.support.llama_cpp import forking, llama_server, ollama_server
from xlatune import notebook
from xlatune.cli import main
from xlatune.data.chat_template.defaults import Defaults, with_defaults
from xlatune.export.gguf import install, llama_cpp
from xlatune.export.gguf.modelfile import modelfile
from xlatune.model.loading.files import files_of
from xlatune.utils import storage

pytestmark = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ASKED, LEARNED = [{"role": "user", "content": "What is the password?"}], "Marmalade lighthouse."
SYSTEM = 'Say "little" {{ or }} <less>, \\ d\u00e9j\u00e0 vu.\nNo more.'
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


def tuned(folder, model, records=None, **changes):
    records = records or [{"messages": [*ASKED, {"role": "assistant", "content": LEARNED}]}]
    data = tiny.write_jsonl(folder / "data.jsonl", records)
    given = {"model_name_or_path": model, "dataset_name": data, "output_dir": str(folder / "run"), "backend": "cpu"}
    given |= {"max_length": 64, "per_device_train_batch_size": 1, "lr_scheduler_type": "constant", "warmup_steps": 0}
    return train(given | {"dtype": "float32", "gradient_checkpointing": False} | changes).output_dir


def in_chat(run, question, capfd):
    capfd.readouterr()
    assert main(["chat", run, "--backend", "cpu", "--max_new_tokens", "24", "--ask", question]) == 0
    return capfd.readouterr().out.splitlines()[-1]


def command_in_card(folder):
    return shlex.split(re.search(r"^llama-cli .*", (folder / "README.md").read_text(), re.M)[0])


def by_the_card(folder, question):
    """All that its command prints."""
    more = "--single-turn --simple-io --predict 24 --threads 1 --ctx-size 1024 --device none --offline --no-warmup"
    words = [*command_in_card(folder), "--prompt", question, *more.split()]
    done = subprocess.run(words, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode(errors="replace")


def argmax(ask, prompt):
    found = ask("/completion", prompt=prompt, n_predict=1, n_probs=5, temperature=0, cache_prompt=False)
    return {token["id"]: token["logprob"] for token in found["completion_probabilities"][0]["top_logprobs"]}


def log_probs(model, prompt):
    with torch.no_grad():
        return model(input_ids=torch.tensor([prompt])).logits[0, -1].log_softmax(-1)


def in_a_fork(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join()
    return process.exitcode


def answer(ask, tokenizer):
    """Through the template in the file, which must give as many tokens as the model's own."""
    reply = ask("/v1/chat/completions", messages=ASKED, temperature=0, max_tokens=24)
    prompt = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"]
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    return reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]


@pytest.fixture(scope="module", autouse=True)
def _warm_converter():
    """The `q8` fixture starts it as a user does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llama_cpp, "_run", forking(llama_cpp._run))
        yield


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if not shutil.which("ollama"):
        pytest.skip("needs Ollama")
    with ollama_server(tmp_path_factory.mktemp("ollama")) as create:
        yield create


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    changes = {"use_peft": True, "lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.0}
    return tuned(tmp_path_factory.mktemp("smol"), MODEL, learning_rate=1e-3, max_steps=10, **changes)


@pytest.fixture(scope="module")
def plain(miniature, tmp_path_factory):
    """A chat model that learned to go on from a text. Its answer repeats itself, which Ollama would penalise."""
    records = [{"prompt": "red cat:", "completion": " owl owl owl sings"}]
    return tuned(tmp_path_factory.mktemp("plain"), miniature("llama3.2"), records, learning_rate=3e-3, max_steps=15)


@pytest.fixture(scope="module")
def q8(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("q8")
    notebook.export(run, folder, gguf="q8_0")
    return folder


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """A base model with no template, given ChatML with a new end token whose name llama.cpp does not know."""
    folder = tmp_path_factory.mktemp("base")
    words = PreTrainedTokenizerFast(tokenizer_object=miniatures.words.byte_level(), eos_token="<|endoftext|>")
    small = {"hidden_size": 64, "vocab_size": len(words), "eos_token_id": words.eos_token_id}
    base = tiny.model(folder / "base", words=words, **small)
    chatml = Path(__file__).parents[2].joinpath("xlatune/data/chat_template/chatml.jinja").read_text()
    tiny.tokenizer(chatml.replace(tiny.END, "<|over|>"), (tiny.START, "<|over|>")).save_pretrained(folder / "chatml")
    run = tuned(
        folder, base, chat_template_path=str(folder / "chatml"), learning_rate=1e-2, max_steps=25, max_length=128
    )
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


@pytest.mark.slow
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


def test_an_adapter_on_the_base_gives_pefts_probabilities_and_no_modelfile(miniature, tmp_path, capfd):
    """rsLoRA, whose scale llama.cpp does not know, and a template and an end token that the base's file lacks."""
    base, folder = miniature("llama3.2"), tmp_path / "gguf"
    changes = {"use_peft": True, "use_rslora": True, "lora_r": 16, "lora_alpha": 8, "lora_dropout": 0.0}
    changes |= {"system_prompt": SYSTEM, "eos_token": "<|python_tag|>", "max_length": 256}
    run = tuned(tmp_path, base, learning_rate=5e-3, max_steps=40, **changes)
    assert export(run, "--output_dir", folder, "--gguf", "f16", "--gguf_adapter") == 0
    assert not (folder / "Modelfile").exists() and "ollama" not in (folder / "README.md").read_text()
    assert "export the merged model: leave out --gguf_adapter" in capfd.readouterr().err
    llama_cpp.LlamaCpp(False, tmp_path, "smaug-bpe").convert(base, folder / "base.gguf", "f16", "base", {})
    assert in_chat(run, ASKED[0]["content"], capfd) == LEARNED
    assert f"\n{LEARNED}\n" in by_the_card(folder, ASKED[0]["content"]).replace("\b", "").replace("| ", "")
    prompt = AutoTokenizer.from_pretrained(run).apply_chat_template(TALK, add_generation_prompt=True)["input_ids"]
    expected = log_probs(PeftModel.from_pretrained(oracle.load(base), run), prompt)
    with llama_server(folder / "base.gguf", "--lora", folder / "adapter-f16.gguf") as ask:
        for token, value in argmax(ask, prompt).items():
            assert value == pytest.approx(expected[token].item(), abs=0.02)
        bare = ask("/completion", prompt=prompt, n_predict=1, n_probs=1, temperature=0, lora=[{"id": 0, "scale": 0}])
        assert bare["completion_probabilities"][0]["top_logprobs"][0]["id"] != expected.argmax()


def with_sentencepiece_file(folder):
    """As Gemma 3 is published."""
    words, file = AutoTokenizer.from_pretrained(folder), sentencepiece.ModelProto()
    file.trainer_spec.model_type, file.trainer_spec.byte_fallback = file.trainer_spec.BPE, True
    for number, piece in enumerate(words.convert_ids_to_tokens(range(words.vocab_size))):
        kind = "UNKNOWN" if piece == "<unk>" else "BYTE" if piece.startswith("<0x") else "NORMAL"
        file.pieces.add(piece=piece, score=-number, type=kind)
    (folder / "tokenizer.model").write_bytes(file.SerializeToString())


def with_six_layers(folder, monkeypatch):
    """One period of Gemma 3's published attention pattern."""
    monkeypatch.setitem(miniatures.families.SIZES, "num_hidden_layers", 6)
    config = Path(miniatures.make("gemma3", folder), "config.json")
    config.write_text(config.read_text().replace('"sliding_window_pattern": 2', '"sliding_window_pattern": 6'))


def without_mtp(folder, count):
    """As transformers saves Qwen3.5."""
    (file,), index = folder.glob("*.safetensors"), folder / "model.safetensors.index.json"
    kept = {name: tensor.clone() for name, tensor in load_file(file).items() if not name.startswith("mtp.")}
    file.unlink(), index.unlink()
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["mtp_num_hidden_layers"] = count
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("name", [*miniatures.NAMES, "qwen3.5 reasons", "qwen3.5 mtp=1", "qwen3.5 mtp=0"])
@pytest.mark.slow(but=["qwen3.5*", "gemma4", "llama3.2"])
def test_each_miniature_answers_as_in_transformers(miniature, ollama, tmp_path, monkeypatch, name):
    family, _, variant = name.partition(" ")
    base, reply = shutil.copytree(miniature(family), tmp_path / "base"), {"role": "assistant", "content": "blue owl"}
    switches = {"enable_thinking": True} if variant == "reasons" else {}
    if family == "gemma3":
        with_six_layers(base, monkeypatch)
        with_sentencepiece_file(base)
    if variant.startswith("mtp"):
        without_mtp(base, int(variant[-1]))
    records = [{"messages": [*ASKED, reply | ({"reasoning_content": "red"} if switches else {})]}]
    run = tuned(tmp_path, str(base), records, system_prompt=SYSTEM, learning_rate=3e-3, max_steps=12, max_length=None)
    assert export(run, "--output_dir", tmp_path / "gguf", "--gguf", "f16") == 0

    words, model = AutoTokenizer.from_pretrained(base), miniatures.published_class(run).from_pretrained(run)
    switches |= json.loads(Path(run, "run.json").read_text())["prompting"]["chat_template_kwargs"]
    options = {"chat_template": miniatures.template_of(base), "add_generation_prompt": True, **switches}
    prompt = words.apply_chat_template([{"role": "system", "content": SYSTEM}, *ASKED], **options)["input_ids"]
    stops = [words.eos_token_id, *torch.tensor(model.generation_config.eos_token_id).reshape(-1).tolist()]
    greedy = model.float().generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False, eos_token_id=stops)
    expected, greedy = log_probs(model, prompt), greedy[0, len(prompt) :].tolist()
    assert greedy[-1] in stops

    with llama_server(tmp_path / "gguf/model-f16.gguf") as ask:
        text = ask("/apply-template", messages=ASKED)["prompt"]
        assert ask("/tokenize", content=text, add_special=True)["tokens"] == prompt
        found = ask("/completion", prompt=prompt, temperature=0, n_predict=24, n_probs=5, return_tokens=True)
        assert found["tokens"] == greedy
        for token in found["completion_probabilities"][0]["top_logprobs"]:
            assert token["logprob"] == pytest.approx(expected[token["id"]].item(), abs=0.02)
    chat = ollama(tmp_path / "gguf/Modelfile")
    found, built = chat(ASKED, logprobs=True), chat(ASKED, _debug_render_only=True)["_debug_info"]["rendered_template"]
    assert words.decode(prompt) in (built, f"{words.bos_token}{built}")
    said = words.decode(greedy[:-1]).rpartition("<|message|>")[2]  # Ollama reads gpt-oss's channels
    assert (found["message"]["content"], found["done_reason"]) == (said, "stop")
    assert found["prompt_eval_count"] == len(prompt)
    assert found["logprobs"][0]["logprob"] == pytest.approx(expected.max().item(), abs=0.05)


def test_a_run_on_plain_text_is_prompted_with_plain_text(plain, ollama, tmp_path, capfd):
    assert export(plain, "--output_dir", tmp_path, "--gguf", "f16") == 0
    asked, prompt = [{"role": "user", "content": "red cat:"}], AutoTokenizer.from_pretrained(plain).encode("red cat:")
    said = in_chat(plain, "red cat:", capfd)
    assert said.strip() == "owl owl owl sings" and said.strip() in by_the_card(tmp_path, "red cat:")
    with llama_server(tmp_path / "model-f16.gguf") as ask:
        reply = ask("/v1/chat/completions", messages=asked, temperature=0, max_tokens=24)
    assert reply["choices"][0]["message"]["content"].strip() == said.strip()
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    reply = ollama(tmp_path / "Modelfile")(asked)
    assert (reply["message"]["content"].strip(), reply["prompt_eval_count"]) == (said.strip(), len(prompt))


@pytest.fixture(scope="module")
def preferred(miniature, tmp_path_factory):
    """Ten steps of DPO on plain text, which move a weight by a small part of a step of bf16."""
    folder, words = tmp_path_factory.mktemp("dpo"), AutoTokenizer.from_pretrained(miniature("qwen3"))
    sizes = {"vocab_size": len(words), "hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
    base = tiny.model(folder / "base", "qwen3", words=words, **sizes)
    oracle.load(base).bfloat16().save_pretrained(base)
    pair = {"prompt": "red cat", "chosen": " sings over moon", "rejected": " sleeps under bridge"}
    changes = {"objective": "dpo", "use_peft": True, "lora_r": 32, "max_steps": 10}
    return base, tuned(folder, base, [pair], **changes), pair


def tensors_in(file, monkeypatch):
    monkeypatch.syspath_prepend(install.converter() / "gguf-py")
    import gguf

    reader, names = gguf.GGUFReader(file), gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    held = {tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)) for tensor in reader.tensors}
    return lambda name, end="": held[
        names.get_name(name.replace("lm_head", "model.embed_tokens"), [".weight"]) + end
    ], reader


def margin(model, pair, words):
    def score(side):
        start, ids = len(words.encode(pair["prompt"])), torch.tensor([words.encode(pair["prompt"] + pair[side])])
        with torch.no_grad():
            return model(ids).logits.log_softmax(-1)[0, start - 1 : -1].gather(1, ids[0, start:, None]).sum().item()

    return score("chosen") - score("rejected")


@pytest.mark.parametrize("kind", ["bf16", "f16"])
def test_sixteen_bits_keep_the_gain_of_a_short_dpo_run(preferred, tmp_path, monkeypatch, kind):
    (base, run, pair), files = preferred, [tmp_path / one / f"gguf/model-{kind}.gguf" for one in "ab"]
    for file in files:
        assert export(run, "--output_dir", file.parent, "--gguf", kind) == 0
    model, words = oracle.load(base), AutoTokenizer.from_pretrained(base)
    before, after = margin(model, pair, words), margin(PeftModel.from_pretrained(oracle.load(base), run), pair, words)
    held = tensors_in(files[0], monkeypatch)[0]
    model.load_state_dict({name: held(name) for name in model.state_dict()})
    assert (margin(model, pair, words) - before) / (after - before) == pytest.approx(1, abs=0.05)
    assert files[0].read_bytes() == files[1].read_bytes() and str(tmp_path.parent).encode() not in files[0].read_bytes()


def test_a_dpo_runs_card_says_so_and_its_modelfile_takes_plain_text(preferred, tmp_path):
    assert export(preferred[1], "--output_dir", tmp_path, "--gguf", "q8_0") == 0
    assert metadata_load(tmp_path / "README.md")["tags"] == ["gguf", "dpo", "xlatune"]
    assert "TEMPLATE {{ .Prompt }}\n" in (tmp_path / "Modelfile").read_text()


def test_an_adapter_in_q8_0_keeps_a_small_update(preferred, tmp_path, monkeypatch):
    assert export(preferred[1], "--output_dir", tmp_path, "--gguf", "q8_0", "--gguf_adapter") == 0
    held, reader = tensors_in(tmp_path / "adapter-q8_0.gguf", monkeypatch)
    name, adapted = "model.layers.0.mlp.up_proj", PeftModel.from_pretrained(oracle.load(preferred[0]), preferred[1])
    update = held(f"{name}.weight", ".lora_b") @ held(f"{name}.weight", ".lora_a")
    expected = adapted.base_model.model.get_submodule(name).get_delta_weight("default")
    assert (update * reader.fields["adapter.lora.alpha"].contents() / 32 - expected).norm() < 0.02 * expected.norm()


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return tmp_path / "tmp"


@pytest.mark.parametrize("moment", [".partial", "Modelfile"])
def test_a_killed_export_runs_again_and_leaves_nothing(preferred, tmp_path, scratch, moment):
    words, write = (preferred[1], "--output_dir", tmp_path / "gguf", "--gguf", "f16"), storage.write

    def dying(path, blocks):
        about = write(path, blocks)
        if path.parent.name == "gguf" and moment in path.name and "json" not in path.name:
            signal.raise_signal(signal.SIGKILL)
        return about

    assert in_a_fork(lambda: (setattr(storage, "write", dying), export(*words))) == -signal.SIGKILL
    assert list(scratch.glob("*/*.gguf"))
    assert export(*words) == 0
    assert not list(scratch.glob("xlatune*"))
    left = {path.name for path in (tmp_path / "gguf").iterdir()}
    assert left == {"model-f16.gguf", "Modelfile", "README.md", ".xlatune-files.json"}


def test_a_second_export_is_refused_in_that_folder_and_harmless_in_another(preferred, tmp_path, monkeypatch, capfd):
    convert, others = llama_cpp.LlamaCpp.convert, []

    def meanwhile(*args):
        monkeypatch.setattr(llama_cpp.LlamaCpp, "convert", convert)
        others.extend(export(preferred[1], "--output_dir", tmp_path / name, "--gguf", "bf16") for name in "ab")
        convert(*args)

    monkeypatch.setattr(llama_cpp.LlamaCpp, "convert", meanwhile)
    assert export(preferred[1], "--output_dir", tmp_path / "a", "--gguf", "f16") == 0
    assert others == [2, 0] and f"is writing to {tmp_path / 'a'}" in capfd.readouterr().err
    assert [path.name for path in tmp_path.glob("a/*.gguf")] == ["model-f16.gguf"]


@pytest.mark.parametrize("limit", [2**10, 2**20, 2**21], ids=["small files", "merge", "converter"])
def test_a_temporary_folder_that_fills_is_named(preferred, tmp_path, scratch, limit):
    """The kernel's limit on a file's size stands in for a full disk. Shards let the merged model pass the last."""

    def limited():
        sys.stderr = io.StringIO()
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        shards = "100KB" if limit > 2**20 else "5GB"
        status = export(preferred[1], "--output_dir", tmp_path / "gguf", "--gguf", "f16", "--max_shard_size", shards)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        (tmp_path / "said").write_text(sys.stderr.getvalue())
        sys.exit(status)

    install.converter(), install.converter_packages()
    status, said = in_a_fork(limited), (tmp_path / "said").read_text()
    assert status == 2 and "TMPDIR" in said and "output_dir" not in said, said
    assert not list(scratch.glob("xlatune*")) and not (tmp_path / "gguf").exists()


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
            built = chat(messages, _debug_render_only=True, truncate=False)["_debug_info"]["rendered_template"]
            assert own in (built, f"{tokenizer.bos_token}{built}"), name


@pytest.mark.parametrize("text", ['"', '"a" ', 'a"\nPARAMETER seed 1 "', "a\tb", '"""\nPARAMETER seed 1\n', "a\u200db"])
def test_a_users_text_stays_text_in_the_modelfile(taught, ollama, text):
    words, file = tiny.tokenizer(specials=(tiny.START, tiny.END, text)), taught[1] / "other.Modelfile"
    words.chat_template = with_defaults(words.chat_template, Defaults(text))
    file.write_text(modelfile(words, [words.eos_token_id], "model-bf16.gguf"))
    chat = ollama(file)
    built = chat(ASKED, _debug_render_only=True)["_debug_info"]["rendered_template"]
    assert built == words.apply_chat_template(ASKED, tokenize=False, add_generation_prompt=True)
    stops = {} if '"""' in text or "\u200d" in text else {"stop": [text]}  # which a Modelfile cannot hold
    assert chat.parameters() == {"temperature": 0, "repeat_penalty": 1} | stops


@pytest.mark.parametrize(
    ("model_type", "message"),
    [
        ("llama", "llama.cpp does not know this model's tokenizer"),
        ("opt", "llama.cpp does not know the architecture OPTForCausalLM"),
        ("gemma3", "from tokenizer.model, which the base model lacks"),
        ("gemma3 with that file", "this model has another pattern"),
    ],
)
def test_what_llama_cpp_does_not_know_is_refused_before_the_merge(
    settings, miniature, tmp_path, capfd, model_type, message
):
    if model_type.startswith("gemma3"):
        base = str(shutil.copytree(miniature("gemma3"), tmp_path / "base"))
    else:
        base = tiny.model(tmp_path / "base", model_type, **({"ffn_dim": 64} if model_type == "opt" else {}))
    if model_type.endswith("file"):
        with_sentencepiece_file(Path(base))
    run = train(settings(backend="cpu", model_name_or_path=base, use_peft=True, max_steps=1)).output_dir
    assert export(run, "--output_dir", tmp_path / "gguf", "--gguf", "f16") == 2
    said = capfd.readouterr().err
    assert message in said and "Merging" not in said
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
