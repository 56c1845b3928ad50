"""Which of a publisher's files go with a result. A base model's folder may hold anything, so they are named."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from xlatune.export.assets import json_edit
from xlatune.model.loading.files import ModelFiles
from xlatune.utils import storage
from xlatune.utils.filenames import GENERATION, MODEL_CONFIG, TEMPLATES

Files = dict[str, bytes]

TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
_TOKENIZER = re.compile(
    r"(tokenizer(_config|\.[\d.]+)?|special_tokens_map|added_tokens|tekken|emoji|word_(shape|pronunciation))\.json"
    r"|[\w.-]*(vocab|merges)[\w-]*\.(json|txt|bpe)|[\w.-]+\.(model(\.v\w+)?|tiktoken|spm|tokenizer)|bpe\.codes|dict\.txt"
    rf"|chat_template\.(jinja|json)|{TEMPLATES}/[^/]+\.jinja"
)
_PROCESSOR = re.compile(r"(\w*processor|audio_tokenizer)_config\.json")
_NOTICE = re.compile(
    r"([\w -]*(licen[cs]e|notices?|us(ag)?e_policy)([ _-][\w.-]+)?|copying|system_prompt)(\.(txt|md|rst|pdf))?", re.I
)
_NO_NOTICE = re.compile(r".*\.(?!(txt|md|rst|pdf|\d+)$)\w+", re.I)
_IMPORT = re.compile(rb"^\s*(?:from\s+\.(\w+)|from\s+\.\s+import\s+(\w+))", re.M)


def is_of_tokenizer(name: str) -> bool:
    return bool(_TOKENIZER.fullmatch(name))


def is_of_processor(name: str) -> bool:
    return bool(_PROCESSOR.fullmatch(name))


def is_notice(name: str) -> bool:
    return bool(_NOTICE.fullmatch(name)) and not _NO_NOTICE.fullmatch(name)


def is_code(name: str) -> bool:
    return name.endswith(".py") and "/" not in name


def is_carried(name: str) -> bool:
    """Not Mistral's params.json: it makes vLLM look for consolidated weights, which a result does not have."""
    return name in (MODEL_CONFIG, GENERATION) or is_of_tokenizer(name) or is_of_processor(name) or is_notice(name)


def published_files(base: ModelFiles) -> Files:
    files = base.small_files(is_carried)
    return files | base.small_files(is_code) if _named_modules(files) else files


def needed_code(files: Mapping[str, bytes], code: Mapping[str, bytes]) -> Files:
    """The remote code that the configs among `files` name, and what it imports."""
    found: Files = {}
    modules = _named_modules(files)
    while modules:
        name = f"{modules.pop()}.py"
        if name in code and name not in found:
            found[name] = code[name]
            modules += [b"".join(groups).decode() for groups in _IMPORT.findall(code[name])]
    return found


def _named_modules(files: Mapping[str, bytes]) -> list[str]:
    def below(value: object, is_map: bool) -> list[str]:
        if isinstance(value, dict):
            return [name for key, inner in value.items() for name in below(inner, is_map or key == "auto_map")]
        if isinstance(value, list):
            return [name for inner in value for name in below(inner, is_map)]
        return [value.rpartition(".")[0]] if is_map and isinstance(value, str) else []

    configs = (name for name in files if name.endswith("config.json"))
    return [module for name in configs for module in below(json_edit.read(files, name), False)]


@contextmanager
def in_folder(files: Mapping[str, bytes]) -> Iterator[Path]:
    with storage.scratch_folder() as temporary:
        folder = temporary / "xlatune_result"  # transformers keeps a copy of remote code for each folder's name
        folder.mkdir()
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        yield folder
