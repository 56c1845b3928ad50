"""`xlatune generate`."""

import argparse
import pickle
from collections.abc import Sequence
from pathlib import Path

from xlatune.cli.saved_run import SavedRunParser
from xlatune.inference import api
from xlatune.inference.options import SETTINGS

SUMMARY = "Answer a file of prompts, with a hub model, an export, a run or a checkpoint."
_HELP = {
    "dataset_name": "The prompts: a file, a folder, a glob or a hub id. Answers in it are left out.",
    "dataset_train_split": "The split or slice to answer, such as test[:100]; default train.",
    "dataset_completion_field": "The column of answers, if it could be taken for the prompt.",
    "max_minutes": "Stop before this time is up. The same command goes on.",
    "device_memory_gib": "Use no more than this of each device.",
}


def run(argv: Sequence[str]) -> int:
    parser = SavedRunParser("xlatune generate", SUMMARY, SETTINGS, _HELP)
    parser.add_argument("--output_file", required=True, metavar="FILE", help="Ends in .jsonl, .csv or .parquet.")
    parser.add_argument("--num_generations", type=int, metavar="N", help="Answers to each prompt; default 1.")
    parser.add_switch("--logprobs", "Add each answer's token_ids, and their log_probs at temperature 1.")
    parser.add_switch("--base", "Let the base model of a run or an adapter answer.")
    parser.add_switch("--overwrite", "Begin output_file anew, whatever it holds.")
    parser.add_argument("--chat_template_kwargs", metavar="JSON", help="Such as enable_thinking.")
    parser.add_argument("--pickled_prompts", help=argparse.SUPPRESS)  # a notebook's, which it has just written
    given = parser.read(argv)
    source, output_file, pickled = given.pop("source"), given.pop("output_file"), given.pop("pickled_prompts")
    del given["json_file"]
    data = pickle.loads(Path(pickled).read_bytes()) if pickled else None
    api.run(source, given.pop("changes") | given.pop("sampling") | given, data, output_file)
    return 0
