"""What the user is told of vLLM. tests/platforms/test_vllm.py holds the rules to vLLM itself."""

import pytest

from tests.support.children import train
from xlatune.export.export import export


@pytest.mark.parametrize(("changes", "is_told"), [({}, False), ({"use_dora": True}, True)])
def test_a_run_and_its_export_say_when_to_merge(settings, tmp_path, capsys, changes, is_told):
    run = train(settings(backend="cpu", use_peft=True, max_steps=1, **changes)).output_dir
    assert ("export --merge" in capsys.readouterr().err) == is_told
    export(run, str(tmp_path / "adapter"))
    assert ("since it is DoRA" in capsys.readouterr().err) == is_told
    export(run, str(tmp_path / "merged"), merge=True)
    assert "vLLM" not in capsys.readouterr().err
