"""Stands in for gcloud, and for uv on the workers. Each worker is a folder, and its commands really run.

Flags and states are those of gcloud's reference for `compute tpus` and `storage`, and others are refused.
Files in $CLOUD steer it:

    states       what `describe` will say, a line at a time; the last line stays
    coming       the states of a new request
    preempt      take the TPU away once, in the run's second step
    unreachable  the number of a worker whose ssh fails while a run is watched
    hang         `describe` never answers
    program      a shell script that runs in place of xlatune
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

CLOUD = Path(os.environ["CLOUD"])
STATES, TPU = CLOUD / "states", CLOUD / "tpu"
KNOWN = "CREATING ACCEPTED WAITING_FOR_RESOURCES PROVISIONING ACTIVE SUSPENDING SUSPENDED FAILED DELETING"
FLAGS = {
    ("queued-resources", "create"): "node-id accelerator-type runtime-version scopes spot valid-until-duration",
    ("queued-resources", "describe"): "format",
    ("queued-resources", "delete"): "force",
    ("tpu-vm", "scp"): "recurse worker",
    ("tpu-vm", "ssh"): "command worker",
}


def told(name, default=None):
    return (CLOUD / name).read_text() if (CLOUD / name).exists() else default


def homes(chosen="all"):
    return sorted(TPU.iterdir()) if chosen == "all" else [TPU / chosen]


def on_workers(command, chosen="all"):
    """At once, as gcloud does. The last worker is process 0."""
    count, started = len(homes()), []
    for home in homes(chosen):
        variables = {name: value for name, value in os.environ.items() if name != "HF_TOKEN"}
        variables |= {"HOME": str(home), "HOSTNAME": f"w-{home.name}", "GLOO_SOCKET_IFNAME": "lo"}
        variables |= {"WORLD_SIZE": str(count), "RANK": str(count - 1 - int(home.name)), "LOCAL_RANK": "0"}
        variables |= {"LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
        is_cut_off = told("unreachable") == home.name and command.endswith("status")
        line = "echo 'ssh: Connection timed out' >&2; exit 255" if is_cut_off else command
        started.append(subprocess.Popen(["bash", "-c", line], cwd=home, env=variables))
    return max(worker.wait() for worker in started)


def create(flags):
    generation, number = flags["accelerator-type"].split("-")
    chips = int(number) // (2 if generation in ("v4", "v5p") else 1)
    for worker in range(1 if generation in ("v5litepod", "v6e") and chips <= 8 else chips // 4):
        (TPU / str(worker)).mkdir(parents=True)
    STATES.write_text(told("coming", "ACCEPTED\nWAITING_FOR_RESOURCES\nPROVISIONING\nACTIVE"))


def describe():
    if told("preempt") is not None and any("step 2/" in log.read_text() for log in TPU.glob("*/xlatune-job/log")):
        (CLOUD / "preempt").unlink()
        on_workers("bash xlatune-job/worker.sh stop 60")
        STATES.write_text("ACTIVE\nSUSPENDING\nSUSPENDED")
    now, *later = STATES.read_text().splitlines()
    assert now in KNOWN.split()
    STATES.write_text("\n".join(later or [now]))
    print(now)


def tpus(group, verb, *words):
    flags = dict(word[2:].partition("=")[::2] for word in words if word.startswith("--"))
    if unknown := flags.keys() - {*FLAGS[group, verb].split(), "zone", "project", "quiet"}:
        sys.exit(f"ERROR: unrecognized arguments: {unknown}")
    if verb == "describe" and told("hang") is not None:
        time.sleep(600)
    if verb == "create":
        create(flags)
    elif not STATES.exists():
        sys.exit("ERROR: NOT_FOUND")
    elif verb == "describe":
        describe()
    elif verb == "delete":
        STATES.unlink()
        shutil.move(TPU, CLOUD / f"deleted-{len(list(CLOUD.glob('deleted-*')))}")
    elif verb == "scp":
        for home in homes(flags.get("worker", "0")):
            shutil.copytree(words[1], home / Path(words[1]).name, dirs_exist_ok=True)
    else:
        sys.exit(on_workers(flags["command"], flags.get("worker", "0")))


def storage(verb, *words):
    """There is one bucket, and it is empty."""
    assert verb in ("cp", "rm", "ls")
    url = next(word for word in words if word.startswith("gs://"))
    if verb == "ls" or not url.startswith("gs://bucket/"):
        sys.exit(f"ERROR: (gcloud.storage.{verb}) {url} not found: 404.")


def uv(verb, *words):
    if verb == "venv" and (program := told("program")):
        python = Path(words[-1], "bin/python")
        python.parent.mkdir(parents=True)
        python.write_text(f"#!/bin/bash\n[[ $1 == -m ]] || exit 0\n{program}\n")
        python.chmod(0o755)
    elif verb == "venv":
        Path(words[-1]).symlink_to(sys.prefix)


with (CLOUD / "calls").open("a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)
match sys.argv[1:]:
    case ["gcloud", "compute", "tpus", *rest]:
        tpus(*rest)
    case ["gcloud", "storage", *rest]:
        storage(*rest)
    case ["uv", *rest]:
        uv(*rest)
    case _:
        sys.exit("ERROR: Invalid choice")
