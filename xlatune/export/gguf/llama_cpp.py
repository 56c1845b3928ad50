"""Run llama.cpp's converter and quantiser, and explain their failures."""

import errno
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from xlatune.errors import RunError, UserError
from xlatune.export.gguf import install
from xlatune.utils.console import say
from xlatune.utils.paths import child_environment

Keys = Mapping[str, int | bool | str]
_NEWER = "If a newer llama.cpp knows it, set LLAMA_CPP_DIR to a checkout of that."
_WITHOUT = "Without --gguf, the export gives a folder for transformers and vLLM."
_NO_TOKENIZER_MODEL = (
    "llama.cpp reads this model's tokenizer from tokenizer.model, which the base model lacks. "
    f"Give a copy of the base that has it as --model_name_or_path. {_WITHOUT}"
)
_REFUSALS = {
    r"Model (\S+) is not supported": f"llama.cpp does not know the architecture {{}}. {_NEWER} {_WITHOUT}",
    r"FileNotFoundError: File not found: .*tokenizer\.model": _NO_TOKENIZER_MODEL,
    r"unknown model architecture: '(.*?)'": (
        "This build of llama-quantize does not know the architecture {}. "
        "Choose --gguf q8_0, which needs no quantiser, or put a newer llama-quantize on the PATH."
    ),
}
# The words of Python, of numpy and of the quantiser.
_NO_ROOM = r"No space left on device|File too large|Disk quota exceeded|\d+ requested and \d+ written|iostream error"


class _UnknownTokenizer(UserError):
    pass


class LlamaCpp:
    def __init__(self, quantises: bool, scratch: Path, pre_tokenizer: str | None = None) -> None:
        """`pre_tokenizer` is llama.cpp's name for it, in case the converter does not recognise the tokenizer."""
        self._scripts, self._packages = install.converter(), install.converter_packages()
        self._quantiser = install.quantiser() if quantises else None
        self._scratch, self._pre_tokenizer = scratch, pre_tokenizer
        say(f"Using the converter in {self._scripts}" + (f", and {self._quantiser}." if quantises else "."))

    def check(self, small_files: Path, lacks_sentencepiece_file: bool) -> None:
        """Refuses a model or a tokenizer that llama.cpp does not know, in seconds and with no weights."""
        vocabulary = self._scratch / "vocabulary.gguf"
        try:
            self._convert(install.CONVERTER, {}, small_files, "--vocab-only", "--outfile", vocabulary)
            if self._quantiser:
                self.quantise(vocabulary, self._scratch / "quantised-vocabulary.gguf", "q4_k_m")
        except _UnknownTokenizer as error:
            raise UserError(_NO_TOKENIZER_MODEL) if lacks_sentencepiece_file else error from None
        except RunError:  # some models' conversions need the weights. Any other fault shows again with them
            pass

    def convert(self, model: Path, file: Path, kind: str, name: str, keys: Keys) -> None:
        self._convert(install.CONVERTER, keys, model, "--outtype", kind, "--outfile", file, f"--model-name={name}")

    def convert_adapter(self, adapter: Path, base: Path, file: Path, kind: str) -> None:
        self._convert(install.ADAPTER_CONVERTER, {}, adapter, "--base", base, "--outtype", kind, "--outfile", file)

    def quantise(self, source: Path, file: Path, kind: str) -> None:
        _explain("quantiser", _run([str(self._quantiser), source, file, kind.upper()], os.environ))

    def _convert(self, script: str, keys: Keys, *words: str | Path) -> None:
        variables = child_environment(USE_TORCH_XLA="0", HF_HUB_OFFLINE="1", TQDM_DISABLE="1")
        variables["PYTHONPATH"] = os.pathsep.join([variables["PYTHONPATH"], *map(str, self._packages)])
        job, runner = self._scratch / "job.json", Path(__file__).with_name("run_converter.py")
        job.write_text(json.dumps({"keys": keys, "pre_tokenizer": self._pre_tokenizer}))
        _explain("converter", _run([sys.executable, "-P", runner, job, self._scripts / script, *words], variables))


def _run(command: list[str | Path], variables: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")


def _explain(what: str, done: subprocess.CompletedProcess[str]) -> None:
    if done.returncode == 0:
        return
    if done.returncode == -signal.SIGKILL:
        raise RunError(f"llama.cpp's {what} was killed, probably for lack of memory. Export on a larger machine.")
    last = done.stderr.strip().splitlines()[-8:]
    if done.returncode == -signal.SIGXFSZ or re.search(_NO_ROOM, "\n".join(last)):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))  # which the scratch folder explains
    if any("pre-tokenizer was not recognized" in line for line in last):
        raise _UnknownTokenizer(
            f"llama.cpp does not know this model's tokenizer, and would split text wrongly. {_NEWER} {_WITHOUT}"
        )
    for pattern, message in _REFUSALS.items():
        if found := re.search(pattern, "\n".join(last)):
            raise UserError(message.format(*found.groups()))
    cause = "\n".join(line[:300] for line in last[-3:] if not line.startswith(" "))
    raise RunError(f"llama.cpp's {what} failed on this model:\n{cause}\n{_NEWER} {_WITHOUT}")
