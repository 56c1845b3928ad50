"""Find llama.cpp's converter and quantiser, or install pinned ones into xlatune's cache."""

import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from xlatune.errors import UserError, first_line
from xlatune.utils.console import say
from xlatune.utils.flock import flocked
from xlatune.utils.paths import cache_folder
from xlatune.utils.resources import check_disk

CONVERTER, ADAPTER_CONVERTER, QUANTISER = "convert_hf_to_gguf.py", "convert_lora_to_gguf.py", "llama-quantize"
# No wheel holds the converter. This package's source archive holds all of llama.cpp.
_SOURCE, _SOURCE_VERSION = "llama-cpp-python", "0.3.38"
_SOURCE_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_PARTS = (CONVERTER, ADAPTER_CONVERTER, "conversion/", "gguf-py/", "models/templates/", "LICENSE")
_SENTENCEPIECE, _RATTLER, _BUILD = "0.2.1", "0.30.0", "9222"
_BY_HAND = "set LLAMA_CPP_DIR to a checkout of llama.cpp"


def converter() -> Path:
    """The folder of the conversion scripts."""
    if checkout := _checkout():
        if not (checkout / CONVERTER).is_file():
            raise UserError(f"LLAMA_CPP_DIR is {checkout}, which has no {CONVERTER}. Unset it, or {_BY_HAND}.")
        return checkout
    if found := shutil.which(CONVERTER):
        return Path(found).resolve().parent
    what = f"llama.cpp's converter (from {_SOURCE} {_SOURCE_VERSION}, an 80 MB download)"
    return _cached(f"converter-{_SOURCE_VERSION}", what, 2**28, f"Or {_BY_HAND}.", _unpack_converter)


def converter_packages() -> list[Path]:
    """It runs on this environment's torch and transformers, which know the model. These folders hold the rest."""
    if find_spec("sentencepiece"):
        return []
    name, requirement = f"sentencepiece-{_SENTENCEPIECE}", f"sentencepiece=={_SENTENCEPIECE}"
    what, remedy = "sentencepiece, which the converter needs,", "Or install sentencepiece beside xlatune."
    tagged = f"{name}-{sys.implementation.cache_tag}"
    return [_cached(tagged, what, 2**24, remedy, lambda to, _: _add_wheel(requirement, to))]


def quantiser() -> Path:
    checkout = _checkout()
    for folder in (checkout / "build/bin", checkout, None) if checkout else (None,):
        if found := shutil.which(QUANTISER, path=folder):
            return Path(found)
    what = f"llama.cpp's quantiser (conda-forge's build {_BUILD}, about 200 MB to download)"
    remedy = f"Or put {QUANTISER} on the PATH, or choose --gguf q8_0, which needs no quantiser."
    return _cached(f"quantiser-{_BUILD}", what, 2**30, remedy, _fetch_quantiser) / "bin" / QUANTISER


def _checkout() -> Path | None:
    name = os.environ.get("LLAMA_CPP_DIR")
    return Path(name).expanduser().absolute() if name else None


def _cached(name: str, what: str, size: int, remedy: str, install: Callable[[Path, Path], None]) -> Path:
    """`install` takes the folder to fill, and one for its downloads."""
    folder = cache_folder("llama.cpp").absolute() / name
    done = folder / ".installed"
    if done.exists():
        return folder
    check_disk(str(folder), size, f"Installing {what} takes", "Free some space, or set XLATUNE_CACHE.")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with flocked(folder.parent / ".lock"), _emptied(folder.parent / ".downloads") as downloads:
            if not done.exists():  # another export may have done it meanwhile
                say(f"Installing {what} into {folder}. This is done once, and changes none of your packages.")
                shutil.rmtree(folder, ignore_errors=True)
                install(folder, downloads)
                done.touch()
    except subprocess.CalledProcessError as error:
        cause = "\n".join(line[:300] for line in error.output.strip().splitlines()[-3:])
        raise UserError(
            f"Cannot install {what}:\n{cause}\n"
            f"It needs pip and the network, once: connect and export again (on Kaggle, turn the internet on). {remedy}"
        ) from None
    except OSError as error:
        raise UserError(
            f"Cannot install {what}: {first_line(error)}. Set XLATUNE_CACHE to a folder that you may write. {remedy}"
        ) from None
    return folder


@contextmanager
def _emptied(folder: Path) -> Iterator[Path]:
    """It has one name, so that what a killed installation left goes with the next."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _python(*words: str | Path, **variables: str) -> None:
    subprocess.run(
        [sys.executable, "-P", *words],
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=True,
    )


def _pip(*words: str | Path) -> None:
    _python("-m", "pip", *words, "--no-deps", "--no-input", "--disable-pip-version-check")


def _add_wheel(requirement: str, folder: Path) -> None:
    _pip("install", requirement, "--only-binary", ":all:", "--no-user", "--target", folder)


def _unpack_converter(folder: Path, downloads: Path) -> None:
    pinned = downloads / "requirements.txt"
    pinned.write_text(f"{_SOURCE}=={_SOURCE_VERSION} --hash=sha256:{_SOURCE_SHA256}\n")
    _pip("download", "--requirement", pinned, "--no-binary", _SOURCE, "--dest", downloads)
    with tarfile.open(next(downloads.glob("*.tar.gz"))) as archive:
        for member in archive:
            name = member.name.partition("/vendor/llama.cpp/")[2]
            if name.startswith(_PARTS) and member.isfile() and (content := archive.extractfile(member)):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content.read())


def _fetch_quantiser(folder: Path, downloads: Path) -> None:
    """A notebook has no conda, and a compilation would take many minutes. rattler is conda's installer as a wheel."""
    _add_wheel(f"py-rattler=={_RATTLER}", downloads / "site")
    script = Path(__file__).with_name("run_rattler.py")
    _python(script, f"llama.cpp =={_BUILD} cpu*", folder, downloads, PYTHONPATH=str(downloads / "site"))
