"""Mark a model's answers to held-out questions: what a run's evaluations and `xlatune eval` both do."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from transformers import TrainerState

from xlatune.config.functions import Function
from xlatune.data.chat_template.render import with_image_parts
from xlatune.data.originals import Original
from xlatune.data.packing import PackedSequences
from xlatune.data.prompt_records import PromptRecord
from xlatune.data.types import Chat, Text
from xlatune.distributed.process_group import ProcessGroup
from xlatune.generation.generator import Answer, Generator
from xlatune.generation.replies import Reader, Reply
from xlatune.generation.sampling import Sampling
from xlatune.grading import functions
from xlatune.grading.marks import Marker
from xlatune.grading.questions import Question
from xlatune.grading.rollout import Rollout
from xlatune.grading.user_code import in_first_process, seeded
from xlatune.utils.console import say
from xlatune.utils.seeds import derive_seed

_MOST_NEW_TOKENS = 1024  # unless more are asked for
_MOST_SECONDS = 600  # for one call of a metric
Marks = dict[str, Any]


class Grading(NamedTuple):
    """How answers are made and judged."""

    metric_funcs: Sequence[Function]
    answer_pattern: str | None
    sampling: Mapping[str, Any]  # the fields of a `Sampling` that were given
    seed: int


class Grader:
    def __init__(
        self, data: PackedSequences, questions: Sequence[Question], reader: Reader, tokenizer: Any, grading: Grading
    ) -> None:
        """What can be checked is checked now, with no weights loaded."""
        self.questions, self._reader, self._tokenizer, self._seed = questions, reader, tokenizer, grading.seed
        self._marker, self.sampling = Marker(questions, grading.answer_pattern), Sampling(**grading.sampling)
        if "max_new_tokens" not in grading.sampling:
            longest = max((len(question.reference) for question in questions), default=0)
            most = min(max(64, 2 * longest), max(longest + 1, _MOST_NEW_TOKENS))
            self.sampling = replace(self.sampling, max_new_tokens=most)
            say(f"An answer may have {most:,} tokens, as the longest reference has {longest:,}.")
        self._originals = _originals(data, questions) if grading.metric_funcs else []
        columns = (name for one in self._originals for name in one.columns)
        self.metrics = functions.metrics(grading.metric_funcs, columns, self.sampling.max_new_tokens, _MOST_SECONDS)

    @property
    def prompts(self) -> list[Sequence[int]]:
        return [question.prompt for question in self.questions]

    def names(self, question: Question) -> list[str]:
        """Of the figures that an answer to it may get."""
        return [*self._marker.names(question), *self.metrics.names]

    def marks(self, answers: Sequence[Answer], generator: Generator, group: ProcessGroup, step: int) -> list[Marks]:
        """Of each answer, with its text. A metric of the user's takes the place of a mark that has its name."""
        replies = [self._reader.read(one.prompt, answer) for one, answer in zip(self.questions, answers, strict=True)]
        found = [
            {"answer": generator.text(self._tokenizer, answer)}
            | self._marker.marks(question, reply, generator.has_stopped(answer))
            for question, answer, reply in zip(self.questions, answers, replies, strict=True)
        ]

        def scores() -> list[list[float | None]]:
            rollouts = list(map(self._rollout, self.questions, self._originals, answers, replies))
            with seeded(derive_seed(self._seed, "metrics")):
                return self.metrics.score(rollouts, TrainerState(global_step=step))[0]

        for marks, own in zip(found, in_first_process(group, scores) if self._originals else (), strict=False):
            marks |= dict(zip(self.metrics.names, own, strict=True))
        return found

    def _rollout(self, question: Question, original: Original, answer: Answer, reply: Reply) -> Rollout:
        """A conversation is given as turns, and a text as a text."""
        content, given = original.contents[0], (question.prompt, answer, question.reference)
        prompt, completion, reference = (self._tokenizer.decode(list(one), skip_special_tokens=True) for one in given)
        if isinstance(content, Chat):
            turns = [at for at, turn in enumerate(content.messages) if turn["role"] == "assistant"]
            end = None if question.record else turns[max(0, len(turns) - 1 - question.later)]
            prompt = with_image_parts(content.messages[:end])
            calls = [{"type": "function", "function": {"name": name, "arguments": own}} for name, own in reply.calls]
            completion = [{"role": "assistant", "content": completion} | ({"tool_calls": calls} if calls else {})]
        elif isinstance(content, Text) and content.spans:
            prompt = content.text[: content.spans[-1][0]] or prompt
        record = question.record or PromptRecord(original.columns, prompt, content, reference)
        return Rollout(original.place, record, question.prompt, answer, completion=completion)


def _originals(data: PackedSequences, questions: Sequence[Question]) -> list[Original]:
    examples = data.examples.where([question.example for question in questions])  # type: ignore[arg-type]
    places = list(zip(examples.table["corpus"].tolist(), examples.of_records("rows").tolist(), strict=True))
    if records := [question.record for question in questions if question.record]:
        names = (f"{examples.corpora[source].name}, record {row + 1}" for source, row in places)
        return [Original(name, one.columns, [one.content]) for name, one in zip(names, records, strict=True)]
    read = {
        number: examples.corpora[number].originals.records({row for source, row in places if source == number})
        for number in {source for source, _ in places}
    }
    return [read[source][row] for source, row in places]
