import functools
import io
import json
from contextlib import redirect_stdout

import pytest

from tests.support.children import train
from xlatune.cli import main

METHODS = {
    "full": {"learning_rate": 3e-3},
    "lora": {"use_peft": True, "learning_rate": 1e-2},
    "dora": {"use_peft": True, "use_dora": True, "lora_modules_to_save": ["norm"], "learning_rate": 1e-2},
}


def printed(*words):
    with redirect_stdout(io.StringIO()) as output:
        assert main(list(map(str, words))) == 0
    return output.getvalue()


def evaluated(*words):
    return json.loads(printed("eval", *words, "--json"))


@pytest.fixture(scope="session")
def trained(settings, chat_files):
    """trained(method) is the folder of a finished run, which tests share."""
    shared = {"backend": "cpu", "max_steps": 6, "save_steps": 3, "eval_dataset_name": chat_files["held_out"][0]}
    return functools.cache(lambda method: train(settings(**shared, **METHODS[method])).output_dir)
