"""One function for each family. Its docstring names the repository whose form it has."""

import torch
from safetensors.torch import save_file

from tests.support.miniatures import words
from tests.support.miniatures.files import card, draw, noise, one_by_one, renamed, save, under, without_head, write

HIDDEN = 64
# No two of an expert's sizes agree, so a transposed or swapped stack has another shape.
EXPERTS, EXPERT_SIZE = 4, 96
SIZES = {
    "hidden_size": HIDDEN,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 131072,
    "initializer_range": 0.02,
    "rms_norm_eps": 1e-6,
    "attention_dropout": 0.0,
    "use_cache": True,
}
TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
# The layout of multimodal classes that were published before transformers 4.52 moved their parts under `model`.
OLD_LAYOUT = {
    "model.language_model.": "language_model.model.",
    "lm_head.": "language_model.lm_head.",
    "model.vision_tower.": "vision_tower.",
    "model.multi_modal_projector.": "multi_modal_projector.",
}
PIXELS = {"do_normalize": True, "do_rescale": True, "do_resize": True, "rescale_factor": 1 / 255}
PIXELS |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def _padded(ids):
    """Many embeddings have more rows than the tokenizer has tokens."""
    return (len(ids) // 64 + 1) * 64


def _head(architecture, model_type, version):
    dtype = "dtype" if version >= "4.56" else "torch_dtype"
    return {
        "architectures": [architecture],
        "model_type": model_type,
        dtype: "bfloat16",
        "transformers_version": version,
    }


def llama3_2(folder):
    """meta-llama/Llama-3.2-1B-Instruct: no pad token, three stop tokens, and a template that reads the date."""
    special = "begin_of_text end_of_text reserved_special_token_0 finetune_right_pad_id start_header_id end_header_id"
    special = [f"<|{name}|>" for name in [*special.split(), "eom_id", "eot_id", "python_tag"]]
    tokenizer = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": special[0],
        "eos_token": "<|eot_id|>",
        "chat_template": words.template("llama3_2"),
        "clean_up_tokenization_spaces": True,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    ids = words.save(folder, words.byte_level(), tokenizer, special, starts_with=special[0])
    stops = [ids[token] for token in ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")]
    tokens = {"bos_token_id": ids[special[0]], "eos_token_id": stops}
    config = _head("LlamaForCausalLM", "llama", "4.45.0.dev0") | SIZES | tokens
    config |= {
        "vocab_size": len(ids),
        "head_dim": 16,
        "hidden_act": "silu",
        "tie_word_embeddings": True,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "factor": 32.0,
            "high_freq_factor": 4.0,
            "low_freq_factor": 1.0,
            "original_max_position_embeddings": 8192,
            "rope_type": "llama3",
        },
    }
    tensors = without_head(draw(config))
    save(folder, config, tensors)
    write(folder, "generation_config.json", tokens | {"do_sample": True, "temperature": 0.6, "top_p": 0.9})
    write(folder, "original/params.json", {"dim": HIDDEN, "n_layers": 2})
    torch.save({"tok_embeddings.weight": tensors["model.embed_tokens.weight"]}, folder / "original/consolidated.00.pth")
    write(folder, "LICENSE.txt", "The licence of a miniature.\n")
    card(folder, license="llama3.2")


def _qwen_words(folder, template, marks=""):
    special = "endoftext im_start im_end vision_start vision_end vision_pad image_pad video_pad"
    special = [f"<|{name}|>" for name in special.split()]
    plain = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
    tokenizer = {
        "tokenizer_class": "Qwen2Tokenizer",
        "add_bos_token": False,
        "add_prefix_space": False,
        "additional_special_tokens": special[1:],
        "bos_token": None,
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "unk_token": None,
        "errors": "replace",
        "split_special_tokens": False,
        "chat_template": words.template(template),
    }
    core = words.byte_level(digits=r"\p{N}", marks=marks, nfc=True)
    core.model.save(str(folder))  # vocab.json and merges.txt
    card(folder, license="apache-2.0", license_link="LICENSE")
    write(folder, "LICENSE", "The licence of a miniature.\n")
    return words.save(folder, core, tokenizer, special, plain, token_map=False)


def _qwen_generation(folder, ids):
    text, turn = ids["<|endoftext|>"], ids["<|im_end|>"]
    tokens = {"bos_token_id": text, "eos_token_id": [turn, text], "pad_token_id": text}
    write(
        folder, "generation_config.json", tokens | {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}
    )


def _qwen3(folder):
    ids = _qwen_words(folder, "qwen3")
    _qwen_generation(folder, ids)
    return SIZES | {
        "vocab_size": _padded(ids),
        "bos_token_id": ids["<|endoftext|>"],
        "eos_token_id": ids["<|im_end|>"],
        "hidden_act": "silu",
        "rope_theta": 1000000,
        "rope_scaling": None,
        "max_window_layers": 2,
        "sliding_window": None,
        "use_sliding_window": False,
    }


def qwen3(folder):
    """Qwen/Qwen3-0.6B: the head is tied, and stored all the same."""
    config = _head("Qwen3ForCausalLM", "qwen3", "4.51.0") | _qwen3(folder) | {"tie_word_embeddings": True}
    tensors = draw(config)
    save(folder, config, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})


def qwen3_moe(folder):
    """Qwen/Qwen3-30B-A3B: the experts are stored one by one, and a layer's may lie in two files."""
    config = _head("Qwen3MoeForCausalLM", "qwen3_moe", "4.51.0") | _qwen3(folder)
    config |= {
        "tie_word_embeddings": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "moe_intermediate_size": EXPERT_SIZE,
        "norm_topk_prob": True,
        "num_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "output_router_logits": False,
        "router_aux_loss_coef": 0.001,
    }
    save(folder, config, one_by_one(draw(config)), shards=3)


def _qwen3_5(folder, architecture, model_type, template, text, tied):
    ids = _qwen_words(folder, template, marks=r"\p{M}")
    write(folder, "chat_template.jinja", words.template(template))
    text = SIZES | text
    text |= {
        "model_type": f"{model_type}_text",
        "dtype": "bfloat16",
        "vocab_size": _padded(ids),
        "eos_token_id": ids["<|endoftext|>"],
        "attn_output_gate": True,
        "hidden_act": "silu",
        "full_attention_interval": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "mamba_ssm_dtype": "float32",
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
        "rope_parameters": {
            "mrope_interleaved": True,
            "mrope_section": [2, 1, 1],
            "rope_type": "default",
            "rope_theta": 10000000,
            "partial_rotary_factor": 0.25,
        },
    }
    if tied:
        text["tie_word_embeddings"] = True
    else:
        del text["intermediate_size"]
    patches = {"patch_size": 16, "temporal_patch_size": 2}
    config = {
        "architectures": [architecture],
        "model_type": model_type,
        "transformers_version": "4.57.0.dev0",
        "tie_word_embeddings": tied,
        "image_token_id": ids["<|image_pad|>"],
        "video_token_id": ids["<|video_pad|>"],
        "vision_start_token_id": ids["<|vision_start|>"],
        "vision_end_token_id": ids["<|vision_end|>"],
        "text_config": text,
        "vision_config": {
            "model_type": model_type,
            "deepstack_visual_indexes": [],
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_heads": 2,
            "in_channels": 3,
            "num_position_embeddings": 16,
            "out_hidden_size": HIDDEN,
            "spatial_merge_size": 2,
            **patches,
        },
    }
    tensors = draw(config, fp32=r"linear_attn\.(A_log|norm\.weight)$")
    tensors |= one_by_one(under(draw(config, seed=1), "model.language_model.layers.1.", "mtp.layers.0."))
    tensors["mtp.fc.weight"] = noise(HIDDEN, 2 * HIDDEN, seed=2)
    for seed, norm in enumerate(["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"], 3):
        tensors[f"mtp.{norm}.weight"] = noise(HIDDEN, seed=seed)
    save(folder, config, without_head(tensors) if tied else tensors, 1 if tied else 2, stem="model.safetensors")
    images = {"size": {"longest_edge": 16384, "shortest_edge": 1024}, "merge_size": 2, **patches}
    images |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "processor_class": "Qwen3VLProcessor"}
    write(folder, "preprocessor_config.json", images | {"image_processor_type": "Qwen2VLImageProcessorFast"})
    write(folder, "video_preprocessor_config.json", images | {"video_processor_type": "Qwen3VLVideoProcessor"})
    return ids


def qwen3_5(folder):
    """Qwen/Qwen3.5-0.8B: no generation config, and config.json's stop token is not the one that ends a turn."""
    _qwen3_5(folder, "Qwen3_5ForConditionalGeneration", "qwen3_5", "qwen3_5_nothink", {}, tied=True)


def qwen3_5_moe(folder):
    """Qwen/Qwen3.5-35B-A3B: the experts are stored in stacks, but those of the prediction layer one by one."""
    text = {
        "moe_intermediate_size": EXPERT_SIZE,
        "shared_expert_intermediate_size": EXPERT_SIZE,
        "num_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "router_aux_loss_coef": 0.001,
    }
    ids = _qwen3_5(folder, "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", "qwen3_5_think", text, tied=False)
    _qwen_generation(folder, ids)


GEMMA_ROLES = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>", "unk_token": "<unk>"}
GEMMA_SAMPLING = {"bos_token_id": 2, "pad_token_id": 0, "do_sample": True, "top_k": 64, "top_p": 0.95}


def gemma3(folder):
    """google/gemma-3-4b-it: the old layout, and a config that leaves both RoPE bases and the tie to the defaults."""
    images = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    first = [*GEMMA_ROLES.values(), "<mask>", "<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<end_of_image>"]
    tokenizer = GEMMA_ROLES | images
    tokenizer |= {
        "tokenizer_class": "GemmaTokenizer",
        "processor_class": "Gemma3Processor",
        "add_bos_token": True,
        "add_eos_token": False,
        "extra_special_tokens": images,
        "chat_template": words.template("gemma3"),
    }
    special = [*(token for token in first if token != "<mask>"), "<image_soft_token>"]
    ids = words.save(folder, words.byte_fallback(first), tokenizer, special, ["<mask>"], starts_with="<bos>")
    stops = {"eos_token_id": [ids["<eos>"], ids["<end_of_turn>"]]}
    config = _head("Gemma3ForConditionalGeneration", "gemma3", "4.50.0.dev0") | stops
    config |= {f"{role}_index": ids[token] for role, token in images.items()}
    config |= {
        "mm_tokens_per_image": 4,
        "text_config": SIZES
        | {
            "model_type": "gemma3_text",
            "vocab_size": _padded(ids),
            "query_pre_attn_scalar": 32,
            "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
            "sliding_window": 16,
            "sliding_window_pattern": 2,
        },
        "vision_config": TOWER
        | {"model_type": "siglip_vision_model", "image_size": 56, "patch_size": 14, "vision_use_head": False},
    }
    layout = OLD_LAYOUT | {"model.vision_tower.": "vision_tower.vision_model."}
    save(folder, config, renamed(without_head(draw(config)), layout), shards=2)
    write(folder, "generation_config.json", GEMMA_SAMPLING | stops | {"cache_implementation": "hybrid"})
    write(folder, "added_tokens.json", {"<image_soft_token>": ids["<image_soft_token>"]})
    write(folder, "chat_template.json", {"chat_template": words.template("gemma3")})
    processor = {"image_seq_length": 4, "processor_class": "Gemma3Processor"}
    write(folder, "processor_config.json", processor)
    pixels = PIXELS | {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 56, "width": 56}}
    write(folder, "preprocessor_config.json", pixels | processor)
    card(folder, license="gemma")


def gemma4(folder):
    """google/gemma-4-E4B-it: two towers, per-layer embeddings, and unused keys and values in layers that share."""
    media = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    media |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    marks = {"sot_token": "<|turn>", "eot_token": "<turn|>", "soc_token": "<|channel>", "eoc_token": "<channel|>"}
    marks |= {"std_token": "<|tool>", "etd_token": "<tool|>", "stc_token": "<|tool_call>", "etc_token": "<tool_call|>"}
    marks |= {"str_token": "<|tool_response>", "etr_token": "<tool_response|>"}
    marks |= {"think_token": "<|think|>", "escape_token": '<|"|>'}
    roles = GEMMA_ROLES | {"mask_token": "<mask>"} | marks | media
    special = [*roles.values(), "<|video|>"]
    tokenizer = roles | {
        "tokenizer_class": "GemmaTokenizer",
        "processor_class": "Gemma4Processor",
        "backend": "tokenizers",
        "extra_special_tokens": ["<|video|>"],
        "padding_side": "left",
    }
    ids = words.save(folder, words.byte_fallback(special), tokenizer, special, listed=False, token_map=False)
    write(folder, "chat_template.jinja", words.template("gemma4_v5"))
    stops = [ids[token] for token in ("<eos>", "<turn|>", "<|tool_response>")]
    text = SIZES | {
        "model_type": "gemma4_text",
        "dtype": "bfloat16",
        "vocab_size": len(ids),
        "vocab_size_per_layer_input": len(ids),
        "hidden_size_per_layer_input": 32,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "global_head_dim": 64,
        "num_global_key_value_heads": None,
        "sliding_window": 16,
        "final_logit_softcapping": 30.0,
        "enable_moe_block": False,
        "tie_word_embeddings": True,
        "bos_token_id": 2,
        "eos_token_id": 1,
        "pad_token_id": 0,
        "rope_parameters": {
            "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1000000.0, "rope_type": "proportional"},
            "sliding_attention": {"rope_theta": 10000.0, "rope_type": "default"},
        },
    }
    config = _head("Gemma4ForConditionalGeneration", "gemma4", "5.5.0.dev0")
    config |= {f"{role}_id": ids[token] for role, token in media.items()}
    config |= {
        "eoa_token_index": ids["<audio|>"],
        "video_token_id": ids["<|video|>"],
        "eos_token_id": stops[:2],
        "tie_word_embeddings": True,
        "vision_soft_tokens_per_image": 70,
        "text_config": text,
        "vision_config": TOWER
        | {
            "model_type": "gemma4_vision",
            "num_key_value_heads": 2,
            "head_dim": 16,
            "patch_size": 16,
            "pooling_kernel_size": 3,
            "position_embedding_size": 64,
            "rope_parameters": {"rope_theta": 100.0, "rope_type": "default"},
            "use_clipped_linears": True,
        },
        "audio_config": {
            "model_type": "gemma4_audio",
            "hidden_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "output_proj_dims": 48,
            "subsampling_conv_channels": [128, 4],
        },
    }
    unshared = config | {"text_config": text | {"num_kv_shared_layers": 0}}
    save(folder, config, without_head(draw(unshared)))
    write(folder, "generation_config.json", GEMMA_SAMPLING | {"eos_token_id": stops, "temperature": 1.0})
    patches = {"max_soft_tokens": 70, "patch_size": 16, "pooling_kernel_size": 3}
    processor = {
        "processor_class": "Gemma4Processor",
        "image_seq_length": 70,
        "audio_seq_length": 750,
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor", "feature_size": 128},
        "image_processor": {"image_processor_type": "Gemma4ImageProcessor", **patches},
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor", **patches},
    }
    write(folder, "processor_config.json", processor)
    card(folder, license="apache-2.0", license_link="https://ai.google.dev/gemma/docs/gemma_4_license")


def gpt_oss(folder):
    """openai/gpt-oss-20b, but with experts in bf16 where it has MXFP4. Their stacks are [expert, in, out]."""
    special = "startoftext endoftext return constrain channel start end message call endofprompt"
    special = [f"<|{name}|>" for name in special.split()]
    tokenizer = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|startoftext|>",
        "eos_token": "<|return|>",
        "pad_token": "<|endoftext|>",
        "extra_special_tokens": {},
        "model_input_names": ["input_ids", "attention_mask"],
    }
    ids = words.save(folder, words.byte_level(), tokenizer, special)
    write(folder, "chat_template.jinja", words.template("gptoss"))
    stops = [ids[token] for token in ("<|return|>", "<|endoftext|>", "<|call|>")]
    config = _head("GptOssForCausalLM", "gpt_oss", "4.55.0.dev0") | SIZES
    config |= {
        "vocab_size": _padded(ids),
        "eos_token_id": stops[0],
        "pad_token_id": stops[1],
        "attention_bias": True,
        "hidden_act": "silu",
        "intermediate_size": EXPERT_SIZE,
        "num_local_experts": EXPERTS,
        "experts_per_token": 2,
        "num_experts_per_tok": 2,
        "output_router_logits": False,
        "router_aux_loss_coef": 0.9,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 16,
        "swiglu_limit": 7.0,
        "tie_word_embeddings": False,
        "initial_context_length": 4096,
        "rope_theta": 150000,
        "rope_scaling": {
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "rope_type": "yarn",
            "truncate": False,
        },
    }
    save(folder, config, draw(config), shards=2)
    tokens = {"bos_token_id": ids["<|startoftext|>"], "eos_token_id": stops, "pad_token_id": stops[1]}
    write(folder, "generation_config.json", tokens | {"do_sample": True})
    card(folder, license="apache-2.0")


def mistral3(folder):
    """mistralai/Mistral-Small-3.1-24B-Instruct-2503: the old layout, with a second copy in Mistral's own format.

    Its head is untied, though the config does not say so and transformers 5 assumes a tie.
    Only the processor has the template, in chat_template.json, which AutoTokenizer does not read.
    """
    marks = "INST /INST AVAILABLE_TOOLS /AVAILABLE_TOOLS TOOL_RESULTS /TOOL_RESULTS TOOL_CALLS IMG"
    more = "IMG_BREAK IMG_END SYSTEM_PROMPT /SYSTEM_PROMPT ARGS THINK /THINK MODEL_SETTINGS /MODEL_SETTINGS"
    special = ["<unk>", "<s>", "</s>", *(f"[{name}]" for name in marks.split()), "<pad>"]
    special += [f"[{name}]" for name in more.split()]
    tokenizer = {
        "tokenizer_class": "LlamaTokenizerFast",
        "processor_class": "PixtralProcessor",
        "add_bos_token": True,
        "add_eos_token": False,
        "add_prefix_space": None,
        "legacy": True,
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "<pad>",
        "unk_token": "<unk>",
        "extra_special_tokens": {},
    }
    ids = words.save(folder, words.byte_level(special, digits=r"\p{N}"), tokenizer, special, starts_with="<s>")
    write(folder, "chat_template.json", {"chat_template": words.template("mistral_medium_3_5")})
    config = _head("Mistral3ForConditionalGeneration", "mistral3", "4.50.0.dev0")
    config |= {
        "image_token_index": ids["[IMG]"],
        "multimodal_projector_bias": False,
        "projector_hidden_act": "gelu",
        "spatial_merge_size": 2,
        "vision_feature_layer": -1,
        "text_config": SIZES
        | {"model_type": "mistral", "vocab_size": len(ids), "rope_theta": 1000000000.0, "sliding_window": None},
        "vision_config": TOWER
        | {"model_type": "pixtral", "head_dim": 16, "image_size": 56, "patch_size": 14, "rope_theta": 10000.0},
    }
    tensors = draw(config)
    save(folder, config, renamed(tensors, OLD_LAYOUT), shards=2)
    save_file({"output.weight": tensors["lm_head.weight"]}, folder / "consolidated.safetensors")
    write(folder, "params.json", {"dim": HIDDEN, "n_layers": 2})
    write(
        folder, "generation_config.json", {"bos_token_id": 1, "eos_token_id": 2, "temperature": 0.15, "do_sample": True}
    )
    processor = {"patch_size": 14, "processor_class": "PixtralProcessor"}
    images = {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"}
    write(folder, "processor_config.json", processor | images | {"spatial_merge_size": 2})
    pixels = PIXELS | {"image_processor_type": "PixtralImageProcessorFast", "size": {"longest_edge": 56}}
    write(folder, "preprocessor_config.json", pixels | processor)
    card(folder, license="apache-2.0")


def glm4_7_flash(folder):
    """zai-org/GLM-4.7-Flash: the next role's token ends a turn, and one more layer is stored than is loaded.

    transformers expects that layer at 47 alone, so it reports this one as unexpected.
    """
    special = ["<|endoftext|>", "[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"]
    special += [f"<|{role}|>" for role in ("system", "user", "assistant", "observation")]
    tags = ["think", "tool_call", "tool_response", "arg_key", "arg_value"]
    tokenizer = {
        "tokenizer_class": "PreTrainedTokenizer",
        "eos_token": special[0],
        "pad_token": special[0],
        "additional_special_tokens": special,
        "do_lower_case": False,
        "padding_side": "left",
    }
    plain = [f"<{slash}{tag}>" for tag in tags for slash in ("", "/")]
    ids = words.save(folder, words.byte_level(), tokenizer, special, plain, token_map=False)
    write(folder, "chat_template.jinja", words.template("glm4_7"))
    stops = [ids[token] for token in ("<|endoftext|>", "<|user|>", "<|observation|>")]
    tokens = {"eos_token_id": stops, "pad_token_id": stops[0]}
    config = _head("Glm4MoeLiteForCausalLM", "glm4_moe_lite", "5.0.0rc0") | SIZES | tokens
    del config["head_dim"]
    config |= {
        "vocab_size": _padded(ids),
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 24,
        "qk_rope_head_dim": 8,
        "v_head_dim": 32,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": EXPERT_SIZE,
        "n_routed_experts": EXPERTS,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
        "num_experts_per_tok": 2,
        "routed_scaling_factor": 1.8,
        "num_nextn_predict_layers": 1,
        "partial_rotary_factor": 1.0,
        "rope_scaling": None,
        "rope_theta": 1000000,
        "tie_word_embeddings": False,
    }
    tensors = draw(config | {"num_hidden_layers": 3}, fp32="e_score_correction_bias")
    prediction = {
        "eh_proj": noise(HIDDEN, 2 * HIDDEN, seed=1),
        "enorm": 1 + noise(HIDDEN, seed=2),
        "hnorm": 1 + noise(HIDDEN, seed=3),
        "shared_head.norm": 1 + noise(HIDDEN, seed=4),
        "shared_head.head": tensors["lm_head.weight"].clone(),
        "embed_tokens": tensors["model.embed_tokens.weight"].clone(),
    }
    tensors |= {f"model.layers.2.{name}.weight": tensor for name, tensor in prediction.items()}
    save(folder, config, one_by_one(tensors), shards=3)
    write(folder, "generation_config.json", tokens | {"_from_model_config": True, "temperature": 1.0})
    card(folder, license="mit")


def lfm2(folder):
    """LiquidAI/LFM2-1.2B: short convolutions, config keys of its own, and a licence that the Hub does not list."""
    special = ["pad", "startoftext", "endoftext", "im_start", "im_end"]
    special += [f"tool_{part}_{side}" for part in ("list", "call", "response") for side in ("start", "end")]
    special = [f"<|{name}|>" for name in special]
    tokenizer = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "add_bos_token": True,
        "add_eos_token": False,
        "bos_token": "<|startoftext|>",
        "eos_token": "<|im_end|>",
        "pad_token": "<|pad|>",
        "extra_special_tokens": {},
        "model_input_names": ["input_ids", "attention_mask"],
    }
    ids = words.save(folder, words.byte_level(special), tokenizer, special, starts_with="<|startoftext|>")
    write(folder, "chat_template.jinja", words.template("lfm2_v2"))
    tokens = {"bos_token_id": 1, "eos_token_id": ids["<|im_end|>"], "pad_token_id": 0}
    config = _head("Lfm2ForCausalLM", "lfm2", "4.54.0.dev0") | tokens
    config |= {
        "vocab_size": _padded(ids),
        "hidden_size": HIDDEN,
        "block_dim": HIDDEN,
        "block_ff_dim": 192,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 32,
        "block_use_swiglu": True,
        "conv_L_cache": 3,
        "conv_bias": False,
        "conv_dim": HIDDEN,
        "full_attn_idxs": [1],
        "max_position_embeddings": 128000,
        "norm_eps": 1e-5,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_heads": 4,
        "num_key_value_heads": 2,
        "rope_theta": 1000000.0,
        "use_cache": True,
    }
    save(folder, config, without_head(draw(config)))
    write(folder, "generation_config.json", tokens | {"_from_model_config": True})
    write(folder, "LICENSE", "The licence of a miniature.\n")
    card(folder, license="other", license_name="lfm1.0", license_link="LICENSE")
