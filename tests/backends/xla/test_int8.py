"""matmul_precision=int8, against transformers with its linear layers rounded in whole numbers."""

import re

import pytest
import torch

from tests.backends.xla import inside
from tests.support import oracle, runs, tiny
from tests.support.partition import partitioned
from xlatune import UserError
from xlatune.backends.hardware import Tpu, check_matmul_precision
from xlatune.plan import hlo

WIDE = {"hidden_size": 576, "intermediate_size": 640, "num_hidden_layers": 1, "head_dim": 32, "initializer_range": 0.05}
INT8 = {"matmul_precision": "int8", "max_steps": 1, "adam_epsilon": 1e-3}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Only its MLP is wide enough."""
    return tiny.model(tmp_path_factory.mktemp("wide"), **WIDE)


class Rounded(torch.autograd.Function):
    @staticmethod
    def split(rows):
        steps = rows.abs().max(-1, keepdim=True).values / 127
        return (rows / steps).nan_to_num().round().double(), steps  # sums of these are exact

    @staticmethod
    def forward(ctx, input, weight):
        ctx.save_for_backward(input, weight)
        (left, left_steps), (right, right_steps) = Rounded.split(input), Rounded.split(weight)
        return (left @ right.T).float() * left_steps * right_steps.T

    @staticmethod
    def backward(ctx, grad):
        input, weight = ctx.saved_tensors
        right, right_steps = Rounded.split(weight)
        left, left_steps = Rounded.split(grad * right_steps.T)
        return (left @ right).float() * left_steps, grad[0].T @ input[0]


def rounded(folder):
    model = oracle.load(folder)
    for name, layer in model.named_modules():
        if name.endswith(("gate_proj", "up_proj", "down_proj")):
            layer.forward = lambda input, layer=layer: Rounded.apply(input, layer.weight)
    return model


def distance(output, expected):
    found = runs.final_state(output)
    moments = [name for name in expected[2] if name.endswith("/exp_avg")]
    ours, theirs = (torch.cat([state[name].flatten() for name in moments]) for state in (found, expected[2]))
    return ((ours - theirs).norm() / theirs.norm()).item()


@pytest.mark.slow(but=["True-True"])
@pytest.mark.parametrize(("use_peft", "for_tpu"), [(True, True), (False, False)])
def test_training_is_rounded_and_evaluation_is_not(xla, settings, chat_files, wide, use_peft, for_tpu):
    path, records = chat_files["few"]
    given = xla(4).settings(settings(4, "few", model_name_or_path=wide, use_peft=use_peft, **INT8))
    output = given["output_dir"]
    xla(4).call(*[inside.with_tpu_matmuls] * for_tpu, inside.train, given | {"eval_dataset_name": path})
    expected, unrounded = oracle.train(given, records, rounded(wide)), oracle.train(given, records)

    assert runs.column(output) == pytest.approx(expected[0], abs=5e-4)  # a value at a tie may round either way
    assert distance(output, expected) < 2e-3 < 1e-2 < distance(output, unrounded)
    assert runs.column(output, "eval_loss") == pytest.approx([oracle.saved_loss(output, wide, records)], abs=1e-4)
    with pytest.raises(UserError, match="matmul_precision was 'int8'"):
        xla(4).train(given | {"matmul_precision": "default"})


@pytest.mark.slow
def test_a_tpu_gathers_and_multiplies_bytes(wide):
    flags = "--tpu v5e-4 --mesh fsdp=4 --use_peft --max_length 128 --matmul_precision int8 --json"
    _, text = partitioned(["plan", "--model_name_or_path", wide, *flags.split()])
    steps = [step for step, _, _ in hlo.walk(text)]
    gathered = " ".join(step.shape for step in steps if step.operation == "all-gather")
    assert set(re.findall(r"(\w+)\[(?:640,576|576,640)\]", gathered)) == {"s8"}
    assert sum(step.operation == "dot" and step.shape.startswith("s32") for step in steps) >= 6


def test_it_is_refused_where_it_would_gain_nothing(xla, cpu, settings):
    with pytest.raises(UserError, match="for the xla backend"):
        cpu(1).train(settings(**INT8))
    with pytest.raises(UserError, match="no Linear .* has over 512"):
        xla(4).train(settings(4, **INT8))
    with pytest.raises(UserError, match="v4 is no faster in int8"):
        check_matmul_precision("int8", Tpu("v4", 4))
