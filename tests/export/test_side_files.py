"""A result's small files against the publisher's, and against what plain transformers loads from them."""

import json
import random
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from huggingface_hub import constants, snapshot_download
from tokenizers import normalizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    GenerationConfig,
)

from tests.support import miniatures, tiny
from tests.support.children import train
from xlatune import SFTConfig, UserError
from xlatune.export.assets import json_edit
from xlatune.export.assets.files import side_files
from xlatune.model.loading.files import ModelFiles

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTER = {"adapter_config.json": b'{"peft_type":  "LORA"}'}
TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}<|done|>{% endfor %}"


def read(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


def result(base, saved, dtype="bfloat16", **settings):
    files = ModelFiles(SFTConfig(model_name_or_path=str(base), output_dir="unused", **settings))
    return side_files(files, saved, None if "adapter_config.json" in saved else dtype)


def changes(base, files):
    """file -> the dotted keys that differ from the publisher's, with their new values. None for any other file."""

    def differing(old, new, lead=""):
        for key in old | new:
            if isinstance(old.get(key), dict) and isinstance(new.get(key), dict):
                yield from differing(old[key], new[key], f"{lead}{key}.")
            elif old.get(key, "gone") != new.get(key, "gone"):
                yield f"{lead}{key}", new.get(key, "gone")

    own = read(base)
    return {
        name: dict(differing(json.loads(own.get(name, "{}")), json.loads(content))) if name.endswith(".json") else None
        for name, content in files.items()
        if own.get(name) != content
    }


class Script:
    """Loads a model and its tokenizer, and saves their small files as a checkpoint holds them."""

    def __init__(self, base, **options):
        is_text = "Mistral3" not in Path(base, "config.json").read_text()
        self.model = (AutoModelForCausalLM if is_text else AutoModelForImageTextToText).from_pretrained(base, **options)
        self.tokenizer = AutoTokenizer.from_pretrained(base)

    def stop_at(self, token):
        known = self.model.generation_config.eos_token_id
        number = self.tokenizer.convert_tokens_to_ids(token)
        self.model.generation_config.eos_token_id = [number, *(known if isinstance(known, list) else [known])]
        return number

    def bring_template(self):
        self.tokenizer.add_tokens(["<|turn|>", "<|done|>"], special_tokens=True)
        self.tokenizer.chat_template = TEMPLATE
        self.model.resize_token_embeddings(len(self.tokenizer), mean_resizing=False)
        return self.stop_at("<|done|>")

    def saved(self, is_adapter=False):
        with tempfile.TemporaryDirectory() as folder:
            self.tokenizer.save_pretrained(folder)
            self.model.generation_config.to_json_file(Path(folder, "generation_config.json"))
            return read(folder) | (
                ADAPTER if is_adapter else {"config.json": self.model.config.to_json_string().encode()}
            )


@pytest.fixture
def quiet(capsys):
    yield
    assert "xlatune: warning" not in capsys.readouterr().err


@pytest.fixture
def copy_of(miniature, tmp_path):
    return lambda name: shutil.copytree(miniature(name), tmp_path / "base")


@contextmanager
def editing(path):
    keys = json.loads(path.read_text())
    yield keys
    path.write_text(json.dumps(keys, indent=2))


def assert_same_tokenizer(folder, expected):
    loaded, text = AutoTokenizer.from_pretrained(folder), "Red <|turn|>owl<|done|> 123 [PAD] <plain>"
    assert loaded.get_vocab() == expected.get_vocab()
    assert loaded.chat_template == expected.chat_template
    assert loaded.special_tokens_map == expected.special_tokens_map
    assert set(loaded.all_special_tokens) == set(expected.all_special_tokens)
    assert loaded.encode(text) == expected.encode(text)


@pytest.mark.parametrize("name", miniatures.FAMILIES)
def test_what_a_run_left_alone_is_the_publishers_bytes(miniature, name, quiet):
    base = miniature(name)
    script = Script(base)
    script.model.config.use_cache = False
    script.tokenizer(["red", "a blue owl"], truncation=True, max_length=4)
    left_out = ("safetensors", "README", "params.json", "original/", ".gitattributes")
    small = {file: content for file, content in read(base).items() if not any(word in file for word in left_out)}
    assert result(base, script.saved()) == small
    del small["config.json"]
    files = result(base, script.saved(is_adapter=True))
    assert files.keys() == small.keys() | ADAPTER.keys()
    assert files.pop("adapter_config.json") == ADAPTER["adapter_config.json"]
    # Without config.json, transformers would follow the publisher's class, which splits accents otherwise.
    own_class = {"tokenizer_config.json": {"tokenizer_class": "Qwen3_5Tokenizer"}}
    assert changes(base, files) == (own_class if "3.5" in name else {})


@pytest.mark.parametrize("name", miniatures.FAMILIES)
def test_a_new_template_and_its_end_token_reach_every_file(miniature, name, tmp_path, quiet):
    base = miniature(name)
    script = Script(base)
    stops = script.model.generation_config.eos_token_id
    end = script.bring_template()
    files = result(base, script.saved())
    script.tokenizer.eos_token = "<|done|>"
    assert_same_tokenizer(write(tmp_path, files), script.tokenizer)
    assert GenerationConfig.from_pretrained(tmp_path).eos_token_id == [
        *(stops if isinstance(stops, list) else [stops]),
        end,
    ]
    config, changed = AutoConfig.from_pretrained(tmp_path), changes(base, files)
    assert type(config) is type(AutoConfig.from_pretrained(base))
    assert config.get_text_config().vocab_size == len(script.tokenizer)
    assert {key.removeprefix("text_config.") for key in changed["config.json"] if "vocab_size" not in key} == {
        "eos_token_id"
    }
    for key, value in changed["config.json"].items():
        assert "eos" not in key or value == end or value[-1] == end
    assert changed["tokenizer.json"].keys() == {"added_tokens"}
    new = {f"added_tokens_decoder.{end - 1}", f"added_tokens_decoder.{end}"}
    assert changed["tokenizer_config.json"].keys() <= {"eos_token", "chat_template", *new}
    assert "tekken.json" not in files
    for file in (file for file in files if file.endswith(".json")):
        keys = json.loads(files[file])
        assert keys.get("chat_template", TEMPLATE) in (TEMPLATE, None)
        assert keys.get("eos_token", "<|done|>") == "<|done|>"
        assert "added_tokens_decoder" not in keys or keys["added_tokens_decoder"][str(end)]["content"] == "<|done|>"
        assert file != "added_tokens.json" or keys["<|done|>"] == end
    assert result(base, files) == files


def test_a_run_on_a_base_model_given_chatml(copy_of, settings, tmp_path, quiet):
    base = copy_of("llama3.2")
    with editing(base / "tokenizer_config.json") as keys:
        del keys["chat_template"]
    run = settings(model_name_or_path=str(base), max_steps=1, save_steps=1, backend="cpu")
    train(run)
    files = result(base, read(Path(run["output_dir"], "checkpoint-1/model")), "float32")
    tokenizer, changed = AutoTokenizer.from_pretrained(write(tmp_path / "result", files)), changes(base, files)
    assert tokenizer.eos_token == "<|im_end|>"
    assert changed["config.json"].keys() <= {"eos_token_id", "torch_dtype", "vocab_size"}
    assert changed["config.json"]["eos_token_id"][-1] == tokenizer.eos_token_id
    assert changed["generation_config.json"]["eos_token_id"][-1] == tokenizer.eos_token_id


def test_a_stop_token_that_ends_no_plain_answer_does_not_become_the_eos(miniature, quiet):
    script = Script(base := miniature("qwen3"))
    known = script.model.generation_config.eos_token_id
    stop = script.stop_at("</tool_call>")
    assert changes(base, result(base, script.saved())) == {"generation_config.json": {"eos_token_id": [*known, stop]}}


def test_the_end_token_of_a_template_that_refuses_a_plain_chat(miniature, quiet):
    script = Script(base := miniature("qwen3"))
    end = script.bring_template()
    script.tokenizer.chat_template = "{% if not tools %}{{ raise_exception('No tools.') }}{% endif %}" + TEMPLATE
    assert changes(base, result(base, script.saved()))["config.json"]["eos_token_id"] == end


def test_an_eos_that_the_user_chose_is_kept(miniature, quiet):
    script = Script(base := miniature("qwen3"))
    script.tokenizer.eos_token = "</tool_call>"
    stop = script.stop_at("</tool_call>")
    changed = changes(base, result(base, script.saved()))
    assert changed["config.json"] == {"eos_token_id": stop}
    assert changed["tokenizer_config.json"] == {
        "eos_token": "</tool_call>",
        f"added_tokens_decoder.{stop}.special": True,
    }


@pytest.mark.parametrize("name", ["llama3.2", "qwen3", "gemma3", "gemma4"])
def test_a_scripts_changes_to_its_tokenizer(miniature, name, tmp_path, quiet):
    script = Script(base := miniature(name))
    tokenizer = script.tokenizer
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|turn|>"]}, replace_extra_special_tokens=False)
    tokenizer.add_tokens(["<plain>"])
    tokenizer.model_max_length = 77
    tokenizer.chat_template = {"default": TEMPLATE, "tool_use": "tools"}
    files = result(base, script.saved(is_adapter=True))
    assert_same_tokenizer(write(tmp_path, files), tokenizer)
    assert AutoTokenizer.from_pretrained(tmp_path).model_max_length == 77
    # That list crashes transformers 4, so only a publisher may bring it.
    assert ("extra_special_tokens" in changes(base, files)["tokenizer_config.json"]) == (name == "gemma4")


def test_a_changed_pipeline(miniature, tmp_path, quiet):
    script = Script(base := miniature("llama3.2"))
    core, end = script.tokenizer.backend_tokenizer, (script.tokenizer.eos_token, script.tokenizer.eos_token_id)
    core.normalizer = normalizers.Lowercase()
    core.post_processor = processors.TemplateProcessing(single=f"$A {end[0]}", special_tokens=[end])
    assert_same_tokenizer(write(tmp_path, result(base, script.saved())), script.tokenizer)


def test_another_tokenizer_is_written_as_it_was_saved(miniature, tmp_path, capsys):
    script = Script(base := miniature("llama3.2"))
    script.tokenizer = tiny.tokenizer()
    saved = script.saved()
    files = result(base, saved)
    assert "they differ in their vocabulary" in capsys.readouterr().err
    assert files["tokenizer.json"] == saved["tokenizer.json"] and "special_tokens_map.json" not in files
    assert_same_tokenizer(write(tmp_path, files), script.tokenizer)


def test_an_adapters_tokenizer_needs_no_config_json_to_find_its_class(copy_of, tmp_path, quiet):
    base = copy_of("qwen3")
    for file in ("tokenizer_config.json", "tokenizer.json"):
        (base / file).unlink()
    script = Script(base)
    assert_same_tokenizer(write(tmp_path / "result", result(base, script.saved(is_adapter=True))), script.tokenizer)


def test_changes_to_the_text_part_go_into_the_multimodal_config(miniature, quiet):
    script = Script(base := miniature("qwen3.5"))
    config = script.model.config
    assert config.model_type == "qwen3_5_text"
    config.attention_bias, config.tie_word_embeddings = True, not config.tie_word_embeddings
    assert changes(base, result(base, script.saved(), "float16")) == {
        "config.json": {
            "text_config.attention_bias": True,
            "text_config.dtype": "float16",
            "text_config.tie_word_embeddings": config.tie_word_embeddings,
            "tie_word_embeddings": config.tie_word_embeddings,
        }
    }


def test_a_scripts_changes_to_its_configs_keep_the_publishers_spelling(miniature, quiet):
    script = Script(base := miniature("qwen3"))
    script.model.config.rope_parameters = {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e4}
    script.model.config.update({"pad_token_id": 3, "own_key": [1]})
    script.model.generation_config.update(top_k=None, repetition_penalty=1.1)
    assert changes(base, result(base, script.saved(), "float32")) == {
        "config.json": {
            "rope_theta": 5e4,
            "rope_scaling": {"rope_type": "linear", "factor": 2.0},
            "pad_token_id": 3,
            "own_key": [1],
            "torch_dtype": "float32",
        },
        "generation_config.json": {"top_k": "gone", "repetition_penalty": 1.1},
    }


def test_a_merge_removes_the_quantization_config(copy_of, quiet):
    saved = Script(base := copy_of("gemma3")).saved()
    with editing(base / "config.json") as keys:
        keys["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    assert changes(base, result(base, saved)) == {"config.json": {"quantization_config": "gone"}}


def test_a_generation_config_is_made_only_if_it_is_needed(copy_of, quiet):
    ((base := copy_of("qwen3")) / "generation_config.json").unlink()
    script = Script(base)
    assert "generation_config.json" not in result(base, script.saved())
    stop = script.stop_at("<|endoftext|>")
    made = json.loads(result(base, script.saved())["generation_config.json"])
    assert made["eos_token_id"] == [script.model.config.eos_token_id, stop]


def test_a_saved_processor_changes_only_what_the_script_changed(miniature, tmp_path, quiet):
    saved = Script(base := miniature("gemma3")).saved()
    processor = AutoProcessor.from_pretrained(base)
    processor.save_pretrained(tmp_path)
    assert changes(base, result(base, saved | read(tmp_path))) == {}
    processor.image_processor.do_normalize = False
    processor.save_pretrained(tmp_path)
    assert changes(base, result(base, saved | read(tmp_path))) == {"preprocessor_config.json": {"do_normalize": False}}


def test_only_what_loading_needs_and_the_licence_are_taken_from_a_folder(copy_of, quiet):
    saved = Script(base := copy_of("qwen3")).saved()
    before = result(base, saved).keys()
    wanted = {"LICENSE.txt", "NOTICE", "USE_POLICY.md", "MODEL_LICENSE", "LICENSE-MODEL", "tokenizer.model.v3"}
    others = """run.json metrics.jsonl samples.jsonl loss.svg .xlatune-files.json checkpoint-1/config.json train.json
        notes.txt train.py pytorch_model.bin pytorch_model.bin.index.json model.gguf Modelfile params.json logo.png
        onnx/tokenizer.json original/tokenizer.model training_args.bin license_plates.json quantize_config.json"""
    write(base, dict.fromkeys([*wanted, *others.split()], b"{}"))
    assert result(base, saved).keys() == before | wanted


@pytest.mark.parametrize("trust", [True, False])
def test_remote_code_goes_along_and_runs_only_if_it_is_trusted(copy_of, tmp_path, trust, quiet):
    saved = Script(base := copy_of("qwen3")).saved()
    own = {"model_type": "own", "auto_map": {"AutoConfig": "configuration_own.OwnConfig"}}
    with editing(base / "config.json") as keys:
        keys |= own
    code = {
        "configuration_own.py": b"from .parts import Base\nclass OwnConfig(Base):\n    model_type = 'own'\n",
        "parts.py": f"from transformers import Qwen3Config as Base\nopen('{tmp_path}/ran', 'w').close()".encode(),
    }
    write(base, code | {"train.py": b""})
    saved["config.json"] = json.dumps(json.loads(saved["config.json"]) | own | {"vocab_size": 999}).encode()
    files = result(base, saved, trust_remote_code=trust)
    changed = changes(base, files)["config.json"]
    assert changed.pop("vocab_size") == 999 and not (trust and changed)
    assert {name for name in files if name.endswith(".py")} == code.keys()
    assert (tmp_path / "ran").exists() == trust


def test_a_hub_model_online_and_from_the_cache_alone(monkeypatch, quiet):
    names = ["config", "generation_config", "special_tokens_map", "tokenizer", "tokenizer_config", "vocab"]
    names = [*(f"{name}.json" for name in names), "merges.txt"]
    folder = Path(snapshot_download(SMOL, allow_patterns=[*names, "model.safetensors"]))
    saved = Script(folder).saved()
    expected = {name: (folder / name).read_bytes() for name in names}
    assert result(SMOL, saved) == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert result(SMOL, saved, model_revision=folder.name) == expected
    with pytest.raises(UserError, match="nobody/nothing"):
        result("nobody/nothing", saved)


def test_a_base_that_cannot_be_read_is_a_user_error(copy_of, miniature, tmp_path):
    saved = Script(base := copy_of("qwen3")).saved()
    with pytest.raises(UserError, match="is a llama model, and the trained one a qwen3 model"):
        result(miniature("llama3.2"), saved)
    (base / "config.json").write_text("{")
    for folder in (base, tmp_path, tmp_path / "gone"):
        with pytest.raises(UserError, match=folder.name):
            result(folder, saved)


def test_an_edit_keeps_the_text_of_all_other_keys():
    text = b'{\r\n\t"a" : 1E-5,\r\n\t"b": {"c": "\\u00e9}", "d": [1,2]},\r\n\t"e": Infinity\r\n}'
    wanted = json.loads(text) | {"b": {"c": "\u00e9}", "d": 3}}
    assert json_edit.edited(text, wanted) == text.replace(b"[1,2]", b"3")
    rng = random.Random(0)

    def drawn(depth):
        values = [None, 1.5, '",}\n', [{"a": 1}]]
        keys = rng.sample(["a", "b", '"', "\u00e9"], rng.randint(0, 4))
        return {key: drawn(depth - 1) if depth and rng.random() < 0.5 else rng.choice(values) for key in keys}

    for _ in range(300):
        old, new = drawn(2), drawn(2)
        content = json.dumps(old, indent=rng.choice([None, 1, 4]), ensure_ascii=rng.random() < 0.5).encode()
        assert json_edit.edited(content, old) == content
        assert json.loads(json_edit.edited(content, new)) == new
