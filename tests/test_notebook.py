"""`xlatune.notebook` without a kernel. The notebooks themselves run under tests/platforms."""

import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from xlatune import UserError, notebook

SECRETS = {
    "google.colab.userdata": SimpleNamespace(get={"HF_TOKEN": "hf_mine\n"}.get),
    "kaggle_secrets": SimpleNamespace(
        UserSecretsClient=lambda: SimpleNamespace(get_secret={"HF_TOKEN": "hf_mine"}.get)
    ),
}


@pytest.fixture
def gated(monkeypatch, tmp_path):
    """A hub that answers as it does for a licence that was not accepted. Yields the tokens that it is shown."""
    tokens = set()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            tokens.add(self.headers.get("Authorization"))
            self.send_response(403)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield tokens
        server.shutdown()


@pytest.mark.parametrize("platform", SECRETS)
@pytest.mark.slow(but=["kaggle*"])
def test_the_platforms_secret_reaches_the_hub_and_a_gated_model_names_its_cure(gated, monkeypatch, platform):
    monkeypatch.setitem(sys.modules, platform, SECRETS[platform])
    with pytest.raises(UserError, match=r"Accept its licence at https://huggingface.co/team/gated.*secrets"):
        notebook.inspect({"model_name_or_path": "team/gated", **notebook.EXAMPLE})
    assert (gated, os.environ.get("HF_TOKEN")) == ({"Bearer hf_mine"}, None)


def test_the_example_in_the_package_is_the_one_in_the_clone():
    in_clone = Path(__file__).parents[1] / "examples/pirate.jsonl"
    assert Path(notebook.EXAMPLE["dataset_name"]).read_bytes() == in_clone.read_bytes()


@pytest.mark.slow
def test_a_sweep_by_a_cells_metric_and_the_comparison_of_its_trials(settings, chat_files, tmp_path, monkeypatch):
    shown = []
    monkeypatch.setattr("IPython.display.display", lambda one, **_: shown.append(one))

    def letters(completions, **_):
        return [len({*turns[0]["content"]}) for turns in completions]

    own = {"eval_dataset_name": chat_files["held_out"][0], "eval_num_answers": 4, "eval_max_new_tokens": 6}
    own |= {"metric_funcs": [letters], "metric_for_best_model": "letters", "backend": "cpu"}
    result = notebook.train(settings(sweep={"learning_rate": [1e-5, 3e-2]}, **own))
    models = notebook.compare(result.output_dir, output_dir=str(tmp_path), metric_funcs=[letters])["models"]
    assert models[0]["letters"] == result.log_history[-1]["eval_letters"] > models[1]["letters"]
    assert "trial-2" in shown[-1].data and result.winner.startswith(result.output_dir)
