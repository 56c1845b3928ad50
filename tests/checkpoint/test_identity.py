"""A stopped run goes on, and no other run is taken for it."""

import itertools
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from peft import LoraConfig

import xlatune
from tests.support import days, oracle, runs, tiny
from tests.support.children import train, train_until
from xlatune import SFTConfig, SFTTrainer, UserError
from xlatune.data.build import DataRequest, build_data
from xlatune.data.sampler import EMPTY, steps_from
from xlatune.data.tokenize import ModelLimits

DATED = (
    "{{ strftime_now('%d %b %Y') }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def test_a_run_keeps_the_date_on_which_it_began(settings, tmp_path, capsys):
    (tmp_path / "dated.jinja").write_text(DATED)
    shared = {"backend": "cpu", "use_peft": True, "chat_template_path": str(tmp_path / "dated.jinja")}
    given = settings(**shared)
    with days.later(0) as first:
        unbroken = train(settings(**shared)).output_dir
        train_until(given, 1)
    with days.later(40):
        assert runs.column(train(given).output_dir) == runs.column(unbroken)
    with days.later(41) as today:
        capsys.readouterr()
        assert train(given).finished
        assert f"it is {first}" in (said := capsys.readouterr().err) and "already holds this run" in said
        assert runs.column(train(given | {"overwrite_output_dir": True}).output_dir) != runs.column(unbroken)
    assert runs.facts(given["output_dir"])["reading"]["date"] == str(today)


def numbered():
    return ({"text": f"{number} cat"} for number in itertools.count())


def test_a_streamed_run_is_made_longer_along_the_same_curve(settings):
    shared = {"backend": "cpu", "use_peft": True, "lr_scheduler_type": "constant", "dataset_name": None}
    given = settings(max_length=64, per_device_train_batch_size=16, **shared)
    first = runs.column(xlatune.train(SFTConfig(**given), numbered()).output_dir)
    longer = SFTConfig(**given | {"max_steps": 9, "resume_from_checkpoint": True})
    with pytest.raises(UserError, match="training data differs"):
        xlatune.train(longer, itertools.islice(numbered(), 1, None))
    assert xlatune.train(longer, numbered()).step == 9
    assert runs.column(given["output_dir"])[:3] == first
    assert runs.facts(given["output_dir"])["fingerprints"]["stream"]


@pytest.mark.slow(but=["2"])
@pytest.mark.parametrize("seed", range(6))
def test_no_example_of_a_stream_repeats_and_reading_on_changes_no_earlier_step(seed):
    """Long examples are cut, and some are held out, so a count of the tokens read says too much."""
    rng = random.Random(seed)
    words, steps, batch = rng.choice([1, 40]), rng.randint(100, 200), rng.randint(3, 6)
    changes = {"packing": rng.random() < 0.7, "eval_fraction": rng.choice([None, 0.3]), "split_long_text": False}

    def read(max_steps, reading=None):
        config = SFTConfig("unused", max_steps=max_steps, max_length=12, per_device_train_batch_size=batch, **changes)
        stream = ({"text": f"{number}" + " cat" * words} for number in itertools.count())
        data = build_data(DataRequest(config, tiny.tokenizer(), ModelLimits(None, None, 384), 1, stream, None, reading))
        rows = np.concatenate(list(itertools.islice(steps_from(data.train, batch, 0, 0), max_steps)))
        members = [member for row in rows if row != EMPTY for member in data.train.members(row)]
        return data, [tuple(data.train.examples[member].tokens) for member in members]

    short, seen = read(steps)
    long, further = read(3 * steps, short.reading)
    assert len(set(further)) == len(further) > 2 * len(seen)
    assert further[: len(seen)] == seen
    assert (short.eval and short.eval.fingerprint) == (long.eval and long.eval.fingerprint)


@pytest.fixture(scope="module")
def finished(settings, chat_files):
    given = settings(backend="cpu", use_peft=True, eval_dataset_name=chat_files["held_out"][0], eval_steps=1)
    train(given)
    return lambda: given | {"output_dir": str(shutil.copytree(given["output_dir"], settings()["output_dir"]))}


def test_a_finished_run_is_not_handed_back_for_another_result(finished, tiny_model, tmp_path):
    (tmp_path / "t.jinja").write_text(Path(tiny_model, "chat_template.jinja").read_text())
    given = finished()
    assert train(given | {"chat_template_path": str(tmp_path / "t.jinja"), "dtype": "auto"}).finished
    for message, changes in {
        "load_best_model_at_end was False": {"load_best_model_at_end": True},
        "dtype was 'float32' and is now 'bfloat16'": {"dtype": "bfloat16"},
    }.items():
        with pytest.raises(UserError, match=f"{message}(.|\n)*the result of 3 steps"):
            train(given | changes)
    best = given | {"load_best_model_at_end": True, "overwrite_output_dir": True}
    train(best)
    with pytest.raises(UserError, match="eval_steps was 1.0 and is now 2.0"):
        train(best | {"eval_steps": 2, "overwrite_output_dir": False})


def test_new_evaluation_data_is_evaluated_once(finished, tiny_model, chat_files):
    given, (path, records) = finished(), chat_files["few"]
    weights = Path(given["output_dir"], "adapter_model.safetensors").read_bytes()
    for _ in range(2):
        result = train(given | {"eval_dataset_name": path})
        assert result.eval_loss == pytest.approx(oracle.saved_loss(result.output_dir, tiny_model, records), abs=1e-4)
        assert len(runs.column(result.output_dir, "eval_loss")) == 4
    assert Path(given["output_dir"], "adapter_model.safetensors").read_bytes() == weights


@pytest.mark.parametrize(
    "change",
    [
        {"layers_to_transform": [0]},
        {"exclude_modules": ["model.layers.0.self_attn.q_proj"]},
        {"init_lora_weights": "gaussian"},
    ],
)
def test_all_of_a_peft_config_belongs_to_the_run(tiny_model, chat_files, tmp_path, change):
    def run(**changes):
        args, layers = SFTConfig(str(tmp_path), max_steps=1, max_length=128), ["q_proj", "v_proj"]
        adapter = LoraConfig(target_modules=layers, **changes)
        return SFTTrainer(tiny_model, args, None, chat_files["few"][1], peft_config=adapter).train()

    assert run().training_loss == run().training_loss
    with pytest.raises(UserError, match=f"the adapter's {next(iter(change))} was"):
        run(**change)


def test_a_refusal_says_how_many_steps_overwriting_throws_away(settings, capsys):
    given = settings(backend="cpu", use_peft=True)
    train_until(given, 2)
    for changes in ({"seed": 1}, {"resume_from_checkpoint": False}):
        with pytest.raises(UserError, match="overwrite_output_dir=true to discard it, which throws away the 2 steps"):
            train(given | changes)
    train(given | {"seed": 1, "overwrite_output_dir": True})
    assert "is discarded, which throws away the 2 steps" in capsys.readouterr().err


def test_evaluation_examples_that_are_also_trained_on_are_counted(chat_files, capsys):
    many, held_out = chat_files["many"][1], chat_files["held_out"][1]
    for evaluation, said in ((held_out + many[:7], "warning: 7 of 36 evaluation examples"), (held_out, "")):
        build_data(
            DataRequest(SFTConfig("unused"), tiny.tokenizer(), ModelLimits(None, None, 384), 1, many, iter(evaluation))
        )
        found = [line for line in capsys.readouterr().err.splitlines() if "also trained on" in line]
        assert [said in line for line in found] == [True] * bool(said)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_trainer_knows_its_rank_before_it_trains(tiny_model, tmp_path, monkeypatch, rank):
    with monkeypatch.context() as launcher:
        for name, value in {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}.items():
            launcher.setenv(name, str(value))
        trainer = SFTTrainer(tiny_model, SFTConfig(str(tmp_path)))
    SFTTrainer(tiny_model, SFTConfig(str(tmp_path)))
    assert trainer.is_world_process_zero() == trainer.accelerator.is_main_process == (rank == 0)


def test_a_trainer_loses_no_record_of_an_iterator(tiny_model, chat_files, tmp_path, capsys):
    few = chat_files["few"][1]
    trainer = SFTTrainer(tiny_model, SFTConfig(str(tmp_path), max_steps=1, max_length=128), None, iter(few), iter(few))
    trainer.evaluate()
    trainer.train()
    said = capsys.readouterr().err
    assert said.count("Training data: 19 examples") == said.count("Evaluation data: 19 examples") == 2


def test_a_run_that_is_made_longer_is_told_how_to_go_on(settings):
    given = settings(backend="cpu", use_peft=True)
    train_until(given, 2)
    with pytest.raises(UserError, match="max_steps was 3 and is now 4\nTo go on .* set resume_from_checkpoint=true"):
        train(given | {"max_steps": 4})
    with pytest.raises(UserError) as refusal:
        train(given | {"max_steps": 4, "seed": 1})
    assert "resume_from_checkpoint" not in str(refusal.value)
