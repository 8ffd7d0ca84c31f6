import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from sslrun.checkpoint import store
from sslrun.checkpoint.manifest import read_manifest
from sslrun.checkpoint.tensors import TensorReader
from sslrun.training.learner import Learner
from tests.support.commands import (
    TINY,
    checkpoints,
    difference,
    refused,
    saved_state,
    status_of,
    train,
    with_sslrun,
)
from tests.support.objects import assert_same
from tests.support.ranks import wait_for

FIXTURE = Path(__file__).parent / "format_1"


@pytest.fixture
def common(images):
    return [*images, *TINY, "train.steps=6", "checkpoint.every_steps=2", "eval.every_steps=0", "run.dir=run"]


def names():
    return [path.name for path in checkpoints("run")]


def test_saving_by_steps_keeps_the_newest(common):
    train(*common, "checkpoint.keep=2")
    assert names() == ["step-00000004", "step-00000006"]
    assert sorted(os.listdir(checkpoints("run")[-1])) == ["manifest.json", "rank-00000.safetensors"]


def test_strays_and_links_among_the_checkpoints_do_no_harm(common):
    train(*common, "train.stop_at=2")
    checkpoints("run")[0].rename("archive")
    Path("run/checkpoints/step-00000002").symlink_to(Path("archive").absolute())
    for name in ("._step-00000002", ".removed-step-00000004"):  # The second blocks a removal.
        Path("run/checkpoints", name).touch()
    assert "Could not remove the old checkpoint step-00000004" in train(*common, "checkpoint.keep=1")
    assert names() == ["step-00000002", "step-00000004", "step-00000006"]


def test_saving_by_time(common):
    train(
        *common,
        "checkpoint.every_steps=null",
        "checkpoint.every_minutes=1e-9",
        "checkpoint.keep=9",
        "distributed.nproc=2",
    )
    assert len(names()) == 6


@pytest.mark.parametrize("engine", ["sharded_ddp", "fsdp"])
def test_sharded_ranks_write_only_their_own_optimizer_state(common, engine):
    train(*common, f"distributed={engine}", "distributed.nproc=2")
    files = [load_file(path) for path in checkpoints("run")[-1].glob("*.safetensors")]
    sizes = [sum(tensor.numel() for name, tensor in file.items() if name.startswith("optim/")) for file in files]
    assert len(sizes) == 2 and max(sizes) < 0.7 * sum(sizes)


def test_training_goes_on_while_a_checkpoint_is_written(common):
    def hold_the_writer():
        write = store.write_file
        store.write_file = lambda *args: (wait_for(lambda: status_of("run")["step"] == 6, 20), write(*args))[1]

    train(*common, "checkpoint.every_steps=4", before=hold_the_writer)
    train(*common, "run.dir=short", "train.stop_at=4")
    shutil.rmtree(checkpoints("run")[-1])
    assert difference("run", "short") == 0


def flip_a_bit(folder):
    path = folder / "rank-00001.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1]))


def change_the_step(folder):
    path = folder / "manifest.json"
    path.write_text(path.read_text().replace('"step": 4', '"step": 5'))


DAMAGE = [
    flip_a_bit,
    change_the_step,
    lambda folder: (folder / "rank-00000.safetensors").unlink(),
    lambda folder: os.truncate(folder / "manifest.json", 100),
]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(common, damage):
    common += ["distributed=fsdp", "distributed.nproc=2"]
    train(*common, "checkpoint.keep=3")
    shutil.copytree("run", "whole")
    shutil.rmtree(checkpoints("run")[-1])
    damage(checkpoints("run")[-1])
    output = train(*common, "checkpoint.keep=1")
    assert "warning: step-00000004 is damaged" in output and "Continuing from step 2" in output
    assert difference("run", "whole") == 0
    assert len(list(Path("run/checkpoints").glob("damaged-*"))) == 1


def test_a_run_with_only_damaged_checkpoints_is_not_overwritten(common):
    train(*common, "train.stop_at=2")
    os.truncate(checkpoints("run")[0] / "rank-00000.safetensors", 50)
    curves = Path("run/metrics.jsonl").read_text()
    assert "step-00000002: its rank-00000.safetensors does not match" in refused(*common)
    assert names() == ["step-00000002"] and Path("run/metrics.jsonl").read_text() == curves


def test_a_newer_format_is_refused_by_name(common):
    train(*common, "train.stop_at=4")
    (checkpoints("run")[-1] / "manifest.json").write_text('{"format": 2}')
    assert "has format 2" in refused(*common)


@pytest.mark.parametrize("log_every", [1, 100])
@pytest.mark.parametrize("victim", ["head.0.weight", "head.1.running_var"])
def test_a_diverged_state_stops_all_ranks_and_is_not_saved(common, log_every, victim):
    def poison():
        step = Learner.step

        def poisoned(self, batch, progress, **options):
            if progress.step == 2:
                self.method.state_dict()[victim].view(-1)[0] = torch.nan
            return step(self, batch, progress, **options)

        Learner.step = poisoned

    output = train(*common, "distributed.nproc=2", f"train.log_every={log_every}", before=poison, status=1)
    assert output.count("is not finite") == 1 and "Traceback" not in output
    assert names() == ["step-00000002"] and status_of("run")["state"] == "failed"
    assert all(tensor.isfinite().all() for tensor in saved_state("run").values())


def test_a_full_disk_is_named_and_loses_nothing(common):
    """On a real file system of 1.2 MB, mounted in a namespace of its own."""
    isolated = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("cannot make a mount namespace")
    script = 'mkdir run && mount -t tmpfs -o size=1200k none run && "$@"; status=$?; cp -r run copy; exit $status'
    common += ["model.width=12", "distributed=sharded_ddp", "distributed.nproc=2"]
    command = [*isolated, "sh", "-c", script, "sh", sys.executable, "-m", "sslrun", "train", *common]
    result = subprocess.run(command, capture_output=True, text=True, env=with_sslrun())
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.count("No space left on device") == 1
    assert os.listdir("copy/checkpoints") == ["step-00000002"] and status_of("copy")["state"] == "failed"
    train(*common, "run.dir=copy")
    train(*common, "run.dir=whole")
    assert difference("copy", "whole") == 0


def test_a_run_of_format_1_opens_and_continues():
    """Never regenerate this fixture. FSDP wrote it on two ranks, at step 2 of 4."""
    shutil.copytree(FIXTURE, "run")
    (folder,) = checkpoints("run")
    reader = TensorReader(folder, read_manifest(folder))
    assert_same({name: reader.read(name) for name in reader.shapes}, saved_state("run"))
    expected = json.loads((FIXTURE / "unbroken.json").read_text())
    output = train("--config-path", Path("run").absolute(), "--config-name", "config", "run.dir=run")
    assert "Continuing from step 2" in output
    state = saved_state("run")
    assert state["probe/steps"] == 2  # It had none, so it began here.
    sums = {name: float(tensor.sum()) for name, tensor in state.items() if not name.startswith("probe/")}
    assert sums == pytest.approx(expected, abs=1e-7)
