"""A conversation in any tool's spelling, as the messages that transformers' chat templates take."""

import json
import re
from collections.abc import Mapping
from typing import Any

from xlatune.data.formats import tools
from xlatune.data.formats.columns import IMAGES, SOUND_AND_FILM
from xlatune.data.formats.image_slots import AS_JSON, ATTACHED, IN_PARTS, SOURCE_KEYS, listed, source_in, without_marks
from xlatune.data.notes import Note, Rule, is_lenient, warning
from xlatune.data.readers.json_values import first_of, given, parsed
from xlatune.data.readers.reprs import stored
from xlatune.data.readers.values import Struct, as_meant, single
from xlatune.data.types import SLOT, BadRecord, Message

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "model", "bot", "ai", "chatbot", "chatgpt", "bard", "bing"),
    "call": ("function_call", "tool_call", "function-call"),
    "tool": ("tool", "observation", "function", "ipython", "tool_response")
    + ("function_response", "function-response", "function_call_output"),
}
_ROLE_OF = {word: role for role, words in _ROLES.items() for word in words}
_EXCHANGES = (("human", "assistant"), ("user", "assistant"), ("input", "output"), ("question", "answer"))
_REASONING = ("reasoning_content", "reasoning", "thinking")
CONTENT = ("content", "value", "text", "parts", "message")
# Anthropic's first format, one text that holds all the turns.
_TRANSCRIPT = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
# Gemini's and Bedrock's parts have no type, but one key that says it.
_KEYED_PARTS = ("functioncall", "functionresponse", "tooluse", "toolresult", "reasoningcontent", "text")
_CALL_PARTS = ("tool_use", "tool_call", "tool-call", "function_call", "function", "functioncall", "tooluse")
_IMAGE_PARTS = ("image", "image_url", "input_image", "inline_data", "inlinedata")
_TEXT_PARTS = ("text", "input_text", "output_text")
# An image's part has no others. A tool's data that is about an image has.
_IMAGE_KEYS = {*_IMAGE_PARTS, *SOURCE_KEYS, "type", "value", "content", "mimetype", "mime_type", "detail", "index"}
_RESULT_PARTS = ("tool_result", "tool-result", "tool_response", "functionresponse", "toolresult")


def cell_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, Mapping | list | tuple | bytes):
        raise BadRecord(f"{what} must be text, but is a {type(value).__name__}. To learn JSON, store it as a string.")
    return str(value)


def is_turn(value: Any) -> bool:
    """Goes by the plainest keys only: a document too may have a type, or an author, that is "human"."""
    if not isinstance(value, Mapping):
        return False
    turn = given(value)
    word = str(first_of(turn, "role", "from", "speaker")).strip().lower()
    return word in _ROLE_OF and not turn.keys().isdisjoint((*CONTENT, "tool_calls", "function_call"))


def role_of(turn: Any) -> str | None:
    role = first_of(given(turn), "role", "from", "speaker") if is_turn(turn) else None
    return _ROLE_OF.get(str(role).strip().lower())


def is_content(value: Any) -> bool:
    """Whether it is the parts of one turn."""
    return _is_parts(value, (*_TEXT_PARTS, *_IMAGE_PARTS), by_key=False)


def is_whole(value: Any) -> bool:
    """Whether it is a conversation with both its sides."""
    if isinstance(value, str):
        return bool(_TRANSCRIPT.match(value))
    return isinstance(value, list) and len(value) > 1 and is_turn(value[0])


def conversation(value: Any, what: str, note: Note) -> list[Message]:
    """A turn that the data gives no weight has "weight": 0."""
    if isinstance(value, str) and _TRANSCRIPT.match(value):
        pieces = _TRANSCRIPT.split(value)
        value = [{"role": role, "content": text} for role, text in zip(pieces[1::2], pieces[2::2], strict=True)]
    turns = stored(value, what)
    if isinstance(turns, Mapping) and all(isinstance(column, list) for column in turns.values()):  # stored by column
        turns = [dict(zip(turns, values, strict=False)) for values in zip(*turns.values(), strict=False)]
    if not isinstance(turns, list):
        raise BadRecord(f'{what} must be a list of turns, such as {{"role": "user", "content": "Hi"}}.')
    messages: list[Message] = []
    for number, turn in enumerate(turns, 1):
        try:
            for message in _messages(parsed(turn, "it"), note):
                _append(messages, message)
        except BadRecord as problem:
            is_repr = isinstance(value, str) and isinstance(turn, Struct)
            hint = " It is Python's repr, where json.dumps is safer." * is_repr
            raise BadRecord(f"turn {number} of {what}: {problem}{hint}") from None
    tools.link_calls(messages)
    return messages


def _append(messages: list[Message], message: Message) -> None:
    """Some tools give each call a turn of its own, where a template wants them in the assistant's."""
    last = messages[-1] if messages else {}
    is_bare = message.pop("is_bare_call", False)
    if is_bare and last.get("role") == "assistant" and last.get("weight") == message.get("weight"):
        last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
    else:
        messages.append(message)


def _messages(turn: Any, note: Note) -> list[Message]:
    if isinstance(turn, list) and len(turn) == 2:  # a question and its answer, as in a history
        turn = {"user": turn[0], "assistant": turn[1]}
    if not isinstance(turn, Mapping):
        raise BadRecord("it must be a mapping with a role and a content.")
    turn = given(turn)
    word = first_of(turn, "role", "from", "speaker", "author", "type")
    if word is None:
        keys = next((keys for keys in _EXCHANGES if all(key in turn for key in keys)), None)
        if keys is None:
            raise BadRecord(f"it has no role; its keys are {', '.join(turn) or 'none'}.")
        roles = zip(("system", "user", "assistant"), ("system", *keys), strict=True)
        return [
            {"role": role, "content": cell_text(turn[key], key)}
            for role, key in roles
            if turn.get(key, "") != "" or key != "system"
        ]
    role = _ROLE_OF.get(str(word).strip().lower())
    if role is None:
        raise BadRecord(f"the role {word!r} is unknown. Use system, user, assistant or tool.")
    content = first_of(turn, *CONTENT)
    if content is None and "call_id" in turn:  # an item of OpenAI's Responses API
        content = turn if role == "call" else turn.get("output")
        turn = {"tool_call_id": turn["call_id"]} if role == "tool" else {}
    if media := [key for key in SOUND_AND_FILM if turn.get(key)]:
        if not is_lenient():
            raise BadRecord(f"it has {media[0]}, and xlatune trains on text and images only. Remove it.")
        note(warning(f"a turn has {media[0]}, which the model is not shown, as when this run began"))
    message: Message = {"role": "assistant" if role == "call" else role, "content": ""}
    results: list[Message] = []
    if role == "call":
        message |= {"tool_calls": tools.calls(content), "is_bare_call": True}
    elif role == "tool" and _is_parts(content, _RESULT_PARTS):
        note(Rule.RESULT_PART)
        results = _take_parts(content, message, note)
    elif role == "tool" and (parts := _with_an_image(content)):
        _take_parts(parts, message, note)
        message |= {AS_JSON: _as_json(content, note)} if is_lenient() else {}
    elif role == "tool" and isinstance(content, Mapping | list) and not _is_parts(content, ("text",), by_key=False):
        message["content"] = _as_json(content, note)
    elif isinstance(content, list) or is_content([content]):
        results = _take_parts(content if isinstance(content, list) else [content], message, note)
    elif content is not None:
        message["content"] = cell_text(single(content, note), "its content")
    if calls := tools.calls(first_of(turn, "tool_calls", "function_call") or []):
        message["tool_calls"] = message.get("tool_calls", []) + calls
    if reasoning := first_of(turn, *_REASONING):
        message["reasoning_content"] = cell_text(reasoning, "its reasoning")
    if content is None and len(message) == 2 and not turn.keys() & {"weight", "loss"}:
        raise BadRecord(f"it has no content; its keys are {', '.join(turn)}.")
    if attached := [source for key in IMAGES if key in turn for source in listed(turn[key], key)]:
        message[ATTACHED] = attached
    message |= {key: str(turn[key]) for key in ("name", "tool_call_id") if key in turn}
    if role in ("assistant", "call") and not _is_learned(turn, note):
        message["weight"] = 0
    return results + [message] if message["content"] or not results else results


def _as_json(value: Any, note: Note) -> str:
    return json.dumps(as_meant(value, note), ensure_ascii=False, default=str)


def _with_an_image(result: Any) -> list[Any] | None:
    """A tool's result as parts, if one of them is an image."""

    def is_image(entry: Any) -> bool:
        part = given(entry) if isinstance(entry, Mapping) else {}
        if "type" in part:
            return part["type"] in _IMAGE_PARTS and part.keys() <= {*_IMAGE_KEYS, "cache_control"}
        return len(part) == 1 and _kind(part) in _IMAGE_PARTS and isinstance(part[_kind(part)], Mapping)

    def is_text(entry: Any) -> bool:
        return isinstance(entry, str) or _is_parts([entry], _TEXT_PARTS)

    entries = result if isinstance(result, list) else [result]
    if not any(map(is_image, entries)):
        return None
    return [entry if is_image(entry) or is_text(entry) else _as_json(entry, lambda _: None) for entry in entries]


def _is_learned(turn: Mapping[str, Any], note: Note) -> bool:
    if turn.get("label") is False:
        note(warning("an answer whose label is false is shown to the model and not learned"))
        note(Rule.BAD_ANSWER)
        return False
    weight = first_of(turn, "weight", "loss", "train", "training", "loss_scale", "loss_weight")
    if weight is None:
        return not turn.get("masked")
    if weight not in (0, 1):
        raise BadRecord(f"its weight is {weight!r}. A turn is learned or not: use 1 or 0.")
    return bool(weight)


def _kind(part: Mapping[str, Any]) -> str:
    return part.get("type") or next((key for key in _KEYED_PARTS if key in part), next(iter(part), "unknown"))


def _is_parts(content: Any, kinds: tuple[str, ...], by_key: bool = True) -> bool:
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(p, Mapping) and (_kind(given(p)) if by_key else p.get("type")) in kinds for p in content)
    )


def _take_parts(parts: list[Any], message: Message, note: Note) -> list[Message]:
    """Fills `message`, and returns the tool results that some APIs put inside a user's turn."""
    results: list[Message] = []
    for entry in parts:
        part = given(entry) if isinstance(entry, Mapping) else {"text": entry}
        kind = _kind(part) if part else "text"
        if kind == "reasoningcontent" and isinstance(part[kind], Mapping):
            kind, part = "reasoning", {"text": (part[kind].get("reasoningText") or {}).get("text")}
        text = first_of(part, "text", "content", "value", "thinking", "refusal")
        if kind in ("thinking", "reasoning") or part.get("thought"):
            message["reasoning_content"] = message.get("reasoning_content", "") + cell_text(text or "", "a part")
        elif kind in (*_TEXT_PARTS, "refusal"):
            message["content"] += cell_text("" if text is None else text, "a part")
        elif kind in _CALL_PARTS:
            is_call = not part.keys().isdisjoint(("name", "toolname", "function"))
            calls = tools.calls(part if is_call else part.get(kind, text))
            message["tool_calls"] = message.get("tool_calls", []) + calls
        elif kind in _RESULT_PARTS:
            results += _messages(_result(given(part[kind]) if isinstance(part.get(kind), Mapping) else part), note)
        elif kind in _IMAGE_PARTS:
            message["content"] += SLOT
            message.setdefault(IN_PARTS, []).append(_source_of(part))
        else:
            raise BadRecord(f"it has a part of the type {kind}, and xlatune trains on text and images only. Remove it.")
    return results


def _source_of(part: Mapping[str, Any]) -> Any:
    """torchtune has it under `content`, and LLaMA-Factory under `value`. A mark there only says where it goes."""
    source = source_in(part)
    if source is None and not is_lenient():  # a lenient run takes a column's image for such a part
        source = source_in(first_of(part, "content", "value"))
        return None if isinstance(source, str) and not without_marks(source).strip() else source
    return source


def _result(part: Mapping[str, Any]) -> Message:
    content = first_of(part, "text", "content", "value", "response", "result", "output")
    if "tooluseid" in part and _is_parts(content, ("text", "json")):  # Bedrock's blocks
        blocks = [first_of(given(block), "text", "json") for block in content]
        content = "".join(blocks) if all(isinstance(block, str) for block in blocks) else blocks
        content = content[0] if isinstance(content, list) and len(content) == 1 else content
    return {
        "role": "tool",
        "content": "" if content is None or content == [] else content,
        "tool_call_id": first_of(part, "tool_use_id", "tooluseid", "toolcallid"),
        "name": part.get("name") if "response" in part else None,
    }
