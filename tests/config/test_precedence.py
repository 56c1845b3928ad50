"""No setting loses in silence: it is followed, overridden by a later layer, refused or answered."""

import dataclasses
import itertools
import json
import random
import time

import pytest
import trl
import yaml
from peft import LoraConfig
from transformers import BitsAndBytesConfig, TrainingArguments

from tests.config.test_settings import FLAGS, NEEDED, parse
from tests.support import tiny
from xlatune import SFTConfig, SFTTrainer, UserError
from xlatune.config.parsing import SettingsParser, read_yaml

MIXTURE = [{"path": "a", "name": "en", "split": "train_sft"}]
CONFLICTS = [
    ({"use_cpu": True}, {"backend": "cuda"}),
    ({"use_cpu": True}, {"fsdp_config": {"xla": True}}),
    ({"fsdp_config": {"xla": True}}, {"backend": "cuda"}),
    ({"fsdp_config": {"xla": True, "xla_fsdp_v2": True}}, {"batch_is_global": False}),
    ({"fsdp_config": {"xla_fsdp_grad_ckpt": True}}, {"gradient_checkpointing": False}),
    ({"fsdp_config": {"activation_checkpointing": True}}, {"gradient_checkpointing": "mlp"}),
    ({"model_init_kwargs": {"dtype": "bfloat16"}}, {"dtype": "float32"}),
    ({"model_init_kwargs": {"dtype": "bfloat16"}}, {"torch_dtype": "float16"}),
    ({"model_init_kwargs": {"torch_dtype": "float16"}}, {"bf16": True}),
    ({"model_init_kwargs": {"revision": "v1"}}, {"model_revision": "v2"}),
    ({"model_init_kwargs": {"trust_remote_code": True}}, {"trust_remote_code": False}),
    ({"fp16": True}, {"bf16": True}),
    ({"datasets": MIXTURE}, {"dataset_name": "b"}),
    ({"datasets": MIXTURE}, {"dataset_config": "fr"}),
    ({"datasets": MIXTURE}, {"dataset_train_split": "other"}),
    ({"shuffle_dataset": True}, {"train_sampling_strategy": "sequential"}),
    ({"auto_find_batch_size": True}, {"auto_fit": False}),
    ({"accelerator_config": {"split_batches": True}}, {"batch_is_global": False}),
    ({"accelerator_config": {"gradient_accumulation_kwargs": {"num_steps": 2}}}, {"gradient_accumulation_steps": 4}),
    ({"max_seq_length": 9}, {"max_length": 8}),
]


def as_flags(settings):
    return [f"--{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in settings.items()]


@pytest.fixture
def file(tmp_path):
    def write(content):
        (tmp_path / "run.yaml").write_text(content if isinstance(content, str) else yaml.dump(content, sort_keys=False))
        return str(tmp_path / "run.yaml")

    return write


def meaning(config):
    return dataclasses.asdict(config) | {"dtype": config.asked_dtype, "bf16": None, "fp16": None}


@pytest.mark.parametrize(("one", "other"), CONFLICTS)
def test_two_spellings_that_differ_are_refused_with_both_names(file, one, other):
    for both in (one | other, other | one):
        ways = [lambda: SFTConfig(**NEEDED, **both), lambda: parse(file(both), *FLAGS), lambda: SFTTrainer("m", **both)]  # noqa: B023
        for way in ways + [lambda: parse(*FLAGS, *as_flags(both))] * ("datasets" not in both):  # noqa: B023
            with pytest.raises(UserError) as raised:
                way()
            assert all(name in str(raised.value) for name in both)


@pytest.mark.parametrize(("one", "other"), CONFLICTS)
def test_a_flag_overrides_the_file_however_either_spells_it(file, one, other):
    plain = meaning(SFTConfig(**NEEDED))
    for written, flagged in ((one, other), (other, one), (one | other, other)):
        if "datasets" not in flagged:
            alone = meaning(SFTConfig(**NEEDED, **flagged))
            asked = [name for name in alone if alone[name] != plain[name] or (name in flagged and alone[name] is False)]
            found = meaning(parse(file(written), *FLAGS, *as_flags(flagged)))
            assert {name: found[name] for name in asked} == {name: alone[name] for name in asked}


@pytest.mark.parametrize(
    ("written", "flags", "name", "value"),
    [
        ({"use_cpu": True}, ["--use_cpu", "false"], "backend", "auto"),
        ({"bf16": True}, ["--dtype", "float32"], "asked_dtype", "float32"),
        ({"bf16": True}, ["--dtype", "auto"], "asked_dtype", "auto"),
        ({"bf16": True, "dtype": "float32"}, ["--no_bf16"], "asked_dtype", "float32"),
        ({"do_train": False}, ["--do_train"], "max_steps", -1),
        ({"label_smoothing_factor": 0.1}, ["--label_smoothing_factor", "0"], "max_steps", -1),
        ({"use_cpu": True, "backend": "auto"}, [], "backend", "cpu"),
        ({"use_cpu": False, "backend": "cpu"}, [], "backend", "cpu"),
        ({"model_init_kwargs": {"dtype": "auto"}, "dtype": "float16"}, [], "asked_dtype", "float16"),
        ({"torch_dtype": "torch.bfloat16", "dtype": "bfloat16", "bf16": True}, [], "asked_dtype", "bfloat16"),
        (
            {"datasets": MIXTURE, "dataset_name": "a", "dataset_train_split": "train"},
            [],
            "dataset_train_split",
            "train_sft",
        ),
        ({"datasets": [{"path": "a"}], "dataset_name": None, "dataset_config": "fr"}, [], "dataset_config", "fr"),
        ({"accelerator_config": {"split_batches": True}}, [], "batch_is_global", True),
        ({"fsdp_config": {"xla": "false"}}, [], "backend", "auto"),
    ],
)
def test_what_is_no_conflict_gets_the_value_that_was_meant(file, written, flags, name, value):
    assert getattr(parse(file(written), *FLAGS, *flags), name) == value


def test_the_order_of_a_file_never_matters():
    pool, draw = [setting for pair in CONFLICTS for setting in pair], random.Random(0)

    def outcome(items):
        try:
            return meaning(SFTConfig(**NEEDED, **dict(items)))
        except UserError:
            return None

    for _ in range(60):
        items = {name: value for setting in draw.sample(pool, 3) for name, value in setting.items()}.items()
        first, *others = map(outcome, itertools.permutations(items))
        assert all(other == first for other in others)


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ({"dtype": "float32", "bf16": True}, "dtype=float32 beside bf16 is mixed precision"),
        (
            {"fsdp_config": {"activation_checkpointing": True}, "gradient_checkpointing": False},
            "checkpoints each layer",
        ),
        ({"fsdp_config": {"cpu_offload": True}}, "cpu_offload"),
        ({"max_steps": 5, "num_train_epochs": 1}, "max_steps overrides num_train_epochs"),
        ({"hub_strategy": "checkpoint"}, "Only the finished result is uploaded"),
        ({"save_only_model": True}, "holds the optimizer's state too"),
        ({"save_safetensors": False}, "always saved as safetensors"),
        ({"logging_strategy": False}, "every logging_steps"),
        ({"do_eval": False}, "evaluates if it has evaluation data"),
        ({"pad_token": "<pad>"}, "the saved tokenizer keeps its own"),
        ({"dataset_kwargs": {"append_concat_token": False}}, "append_concat_token"),
    ],
)
def test_what_is_not_followed_to_the_letter_is_answered_once(file, capsys, written, said):
    dataclasses.replace(parse(file(written), *FLAGS))
    heard = capsys.readouterr().err
    assert heard.count(said) == 1
    assert "no effect on the result" not in heard


def test_do_train_false_is_refused_wherever_it_would_train(file):
    path = file({"do_train": False})
    for way in (
        lambda: parse(path, *FLAGS),
        lambda: parse(*FLAGS, "--no_do_train"),
        lambda: SFTConfig("o", do_train=0),
    ):
        with pytest.raises(UserError, match="do_train is false"):
            way()
    assert SettingsParser("xlatune inspect", "").read([path]) == {}


def test_a_second_settings_file_is_refused(file):
    with pytest.raises(UserError, match="one settings file"):
        parse("--config", "other.yaml", "--config", file({"seed": 1}), *FLAGS)


def trls(**settings):
    return trl.SFTConfig("o", use_cpu=True, **settings)


def test_what_an_object_merely_holds_is_no_conflict(capsys):
    options = {"trust_remote_code": True, "dtype": "float16"}
    config = SFTTrainer("m", trls(model_init_kwargs=options))._config()
    assert (config.trust_remote_code, config.asked_dtype) == (True, "float16")
    assert "overrides bf16" in capsys.readouterr().err
    args = TrainingArguments("o", fsdp_config={"xla": True, "xla_fsdp_grad_ckpt": True})
    assert not args.do_train
    assert SFTTrainer("m", args)._config().gradient_checkpointing is True
    # As trl's own script builds it.
    options = {"revision": "main", "trust_remote_code": False, "attn_implementation": None, "dtype": "float32"}
    assert SFTTrainer("m", trls(model_init_kwargs=options))._config().asked_dtype == "bfloat16"


def test_an_object_that_contradicts_itself_is_refused():
    with pytest.raises(UserError, match=r"trust_remote_code and .*trust_remote_code"):
        SFTTrainer("m", trls(trust_remote_code=True, model_init_kwargs={"trust_remote_code": False}))
    with pytest.raises(UserError, match="train_sampling_strategy and shuffle_dataset"):
        SFTTrainer("m", trls(shuffle_dataset=True, train_sampling_strategy="sequential"))


@pytest.mark.parametrize("keyword", [{"dtype": "float32"}, {"torch_dtype": "float16"}, {"fp16": True}])
def test_a_keyword_overrides_the_type_that_trl_turns_on(keyword):
    assert SFTTrainer("m", trls(), **keyword)._config().asked_dtype == SFTConfig("o", **keyword).asked_dtype


def test_keywords_are_weighed_before_anything_is_dropped_from_args():
    args = trls(hub_model_id="me/model", lr_scheduler_type="constant", warmup_steps=5, max_length=None)
    keywords = {"push_to_hub": True, "lr_scheduler_type": "cosine", "use_cpu": False, "max_seq_length": 64}
    config = SFTTrainer("m", args, **keywords)._config()
    assert (config.hub_model_id, config.hub_private_repo) == ("me/model", True)
    assert (config.warmup_steps, config.backend, config.max_length) == (5, "auto", 64)


def test_a_keyword_that_contradicts_the_trainers_own_arguments_is_refused():
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    with pytest.raises(UserError, match="quantization_config and bnb_4bit_quant_type"):
        SFTTrainer("m", quantization_config=four_bits, bnb_4bit_quant_type="fp4")
    with pytest.raises(UserError, match="model and model_name_or_path"):
        SFTTrainer("m", model_name_or_path="other")
    with pytest.raises(UserError, match="use_peft is false, but peft_config"):
        SFTTrainer("m", peft_config=LoraConfig(), use_peft=False)
    with pytest.raises(UserError, match="tokenizer is another name for processing_class"):
        SFTTrainer("m", tokenizer=tiny.tokenizer(), processing_class=tiny.tokenizer())


def nested(first, repeat, levels=6):
    """Six levels are too many, and still few enough that a reader with no limit comes to an end."""
    lines = [f"l{level}: &l{level} " + repeat.format(", ".join([f"*l{level - 1}"] * 9)) for level in range(1, levels)]
    return "\n".join([f"l0: &l0 {first}", *lines, ""])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (nested("[a, b]", "[{}]"), "aliases repeat more than"),
        (nested("{a: 1}", "{{<<: [{}]}}"), "aliases repeat more than"),
        (f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 100}]\n", "aliases repeat more than"),
        ("sample_prompts: &a [*a]\n", r"line 1: the alias \*a stands inside what it names"),
        ("&a {<<: *a}\n", "stands inside what it names"),
        ("seed: " + "[" * 600 + "]" * 600, "nested too deeply"),
    ],
    ids=["lists", "merges", "text", "recursive", "recursive merge", "deep"],
)
def test_yaml_that_would_blow_up_is_refused_at_once(file, content, message):
    started = time.process_time()
    with pytest.raises(UserError, match=message):
        read_yaml(file(content))
    assert time.process_time() - started < 2


def test_ordinary_anchors_and_merge_keys_mean_what_they_do_in_yaml(file):
    content = """
save_steps: &every 50
eval_steps: *every
<<: {seed: 1, save_steps: 2}
datasets:
  - &first {path: json, data_files: a.jsonl}
  - &second {<<: *first, data_files: b.jsonl}
  - {<<: *second, data_files: c.jsonl}
"""
    assert read_yaml(file(content)) == yaml.safe_load(content)
    assert parse(file(content), *FLAGS).dataset_name == ["a.jsonl", "b.jsonl", "c.jsonl"]
