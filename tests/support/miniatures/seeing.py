"""More families that see, with towers deep enough for a scan. Each docstring names the repository whose form it has."""

import json

from tests.support.miniatures import families, words
from tests.support.miniatures.families import OLD_LAYOUT, PIXELS, SIZES, TOWER
from tests.support.miniatures.files import card, draw, renamed, save, without_head, write

_DEEP = TOWER | {"num_hidden_layers": 3}


def _like(family, folder):
    """Its tokenizer and side files. Returns its config."""
    family(folder)
    for path in [*folder.glob("model*.safetensors*")]:
        path.unlink()
    return json.loads((folder / "config.json").read_text())


def smolvlm(folder):
    """HuggingFaceTB/SmolVLM-256M-Instruct: tiles, and the whole image. With six patches a side, rounding matters."""
    marks = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
    marks += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    roles = {"bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>", "pad_token": "<|im_end|>"}
    tokenizer = roles | {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": words.template("smolvlm")}
    ids = words.save(folder, words.byte_level(), tokenizer, ["<|im_start|>", "<|im_end|>", *marks])
    config = families._head("Idefics3ForConditionalGeneration", "idefics3", "4.46.0")
    config |= {"image_token_id": ids["<image>"], "scale_factor": 3, "tie_word_embeddings": False}
    config["text_config"] = SIZES | {"model_type": "llama", "vocab_size": len(ids), "pad_token_id": ids["<|im_end|>"]}
    config["vision_config"] = _DEEP | {"model_type": "idefics3", "image_size": 48, "patch_size": 8}
    save(folder, config, draw(config))
    write(folder, "generation_config.json", {"eos_token_id": ids["<end_of_utterance>"]})
    write(folder, "chat_template.json", {"chat_template": words.template("smolvlm")})
    write(folder, "processor_config.json", {"image_seq_len": 4, "processor_class": "Idefics3Processor"})
    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 48}, "do_image_splitting": True}
    write(folder, "preprocessor_config.json", PIXELS | sizes | {"image_processor_type": "Idefics3ImageProcessor"})
    card(folder, license="apache-2.0")


def gemma4_large(folder):
    """google/gemma-4-31B-it: within a window, an image's tokens all see each other."""
    config = _like(families.gemma4, folder) | {"audio_config": None}
    config["text_config"] |= {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0}
    config["text_config"] |= {"num_kv_shared_layers": 0, "num_hidden_layers": 2}
    config["text_config"]["layer_types"] = ["sliding_attention", "full_attention"]
    config["vision_config"] |= {"num_hidden_layers": 2, "use_clipped_linears": False, "standardize": True}
    tensors = without_head(draw(config))
    for name, value in (("std_bias", 0.1), ("std_scale", 0.9)):
        tensors[f"model.vision_tower.{name}"].fill_(value)
    save(folder, config, tensors)


def _qwen_vl(folder, architecture, model_type, template, text, vision):
    config = _like(families.qwen3_5, folder) | {"architectures": [architecture], "model_type": model_type}
    write(folder, "chat_template.jinja", words.template(template))
    config["text_config"] = SIZES | text | {key: config["text_config"][key] for key in ("vocab_size", "eos_token_id")}
    config["text_config"] |= {"model_type": f"{model_type}_text", "tie_word_embeddings": True, "rope_theta": 5000000}
    config["vision_config"] |= {"model_type": model_type, "depth": 3} | vision
    return config


def qwen3_vl(folder):
    """Qwen/Qwen3-VL-2B-Instruct: features from inside the tower are added after the first layers."""
    text = {"num_hidden_layers": 4}
    text["rope_scaling"] = {"mrope_interleaved": True, "mrope_section": [6, 5, 5], "rope_type": "default"}
    vision = {"deepstack_visual_indexes": [1, 2]}
    config = _qwen_vl(folder, "Qwen3VLForConditionalGeneration", "qwen3_vl", "qwen3_vl", text, vision)
    save(folder, config, without_head(draw(config)))


def qwen2_5_vl(folder):
    """Qwen/Qwen2.5-VL-3B-Instruct: most of the tower's layers attend within windows."""
    text = {"head_dim": 16, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    vision = {"fullatt_block_indexes": [2], "window_size": 64}
    config = _qwen_vl(folder, "Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl", "qwen2_5_vl", text, vision)
    layout = {"model.language_model.": "model.", "model.visual.": "visual."}
    save(folder, config, renamed(without_head(draw(config)), layout))
    pixels = json.loads((folder / "preprocessor_config.json").read_text())
    del pixels["size"]
    pixels |= {"min_pixels": 1024, "max_pixels": 16384, "processor_class": "Qwen2_5_VLProcessor"}
    write(folder, "preprocessor_config.json", pixels)
    (folder / "video_preprocessor_config.json").unlink()


def llava(folder):
    """llava-hf/llava-1.5-7b-hf: its features are those of the tower's last layer but one."""
    text = _like(smolvlm, folder)
    config = families._head("LlavaForConditionalGeneration", "llava", "4.36.0.dev0")
    config |= {"image_token_index": text["image_token_id"], "text_config": text["text_config"]}
    config |= {"vision_feature_layer": -2, "vision_feature_select_strategy": "default", "tie_word_embeddings": False}
    config["vision_config"] = _DEEP | {"model_type": "clip_vision_model", "image_size": 42, "patch_size": 14}
    layout = OLD_LAYOUT | {"model.vision_tower.": "vision_tower.vision_model."}
    save(folder, config, renamed(draw(config), layout))
    processor = {"patch_size": 14, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    write(folder, "processor_config.json", processor | {"processor_class": "LlavaProcessor", "image_token": "<image>"})
    sizes = {"size": {"shortest_edge": 42}, "crop_size": {"height": 42, "width": 42}, "do_center_crop": True}
    write(folder, "preprocessor_config.json", PIXELS | sizes | {"image_processor_type": "CLIPImageProcessor"})
