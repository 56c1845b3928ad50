import subprocess
import sys

import pytest

from xlatune import SFTConfig, UserError
from xlatune.cli import main
from xlatune.config.parsing import SettingsParser, build_config
from xlatune.training.schedule import Schedule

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
    ("words", "message"),
    [
        (["--lerning_rate", "1"], "Did you mean learning_rate?"),
        (["--max_seq_length", "9", "--max_length", "8"], "another name for max_length"),
        (["--neftune_noise_alpha", "5"], "cannot honour neftune_noise_alpha=5"),
        (["--report_to", "mlflow"], "report_to must be"),
        (["--max_steps", "1.5"], "max_steps must be a whole number"),
        (["--learning_rate", "nan"], "learning_rate must be a number"),
        (["--per_device_train_batch_size", "0"], "must be at least 1"),
        (["--packing", "maybe"], "true or false"),
        (["--optim", "adafaktor"], "Did you mean adafactor?"),
        (["--lora_r", "8"], "Add use_peft"),
        (["--bf16", "--dtype", "float16"], "different types"),
        (["--lr_scheduler_type", "constant", "--warmup_steps", "5"], "constant_with_warmup"),
        (["--max_length"], "expected one argument"),
        (["missing.yaml"], "Cannot read the settings file"),
    ],
)
def test_a_mistake_ends_with_status_2_and_names_its_cure(capsys, words, message):
    assert main(["sft", *FLAGS, *words]) == 2
    assert message in capsys.readouterr().err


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


def test_help_imports_no_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "xlatune.sft", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert "--lora_r" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "yaml" in imported
    assert not imported & {"torch", "jax", "transformers"}


@pytest.mark.parametrize(
    ("changes", "rates"),
    [
        ({"warmup_steps": 2}, [0, 0.5, 1, 0.75, 0.5, 0.25]),
        ({"lr_scheduler_type": "cosine", "warmup_steps": 0.5}, [0, 1 / 3, 2 / 3, 1, 0.75, 0.25]),
        ({"lr_scheduler_type": "constant"}, [1] * 6),
    ],
)
def test_the_schedule(changes, rates):
    schedule = Schedule(SFTConfig(**NEEDED, learning_rate=1, num_train_epochs=1.5, eval_strategy="epoch", **changes), 4)
    steps = range(1, schedule.total + 1)
    assert [schedule.learning_rate(step) for step in steps] == pytest.approx(rates)
    assert [step for step in steps if schedule.evaluates(step)] == [4, 6]
