"""A result's config, tokenizer and other small files."""

from collections.abc import Mapping

from xlatune.model.hub import ModelFiles


def side_files(base: ModelFiles, saved: Mapping[str, bytes], dtype: str | None) -> dict[str, bytes]:
    """`saved` are those of a checkpoint, as transformers wrote them. `dtype` is None for an adapter."""
    return dict(saved)
