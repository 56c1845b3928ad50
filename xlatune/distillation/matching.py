"""Whether a teacher reads the student's tokens as the student means them."""

import os
import shlex
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

from jinja2 import TemplateError

from xlatune.config import DistillationConfig
from xlatune.data.chat_template.defaults import split_defaults
from xlatune.distillation.teacher import Teacher
from xlatune.errors import UserError
from xlatune.model.checks.capabilities import limits_of
from xlatune.utils.console import say, warn

_ROLES = ("system", "user", "assistant", "user")


class Shared(NamedTuple):
    vocabulary: int  # the first tokens, which both have. The rows after them only pad an output layer
    stop_tokens: list[int]  # the teacher's


def shared_tokens(
    teacher: Teacher, tokenizer: Any, rows: int, used: Collection[int], config: DistillationConfig
) -> Shared:
    """`rows` are the student's, and `used` the added tokens of its data. Other added tokens may have other names."""
    theirs = teacher.pair.tokenizer
    count = min(len(theirs), len(tokenizer), teacher.rows, rows)
    names = [{number: name for name, number in one.get_vocab().items()} for one in (tokenizer, theirs)]
    added = [set(one.added_tokens_decoder) for one in (tokenizer, theirs)]
    differing = {n for n in names[0].keys() | names[1].keys() if names[0].get(n) != names[1].get(n) or n >= count}
    if any(n in own and n not in its for n in differing for own, its in zip(names, added, strict=True)):
        raise _other_tokenizer(config, "has another tokenizer than the student")
    if lacked := sorted(differing & {*used}):
        raise _other_tokenizer(config, f"lacks the student's token {names[0][lacked[0]]}")
    stops = [token for token in teacher.pair.stop_tokens if token not in differing]
    if teacher.pair.stop_tokens and not stops:
        raise _other_tokenizer(config, f"stops on {names[1][teacher.pair.stop_tokens[0]]}, which the student lacks")
    return Shared(count, stops)


def _other_tokenizer(config: DistillationConfig, cause: str) -> UserError:
    names = config.dataset_name or "PROMPTS"
    data, output = [names] if isinstance(names, str) else names, config.output_dir.rstrip("/")
    answers, teacher = f"{os.path.basename(output)}-answers.jsonl", str(config.teacher_model_name_or_path)
    first = ["xlatune", "generate", teacher, "--dataset_name", *data, "--output_file", answers]
    second = ["xlatune", "sft", "--model_name_or_path", config.model_name_or_path, "--dataset_name", answers]
    second += ["--output_dir", output, *["--use_peft"] * config.use_peft]
    return UserError(
        f"The teacher {teacher} {cause}, so their distributions cannot be compared. Let the student learn its "
        f"answers instead:\n  {shlex.join(first)}\n  {shlex.join(second)}"
    )


def check_prompts(teacher: Teacher, tokenizer: Any, has_chats: bool, config: DistillationConfig) -> None:
    """The teacher is given the student's very tokens, so it must know their form."""
    theirs = teacher.pair.tokenizer
    if (positions := limits_of(teacher.pair.files).positions) and config.max_length > positions:
        raise UserError(f"The teacher {teacher.name} has {positions} positions, so set max_length to that or less.")
    if not has_chats:
        return
    if not theirs.chat_template:
        raise UserError(
            f"The data holds conversations, and the teacher {teacher.name} has no chat template, so it has not learned "
            "their form. Take its instruct model, or give plain text with use_chat_template=false."
        )
    options = config.chat_template_kwargs or {}
    if _framed(theirs, options) != _framed(tokenizer, options):
        raise UserError(
            f"The student's chat template writes a conversation otherwise than that of the teacher {teacher.name}, "
            "which would then be prompted in a form that it has not learned. To train the student in the teacher's "
            f"form, add: --chat_template_path {shlex.quote(teacher.name)}"
        )
    prompt = getattr(teacher.pair, "prompting", None) and teacher.pair.prompting.system_prompt
    if prompt and not config.system_prompt:
        warn(
            f"The teacher was tuned with the system prompt {prompt!r}, and gets the student's. "
            "To give both that one, set system_prompt."
        )


def _framed(tokenizer: Any, options: dict[str, Any]) -> str | None:
    """With a system turn if it takes one, since a default system prompt is no part of the form."""
    template = split_defaults(tokenizer.chat_template)[0]
    template = template.get("default") if isinstance(template, dict) else template
    for roles in (_ROLES, _ROLES[1:]):
        with suppress(TemplateError):
            turns = [{"role": role, "content": f"Turn {number}."} for number, role in enumerate(roles)]
            return tokenizer.apply_chat_template(
                turns, chat_template=template, add_generation_prompt=True, tokenize=False, **options
            )
    return None


def tell_of_stops(shared: Shared, own: Collection[int], tokenizer: Any) -> None:
    if new := [token for token in shared.stop_tokens if token not in own]:
        say(f"The student will also stop where the teacher does: on {' '.join(tokenizer.convert_ids_to_tokens(new))}.")
