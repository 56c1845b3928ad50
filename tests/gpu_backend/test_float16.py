"""A GPU with no bfloat16 finds out from the first batch whether a model fits float16."""

import io
import shutil
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from gpu_backend import device
from tests.support import runs
from tests.support.children import train, train_until
from xlatune import cli

AS_ON_A_T4 = {"backend": "cpu", "dtype": "auto", "use_peft": True, "per_device_train_batch_size": 2}
# The hidden state passes 65,504; or stays small, while its gradient does so.
FACTORS = {
    "activations": {"model.layers.0.mlp.down_proj.weight": 3e4},
    "gradients": {"model.norm.weight": 1e3, "model.layers.1.post_attention_layernorm.weight": 1e-4}
    | {"model.layers.1.mlp.down_proj.weight": 1e5},
}


@pytest.fixture(autouse=True)
def _t4():
    choose = device.choose_dtype
    with patch.object(device, "choose_dtype", lambda asked, _: choose(asked, (7, 5))):
        yield


def scaled(model, folder, factors):
    shutil.copytree(model, folder)
    weights = load_file(folder / "model.safetensors")
    save_file({name: weight * factors.get(name, 1) for name, weight in weights.items()}, folder / "model.safetensors")
    return str(folder)


def test_a_model_that_fits_trains_as_if_float16_had_been_asked_for(settings):
    tried, asked = settings(**AS_ON_A_T4), settings(**AS_ON_A_T4 | {"dtype": "float16"})
    train(tried), train(asked)
    assert runs.facts(tried["output_dir"])["dtype"] == "float16"
    torch.testing.assert_close(*(runs.final_state(one["output_dir"]) for one in (tried, asked)), rtol=0, atol=0)


@pytest.mark.slow(but=["activations"])
@pytest.mark.parametrize("what", FACTORS)
def test_one_that_overflows_starts_over_in_float32_and_resumes_so(settings, tiny_model, tmp_path, capsys, what):
    shared = AS_ON_A_T4 | {"model_name_or_path": scaled(tiny_model, tmp_path / "model", FACTORS[what])}
    tried, asked = settings(**shared), settings(**shared | {"dtype": "float32"})
    train_until(tried, 2)
    assert f"{what} are too large for float16. Starting over in float32" in capsys.readouterr().err
    train(tried), train(asked)
    assert "has computed in float32 so far" in capsys.readouterr().err
    assert runs.column(tried["output_dir"]) == runs.column(asked["output_dir"])


@pytest.mark.slow
def test_a_chat_starts_over_before_it_reads_a_question(settings, tiny_model, tmp_path, capsys):
    model = scaled(tiny_model, tmp_path / "model", FACTORS["activations"])
    train(given := settings(**AS_ON_A_T4, model_name_or_path=model))
    said = []
    for dtype in ("float32", "auto"):
        capsys.readouterr()
        with patch("sys.stdin", io.StringIO("red cat\n")):
            assert cli.main(["chat", given["output_dir"], "--max_new_tokens", "5", "--dtype", dtype]) == 0
        said.append(capsys.readouterr())
    assert said[0].out.strip() and said[1].out == said[0].out
    assert "Starting over in float32" in said[1].err
