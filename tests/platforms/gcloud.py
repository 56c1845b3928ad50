"""Stands in for gcloud, and for uv on the worker. The worker is a folder, and its commands really run.

The file `states` holds what `describe` will say, a line at a time; the last line stays.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

CLOUD = Path(os.environ["CLOUD"])
STATES, HOME, PREEMPTIONS = CLOUD / "states", CLOUD / "home", CLOUD / "preempt"


def on_worker(command):
    variables = {name: value for name, value in os.environ.items() if name != "HF_TOKEN"}
    return subprocess.run(["bash", "-c", command], cwd=HOME, env=variables | {"HOME": str(HOME)}).returncode


def gcloud(group, verb, *words):
    flags = dict(word.partition("=")[::2] for word in words if word.startswith("--"))
    log = HOME / "xlatune-job/log"
    if verb == "create":
        HOME.mkdir()
        STATES.write_text("WAITING_FOR_RESOURCES\nPROVISIONING\nACTIVE")
    elif not STATES.exists():
        sys.exit("ERROR: NOT_FOUND")
    elif verb == "describe":
        if PREEMPTIONS.exists() and log.exists() and "step 2/" in log.read_text():
            PREEMPTIONS.unlink()
            on_worker("bash xlatune-job/worker.sh stop")
            STATES.write_text("ACTIVE\nSUSPENDING\nSUSPENDED")
        now, *later = STATES.read_text().splitlines()
        STATES.write_text("\n".join(later or [now]))
        print(now)
    elif verb == "delete":
        STATES.unlink()
        shutil.move(HOME, CLOUD / f"deleted-{len(list(CLOUD.glob('deleted-*')))}")
    elif verb == "scp":
        shutil.copytree(words[1], HOME / Path(words[1]).name, dirs_exist_ok=True)
    else:
        sys.exit(on_worker(flags["--command"]))


def uv(verb, *words):
    if verb == "venv":
        Path(words[-1]).symlink_to(sys.prefix)


with (CLOUD / "calls").open("a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)
gcloud(*sys.argv[4:]) if sys.argv[1] == "gcloud" else uv(*sys.argv[2:])
