"""From a user's turns to the tokens that a server would give the model."""

from collections.abc import Sequence
from typing import Any

from xlatune.data.example import Message
from xlatune.errors import UserError, first_line


def prompt_tokens(tokenizer: Any, turns: Sequence[Message], system_prompt: str | None) -> list[int]:
    """A model with no chat template goes on from the turns' plain text."""
    if not tokenizer.chat_template:
        return tokenizer("".join(turn["content"] for turn in turns))["input_ids"]
    system = [{"role": "system", "content": system_prompt}] if system_prompt else []
    try:
        return tokenizer.apply_chat_template([*system, *turns], add_generation_prompt=True)["input_ids"]
    except Exception as error:  # a template can raise anything
        raise UserError(f"The chat template refuses the conversation: {first_line(error)}") from None
