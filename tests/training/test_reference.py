"""The reference is computed once, kept with the run, and is the model that it should be."""

import json
import math
import random
import shutil
import signal
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from tests.evaluation.conftest import evaluated, printed, refusal
from tests.support import any_model, kills, oracle, preferences, runs, tiny
from tests.support.children import WARM, train, train_until
from xlatune import UserError
from xlatune.training import reference, scoring

PAIRS, HELD_OUT = preferences.pairs(60), tiny.asked_anew(preferences.pairs(7, seed=1))


@pytest.fixture(scope="module")
def dpo(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    data = {"dataset_name": tiny.write_jsonl(folder / "a.jsonl", PAIRS), "max_length": 128, "backend": "cpu"}
    data["eval_dataset_name"] = tiny.write_jsonl(folder / "b.jsonl", HELD_OUT)
    shared = {"objective": "dpo", "per_device_train_batch_size": 1, "use_peft": True, "max_steps": 4, **data}
    return lambda **changes: settings(**shared | changes)


@pytest.fixture(scope="module")
def sft(settings):
    return train(settings(backend="cpu", use_peft=True, learning_rate=1e-2)).output_dir


@torch.no_grad()
def wanted(output, base, before, records=HELD_OUT):
    loss, metrics = preferences.of_pairs(oracle.load_output(output, base), before, base, records)
    return {"loss": loss.item(), **metrics}


def stored(folder):
    return reference.read_stored([folder], None).log_probs


def last_evaluation(output):
    return {name.removeprefix("eval_"): value for name, value in runs.lines(output)[-1].items() if name != "step"}


def assert_eval_agrees(result, expected):
    names = ("loss", "rewards/accuracies", "rewards/margins")
    assert [result["tuned"][name] for name in names] == pytest.approx([expected[name] for name in names], abs=1e-3)


def test_a_resumed_run_computes_nothing_again_and_a_longer_one_only_what_is_new(dpo, tiny_model, tmp_path, capsys):
    unbroken = train(dpo()).output_dir
    assert last_evaluation(unbroken) == pytest.approx(wanted(unbroken, tiny_model, oracle.load(tiny_model)), abs=1e-3)
    train_until(given := dpo(), 2)
    elsewhere = given | {"resume_from_checkpoint": f"{given['output_dir']}/checkpoint-2", "output_dir": str(tmp_path)}
    with patch.object(scoring.Scorer, "log_probs_in", side_effect=AssertionError):
        for output in (train(elsewhere).output_dir, train(given).output_dir):
            assert runs.column(output) == runs.column(unbroken) and Path(output, "reference.npz").exists()
    known = stored(tmp_path)
    assert 2 * len(HELD_OUT) < len(known) < 2 * len(PAIRS)  # only of the steps that it takes
    train(longer := given | {"max_steps": 9, "resume_from_checkpoint": True})
    assert len(more := stored(Path(given["output_dir"]))) > len(known) and known.items() <= more.items()
    shutil.copytree(unbroken, damaged := tmp_path / "damaged")
    (damaged / "reference.npz").write_bytes(b"PK")
    capsys.readouterr()
    train(longer | {"output_dir": str(damaged)})
    assert "reference.npz is damaged" in capsys.readouterr().err
    assert runs.column(damaged) == pytest.approx(runs.column(given["output_dir"]), abs=1e-5)


def test_a_run_that_is_stopped_in_the_reference_keeps_what_it_has(dpo, capsys):
    given, own, calls = dpo(max_steps=12), scoring.Scorer.log_probs_in, []

    def interrupted(*args):
        calls.append(args)
        if len(calls) == 2:
            signal.raise_signal(signal.SIGINT)
        return own(*args)

    with patch.object(reference, "_MICRO_BATCHES", 2):
        with patch.object(scoring.Scorer, "log_probs_in", interrupted), pytest.raises(KeyboardInterrupt):
            train(given)
        result = train(given | {"max_minutes": 1e-6})
    assert (result.stopped_for, result.step, runs.facts(result.output_dir)["step"]) == ("max_minutes", 0, 0)
    part = stored(Path(result.output_dir))
    capsys.readouterr()
    whole = stored(Path(train(given).output_dir))
    assert 0 < len(part) < len(whole) and f"of {len(whole) - len(part)} answers" in capsys.readouterr().err


def train_saving_often(settings):
    with patch.multiple(reference, SAVE_SECONDS=0, _MICRO_BATCHES=1):
        train(settings)


@pytest.mark.slow
def test_killed_at_seeded_moments_in_the_reference_and_after_it_ends_with_the_same_bits(dpo):
    given, rng, sizes = dpo(max_steps=30, save_steps=3), random.Random(0), []
    unbroken, output = train(dpo(max_steps=30)).output_dir, Path(given["output_dir"])
    for _ in range(2):
        process, before = (
            WARM.Process(target=train_saving_often, args=(given,)),
            len(stored(output)),
        )
        process.start()
        while process.is_alive() and len(stored(output)) == before:
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.02))
        process.kill()
        process.join()
        sizes.append(len(stored(output)))
    assert 0 < sizes[0] < sizes[1] < len(stored(Path(unbroken)))
    kills.kill_and_resume(given, 2, seed=0)
    state, expected = runs.final_state(output), runs.final_state(unbroken)
    assert all(state[name].equal(expected[name]) for name in expected) and runs.column(output) == runs.column(unbroken)


def test_a_given_adapter_is_the_reference_and_the_base_of_eval(dpo, sft, tiny_model, tmp_path, capsys):
    shutil.copytree(sft, given := tmp_path / "sft")
    output, before = train(dpo(adapter_name_or_path=str(given))).output_dir, oracle.load_output(sft, tiny_model)
    assert runs.column(output)[0] == pytest.approx(math.log(2), abs=1e-5)
    assert last_evaluation(output) == pytest.approx(expected := wanted(output, tiny_model, before), abs=1e-3)
    other = tiny.write_jsonl(tmp_path / "other.jsonl", records := tiny.asked_anew(preferences.pairs(5, seed=2)))
    result = evaluated(output, "--eval_dataset_name", other, "--generate", "--max_new_tokens=3")
    assert_eval_agrees(result, wanted(output, tiny_model, before, records))
    assert (result["base"]["loss"], result["base"]["rewards/accuracies"]) == pytest.approx((math.log(2), 0.5))
    lines = map(json.loads, Path(output, "answers.jsonl").read_text().splitlines())
    assert [line["reference"] for line in lines] == [record["chosen"][0]["content"] for record in records]
    page = Path(output, "report.html").read_text()
    assert "Held-out preference accuracy" in page and "Reward margin" in page
    shutil.rmtree(given)
    assert "--adapter_name_or_path" in refusal(capsys, "eval", output)
    assert_eval_agrees(evaluated(output, "--adapter_name_or_path", sft), expected)


@pytest.mark.slow(but=["model"])
@pytest.mark.parametrize("kind", ["adapter", "model"])
def test_a_named_reference_is_loaded_before_the_model_and_not_beside_it(dpo, cpu, sft, tiny_model, tmp_path, kind):
    name = sft if kind == "adapter" else tiny.model(tmp_path / "other", num_hidden_layers=1)
    before = oracle.load_output(name, tiny_model)
    output = cpu(2).train(dpo(ref_model_name_or_path=name, use_peft=kind == "model"))
    assert last_evaluation(output) == pytest.approx(wanted(output, tiny_model, before), abs=1e-3)
    other = tiny.write_jsonl(tmp_path / "other.jsonl", records := tiny.asked_anew(preferences.pairs(5, seed=2)))
    assert_eval_agrees(evaluated(output, "--eval_dataset_name", other), wanted(output, tiny_model, before, records))


def test_another_run_in_the_folder_does_not_take_its_reference(dpo, sft, tmp_path):
    given = dpo(max_steps=1)
    train(given)
    output = train(given | {"adapter_name_or_path": sft, "overwrite_output_dir": True}).output_dir
    assert runs.column(output) == pytest.approx([math.log(2)], abs=1e-5)
    with pytest.raises(UserError, match="has another tokenizer"):
        train(dpo(ref_model_name_or_path=tiny.model(tmp_path, words=tiny.tokenizer(specials=("<a>", "<b>")))))
    with pytest.raises(UserError, match="beta was 0.1 and is now 0.2"):
        train(given | {"adapter_name_or_path": sft, "beta": 0.2})


def test_eval_of_labelled_answers_agrees_with_the_run(dpo, tmp_path):
    data = tiny.write_jsonl(tmp_path / "labelled.jsonl", preferences.labelled(30))
    output = train(dpo(dataset_name=data, eval_dataset_name=None, eval_fraction=0.3, loss_type="kto")).output_dir
    result, logged = evaluated(output), last_evaluation(output)
    assert [result["tuned"][name] for name in ("loss", "rewards/accuracies")] == pytest.approx(
        [logged["loss"], logged["rewards/accuracies"]], abs=1e-4
    )
    assert result["base"]["loss"] == pytest.approx(0.5, abs=1e-4)


def test_a_named_reference_is_known_by_its_content(dpo, tiny_model, tmp_path):
    name = tiny.model(tmp_path / "other", num_hidden_layers=1)
    given = dpo(ref_model_name_or_path=name, max_steps=1)
    train(given)
    moved = given | {"ref_model_name_or_path": shutil.move(name, tmp_path / "moved")}
    with patch.object(scoring.Scorer, "log_probs_in", side_effect=AssertionError):
        assert train(moved).finished and train(given).finished
    tiny.model(name, num_hidden_layers=1, initializer_range=0.15)
    for more in ({}, {"max_steps": 9, "resume_from_checkpoint": True}):
        with pytest.raises(UserError, match="the reference differs from"):
            train(given | more)
    output = train(given | {"overwrite_output_dir": True}).output_dir
    assert last_evaluation(output) == pytest.approx(wanted(output, tiny_model, oracle.load(name)), abs=1e-3)
    train(given | {"overwrite_output_dir": True, "loss_type": "orpo", "ref_model_name_or_path": None})
    assert not Path(output, "reference.npz").exists()


def test_a_checkpoint_does_not_take_the_reference_of_the_run_that_it_overwrites(dpo, tmp_path):
    name = tiny.model(tmp_path / "other", num_hidden_layers=1)
    given = dpo(ref_model_name_or_path=name, max_steps=2, save_steps=1)
    train(given)
    tiny.model(name, num_hidden_layers=1, initializer_range=0.15)
    own = train(dpo(ref_model_name_or_path=name, max_steps=2, save_steps=1)).output_dir
    output = train(given | {"resume_from_checkpoint": f"{own}/checkpoint-1", "overwrite_output_dir": True}).output_dir
    assert runs.column(output) == runs.column(own)


def test_a_step_without_one_kind_of_answer_does_not_count_for_that_kind(dpo, tiny_model, tmp_path):
    records = preferences.labelled(6)
    data = {"dataset_name": tiny.write_jsonl(tmp_path / "a.jsonl", records), "loss_type": "kto", "packing": False}
    data["eval_dataset_name"] = tiny.write_jsonl(tmp_path / "good.jsonl", preferences.labelled(9)[::3])
    line, evaluation = train(dpo(max_steps=6, logging_steps=6, learning_rate=0, **data)).log_history
    words, model = tiny.tokenizer(), oracle.load(tiny_model)
    for side, label in (("chosen", True), ("rejected", False)):
        own = [preferences.tokens_of(words, r["prompt"], r["completion"]) for r in records if r["label"] == label]
        mean = sum(preferences.log_prob(model, *one).item() for one in own) / len(own)
        assert line[f"logps/{side}"] == pytest.approx(mean, abs=1e-3)
    assert "eval_logps/chosen" in evaluation and not {"eval_logps/rejected", "eval_rewards/margins"} & evaluation.keys()


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_it_goes_on_with_the_system_prompt_that_sft_had(dpo, settings, tmp_path, objective):
    records = [{"question": word, "answer": "cat", "chosen": "cat", "rejected": "owl"} for word in tiny.WORDS]
    shared = {"dataset_name": tiny.write_jsonl(tmp_path / "a.jsonl", records), "use_peft": True, "max_steps": 1}
    first = train(settings(backend="cpu", system_prompt="moon", **shared)).output_dir
    printed("export", first, "--merge", "--output_dir", merged := tmp_path / "merged")
    flags = ["--objective", objective, "--dataset_name", shared["dataset_name"], "--json", "--model_name_or_path"]
    adapted = [settings()["model_name_or_path"], "--use_peft", "--adapter_name_or_path", first]
    for model in ([merged], adapted):
        assert "system\\nmoon<" in printed("inspect", *flags, *model)
        assert "moon<" not in printed("inspect", *flags, *model, "--system_prompt=red").splitlines()[0]


@pytest.mark.parametrize("has_own", [True, False])
def test_it_goes_on_with_the_template_and_the_tokens_that_sft_gave_a_model(dpo, settings, tmp_path, has_own):
    words = tiny.tokenizer() if has_own else tiny.tokenizer(None, ("<s>", "</s>"))
    shared = {"model_name_or_path": tiny.model(tmp_path, words=words, vocab_size=len(words)), "use_peft": True}
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}" if has_own else None
    first = train(settings(backend="cpu", learning_rate=1e-2, chat_template=template, **shared)).output_dir
    output = train(dpo(adapter_name_or_path=first, learning_rate=0, max_steps=1, **shared)).output_dir
    named = train(dpo(adapter_name_or_path=first, ref_model_name_or_path=first, max_steps=1, **shared)).output_dir
    assert runs.column(output) + runs.column(named) == pytest.approx([math.log(2)] * 2, abs=1e-5)
    for name in ("chat_template.jinja", "adapter_model.safetensors"):
        assert Path(output, name).read_bytes() == Path(first, name).read_bytes()


def test_on_the_host_too_the_base_has_the_given_adapter(dpo, settings, tmp_path):
    shared = {"model_name_or_path": any_model.model(tmp_path, "bloom"), "use_peft": True}
    first = train(settings(backend="cpu", learning_rate=5e-2, **shared)).output_dir
    output = train(dpo(adapter_name_or_path=first, max_steps=1, learning_rate=0.1, **shared)).output_dir
    bare, before, base, after = (
        printed("chat", folder, "--ask=owl", "--max_new_tokens=20", "--temperature=1", *flags)
        for folder, *flags in ([first, "--base"], [first], [output, "--base"], [output])
    )
    assert bare != before == base != after
