"""Where xlatune keeps what it can make again, and how a child process finds the package."""

import os
import sys
from pathlib import Path


def cache_folder(kind: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("XLATUNE_CACHE") or home / "xlatune") / kind


def child_environment(**variables: str) -> dict[str, str]:
    """For `python -P`, which then imports just what this process would."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(path or os.getcwd() for path in sys.path)} | variables
