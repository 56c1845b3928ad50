"""From a user's turns to tokens, in the form that the run trained on."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from xlatune.data.example import Message
from xlatune.data.prepare import Data
from xlatune.errors import UserError, first_line

_SWITCH = re.compile(r"the chat template is given (\w+)=true")


class Prompting(NamedTuple):
    """A run records it."""

    as_text: bool = False  # it learned completions of plain prompts, whatever template the model has
    chat_template_kwargs: Mapping[str, Any] = {}

    @classmethod
    def of(cls, data: Data) -> "Prompting":
        remarks = [remark for corpus in data.train.examples.corpora for remark in corpus.notes]
        switches = {found[1]: True for found in map(_SWITCH.match, remarks) if found}
        return cls(not data.has_chats and any("text to continue" in remark for remark in remarks), switches)

    def has_turns(self, tokenizer: Any) -> bool:
        return bool(tokenizer.chat_template) and not self.as_text

    def tokens(self, tokenizer: Any, turns: Sequence[Message], system_prompt: str | None) -> list[int]:
        if not self.has_turns(tokenizer):
            return tokenizer("".join(turn["content"] for turn in turns))["input_ids"]
        turns = [*([{"role": "system", "content": system_prompt}] if system_prompt else []), *turns]
        try:
            prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, **self.chat_template_kwargs)
        except Exception as error:  # a template can raise anything
            raise UserError(f"The chat template refuses the conversation: {first_line(error)}") from None
        return prompt["input_ids"]
