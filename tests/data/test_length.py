"""max_length unset, and None."""

import itertools
import re
import shutil
from pathlib import Path

import pytest

from tests.support import oracle, runs, tiny
from tests.support.children import train, train_until
from xlatune import SFTConfig, UserError
from xlatune.cli import main
from xlatune.config.parsing import SettingsParser, build_config
from xlatune.data.build import DataRequest, build_data
from xlatune.data.tokenize import ModelLimits
from xlatune.distributed.mesh import Mesh
from xlatune.plan.planning import plan
from xlatune.plan.target import Target
from xlatune.training.inputs import RunInputs
from xlatune.training.launch import launch
from xlatune.training.setup import Placement, set_up

TABLE, ROTARY = ModelLimits(None, 200, 384), ModelLimits(None, None, 384, context=200)
UNLIMITED = ModelLimits(None, None, 384)


@pytest.fixture
def prepared(config):
    words = tiny.tokenizer()
    return lambda records, limits=UNLIMITED, devices=1, **settings: build_data(
        DataRequest(config(max_length=None, **settings), words, limits, devices, records)
    )


@pytest.mark.parametrize(
    ("longest", "limits", "settings", "length"),
    [
        (128, UNLIMITED, {}, 128),
        (129, UNLIMITED, {"devices": 8, "mesh": "context=4"}, 256),
        (129, UNLIMITED, {"mesh": "context=3"}, 384),
        (1025, UNLIMITED, {}, 1536),
        (190, TABLE, {}, 200),
        (190, ROTARY, {"mesh": "context=16"}, 192),
        (300, ROTARY, {}, 384),
    ],
)
def test_the_length_holds_the_longest_example(prepared, capsys, longest, limits, settings, length):
    data = prepared(tiny.tokenised([9, longest]), limits, **settings)
    assert (data.train.length, data.train.tokens.sum()) == (length, 9 + longest)
    said = capsys.readouterr().err
    assert f"sequence length is {length:,}: the longest example has {longest:,} tokens" in said
    assert ("made for 200 positions" in said) == (longest == 300)


def chats(*lengths):
    return [{"question": f"owl {number}", "answer": " cat" * length} for number, length in enumerate(lengths)]


@pytest.mark.parametrize(
    ("records", "settings", "length", "ends"),
    [
        (chats(3, 1100), {}, 1536, [True, True]),
        (chats(3, 900), {}, 1024, [True, True]),
        (chats(3, 1100), {"max_length": 1024}, 1024, [True, False]),
        (chats(3, 1100), {"overlong_examples": "drop"}, 1024, [True]),
        ([{"text": " cat" * 1100}], {}, 1024, [False, True]),
        ([{"question": "q", "chosen": " cat" * 1100, "rejected": "owl"}], {"objective": "dpo"}, 3072, [True, True]),
    ],
)
def test_unset_it_holds_every_example_whole(inspect, tmp_path, records, settings, length, ends):
    model = tiny.model(tmp_path, max_position_embeddings=2048, hidden_size=8, intermediate_size=8)
    shown = inspect(tiny.write_jsonl(tmp_path / "a.jsonl", records), model=model, **settings)
    sides = [side for one in shown for side in (one.values() if "chosen" in one else [one])]
    assert [tiny.END in side["trained"][-1] for side in sides] == ends and f"sequences of {length}," in inspect.said


def test_unset_it_stops_where_the_examples_cannot_fit(inspect, settings, tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", chats(3, 1100, 4, 1200))
    with pytest.raises(UserError, match=r"2 record.*line 4 has 1,2\d\d; .*line 2 has.*\nSet max_length=1024 .*=drop"):
        inspect(path)
    given = settings(backend="cpu", dataset_name=path, device_memory_gib=0.001)
    given |= {"model_name_or_path": tiny.model(tmp_path / "model", max_position_embeddings=2048)}
    del given["max_length"]
    with pytest.raises(UserError, match="Sequences of 1,536 tokens take .*line 4 has.*Set max_length=1024"):
        train(given)


def test_unset_it_is_kept_by_a_resumed_run_and_gives_the_oracles_curve(settings, tmp_path):
    records = tiny.tokenised([1100, 30])
    given = settings(backend="cpu", dataset_name=tiny.write_jsonl(tmp_path / "a.jsonl", records), max_steps=2)
    given |= {"model_name_or_path": tiny.model(tmp_path / "model", max_position_embeddings=2048)}
    del given["max_length"]
    output = train_until(given, 1)
    with pytest.raises(UserError, match="max_length was 1536 and is now 1024"):
        train(given | {"max_length": 1024})
    train(given)
    assert runs.column(output) == pytest.approx(oracle.train(given | {"max_length": 1536}, records)[0], abs=1e-4)


def test_a_small_sheet_is_told_of_settings_that_give_it_enough_steps(tiny_model, tmp_path, capsys):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", chats(*[3] * 50))
    words = [f"--model_name_or_path={tiny_model}", f"--dataset_name={path}", "--backend=cpu"]
    assert main(["sft", *words, f"--output_dir={tmp_path / 'run'}"]) == 0
    flags, steps = re.search(
        r"has 3 step\(s\) in all.* With (.*) it would have (\d+)", capsys.readouterr().err
    ).groups()
    assert main(["inspect", *words, *flags.split()]) == 0
    assert f"{steps} in all" in (said := capsys.readouterr().out) and int(steps) >= 30 and "little" not in said


def test_only_text_may_be_longer_than_a_table_of_positions(prepared):
    text = " ".join(["owl"] * 500)
    data = prepared([{"text": text}], TABLE)
    assert (data.train.length, data.train.trained_tokens.sum()) == (200, len(tiny.tokenizer().encode(text)))
    with pytest.raises(UserError, match="row 1 has 201.\nSet max_length=200"):
        prepared(tiny.tokenised([201]), TABLE)


def test_no_example_of_an_endless_stream_is_cut(prepared):
    """The first stage of 500 records asks for longer sequences, so more are read, and one of those is longer still."""
    lengths = itertools.chain([1100], [9] * 600, [1600], itertools.repeat(9))
    stream = (tiny.tokenised([length])[0] for length in lengths)
    data = prepared(stream, max_steps=1, per_device_train_batch_size=5, dataset_num_proc=1)
    assert (data.train.length, data.train.examples.table["length"].max()) == (2048, 1600)


def test_a_run_cuts_nothing_and_keeps_its_length_when_resumed(settings, chat_files, tiny_model, tmp_path):
    path, records = chat_files["long"]
    longer = tiny.tokenised([300, 20], seed=5)
    other = tiny.write_jsonl(tmp_path / "longer.jsonl", longer)
    given = settings(backend="cpu", dataset_name=path, max_length=None, max_steps=2)
    output = train_until(given, 1)
    with pytest.raises(UserError, match="longer.jsonl, line 1 has 300.\nSet max_length=256 to cut them"):
        train(given | {"eval_dataset_name": other})
    assert train(
        given | {"eval_dataset_name": other, "max_length": 256, "output_dir": shutil.copytree(output, tmp_path / "cut")}
    ).finished
    train(given)
    assert runs.column(output) == pytest.approx(oracle.train(given, records)[0], abs=1e-4)
    assert (runs.facts(output)["settings"]["max_length"], runs.facts(output)["reading"]["length"]) == (None, 256)
    assert "of 256 tokens" in Path(output, "README.md").read_text()

    alone = launch(SFTConfig(**given), RunInputs(None, longer, only_evaluates=True, trained=output))
    expected = oracle.mean_loss(oracle.load(output), list(oracle.labelled(output, longer))).item()
    assert alone.eval_loss == pytest.approx(expected, abs=1e-4)


def test_rotary_scaling_is_kept_where_the_data_reaches_it(config, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    folder = tiny.model(tmp_path, max_position_embeddings=128, rope_parameters=rope)
    for longest, kind in [(100, "default"), (200, "dynamic")]:
        given = config(model_name_or_path=folder, max_length=None)
        setup = set_up(given, Placement(Mesh(1, 1)), RunInputs(tiny.tokenised([longest])))
        assert setup.meta_model.base.model.rotary_emb.rope_type == kind


def test_inspect_and_plan_take_it(tiny_model, chat_files, tmp_path, capsys):
    (tmp_path / "run.yaml").write_text(f"model_name_or_path: {tiny_model}\nmax_length: null\n")
    flags = [str(tmp_path / "run.yaml"), "--dataset_name", chat_files["long"][0]]
    assert main(["inspect", *flags]) == 0
    assert "over 256 0" in " ".join(capsys.readouterr().out.split())
    plans = [
        plan(
            build_config(SettingsParser("", "").read([*flags, *more, "--output_dir=o"])),
            Target.named("v5e-4"),
            None,
            False,
        )
        for more in ([], ["--max_length=256"], ["--max_length=384"])
    ]
    assert plans[0] == plans[1] != plans[2]
    with pytest.raises(UserError, match="Set dataset_name or max_length"):
        plan(SFTConfig("o", model_name_or_path=tiny_model, max_length=None), Target.named("v5e-4"), None, False)
