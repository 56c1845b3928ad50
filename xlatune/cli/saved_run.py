"""The flags that `xlatune eval`, `chat` and `generate` share."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from xlatune.checkpoint.moved_inputs import run_of_model
from xlatune.config.parsing import Parser, add_setting
from xlatune.config.registry import SETTINGS
from xlatune.evaluation.settings import OF_LOADING
from xlatune.generation.sampling import check_effect

_OF_MOVING = {  # in place of the settings' own help
    "model_name_or_path": "Where the base model of a run or an adapter is now.",
    "adapter_name_or_path": "Where the adapter that DPO or GRPO started from is now.",
    "ref_model_name_or_path": "Where the run's reference is now.",
    "teacher_model_name_or_path": "Where the run's teacher is now.",
    "dataset_name": "Where the run's training data is now. For other data, use --eval_dataset_name.",
}
_SAMPLING = {
    "max_new_tokens": (int, "The most tokens in an answer."),
    "temperature": (float, "Sample at this temperature. Unset: greedy."),
    "top_k": (int, "Sample among this many tokens."),
    "top_p": (float, "Sample among the most likely tokens that have this share together."),
    "min_p": (float, "Sample among the tokens that have this share of the most likely one's probability."),
    "repetition_penalty": (float, "As in transformers."),
    "seed": (int, "Of the sampling; default 0."),
}


class SavedRunParser(Parser):
    def __init__(
        self,
        prog: str,
        description: str,
        settings: Sequence[str],
        helps: Mapping[str, str] | None = None,
        takes_several: bool = False,
    ) -> None:
        """`helps` stand in for some of the settings' own."""
        super().__init__(prog, description)
        self.usage, self._settings = (
            f"%(prog)s MODEL_OR_RUN{' ...' * takes_several} [options]",
            (*settings, *OF_LOADING),
        )
        self.add_argument(
            "source",
            metavar="MODEL_OR_RUN",
            nargs="+" if takes_several else None,
            help="A run's output_dir, a checkpoint, an export or any model.",
        )
        self.add_argument("--json_file", help=argparse.SUPPRESS)  # for a notebook, which shows what is printed
        answering = self.add_argument_group("Answers")
        for name, (kind, text) in _SAMPLING.items():
            answering.add_argument(f"--{name}", type=kind, default=argparse.SUPPRESS, metavar="X", help=text)
        group = self.add_argument_group("Settings. Unset: those of the run, on the best hardware here")
        for entry in (entry for entry in SETTINGS.values() if entry.name in self._settings):
            add_setting(group, entry, {**_OF_MOVING, **(helps or {})}.get(entry.name, entry.metadata["help"]))

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        """With the settings that were given under "changes", and the fields of a `Sampling` under "sampling"."""
        given = super().read(argv)
        changes = {name: given.pop(name) for name in self._settings if name in given}
        changes = {name: v[0] if isinstance(v, list) and len(v) == 1 else v for name, v in changes.items()}
        sampling = {name: given.pop(name) for name in _SAMPLING if name in given}
        check_effect(sampling)
        source = given["source"]
        source = list(map(run_of_model, source)) if isinstance(source, list) else run_of_model(source)
        return given | {"source": source, "changes": changes, "sampling": sampling}
