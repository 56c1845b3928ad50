"""Read run.json."""

import json
from typing import Any

from upath import UPath

from xlatune.checkpoint.identity import Identity
from xlatune.utils.filenames import RUN


def read_run(output: UPath) -> dict[str, Any] | None:
    try:
        run = json.loads((output / RUN).read_bytes())
        Identity.read(run)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return run
