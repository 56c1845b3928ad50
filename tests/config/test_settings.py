import pytest

from xlatune import SFTConfig, UserError
from xlatune.config.parsing import SettingsParser, build_config

NEEDED = {"model_name_or_path": "m", "output_dir": "o"}
FLAGS = ["--model_name_or_path", "m", "--output-dir=o"]


def parse(*words):
    return build_config(SettingsParser("xlatune sft", "").read(words))


def test_python_yaml_and_flags_give_the_same_settings(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text(
        "learning_rate: 1e-4\nuse_peft: true\nlora_target_modules: [q_proj, v_proj]\npacking: no\neval_strategy: no\n"
    )
    want = SFTConfig(
        **NEEDED,
        learning_rate=1e-4,
        use_peft=True,
        lora_target_modules=["q_proj", "v_proj"],
        packing=False,
        eval_strategy="no",
    )
    flags = ["--learning-rate", "1e-4", "--use_peft", "--lora_target_modules", "q_proj", "v_proj", "--packing", "false"]
    assert parse(str(path), *FLAGS) == parse(*FLAGS, *flags, "--eval_strategy", "no") == want
    assert parse("--config", str(path), *FLAGS, "--packing").packing is True


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\nseed: 2\n", "line 2: seed is set twice"),
        ("seed: [1\n", "line 2"),
        ("- seed\n", "one `name: value` a line"),
        ("sede: 1\n", "Did you mean seed"),
        ("seed: !!python/object/apply:os.getpid []\n", "could not determine a constructor"),
    ],
)
def test_a_faulty_yaml_file_is_refused(tmp_path, content, message):
    (tmp_path / "run.yaml").write_text(content)
    with pytest.raises(UserError, match=message):
        parse(str(tmp_path / "run.yaml"), *FLAGS)


def test_python_gets_the_same_help():
    with pytest.raises(UserError, match="Did you mean max_length"):
        SFTConfig(**NEEDED, max_lenght=3)
    with pytest.raises(UserError, match="Set output_dir"):
        SFTConfig(model_name_or_path="m")
