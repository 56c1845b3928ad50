"""A script that runs llama.cpp's converter, and sets keys in the file it writes: run_converter.py KEYS SCRIPT ARGS...

The converter has no flag for them, and to change them afterwards would take a copy of the whole file.
"""

import json
import runpy
import sys
from pathlib import Path
from typing import Any


def main(keys: dict[str, int | bool], script: Path, words: list[str]) -> None:
    sys.path[:0] = [str(script.parent), str(script.parent / "gguf-py")]
    from gguf import GGUFWriter

    write_header = GGUFWriter.write_header_to_file

    def with_keys(writer: Any, *args: Any, **options: Any) -> None:
        for key, value in keys.items():
            (writer.add_bool if isinstance(value, bool) else writer.add_uint32)(key, value)
        write_header(writer, *args, **options)

    GGUFWriter.write_header_to_file = with_keys
    sys.argv = [str(script), *words]
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
