"""Configs with the sizes of published models. Whatever does not change a size or the work is left to its default."""

import json
from pathlib import Path


def _layers(hidden, count, heads, key_heads, head_dim, **others):
    sizes = {"hidden_size": hidden, "num_hidden_layers": count, "num_attention_heads": heads, "head_dim": head_dim}
    return sizes | {"num_key_value_heads": key_heads, "max_position_embeddings": 131072, **others}


def _llama(hidden, count, heads, inner):
    family = {"model_type": "llama", "vocab_size": 128256, "rope_theta": 500000.0}
    return family | _layers(hidden, count, heads, 8, 128, intermediate_size=inner)


def _qwen3_5(model_type, text):
    text |= {"vocab_size": 248320, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
    tower = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": text["hidden_size"]}
    return {"model_type": model_type, "text_config": text, "vision_config": tower}


def _experts(count, chosen, inner):
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": inner}


_GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 32, "num_experts_per_tok": 4, "router_aux_loss_coef": 0.9}
_QWEN3 = {"model_type": "qwen3", "vocab_size": 151936}
_GEMMA_4 = {"num_kv_shared_layers": 18, "final_logit_softcapping": 30.0, "sliding_window": 512}
MODELS = {
    "8B": _llama(4096, 32, 32, 14336),
    "Qwen3-8B": _QWEN3 | _layers(4096, 36, 32, 8, 128, intermediate_size=12288),
    "Qwen3-1.7B": _QWEN3 | _layers(2048, 28, 16, 8, 128, intermediate_size=6144, tie_word_embeddings=True),
    "Qwen3-4B": _QWEN3 | _layers(2560, 36, 32, 8, 128, intermediate_size=9728, tie_word_embeddings=True),
    "2-layer": _llama(4096, 2, 32, 14336),
    "70B": _llama(8192, 80, 64, 28672),
    "Qwen3-30B-A3B": {"model_type": "qwen3_moe", "vocab_size": 151936, "norm_topk_prob": True}
    | _layers(2048, 48, 32, 4, 128, **_experts(128, 8, 768)),
    "Qwen3.5-9B": _qwen3_5("qwen3_5", _layers(4096, 32, 16, 4, 256, intermediate_size=12288)),
    "Qwen3.5-35B-A3B": _qwen3_5(
        "qwen3_5_moe", _layers(2048, 40, 16, 2, 256, shared_expert_intermediate_size=512, **_experts(256, 8, 512))
    ),
    "gpt-oss-20b": _GPT_OSS | _layers(2880, 24, 64, 8, 64, intermediate_size=2880),
    "Gemma 4 E4B": {
        "model_type": "gemma4",
        "text_config": _layers(2560, 42, 8, 2, 256, intermediate_size=10240, **_GEMMA_4),
        "vision_config": {"model_type": "gemma4_vision", "use_clipped_linears": True},
        "audio_config": {"model_type": "gemma4_audio"},
    },
}
MODELS["gpt-oss-20b in MXFP4"] = MODELS["gpt-oss-20b"] | {"quantization_config": {"quant_method": "mxfp4"}}
_GLM = {"model_type": "glm4_moe_lite", "vocab_size": 154880, "n_routed_experts": 64, "moe_intermediate_size": 1536}
_GLM |= {"hidden_size": 2048, "intermediate_size": 10240, "num_attention_heads": 20, "num_key_value_heads": 20}
_GEMMA_3 = {"model_type": "gemma3_text", "vocab_size": 262208, "sliding_window": 1024, "sliding_window_pattern": 2}
_SLIDING, _FULL = "sliding_attention", "full_attention"
# For each miniature, a published model of its family and the few layers that hold each of its kinds.
FAMILIES = {
    "llama3.2": (_llama(2048, 16, 32, 8192) | {"head_dim": 64, "tie_word_embeddings": True}, {}),
    "qwen3": (MODELS["Qwen3-8B"], {}),
    "qwen3-moe": (MODELS["Qwen3-30B-A3B"], {}),
    "qwen3.5": (MODELS["Qwen3.5-9B"], {"layer_types": ["linear_attention", _FULL]}),
    "qwen3.5-moe": (MODELS["Qwen3.5-35B-A3B"], {"layer_types": ["linear_attention", _FULL]}),
    "gemma3": (_GEMMA_3 | _layers(2560, 34, 8, 4, 256, intermediate_size=10240), {"layer_types": [_SLIDING, _FULL]}),
    "gemma4": (MODELS["Gemma 4 E4B"], {"layer_types": [_SLIDING, _FULL] * 2, "num_kv_shared_layers": 2}),
    "gpt-oss": (MODELS["gpt-oss-20b"], {}),
    "mistral3": (
        {"model_type": "mistral3", "text_config": {"model_type": "ministral3", "vocab_size": 131072}}
        | {"tie_word_embeddings": False},
        _layers(4096, 2, 32, 8, 128, intermediate_size=14336),
    ),
    "glm4.7-flash": (_GLM, {}),
    "lfm2": (
        {"model_type": "lfm2", "vocab_size": 65536} | _layers(2048, 16, 32, 8, 64, intermediate_size=12288),
        {"layer_types": ["conv", _FULL]},
    ),
    "starcoder2": ({"model_type": "starcoder2"} | _layers(4608, 32, 36, 4, 128, intermediate_size=18432), {}),
}


def with_few_layers(family):
    config, changes = FAMILIES[family]
    changes = changes | {"num_hidden_layers": len(changes.get("layer_types", "ab"))}
    return config | ({"text_config": config["text_config"] | changes} if "text_config" in config else changes)


def write(folder, model):
    Path(folder, "config.json").write_text(json.dumps(MODELS[model]))
    return str(folder)
