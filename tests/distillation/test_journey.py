"""Distillation as a user goes through it: from a script, and on to `eval`, the report and `compare`."""

import json
from pathlib import Path

import pytest
from datasets import Dataset
from peft import LoraConfig

import xlatune
from tests.distillation import job
from tests.evaluation.conftest import distinct, evaluated, printed
from tests.grading import job as grading
from tests.support import oracle, runs, tiny
from tests.support.children import train

HELD_OUT = distinct(100, 106)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    held_out = tiny.write_jsonl(tmp_path_factory.mktemp("held") / "held.jsonl", HELD_OUT)
    return {"eval_dataset_name": held_out, "backend": "cpu", "use_peft": True, "learning_rate": 1e-2, "max_steps": 6}


def test_eval_sets_both_students_beside_the_teacher(distill, own, tiny_model, teacher):
    output = train(distill(distinct(0, 24), beta=0, **own)).output_dir
    found, examples = evaluated(output), list(oracle.labelled(tiny_model, HELD_OUT))
    models = {"base": oracle.load(tiny_model), "tuned": oracle.load_output(output, tiny_model)}
    for side, model in (models | {"teacher": oracle.load(teacher)}).items():
        assert found[side]["kl"] == pytest.approx(
            job.mean_divergence(model, oracle.load(teacher), examples, 0).item(), abs=1e-4
        )
        assert found[side]["loss"] == pytest.approx(oracle.mean_loss(model, examples).item(), abs=1e-4)
    assert runs.column(output, "eval_loss")[-1] == pytest.approx(found["tuned"]["kl"], abs=1e-4)
    assert found["tuned"]["difference"]["kl"]["high"] < 0


def test_on_prompts_alone_with_the_users_metric(distill, own, teacher, tmp_path):
    prompts = [{"prompt": one["messages"][:1]} for one in distinct(0, 30)]
    settings = distill(prompts, lmbda=1, **own | {"eval_dataset_name": None, "eval_fraction": 0.2})
    output = train(settings | {"metric_funcs": [f"{grading.__file__}:length"]}).output_dir
    found, words = evaluated(output), tiny.tokenizer()
    assert found["tuned"]["length"] == pytest.approx(runs.column(output, "eval_length")[-1])
    assert found["teacher"]["kl"] == 0 < found["tuned"]["kl"] < found["base"]["kl"]
    lines = [json.loads(line) for line in Path(output, "answers.jsonl").read_text().splitlines()]
    ids = [words.encode(one["prompt"]) for one in lines]
    wanted = words.batch_decode(oracle.greedy(oracle.load(teacher), ids, 10, [words.eos_token_id]))
    assert [one["teacher"]["answer"].strip() for one in lines] == [one.removesuffix(tiny.END).strip() for one in wanted]
    assert "Teacher" in Path(output, "report.html").read_text() and "teacher" in printed("eval", output).lower()
    compared = json.loads(printed("compare", output, teacher, "--json", "--output_dir", tmp_path))["models"]
    assert [one["length"] for one in compared] == [found[side]["length"] for side in ("tuned", "teacher")]


def test_a_trl_script_with_loaded_models_gives_the_commands_curve(distill, tiny_model, teacher, tmp_path):
    import trl

    prompts = [{"prompt": one["messages"][:1]} for one in distinct(0, 24)]
    shared = {"max_steps": 3, "max_completion_length": 10, "learning_rate": 1e-3, "logging_steps": 1}
    args = trl.DistillationConfig(str(tmp_path), bf16=False, use_cpu=True, report_to=[], **shared)
    adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    trainer = xlatune.DistillationTrainer(
        oracle.load(tiny_model), oracle.load(teacher), args, Dataset.from_list(prompts), peft_config=adapter
    )
    trainer.train()
    wanted = train(distill(prompts, lmbda=1, use_peft=True, lora_r=16, lora_alpha=32, backend="cpu")).output_dir
    assert runs.column(tmp_path) == pytest.approx(runs.column(wanted), rel=1e-4)
    assert any(one.any() for name, one in trainer.model.named_parameters() if "lora_B" in name)


def test_eval_finds_the_adapter_that_a_second_train_began_from(tiny_model, teacher, own, tmp_path):
    given = {name: own[name] for name in ("eval_dataset_name", "backend", "use_peft", "learning_rate")}
    args = xlatune.DistillationConfig(str(tmp_path), lmbda=0, max_steps=1, max_length=128, dtype="float32", **given)
    trainer = xlatune.DistillationTrainer(tiny_model, teacher, args, Dataset.from_list(distinct(0, 8)))
    trainer.train()
    first = evaluated(tmp_path)["tuned"]["loss"]
    trainer.train()
    trainer.save_model()
    assert evaluated(tmp_path)["base"]["loss"] == pytest.approx(first)


@pytest.mark.parametrize("metric", [None, "kl"])
def test_no_divergence_ranks_trials_that_take_it_on_other_answers(distill, own, metric):
    with pytest.raises(xlatune.UserError, match=r"lmbda changes what .* exact_match"):
        train(distill(sweep={"lmbda": [0, 0.5]}, metric_for_best_model=metric, **own))


def test_a_sweep_of_losses_with_different_scales_is_ranked_by_kl(distill, own):
    result = train(distill(distinct(0, 24), sweep={"beta": [0.02, 0]}, **own))
    figures = [
        [runs.column(f"{result.output_dir}/trial-{n}", name)[-1] for n in (1, 2)] for name in ("eval_loss", "eval_kl")
    ]
    assert figures[0][0] < figures[0][1] == pytest.approx(figures[1][1])
    ranked = json.loads(Path(result.output_dir, "sweep.json").read_text())["trials"]
    assert [one["figure"] for one in ranked] == figures[1] and figures[1][0] > 10 * figures[0][0]


@pytest.mark.slow(but=["1"])
@pytest.mark.parametrize("lmbda", [0, 1])
def test_all_but_the_kl_is_measured_with_no_teacher(distill, own, tmp_path, lmbda):
    teacher = job.teacher(tmp_path / "teacher")
    foreign = job.teacher(tmp_path / "foreign", words=tiny.tokenizer(specials=("<a>", tiny.START, tiny.END)))
    output = train(distill(distinct(0, 24), lmbda=lmbda, teacher_model_name_or_path=teacher, **own)).output_dir
    flags = "--generate", "--max_new_tokens=4"
    wanted = evaluated(output, *flags)
    compared = json.loads(printed("compare", output, foreign, *flags, "--json", "--output_dir", tmp_path))["models"]
    assert compared[0]["stopped"] == wanted["tuned"]["stopped"] and "kl" not in compared[1]
    Path(teacher).rename(moved := tmp_path / "moved")
    assert evaluated(output, *flags, "--teacher_model_name_or_path", moved) == wanted
    found = evaluated(output, *flags)
    assert found.keys() == {"base", "tuned"} and found["base"] == {k: v for k, v in wanted["base"].items() if k != "kl"}
    assert "kl" not in evaluated(output, "--generate=false")["tuned"]
