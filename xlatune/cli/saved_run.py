"""The flags that `xlatune eval` and `xlatune chat` share."""

import argparse
from collections.abc import Sequence
from typing import Any

from xlatune.checkpoint.moved_inputs import run_of_model
from xlatune.config.parsing import Parser, add_setting
from xlatune.config.registry import SETTINGS

_OF_LOADING = ("model_name_or_path", "trust_remote_code", "dtype", "backend", "num_devices", "mesh", "xla_strategy")
_OF_MOVING = {  # in place of the settings' own help
    "model_name_or_path": "Where the run's base model is now.",
    "adapter_name_or_path": "Where the adapter that preference tuning started from is now.",
    "ref_model_name_or_path": "Where the run's reference is now.",
    "dataset_name": "Where the run's training data is now. For other data, use --eval_dataset_name.",
}
_SAMPLING = {
    "max_new_tokens": (int, "The most tokens in an answer."),
    "temperature": (float, "Sample at this temperature. Unset: greedy."),
    "top_k": (int, "Sample among this many tokens."),
    "top_p": (float, "Sample among the most likely tokens that have this share together."),
    "repetition_penalty": (float, "As in transformers."),
    "seed": (int, "Of the sampling; default 0."),
}


class SavedRunParser(Parser):
    def __init__(self, prog: str, description: str, settings: Sequence[str]) -> None:
        super().__init__(prog, description)
        self.usage, self._settings = "%(prog)s RUN [options]", (*settings, "adapter_name_or_path", *_OF_LOADING)
        self.add_argument("source", metavar="RUN", help="A run's output_dir, or one of its checkpoints.")
        self.add_argument("--json_file", help=argparse.SUPPRESS)  # for a notebook, which shows what is printed
        answering = self.add_argument_group("Answers")
        for name, (kind, text) in _SAMPLING.items():
            answering.add_argument(f"--{name}", type=kind, default=argparse.SUPPRESS, metavar="X", help=text)
        group = self.add_argument_group("Settings. Unset: those of the run, on the best hardware here")
        for entry in (entry for entry in SETTINGS.values() if entry.name in self._settings):
            add_setting(group, entry, _OF_MOVING.get(entry.name, entry.metadata["help"]))

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        """With the settings that were given under "changes", and the fields of a `Sampling` under "sampling"."""
        given = super().read(argv)
        changes = {name: given.pop(name) for name in self._settings if name in given}
        changes = {name: v[0] if isinstance(v, list) and len(v) == 1 else v for name, v in changes.items()}
        sampling = {name: given.pop(name) for name in _SAMPLING if name in given}
        if (idle := sampling.keys() & {"top_k", "top_p", "seed"}) and not sampling.get("temperature"):
            self.error(f"--{min(idle)} would have no effect on a greedy answer. Add --temperature")
        return given | {"source": run_of_model(given["source"]), "changes": changes, "sampling": sampling}
