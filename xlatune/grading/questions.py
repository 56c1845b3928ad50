"""The questions in held-out examples, each with the data's own answer."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from xlatune.data.cache import Corpus
from xlatune.data.examples import Examples
from xlatune.data.packing import PackedSequences
from xlatune.data.prompt_records import PromptRecord
from xlatune.data.sampler import shuffled
from xlatune.data.types import DOCUMENT, Prompt
from xlatune.errors import UserError
from xlatune.generation.replies import Reader, Reply
from xlatune.utils.console import warn


class Question(NamedTuple):
    prompt: Prompt
    reference: list[int]
    reply: Reply  # the reference, read
    example: int  # the answers of one conversation are no independent evidence
    set_name: str | None
    later: int  # answers that follow it in its conversation
    record: PromptRecord | None = None  # in a set of prompts, whose answers are at most a column


class _Stretch(NamedTuple):
    example: int
    source: int
    corpus: Corpus
    record: int
    whole: slice  # from the example's start to its record's end


def questions_in(
    data: PackedSequences, chosen: np.ndarray, reader: Reader, stop_tokens: Sequence[int]
) -> list[Question]:
    """Each chosen example's last answer, and every earlier one that calls a tool. One that was cut is whole here."""
    if data.examples.corpora[0].records is not None:
        return _of_prompts(data, chosen, reader.encode)
    names, found, stretches = data.set_names(), [], list(_stretches(data.examples, chosen))
    unmarked = [one for one in stretches if not one.corpus.originals.masks_only_answers(one.corpus.kinds[one.record])]
    masks: dict[bytes, np.ndarray] = {}
    for source, corpus in {one.source: one.corpus for one in unmarked}.items():
        masks |= corpus.originals.answer_masks(
            {int(corpus.rows[one.record]) for one in unmarked if one.source == source}
        )
    for example, _, corpus, record, whole in stretches:
        tokens, kind, trained = corpus.tokens[whole], corpus.kinds[record], corpus.loss_mask[whole]
        if not corpus.originals.masks_only_answers(kind):
            trained = masks.get(tokens.tobytes(), np.zeros(0, bool))
        images = corpus.images.within(whole.start, len(tokens)) if corpus.images else []
        edges = np.flatnonzero(np.diff(trained, prepend=False, append=False))
        spans = [(low, high) for low, high in edges.reshape(-1, 2) if low > 1]
        for later, (low, high) in zip(reversed(range(len(spans))), spans, strict=True):
            prompt = Prompt(tokens[:low], [one for one in images if one.start < low])
            reference = tokens[low:high].tolist()
            stops = [place for place, token in enumerate(reference) if token in stop_tokens]
            reference = reference[: stops[-1] + 1] if stops else reference
            if (reply := reader.read(prompt, reference)).calls or not later:
                found.append(Question(prompt, reference, reply, example, names[example], later))
    if not found:
        raise UserError(
            "Generated answers need questions with answers, and the evaluation data is plain text. "
            "To answer prompts alone, use `xlatune generate`."
        )
    return found


def _of_prompts(data: PackedSequences, chosen: np.ndarray, encode: Callable[[str], list[int]]) -> list[Question]:
    examples, names, records, found = data.examples, data.set_names(), data.examples.records(), []
    for number in chosen.tolist():
        corpus, prompt = examples.corpora[examples.table["corpus"][number]], examples[number]
        record = corpus.originals.encoder.read(corpus.record(records[number]))
        text = "" if record.reference is None else str(record.reference)
        found.append(
            Question(Prompt(prompt.tokens), encode(text), Reply(text.strip(), []), number, names[number], 0, record)
        )
    return found


def _stretches(examples: Examples, chosen: np.ndarray) -> Iterator[_Stretch]:
    """No bad answer is a reference."""
    records = examples.records()
    for example in chosen.tolist():
        source, start, *_ = examples.table[example].item()
        corpus, record = examples.corpora[source], int(records[example])
        has_answer = corpus.kinds[record] != DOCUMENT or corpus.originals.has_response_template
        if has_answer and ("label" not in corpus.values or corpus.values["label"][record]):
            yield _Stretch(example, source, corpus, record, slice(start, corpus.ends[record]))


def drawn(questions: Sequence[Question], positions: int | None, count: int | None, seed: int) -> list[Question]:
    """`count` of those that the model can go on from, in their order."""
    fitting = [question for question in questions if len(question.prompt) <= (positions or np.inf)]
    if too_long := len(questions) - len(fitting):
        warn(f"{too_long:,} question(s) are longer than the {positions:,} tokens that this model can go on from.")
    return [fitting[number] for number in sorted(shuffled(len(fitting), seed, "questions")[:count])]
