"""What a run makes of a folder in which something is damaged or lost."""

import os
import random
import shlex
import shutil
import signal
from pathlib import Path

import pytest

from tests.support.commands import TINY, Command, difference, refused, status_of, train
from tests.support.faults import at_step, send_self
from tests.support.ranks import wait_for


@pytest.fixture(scope="module")
def keys(images):
    return [*images, *TINY, "train.steps=4", "train.precision=fp32", "eval.every_steps=2", "checkpoint.every_steps=2"]


@pytest.fixture(scope="module")
def runs(keys, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    train(*keys, f"run.dir={folder / 'stopped'}", "train.stop_at=2")
    shutil.copytree(folder / "stopped", folder / "finished")
    train(*keys, f"run.dir={folder / 'finished'}")
    (folder / "stopped" / "skipped.tsv").write_text("path\treason\na.png\tthe file is empty\n")
    (folder / "stopped" / ".missing.jsonl").write_text(
        '{"source": 0, "image": 9999, "name_checksum": 0, "clean_step": 1, "saved_step": 0, "listed": 0}\n'
    )
    return folder


def flip_bits(content):
    chance = random.Random(0)
    return bytes(byte ^ (chance.random() < 0.01) << chance.randrange(8) for byte in content)


DAMAGES = {
    "cut": lambda content: content[: len(content) // 2],
    "zeros": lambda content: bytes(200_000),
    "flipped bits": flip_bits,
    "noise": lambda content: random.Random(0).randbytes(3000),
    "brackets": lambda content: b"[" * 100_000,
    "other types": lambda content: b'{"state": "stopped", "step": 1, "val/knn_top1": "x", "earlier": 3}\n',
}


@pytest.mark.parametrize(
    "damage", [pytest.param(name, marks=() if name == "zeros" else pytest.mark.full) for name in DAMAGES]
)
def test_damage_to_all_side_files_does_not_block_a_resume(keys, runs, damage):
    shutil.copytree(runs / "stopped", "run")
    side_files = [path for path in Path("run").rglob("*") if path.is_file() and "checkpoints" not in path.parts]
    assert len(side_files) > 12
    for path in side_files:
        path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert "Continuing from step 2" in train(*keys, "run.dir=run")
    assert difference("run", runs / "finished") == 0


@pytest.mark.full
def test_a_folder_in_the_place_of_a_file_is_moved_aside_and_half_written_files_go(keys, runs):
    shutil.copytree(runs / "stopped", "run")
    for name in ("metrics.jsonl", "train.log", "status.json"):
        Path("run", name).unlink()
        Path("run", name).mkdir()
    for name in (".start.npz.new", ".status.json.4711"):
        Path("run", name).touch()
    train(*keys, "run.dir=run")
    assert len(list(Path("run").glob("damaged-*"))) == 3 and [path.name for path in Path("run").glob(".*")] == [".lock"]


def test_a_killed_run_that_has_lost_its_checkpoints_keeps_its_history(keys):
    def kill_after_the_save():
        wait_for(lambda: status_of("run").get("saved"))
        os.killpg(0, signal.SIGKILL)

    train(*keys, "run.dir=run", before=at_step(3, kill_after_the_save, rank=0), status=-signal.SIGKILL)
    shutil.rmtree("run/checkpoints")
    history = Path("run/metrics.jsonl").read_bytes()
    assert "got to step 3, but its checkpoints are gone" in refused(*keys, "run.dir=run")
    Path("run/status.json").unlink()
    assert "its checkpoints are gone" in refused(*keys, "run.dir=run")
    assert Path("run/metrics.jsonl").read_bytes() == history


@pytest.mark.full
def test_a_run_that_was_killed_before_its_first_save_starts_again(keys, runs):
    train(*keys, "run.dir=run", before=at_step(1, send_self(signal.SIGKILL), rank=0), status=1)
    train(*keys, "run.dir=run")
    assert difference("run", runs / "finished") == 0


def test_a_folder_whose_name_is_not_utf8_is_refused(keys):
    assert "is not valid UTF-8" in refused(*keys, "run.dir=" + os.fsdecode(b"caf\xe9"))
    assert not os.listdir()


@pytest.mark.full
def test_the_suggested_command_works_for_a_folder_that_looks_like_an_interpolation(keys):
    output = train(*keys, "train.steps=1", r"run.dir=it's \${seed}")
    (line,) = [line for line in output.splitlines() if line.startswith("  sslrun export")]
    Command(*shlex.split(line)[1:]).wait()
    assert Path("it's ${seed}/backbone.safetensors").exists()


@pytest.mark.full
def test_a_moved_run_without_a_status_continues_from_its_own_config(runs):
    shutil.copytree(runs / "stopped", "moved")
    Path("moved/status.json").write_text("")
    output = train("--config-path", "moved", "--config-name", "config", "train.stop_at=3")
    assert "Continuing from step 2" in output and status_of("moved")["step"] == 3
