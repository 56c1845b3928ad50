"""The model's own processor, which decides an image's pixels and its tokens."""

import copy
import inspect
import json
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from importlib import util
from typing import Any, NamedTuple

import numpy as np
import transformers
from PIL import Image

from xlatune.data.images.loading import Loaded
from xlatune.data.types import BadRecord, Example, ImageSpan, Span
from xlatune.errors import UserError, first_line
from xlatune.patches.transformers_private import without_check_of_parts
from xlatune.utils import storage

FILES = _WHOLE, _OWN = "processor_config.json", "preprocessor_config.json"
_SOFT_TOKENS = (70, 140, 280, 560, 1120)  # the only budgets that a processor with max_soft_tokens takes
_LARGE = (2048, 2048)


class Measure(NamedTuple):
    text: str  # that stands for the image
    patches: int


class Processing:
    def __init__(self, files: Mapping[str, bytes], tokenizer: Any, config: Any, most_tokens: int | None) -> None:
        """`files` are the processor's configs. With `most_tokens` they are changed, and the result is saved so."""
        self.files, self._tokenizer, self._config = dict(files), copy.deepcopy(tokenizer), config
        self.measure = lru_cache(4096)(self._measure)
        self.processor = self._built()
        self.mark: str = self.processor.image_token  # that the chat template writes
        if most_tokens:
            self._limit(most_tokens)

    def _built(self) -> Any:
        """Without its parts for sound and video, which need torchvision. Pillow resizes alike on every machine."""
        # Under its usual name, transformers 5.15 gives it only with torchvision.
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        whole, own = (json.loads(self.files.get(name, "{}")) for name in FILES)
        own = whole.get("image_processor") or own
        if not own:
            raise UserError(f"The data has images, and the model has no {_OWN}. Save its processor beside it.")
        try:
            with storage.scratch_folder() as folder:
                (folder / _OWN).write_text(json.dumps(own))
                parts = {"image_processor": AutoImageProcessor.from_pretrained(folder, backend="pil")}
            name = whole.get("processor_class") or own.get("processor_class")
            kind = getattr(transformers, name) if name else transformers.PROCESSOR_MAPPING[type(self._config)]
            given = {key: value for key, value in whole.items() if key in inspect.signature(kind).parameters}
            with without_check_of_parts(kind):
                processor = kind(
                    **given | dict.fromkeys(kind.get_attributes()) | parts | {"tokenizer": self._tokenizer}
                )
            processor.image_token = str(processor.image_token)
        except (AttributeError, ImportError, KeyError, OSError, TypeError, ValueError) as error:
            is_lacking = isinstance(error, ImportError) or "torchvision" in str(error)
            is_lacking &= not util.find_spec("torchvision")
            cause = "needs torchvision. Install it." if is_lacking else f"fails: {first_line(error)}"
            raise UserError(f"The data has images, and the model's processor {cause}") from None
        return processor

    def inputs(self, images: Sequence[Image.Image], text: str | None = None) -> dict[str, Any]:
        """What the model takes for one example."""
        options = {"add_special_tokens": False, "padding": False, "return_tensors": "pt"}
        return dict(self.processor(text=text or self.mark * len(images), images=list(images), **options))

    def _measure(self, size: tuple[int, int]) -> Measure:
        try:
            inputs = self.inputs([Image.new("RGB", size, "grey")])
        except Exception as error:  # a processor can raise anything
            raise BadRecord(f"the processor refuses an image of {size[0]} × {size[1]}: {first_line(error)}") from None
        pixels = inputs["pixel_values"]
        text = self._tokenizer.decode(inputs["input_ids"][0].tolist(), clean_up_tokenization_spaces=False)
        return Measure(text, pixels.shape[pixels.dim() == 5])

    @property
    def unit(self) -> str:
        """What the budget counts."""
        return "patches" if hasattr(self.processor.image_processor, "merge_size") else "tiles"

    def expanded(self, text: str, sizes: Sequence[tuple[int, int]]) -> tuple[str, list[Span]]:
        """With each image's text in place of its mark, and where those stand."""
        first, *rest = text.split(self.mark)
        if len(rest) != len(sizes):
            raise BadRecord(
                f"it has {len(sizes)} image(s), and the chat template's text has {len(rest)} {self.mark}. Use the "
                "model's own template, keep images in the user's turns, and remove that token from the answers."
            )
        spans = []
        for size, following in zip(sizes, rest, strict=True):
            own = self.measure(size).text
            spans.append((len(first), len(first) + len(own)))
            first += own + following
        return first, spans

    def example(self, text: str, images: Sequence[Loaded]) -> Example:
        """Of a text with a mark for each image. All its tokens carry loss."""

        def tokens(part: str) -> list[int]:
            return self._tokenizer(part, add_special_tokens=False)["input_ids"]

        (whole, frames), shown = self.expanded(text, [image.size for image in images]), []
        for image, (low, high) in zip(images, frames, strict=True):
            start, patches = len(tokens(whole[:low])), self.measure(image.size).patches
            shown.append(
                ImageSpan(start, len(tokens(whole[:high])) - start, patches, *image.size, partial(bytes, image.content))
            )
        ids = np.array(tokens(whole), np.int32)
        return Example(ids, np.ones(len(ids), bool), images=shown)

    def _tokens_of_large(self) -> int:
        return int((self.inputs([Image.new("RGB", _LARGE)])["input_ids"] == self._config.image_token_id).sum())

    def _limit(self, most: int) -> None:
        """Each kind of processor has its own setting for it."""
        own, changes = self.processor.image_processor, dict[str, Any]()
        tile = getattr(self.processor, "image_seq_len", None) or getattr(self.processor, "image_seq_length", 1)
        if hasattr(own, "max_soft_tokens"):
            budget = max([_SOFT_TOKENS[0], *(count for count in _SOFT_TOKENS if count <= most)])
            changes = {"max_soft_tokens": min(own.max_soft_tokens, budget)}
        elif hasattr(own, "merge_size"):
            pixels = most * (own.patch_size * own.merge_size) ** 2
            sizes = {edge: min(pixels, own.size[edge]) for edge in ("shortest_edge", "longest_edge")}
            changes = {"size": sizes, "min_pixels": sizes["shortest_edge"], "max_pixels": sizes["longest_edge"]}
        elif getattr(own, "do_image_splitting", False) and hasattr(own, "max_image_size"):
            across = max(1, math.isqrt(max(0, most // tile - 1)))  # beside its tiles, the whole image is one more
            edge = min(own.size["longest_edge"], across * own.max_image_size["longest_edge"])
            changes = {"size": {"longest_edge": edge}}
        elif hasattr(own, "max_patches"):
            changes = {"max_patches": min(own.max_patches, max(1, most // tile - 1))}
        for name, content in self.files.items() if changes else ():
            settings = json.loads(content)
            if name == _OWN or "image_processor" in settings:
                part = settings.get("image_processor", settings)
                part.update({key: value for key, value in changes.items() if key in part} or changes)
                self.files[name] = json.dumps(settings, indent=2).encode() + b"\n"
        self.processor = self._built()
        if (least := self._tokens_of_large()) > most:
            raise UserError(f"max_image_tokens is {most}, and this model's processor cannot go below {least}.")
