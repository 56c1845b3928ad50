"""What public recipes ask for: the alignment handbook's data, and settings that mean something else here."""

from dataclasses import replace

import pytest
import yaml

from tests.config.test_settings import FLAGS, NEEDED, parse
from tests.support import oracle, runs, tiny
from xlatune import SFTConfig, UserError
from xlatune.cli import main
from xlatune.data.build import DataRequest, build_data
from xlatune.data.tokenize import ModelLimits


@pytest.fixture
def recipe(tmp_path):
    def write(**settings):
        (tmp_path / "run.yaml").write_text(yaml.dump(settings, sort_keys=False))
        return str(tmp_path / "run.yaml")

    return write


def entry(name, split, **more):
    return {"id": name, "split": split, **more}


def test_a_recipe_of_2024_trains_on_each_sets_share_and_evaluates_on_all(recipe, tiny_model, tmp_path):
    parts = {
        f"{name}/{side}_sft": tiny.chats(4, seed)
        for seed, (name, side) in enumerate(zip("aabb", ("train", "test") * 2, strict=True))
    }
    for name, records in parts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", records)
    path = recipe(
        model_name_or_path=tiny_model,
        chat_template=tiny.tokenizer().chat_template,
        dataset_mixer={str(tmp_path / "a"): 1.0, str(tmp_path / "b"): 0.5, "unread": 0},
        dataset_splits=["train_sft", "test_sft"],
        preprocessing_num_workers=1,
        use_flash_attention_2=True,
        evaluation_strategy="epoch",
        per_device_train_batch_size=8,
        max_seq_length=128,
        output_dir=str(tmp_path / "run"),
    )
    assert main(["sft", path, "--backend=cpu", "--max_steps=1", "--learning_rate=0"]) == 0
    trained, tested = parts["a/train_sft"] + parts["b/train_sft"][:2], parts["a/test_sft"] + parts["b/test_sft"]
    for name, records in (("loss", trained), ("eval_loss", tested)):
        want = oracle.saved_loss(tiny_model, None, records)
        assert runs.column(tmp_path / "run", name) == [pytest.approx(want, abs=1e-4)]


@pytest.mark.parametrize(
    ("entries", "names", "fractions", "split"),
    [
        ([entry("a", "x", weight=0.25), entry("b", "x")], ["a", "b"], [0.25, 1], "x"),
        ([entry("a", "x", weight=0.25), entry("a", "y"), entry("a", "z", weight=0)], "a", None, "x[:25%]+y"),
        ([entry(name, part, config="default", weight=0.5) for name in "ab" for part in "xy"], "ab", [0.5] * 2, "x+y"),
    ],
)
def test_a_mixture_of_today(recipe, entries, names, fractions, split):
    config = parse(recipe(dataset_mixture={"datasets": entries, "test_split_size": 0.1, "seed": 3}), *FLAGS)
    assert (config.dataset_name, config.dataset_fractions) == (list(names), fractions)
    assert (config.dataset_train_split, config.dataset_config) == (split, None)
    assert (config.eval_fraction, config.data_seed) == (0.1, 3)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dataset_mixer": {"a": 2}}, "a in dataset_mixer is a share"),
        ({"dataset_mixer": {"a": 0}}, "takes nothing"),
        ({"dataset_mixer": {"a": 1}, "dataset_name": "b"}, "dataset_mixer and dataset_name"),
        ({"dataset_splits": ["dev"]}, "neither train nor test"),
        ({"dataset_configs": ["a", "b"]}, "must be the same"),
        ({"dataset_mixture": {"datasets": ["a"]}}, "each with an id"),
        ({"dataset_mixture": {"datasets": [entry("a", "x"), entry("b", "y")]}}, "the same config and splits"),
        ({"dataset_mixture": {"datasets": [entry("a", "x"), entry("a", "y", weight=0.125)]}}, "whole percentage"),
    ],
)
def test_data_that_cannot_be_read_so_is_refused(recipe, given, message):
    with pytest.raises(UserError, match=message):
        parse(recipe(**given), *FLAGS)


@pytest.mark.parametrize(
    ("given", "meant", "said"),
    [
        ({"optim": "paged_adamw_8bit"}, {}, "AdamW with float32 state"),
        ({"optim": "adamw_8bit"}, {}, "AdamW with float32 state"),
        ({"group_by_length": True}, {}, "does not group them"),
        ({"train_sampling_strategy": "group_by_length"}, {}, "does not group them"),
        ({"lr_scheduler_type": "constant", "warmup_ratio": 0.1}, {"lr_scheduler_type": "constant"}, "warmup_steps"),
        ({"save_steps": 0, "save_strategy": "steps"}, {"save_strategy": "no"}, ""),
        ({"save_steps": 0, "save_strategy": "epoch"}, {"save_strategy": "epoch"}, ""),
    ],
)
def test_what_means_something_else_here(recipe, capsys, given, meant, said):
    for build in (lambda: SFTConfig(**NEEDED, **given), lambda: parse(recipe(**given), *FLAGS)):
        assert build() == SFTConfig(**NEEDED, **meant)
        assert said in capsys.readouterr().err


def test_the_file_and_the_flags_are_refused_in_one_go(recipe, capsys):
    path = recipe(deepspeed="zero3.json", load_in_8bit=True, max_seq_length=8, max_length=9, optim="lion_8bit")
    assert main(["sft", "--sede", "1", path, *FLAGS, "--pakcing"]) == 2
    said = capsys.readouterr().err
    assert "6 things must change" in said
    assert all(word in said for word in ("deepspeed", "load_in_8bit", "max_seq_length", "lion_8bit", "sede", "pakcing"))


def test_python_names_every_cause_at_once():
    wrong = {"sede": 1, "pakcing": 1, "deepspeed": "x", "max_steps": 1.5, "optim": "sgd", "lora_r": 4, "use_dora": True}
    with pytest.raises(UserError, match="8 things must change") as raised:
        SFTConfig(**wrong)
    assert all(name in str(raised.value) for name in [*wrong, "output_dir"])


def test_a_hub_name_waits_for_the_trainers_upload_but_a_run_refuses_it():
    config = SFTConfig(**NEEDED, hub_model_id="me/model")
    with pytest.raises(UserError, match="hub_model_id would have no effect"):
        config.with_model()


def test_a_count_of_examples_is_held_out(recipe):
    def held_out(count):
        config = parse(recipe(dataset_mixture={"datasets": [{"id": "a"}], "test_split_size": count}), *FLAGS)
        request = DataRequest(replace(config, dataset_name=None), tiny.tokenizer(), ModelLimits(None, None, 384), 1)
        return len(build_data(request._replace(train_dataset=tiny.chats(30))).eval.examples)

    assert held_out(7) == 7
    for count, message in [(30, "and there are only 30"), (1, "share below 1"), (2.5, "share below 1")]:
        with pytest.raises(UserError, match=message):
            held_out(count)
