"""What the doctor finds. Its self-test runs in each notebook, under tests/platforms."""

import pytest

from tests.support.commands import Command
from xlatune.backends.hardware import Tpu
from xlatune.doctor import findings
from xlatune.doctor.report import without_secrets

KAGGLE = {"torch": "2.8.0+cpu", "torch_xla": "2.8.0", "libtpu": "0.0.17", "jax": "0.7.2", "jaxlib": "0.7.2"}


@pytest.mark.parametrize(
    ("changes", "level", "remedy"),
    [
        ({"torch": "2.9.0"}, "problem", "torch==2.8.*"),
        ({"libtpu": "0.0.50"}, "warning", "libtpu==0.0.17"),
        ({"libtpu": None}, "problem", "libtpu==0.0.17"),
        ({"torch_tpu": "0.2.0"}, "problem", "Uninstall one"),
        ({"jax": None}, "warning", "pip install jax=="),
        ({"jaxlib": "0.7.1"}, "warning", "jaxlib==0.7.2"),
        ({"torch": "2.5.1", "torch_xla": "2.5.1"}, "problem", "xlatune[tpu]"),
    ],
)
def test_versions_that_do_not_suit_each_other_get_a_cure(changes, level, remedy):
    assert [found.level for found in findings.about_versions(KAGGLE, Tpu("v5e", 8))] == ["ok"]
    versions = {name: version for name, version in (KAGGLE | changes).items() if version}
    _, found = findings.about_versions(versions, Tpu("v5e", 8))
    assert found.level == level and remedy in found.remedy


def test_the_process_that_holds_the_tpu_is_named(tmp_path):
    for pid, opened in {"12": "/dev/vfio/3", "13": "/dev/vfio/vfio", "14": "/dev/accel0", "15": "/dev/null"}.items():
        (tmp_path / pid / "fd").mkdir(parents=True)
        (tmp_path / pid / "fd/7").symlink_to(opened)
        (tmp_path / pid / "comm").write_text("python3\n")
    assert sorted(found.remedy[-7:] for found in findings.about_holders(tmp_path)) == ["kill 12", "kill 14"]


def test_secrets_are_taken_out():
    text = f"abcdefgh1 https://me:word@proxy/x Bearer xyz hf_{'a' * 30} v5e-8"
    hidden = "<MY_API_KEY> https://<hidden>@proxy/x Bearer <hidden> <hidden> v5e-8"
    assert without_secrets(text, {"MY_API_KEY": "abcdefgh1", "TPU": "v5e-8"}) == hidden


def test_a_backend_that_cannot_start_is_a_problem_with_a_cure():
    command = Command({"backend": "cuda"}, ("xlatune", "doctor"), XLA_USE_BF16="1", HF_TOKEN="hf_" + "b" * 30)
    assert command.finish() == 1
    assert all(words in command.output for words in ("sees no GPU", "XLA_USE_BF16 is set", "self-test was not run"))
    assert "bbbb" not in command.output
