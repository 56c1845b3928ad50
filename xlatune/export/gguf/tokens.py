"""How llama.cpp must split text, and the tokens that it must start and stop with."""

import json
from pathlib import Path
from typing import Any

from xlatune.data.chat_template.setup import opening_tokens
from xlatune.utils.console import warn

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?%s+|%s| ?[^\s\p{L}%s\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA_3 = _WORDS % (r"\p{L}", r"\p{N}{1,3}", "")
# llama.cpp's names, by the pattern that splits a text and by whether a word in the vocabulary skips the merges.
_PRE_TOKENIZERS = {
    (_LLAMA_3, True): "llama-bpe",
    (_LLAMA_3, False): "smaug-bpe",
    (_WORDS % (r"\p{L}", r"\p{N}", ""), False): "qwen2",
    (_WORDS % (r"[\p{L}\p{M}]", r"\p{N}", r"\p{M}"), False): "qwen35",
}


def pre_tokenizer(tokenizer: Any) -> str | None:
    """llama.cpp's name for a tokenizer that works as Llama 3's or Qwen's does, whatever its vocabulary."""
    match json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else None:
        case {
            "normalizer": None | {"type": "NFC"},
            "pre_tokenizer": {
                "pretokenizers": [
                    {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
                    {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
                ]
            },
            "model": {"type": "BPE", "ignore_merges": skips_merges},
        }:
            return _PRE_TOKENIZERS.get((pattern, skips_merges))
    return None


def lacks_sentencepiece_file(tokenizer: Any, folder: Path) -> bool:
    is_sentencepiece = tokenizer.is_fast and getattr(tokenizer.backend_tokenizer.model, "byte_fallback", False)
    return bool(is_sentencepiece) and not (folder / "tokenizer.model").exists()


def stop_tokens(tokenizer: Any, generation_config: bytes) -> list[int]:
    """The end token comes first, since a template may write it by name. Those that the run taught come next."""
    listed = json.loads(generation_config).get("eos_token_id")
    stops = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    return [token for token in dict.fromkeys(stops) if token is not None and token < len(tokenizer)]


def adds_bos(tokenizer: Any) -> bool:
    """Whether llama.cpp should put a BOS before every prompt. It then drops the one that the template writes."""
    is_added = opening_tokens(tokenizer) == [tokenizer.bos_token_id]
    if not (tokenizer.chat_template and tokenizer.bos_token):
        return is_added
    turns = [{"role": "user", "content": "Hello"}]
    prompt = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    # Some tokenizers call the token that opens every turn their BOS.
    return prompt.startswith(tokenizer.bos_token) and (is_added or prompt.count(tokenizer.bos_token) == 1)


def gguf_keys(tokenizer: Any, stops: list[int]) -> dict[str, int | bool]:
    """The converter reads no generation config, so by itself it misses a stop token that the run brought."""
    keys: dict[str, int | bool] = dict(zip(("eos_token_id", "eot_token_id", "eom_token_id"), stops, strict=False))
    if rest := tokenizer.convert_ids_to_tokens(stops[len(keys) :]):
        warn(f"A GGUF file names three stop tokens. llama.cpp stops at {' '.join(rest)} only if it knows the name.")
    keys |= {"add_bos_token": adds_bos(tokenizer), "add_eos_token": False}
    if keys["add_bos_token"]:
        keys["bos_token_id"] = tokenizer.bos_token_id
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def list_added_tokens(tokenizer: Any, folder: Path) -> None:
    """Beside a tokenizer.model, the converter looks for added tokens only where transformers 4 wrote them."""
    path = folder / "tokenizer_config.json"
    added = {
        str(index): {"content": token.content}
        | {name: getattr(token, name) for name in ("special", "normalized", "lstrip", "rstrip", "single_word")}
        for index, token in tokenizer.added_tokens_decoder.items()
    }
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"added_tokens_decoder": added}))
