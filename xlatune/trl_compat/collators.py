"""The usual collators, by their meaning. xlatune builds its own sequences, so all that matters is what carries loss."""

from collections.abc import Sequence
from typing import Any

import transformers
from trl.trainer import sft_trainer

from xlatune.data.notes import as_remark
from xlatune.errors import UserError
from xlatune.objectives.collator_mask import Labels, Relabelled
from xlatune.objectives.sft import SFT
from xlatune.utils.console import warn

_ONLY_PADDING = (
    sft_trainer.DataCollatorForLanguageModeling,
    sft_trainer.DataCollatorForVisionLanguageModeling,
    transformers.DataCollatorForSeq2Seq,
    transformers.DataCollatorWithFlattening,
    transformers.DataCollatorWithPadding,
    transformers.DefaultDataCollator,
)


class DataCollatorForCompletionOnlyLM(transformers.DataCollatorForLanguageModeling):
    """Learns what follows the last `response_template`; with an `instruction_template`, each answer up to the next."""

    def __init__(
        self,
        response_template: str | Sequence[int],
        instruction_template: str | Sequence[int] | None = None,
        *args: Any,
        mlm: bool = False,
        ignore_index: int = -100,
        padding_free: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(*args, mlm=mlm, **options)
        self.response_template, self.instruction_template = response_template, instruction_template
        self.response_token_ids, self.instruction_token_ids = (
            self.tokenizer.encode(given, add_special_tokens=False) if isinstance(given, str) else given
            for given in (response_template, instruction_template)
        )
        self.ignore_index, self.padding_free = ignore_index, padding_free
        if self.response_token_ids is None or not len(self.response_token_ids):
            raise UserError("response_template is empty. Give the text that comes before each answer.")

    def torch_call(self, examples: list[Any]) -> dict[str, Any]:
        """For a script that looks at a batch."""
        batch, rule = super().torch_call(examples), _labels_of(self)
        is_text = batch.get("attention_mask", batch["labels"] != -100).bool()
        for tokens, labels, own in zip(batch["input_ids"], batch["labels"], is_text, strict=True):
            trained = rule(tokens.numpy(), lambda remark: warn(f"{as_remark(remark).text}."))
            labels[:] = tokens.where(own & own.new_tensor(trained), self.ignore_index)
        return batch


def _labels_of(collator: Any) -> Labels:
    marks = (getattr(collator, f"{name}_token_ids", None) for name in ("response", "instruction"))
    response, instruction = (() if ids is None else tuple(map(int, ids)) for ids in marks)
    return Labels(collator.tokenizer.pad_token_id, collator.tokenizer.eos_token_id, response, instruction)


def objective_of(collator: Any) -> SFT | None:
    """None for one that leaves the labels as they are."""
    if collator is None or collator is transformers.default_data_collator:
        return None
    relabelling = (transformers.DataCollatorForLanguageModeling, DataCollatorForCompletionOnlyLM)
    if type(collator) not in (*_ONLY_PADDING, *relabelling):
        raise UserError(
            f"xlatune cannot honour data_collator={getattr(collator, '__name__', type(collator).__name__)}: it builds "
            "its own sequences, and takes images from the records. To learn answers only, set assistant_only_loss, or "
            "give each record its labels."
        )
    if getattr(collator, "mlm", False):
        raise UserError("xlatune cannot honour a data_collator with mlm=True: it trains causal models. Set mlm=False.")
    for name in ("label_pad_token_id", "ignore_index", "separator_id"):
        if getattr(collator, name, -100) != -100:
            raise UserError(f"xlatune cannot honour the data_collator's {name}: padding never has a loss. Use -100.")
    return Relabelled(_labels_of(collator)) if type(collator) in relabelling else None
