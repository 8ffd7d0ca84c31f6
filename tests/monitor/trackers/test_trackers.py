"""Real trainings, with a real MLflow store on disk and W&B's offline mode."""

import contextlib
import os
import shutil
import signal
import socket
import sqlite3
from pathlib import Path

import pytest
from PIL import Image

from tests.support import simulated_cuda
from tests.support.commands import TINY, Command, difference, free_port, status_of, train
from tests.support.faults import at_step, send_self
from tests.support.ranks import wait_for
from tests.support.trackers import (
    MLFLOW,
    logged_points,
    mlflow_points,
    mlflow_statuses,
    mlflow_table,
    of_kind,
    points_of,
    query,
    wait_for_senders,
    wandb_invocations,
    wandb_values,
)

WANDB = "monitor.wandb=my project"
PASSWORD = "hunter2secret"


@pytest.fixture
def common(images):
    return [*images, *TINY, "train.steps=6", "eval.every_steps=3", "monitor.alarm_every=2"]


def wandb_rows(folder):
    invocations = wandb_invocations(folder)
    return [wandb_values(row.item) for records in invocations for row in of_kind(records, "history")]


def wandb_ids(folder):
    return {run.run_id for records in wandb_invocations(folder) for run in of_kind(records, "run")}


def without_timings(points):
    return [point for point in points if not point[0].startswith(("speed/", "memory/"))]


def once_mlflow_has(step, action):
    """Return an action for `at_step` that first waits until the store has this step, which shows that it is live."""

    def has_step():
        with contextlib.suppress(sqlite3.Error):
            return query("select 1 from metrics where key = 'train/loss' and step = ?", step)

    def wait_and_act():
        wait_for(has_step, 120)
        action()

    return wait_and_act


def test_both_trackers_get_the_run_once_and_change_nothing(common, tmp_path_factory):
    common = [*common, "distributed.nproc=2"]
    train(*common, "run.dir=plain")
    temporary = tmp_path_factory.mktemp("temporary")
    output = train(*common, "run.dir=run", MLFLOW, WANDB, env={"TMPDIR": str(temporary)})
    assert "warning" not in output and difference("run", "plain") == 0
    assert not [*temporary.glob("*wandb-*"), *temporary.glob("sslrun-*")]
    assert without_timings(logged_points("run")) == without_timings(logged_points("plain"))
    assert sorted(os.listdir()) == ["plain", "run", "store"] and not Path("plain/trackers").exists()
    pictures = [(name, step) for name in ("neighbours", "patches") for step in (0, 3, 6)] + [("views", 0)]

    assert mlflow_statuses() == {"run": "FINISHED"}
    assert mlflow_points("run") == logged_points("run")
    assert mlflow_table("params", "run")["train.batch_size"] == "12"
    (artifacts,) = Path("store/mlruns").glob("*/artifacts")
    assert (artifacts / "config.yaml").read_text() == Path("run/config.yaml").read_text()
    names = [path.name.replace("%", "+").split("+") for path in artifacts.glob("images/*.png")]
    assert sorted((name[0], int(name[2])) for name in names) == pictures

    (records,) = wandb_invocations("run")
    rows = wandb_rows("run")
    assert points_of(rows) == logged_points("run")
    assert sorted((key, row["step"]) for row in rows for key in dict(pictures) if key in row) == pictures
    assert of_kind(records, "run")[0].project == "my project"
    assert wandb_values(item for config in of_kind(records, "config") for item in config.update)["train.steps"] == 6
    assert [exit.exit_code for exit in of_kind(records, "exit")] == [0]
    for path in Path("run/trackers/wandb").glob("offline-*/files/media/images/neighbours*"):
        assert Image.open(path).width == 204  # An image and ten neighbours of 16 pixels, their borders and the gap.
        pictures.pop()
    assert len(pictures) == 4


@pytest.mark.slow
def test_one_run_across_a_late_start_a_kill_a_move_and_a_stop(common):
    tracked = [*common, MLFLOW, WANDB, "checkpoint.every_steps=3"]
    train(*common, "run.dir=run", "train.stop_at=2")

    kill = at_step(5, once_mlflow_has(5, lambda: os.killpg(0, signal.SIGKILL)), rank=0)
    train(*tracked, "run.dir=run", before=kill, status=-signal.SIGKILL)
    wait_for_senders("run")
    assert mlflow_statuses() == {"run": "FAILED"} and status_of("run")["state"] == "running"

    Path("run").rename("moved")
    train(*tracked, "run.dir=moved", "train.stop_at=4")
    assert mlflow_statuses() == {"run": "KILLED"}
    assert mlflow_table("tags", "run")["sslrun.reason"] == "train.stop_at"

    train(*tracked, "run.dir=moved")
    assert mlflow_statuses() == {"run": "FINISHED"} and len(wandb_ids("moved")) == 1
    logged = logged_points("moved")
    rows = wandb_rows("moved")
    for points in (mlflow_points("run"), points_of(rows)):
        assert without_timings(points) == without_timings(logged)
        assert [point[:2] for point in points] == [point[:2] for point in logged]
    assert [row["_step"] for row in rows] == list(range(len(rows)))
    endings = [
        (of_kind(records, "exit")[0].exit_code, bool(of_kind(records, "preempting")))
        for records in wandb_invocations("moved")
    ]
    assert endings == [(1, False), (1, True), (0, False)]


@pytest.mark.slow
def test_a_copy_is_another_run_and_accepted_changes_are_tags(common):
    train(*common, MLFLOW, "run.dir=run", "optim.lr=0.01", "train.stop_at=3")
    shutil.copytree("run", "copy")
    train(*common, MLFLOW, "run.dir=copy", "optim.lr=0.01")
    train(*common, MLFLOW, "run.dir=run", "optim.lr=0.02", "run.accept_changes=true")
    assert mlflow_statuses() == {"run": "FINISHED", "copy": "FINISHED"}
    assert mlflow_points("run") == logged_points("run") != logged_points("copy") == mlflow_points("copy")
    assert mlflow_table("params", "run")["optim.lr"] == "0.01"
    changes = {key: value for key, value in mlflow_table("tags", "run").items() if key.startswith("changed.")}
    assert changes == {"changed.optim.lr": "0.02"}


@pytest.mark.slow
def test_an_early_failure_is_reported_with_its_reason(common):
    def fail():
        raise ValueError("no such luck")

    train(*common, MLFLOW, "run.dir=run", before=at_step(2, fail, rank=0), status=1)
    wait_for_senders("run")  # The run has failed before MLflow was even imported.
    assert mlflow_statuses() == {"run": "FAILED"}
    assert mlflow_table("tags", "run")["sslrun.reason"] == "no such luck"


@pytest.mark.slow
def test_a_closed_port_warns_once_hides_the_password_and_is_made_up_for(common):
    port = free_port()
    uri = f"http://me:{PASSWORD}@127.0.0.1:{port}"
    output = train(*common, "run.dir=run", f"monitor.mlflow={uri}", env={"no_proxy": "127.0.0.1"})
    assert output.count("warning: ") == 1 and f"monitor.mlflow=http://127.0.0.1:{port} is not up to date" in output
    assert status_of("run")["state"] == "finished" and PASSWORD not in output
    assert [path for path in Path().rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()] == []

    assert "already finished" in train(*common, "run.dir=run", MLFLOW)
    assert mlflow_statuses() == {"run": "FINISHED"} and mlflow_points("run") == logged_points("run")


@pytest.mark.slow
def test_a_server_that_never_answers_holds_up_neither_the_steps_nor_a_signal(common):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        connections = []

        def signal_while_it_hangs():
            connections.append(server.accept())
            send_self(signal.SIGTERM)()

        tracked = [*common, "run.dir=run", f"monitor.mlflow=http://{address}"]
        env = {"no_proxy": "127.0.0.1"}
        output = train(*tracked, env=env, before=at_step(2, signal_while_it_hangs, rank=0))
        assert output.count("warning: ") == 1 and "had not finished 5 seconds after the run" in output
        assert status_of("run") == {"state": "stopped", "step": 3, "reason": "SIGTERM"}
        wait_for_senders("run")

        with Command("train", *tracked, env=env) as command:
            wait_for(lambda: "Finished" in command.output, 120)
            assert "warning: " not in command.output
            output = command.wait()
        assert output.count("warning: ") == 1 and "has not answered for 20 seconds" in output


@pytest.mark.slow
def test_wandb_that_is_down_warns_once_and_a_folder_as_mlflows_store_still_gets_the_run(common):
    closed = f"http://127.0.0.1:{free_port()}"
    # As the proxy too, the closed port keeps every request on this machine.
    env = dict.fromkeys(["WANDB_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"], closed)
    env |= {"WANDB_MODE": "online", "WANDB_API_KEY": "0" * 40}
    output = train(*common, "run.dir=run", WANDB, "monitor.mlflow=my store", env=env)
    assert output.count("warning: ") == 1 and "monitor.wandb=my project is not up to date" in output
    assert status_of("run")["state"] == "finished"
    (losses,) = Path("my store").glob("*/*/metrics/train/loss")
    assert [line.split()[2] for line in losses.read_text().splitlines()] == list("123456")


@pytest.mark.slow
@simulated_cuda.required
def test_a_tracker_makes_no_step_wait_for_the_gpu(images):
    quiet = ["train.steps=4", "train.log_every=100", "eval.every_steps=100", "data.workers=0"]
    (report,) = simulated_cuda.run("train", *images[:2], *TINY, *quiet, "run.dir=run", WANDB)
    assert [wait for wait in report.waits if wait.step in (2, 3)] == [] and {2, 3} <= set(report.steps)
    assert points_of(wandb_rows("run")) == logged_points("run")
