"""Whether vLLM serves an adapter as it was trained. Tests hold the rules to vLLM 0.35's loader."""

import re
from collections.abc import Collection
from typing import Any

MAX_RANK = 512

# Its own implementations that take no adapter. Classes that it runs through transformers take one.
_WITHOUT_LORA = frozenset(
    """
    BeamForCausalLM BloomForCausalLM Cohere2MoeForCausalLM Cohere2VisionForConditionalGeneration
    Cosmos3EdgeForConditionalGeneration DiffusionGemmaForBlockDiffusion DoryForCausalLM Dots3NoteForCausalLM
    FalconForCausalLM FlintForCausalLM Gemma3nForCausalLM Gemma3nForConditionalGeneration GPT2LMHeadModel
    HrmTextForCausalLM HYV4VLForConditionalGeneration KimiLinearForCausalLM Lfm3VlForConditionalGeneration
    LlavaOnevisionForConditionalGeneration Mamba2ForCausalLM MiMoV2FlashForCausalLM
    MiniMaxM3SparseForConditionalGeneration MossTranscribeDiarizeForConditionalGeneration
    PaddleOCRVLForConditionalGeneration Step3p7ForConditionalGeneration Zamba2ForCausalLM ZayaForCausalLM
    """.split()  # noqa: SIM905
)
# Those whose experts take peft's stacked adapter as it is. The others expect one adapter for each expert.
_STACKED = frozenset(
    """
    Gemma4ForCausalLM Gemma4ForConditionalGeneration Gemma4UnifiedForConditionalGeneration GptOssForCausalLM
    Qwen3_5MoeForConditionalGeneration Qwen3OmniMoeThinkerForConditionalGeneration Qwen3VLMoeForConditionalGeneration
    """.split()  # noqa: SIM905
)
# By class: a part of transformers' paths, and what vLLM calls it without translating an adapter's keys.
_OTHER_NAMES = {
    "MixtralForCausalLM": ("mlp", "block_sparse_moe"),
    "MiniMaxM2ForCausalLM": ("mlp", "block_sparse_moe"),
    **{f"GraniteMoe{kind}ForCausalLM": ("router", "gate") for kind in ("", "Hybrid", "Shared", "SWA")},
}
_REFUSED_SETTINGS = {
    "use_dora": "it is DoRA",
    "lora_bias": "its matrices have biases (lora_bias)",
    "trainable_token_indices": "it trains the embeddings of single tokens",
    "alora_invocation_tokens": "it is an activated LoRA",
    "layer_replication": "it repeats layers (layer_replication)",
    "use_bdlora": "it is block-diagonal",
    "use_qalora": "it is QA-LoRA",
}
_PLAIN_STARTS = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")  # these leave the base's weights as they are
_LORA_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:[AB]\.weight|embedding_[AB])")
_TOWER = re.compile(r"visual|(vision|audio)_(tower|model)|embed_(vision|audio)|multi_modal_projector|connector")


def why_not_served(adapter_config: dict[str, Any], keys: Collection[str], model_config: dict[str, Any]) -> str | None:
    """Why vLLM would refuse the adapter or leave part of it out, given only --enable-lora and --max-lora-rank.

    `keys` are those of adapter_model.safetensors, and `model_config` is the base's config.json.
    """
    architecture = (model_config.get("architectures") or ["this model"])[0]
    if architecture in _WITHOUT_LORA:
        return f"vLLM's {architecture} takes no adapters"
    if reason := _of_settings(adapter_config):
        return reason
    matches = {key: _LORA_KEY.fullmatch(key) for key in sorted(keys)}
    if other := next((key for key, match in matches.items() if not match), None):
        return f"it holds {other.removeprefix('base_model.model.')}, which is no LoRA matrix"
    layers = [match[1] for match in matches.values() if match]
    if any("lora_embedding_" in key for key in keys) or any(layer.endswith("lm_head") for layer in layers):
        return (
            "it adapts the embedding or the output layer, which vLLM reads for some models only, "
            "and only with --enable-lora-embedding-modules"
        )
    return _of_layers(layers, architecture) or _of_experts(layers, adapter_config, architecture)


def _of_settings(settings: dict[str, Any]) -> str | None:
    if reason := next((reason for name, reason in _REFUSED_SETTINGS.items() if settings.get(name)), None):
        return reason
    if whole := settings.get("modules_to_save"):
        return f"it trains whole layers ({', '.join(sorted(whole))})"
    if settings.get("bias", "none") != "none":
        return "it trains the base's biases"
    start = settings.get("init_lora_weights")
    if isinstance(start, str) and start.lower() not in _PLAIN_STARTS:
        return f"its start ({start}) changes the base's weights"
    rank = max([settings.get("r", 0), *(settings.get("rank_pattern") or {}).values()])
    return f"its rank of {rank} is above {MAX_RANK}" if rank > MAX_RANK else None


def _of_layers(layers: list[str], architecture: str) -> str | None:
    ours, theirs = _OTHER_NAMES.get(architecture, (None, None))
    for layer in layers:
        parts = layer.split(".")
        if any(map(_TOWER.fullmatch, parts)):
            return f"it adapts {layer}, outside the language model, which vLLM leaves out by default"
        if parts[-1] in ("conv", "conv1d"):
            return f"it adapts a convolution, {layer}"
        if ours in parts:
            return f"it adapts {layer}, and vLLM knows that {ours} only as {theirs}"
    return None


def _of_experts(layers: list[str], settings: dict[str, Any], architecture: str) -> str | None:
    ends = {match[1] for layer in layers if (match := re.search(r"\.experts(\..*|)$", layer))}
    if not ends:
        return None
    if not any(re.fullmatch(r"(\.base_layer)*", end) for end in ends):
        if architecture in _STACKED:
            return f"it adapts each expert by itself, and vLLM's {architecture} expects stacks"
        needed = 2 if "NemotronH" in architecture else 3  # its experts have no gate
        return "it adapts only part of each expert" if len({end.split(".")[-1] for end in ends}) < needed else None
    # peft's keys do not name the stacks. vLLM takes the inner one for gate_up_proj, and the outer for down_proj.
    stacks = {name.rpartition(".")[2] for name in settings.get("target_parameters") or ()}
    if ends != {"", ".base_layer"} or not stacks >= {"gate_up_proj", "down_proj"}:
        return "on the experts it does not adapt exactly gate_up_proj and down_proj"
    if architecture not in _STACKED:
        return (
            f"it adapts the experts in stacks, which vLLM's {architecture} reads only with "
            "--enable-mixed-moe-lora-format and is_3d_lora_weight"
        )
    return None
