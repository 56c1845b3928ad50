"""After a run with images: eval, chat, the report, export and SFTTrainer, against plain transformers and peft."""

import functools
import io
import json
import re
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import load_file
from trl.chat_template_utils import get_training_chat_template

from tests.evaluation.conftest import evaluated, printed
from tests.evaluation.test_eval import answers
from tests.plan.test_plan import plan
from tests.support import images, oracle, runs
from tests.support.children import train
from xlatune import SFTConfig, SFTTrainer, UserError, notebook
from xlatune.utils.console import printable

NEW = 5
ADAPTER = {"use_peft": True, "train_projector": True, "train_vision_tower": True}
RUNS = {
    "smolvlm": ADAPTER | {"max_image_tokens": 4},
    "qwen3.5": ADAPTER | {"max_image_tokens": 4},
    "gemma3": {"train_projector": True},
}
RUNS |= {"qwen3-vl": {"use_peft": True}, "gemma4": ADAPTER}
QLORA = {"llava": {"use_peft": True, "load_in_4bit": True}}


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    return images.chats(tmp_path_factory.mktemp("held_out"), (1, 2, 0, 1), seed=1)


@pytest.fixture(scope="module")
def trained(seeing, held_out):
    shared = {"backend": "cpu", "max_steps": 2, "learning_rate": 5e-3, "eval_dataset_name": held_out[0]}
    return functools.cache(lambda name: train(seeing(name, **shared, **(RUNS | QLORA)[name])).output_dir)


@torch.no_grad()
def loss(model, folder, records):
    return pytest.approx(images.mean_loss(model, list(images.labelled(folder, records))).item(), abs=1e-4)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow(but=["qwen3.5"])
def test_eval_gives_the_losses_and_answers_of_transformers(trained, xla, miniature, held_out, name):
    output, records = trained(name), held_out[1]
    words = output, "--generate", f"--max_new_tokens={NEW}"
    on_xla = name == "qwen3-vl" and xla(4).submit(evaluated, *words, "--backend=xla", "--num_devices=4")
    result, processor = on_xla.result() if on_xla else evaluated(*words), images.processor_of(output)
    models = {"base": oracle.load(miniature(name)), "tuned": oracle.load_output(output, miniature(name))}
    template = get_training_chat_template(processor.tokenizer)
    asked = [record["messages"][:-1] for record in records]
    for side, model in models.items():
        assert result[side]["loss"] == loss(model, output, records)
        made = [images.answer(model, processor, turns, NEW, chat_template=template) for turns in asked]
        made = [processor.decode(tokens).removesuffix(processor.tokenizer.eos_token) for tokens in made]
        lines = sorted(answers(output), key=lambda line: line["example"])
        assert [line[side]["answer"] for line in lines] == made
    assert runs.column(output, "eval_loss")[-1] == pytest.approx(result["tuned"]["loss"], abs=1e-4)
    assert Path(output, "report.html").read_text().count('src="data:image/jpeg') == 4


@pytest.mark.parametrize("name", ["smolvlm", "qwen3.5", "gemma4", "llava"])
@pytest.mark.slow(but=["smolvlm*", "qwen*"])
def test_a_merged_model_sees_as_the_run_did(trained, held_out, tmp_path, name):
    printed("export", trained(name), f"--output_dir={tmp_path}", "--merge", "--dtype=float32")
    assert runs.column(trained(name), "eval_loss")[-1] == loss(oracle.load(tmp_path), tmp_path, held_out[1])


@pytest.mark.parametrize("has_images", [True, False])
def test_a_run_from_that_adapter_keeps_its_image_size_and_its_tower(
    trained, seeing, miniature, chat_files, capsys, has_images
):
    first, changes = trained("qwen3.5"), {} if has_images else {"dataset_name": chat_files["few"][0]}
    output = train(seeing("qwen3.5", backend="cpu", use_peft=True, adapter_name_or_path=first, **changes)).output_dir
    assert "processor files" not in capsys.readouterr().err
    before, after = (load_file(Path(folder, "adapter_model.safetensors")) for folder in (first, output))
    assert {before[name].equal(after[name]) for name in before if "visual" in name} == {not has_images}
    for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
        assert Path(output, name).read_text() == Path(first, name).read_text()
    assert (
        Path(first, "preprocessor_config.json").read_text()
        != Path(miniature("qwen3.5"), "preprocessor_config.json").read_text()
    )


def test_a_formatting_func_leaves_out_images_only_if_told_to(miniature, tmp_path):
    def train(**settings):
        records, args = (
            [{"image": "a.png", "text": "owl"}],
            SFTConfig(str(tmp_path), use_cpu=True, max_steps=1, **settings),
        )
        return SFTTrainer(
            miniature("smolvlm"), args, train_dataset=records, formatting_func=lambda r: r["text"]
        ).train()

    with pytest.raises(UserError, match="(?s)image holds a picture.*--ignore_images"):
        train()
    assert train(ignore_images=True).global_step == 1


def test_the_cards_code_shows_an_image(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained("smolvlm"), tmp_path / "copy"))
    images.noise((64, 64), 0).save("image.png")
    exec(
        re.findall(r"```python\n(.*?)```", Path("README.md").read_text(), re.S)[0].replace("=256", f"={NEW}"),
        found := {},
    )
    turns, processor = [{"role": "user", "content": found["parts"]}], images.processor_of(".")
    assert found["inputs"]["pixel_values"].equal(images.inputs_of(processor, turns)["pixel_values"])
    assert found["output"].shape[1] > found["inputs"]["input_ids"].shape[1]


def test_chat_shows_images_and_keeps_them_in_the_history(trained, miniature, held_out, monkeypatch):
    output, folder = trained("qwen3.5"), Path(held_out[0]).parent
    model, processor = oracle.load_output(output, miniature("qwen3.5")), images.processor_of(output)
    turns, wanted = [], ""
    for names, question in ((["0-0"], "red cat"), ([], "owl"), (["1-0", "3-0"], "dog")):
        parts = [{"type": "image", "image": f"{folder}/{name}.png"} for name in names]
        turns.append({"role": "user", "content": [*parts, {"type": "text", "text": question}]})
        text = processor.decode(images.answer(model, processor, turns, NEW), skip_special_tokens=True)
        turns, wanted = [*turns, {"role": "assistant", "content": text.strip()}], f"{wanted}{text}\n"
    lines = ["<image>red cat", "owl", f"/image {folder}/1-0.png", f"/image '{folder}/3-0.png'", "dog"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    assert printed("chat", output, f"--max_new_tokens={NEW}", f"--image={folder}/0-0.png") == printable(wanted)


def test_the_trainer_takes_a_processor_and_trls_form_of_data(miniature, pictured, tmp_path):
    base, records = miniature("gemma3"), json.loads(json.dumps(pictured[1]))
    for record in records:
        parts = [part for turn in record["messages"] for part in turn["content"] if "image" in part]
        record["images"] = [images.Image.open(part.pop("image")) for part in parts]
    args = SFTConfig(str(tmp_path / "run"), max_length=None, max_steps=2, learning_rate=1e-2, use_cpu=True)
    args.dtype, args.logging_steps, args.per_device_train_batch_size = "float32", 1, 8
    processor = images.processor_of(base)
    options = {"processing_class": processor, "peft_config": LoraConfig(target_modules="all-linear")}
    trainer = SFTTrainer(oracle.load(base), args, train_dataset=Dataset.from_list(records), **options)
    trainer.train()
    assert runs.column(args.output_dir)[0] == loss(oracle.load(base), base, pictured[1])
    trainer.save_model(saved := str(tmp_path / "saved"))
    wanted = loss(oracle.load_output(saved, base), saved, pictured[1])
    assert trainer.evaluate(Dataset.from_list(records))["eval_loss"] == wanted != runs.column(args.output_dir)[0]
    assert loss(trainer.model, saved, pictured[1]).expected == wanted


def test_a_plan_counts_the_images_and_a_tower_that_learns(miniature, pictured):
    given = {"model_name_or_path": miniature("qwen3-vl"), "dataset_name": pictured[0], "tpu": "v5e-4", "compile": False}
    cases = {"ignore_images": True}, {}, {"train_vision_tower": True}
    blind, frozen, learning = (plan(**given, **case, max_length=128)["estimate"]["peak_hbm_gib"] for case in cases)
    assert blind < frozen < learning


@pytest.mark.slow
def test_a_notebook_shows_the_images(miniature, pictured):
    with patch("IPython.display.display") as display:
        notebook.inspect({"model_name_or_path": miniature("smolvlm"), "dataset_name": pictured[0]}, examples=3)
    assert [call.args[0].data.count('<img src="data:image/jpeg') for call in display.call_args_list] == [1, 2]


@pytest.mark.parametrize("name", ["qwen3.5", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_generate_shows_each_sample_its_images_from_a_run_or_an_export(trained, miniature, held_out, tmp_path, name):
    output, (data, records) = trained(name), held_out
    model, processor = oracle.load_output(output, miniature(name)), images.processor_of(output)
    template = get_training_chat_template(processor.tokenizer)
    printed("export", output, "--output_dir", tmp_path / "export")
    for source in (output, tmp_path / "export"):
        drawn = "--temperature=1", "--top_k=1", "--num_generations=2", f"--max_new_tokens={NEW}", "--overwrite"
        printed("generate", source, "--dataset_name", data, "--output_file", tmp_path / "a.jsonl", *drawn)
        lines = map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines())
        made = [
            images.answer(model, processor, record["messages"][:-1], NEW, chat_template=template) for record in records
        ]
        wanted = map(processor.tokenizer.decode, made)
        assert [[answer["text"] for answer in line["answers"]] for line in lines] == [[one] * 2 for one in wanted]
