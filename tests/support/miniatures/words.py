"""A miniature's tokenizer: a few hundred pieces that can spell anything, and the publisher's special tokens."""

import json
from importlib import resources

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.support.miniatures.files import write
from tests.support.tiny import WORDS

TEXT = [*WORDS, "system", "user", "assistant", "model", "developer", "final", "analysis", "brief"]
FLAGS = {"lstrip": False, "normalized": False, "rstrip": False, "single_word": False}


def template(name):
    return (resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def _pieces(space, alphabet):
    core = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=1000, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([*TEXT, *(space + word for word in WORDS)], trainer)
    model = json.loads(core.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [tuple(pair) for pair in model["merges"]]


def _numbered(pieces):
    return {piece: number for number, piece in enumerate(pieces)}


def byte_level(first=(), digits=r"\p{N}{1,3}", marks="", nfc=False):
    """`first` take the lowest ids."""
    pieces, merges = _pieces("Ġ", pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE(_numbered([*first, *pieces]), merges))
    letters = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    # Qwen's tokenizer classes split by this pattern whatever the file says, so the file must agree.
    splits = ["(?i:'s|'t|'re|'ve|'m|'ll|'d)", rf"[^\r\n\p{{L}}\p{{N}}]?{letters}+", digits]
    splits += [rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex("|".join(splits)), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    core.decoder = decoders.ByteLevel()
    if nfc:
        core.normalizer = normalizers.NFC()
    return core


def byte_fallback(first):
    """Gemma's kind: pieces of text, and bytes for what they cannot spell."""
    pieces, merges = _pieces("▁", ["\n", *map(chr, range(33, 127))])
    vocabulary = _numbered([*first, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces])
    core = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    core.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return core


def save(folder, core, config, special, plain=(), starts_with=None, listed=True, token_map=True):
    """Returns the ids by token. Decoding keeps the `plain` tokens. `listed` repeats all in the config."""
    core.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in special])
    core.add_tokens([AddedToken(token, special=False, normalized=False) for token in plain])
    ids = core.get_vocab()
    if starts_with:
        core.post_processor = processors.TemplateProcessing(
            single=f"{starts_with} $A",
            pair=f"{starts_with} $A {starts_with}:1 $B:1",
            special_tokens=[(starts_with, ids[starts_with])],
        )
    core.save(str(folder / "tokenizer.json"))
    config = {"clean_up_tokenization_spaces": False, "model_max_length": 131072} | config
    if listed:
        config["added_tokens_decoder"] = {
            str(ids[token]): {"content": token, **FLAGS, "special": token in special}
            for token in sorted([*special, *plain], key=ids.get)
        }
    write(folder, "tokenizer_config.json", dict(sorted(config.items())))
    if token_map:
        roles = [role for role in ("bos_token", "eos_token", "pad_token", "unk_token") if config.get(role)]
        write(folder, "special_tokens_map.json", {role: {"content": config[role], **FLAGS} for role in roles})
    return ids
