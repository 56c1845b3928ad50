"""The names in a run's folder and in a model's."""

import re

from upath import UPath

RUN, PLOT, SAMPLES, MANIFEST = "run.json", "loss.svg", "samples.jsonl", ".xlatune-files.json"
REPORT, EVALUATION, ANSWERS = "report.html", "evaluation.json", "answers.jsonl"
DIGESTS, COMPLETIONS = "train_digests.npy", "completions.jsonl"
TASK, FOLDS, OUT_OF_FOLD = "classifier.json", "folds.json", "out_of_fold.csv"
SWEEP, COMPARISON, COMPARISON_PAGE = "sweep.json", "comparison.json", "comparison.html"
TEACHER_STATES = ".teacher-states"
REFERENCE = "reference.npz"  # no safetensors, all of which a server may take for the model
ADAPTER_CONFIG, MODEL_CONFIG, TEMPLATES = "adapter_config.json", "config.json", "additional_chat_templates"
GENERATION = "generation_config.json"
CARD, CARD_MARK = "README.md", "generated_from_xlatune"
TEXT_TAG = "text-completion"  # in the card of a model that learned plain text, whatever template it has
QUANTIZATION = "base_model_quantization"  # in the card of an adapter: the settings that rounded its base
_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_SIDE_FILES = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|generation_config|chat_template)\.json"
    rf"|chat_template\.jinja|{TEMPLATES}/.*\.jinja"
)


def holds_model(folder: UPath) -> bool:
    return any((folder / name).exists() for name in (ADAPTER_CONFIG, MODEL_CONFIG))


def progress_of(output: str) -> str:
    """The hidden file beside one that `generate` writes."""
    return f".{output}.xlatune.json"


def is_weights(name: str) -> bool:
    return bool(_WEIGHTS.fullmatch(name))


def kind_of(name: str) -> str | None:
    """For a config or a file of weights, the name of the config: an adapter's or a whole model's."""
    if name not in (ADAPTER_CONFIG, MODEL_CONFIG) and not is_weights(name):
        return None
    return ADAPTER_CONFIG if name.startswith("adapter_") else MODEL_CONFIG


def is_side_file(name: str) -> bool:
    """Whether transformers would load it with any model in the folder."""
    return bool(_SIDE_FILES.fullmatch(name))


def is_our_card(content: bytes) -> bool:
    return CARD_MARK.encode() in content
