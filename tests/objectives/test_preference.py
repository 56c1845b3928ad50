"""Each preference loss and its gradients, against its definition on one pair at a time."""

import math
from os.path import commonprefix
from unittest.mock import patch

import pytest
from transformers import AutoTokenizer

from tests.plan.test_plan import plan
from tests.support import any_model, oracle, preferences, runs, tiny
from tests.support.children import train
from xlatune.model import forward

PAIRS, LABELLED = preferences.pairs(9), preferences.labelled(12)
EXACT = {"objective": "dpo", "adam_epsilon": 1e-3, "weight_decay": 0.1, "learning_rate": 2e-3, "max_length": 192}
LOSSES = {
    "sigmoid": {"label_smoothing": 0.2},
    "robust": {"label_smoothing": 0.1},
    "ipo": {},
    "hinge": {"beta": 0.3},
    "apo_zero": {},
    "apo_down": {},
    "orpo": {"beta": 0.5},
    "simpo": {"beta": 2.0, "simpo_gamma": 1.0},
    "sft": {},
    "kto": {"desirable_weight": 0.7, "undesirable_weight": 1.5},
    "apo_zero_unpaired": {},
}
# The gradient of a sum with unlike weights shows a fault in any term.
ALL = {"loss_type": list(LOSSES)[:9], "loss_weights": [1, 0.5, 0.02, 0.7, 2, 3, 0.3, 0.9, 0.2], "label_smoothing": 0.1}


@pytest.fixture(scope="module")
def case(settings, tmp_path_factory):
    """case(loss, devices) gives a run's settings, in which every step takes all the data."""
    folder = tmp_path_factory.mktemp("preferences")
    paths = [tiny.write_jsonl(folder / name, records) for name, records in (("a.jsonl", PAIRS), ("b.jsonl", LABELLED))]

    def make(loss, devices=1, **changes):
        is_labelled = loss["loss_type"][0] in ("kto", "apo_zero_unpaired")
        return settings(devices, dataset_name=paths[is_labelled], **EXACT | loss | changes)

    return make


def expected(given, loss, reference=None, **adapter):
    """The oracle's run, and its metrics at each step."""
    base, is_labelled, seen = given["model_name_or_path"], given["dataset_name"].endswith("b.jsonl"), []
    records, measure = (LABELLED, preferences.of_labelled) if is_labelled else (PAIRS, preferences.of_pairs)
    reference = oracle.load(reference or base)

    def loss_of(model, examples, **_):
        value, metrics = measure(model.eval(), reference, base, records, **loss)
        seen.append(metrics)
        return value

    plain = {name: value for name, value in given.items() if name not in (*loss, "objective", "ref_model_name_or_path")}
    return oracle.train(plain, tiny.chats(1), loss_of=loss_of, **adapter), seen


def assert_matches(output, wanted):
    run, metrics = wanted
    runs.assert_matches_oracle(output, run, 5e-4)
    for line, own in zip(runs.lines(output), metrics, strict=True):
        assert {name: line[name] for name in own} == pytest.approx(own, abs=1e-3)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.slow(but=["sigmoid", "kto"])
def test_each_loss_on_two_processes(case, cpu, name):
    loss = {"loss_type": [name], **LOSSES[name]}
    given = case(loss, 2, gradient_accumulation_steps=2)
    run, metrics = expected(given, loss)
    if name in ("orpo", "simpo", "sft"):  # their rewards are not relative to a reference
        metrics = [{key: own[key] for key in own if key.startswith("logps")} for own in metrics]
    assert_matches(cpu(2).train(given), (run, metrics))
    assert runs.facts(given["output_dir"])["objective"] == "dpo"


@pytest.mark.slow(but=["pairs"])
@pytest.mark.parametrize(
    ("loss", "changes"),
    [
        (ALL, {"mesh": "fsdp=2,context=2", "per_device_train_batch_size": 4}),
        ({"loss_type": ["kto"]}, {"gradient_accumulation_steps": 2, "use_peft": True}),
    ],
    ids=["pairs", "kto"],
)
def test_every_loss_on_sharded_xla(case, xla, tmp_path, loss, changes):
    given = case(loss, 4, **changes)
    if loss is not ALL:  # so that the KL term is above 0
        flatter = tiny.model(tmp_path, initializer_range=0.2)
        given["ref_model_name_or_path"] = flatter
    running = xla(4).submit(train, xla(4).settings(given))
    wanted = expected(given, loss, given.get("ref_model_name_or_path"))
    assert_matches(output := running.result().output_dir, wanted)
    assert runs.facts(output)["cpu_fallbacks"] == 0 and runs.pieces(output, "embed_tokens") <= {4}
    assert loss is ALL or min(runs.column(output, "kl")) > 1


@pytest.mark.parametrize("changes", [{"use_peft": True, "lora_dropout": 0.3}, {"use_peft": True, "load_in_4bit": True}])
def test_dpo_starts_at_ln_2_and_learns(case, changes):
    output = train(case({"loss_type": ["sigmoid"]}, backend="cpu", **changes)).output_dir
    assert runs.column(output)[0] == pytest.approx(math.log(2), abs=1e-5) and runs.column(output)[-1] < 0.6
    assert runs.column(output, "rewards/accuracies")[::2] == [0, 1]


@pytest.mark.parametrize(
    ("changes", "shares"),
    [
        ({"gradient_checkpointing": True}, True),
        ({"use_peft": True, "lora_dropout": 0.3, "disable_dropout": False}, False),
        ({"neftune_noise_alpha": 5.0}, False),
    ],
    ids=["plain", "dropout", "neftune"],
)
def test_a_shared_prefix_is_computed_once_unless_its_copies_draw_noise(case, tiny_model, changes, shares):
    loss, words = {"loss_type": ["sigmoid"]}, AutoTokenizer.from_pretrained(tiny_model)
    sides = sorted(
        sum(preferences.tokens_of(words, pair["prompt"], pair[side]), [])
        for pair in PAIRS
        for side in ("chosen", "rejected")
    )
    everything = sum(map(len, sides))
    distinct = everything - sum(len(commonprefix(two)) for two in zip(sides, sides[1:], strict=False))
    given = case(loss, backend="cpu", max_steps=2, **changes)
    with patch.object(forward, "plain_arguments", wraps=forward.plain_arguments) as called:
        output = train(given).output_dir
    reference, *steps = (call.args[1].numel() for call in called.call_args_list[-3:])
    assert reference == distinct < 0.7 * everything and steps == [distinct if shares else everything] * 2
    if shares:
        assert_matches(output, expected(given, loss))


def test_a_model_that_cannot_be_packed_gets_each_side_by_itself(case, cpu, xla, tmp_path):
    loss, base = {"loss_type": ["sigmoid", "sft"]}, any_model.model(tmp_path, "bloom")
    shared = {"model_name_or_path": base, "max_steps": 2}
    running = xla(4).submit(train, xla(4).settings(case(loss, 4, per_device_train_batch_size=3, **shared)))
    output = cpu(2).train(given := case(loss, 2, per_device_train_batch_size=5, **shared))
    (losses, norms, _), _ = expected(given | {"weight_decay": 0.1}, loss)
    for folder in (output, running.result().output_dir):
        assert runs.facts(folder)["path"]["why_unpacked"]
        assert runs.column(folder) == pytest.approx(losses, abs=2e-3)
        assert runs.column(folder, "grad_norm")[0] == pytest.approx(norms[0], rel=1e-4)


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4"])
def test_a_published_model_starts_at_ln_2_but_for_its_routers_loss(case, miniature, name):
    changes = {"model_name_or_path": miniature(name), "max_steps": 1, "backend": "cpu", "use_peft": True}
    weights = [0, 0.5] if name.endswith("moe") else [None]
    losses = [
        runs.column(train(case({"loss_type": ["sigmoid"]}, router_aux_loss_coef=w, **changes)).output_dir)[0]
        for w in weights
    ]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4)
    if len(losses) == 2:  # near the count of experts that a token takes, when they are balanced
        assert 1.5 < (losses[1] - losses[0]) / 0.5 < 4


def test_a_plan_counts_both_sides_of_a_sequence(tiny_model):
    shared = {"model_name_or_path": tiny_model, "tpu": "v5e-8", "compile": False, "use_peft": True}
    pairs, texts = plan(objective="dpo", max_length=512, **shared), plan(max_length=1024, **shared)
    assert pairs["estimate"] == texts["estimate"]
