"""Reward models: against TRL's, and as GRPO's reward."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from torch.nn.functional import logsigmoid
from transformers import AutoTokenizer

import xlatune
from tests.classification import job
from tests.evaluation.conftest import evaluated, printed
from tests.rollouts.conftest import grpo, policy  # noqa: F401
from tests.support import oracle, preferences, runs, tiny
from tests.support.children import without_xla

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PAIRS = preferences.pairs(24)
TEXTS = [{name: " " + turns[-1]["content"] for name, turns in pair.items()} for pair in PAIRS]
WHOLE = [{side: pair["prompt"] + pair[side] for side in ("chosen", "rejected")} for pair in PAIRS]
SHARED = {"max_steps": 20, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 2e-4}
SHARED |= {"logging_steps": 1, "train_sampling_strategy": "sequential", "bf16": False, "use_cpu": True}
SHARED |= {"save_strategy": "no", "report_to": "none", "adam_epsilon": 1e-5}
CASES = [
    (PAIRS, {}),
    ([one | {"margin": n % 3 / 2} for n, one in enumerate(WHOLE)], {"center_rewards_coefficient": 0.1}),
    (TEXTS, {}),
]


def histories(trainer_of, base, folder):
    import trl
    from datasets import Dataset

    found = []
    for number, (records, changes) in enumerate(CASES):
        torch.manual_seed(0)
        torch.nn.init.normal_((model := job.classifier(base, 1)).score.weight, std=0.02)
        args = trl.RewardConfig(output_dir=f"{folder}/{trainer_of}-{number}", **SHARED | changes)
        trainer = {"trl": trl, "xlatune": xlatune}[trainer_of].RewardTrainer(
            model, args, None, Dataset.from_list(records)
        )
        trainer.train()
        found.append([line for line in trainer.state.log_history if "loss" in line])
    return found


@pytest.mark.slow
def test_twenty_steps_follow_trls(tiny_model, tmp_path):
    with without_xla() as pool:
        theirs, ours = (pool.submit(histories, name, tiny_model, str(tmp_path)).result() for name in ("trl", "xlatune"))
    for own, wanted in zip(ours, theirs, strict=True):
        assert len(own) == 20 and own[18]["loss"] < 0.9 * own[0]["loss"]  # on the same pairs
        for name in ("loss", "accuracy", "margin", "mean_reward"):
            assert [line[name] for line in own] == pytest.approx([line[name] for line in wanted], abs=1e-4), name


@pytest.mark.slow(but=["cpu-llama"])
@pytest.mark.parametrize("family", ["llama", "qwen3.5", "qwen3-moe"])
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_every_gradient_is_that_of_the_definition(backend, family, classify, tiny_model, miniature, request):
    base, devices = tiny_model if family == "llama" else miniature(family), 4 if backend == "xla" else 1
    rows, tokenizer = CASES[1][0][:12], AutoTokenizer.from_pretrained(base)

    def loss_of(model, rows, **_):
        sides = ([tokenizer.apply_chat_template(one[k], return_tensors="pt") for one in rows] for k in WHOLE[0])
        good, bad = (torch.cat([model(**one, use_cache=False).logits[0] for one in side]) for side in sides)
        margins = torch.tensor([one["margin"] for one in rows])
        return (-logsigmoid(good - bad - margins) + 0.1 * (good + bad) ** 2).mean()

    settings = classify(rows, devices, objective="reward", model_name_or_path=base, adam_epsilon=1e-4, **CASES[1][1])
    wanted = job.train(settings, job.classifier(base, 1), loss_of, rows)
    runs.assert_matches_oracle(request.getfixturevalue(backend)(devices).train(settings), wanted)


@pytest.fixture(scope="module")
def judge(classify, cpu, policy):  # noqa: F811
    own = {"model_name_or_path": policy, "use_peft": True, "max_steps": 8, "eval_fraction": 0.25}
    return cpu(1).train(classify(preferences.pairs(60), objective="reward", **own))


@torch.no_grad()
def rewards_of(judge, base, chats):
    model, tokenizer = job.load_result(judge, base), AutoTokenizer.from_pretrained(judge)
    return [model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item() for chat in chats]


def test_it_scores_pairs_and_single_answers_as_peft_does(judge, policy, monkeypatch):  # noqa: F811
    wanted = [rewards_of(judge, policy, [one[side] for one in WHOLE]) for side in ("chosen", "rejected")]
    found = xlatune.predict(judge, PAIRS, backend="cpu")
    for side, rewards in zip(("chosen", "rejected"), wanted, strict=True):
        assert [one[f"{side}_reward"] for one in found] == pytest.approx(rewards, abs=1e-4)
    forms = [{"messages": one["chosen"]} for one in WHOLE]
    for records in (forms, [{"prompt": one["prompt"], "completion": one["chosen"]} for one in PAIRS]):
        found = xlatune.predict(judge, records, backend="cpu")
        assert [one["prediction"] for one in found] == pytest.approx(wanted[0], abs=1e-4)
    result = evaluated(judge)
    assert result["tuned"]["accuracy"] == runs.column(judge, "eval_accuracy")[-1] > 0.7
    assert result["baselines"]["majority"]["accuracy"] == 0.5 < result["baselines"]["tfidf"]["accuracy"]
    card = job.run_card(judge, monkeypatch)
    assert [card["scores"].item()] == pytest.approx(rewards_of(judge, policy, [card["chat"]]), abs=1e-5)


def test_strings_are_scored_in_the_form_that_it_was_trained_on(judge, tmp_path):
    chats = [one for one in preferences.pairs(30, seed=4) if len(one["prompt"]) == 1]
    strings = [{name: turns[0]["content"] for name, turns in one.items()} for one in chats]
    found, wanted = (xlatune.predict(judge, records, backend="cpu") for records in (strings, chats))
    assert [one["chosen_reward"] for one in found] == [one["chosen_reward"] for one in wanted]
    files = (tiny.write_jsonl(tmp_path / f"{number}.jsonl", one) for number, one in enumerate((strings, chats)))
    found, wanted = (evaluated(judge, "--eval_dataset_name", name)["tuned"]["log_loss"] for name in files)
    assert found == wanted


def test_a_model_of_plain_text_is_given_no_conversation(classify, grpo, policy, cpu):  # noqa: F811
    plain = cpu(1).train(classify(TEXTS, objective="reward", model_name_or_path=policy, max_steps=1))
    with pytest.raises(xlatune.UserError, match="given as conversations, and the model was trained on plain text"):
        xlatune.predict(plain, PAIRS, backend="cpu")
    assert len(xlatune.predict(plain, PAIRS, backend="cpu", use_chat_template=True)) == len(PAIRS)
    with pytest.raises(xlatune.UserError, match="was trained on plain text"):
        cpu(1).train(grpo(reward_funcs=[plain], max_steps=1))


@pytest.mark.slow(but=["cpu"])
@pytest.mark.parametrize("case", ["cpu", "merged", "two processes", "xla", "no room"])
def test_grpo_takes_it_as_a_reward(case, judge, grpo, policy, cpu, xla, tmp_path, capsys):  # noqa: F811
    name, devices = judge, {"two processes": 2, "xla": 4}.get(case, 1)
    if case == "merged":
        printed("export", judge, "--output_dir", name := str(tmp_path / "merged"), "--merge")
    settings = grpo(devices, reward_funcs=[name], use_peft=True, max_steps=2, eval_fraction=0.1)
    with pytest.MonkeyPatch.context() as changed:
        if case == "no room":
            changed.setattr("xlatune.rollouts.source.Rollouts.beside_bytes", 2**50)
            settings["device_memory_gib"] = 16
        output = (xla if case == "xla" else cpu)(devices).train(settings)
    if devices == 1:
        assert ("scores on the host" if case == "no room" else "goes on the devices") in capsys.readouterr().err
    lines = [json.loads(line) for line in Path(output, "completions.jsonl").read_text().splitlines()]
    chats = [line["prompt"] + line["completion"] for line in lines]
    assert [line["reward"] for line in lines] == pytest.approx(rewards_of(judge, policy, chats), abs=1e-3)
    if case == "cpu":
        assert evaluated(output)["tuned"]["reward"] == pytest.approx(runs.column(output, "eval_reward")[-1], abs=1e-4)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_trl_script_gets_its_model_back_with_the_head(is_loaded, tiny_model, tmp_path):
    args = xlatune.RewardConfig(output_dir=str(tmp_path / "run"), max_steps=3, backend="cpu", learning_rate=1e-2)
    given = job.classifier(tiny_model, 1) if is_loaded else tiny_model
    trainer = xlatune.RewardTrainer(given, args, None, PAIRS, PAIRS[:4], peft_config=LoraConfig(r=4))
    trainer.train()
    trainer.save_model(saved := str(tmp_path / "saved"))
    chats, tokenizer = [one["chosen"] for one in WHOLE[:4]], AutoTokenizer.from_pretrained(saved)
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    wanted = rewards_of(saved, tiny_model, chats)
    assert trainer.model(**batch).logits[:, 0].tolist() == pytest.approx(wanted, abs=1e-4) and len({*wanted}) == 4
    margin = sum(wanted) / 4 - sum(rewards_of(saved, tiny_model, [one["rejected"] for one in WHOLE[:4]])) / 4
    assert trainer.evaluate()["eval_margin"] == pytest.approx(margin, abs=1e-4)
    with pytest.raises(xlatune.UserError, match="A reward model has one score"):
        xlatune.RewardTrainer(oracle.load(tiny_model), args, None, PAIRS)
