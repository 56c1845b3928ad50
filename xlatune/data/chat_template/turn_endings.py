"""How a chat template ends an answer, learned from a few short conversations."""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from os.path import commonprefix

from xlatune.data.chat_template.render import Renderer, Tools
from xlatune.data.types import BadRecord, Message

TAG = re.compile(r"\s*(<[^<>\s]+>|\[[A-Z/_]+\]|\[\|\w+\|\])")
_ASKED, _SAID, _NEXT, _TOOL = "zqaskedvx", "zqsaidvx", "zqnextvx", "zqtoolvx"
_ARGUMENTS = {"type": "object", "properties": {"at": {"type": "string", "description": "Where."}}, "required": ["at"]}
TOOLS = [{"type": "function", "function": {"name": _TOOL, "description": "Looks.", "parameters": _ARGUMENTS}}]
_CALL = {"id": "call00000", "type": "function", "function": {"name": _TOOL, "arguments": {"at": _SAID}}}
QUESTION: Message = {"role": "user", "content": _ASKED}
ANSWER: Message = {"role": "assistant", "content": _SAID}
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": _NEXT, "name": _TOOL, "tool_call_id": _CALL["id"]}
# What an answer can hold before its last word.
_LONG_ANSWERS = [
    ANSWER | {"reasoning_content": "Hm."},
    CALLING | {"content": "Wait."},
    CALLING | {"tool_calls": [_CALL, _CALL | {"id": "call00001"}]},
]


def without_unfinished_tag(shared: str) -> str:
    """Two different special tokens begin alike, and what two texts share must not end inside one."""
    return re.sub(r"<[^<>\s]*$|\[[^\[\]\s]*$", "", shared)


@dataclass(frozen=True)
class Ending:
    """The end of one kind of answer: a text, or a tool call."""

    last: str  # what follows its last word at the end of a conversation, without the trailer
    earlier: str  # what stands between its last word and the text of the next turn
    closer: str  # the tag that ends it and that the template writes only once another turn follows, if any


class Endings:
    def __init__(self, render: Renderer) -> None:
        self._render = render
        self.header = self._between([QUESTION, ANSWER], None, _ASKED, _SAID)  # from a question to its answer
        earlier = self._between([QUESTION, ANSWER, QUESTION | {"content": _NEXT}], None, _SAID, _NEXT)
        last = self._between([QUESTION, ANSWER], None, _SAID)
        asked, prompted = (self._between([QUESTION], None, _ASKED, prompting=flag) for flag in (False, True))
        self.prompt = prompted.removeprefix(asked)  # what add_generation_prompt adds
        self.trailer = self._trailer(asked, last, earlier)
        self.answer = self._ending(last, earlier, is_open=not last.removesuffix(self.trailer).strip())
        self.call = self._ending(
            self._between([QUESTION, CALLING], TOOLS, _SAID),
            self._between([QUESTION, CALLING, _RESULT], TOOLS, _SAID, _NEXT),
            is_open=bool(self.answer.closer),
        )

    def of(self, message: Message) -> Ending:
        return self.call if message.get("tool_calls") else self.answer

    def insides(self) -> list[str]:
        """What the model writes before it has finished, in answers of several parts."""
        found = []
        for answer in _LONG_ANSWERS:
            tools = TOOLS if "tool_calls" in answer else None
            prompt = self._between([QUESTION], tools, _ASKED, prompting=True)
            whole = self._between([QUESTION, answer], tools, _ASKED).rpartition(_SAID)[0]
            found.append(whole[len(commonprefix([prompt, whole])) :])
        return found

    def _between(
        self, messages: list[Message], tools: Tools, start: str, end: str = "", prompting: bool = False
    ) -> str:
        """Empty if the template refuses the conversation, or leaves out `start`."""
        # A template may insist on tools, or on a system turn.
        for opening, offered in product(([], [{"role": "system", "content": "Be brief."}]), (tools, TOOLS)):
            with suppress(BadRecord):
                text = self._render(opening + messages, offered, prompting)
                # Where a call is written without its arguments, its name is its last word.
                if _SAID not in text and any("tool_calls" in message for message in messages):
                    head, asked, tail = text.partition(_ASKED)
                    text = head + asked + tail.replace(_TOOL, _SAID)
                rest = text.partition(start)[2]
                return rest.partition(end)[0] if end else rest
        return ""

    def _trailer(self, asked: str, last: str, earlier: str) -> str:
        """What some templates write after every conversation: the header of a next answer, or an instruction."""
        closing = TAG.search(asked)
        prompted = without_unfinished_tag(commonprefix([asked, self.header]))
        for split in (closing.end(), 0) if closing else ():
            trailer = asked[split:]
            # An EOS after every conversation is neither.
            says_more = prompted[split:].strip() not in earlier or TAG.sub("", trailer).strip()
            if says_more and TAG.match(trailer) and trailer not in earlier and last.endswith(trailer):
                return trailer
        return ""

    def _ending(self, last: str, earlier: str, is_open: bool) -> Ending:
        last = last.removesuffix(self.trailer)
        tag = TAG.match(earlier, len(last)) if is_open and earlier.startswith(last) else None
        return Ending(last, earlier, tag[0] if tag else "")
