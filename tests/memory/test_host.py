import shutil
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from tests.support.children import train
from xlatune import SFTConfig, UserError
from xlatune.model.loading.files import ModelFiles
from xlatune.utils import resources


@pytest.mark.slow
def test_a_model_too_large_for_the_host_is_refused_before_it_is_read(settings, tiny_model, tmp_path):
    """Elsewhere: every rank loads the whole model, and the kernel kills the job."""
    model = shutil.copytree(tiny_model, tmp_path / "model")
    config = (
        (model / "config.json")
        .read_text()
        .replace('"num_hidden_layers": 2', '"num_hidden_layers": 100')
        .replace('"hidden_size": 128', '"hidden_size": 16384')
    )
    (model / "config.json").write_text(config.replace('"intermediate_size": 256', '"intermediate_size": 53248'))
    with pytest.raises(UserError, match=r"takes \d{4}\.\d GiB of this host's memory.*use_peft"):
        train(settings(backend="cpu", model_name_or_path=str(model)))


def test_a_containers_limit_counts(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 300\nfile 500\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert resources.free_memory(tmp_path) > 10**6
    (tmp_path / "memory.max").write_text("1000\n")
    assert resources.free_memory(tmp_path) == 700


def test_free_disk_is_checked_before_a_download(tmp_path):
    files = ModelFiles(SFTConfig(model_name_or_path="HuggingFaceTB/SmolLM2-135M-Instruct", output_dir="unused"))
    with (
        patch("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path)),
        patch("shutil.disk_usage", return_value=SimpleNamespace(free=10**8)),
        pytest.raises(UserError, match=r"Downloading .* takes 256\.6 MiB .* HF_HOME"),
    ):
        files.weights()
    assert list(tmp_path.rglob("*.safetensors")) == []
