"""scripts/tpu.sh, against a recording stand-in for gcloud."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support import runs
from tests.support.servers import free_port, object_store
from xlatune.result import read_history
from xlatune.utils import storage

SCRIPT = Path(__file__).parents[2] / "scripts/tpu.sh"
TOKEN = "hf_" + "s3cret" * 6
UNCHECKED = "--no-check", "--", "--output_dir", "gs://bucket/run"


@pytest.fixture
def cloud(tmp_path):
    for name in ("gcloud", "uv"):
        (tmp_path / name).write_text(
            f'#!/bin/sh\nexec {sys.executable} {Path(__file__).with_name("gcloud.py")} {name} "$@"\n'
        )
        (tmp_path / name).chmod(0o755)

    def script(command, *words, **changes):
        variables = os.environ | {"CLOUD": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}", "HF_TOKEN": TOKEN}
        variables |= {"MASTER_PORT": str(free_port()), "SSH_AUTH_SOCK": ""} | changes
        given = [SCRIPT, command, "--name", "mine", "--zone", "far-1", "--poll", "0.1", *words]
        return subprocess.run(given, env=variables, capture_output=True, text=True, timeout=600)

    return script


def tpu_calls(folder):
    calls = map(json.loads, (folder / "calls").read_text().splitlines())
    return [words[4:] for words in calls if words[:2] == ["gcloud", "compute"]]


def billed(folder):
    return [words[0] for words in tpu_calls(folder) if words[0] in ("create", "delete")]


def test_a_pre_empted_run_resumes_from_the_bucket_and_the_tpu_is_deleted(cloud, cpu, settings, chat_files, tmp_path):
    """On two workers, of which the second is process 0."""
    data = tmp_path / 'it\'s $(a) "file";.jsonl'
    data.write_bytes(Path(chat_files["many"][0]).read_bytes())
    shared = {"use_peft": True, "max_steps": 60, "per_device_train_batch_size": 1, "backend": "cpu"}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings(**shared, output_dir="gs://bucket/run")))
    (tmp_path / "preempt").touch()
    words = "--type", "v4-16", "--spot", "--copy", data, "--", tmp_path / "run.yaml", "--dataset_name", data.name
    with object_store("gs", tmp_path):
        done = cloud("run", *words)
        assert done.returncode == 0, done.stderr
        history = read_history(storage.locate("gs://bucket/run"))
    assert [line["loss"] for line in history] == runs.column(cpu(2).train(settings(**shared)))
    assert "Resuming from gs://bucket/run/checkpoint-" in (tmp_path / "deleted-1/1/xlatune-job/log").read_text()

    assert billed(tmp_path) == ["create", "delete"] * 2
    assert "--spot" in next(words for words in tpu_calls(tmp_path) if words[0] == "create")
    assert TOKEN not in (tmp_path / "calls").read_text() + done.stderr
    secrets = tmp_path / "deleted-1/0/xlatune-job/secrets"
    assert (secrets.read_text(), secrets.stat().st_mode & 0o77) == (f"export HF_TOKEN={TOKEN}\n", 0)
    assert (tmp_path / "deleted-1/0/xlatune-job/source/xlatune/sft.py").exists()


def test_a_run_that_fails_shows_why_and_is_not_tried_again(cloud, tmp_path):
    done = cloud("run", "--keep", *UNCHECKED, "--max_lenght", "9")
    assert done.returncode == 1
    assert "Did you mean max_length" in done.stderr and "status 2" in done.stderr
    assert "Did you mean max_length" in cloud("logs").stdout
    assert cloud("delete").returncode == 0
    assert billed(tmp_path) == ["create", "delete"]


WAIT = "exec sleep 300"


@pytest.mark.parametrize(
    ("files", "options", "said"),
    [
        ({"program": f"[[ $RANK == 1 ]] && echo No room && exit 1; {WAIT}"}, [], ["[w-2] No room", "status 1"]),
        ({"program": f"[[ $RANK == 3 ]] && exit; {WAIT}"}, [], ["others never did"]),
        ({"program": "[[ $RANK == 0 ]] && kill -KILL $PPID; exit 0"}, [], ["as after a reboot"]),
        ({"program": WAIT, "unreachable": "3"}, [], ["did not answer 20 times", "Connection timed out"]),
        ({"program": WAIT}, ["--silence", "0"], ["No worker's log has grown"]),
    ],
    ids=["fails", "ends alone", "reboots", "unreachable", "silent"],
)
def test_trouble_on_any_of_four_workers_ends_the_run_and_the_bill(cloud, tmp_path, files, options, said):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    done = cloud("run", "--type", "v5e-16", *options, *UNCHECKED)
    assert done.returncode == 1 and all(words in done.stderr for words in said), done.stderr
    assert billed(tmp_path) == ["create", "delete"]
    assert not any(psutil.pid_exists(int(file.read_text())) for file in tmp_path.glob("deleted-0/[012]/*/pid"))


@pytest.mark.parametrize(
    ("coming", "options", "said"),
    [("WAITING_FOR_RESOURCES", ["--wait", "0"], "No v5e-8 came free"), ("ACCEPTED\nFAILED", [], "Check the quota")],
)
def test_a_request_that_is_not_met_is_withdrawn(cloud, tmp_path, coming, options, said):
    (tmp_path / "coming").write_text(coming)
    done = cloud("run", *options, *UNCHECKED)
    assert (done.returncode, said in done.stderr, billed(tmp_path)) == (2, True, ["create", "delete"])
    assert {"--accelerator-type=v5litepod-8", "--runtime-version=v2-alpha-tpuv5-lite"} < set(tpu_calls(tmp_path)[1])


def test_a_call_that_hangs_is_ended(cloud, tmp_path):
    (tmp_path / "hang").touch()
    done = cloud("create", XLATUNE_GCLOUD_SECONDS="1")
    assert (done.returncode, "No answer in 1 s" in done.stderr, billed(tmp_path)) == (2, True, [])


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--max_lenght", "9"], "Did you mean max_length"),
        (["--output_dir", "gs://other/run"], "Cannot write to gs://other/run"),
        (["--dataset_name", "gs://bucket/absent.jsonl"], "Cannot find gs://bucket/absent.jsonl"),
        (["--dataset_name", "examples/pirate.jsonl"], "examples/pirate.jsonl"),  # which no worker will have
        (["--max_length", "131072", "--per_device_train_batch_size", "512", "--auto_fit", "false"], "does not fit"),
    ],
    ids=["setting", "bucket", "data in a bucket", "data not copied", "memory"],
)
def test_what_would_fail_on_the_tpu_is_refused_before_it_is_billed(cloud, settings, tmp_path, words, said):
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings(output_dir="gs://bucket/run")))
    done = cloud("run", "--", tmp_path / "run.yaml", *words, HF_HUB_OFFLINE="1")
    assert (done.returncode, said in done.stderr, billed(tmp_path)) == (2, True, []), done.stderr


def test_a_dry_run_calls_nothing_and_prints_commands_that_a_shell_reads_back(cloud, tmp_path):
    done = cloud("run", "--dry-run", "--type", "v6e-32", "--project", "a b;c", "--", "--output_dir=gs://b/run")
    commands = [shlex.split(line) for line in done.stderr.splitlines()]
    assert [words[4] for words in commands] == ["create", "scp", "ssh", "scp", "ssh", "delete"]
    assert all("--project=a b;c" in words for words in commands)
    assert "--runtime-version=v2-alpha-tpuv6e" in commands[0]
    assert not (tmp_path / "calls").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "--", "--output_dir", "here"], "must be a gs:// URL"),
        (["start"], "settings after --"),
        (["start", "--", "absent.yaml"], "no file absent.yaml"),
        (["create", "--max_steps", "3"], "go after --"),
    ],
)
def test_a_mistake_is_refused_before_any_call(cloud, tmp_path, words, message):
    done = cloud(*words)
    assert (done.returncode, message in done.stderr, (tmp_path / "calls").exists()) == (2, True, False)
