"""scripts/tpu.sh, against a recording stand-in for gcloud."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import runs
from tests.support.servers import object_store
from xlatune.result import read_history
from xlatune.utils import storage

SCRIPT = Path(__file__).parents[2] / "scripts/tpu.sh"
TOKEN = "hf_" + "s3cret" * 6


@pytest.fixture
def cloud(tmp_path):
    for name in ("gcloud", "uv"):
        (tmp_path / name).write_text(
            f'#!/bin/sh\nexec {sys.executable} {Path(__file__).with_name("gcloud.py")} {name} "$@"\n'
        )
        (tmp_path / name).chmod(0o755)

    def script(command, *words):
        variables = os.environ | {"CLOUD": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}", "HF_TOKEN": TOKEN}
        given = [SCRIPT, command, "--name", "mine", "--zone", "far-1", "--poll", "0.1", *words]
        return subprocess.run(given, env=variables, capture_output=True, text=True, timeout=600)

    return script


def test_a_pre_empted_run_resumes_from_the_bucket_and_the_tpu_is_deleted(cloud, cpu, settings, chat_files, tmp_path):
    data = tmp_path / 'it\'s $(a) "file";.jsonl'
    data.write_bytes(Path(chat_files["many"][0]).read_bytes())
    shared = {"use_peft": True, "max_steps": 120, "per_device_train_batch_size": 1, "backend": "cpu"}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings(**shared, output_dir="gs://bucket/run")))
    (tmp_path / "preempt").touch()
    with object_store("gs", tmp_path):
        done = cloud("run", "--spot", "--copy", data, "--", tmp_path / "run.yaml", "--dataset_name", data.name)
        assert done.returncode == 0, done.stderr
        history = read_history(storage.locate("gs://bucket/run"))
    assert [line["loss"] for line in history] == runs.column(cpu(1).train(settings(**shared)))
    assert "Resuming from gs://bucket/run/checkpoint-" in (tmp_path / "deleted-1/xlatune-job/log").read_text()

    recorded = (tmp_path / "calls").read_text()
    calls = [words[3:] for words in map(json.loads, recorded.splitlines()) if words[0] == "gcloud"]
    assert [words[1] for words in calls if words[1] in ("create", "delete")] == ["create", "delete"] * 2
    created = next(words for words in calls if words[1] == "create")
    assert {"--spot", "--accelerator-type=v5litepod-8", "--runtime-version=v2-alpha-tpuv5-lite"} < set(created)
    assert all("--worker=all" in words for words in calls if words[1] == "scp" or " start" in " ".join(words))
    assert TOKEN not in recorded + done.stderr
    secrets = tmp_path / "deleted-1/xlatune-job/secrets"
    assert (secrets.read_text(), secrets.stat().st_mode & 0o77) == (f"export HF_TOKEN={TOKEN}\n", 0)
    assert (tmp_path / "deleted-1/xlatune-job/source/xlatune/sft.py").exists()


def test_a_run_that_fails_shows_why_and_is_not_tried_again(cloud, tmp_path):
    done = cloud("run", "--keep", "--", "--output_dir", "gs://bucket/run", "--max_lenght", "9")
    assert done.returncode == 1
    assert "Did you mean max_length" in done.stderr and "status 2" in done.stderr
    assert "Did you mean max_length" in cloud("logs").stdout
    assert cloud("delete").returncode == 0
    assert [path.name for path in tmp_path.glob("deleted-*")] == ["deleted-0"]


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
