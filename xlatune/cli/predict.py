"""`xlatune predict`."""

import argparse
import pickle
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from xlatune.config import ClassificationConfig, RewardConfig
from xlatune.config.parsing import Parser, add_setting
from xlatune.inference import api
from xlatune.inference.options import OF_PREDICTING

SUMMARY = "Label or score a file of records, with a classifier, its folds or a reward model."
_HELP = {
    "dataset_name": "The records: a file, a folder, a glob or a hub id.",
    "dataset_train_split": "The split or slice to read, such as test[:100]; default train.",
    "dataset_text_field": "The columns that stand for those the model was trained on, in their order.",
    "model_name_or_path": "Where the base model of a run or an adapter is now.",
    "max_minutes": "Stop before this time is up. The same command goes on.",
}


def run(argv: Sequence[str]) -> int:
    parser = Parser("xlatune predict", SUMMARY)
    parser.usage = "%(prog)s RUN --dataset_name DATA --output_file FILE [options]"
    parser.add_argument("source", metavar="RUN", help="A run's output_dir, a checkpoint, an export or a hub id.")
    parser.add_argument("--output_file", required=True, metavar="FILE", help="Ends in .jsonl, .csv or .parquet.")
    parser.add_switch("--overwrite", "Begin output_file anew, whatever it holds.")
    parser.add_argument("--pickled_records", help=argparse.SUPPRESS)  # a notebook's, which it has just written
    group = parser.add_argument_group("Settings. Unset: those of the run, on the best hardware here")
    entries = {entry.name: entry for kind in (RewardConfig, ClassificationConfig) for entry in fields(kind)}
    for name in OF_PREDICTING:
        add_setting(group, entries[name], _HELP.get(name, entries[name].metadata["help"]))
    given = parser.read(argv)
    source, output_file, pickled = given.pop("source"), given.pop("output_file"), given.pop("pickled_records")
    api.run_predict(source, given, pickle.loads(Path(pickled).read_bytes()) if pickled else None, output_file)
    return 0
