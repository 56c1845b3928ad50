"""The torchtpu backend on its CPU stand-in, with Colab's versions."""

import json
from pathlib import Path

import pandas
import pytest

from tests.classification import job as labelled
from tests.distillation.conftest import distill, teacher  # noqa: F401
from tests.generation.test_on_device import assert_as_transformers
from tests.model.test_published_families import as_trained
from tests.objectives import test_preference
from tests.objectives.test_preference import case  # noqa: F401
from tests.rollouts import job
from tests.support import images, notebooks, oracle, runs, tiny
from tests.support.children import train_until

# QLoRA goes first, since only in a new process is its barrier traced before it has run.
CASES = {"qlora": {"use_peft": True, "load_in_4bit": True, "gradient_accumulation_steps": 2}} | runs.METHODS
QUICK = ["qlora", "resumed"]
LONG = {"data": "long", "max_length": 272, "per_device_train_batch_size": 4, "max_steps": 3, "warmup_steps": 0}
# The CPU plugin has no ragged dot, so the check of grouped_mm fails here as it might on a chip.
FAMILIES = {"qwen3.5-moe": {"load_in_4bit": True}, "gpt-oss": {"experts_kernel": "grouped_mm"}}


@pytest.fixture(scope="module")
def watched(colab, settings, xla, miniature, tmp_path_factory, pytestconfig):
    """name -> (settings, what was seen). One process trains them all."""
    model = tiny.model(tmp_path_factory.mktemp("three"), num_hidden_layers=3, intermediate_size=320)
    shared = {"model_name_or_path": model, "max_steps": 7, "warmup_steps": 2}  # crosses an epoch's edge
    cases = CASES | {
        "resumed": CASES["lora"],
        "kept": {"gradient_checkpointing": False, "max_steps": 1, "warmup_steps": 0},
    }
    for name, changes in FAMILIES.items():
        cases[name] = CASES["lora"] | LONG | {"model_name_or_path": miniature(name), **changes}
    cases["dropout"] = CASES["lora"] | {"lora_dropout": 0.3, "dtype": "bfloat16", "max_steps": 4}
    if pytestconfig.getoption("tier") == "quick":
        cases = {name: cases[name] for name in QUICK}
    given = {name: settings(**shared | changes, backend="torchtpu") for name, changes in cases.items()}
    xla(4).call(train_until, xla(4).settings(given["resumed"] | {"per_device_train_batch_size": 2}), 3)
    seen = json.loads(
        colab.run(Path(__file__).with_name("watched.py"), json.dumps(list(given.values()))).splitlines()[-1]
    )
    return dict(zip(given, zip(given.values(), seen, strict=True), strict=True))


@pytest.mark.parametrize("name", [*CASES, "resumed"])
@pytest.mark.slow(but=QUICK)
def test_the_curve_is_the_cpu_backends_and_nothing_compiles_after_the_second_step(watched, cpu, tmp_path, name):
    given, seen = watched[name]
    expected = runs.column(cpu(1).train(given | {"output_dir": str(tmp_path)}))
    assert runs.column(given["output_dir"]) == pytest.approx(expected, abs=1e-3)
    assert len(seen["compilations"]) == (4 if name == "resumed" else 7)
    assert len(set(seen["compilations"][1:])) == 1
    assert seen["graphs"] == 2  # one for the check, and one for all three layers
    assert runs.facts(given["output_dir"])["backend"] == "torchtpu"


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow
def test_sparse_experts_packed_hybrids_and_sinks_give_the_cpu_backends_curve(watched, cpu, tmp_path, name):
    given, seen = watched[name]
    expected = cpu(1).train(given | {"output_dir": str(tmp_path), "experts_kernel": "auto"})
    for column in ("loss", "grad_norm"):
        assert runs.column(given["output_dir"], column) == pytest.approx(runs.column(expected, column), rel=1e-3)
    facts = runs.facts(given["output_dir"])
    assert facts["compiled_layers"]
    assert (facts["path"]["why_unpacked"], facts["attention_kernel"], facts["experts_kernel"]) == (
        None,
        "plain" if name == "gpt-oss" else "sdpa",
        "plain",
    )
    assert len(set(seen["compilations"][1:])) == 1


@pytest.mark.slow
def test_folds_of_a_4bit_classifier_give_the_cpu_backends_predictions(colab, cpu, settings, tmp_path):
    own = {"dataset_name": tiny.write_jsonl(tmp_path / "data.jsonl", labelled.records(36)), "folds": 2}
    own |= {"use_peft": True, "load_in_4bit": True, "learning_rate": 1e-2, "adam_epsilon": 1e-5}
    (tmp_path / "run.json").write_text(json.dumps(given := settings(backend="torchtpu", **own)))
    colab.run("-m", "xlatune.classify", tmp_path / "run.json")
    folders = given["output_dir"], cpu(1).train(settings(objective="classify", **own))
    found, wanted = (pandas.read_csv(f"{folder}/out_of_fold.csv").filter(like="probability") for folder in folders)
    pandas.testing.assert_frame_equal(found, wanted, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("lmbda", [0, 0.5])
def test_distillation_gives_the_cpu_backends_curve(colab, cpu, distill, tmp_path, lmbda):  # noqa: F811
    given, wanted = (distill(lmbda=lmbda, beta=0.5, use_peft=True) for _ in range(2))
    (tmp_path / "run.json").write_text(json.dumps({k: v for k, v in given.items() if k != "objective"}))
    colab.run("-m", "xlatune.distill", tmp_path / "run.json", "--backend", "torchtpu")
    assert runs.column(given["output_dir"]) == pytest.approx(runs.column(cpu(1).train(wanted)), abs=1e-4)


@pytest.mark.slow
def test_deferred_work_is_not_cut_behind_the_steps_back(watched):
    """Such a cut races with the step, which then compiles a new program now and then."""
    assert watched["dropout"][1]["compiled_unasked"] == 0


@pytest.mark.slow
def test_activation_checkpointing_survives_compilation(watched):
    """The MLP is 320 wide, and the hidden state 128."""
    assert (watched["full"][1]["widest_kept"], watched["kept"][1]["widest_kept"]) == (128, 320)


@pytest.mark.slow
def test_dropout_in_bf16_trains_and_does_not_recompile(watched):
    given, seen = watched["dropout"]
    losses, exact = runs.column(given["output_dir"]), runs.column(watched["lora"][0]["output_dir"])
    assert losses[:3] == pytest.approx(exact[:3], abs=0.1)
    assert losses[-1] < losses[0]
    assert len(set(seen["compilations"][1:])) == 1


@pytest.mark.slow
def test_the_notebook_trains_saves_and_reloads_and_leaves_torch_alone(colab, chat_files, tiny_model, tmp_path):
    path, held_out = chat_files["held_out"]
    output, merged = tmp_path / "run", tmp_path / "merged"
    given = {"SOURCE": str(colab.source), "MODEL": tiny_model, "DATA": chat_files["many"][0], "BACKEND": "torchtpu"}
    given["SETTINGS"] = {"max_length": 128, "max_steps": 4, "learning_rate": 1e-3, "eval_dataset_name": path}
    opened = "colab-tpu", colab.python, colab.variables, tmp_path
    with notebooks.attempt(*opened, OUTPUT=str(output), EXPORT=str(merged), **given) as attempt:
        attempt.run_all()
    assert colab.versions() == colab.pins
    assert runs.facts(output)["backend"] == "torchtpu"
    assert runs.column(output, "eval_loss") == pytest.approx([oracle.saved_loss(merged, None, held_out)], abs=1e-3)
    assert "mean_token_accuracy" in attempt.said("evaluate") and "Backend torchtpu" in attempt.said("evaluate")
    scores = json.loads((output / "evaluation.json").read_text())
    assert scores["tuned"]["loss"] == pytest.approx(runs.column(output, "eval_loss")[0], abs=1e-4)
    assert scores["tuned"]["answers"] == 16 and scores["base"]["loss"] > scores["tuned"]["loss"]


@pytest.mark.slow
def test_sft_then_grpo(colab, tiny_model, tmp_path):
    given = {"SOURCE": str(colab.source), "OUTPUT": str(tmp_path / "run"), "EXPORT": str(tmp_path / "adapter")}
    given |= job.for_a_notebook(tiny_model, tmp_path) | {"BACKEND": "torchtpu"}
    with notebooks.attempt("colab-grpo", colab.python, colab.variables, tmp_path, **given) as attempt:
        attempt.run_all(skip=["doctor"])
    job.assert_learned_in_a_notebook(tmp_path / "run", tmp_path / "adapter", "torchtpu")


@pytest.mark.slow(but=["gemma3-True", "qwen3.5-moe-False"])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["gemma3", "qwen3.5-moe"])
def test_it_answers_as_transformers_does_and_other_prompts_compile_nothing(colab, miniature, name, compiled):
    given = {"model_name_or_path": miniature(name), "backend": "torchtpu", "torch_compile": compiled}
    program = (
        f"import sys; sys.path.append({str(colab.source)!r}); import json\n"
        "from tests.generation import inside\n"
        "others = inside.calls()[1]._replace(prompts=inside.prompts((200, 9, 9, 77), seed=2) * 2)\n"
        f"print(json.dumps(inside.answers({given!r}, *inside.calls(), others)))"
    )
    found = json.loads(colab.run("-c", program).splitlines()[-1])
    assert_as_transformers(found, as_trained(miniature(name), name))
    assert found["compiled_layers"] == found["compiled_decoding"] == compiled
    assert 0 < found["after_each"][1] == found["after_each"][2]


@pytest.mark.slow
def test_a_wrong_gradient_in_compiled_layers_is_caught_and_the_run_ends_right(colab, settings, chat_files):
    given = settings(data="few", backend="torchtpu", check_step=True, use_peft=True, adam_epsilon=1e-5)
    program = f"import sys; sys.path.append({str(colab.source)!r}); from tests.training import faults\n"
    said = colab.run("-c", program + f"print(faults.train_with('compiled layers', {given!r}))")
    assert "Going on with torch_compile=False" in said and not runs.facts(given["output_dir"])["compiled_layers"]
    runs.assert_matches_oracle(given["output_dir"], oracle.train(given, chat_files["few"][1]), 1e-3)


@pytest.mark.slow
def test_a_compiled_gradient_is_still_wrong_after_where_on_a_view(colab):
    """Once this fails, `Recurrence` needs no copy of its chunks."""
    errors = json.loads(colab.run(Path(__file__).with_name("strides.py")).splitlines()[-1])
    assert errors["view"] > 0.1 and errors["copy"] < 1e-5


@pytest.mark.slow
def test_images_give_the_cpu_backends_curve(colab, cpu, settings, miniature, tmp_path):
    images.assert_trains_as_here(
        colab,
        cpu,
        settings,
        miniature,
        tmp_path,
        ["qwen3-vl"],
        backend="torchtpu",
    )


@pytest.mark.slow
def test_preference_losses_and_gradients_are_their_definitions(colab, case, tmp_path):  # noqa: F811
    losses = test_preference.ALL, {"loss_type": ["kto"]}
    flatter = {"ref_model_name_or_path": tiny.model(tmp_path, initializer_range=0.2)}
    given = [case(loss, backend="torchtpu", **changes) for loss, changes in zip(losses, ({}, flatter), strict=True)]
    program = "import json, sys, xlatune; [xlatune.train(xlatune.DPOConfig(**one)) for one in json.loads(sys.argv[1])]"
    colab.run("-c", program, json.dumps([{k: v for k, v in one.items() if k != "objective"} for one in given]))
    for one, loss in zip(given, losses, strict=True):
        wanted = test_preference.expected(one, loss, one.get("ref_model_name_or_path"))
        test_preference.assert_matches(one["output_dir"], wanted)


@pytest.mark.slow
def test_the_notebook_runs_on_the_example_with_the_steps_that_it_announces(colab, tiny_model, tmp_path):
    given = {"SOURCE": str(colab.source), "MODEL": tiny_model, "BACKEND": "torchtpu", "SETTINGS": {}}
    opened = "colab-tpu", colab.python, colab.variables, tmp_path
    with notebooks.attempt(*opened, OUTPUT=str(tmp_path / "run"), **given) as attempt:
        attempt.run_all(stop=attempt.index("train") + 1, skip=["doctor"])
    assert "It fits on" in attempt.said("plan")
    assert runs.facts(tmp_path / "run")["step"] == attempt.announced_steps() > 1


def test_a_plan_is_for_the_backend_that_is_installed(colab, tiny_model):
    words = f"-m xlatune plan --model_name_or_path {tiny_model} --tpu v5e-1 --compile false --json"
    found = json.loads(colab.run(*words.split()).splitlines()[-1])  # torch_tpu prints that libtpu is missing
    assert (found["fits"], found["attention_kernel"]) == (True, "sdpa")
