"""What a new user is likely to type."""

from pathlib import Path

import pytest

from sslrun.config.arguments import hydra_arguments
from tests.support.commands import Command, refused


@pytest.mark.parametrize(
    ("flag", "advice"),
    [("--epochs", "train.epochs=VALUE"), ("--data-path=photos", "data.path=VALUE"), ("--gpus", "model=resnet18")],
)
def test_a_flag_in_the_style_of_other_programs_is_answered_with_a_key(flag, advice):
    assert advice in refused(flag, "10")


def test_hydras_flags_still_pass_whole_or_abbreviated():
    flags = ["--multi", "--cfg=job", "--resolve", "--config-dir", "mine", "--info", "--hydra-help"]
    assert hydra_arguments(flags)[-len(flags) :] == flags


def slurm_that_answers(**programs):
    """The environment in which these shell scripts are the only programs."""
    Path("bin").mkdir()
    for name, script in programs.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)
    return {"PATH": str(Path("bin").absolute())}


def test_a_refused_job_says_what_it_asked_for(images):
    env = slurm_that_answers(sbatch="echo 'Requested node configuration is not available' >&2; exit 1")
    message = refused(*images, "train.batch_size=12", "distributed.nproc=2", command="submit", env=env)
    assert "not available" in message and "cluster.gpus_per_node=2 cluster.cpus_per_task=8" in message


@pytest.mark.parametrize(
    ("programs", "warns"),
    [({"squeue": "echo PartitionTimeLimit"}, True), ({"squeue": "echo Priority"}, False), ({}, False)],
)
def test_a_job_that_can_never_start_is_pointed_out(images, programs, warns):
    env = slurm_that_answers(sbatch="echo 7", **programs)
    output = Command("submit", *images, "train.batch_size=12", env=env).wait()
    assert "Submitted job 7" in output and "cluster.time=24:00:00" in output
    assert ("scancel 7" in output) == warns


def test_a_queued_run_is_a_run_without_a_checkpoint(images):
    Command("submit", *images, "train.batch_size=12", "run.dir=run", env=slurm_that_answers(sbatch="echo 7")).wait()
    assert "no checkpoint yet" in refused("run.dir=run", "out=backbone.pt", command="export")
