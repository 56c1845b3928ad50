"""Sparse experts, against each token's own experts and against plain transformers and peft."""

import json
import re
import shutil
from pathlib import Path
from unittest.mock import patch

import bitsandbytes.functional as bnb
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from tests.backends.xla import inside
from tests.support import oracle, routing, runs
from xlatune import SFTConfig, UserError
from xlatune.backends.xla.spmd.expert_axis import with_expert_axis
from xlatune.distributed.mesh import fit_mesh
from xlatune.export.export import export
from xlatune.model.flops import Flops
from xlatune.model.loading.files import ModelFiles
from xlatune.model.meta_model import MetaModel
from xlatune.model.moe.experts import sorting
from xlatune.model.moe.grouped_matmul import ByExpert, GroupedMm, Tiles

LORA = {"data": "long", "max_length": 272, "max_steps": 2, "use_peft": True, "lora_r": 4, "adam_epsilon": 1e-3}
STACKS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
QWEN_30B = {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48}
QWEN_30B |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "moe_intermediate_size": 768}
QWEN_30B |= {"num_experts": 128, "num_experts_per_tok": 8}


@pytest.mark.parametrize("kind", [ByExpert, GroupedMm, Tiles])
@pytest.mark.parametrize("seed", range(8))
def test_sorted_rows_give_what_each_token_gets_from_its_own_experts(kind, seed):
    given = routing.case(seed, tokens=7 + 13 * seed)
    torch.testing.assert_close(routing.both_ways(sorting(kind), given), routing.expected(given), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("mesh", "kernel"), [("fsdp=4", "plain"), ("expert=4", "plain"), ("expert=2,tensor=2", "megablox")]
)
@pytest.mark.slow(but=["expert=2,tensor=2-megablox"])
def test_one_graph_takes_any_routing(xla, settings, mesh, kernel):
    errors = xla(4).call(inside.routing_errors, xla(4).settings(settings(mesh=mesh)), kernel)
    assert len(errors) == 4 and max(errors) < 1e-4


@pytest.mark.slow
def test_all_tokens_on_one_expert_and_none_on_another(new_xla, cpu, classic, settings, chat_files, miniature, tmp_path):
    model = shutil.copytree(miniature("gpt-oss"), tmp_path / "model")
    for file in model.glob("*.safetensors"):
        skewed = {key: torch.tensor([9.0, 0, 0, -30]) for key in load_file(file) if key.endswith("router.bias")}
        save_file(load_file(file) | skewed, file, {"format": "pt"})
    shared = {"model_name_or_path": str(model), **LORA}
    expected = oracle.train(settings(**shared), chat_files["long"][1], **STACKS)
    factors = expected[2]["base_model.model.model.layers.0.mlp.experts.lora_B.weight"].view(-1, 4, 4)
    assert factors[..., 0].any() and not factors[..., 3].any()

    on_xla = settings(mesh="expert=4", per_device_train_batch_size=1, **shared)
    seen = new_xla(4).call(inside.watch, new_xla(4).settings(on_xla))
    on_cpu = cpu(2).train(settings(per_device_train_batch_size=2, experts_kernel="grouped_mm", **shared))
    on_classic = classic.train(
        settings(per_device_train_batch_size=4, xla_strategy="classic", gradient_checkpointing=True, **shared)
    )
    for output in (on_xla["output_dir"], on_cpu, on_classic):
        runs.assert_matches_oracle(output, expected, 3e-4)
    assert runs.facts(on_cpu)["experts_kernel"] == "grouped_mm"
    assert seen["compilations"] == [0, 1, 1]
    assert seen["shards"]["base_model.model.model.layers.0.mlp.experts.base_layer.base_layer.gate_up_proj"] == (
        1,
        64,
        192,
    )


def rounded(model):
    """Each matrix as bitsandbytes' own layer would hold it."""

    def each(matrix):
        codes, state = bnb.quantize_4bit(matrix.reshape(1, -1).contiguous(), blocksize=64, quant_type="nf4")
        return bnb.dequantize_4bit(codes, state).view(matrix.shape)

    for path, module in model.model.named_modules():
        if type(module) is torch.nn.Linear:
            module.weight.data = each(module.weight.data)
        for stack in (module.gate_up_proj, module.down_proj) if path.endswith(".experts") else ():
            stack.data = torch.stack([each(one.T).T if module.is_transposed else each(one) for one in stack.data])
    return model


@pytest.mark.parametrize(("name", "adapter", "mesh"), [("qwen3-moe", {}, "fsdp=4"), ("gpt-oss", STACKS, "expert=2")])
@pytest.mark.slow(but=["qwen3*"])
def test_experts_in_4_bits_have_the_values_of_bitsandbytes(
    xla, cpu, settings, chat_files, miniature, tmp_path, name, adapter, mesh
):
    shared = {"model_name_or_path": miniature(name), "load_in_4bit": True, **LORA}
    expected = oracle.train(settings(**shared), chat_files["long"][1], rounded(oracle.load(miniature(name))), **adapter)
    runs.assert_matches_oracle(
        xla(4).train(settings(per_device_train_batch_size=1, mesh=mesh, **shared)), expected, 3e-4
    )
    runs.assert_matches_oracle(
        output := cpu(2).train(settings(per_device_train_batch_size=2, **shared)), expected, 3e-4
    )

    export(output, str(tmp_path), merge=True)
    tokens, adapted = (
        torch.arange(50, 90)[None],
        PeftModel.from_pretrained(rounded(oracle.load(miniature(name))), output),
    )
    torch.testing.assert_close(oracle.load(tmp_path)(tokens).logits, adapted(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "rank", "up", "down"),
    [
        ("qwen3-moe", 2, 4, 2),
        ("glm4.7-flash", 3, 6, 3),
        ("gpt-oss", 8, 8, 8),
        ("glm4.7-flash", 0, 0, 0),
        ("gpt-oss", 0, 0, 0),
    ],
)
def test_experts_have_a_rank_of_their_own(cpu, settings, chat_files, miniature, name, rank, up, down):
    path, records = chat_files["long"]
    given = settings(model_name_or_path=miniature(name), eval_dataset_name=path, lora_experts_r=rank, **LORA)
    output = cpu(1).train(given | {"learning_rate": 0.02, "lora_dropout": 0.0 if rank else 0.1})

    layers = {
        path: layer
        for path, layer in oracle.load_output(output, miniature(name)).named_modules()
        if hasattr(layer, "r")
    }
    ranks = {getattr(layer, "parameter_name", None): layer.r["default"] for layer in layers.values()}
    assert (ranks.get("gate_up_proj", 0), ranks.get("down_proj", 0), ranks[None]) == (up, down, 4)
    assert {layer.scaling["default"] for layer in layers.values()} == {8}
    assert any("shared_experts.gate_proj" in path for path in layers) == (name == "glm4.7-flash")
    assert runs.column(output, "eval_loss") == pytest.approx(
        [oracle.saved_loss(output, miniature(name), records)], abs=1e-4
    )


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("qwen3", {"lora_experts_r": 2}, "covers no experts"),
        ("qwen3-moe", {"lora_experts_r": 2, "lora_target_modules": ["q_proj"]}, "covers no experts"),
        ("qwen3-moe", {"mesh": "expert=2"}, "for the xla backend"),
        ("qwen3-moe", {"experts_kernel": "megablox"}, "no megablox kernel"),
    ],
)
def test_a_setting_for_experts_that_cannot_be_honoured_is_refused(cpu, settings, miniature, name, changes, words):
    with pytest.raises(UserError, match=words):
        cpu(1).train(settings(model_name_or_path=miniature(name), **LORA | changes))


def test_a_full_disk_names_the_rank(cpu, settings, miniature):
    usage = shutil.disk_usage("/")._replace(free=1000)
    with (
        patch("shutil.disk_usage", return_value=usage),
        pytest.raises(UserError, match=r"\d+% .* lower lora_experts_r"),
    ):
        cpu(1).train(settings(model_name_or_path=miniature("qwen3-moe"), **LORA))


def test_a_grouped_matmul_that_is_wrong_is_dropped(cpu, settings, miniature, capsys):
    given = settings(model_name_or_path=miniature("qwen3-moe"), experts_kernel="grouped_mm", **LORA)
    with patch.object(GroupedMm, "matmul", lambda self, rows, stack: rows @ stack.matrices()[0]):
        output = cpu(1).train(given)
    assert re.search("grouped_mm kernel for experts is off by .* Using plain", capsys.readouterr().err)
    assert runs.facts(output)["experts_kernel"] == "plain"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("30b")
    Path(folder, "config.json").write_text(json.dumps(QWEN_30B))
    config = SFTConfig(model_name_or_path=str(folder), output_dir="unused", use_peft=True, lora_experts_r=0)
    return MetaModel(config, ModelFiles(config, config_only=True), torch.bfloat16)


def test_only_the_weights_that_a_token_passes_are_counted(large):
    """Its publisher gives 3.3B active weights, of which the embedding is 0.31B."""
    assert Flops(large).of(1, 1, 0) / 4 == pytest.approx(3.04e9, rel=0.01)


@pytest.mark.parametrize(
    ("devices", "mesh", "tokens", "expected"),
    [
        (8, None, 4096, "data=1,fsdp=1,expert=8"),
        (32, None, 4096, "data=1,fsdp=2,expert=16"),
        (8, None, 2**17, "data=1,fsdp=8"),
        (8, "data=2", 4096, "data=2,fsdp=1,expert=4"),
        (8, "fsdp=8", 4096, "data=1,fsdp=8"),
        (1, None, 4096, "data=1,fsdp=1"),
    ],
)
def test_experts_stay_in_place_where_their_tokens_are_less_to_move(large, devices, mesh, tokens, expected):
    config = SFTConfig(output_dir="unused", mesh=mesh, max_length=tokens, per_device_train_batch_size=1)
    assert str(with_expert_axis(fit_mesh(mesh, devices), config, large)) == expected


def test_an_axis_that_does_not_divide_the_experts_is_refused(large):
    with pytest.raises(UserError, match="does not divide a layer's 128 experts"):
        with_expert_axis(fit_mesh("expert=3", 6), SFTConfig(output_dir="unused", mesh="expert=3"), large)
