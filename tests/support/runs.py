"""Read what a run left behind."""

import json
from pathlib import Path

import pytest

from xlatune.checkpoint.format import Checkpoint
from xlatune.utils.storage import locate

METHODS = {"full": {}, "lora": {"use_peft": True}, "dora": {"use_peft": True, "use_dora": True}}


def lines(output):
    return [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]


def column(output, name="loss"):
    return [line[name] for line in lines(output) if name in line]


def facts(output):
    return json.loads(Path(output, "run.json").read_text())


def _final(output):
    return Checkpoint(locate(f"{output}/checkpoint-{column(output, 'step')[-1]}"))


def pieces(output, word):
    """Into how many shards the weights and moments with `word` in their names were split."""
    return {len(about["pieces"]) for name, about in _final(output).index["tensors"].items() if word in name}


def final_state(output):
    """The trained weights and the optimizer's state, by name."""
    checkpoint = _final(output)
    return {name: checkpoint[name].whole() for name in checkpoint}


def assert_matches_oracle(output, expected, tolerance=1e-4, has_buffers=False):
    """The optimizer's moments are weighted sums of the gradients, so they hold each gradient to the oracle's."""
    losses, norms, state = expected
    assert column(output) == pytest.approx(losses, abs=tolerance)
    assert column(output, "grad_norm") == pytest.approx(norms, rel=tolerance)
    found = final_state(output)
    assert state.keys() <= found.keys()
    others = [name for name in found.keys() - state.keys() if "/" in name or not has_buffers]
    assert not any(found[name].any() for name in others)  # torch keeps no moments without gradients
    unequal = {name: want for name, want in state.items() if not found[name].equal(want)}
    errors = {name: ((found[name] - want).norm() / want.norm()).item() for name, want in unequal.items()}
    assert {name: error for name, error in errors.items() if not error < tolerance} == {}
