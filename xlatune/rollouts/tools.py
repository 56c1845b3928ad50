"""An answer's turns: read its calls, run the user's tools, and write their results as the tokens that come next."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from trl.chat_template_utils import add_response_schema, parse_response

from xlatune.config import RolloutConfig
from xlatune.data.chat_template.turn_endings import QUESTION
from xlatune.data.prompt_records import RecordEncoder
from xlatune.data.types import SLOT, Chat, Message
from xlatune.errors import UserError
from xlatune.generation.replies import json_calls
from xlatune.grading.rollout import Rollout
from xlatune.grading.user_code import Outcome, TimedOut, outcomes_of

_MARK = "zqcallvx"


class Turns:
    """For the first process. Nothing that a model writes is executed: it only names a tool and its arguments."""

    def __init__(self, config: RolloutConfig, encoder: RecordEncoder, stop_tokens: Sequence[int]) -> None:
        self._config, self._encoder, self._toolbox, self._stops = config, encoder, encoder.toolbox, set(stop_tokens)
        self._tokenizer = copy.deepcopy(encoder.tokenizer) if self._toolbox else encoder.tokenizer
        if self._toolbox and not getattr(self._tokenizer, "response_template", None):
            with suppress(ValueError):
                add_response_schema(self._tokenizer)
        for schemas in filter(None, self._toolbox.schemas.values()):  # so that a template that cannot fails now
            result = {"role": "tool", "name": schemas[0]["function"]["name"], "content": "1"}
            self._tokens_of(
                [result], Chat([], tools=schemas, template_options=dict(encoder.options)), "A tool's result"
            )

    def read(self, rollout: Rollout) -> None:
        """Bring its completion up to date."""
        tokens, content = rollout.answer[rollout.parsed :], rollout.record.content
        if not tokens:
            return
        before, rollout.parsed = rollout.prompt + rollout.answer[: rollout.parsed], len(rollout.answer)
        body = tokens[:-1] if tokens[-1] in self._stops else tokens
        text = self._tokenizer.decode(body, skip_special_tokens=True)
        if not isinstance(content, Chat):
            rollout.completion = text
            return
        turn: Message = {"role": "assistant", "content": text}
        if getattr(self._tokenizer, "response_template", None):
            turn = parse_response(self._tokenizer, tokens, prefix=before, tools=content.tools)
        elif self._toolbox and (calls := json_calls(self._tokenizer.decode(body))):
            turn["tool_calls"] = [{"type": "function", "function": {"name": n, "arguments": a}} for n, a in calls]
        rollout.completion = [*rollout.completion, turn]

    def follow(self, rollouts: Sequence[Rollout], rooms: Sequence[int]) -> list[list[int] | None]:
        """For each that has stopped, its tools' results. They must be shorter than its room."""
        calls: list[tuple[int, str, partial[Any]]] = []
        for number, rollout in enumerate(rollouts):
            self.read(rollout)
            turns: Any = rollout.completion
            rounds, most = (
                sum(turn["role"] == "assistant" for turn in turns) - 1,
                self._config.max_tool_calling_iterations,
            )
            tools = self._toolbox.tools_of(rollout.environment)
            for call in (turns[-1].get("tool_calls") or ()) if most is None or rounds < most else ():
                name, arguments = (call.get("function", call)[key] for key in ("name", "arguments"))
                if name in tools and isinstance(arguments, dict):
                    calls.append((number, name, partial(tools[name], **arguments)))
                else:
                    calls.append((number, name, partial(_refuse, name, name in tools)))
        results: list[list[Message]] = [[] for _ in rollouts]
        outcomes = outcomes_of([call for *_, call in calls], self._config.reward_timeout)
        for (number, name, _), outcome in zip(calls, outcomes, strict=True):
            text = self._text_of(outcome, name, rollouts[number])
            results[number].append({"role": "tool", "name": name, "content": text})
        return list(map(self._followed, rollouts, results, rooms))

    def _text_of(self, outcome: Outcome, name: str, rollout: Rollout) -> str:
        """As in TRL, the model is told of an error."""
        if isinstance(outcome.error, TimedOut):
            raise UserError(f"The tool {name} {outcome.failure(self._config.reward_timeout)}, for {rollout}.")
        rollout.tool_calls, rollout.tool_failures = rollout.tool_calls + 1, rollout.tool_failures + bool(outcome.error)
        return as_text({"error": str(outcome.error)} if outcome.error else outcome.value, f"The tool {name}")

    def _followed(self, rollout: Rollout, results: list[Message], room: int) -> list[int] | None:
        content: Any = rollout.record.content
        if not results or len(tokens := self._tokens_of(results, content, rollout.place)) >= room:
            return None
        rollout.completion, rollout.parsed = [*rollout.completion, *results], len(rollout.answer) + len(tokens)
        return tokens

    def _tokens_of(self, results: Sequence[Message], chat: Chat, place: str) -> list[int]:
        """What the template writes from the end of a call to the next answer. The answer's own tokens stay as drawn."""
        results = [result | {"tool_call_id": f"call{number:05}"} for number, result in enumerate(results)]
        calls = [
            {
                "id": one["tool_call_id"],
                "type": "function",
                "function": {"name": one["name"], "arguments": {"at": _MARK}},
            }
            for one in results
        ]
        turns = [QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
        tokens = self._encoder.prompt_of(Chat(turns, tools=chat.tools, template_options=chat.template_options), place)
        for end in (place + 1 for place, token in enumerate(tokens) if token in self._stops):
            if self._tokenizer.decode(tokens[:end]).count(_MARK) >= len(calls):
                return tokens[end:]
        raise UserError(
            "This chat template ends a tool call in no stop token, so an answer could not wait for its result. "
            "Choose another with chat_template_path."
        )


def as_text(result: Any, source: str) -> str:
    if isinstance(result, list) and result and all(isinstance(part, dict) and "type" in part for part in result):
        if any(part["type"] == "image" for part in result):
            raise UserError(f"{source} gave an image, and only text can follow a prompt. Return text.")
        if all(part["type"] == "text" for part in result):
            result = "".join(str(part.get("text", "")) for part in result)
    return str(result).replace(SLOT, "").encode(errors="replace").decode()


def _refuse(name: str, is_known: bool) -> None:
    raise ValueError("The arguments must be a JSON object." if is_known else f"Tool {name} not found.")
