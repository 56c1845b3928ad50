"""Each library's private names are touched in one module, and a test here fails when one moves.

torch_xla's are checked in backends/xla/test_guards.py, and torch_tpu's in platforms/test_colab.py.
"""

import ast
import copy
import datetime
import re
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode

from tests.support import oracle, tiny
from xlatune.model.moe import experts
from xlatune.patches import datasets_private, jax_private, peft_private, torch_private, transformers_private
from xlatune.utils.patching import replaced

ROOT = Path(__file__).parents[1]


def private_names(node):
    """Those that ruff does not see: in imports, as keywords, and in the strings of getattr and its kin."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        names = [*(getattr(node, "module", None) or "").split("."), *(p for a in node.names for p in a.name.split("."))]
    elif isinstance(node, ast.Call):
        names = [keyword.arg or "" for keyword in node.keywords]
        if getattr(node.func, "id", "") in ("getattr", "setattr", "hasattr", "replaced", "patched"):
            is_foreign = getattr(node.args[0], "id", "") != "self"
            names += [str(getattr(node.args[1:2] and node.args[1], "value", ""))] * is_foreign
    else:
        names = []
    return [name for name in names if re.match(r"_[^_]", name)]


def test_no_other_module_touches_one():
    paths = [path for package in ("xlatune", "gpu_backend") for path in ROOT.glob(f"{package}/**/*.py")]
    using = {path.name for path in paths if any(map(private_names, ast.walk(ast.parse(path.read_text()))))}
    assert using and all(name.endswith("private.py") for name in using), using


def test_torchs():
    norm, plain = torch.nn.BatchNorm1d(2), torch.ones(2, requires_grad=True) * 3
    torch_private.parameters_of(norm)["weight"] = plain
    torch_private.buffers_of(norm)["running_mean"] = plain
    assert norm.weight is norm.running_mean is plain
    ends = torch.tensor([1, 4], dtype=torch.int32)
    assert (
        torch_private.grouped_mm(torch.ones(4, 4), torch.arange(2.0)[:, None, None].repeat(1, 4, 4), ends).sum() == 48
    )
    assert torch_private.pytree.tree_leaves(transformers.modeling_outputs.CausalLMOutput(logits=plain)) == [plain]

    class Refusing(TorchFunctionMode):
        def __torch_function__(self, *args):
            raise AssertionError

    with Refusing(), torch_private.outside_function_modes():
        assert plain.shape == (2,)


def test_transformers(tmp_path):
    folder = tiny.model(tmp_path, "mixtral", num_local_experts=2)
    config = transformers.AutoConfig.from_pretrained(folder)
    transformers_private.set_attention_implementation(other := copy.copy(config), "no flash kernel")
    assert other._attn_implementation == "no flash kernel"
    model = transformers_private.from_config(transformers.MixtralForCausalLM)(config, dtype=torch.bfloat16)
    assert model.dtype == torch.bfloat16
    assert transformers_private.layer_class_names(model) == {"MixtralDecoderLayer"}
    assert transformers_private.router_recorders(model.model)
    assert transformers_private.ignored_tensors(transformers.Qwen3NextForCausalLM)

    block = experts.expert_modules(model)[0]
    both = torch.randn(3, 8)
    torch.testing.assert_close(transformers_private.gate_of(block)(both), block.act_fn(both[:, :4]) * both[:, 4:])
    transformers_private.set_experts_implementation(block.config, "no such thing")
    with pytest.raises(KeyError, match="no such thing"):
        model(torch.tensor([[1, 2]]))

    with transformers_private.as_if_traced():
        assert transformers.masking_utils.is_tracing(both)
    assert transformers_private.file_if_there(folder, "config.json", None)
    assert transformers_private.file_if_there(folder, "missing.json", None) is None
    generation = transformers.GenerationConfig.from_model_config(config)
    before = generation.to_dict()
    transformers_private.keep_apart_from_model_config(generation)
    assert generation.to_dict().keys() == before.keys() and generation.to_dict() != before


def test_pefts(tiny_model):
    settings = peft.LoraConfig(target_modules=["q_proj"], use_dora=True, trainable_token_indices=[3])
    kinds = {type(part) for part in peft.get_peft_model(oracle.load(tiny_model), settings).modules()}
    for name in ("LoraLayer", "DoraLinearLayer", "TrainableTokensLayer", "TrainableTokensWrapper"):
        assert any(issubclass(kind, getattr(peft_private, name)) for kind in kinds), name
    assert [bool(peft_private.check_target_module_exists(settings, f"a.{n}_proj")) for n in "qk"] == [True, False]


def test_datasets():
    one, other = (datasets.Dataset.from_list([{"text": text}]) for text in "ab")
    assert None is not datasets_private.fingerprint_of(one) != datasets_private.fingerprint_of(other)


def test_jaxs():
    """`compile_for` and `with_donors` count the step's work in backends/xla/test_graphs.py."""
    from jax._src import tpu_custom_call
    from jax._src.pallas import pallas_call  # noqa: F401  # it must come before the next
    from jax._src.pallas.mosaic import lowering

    with jax_private.lowering_for_libtpu_of(datetime.date(2025, 6, 1)):
        assert tpu_custom_call.get_ir_version(None) == 4
        assert lowering.is_cloud_tpu_older_than(2025, 6, 2)
        assert not lowering.is_cloud_tpu_older_than(2025, 5, 31)


def test_the_operations_that_are_patched_are_there_and_come_back():
    before, add = dict(vars(torch.Tensor)), torch.add
    with torch_private.operations_by(dict.fromkeys(torch_private.OPERATIONS, add)):
        assert torch.polar is torch.nn.functional.linear is torch.Tensor.unfold is add
    assert torch.polar is not add and dict(vars(torch.Tensor)) == before


@pytest.mark.parametrize("owner", [torch, torch.Tensor])
def test_a_library_is_patched_only_in_its_module(owner):
    with pytest.raises(AssertionError, match="belongs in xlatune.patches"):
        replaced(owner, "add", None)


def test_only_the_migrations_know_of_releases():
    paths = [path for package in ("xlatune", "gpu_backend") for path in ROOT.glob(f"{package}/**/*.py")]
    knowing = [path.name for path in paths if re.search(r"version 0\.\d\b", path.read_text(), re.I)]
    assert knowing == ["migrations.py"]
