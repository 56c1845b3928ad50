"""vLLM's own models and LoRA loader, in an environment of their own, judge what xlatune predicts of them."""

import json
import os
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.models.auto import modeling_auto

from tests.platforms.conftest import ROOT, run
from tests.support import miniatures, tiny
from tests.support.miniatures.families import EXPERT_SIZE, EXPERTS, HIDDEN
from xlatune.export import vllm

VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",  # they would ask for a cloud's metadata
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "TPU_SKIP_MDS_QUERY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",  # vLLM wants Triton on the CPU too, and with this it accepts one that has no driver
}
ARCHITECTURES = {
    *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
    *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
}
# The classes that vLLM has for these on a GPU import only there.
NEEDS_GPU = {"DeepseekV4ForCausalLM", "Dots3NoteForCausalLM"}

TINY = {"bloom": {}, "mixtral": {"num_local_experts": 2}, "granitemoe": {"num_local_experts": 2}}
LINEAR = r"model\.(language_model\.)?layers\.\d+\..*(proj\w*|w\d|input_gate)"
CONVERTED = ["qwen3-moe", "glm4.7-flash"]  # peft takes the names of linear layers to mean their experts too
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
EXPERT = ["gate_proj", "up_proj", "down_proj"]
# A model, the adapter's settings, and the cause that xlatune names if it is not served.
CASES = [
    *((name, {"target_modules": LINEAR}, None) for name in miniatures.NAMES if name not in CONVERTED),
    *((name, {}, None) for name in CONVERTED),
    *((name, {"target_modules": "all-linear"}, "--enable-mixed-moe-lora-format") for name in CONVERTED),
    ("qwen3", {"use_rslora": True}, None),
    ("qwen3", {"r": 512}, None),
    ("qwen3", {"rank_pattern": {"o_proj": 3}, "alpha_pattern": {"o_proj": 5}}, None),
    ("qwen3", {"init_lora_weights": "gaussian"}, None),
    ("qwen3", {"target_modules": "all-linear", "lora_dropout": 0.1}, None),
    ("qwen3", {"use_dora": True}, "DoRA"),
    ("qwen3", {"modules_to_save": ["norm"]}, "whole layers (norm)"),
    ("qwen3", {"trainable_token_indices": [5]}, "single tokens"),
    ("gpt-oss", {"bias": "all"}, "base's biases"),
    ("gpt-oss", {"lora_bias": True}, "lora_bias"),
    ("qwen3", {"init_lora_weights": "pissa"}, "pissa"),
    ("qwen3", {"r": 513}, "513"),
    ("qwen3", {"rank_pattern": {"o_proj": 600}}, "600"),
    ("qwen3", {"target_modules": ["embed_tokens"]}, "--enable-lora-embedding-modules"),
    ("gpt-oss", {"target_modules": ["lm_head"]}, "--enable-lora-embedding-modules"),
    ("qwen3", {"save_embedding_layers": True}, "no LoRA matrix"),
    ("gemma3", {"target_modules": ["q_proj"]}, "outside the language model"),
    ("qwen3.5", {"target_modules": ["qkv"]}, "outside the language model"),
    ("lfm2", {"target_modules": ["conv.conv"], "r": 64}, "convolution"),
    ("gpt-oss", {"target_parameters": STACKS}, None),
    ("qwen3.5-moe", {"target_parameters": STACKS}, None),
    ("gpt-oss", {"target_parameters": STACKS[:1]}, "exactly gate_up_proj and down_proj"),
    ("gpt-oss", {"target_parameters": STACKS[1:]}, "exactly gate_up_proj and down_proj"),
    ("qwen3-moe", {"each_expert": EXPERT}, None),
    ("qwen3-moe", {"each_expert": EXPERT[1:]}, "only part of each expert"),
    ("gpt-oss", {"each_expert": EXPERT}, "expects stacks"),
    ("mixtral", {}, None),
    ("mixtral", {"target_modules": "all-linear"}, "block_sparse_moe"),
    ("granitemoe", {}, None),
    ("granitemoe", {"target_parameters": ["router.weight"]}, "router only as gate"),
    ("bloom", {"target_modules": ["dense"]}, "takes no adapters"),
]
IDS = [f"{name} {'linear layers' if LINEAR in settings.values() else settings}" for name, settings, _ in CASES]


def write_adapter(base, folder, save_embedding_layers=False, each_expert=(), **settings):
    model = miniatures.published_class(base)(AutoConfig.from_pretrained(base))
    model = get_peft_model(model, LoraConfig(**{"target_modules": ["o_proj"]} | settings))
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    file = folder / "adapter_model.safetensors"
    shapes = {key: tensor.shape for key, tensor in load_file(file).items()}
    for name in each_expert:  # as peft wrote them before transformers stacked the experts
        inputs, outputs = (EXPERT_SIZE, HIDDEN) if name == "down_proj" else (HIDDEN, EXPERT_SIZE)
        for expert in range(EXPERTS):
            stem = f"base_model.model.model.layers.0.mlp.experts.{expert}.{name}"
            shapes |= {f"{stem}.lora_A.weight": (8, inputs), f"{stem}.lora_B.weight": (outputs, 8)}
    # By these numbers the loader counts the tensors. They still differ once vLLM has scaled some.
    save_file({key: torch.full(shape, 1 + number / 1009) for number, (key, shape) in enumerate(shapes.items())}, file)
    config = json.loads((folder / "adapter_config.json").read_text())
    return vllm.why_not_served(config, shapes, json.loads(Path(base, "config.json").read_text()))


@pytest.fixture(scope="module")
def report(miniature, tmp_path_factory):
    """The loader's report, and under `cases` our verdict and vLLM's on each."""
    folder = tmp_path_factory.mktemp("vllm")
    bases = {name: tiny.model(folder / name, name, **changes) for name, changes in TINY.items()}
    ours, adapters = {}, defaultdict(list)
    for number, (name, settings, _) in enumerate(CASES):
        base, adapter = bases.get(name) or miniature(name), folder / str(number)
        ours[str(adapter)] = write_adapter(base, adapter, **settings)
        adapters[base].append(str(adapter))
    asked = {"adapters": adapters, "architectures": sorted(ARCHITECTURES - NEEDS_GPU)}
    (folder / "asked.json").write_text(json.dumps(asked))
    python = Path(run(ROOT / ".ci/environment", "vllm").strip(), "bin/python")
    variables = os.environ | VARIABLES | {"VLLM_CACHE_ROOT": str(folder / "cache")}
    run(python, "-I", Path(__file__).with_name("vllm_loader.py"), folder, env=variables, cwd=folder)
    found = json.loads((folder / "report.json").read_text())
    return found | {"cases": [(why, found["faults"][adapter]) for adapter, why in ours.items()]}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("number", range(len(CASES)), ids=IDS)
def test_an_adapter_is_served_exactly_when_we_say_so(report, number):
    (ours, theirs), (_, _, cause) = report["cases"][number], CASES[number]
    print(f"vLLM: {theirs}")
    assert (ours is None) == (theirs is None)
    assert cause in ours if cause else ours is None


def test_the_classes_that_take_no_adapters(report):
    assert {name for name, traits in report["classes"].items() if not traits["lora"]} == vllm._WITHOUT_LORA - NEEDS_GPU


def test_the_classes_that_take_stacked_experts(report):
    assert {name for name, traits in report["classes"].items() if traits["stacked"]} == vllm._STACKED


def test_the_largest_rank(report):
    assert report["max_rank"] == vllm.MAX_RANK
