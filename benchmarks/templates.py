"""Published chat templates, on a fixed set of conversations, against rules that need no oracle.

python -m benchmarks.templates [FOLDER_OF_JINJA_FILES ...] [--details]

trl's stock templates are always taken. Each text of a conversation is unique, so the rules find it in the decoded
tokens by a plain search, and share nothing with the way in which xlatune finds the turns.
"""

import argparse
import datetime
import io
import os
import re
import tempfile
from collections import Counter
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass, field
from itertools import dropwhile
from pathlib import Path
from unittest import mock

import numpy as np
import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

from benchmarks.children import print_table
from xlatune import SFTConfig, UserError
from xlatune.data.build import DataRequest, build_data
from xlatune.data.chat_template.stop_tokens import saved_stop_tokens
from xlatune.data.encoder import Encoder
from xlatune.data.tokenize import ModelLimits
from xlatune.data.types import Item

TRL = Path(trl.__file__).with_name("chat_templates")
TAG = re.compile(r"<[^<>\s'\"=]+>|\[/?[A-Z][A-Z_]+\]|\[\|\w+\|\]")
CONFIG = SFTConfig(model_name_or_path="unused", output_dir="unused", max_length=2**15, dataset_num_proc=1)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(*ports):
    return [{"type": "function", "function": {"name": "tide", "arguments": {"port": port}}} for port in ports]


PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A harbour."}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Looks up high water.", "parameters": PORT}}]
ASK, ASK_AGAIN = turn("user", "Name a river."), turn("user", "And another?")
ANSWER, ANSWER_AGAIN = turn("assistant", "The Loire."), turn("assistant", "The Ebro.")
CALL, RESULT = turn("assistant", "", tool_calls=calls("Brest")), turn("tool", "14:05, 6.1 m")
REASONED = ANSWER | {"reasoning_content": "France has long ones."}
CONVERSATIONS = {
    "one answer": [ASK, ANSWER],
    "a system turn": [turn("system", "Speak like a ferryman."), ASK, ANSWER],
    "two answers": [ASK, ANSWER, ASK_AGAIN, ANSWER_AGAIN],
    "an answer of weight 0": [ASK, ANSWER | {"weight": 0}, ASK_AGAIN, ANSWER_AGAIN],
    "the assistant opens": [turn("assistant", "Welcome aboard."), ASK, ANSWER],
    "a question is last": [ASK, ANSWER, ASK_AGAIN],
    "reasoning in a field": [ASK, REASONED],
    "reasoning in the text": [ASK, turn("assistant", "<think>\nFrance has long ones.\n</think>\n\nThe Loire.")],
    "reasoning twice": [ASK, REASONED, ASK_AGAIN, ANSWER_AGAIN | {"reasoning_content": "Spain is next door."}],
    "a call is last": [ASK, CALL],
    "a call and its result": [ASK, CALL, RESULT, ANSWER],
    "text beside a call": [ASK, CALL | {"content": "Checking now."}, RESULT, ANSWER],
    "two calls at once": [
        ASK,
        CALL | {"tool_calls": calls("Brest", "Vigo")},
        RESULT,
        turn("tool", "9:40, 3 m"),
        ANSWER,
    ],
}
CAUSES = {
    "The template drops tools, calls or results": "would drop.*(the tools|a tool turn|(?<!beside )a tool call)",
    "The template drops reasoning": "would drop.*reasoning",
    "The template drops the text beside a call": "would drop the text beside",
    "The template drops a turn": "would drop",
    "The template raises an error, such as on the order of the roles": "template refuses it",
    "The template is not valid Jinja": "not valid Jinja",
    "The answers cannot be found": "cannot be found",
    "The model would not learn to stop": "ends in no trained stop token",
    "The template writes a stop token inside an answer": "stand inside an answer",
    "The reasoning would not be trained": "shown to the model but not trained",
}


def record(messages):
    return {"messages": messages} | ({"tools": TOOLS} if any("tool_calls" in message for message in messages) else {})


def gather(folders):
    """Each distinct text, under the first name that it has."""
    names = {}
    for folder in folders:
        for path in sorted(Path(folder).glob("*.jinja")):
            if not path.stem.endswith("_training"):
                names.setdefault(path.read_text().removesuffix("\n"), f"{path.parent.name}/{path.stem}")
    return {name: text for text, name in names.items()}


def tokenizer_for(template):
    """One token a byte, and a special token for each tag. Its EOS is `</s>`, whatever the template ends turns with."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tags = set(TAG.findall(template))
    for name in ("a system turn", "two answers", "a call and its result"):  # some tags are put together from a role
        with suppress(Exception):
            tags.update(TAG.findall(tokenizer.apply_chat_template(CONVERSATIONS[name], tokenize=False)))
    tokenizer.add_tokens(sorted(tags), special_tokens=True)
    return tokenizer


@dataclass
class Outcome:
    refusal: str = ""
    said: str = ""
    pieces: list[str] = field(default_factory=list)  # each token's text
    trained: list[bool] = field(default_factory=list)
    stops: set[str] = field(default_factory=set)
    faults: list[str] = field(default_factory=list)

    def find(self, words):
        """The tokens of each place where the words stand."""
        owners = np.repeat(np.arange(len(self.pieces)), [len(piece) for piece in self.pieces])
        found = re.finditer(re.escape(words), "".join(self.pieces))
        return [range(owners[match.start()], owners[match.end() - 1] + 1) for match in found]

    def shown(self):
        flags = [False, *self.trained, False]
        edges = ["«" * (now > before) + "»" * (now < before) for before, now in zip(flags, flags[1:], strict=False)]
        return "".join(edge + piece for edge, piece in zip(edges, [*self.pieces, ""], strict=True))


def run(tokenizer, messages):
    try:
        with redirect_stderr(io.StringIO()) as said:
            data = build_data(
                DataRequest(CONFIG, tokenizer, ModelLimits(None, None, len(tokenizer)), 1, [record(messages)])
            )
    except UserError as error:
        return Outcome(refusal=str(error))
    except Exception as error:
        return Outcome(faults=[f"a traceback: {error!r}"])
    tokens, trained = data.as_read[0]
    text_of = {token: tokenizer.decode([token]) for token in set(tokens.tolist())}
    stops = {tokenizer.decode([token]) for token in saved_stop_tokens(data.end_tokens, None, data.tokenizer)}
    return Outcome("", said.getvalue(), [text_of[token] for token in tokens.tolist()], trained.tolist(), stops)


def texts_of(message):
    """Each text of a turn, and whether it is reasoning."""
    inline, _, content = message["content"].removeprefix("<think>").rpartition("</think>")
    texts = [(message.get("reasoning_content", inline), True), (content, False)]
    texts += [(call["function"]["arguments"]["port"], False) for call in message.get("tool_calls", ())]
    return [(text.strip(), is_reasoning) for text, is_reasoning in texts if text.strip()]


def mask_faults(outcome, messages):
    if re.search(r"""["']type["']: ["'](text|thinking)""", "".join(outcome.pieces)):
        yield "a text is printed as a data structure"
    for message in [*messages, turn("tool schema", TOOLS[0]["function"]["description"])]:
        learned = message["role"] == "assistant" and message.get("weight", 1)
        for text, is_reasoning in texts_of(message):
            places = [[outcome.trained[token] for token in place] for place in outcome.find(text)]
            if not learned and any(map(any, places)):
                yield f"{message['role']} text is trained that should not be"
            elif learned and not any(map(all, places)):
                is_told = not places and "leaves out the reasoning" in outcome.said
                if not (is_reasoning and is_told and message is not messages[-1]):
                    yield "reasoning is not trained" if is_reasoning else "an answer is not trained"


def stop_faults(outcome, messages, stops):
    """`stops` are those of all the template's conversations, as a data set that held them all would save."""
    pieces, trained = outcome.pieces, outcome.trained
    answers = [message for message in messages if message["role"] == "assistant" and message.get("weight", 1)]
    before = 0  # the end of the answer before
    for answer in answers:
        places = [place for text, _ in texts_of(answer) for place in outcome.find(text) if trained[place[0]]]
        if not places:
            continue
        start, end = min(place.start for place in places), max(place.stop for place in places)
        opening = next(token for token in range(start, 0, -1) if not trained[token - 1])
        inside, before = range(opening if opening >= before else start, end), end
        # A model that writes its text after the result of its call has to stop for that result.
        waits = any(place.start in inside for place in outcome.find(RESULT["content"]))
        if any(pieces[token] in stops and trained[token] for token in inside) and not waits:
            yield "a stop token is inside an answer"
        if answer is answers[-1]:
            tail = [piece for piece, flag in zip(pieces[end:], trained[end:], strict=True) if flag and piece.strip()]
            if not tail or tail[-1] not in outcome.stops:
                yield "the last answer does not end in a trained stop token"
            elif any(piece not in stops for piece in dropwhile(lambda piece: piece not in stops, tail)):
                yield "more is trained after the stop token"
    if messages == CONVERSATIONS["two answers"]:
        # A header is what leads from a question to its answer, and not from an answer to the next question.
        question, answer, again, _ = (outcome.find(message["content"])[0] for message in messages)
        header = set(pieces[question.stop : answer.start]) - set(pieces[answer.stop : again.start])
        closing = next((piece for piece in pieces[question.stop : answer.start] if len(piece) > 1), None)
        if stops & (header - {closing}):
            yield "a header is a stop token"


def depends_on_the_day(tokenizer, messages):
    """Encodes for one run's date, under two clocks."""
    seen = []
    for now in (datetime.datetime(2031, 5, 6, 7, 8), datetime.datetime(2032, 9, 10, 11, 12)):
        with mock.patch.object(chat_template_utils, "datetime", mock.Mock(now=lambda now=now: now)):
            encoder = Encoder(tokenizer, CONFIG, len(tokenizer), datetime.date(2030, 1, 2))
            seen.append(encoder.encode([Item("", record(messages))])[0][0].tokens.tolist())
    return seen[0] != seen[1]


def check(template):
    """The outcome of each conversation."""
    tokenizer = tokenizer_for(template)
    outcomes = {name: run(tokenizer, messages) for name, messages in CONVERSATIONS.items()}
    stops = set().union(*(outcome.stops for outcome in outcomes.values()))
    for name, outcome in outcomes.items():
        if outcome.pieces:
            messages = CONVERSATIONS[name]
            outcome.faults += [*mask_faults(outcome, messages), *stop_faults(outcome, messages, stops)]
            if name in ("one answer", "a call is last") and depends_on_the_day(tokenizer, messages):
                outcome.faults.append("the tokens depend on the day")
    return outcomes


def verdict(outcome):
    if outcome.faults:
        return f"WRONG: {outcome.faults[0].partition(':')[0]}"
    if outcome.refusal:
        causes = (cause for cause, words in CAUSES.items() if re.search(words, outcome.refusal))
        return next((f"Refused. {cause}" for cause in causes), "WRONG: refused with no known cause")
    return "Clean"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", help="of .jinja files")
    parser.add_argument("--details", action="store_true", help="print each pair that is not clean")
    arguments = parser.parse_args()
    templates, pairs, names = gather([TRL, *arguments.folders]), Counter(), {}
    with tempfile.TemporaryDirectory() as os.environ["XLATUNE_CACHE"]:
        for name, template in templates.items():
            for conversation, outcome in check(template).items():
                pairs[found := verdict(outcome)] += 1
                names.setdefault(found, set()).add(name)
                if found.startswith("WRONG") or (arguments.details and found != "Clean"):
                    print(f"{name}, {conversation}: {found}. {outcome.refusal or outcome.shown()[-400:]!r}")
    print(f"{len(templates)} templates, {len(CONVERSATIONS)} conversations, {pairs.total():,} pairs")
    print_table(["Outcome", "Pairs", "Templates"], ([key, f"{pairs[key]:,}", len(names[key])] for key in sorted(pairs)))
    return any(found.startswith("WRONG") for found in pairs)


if __name__ == "__main__":
    raise SystemExit(main())
