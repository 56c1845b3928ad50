import subprocess
import sys

import pytest

from xlatune.cli import main

FLAGS = ["--model_name_or_path", "m", "--output-dir=o"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--lerning_rate", "1"], "Did you mean learning_rate?"),
        (["--max_seq_length", "9", "--max_length", "8"], "another name for max_length"),
        (["--label_smoothing_factor", "0.1"], "cannot honour label_smoothing_factor=0.1"),
        (["--report_to", "comet_ml"], "report_to must be"),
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


def test_help_imports_no_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "xlatune.sft", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert "--lora_r" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "yaml" in imported
    assert not imported & {"torch", "jax", "transformers"}


def test_compare_imports_no_transformers_before_its_backend_starts():
    """That would import torch_xla, before the environment is set for it."""
    program = "import sys, xlatune.comparison.comparing; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
