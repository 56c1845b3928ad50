"""A tiny model of any type, made by shrinking its default config."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM

from tests.support import tiny

_SIZES = {
    64: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size word_embed_proj_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size embedding_dim moe_latent_size",
    96: "intermediate_size ffn_dim n_inner d_ff dff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff "
    "intermediate_size_mlp dense_intermediate_size feed_forward_size prefix_dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank mamba_chunk_size chunk_size",
    16: "head_dim kv_channels d_head dim_head v_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim "
    "attention_head_dim index_head_dim global_head_dim hidden_size_per_layer_input swa_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_local_experts num_experts n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads "
    "linear_num_heads num_decoder_attention_heads index_n_heads zero_expert_num",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok moe_k moe_topk top_k_experts num_global_key_value_heads",
    1: "n_shared_experts num_expert_group n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    9: "sliding_window",
    384: "vocab_size vocab_size_per_layer_input",
}
SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_shared_experts")
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth")


def shrunk(settings, layers):
    depth = next((settings[name] for name in _DEPTHS if isinstance(settings.get(name), int)), None)
    small = {}
    for name, value in settings.items():
        if name == "per_layer_config":
            continue
        if isinstance(value, dict) and name.endswith("_config"):
            value = shrunk(value, layers)
        elif name in _DEPTHS and isinstance(value, int):
            value = layers
        elif name in SMALL and (type(value) is int or (value is None and name in _NEEDED)):
            value = SMALL[name]
        elif isinstance(value, list) and len(value) == depth:  # one entry a layer: keep one of each kind
            kinds = [kind for place, kind in enumerate(value) if kind not in value[:place]]
            value = [SMALL.get(name, kind) if type(kind) is int else kind for kind in (kinds * layers)[:layers]]
        elif "drop" in name and isinstance(value, float) or name == "router_jitter_noise":
            value = 0.0
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            value = {"pad_token_id": 382, "eos_token_id": 1}.get(name, 383)
        small[name] = value
    if "kv_lora_rank" in small:  # latent attention has a key for each head
        small |= {
            name: size
            for name, size in {"num_key_value_heads": 4, "head_dim": 8, "qk_head_dim": 16}.items()
            if name in small
        }
    for heads, width in (
        ("mamba_n_heads", "mamba_d_head"),
        ("mamba_num_heads", "mamba_head_dim"),
        ("n_mamba_heads", "mamba_headdim"),
    ):
        if heads in small:
            small |= {heads: 4, width: 32} | ({"mamba_d_ssm": 128} if "mamba_d_ssm" in small else {})
    if "is_decoder" in small and not small.get("is_encoder_decoder"):
        small["is_decoder"] = True
    return small


def model(folder, model_type, layers=2, multimodal=False, **changes):
    """Its matrices are drawn large enough that a wrong mask moves the loss."""
    default = AutoConfig.for_model(model_type)
    config = type(default).from_dict(shrunk(default.to_dict(), layers) | changes)
    kind = AutoModelForMultimodalLM if multimodal else AutoModelForCausalLM
    with torch.device("meta"):
        if (count := kind.from_config(config).num_parameters()) > 4e7:
            raise ValueError(f"it still has {count:,} weights")
    torch.manual_seed(0)
    made = kind.from_config(config, dtype=torch.float32)
    for weight in made.parameters():
        if weight.dim() > 1 and weight.is_floating_point():
            torch.nn.init.normal_(weight, std=0.1)
    made.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)
