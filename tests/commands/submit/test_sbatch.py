"""The script's text. tests/slurm runs such scripts."""

import os
import subprocess
from pathlib import Path

import pytest

from sslrun.commands.submit.sbatch import limit_in_seconds
from sslrun.run_folder import RunFolder
from tests.support.commands import Command, refused


def test_a_dry_run_prints_the_script_and_writes_nothing():
    keys = "partition=gpu time=1-12:00:00 gpu_type=a100 mem_gb=400 account=lab qos=long constraint=ib&big dry_run=true"
    overrides = [f"cluster.{key}" for key in keys.split()]
    overrides += ["cluster.sbatch=[exclusive,'--mail-type=FAIL']", "cluster.setup=['module load cuda']"]
    overrides += ["cluster.container=apptainer exec --nv 'my image.sif'", "distributed.nnodes=2", "distributed.nproc=8"]
    script = Command("submit", *overrides, "run.dir=exp1").wait()
    directives = {line.removeprefix("#SBATCH --") for line in script.splitlines() if line.startswith("#SBATCH")}
    wanted = "job-name=exp1 partition=gpu time=1-12:00:00 nodes=2 ntasks-per-node=8 gres=gpu:a100:8 cpus-per-task=8"
    wanted += ' mem=400G account=lab qos=long constraint="ib&big" signal=USR1@180 requeue exclusive mail-type=FAIL'
    assert set(wanted.split()) <= directives
    assert "\nmodule load cuda\n" in script and "apptainer exec --nv 'my image.sif' python -m sslrun train" in script
    assert subprocess.run(["bash", "-n"], input=script, text=True).returncode == 0 and not os.listdir()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["cluster.partition=a\ntouch x"], "cluster.partition: 'a\\ntouch x' has a line break"),
        (["run.dir=a\nb"], "line break"),
        (["cluster.sbatch=['comment=a\nb']"], "line break"),
        (["cluster.sbatch=['-N 4']"], "is not --name or --name=value"),
        (["cluster.partiton=a"], "Did you mean cluster.partition?"),
        (["+cluster.partiton=a"], "Did you mean cluster.partition?"),
        (["cluster.time=2h"], "is not a time"),
        (["cluster.time=2"], "A bare number is minutes"),
        (["cluster.container=run 'open"], "is not a command"),
        (["cluster.gpus_per_node=2", "distributed.nproc=4"], "cluster.gpus_per_node=2"),
        (["distributed.nproc=4", "cluster.sbatch=['gres=gpu:a100:2,tmp:9']"], "--gres=gpu:4"),
        (["distributed.nproc=4", "cluster.sbatch=['gpus-per-node=3']"], "--gres=gpu:4"),
        (["distributed.nnodes=3", "distributed.nproc=8"], "does not divide among 24 ranks"),
        (["data=folder", "data.path=nowhere"], "does not exist"),
        ([], "sbatch is not on the PATH"),
    ],
)
def test_refused_before_the_queue(overrides, expected):
    assert expected in refused(*overrides, command="submit", env={"PATH": "/nonexistent"})
    assert not os.listdir()


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, ["gpus-per-task=1"]),
        (4, ["gpus-per-task=1", "--gpu-bind=none"]),
        (4, ["tres-bind=gres/gpu:none", "tres-per-task=cpu=4"]),
        (4, ["gres=gpu:a100:2,gpu:h100:2,tmp:1"]),
    ],
)
def test_gpu_options_that_work_are_accepted(ranks, options):
    listed = ",".join(f"'{option}'" for option in options)
    script = Command(
        "submit", f"distributed.nproc={ranks}", f"cluster.sbatch=[{listed}]", "cluster.dry_run=true"
    ).wait()
    assert options[0] in script and "warning" not in script


@pytest.mark.parametrize("option", ["gpus-per-task=1", "--gpu-bind=closest", "tres-bind=gres/gpu:per_task:1"])
def test_a_binding_that_works_on_some_clusters_gets_a_warning_with_the_cure(option):
    output = Command("submit", "distributed.nproc=4", f"cluster.sbatch=['{option}']", "cluster.dry_run=true").wait()
    assert output.startswith("warning: cluster.sbatch") and "--gpu-bind=none" in output


def test_slurms_forms_of_time():
    forms = {"5": 300, "5:30": 330, "2:05:30": 7530, "1-2": 93600, "1-2:05": 93900, "1-2:05:30": 93930}
    assert {form: limit_in_seconds(form) for form in forms} == forms


def test_the_script_marks_a_killed_job_as_failed_and_keeps_whether_it_has_saved():
    script = Command("submit", "cluster.dry_run=true", "run.dir=run").wait()
    slurm = "srun() { return 137; }; scontrol() { :; }\n"
    Path("run").mkdir()
    Path("run/metrics.jsonl").write_text('{"step": 4}\n')
    cases = (("running", 4, False), ("running", 4, True), ("stopped", 4, True), ("stopped", 0, False))
    for state, step, saved in cases:
        folder = RunFolder("run")
        if saved:
            folder.note_a_save()
        folder.set_status(state, step)
        assert subprocess.run(["bash"], input=slurm + script, text=True).returncode == 137
        assert (folder.status()["state"], folder.status()["step"], folder.has_saved()) == ("failed", step, saved)
