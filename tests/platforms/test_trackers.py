"""Trackio and MLflow themselves, each with a store in a temporary folder."""

import os
import sys

import pytest

from tests.support import runs
from tests.support.children import Child, train
from xlatune import UserError


@pytest.fixture(scope="module")
def tracking(tmp_path_factory):
    """A process of their own, since they read the environment when they are imported, and keep threads."""
    folder = tmp_path_factory.mktemp("trackers")
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}
    local = {"TRACKIO_DIR": str(folder / "trackio")}
    local |= {"MLFLOW_TRACKING_URI": (folder / "mlflow").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    child = Child(1, **quiet, **local, WANDB_ERROR_REPORTING="false")
    child.call(forget_other_stores, [*quiet, *local])
    yield child
    child.close()


def forget_other_stores(kept):
    for name in [name for name in os.environ if name.startswith(("TRACKIO_", "MLFLOW_")) and name not in kept]:
        del os.environ[name]


def in_trackio(project, name):
    from trackio.sqlite_storage import SQLiteStorage

    return SQLiteStorage.get_logs(project, name), SQLiteStorage.get_run_config(project, name)


def in_mlflow(name):
    import mlflow

    client = mlflow.MlflowClient()
    (run,) = client.search_runs(["0"], f"run_name = '{name}'")
    curves = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
    return (
        {key: sorted((at.step, at.value) for at in curve) for key, curve in curves.items()},
        run.data.params,
        run.info.status,
    )


def logged(output, name):
    return [(line["step"], line[name]) for line in runs.lines(output) if name in line]


def test_all_sends_every_line_to_both(tracking, settings, chat_files):
    sets = {"held (out)": chat_files["few"][0]}
    given = settings(backend="cpu", report_to="all", run_name="first", max_steps=2, eval_dataset_name=sets)
    tracking.call(train, given)
    output = given["output_dir"]

    lines, config = tracking.call(in_trackio, "huggingface", "first")
    for theirs, ours in {"train/loss": "loss", "eval/held (out)_loss": "eval_held (out)_loss"}.items():
        assert [(line["step"], line[theirs]) for line in lines if theirs in line] == logged(output, ours) != []
    assert config["learning_rate"] == 1e-3

    curves, parameters, status = tracking.call(in_mlflow, "first")
    for theirs, ours in {"loss": "loss", "eval_held _out__loss": "eval_held (out)_loss"}.items():
        assert curves[theirs] == logged(output, ours) != []
    assert (parameters["learning_rate"], status) == ("0.001", "FINISHED")


def train_in_a_scripts_runs(given):
    import mlflow
    import trackio

    trackio.init("own", "script")
    with mlflow.start_run(run_name="script"):
        mlflow.log_param("seed", "the script's")
        train(given)
        mlflow.log_metric("after", 1)
        trackio.log({"after": 1})
    trackio.finish()


def test_a_run_that_the_script_opened_is_used_and_left_open(tracking, settings):
    given = settings(backend="cpu", report_to=["trackio", "mlflow"], max_steps=1)
    tracking.call(train_in_a_scripts_runs, given)
    (loss,), (lines, _) = runs.column(given["output_dir"]), tracking.call(in_trackio, "own", "script")
    assert [line.get("train/loss", line.get("after")) for line in lines] == [loss, 1]
    curves, parameters, _ = tracking.call(in_mlflow, "script")
    assert (curves["loss"], curves["after"], parameters["seed"]) == ([(1, loss)], [(0, 1)], "the script's")


def train_with_no_store(given):
    import mlflow

    before = mlflow.get_tracking_uri()
    mlflow.set_tracking_uri("nonsense:store")
    try:
        train(given)
    finally:
        mlflow.set_tracking_uri(before)


def test_a_tracker_that_cannot_start_stops_the_run_only_if_it_was_named(tracking, settings):
    with pytest.raises(UserError, match="MLflow did not start: .* Set MLFLOW_TRACKING_URI"):
        tracking.call(train_with_no_store, settings(backend="cpu", report_to="mlflow"))
    given = settings(backend="cpu", report_to="all", max_steps=1)
    tracking.call(train_with_no_store, given)
    assert runs.facts(given["output_dir"])["finished"]


def test_a_tracker_that_is_not_installed_is_named(settings, monkeypatch):
    monkeypatch.setitem(sys.modules, "trackio", None)
    with pytest.raises(UserError, match="pip install trackio"):
        train(settings(backend="cpu", report_to="trackio"))
