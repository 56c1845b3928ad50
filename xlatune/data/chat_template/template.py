"""Choose how to render each conversation, so that the chat template loses none of it."""

import datetime
import json
import re
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from trl.chat_template_utils import get_training_chat_template, has_generation_markers

from xlatune.config import RunConfig
from xlatune.data.chat_template.fallbacks import THINKING_SWITCHES, fallbacks, last_question
from xlatune.data.chat_template.loss_mask import (
    REASONING,
    REASONING_TAG,
    Marked,
    inline_reasoning_end,
    loss_spans,
    unlearned_turns,
    with_closers,
)
from xlatune.data.chat_template.render import Renderer
from xlatune.data.chat_template.turn_endings import ANSWER, CALLING, QUESTION, TOOLS, Endings
from xlatune.data.notes import Kind, Note, Remark, Rule, as_remark, is_lenient, texts_of, warning
from xlatune.data.types import SLOT, BadRecord, Chat, Span

_RESERVED = {"chat_template", "tools", "add_generation_prompt", "continue_final_message"}
_RESERVED |= {"return_assistant_tokens_mask"}
_TIME_OF_DAY = re.compile(r"strftime_now\([^)]*%-?[HIMSRTXcfprs]")


@dataclass(frozen=True)
class _Probe:
    """What one way to render a conversation does to it."""

    render: Renderer
    has_markers: bool
    refusal: BadRecord | None = None
    lost: frozenset[str] = frozenset()
    hides_earlier_reasoning: bool = False
    leaves_reasoning_untrained: bool = False


@dataclass(frozen=True)
class _Plan:
    """How all conversations of one outline are rendered."""

    render: Renderer
    has_markers: bool
    endings: Endings
    remarks: list[Remark | str]


class Template:
    def __init__(
        self, tokenizer: Any, config: RunConfig, date: datetime.date | None = None, to_train: bool = True
    ) -> None:
        """Only `to_train` does trl's training template take the place of the model's own."""
        self._config, self._tokens, self._date = config, tokenizer.special_tokens_map, date
        self._added = tokenizer.get_added_vocab().keys()
        own = tokenizer.chat_template
        self._text: Any
        self._text = own.get("default") or next(iter(own.values())) if isinstance(own, dict) else own
        with suppress(Exception):  # trl tries a template that it does not know, which can raise anything
            self._text = (to_train and get_training_chat_template(tokenizer)) or self._text
        self._text_for_tools = own.get("tool_use", self._text) if isinstance(own, dict) else self._text
        self._plans: dict[Hashable, _Plan] = {}
        self._endings: dict[Hashable, Endings] = {}

    def endings(self) -> list[Endings]:
        """Of conversations without tools, and with them."""
        chats = Chat([QUESTION, ANSWER]), Chat([QUESTION, CALLING], tools=TOOLS)
        return [self._endings_of(self._best(chat, frozenset())[0].render) for chat in chats]

    def switches(self, chat: Chat) -> dict[str, bool]:
        """Those that the conversation needs, for its reasoning to be trained."""
        remarks = map(as_remark, self._plan(chat, unlearned_turns(chat, self._config)).remarks)
        return dict.fromkeys(texts_of(remarks, Kind.SWITCH), True)

    def render(self, chat: Chat, note: Note) -> tuple[str, list[Span]]:
        plan, render = self._planned(chat, note)
        whole, spans = loss_spans(chat, render, plan.has_markers, plan.endings, self._config, note)
        return with_closers(chat, whole, spans, plan.endings, self._added, note)

    def prompt(self, chat: Chat, note: Note) -> str:
        """The text up to the next answer, in the form that the conversation would be trained in with that answer."""
        return self._before_answer(chat, note)(chat.messages, chat.tools, True)

    def whole(self, chat: Chat, note: Note) -> str:
        """With no header for a further answer."""
        is_answered = chat.messages[-1]["role"] == "assistant"
        render = self._planned(chat, note)[1] if is_answered else self._before_answer(chat, note)
        return render(chat.messages, chat.tools, False)

    def _before_answer(self, chat: Chat, note: Note) -> Renderer:
        answered = replace(chat, messages=[*chat.messages, ANSWER], prompt_turns=len(chat.messages))
        return self._planned(answered, note)[1]

    def _planned(self, chat: Chat, note: Note) -> tuple[_Plan, Renderer]:
        plan = self._plan(chat, unlearned_turns(chat, self._config))
        for remark in plan.remarks:
            note(remark)
        if "documents" not in chat.template_options:
            return plan, plan.render
        documents = {"documents": chat.template_options["documents"]}
        return plan, replace(plan.render, variables=plan.render.variables | documents)

    def _plan(self, chat: Chat, unlearned: frozenset[int]) -> _Plan:
        """What a template makes of a conversation depends on its outline, so each outline is tried once."""
        options = chat.template_options | {"documents": bool(chat.template_options.get("documents"))}
        outline: list[Hashable] = [bool(chat.tools), repr(options)]
        for turn, message in enumerate(chat.messages):
            reasoning = bool(message.get("reasoning_content", "").strip()), bool(inline_reasoning_end(message))
            texts = bool(message["content"].strip()), len(message.get("tool_calls", ())), *reasoning
            outline.append((message["role"], SLOT in message["content"], *texts, any(reasoning) and turn in unlearned))
        if (key := tuple(outline)) not in self._plans:
            probe, remarks = self._best(chat, unlearned)
            remarks += self._verdict(probe) + self._thinking_off(chat, probe.render)
            self._plans[key] = _Plan(probe.render, probe.has_markers, self._endings_of(probe.render), remarks)
        return self._plans[key]

    def _thinking_off(self, chat: Chat, render: Renderer) -> list[Remark | str]:
        """Where the template's prompt opens a reasoning, an answer without one is trained after the other prompt."""
        endings = self._endings_of(render)
        if any(m.get("reasoning_content", "").strip() or inline_reasoning_end(m) for m in chat.messages):
            return []
        for name in THINKING_SWITCHES if REASONING_TAG.search(endings.prompt) else ():
            prompt = self._endings_of(replace(render, variables=render.variables | {name: False})).prompt
            if name not in render.variables and prompt != endings.prompt and endings.header.endswith(prompt):
                return [Remark(Kind.OPTION, json.dumps([name, False]))]
        return []

    def _endings_of(self, render: Renderer) -> Endings:
        key = render.text, repr(render.variables), render.rewrites, repr(render.no_tools)
        if key not in self._endings:
            self._endings[key] = Endings(render)
        return self._endings[key]

    def _best(self, chat: Chat, unlearned: frozenset[int]) -> tuple[_Probe, list[Remark | str]]:
        """The usual form of the conversation, unless the template does better with another."""
        if reserved := _RESERVED & chat.template_options.keys():  # a data file must not bring a template of its own
            raise BadRecord(f"chat_template_kwargs may not set {', '.join(sorted(reserved))}.")
        text = self._text_for_tools if chat.tools else self._text
        best = self._try(chat, Renderer(text, self._tokens | chat.template_options, self._date), unlearned)
        remarks: list[Remark | str] = []
        for fallback, told, *others in fallbacks(chat):
            if not (best.refusal or self._faults(best)):
                break
            with suppress(BadRecord):
                probe = self._try(chat, other, unlearned) if (other := fallback(best.render)) else best
                fixes = best.refusal or (self._faults(probe) < self._faults(best) and probe.lost <= best.lost)
                if fixes and not probe.refusal:
                    best = probe
                    remarks += [told, Rule.FALLBACK, *others]
        return best, remarks

    def _faults(self, probe: _Probe) -> frozenset[str]:
        # Whoever allows content to be dropped does not mean the questions.
        lost = probe.lost & {"a user turn"} if self._config.allow_dropped_content else probe.lost
        return lost | {"untrained reasoning"} if probe.leaves_reasoning_untrained else lost

    def _try(self, chat: Chat, render: Renderer, unlearned: frozenset[int]) -> _Probe:
        probe = _Probe(render, has_generation_markers(render.text))
        try:
            marked = Marked(chat, render, probe.has_markers)
        except BadRecord as refusal:
            return replace(probe, refusal=refusal)
        asked = last_question(chat.messages)
        hidden = [part for part in marked.dropped() if part.what == REASONING and part.turn < asked]
        untrained = marked.unenclosed() if probe.has_markers and self._config.assistant_only_loss else []
        return replace(
            probe,
            lost=frozenset(part.what for part in marked.dropped() if part not in hidden),
            hides_earlier_reasoning=bool(hidden),
            leaves_reasoning_untrained=any(p.what == REASONING and p.turn not in unlearned for p in untrained),
        )

    def _verdict(self, probe: _Probe) -> list[Remark | str]:
        """Refuses the conversation, or gives the remarks on it."""
        if probe.refusal:
            raise probe.refusal
        if probe.lost and not self._config.allow_dropped_content:
            raise BadRecord(
                f"the chat template would drop {' and '.join(sorted(probe.lost))}. Choose one that renders it with "
                "chat_template_path (`chatml` is built in), or set allow_dropped_content=true."
            )
        remarks: list[Remark | str] = [warning(f"the chat template drops {what}") for what in sorted(probe.lost)]
        if probe.hides_earlier_reasoning:
            remarks.append("the chat template leaves out the reasoning of earlier answers, as it does at inference")
        if probe.leaves_reasoning_untrained:
            untrained = "the reasoning is shown to the model but not trained"
            if not (self._config.allow_dropped_content or is_lenient()):
                raise BadRecord(
                    f"{untrained}, as the chat template's generation markers leave it out. Remove any "
                    "chat_template_kwargs that switch thinking off, choose a template that marks it with "
                    "chat_template_path (`chatml` is built in), or set allow_dropped_content=true."
                )
            remarks.append(warning(untrained))
        if probe.render.draws or _TIME_OF_DAY.search(probe.render.text):
            remarks.append(Rule.FIXED_TEXT)
        return remarks
