"""Tool calls and tool schemas in any API's spelling, as transformers' chat templates take them."""

from collections.abc import Mapping
from typing import Any

from xlatune.data.notes import Kind, Note, Remark, Rule, applies
from xlatune.data.readers.json_values import first_of, given, parsed
from xlatune.data.readers.reprs import stored
from xlatune.data.readers.values import as_meant
from xlatune.data.types import BadRecord, Message

ARGUMENTS = ("arguments", "input", "args", "parameters")


def calls(value: Any) -> list[dict[str, Any]]:
    value = parsed(value, "a tool call")
    found = []
    for entry in value if isinstance(value, list) else [value]:
        entry = parsed(entry, "a tool call")
        call = given(entry) if isinstance(entry, Mapping) else {}
        function = given(call["function"]) if isinstance(call.get("function"), Mapping) else call
        if not isinstance(name := first_of(function, "name", "toolname"), str):
            raise BadRecord("a tool call needs a name and its arguments.")
        # As text, a template would quote the arguments a second time.
        arguments = parsed(first_of(function, *ARGUMENTS) or {}, "a tool call's arguments")
        # An item of OpenAI's Responses API has an id of its own, beside that of its call.
        keys = ("call_id",) if call.get("type") == "function_call" and "call_id" in call else ("id",)
        known_as = first_of(call, *keys, "tooluseid", "toolcallid")
        found.append({"id": known_as, "type": "function", "function": {"name": name, "arguments": arguments}})
    return found


def link_calls(messages: list[Message]) -> None:
    """Some templates need each call's id, and each result's tool."""
    count, waiting = 0, []
    for message in messages:
        if "tool_calls" in message:
            waiting = list(message["tool_calls"])
            for call in waiting:
                call["id"] = call["id"] or f"call{count:05}"  # Mistral's takes nine characters and no other
                count += 1
        elif message["role"] == "tool" and waiting:
            call = next((call for call in waiting if call["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])


def schemas(value: Any, note: Note) -> list[dict[str, Any]] | None:
    listed = stored(value, "tools") if value != "" else None
    if isinstance(listed, Mapping) and "name" not in listed and listed.keys() & {"tools", "functionCallingConfig"}:
        listed = listed.get("tools")  # Bedrock's toolConfig holds them, and Gemini's none
    found = []
    for entry in listed if isinstance(listed, list) else [listed] if listed else []:
        entry = parsed(entry, "a tool")
        is_mapping = isinstance(entry, Mapping)
        declared = first_of(given(entry), "functiondeclarations", "function_declarations") if is_mapping else None
        for tool in declared or [entry]:
            function = (tool.get("function") or tool.get("toolSpec") or tool) if isinstance(tool, Mapping) else None
            if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
                raise BadRecord("each of its tools must be a JSON schema with a name.")
            function = as_meant(function, note)
            if tool.get("toolSpec") and isinstance(function.get("inputSchema"), Mapping):
                function["parameters"] = function.pop("inputSchema").get("json", {})
            renamed = {"parameters" if k == "input_schema" else k: part for k, part in function.items() if k != "type"}
            found.append({"type": "function", "function": renamed})
    return found or None


def is_filled(schema: Any, depth: int = 8) -> bool:
    """Whether a property is null, which no JSON schema allows and only Arrow writes."""
    if isinstance(schema, Mapping):
        if isinstance(properties := schema.get("properties"), Mapping) and any(p is None for p in properties.values()):
            return True
        schema = list(schema.values())
    return depth > 0 and isinstance(schema, list) and any(is_filled(part, depth - 1) for part in schema)


def settle_arguments(messages: list[Message], tools: list[dict[str, Any]] | None, note: Note) -> None:
    """A tool's schema tells some of what a table has lost of its arguments."""
    declared = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools or ()}
    for function in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        schema = declared.get(function["name"])
        arguments = function["arguments"] = as_meant(function["arguments"], note, schema)
        known = schema.get("properties") if isinstance(schema, Mapping) else None
        if not (isinstance(known, Mapping) and isinstance(arguments, Mapping)):
            continue
        # A copy of a table's rows no longer shows that its nulls are Arrow's. No tool takes these.
        kept = {key: part for key, part in arguments.items() if part is not None or key in known}
        if len(kept) < len(arguments) and applies(Rule.UNKNOWN_NULL, note):
            note(Remark(Kind.INFO, Rule.UNKNOWN_NULL.value))
            function["arguments"] = kept
