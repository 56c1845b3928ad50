"""The loss mask: which characters of a rendered conversation carry loss, for any chat template.

Where a template has no generation markers, the conversation is rendered again with a unique mark at the end of every
text in it. The marks show where each text went, or that the template dropped it, however often its words recur. An
assistant's turn then runs from where the template's own generation prompt ends to where the template would stop if the
turn were the last. Both are measured from the nearest mark, so it does not matter that a template renders earlier turns
differently once more follow.
"""

import copy
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from os.path import commonprefix
from typing import Any, NamedTuple

from xlatune.config import RunConfig
from xlatune.data.chat_template.render import Renderer
from xlatune.data.chat_template.turn_endings import QUESTION, TAG, Endings, without_unfinished_tag
from xlatune.data.notes import Note, Rule
from xlatune.data.types import BadRecord, Chat, Message, Span

REASONING = "reasoning"
REASONING_TAG = re.compile(r"</?(?:\w+:)?(?:think|thinking|thought|reasoning)>|\[/?THINK\]|<\|channel>|<channel\|>")
_MARK = re.compile(r"zq\d+mk7vx")  # letters and digits, which no filter escapes or trims
_REMEDY = "Put {% generation %} markers into the template (chat_template_path), or set assistant_only_loss=false."


def unlearned_turns(chat: Chat, config: RunConfig) -> frozenset[int]:
    prompt = chat.messages[: chat.prompt_turns if config.completion_only_loss else 0]
    return chat.unlearned | {index for index, message in enumerate(prompt) if message["role"] == "assistant"}


def loss_spans(
    chat: Chat, render: Renderer, has_markers: bool, endings: Endings, config: RunConfig, note: Note
) -> tuple[str, list[Span]]:
    """The conversation's text, and what carries loss in it."""
    prompt_turns, unlearned = chat.prompt_turns * config.completion_only_loss, unlearned_turns(chat, config)
    answers = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
    whole, enclosed = render.with_spans(chat.messages, chat.tools, has_markers)
    if not config.assistant_only_loss:
        turns = Marked(chat, render).spans(whole, endings, note) if unlearned or prompt_turns else {}
        starts = (spans[0][0] for turn, spans in turns.items() if turn >= prompt_turns)
        holes = (span for turn in unlearned & turns.keys() for span in turns[turn])
        return whole, _without([(min(starts, default=0) if prompt_turns else 0, len(whole))], holes)
    if has_markers and not unlearned:
        return whole, enclosed
    if has_markers and len(enclosed) == len(answers):
        return whole, [span for turn, span in zip(answers, enclosed, strict=True) if turn not in unlearned]
    turns = Marked(chat, render).spans(whole, endings, note)
    return whole, [span for turn, spans in turns.items() if turn not in unlearned for span in spans]


def with_closers(
    chat: Chat, whole: str, spans: list[Span], endings: Endings, added: Collection[str], note: Note
) -> tuple[str, list[Span]]:
    """Where only the next turn ends an answer, the added token that it begins with becomes the answer's last."""
    closers = [closer for closer in (endings.answer.closer, endings.call.closer) if closer.strip() in added]
    if not (endings.answer.closer and closers):
        return whole, spans
    body, last = whole.removesuffix(endings.trailer), endings.of(chat.messages[-1]).closer
    is_learned = chat.messages[-1]["role"] == "assistant" and any(low < len(body) <= high for low, high in spans)
    if is_learned and last in closers and not body.endswith(last):
        whole, spans = body + last, [(low, min(high, len(body))) for low, high in spans]
    closed = []
    for low, high in spans:
        is_open = low < high and not whole.endswith(tuple(closers), low, high)
        closed.append((low, high + next((len(c) for c in closers if is_open and whole.startswith(c, high)), 0)))
    note(Rule.CLOSER)
    return whole, closed


class Part(NamedTuple):
    """One text of a conversation."""

    turn: int  # -1 for the tools
    what: str


def inline_reasoning_end(message: Message) -> int:
    """Where the reasoning that is written into an answer's text ends. 0 if there is none."""
    text, start = message["content"], 0
    for tag in REASONING_TAG.finditer(text) if message["role"] == "assistant" else ():
        if "/" in tag[0] or tag[0] == "<channel|>":
            return len(text[: tag.start()].rstrip()) if text[start : tag.start()].strip() not in ("", "thought") else 0
        start = tag.end()
    return 0


class Marked:
    def __init__(self, chat: Chat, render: Renderer, has_markers: bool = False) -> None:
        self._chat, self._render = chat, render
        self._messages, self._tools = copy.deepcopy((chat.messages, chat.tools))
        self._marks: dict[str, Part] = {}
        self._lengths: dict[str, int] = {}  # of the text before each mark
        for part, holder, key, end in self._texts():
            text, mark = holder[key], f"zq{len(self._marks)}mk7vx"
            end = end or len(text.rstrip())
            holder[key] = text[:end] + mark + text[end:]
            self._marks[mark], self._lengths[mark] = part, end
        self._text, self._enclosed = render.with_spans(self._messages, self._tools, has_markers)

    def _texts(self) -> Iterator[tuple[Part, dict[str, Any], str, int]]:
        for tool in self._tools or ():
            yield Part(-1, "the tools"), tool["function"], "name", 0
        for turn, message in enumerate(self._messages):
            if message.get("reasoning_content", "").strip():
                yield Part(turn, REASONING), message, "reasoning_content", 0
            if end := inline_reasoning_end(message):
                yield Part(turn, REASONING), message, "content", end
            if message["content"].strip():
                what = "the text beside a tool call" if message.get("tool_calls") else f"a {message['role']} turn"
                yield Part(turn, what.replace("a assistant", "an assistant")), message, "content", 0
            for call in message.get("tool_calls", ()):
                yield Part(turn, "a tool call"), call["function"], "name", 0

    def dropped(self) -> list[Part]:
        return [part for mark, part in self._marks.items() if mark not in self._text]

    def unenclosed(self) -> list[Part]:
        """The texts that are shown, but outside the template's generation markers."""
        enclosed = "".join(self._text[low:high] for low, high in self._enclosed)
        return [part for mark, part in self._marks.items() if mark in self._text and mark not in enclosed]

    def spans(self, whole: str, endings: Endings, note: Note) -> dict[int, list[Span]]:
        """The characters of each assistant's turn in `whole`, the rendering without marks."""
        if _MARK.sub("", self._text) != whole:
            raise BadRecord(f"the chat template rewrites its text, so the answers cannot be found. {_REMEDY}")
        if endings.trailer:
            note(Rule.TRAILER)
        spans = {}
        for turn, message in enumerate(self._messages):
            if message["role"] == "assistant":
                if turn == 0:
                    note(Rule.OPENING_ANSWER)
                start = self._past_header(turn, self._start(turn), endings.prompt, note)
                found = self._around_results(turn, start, self._end(turn, endings.trailer), note)
                spans[turn] = [(self._unmarked(low), self._unmarked(max(low, high))) for low, high in found]
        return spans

    def _unmarked(self, index: int) -> int:
        return len(_MARK.sub("", self._text[:index]))

    def _places(self, turns: range, text: str) -> list[tuple[int, str]]:
        """The marks of `turns`, in the order of `text`."""
        return sorted((text.index(mark), mark) for mark, at in self._marks.items() if at.turn in turns and mark in text)

    def _follow(self, partial: str, turns: range) -> tuple[int, str] | None:
        """From the last mark of `turns` in `partial`: its end in the whole, and what both go on with."""
        own = [mark for _, mark in self._places(turns, partial) if mark in self._text]
        if not own:
            return None
        at, tail = self._text.index(own[-1]) + len(own[-1]), partial.partition(own[-1])[2]
        shared = commonprefix([tail, self._text[at : at + len(tail)]])
        return at, shared if shared == tail else without_unfinished_tag(shared)

    def _after(self, partial: str, turns: range) -> int:
        at, shared = self._follow(partial, turns) or (0, commonprefix([partial, self._text]))
        return at + len(shared)

    def _start(self, turn: int) -> int:
        with suppress(BadRecord):
            if turn:
                return self._after(self._render(self._messages[:turn], self._tools, True), range(-1, turn))
        # With no question before it, a turn has no prompt. It starts as far before its first mark as it would with one.
        own = self._places(range(turn, turn + 1), self._text)
        if not own:
            return len(self._text)
        before, messages = self._text[: own[0][0]], self._chat.messages
        with suppress(BadRecord):
            asked = Marked(replace(self._chat, messages=[*messages[:turn], QUESTION, *messages[turn:]]), self._render)
            prompt = self._render(asked._messages[: turn + 1], asked._tools, True)
            for place, _ in asked._places(range(turn + 1, turn + 2), asked._text)[:1]:
                opening = asked._text[asked._after(prompt, range(-1, turn + 1)) : place]
                return len(before) - len(commonprefix([before[::-1], opening[::-1]]))
        raise BadRecord(f"the answer in turn {turn + 1} cannot be found in the chat template's text. {_REMEDY}")

    def _past_header(self, turn: int, start: int, header: str, note: Note) -> int:
        """Hermes closes a tool's result otherwise once an answer follows, so its prompt is left before the header."""
        for place, mark in self._places(range(turn, turn + 1), self._text)[:1] if header.strip() else ():
            found = self._text.find(header, max(0, start - len(header)), max(0, place - self._lengths[mark]))
            if found >= 0 and found + len(header) > start:
                note(Rule.HEADER)
                return found + len(header)
        return start

    def _end(self, turn: int, trailer: str) -> int:
        if turn == len(self._messages) - 1:
            return len(self._text.removesuffix(trailer))
        try:
            partial = self._render(self._messages[: turn + 1], self._tools)
        except BadRecord:  # some templates insist on a question, and the conversation's own comes later
            partial = self._render([QUESTION, *self._messages[: turn + 1]], self._tools)
        followed = self._follow(partial.removesuffix(trailer), range(turn, turn + 1))
        if followed is None:  # the turn is empty, or dropped
            return 0
        at, shared = followed
        end = at + len(shared)
        # Some templates end a turn only by opening the next, or with another token once it is history.
        if not TAG.search(shared) and (tag := TAG.match(self._text, end)):
            return tag.end()
        return end

    def _around_results(self, turn: int, start: int, end: int, note: Note) -> list[Span]:
        """Gemma 4 writes the results of a turn's calls inside it: after the calls, and before its text."""
        later = self._places(range(turn + 1, len(self._messages)), self._text[start:end])
        if not later:
            return [(start, end)]
        note(Rule.RESULT_IN_ANSWER)
        last = max(self._marks[mark].turn for _, mark in later)
        calling = [*self._messages[:turn], self._messages[turn] | {"content": ""}]
        answered = calling + self._messages[turn + 1 : last + 1]
        pause = self._after(self._render(calling, self._tools), range(turn, turn + 1))
        resumed = self._after(self._render(answered, self._tools, True), range(turn + 1, last + 1))
        if not pause <= start + later[0][0] <= start + later[-1][0] < resumed:
            raise BadRecord(f"the chat template mixes its turns, so the answers cannot be found. {_REMEDY}")
        # The text may end with another token than it would have if the call had been the last word.
        partial = self._render(self._messages[: last + 1], self._tools)
        return [(start, pause), (resumed, self._after(partial, range(turn, turn + 1)))]


def _without(spans: list[Span], holes: Iterable[Span]) -> list[Span]:
    for start, end in holes:
        parts = (part for low, high in spans for part in ((low, min(high, start)), (max(low, end), high)))
        spans = [(low, high) for low, high in parts if low < high]
    return spans
