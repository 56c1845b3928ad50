"""Servers on loopback: object stores, and as much of a model hub as an upload needs."""

import base64
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import fsspec
import pytest


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def serving(command, port):
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        for _ in range(600):
            assert process.poll() is None
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        yield
    finally:
        process.kill()
        process.wait()


@contextmanager
def object_store(kind, folder):
    """Google's protocol against an emulator, and S3's against rclone's server. Neither client looks for credentials."""
    port = free_port()
    address = f"http://127.0.0.1:{port}"
    if kind == "gs":
        command = [
            sys.executable,
            "-m",
            "gcp_storage_emulator",
            "start",
            "--host=127.0.0.1",
            f"--port={port}",
            "--in-memory",
            "--default-bucket=bucket",
        ]
        options = {"token": "anon", "endpoint_url": address, "project": "none"}
    else:
        if not shutil.which("rclone"):
            pytest.skip("needs rclone 1.65 or later")
        (folder / "bucket").mkdir()
        command = ["rclone", "serve", "s3", folder, f"--addr=127.0.0.1:{port}", "--auth-key=key,secret"]
        options = {
            "key": "key",
            # rclone answers a range request with the checksum of the whole object.
            "config_kwargs": {"response_checksum_validation": "when_required"},
            "secret": "secret",
            "endpoint_url": address,
            "client_kwargs": {"region_name": "us-east-1"},
        }
    # gcsfs would otherwise ask Google what kind of bucket it is.
    variables = {
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "STORAGE_EMULATOR_HOST": address,
        "NO_GCE_CHECK": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    configured = dict.fromkeys(("gs", "gcs") if kind == "gs" else ("s3",), options)
    variables |= {f"FSSPEC_{name.upper()}": json.dumps(options) for name in configured}  # for child processes
    with (
        serving(command, port),
        patch.dict(os.environ, variables),
        patch.dict(fsspec.config.conf, configured),
    ):
        yield f"{kind}://bucket"


@contextmanager
def conditional_s3(folder):
    """rclone's server ignores If-None-Match. This one stands in front of it, and refuses such a write as S3 does."""
    one_at_a_time = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"  # the client waits for its 100 Continue

        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with one_at_a_time, closing(HTTPConnection(behind)) as server:
                if self.headers.get("If-None-Match") == "*" and (folder / self.path[1:]).exists():
                    status, content = 412, b"<Error><Code>PreconditionFailed</Code></Error>"
                    headers = [("Content-Length", str(len(content)))]
                else:
                    server.request(self.command, self.path, body, dict(self.headers))
                    reply = server.getresponse()
                    status, content, headers = reply.status, reply.read(), reply.getheaders()
            self.send_response(status)
            for name, value in headers:
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

        def log_message(self, *args):
            pass

    with object_store("s3", folder) as bucket, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as front:
        options = fsspec.config.conf["s3"]
        behind = options["endpoint_url"].removeprefix("http://")
        threading.Thread(target=front.serve_forever, daemon=True).start()
        with patch.dict(options, endpoint_url=f"http://127.0.0.1:{front.server_port}"):
            yield bucket
        front.shutdown()


@contextmanager
def hub():
    """Yields its address and the files that it has been sent."""
    files = {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            status, reply = 200, {}
            if self.headers.get("Authorization") != "Bearer hf_writes":
                status, reply = (200, {}) if self.path.endswith("validate-yaml") else (401, {"error": "No token"})
            elif self.path.endswith("/repos/create"):
                files["request"] = json.loads(body)
                reply = {"url": f"{address}/team/{files['request']['name']}"}
            elif "/preupload/" in self.path:
                listed = json.loads(body)["files"]
                reply = {
                    "files": [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in listed]
                }
            elif "/commit/" in self.path:
                sent = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
                files.update({file["path"]: base64.b64decode(file["content"]) for file in sent})
                reply = {"commitUrl": f"{address}/team/model/commit/{'0' * 40}", "commitOid": "0" * 40}
            content = json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield address, files
        server.shutdown()
