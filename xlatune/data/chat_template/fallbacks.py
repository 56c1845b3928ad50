"""Other forms of one conversation, for a template that refuses the usual form or loses a part of it."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from xlatune.data.chat_template.render import Renderer, Rewrite
from xlatune.data.chat_template.turn_endings import ANSWER, QUESTION
from xlatune.data.notes import Kind, Remark
from xlatune.data.types import Chat, Message

THINKING_SWITCHES = ("enable_thinking", "thinking")
# Makes a renderer of another. It gives None, or raises BadRecord, where the form is not the template's.
Fallback = Callable[[Renderer], Renderer | None]


def fallbacks(chat: Chat) -> Iterator[tuple[Fallback, str, *tuple[Remark, ...]]]:
    """Each with what the user is told and any other remark, in the order in which they are tried."""

    def rewriting(rewrite: Rewrite, sign: str = "") -> Fallback:
        """Only for a template that has `sign` in its source."""
        return lambda render: replace(render, rewrites=(rewrite, *render.rewrites)) if sign in render.text else None

    def switching(name: str) -> Fallback:
        return lambda render: replace(render, variables=render.variables | {name: True})

    def inline(render: Renderer) -> Renderer | None:
        other = rewriting(_reasoning_in_the_text, "think>")(render)
        # A template that writes an empty reasoning of its own would get two.
        return other if other and not re.search(r"think>\s*<think>", other(chat.messages, chat.tools)) else None

    def in_parts(rewrite: Rewrite, sign: str = "") -> Fallback:
        def fallback(render: Renderer) -> Renderer | None:
            other = rewriting(rewrite, sign)(render)
            # A template that knows no parts prints them as Python or JSON.
            text = other([QUESTION, ANSWER | {"reasoning_content": "Hm."}], None) if other else ""
            return None if re.search(r"""["']type["']: ?["'](text|thinking)""", text) else other

        return fallback

    def joined(render: Renderer) -> Renderer | None:
        other = rewriting(_system_in_the_last_question)(render)
        prompt = chat.messages[: last_question(chat.messages) + 1]
        return other if other and other(prompt, chat.tools, True) == render(prompt, chat.tools, True) else None

    yield lambda render: replace(render, no_tools=[]), "the chat template is given an empty list of tools"
    yield rewriting(_arguments_as_text), "the chat template is given the arguments of calls as JSON text"
    yield in_parts(text_as_parts), "the chat template is given each text as a list of parts"
    yield rewriting(_text_as_tool_plan, "tool_plan"), "the chat template is given the text beside a call as its plan"
    yield joined, "the system turn joins the last question, as the chat template has it at inference"
    for name in THINKING_SWITCHES:
        if name not in chat.template_options:
            yield (
                switching(name),
                f"the chat template is given {name}=true, so that the reasoning is trained",
                Remark(Kind.SWITCH, name),
            )
    yield in_parts(_reasoning_as_a_part, "thinking"), "the chat template is given the reasoning as a part of the answer"
    yield inline, "the chat template is given the reasoning in the answer's text, between <think> and </think>"


def _arguments_as_text(messages: list[Message]) -> list[Message]:
    def written(call: Message) -> Message:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [m | {"tool_calls": list(map(written, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


def _parts(content: str | list[Message]) -> list[Message]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def text_as_parts(messages: list[Message]) -> list[Message]:
    return [message | {"content": _parts(message["content"])} for message in messages]


def _text_as_tool_plan(messages: list[Message]) -> list[Message]:
    return [m | {"tool_plan": m["content"]} if "tool_calls" in m else m for m in messages]


def last_question(messages: list[Message]) -> int:
    return max((turn for turn, message in enumerate(messages) if message["role"] == "user"), default=-1)


def _system_in_the_last_question(messages: list[Message]) -> list[Message]:
    """Mistral's older templates write the system turn there, but only while no answer follows."""
    last = last_question(messages)
    if last < 0 or messages[0]["role"] != "system":
        return messages
    question = messages[last] | {"content": f"{messages[0]['content']}\n\n{messages[last]['content']}"}
    return [*messages[1:last], question, *messages[last + 1 :]]


def _with_reasoning(messages: list[Message], join: Callable[[str, str], str | list[Message]]) -> list[Message]:
    messages = [dict(message) for message in messages]
    for message in messages:
        if "reasoning_content" in message:
            message["content"] = join(message.pop("reasoning_content"), message["content"])
    return messages


def _reasoning_as_a_part(messages: list[Message]) -> list[Message]:
    return _with_reasoning(messages, lambda thought, text: [{"type": "thinking", "thinking": thought}, *_parts(text)])


def _reasoning_in_the_text(messages: list[Message]) -> list[Message]:
    return _with_reasoning(messages, lambda thought, text: f"<think>\n{thought.strip()}\n</think>\n\n{text}")
