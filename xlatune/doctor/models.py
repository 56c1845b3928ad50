"""Llamas with random weights, and records for them, made without a network."""

import random
from pathlib import Path
from typing import Any

TINY = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
# As Llama 3.2 1B.
ONE_BILLION = {"vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
ONE_BILLION |= {"num_attention_heads": 32, "num_key_value_heads": 8}
_WORDS = 256


def write_llama(folder: Path, sizes: dict[str, int]) -> None:
    import torch
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({f"w{number}": number for number in range(_WORDS)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w1", pad_token="w0").save_pretrained(folder)
    config: dict[str, Any] = {"max_position_embeddings": 8192, "bos_token_id": None, "eos_token_id": 1, **sizes}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(tie_word_embeddings=sizes != TINY, **config))
    model = model.to(torch.bfloat16).to_empty(device="cpu").requires_grad_(False)
    model.tie_weights()
    draws = torch.Generator().manual_seed(0)
    for weight in model.parameters():  # transformers' own start would take a minute
        weight.normal_(0, 1.6 * weight.shape[-1] ** -0.5, generator=draws) if weight.dim() > 1 else weight.fill_(1)
    model.save_pretrained(folder)


def counting(count: int) -> list[dict[str, list[int]]]:
    """Short records that a few steps learn something of."""
    return [{"input_ids": [2 + (start + place) % 50 for place in range(20 + start % 60)]} for start in range(count)]


def like_chats(count: int, longest: int) -> list[dict[str, list[int]]]:
    """Of log-normal lengths, with a median of a fifth of `longest`. The first third of each carries no loss."""
    rng, records = random.Random(0), []
    for _ in range(count):
        length = min(longest, 8 + round(rng.lognormvariate(0, 0.7) * longest / 5))
        tokens = rng.choices(range(2, _WORDS), k=length)
        records.append({"input_ids": tokens, "labels": [-100] * (length // 3) + tokens[length // 3 :]})
    return records
