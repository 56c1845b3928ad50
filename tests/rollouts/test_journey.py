"""The whole job as users do it: SFT, GRPO, eval, the report and a merge; from a notebook; and from a TRL script."""

import html
import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel

import xlatune
from tests.evaluation.conftest import evaluated, printed, refusal
from tests.rollouts import job
from tests.support import images, miniatures, oracle, tiny
from tests.support.commands import Command
from tests.support.runs import column, facts
from xlatune import notebook

GAP = "sampling/sampling_logp_difference/mean"
REWARD = "def short(completion_ids, **_):\n    return [-len(ids) / 10 for ids in completion_ids]"


def test_sft_then_grpo_then_eval_and_a_merge(policy, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("rewards.py").write_text(REWARD)
    records = [{"question": f"Is {n} <b>odd</b>?", "answer": f"Let me see.\n#### {n % 2}"} for n in range(60)]
    shared = f"--dataset_name {tiny.write_jsonl(tmp_path / 'odd.jsonl', records)} --use_peft --eval_fraction 8"
    printed("sft", *f"{shared} --model_name_or_path {policy} --output_dir sft --max_steps 2 --max_length 128".split())
    own = "--adapter_name_or_path sft --reward_funcs rewards.py:short --max_completion_length 12 --learning_rate 1e-2"
    own += " --max_steps 8 --per_device_train_batch_size 16 --num_generations 4 --beta 0.01 --logging_steps 1"
    printed("grpo", *f"{shared} {own} --model_name_or_path {policy} --output_dir grpo".split())
    assert column("grpo", "kl")[0] == 0

    found = evaluated("grpo")
    assert found["tuned"]["reward"] == pytest.approx(column("grpo", "eval_reward")[-1])
    assert (found["tuned"]["examples"], found["tuned"]["answers"]) == (8, 32)  # so SFT has trained on none of them
    gain = found["tuned"]["difference"]["reward"]
    assert 0 < gain["low"] < found["tuned"]["reward"] - found["base"]["reward"] < gain["high"]

    page = html.unescape(raw := Path("grpo/report.html").read_text())
    assert "<b>odd" not in raw and all(word in page for word in ("Reward", "Entropy", "<b>odd</b>"))
    groups = facts("grpo")["sample_groups"]
    assert len(groups) > 3 and groups[0]["best"]["reward"] > groups[0]["worst"]["reward"]

    printed("export", "grpo", "--output_dir", "merged", "--merge")
    tokens = torch.arange(20)[None]
    wanted = PeftModel.from_pretrained(oracle.load(policy), "grpo")(tokens).logits
    assert torch.allclose(oracle.load("merged")(tokens).logits, wanted, atol=1e-3)

    asked = [xlatune.generate(model, records[:3], max_new_tokens=4) for model in ("grpo", "merged")]
    assert asked[0] == asked[1]

    monkeypatch.setenv("XLATUNE_CACHE", str(tmp_path / "elsewhere"))
    Path("rewards.py").write_text(f"open('has run', 'w').close()\n{REWARD}")
    assert "is code that no run on this machine has used" in refusal(capsys, "eval", "grpo")
    assert not Path("has run").exists()


@pytest.mark.slow
def test_a_notebooks_cell_defines_the_reward(grpo, cpu):
    cell = {"__name__": "__main__"}
    exec(f"import re\nSCALE = 7\n{REWARD.replace('10', 'SCALE')}", cell)
    settings = grpo(reward_funcs=[cell["short"]], eval_fraction=4, backend="cpu")
    objective = settings.pop("objective")
    result = notebook.train(settings, objective)
    assert job.column(result.output_dir, "reward") == [
        -len(i) / 7 for i in job.column(result.output_dir, "completion_ids")
    ]
    with pytest.raises(xlatune.UserError, match="was given in Python"):
        notebook.evaluate(result.output_dir)
    found = notebook.evaluate(result.output_dir, reward_funcs=[cell["short"]])
    assert found["tuned"]["reward"] == pytest.approx(result.log_history[-1]["eval_reward"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_a_trl_script_gives_the_commands_run(name, grpo, cpu, policy, tmp_path):
    import trl
    from datasets import Dataset

    shared = {"num_generations": 4, "max_completion_length": 12, "learning_rate": 3e-4, "max_steps": 3, "beta": 0.04}
    shared |= {"per_device_train_batch_size": 16, "logging_steps": 1, "use_vllm": True, "reward_weights": [1.0, 0.5]}
    assert getattr(xlatune, f"{name}Config")("unused", **shared).reward_weights  # before the trainer has the rewards
    args = getattr(trl, f"{name}Config")(str(tmp_path), bf16=False, use_cpu=True, **shared)
    rewards, prompts = [job.checksum, job.brevity], Dataset.from_list(job.records(48))
    held_out, adapter = job.records(4, seed=1), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    trainer = getattr(xlatune, f"{name}Trainer")(policy, rewards, args, prompts, held_out, peft_config=adapter)
    before = trainer.evaluate()["eval_reward"]
    trainer.train()
    output = cpu(1).train(grpo(objective=name.lower(), use_peft=True, lora_r=16, lora_alpha=32, **shared))
    for key in ("reward", "grad_norm"):
        assert [line[key] for line in trainer.state.log_history if key in line] == pytest.approx(column(output, key))
    assert trainer.evaluate()["eval_reward"] != before and isinstance(trainer.model, PeftModel)


def test_eval_leaves_out_the_prompts_that_were_trained_on(grpo, cpu, tmp_path):
    mixed = tiny.write_jsonl(tmp_path / "mixed.jsonl", [*job.records(48)[:3], *job.records(1, seed=9)])
    output = cpu(1).train(grpo(eval_dataset_name=mixed, max_steps=1))
    for flags in ((), ("--eval_dataset_name", mixed)):
        tuned = evaluated(output, *flags)["tuned"]
        assert (tuned["examples"], tuned["seen_in_training"]) == (1, 3)


@pytest.mark.slow
def test_the_best_step_has_the_highest_held_out_reward(grpo, cpu):
    def peaking(completion_ids, trainer_state, **_):
        return [len(ids) / 100 + (trainer_state.global_step == 2) for ids in completion_ids]

    own = {"eval_fraction": 4, "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    output = cpu(1).train(grpo(reward_funcs=[peaking], **own))
    assert facts(output)["exported_step"] == 2 and column(output, "step")[-1] == 3


@pytest.mark.slow(but=["cpu-qwen3.5-moe"])
@pytest.mark.parametrize("name", miniatures.NAMES)
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_each_family_samples_as_it_trains(backend, name, grpo, miniature, request):
    devices, own = 1 if backend == "cpu" else 4, {"use_peft": True, "learning_rate": 1e-2, "max_steps": 2, "beta": 0.1}
    output = request.getfixturevalue(backend)(devices).train(grpo(devices, model_name_or_path=miniature(name), **own))
    assert max(column(output, GAP)) < 1e-4 < column(output, "kl")[1] and min(column(output, "grad_norm")) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "qwen3-vl"])
def test_prompts_may_hold_images(name, grpo, cpu, miniature, tmp_path):
    def parity(completion_ids, **_):
        return [ids[0] % 2 for ids in completion_ids]

    own = {"dataset_name": images.chats(tmp_path)[0], "reward_funcs": [parity], "use_peft": True, "num_iterations": 2}
    output = cpu(1).train(grpo(model_name_or_path=miniature(name), **own))
    assert max(column(output, GAP)) < 1e-4 and min(column(output, "grad_norm")) > 0


@pytest.mark.slow
def test_plan_counts_the_cache(policy):
    """Keys and values of 2 layers with 2 heads of 16, in bf16."""

    def plan(answers):
        words = f"plan --objective grpo --tpu v5e-8 --compile false --json --generation_batch_size {answers}".split()
        command = Command({"model_name_or_path": policy}, ("xlatune", *words))
        assert command.finish() == 0
        return json.loads(command.output.splitlines()[-1])

    assert plan(128)["generation"]["cache_gib"] == pytest.approx(2 * 2 * 2 * 16 * 2 * 1024 * 128 / 8 / 2**30, rel=0.1)
