"""`sslrun doctor` passes on a sound machine, and finds each fault that is planted in its real ranks."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from sslrun.checkpoint.store import CheckpointStore
from sslrun.checkpoint.tensors import TensorReader
from sslrun.commands.doctor import (
    augmentation,
    collectives,
    limits,
    machines,
    parity,
    precision,
    resume,
    storage,
    trials,
    watchdog,
)
from sslrun.commands.doctor.base import Site
from sslrun.commands.doctor.report import name_ranks
from sslrun.engines.config import DistributedConfig
from sslrun.engines.sharded_ddp import ShardedDDP
from sslrun.runtime import atomic_files
from sslrun.training.learner import Learner
from tests.support import simulated_cuda
from tests.support.commands import Command, free_port, refused, with_sslrun
from tests.support.doctor import doctor, preparation, stored_report, with_status
from tests.support.faults import send_self
from tests.support.ranks import ENGINES, on_ranks

TRITON = "Triton augmentation"


def after(owner, name, action, rank=1):
    """Return a fault that calls `action` with the arguments of a function, each time that it has run on a rank."""

    def plant():
        original = getattr(owner, name)

        def with_action(*arguments, **options):
            result = original(*arguments, **options)
            if rank in (None, dist.get_rank()):
                action(*arguments)
            return result

        setattr(owner, name, with_action)

    return plant


def in_broadcast_test(action, rank=1):
    """Return a fault that calls `action` on one rank, where the others wait for it in a collective."""

    def plant():
        collectives._LARGE_ELEMENTS["cpu"] = 1024  # The other tests must keep a short limit on a busy machine too.
        broadcast = collectives._COLLECTIVES["broadcast"]

        def with_action(values):
            if dist.get_rank() == rank:
                action()
            return broadcast(values)

        collectives._COLLECTIVES["broadcast"] = with_action

    return plant


def one_network():
    del trials.NETWORKS["ViT"]
    resume._NETWORK_OF_ENGINE = precision._NETWORK_OF_ENGINE = dict.fromkeys(ENGINES, "BatchNorm")


def one_engine():
    parity.ENGINES = precision.ENGINES = resume.ENGINES = ("ddp",)


def joined(*arguments, before):
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [Command("doctor", *arguments, env=env | {"RANK": rank}, before=before) for rank in "01"]


def test_a_sound_machine_passes():
    tests, output = doctor("doctor.dir=my disk, (1)", status=0)
    assert with_status(tests, "skipped") == [TRITON] and "On a CPU" in tests[TRITON]["summary"]
    assert len(tests["devices"]["details"]["ranks"]) == 2
    assert tests["versions"]["details"]["torch"] == torch.__version__.partition("+")[0]
    assert str(Path("my disk, (1)").absolute()) in tests["shared folder"]["summary"]
    for engine in ENGINES:
        for name in (f"{engine}, BatchNorm", f"{engine}, ViT"):
            assert 0 < tests[name]["details"]["difference"] < 1e-9
        assert tests[f"resume, {engine}"]["details"]["difference"] == 0
        assert len(tests[f"precision, {engine}"]["details"]["losses"]) == 4
    *lines, verdict = output.splitlines()
    assert all(name in output for name in tests) and verdict.startswith("No test failed")
    assert not any("images/s" in line for line in lines), "the runs must not print"


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_other_numbers_of_ranks_pass(ranks):
    tests, _ = doctor(f"distributed.nproc={ranks}", status=0)
    assert len(tests["devices"]["details"]["ranks"]) == ranks and with_status(tests, "skipped") == [TRITON]


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("doctor.folder=x", "doctor.folder is not a key of"),
        ("+train.steps=3", "train.steps is not a key of"),
        ("+distributed.cpu_offload=true", "distributed.cpu_offload is not a key of"),
        ("distributed=fsdp", "Its keys are: out, doctor.dir,"),
        ("doctor.timeout_s=0", "out of range"),
        ("out=report.txt", "ends in .json"),
        ("out=file/report.json", "Choose another out"),
        ("doctor.dir=file/below", "Choose another doctor.dir"),
        ("distributed.device=cuda", "torch finds no GPU"),
    ],
)
def test_bad_keys_are_refused(argument, expected):
    Path("file").touch()
    assert expected in refused(argument, command="doctor")


def test_wrong_values_of_a_collective_are_found():
    def spoil_one_value(tensor, *_):
        tensor[-1] += 1

    tests, output = doctor(
        "distributed.nproc=3", faults=[after(dist, "broadcast", spoil_one_value)], only=[collectives]
    )
    assert with_status(tests, "failed") == ["gloo broadcast"] and not with_status(tests, "skipped")
    assert tests["gloo broadcast"]["details"]["wrong_ranks"] == [1]
    assert "error: Do not start a long job here" in output and "GLOO_SOCKET_IFNAME" in output


def test_a_low_limit_and_another_version_are_both_found():
    def on_rank_1(site):
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        machines.platform.python_version = lambda: "3.0.0"

    tests, _ = doctor(faults=[after(machines, "tests", on_rank_1)], only=[machines, limits])
    assert with_status(tests, "failed") == ["versions", "open files"]
    assert "rank 1: python 3.0.0" in tests["versions"]["summary"]
    assert "200 on rank 1" in tests["open files"]["summary"] and "ulimit -n" in tests["open files"]["cure"]


def test_a_folder_that_a_rank_cannot_see_is_found():
    def elsewhere(site):
        object.__setattr__(site, "scratch", Path("another disk").absolute())

    def impatient():
        atomic_files._SHARED_FOLDER_PATIENCE_S = 1

    tests, _ = doctor(faults=[impatient, after(storage, "tests", elsewhere)], only=[storage, parity])
    assert with_status(tests, "failed") == ["shared folder"] and "with rank 1" in tests["shared folder"]["summary"]
    assert tests["fsdp, ViT"]["status"] == "skipped"


@pytest.mark.slow
def test_a_file_system_that_remembers_missing_names_passes():
    """NFS does so for up to a minute. Here rank 1 never forgets, and rank 0 is late for the test of the folder."""

    def remember_missing_names(site):
        exists = Path.exists
        missing = set()

        def exists_as_remembered(path):
            if not exists(path):
                missing.add(path)
            return path not in missing

        Path.exists = exists_as_remembered

    def late_first_rank():
        meet = storage._meet_in_folder

        def meet_late(site):
            if dist.get_rank() == 0:
                time.sleep(0.5)
            return meet(site)

        storage._meet_in_folder = meet_late

    faults = [one_network, one_engine, late_first_rank, after(storage, "tests", remember_missing_names)]
    tests, _ = doctor(
        "distributed.timeout_s=30", "doctor.timeout_s=60", faults=faults, only=[storage, parity], status=0
    )
    assert tests["shared folder"]["status"] == tests["ddp, BatchNorm"]["status"] == "passed"


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_a_rank_that_computes_differently_is_named(rank):
    def drift(learner, *_):
        next(iter(learner.engine.shards.values())).data.add_(1e-7)

    faults = [one_network, one_engine, after(Learner, "step", drift, rank)]
    tests, _ = doctor("distributed.nproc=3", faults=faults, only=[storage, parity])
    assert with_status(tests, "failed") == ["one process, BatchNorm", "ddp, BatchNorm"]
    assert f"other numbers on rank {rank} " in tests["one process, BatchNorm"]["summary"]


@pytest.mark.slow
def test_an_engine_with_a_wrong_gradient_is_named():
    def scale_gradients():
        unscale_and_clip = Learner._unscale_and_clip

        def scaled(learner):
            for shard in learner.engine.shards.values():
                if isinstance(learner.engine, ShardedDDP) and shard.grad is not None:
                    shard.grad *= 1.000001
            return unscale_and_clip(learner)

        Learner._unscale_and_clip = scaled

    tests, _ = doctor(faults=[one_network, scale_gradients], only=[storage, parity])
    assert with_status(tests, "failed") == ["sharded_ddp, BatchNorm"] and tests["fsdp, BatchNorm"]["status"] == "passed"
    assert "do not use distributed=sharded_ddp" in tests["sharded_ddp, BatchNorm"]["cure"]


def lose_adams_averages(reader, name, tensor_shard):
    if name.endswith("/exp_avg"):
        tensor_shard.tensor.zero_()


def lose_the_checkpoint():
    CheckpointStore.newest_good = lambda store: None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (after(TensorReader, "fill", lose_adams_averages, rank=None), "differs from an unbroken run"),
        (lose_the_checkpoint, "did not continue from its checkpoint"),
    ],
)
def test_a_checkpoint_that_loses_state_is_found(fault, expected):
    tests, _ = doctor(faults=[one_network, one_engine, fault], only=[storage, parity, resume])
    assert with_status(tests, "failed") == ["resume, ddp"] and expected in tests["resume, ddp"]["summary"]


@pytest.mark.slow
def test_numbers_that_are_not_finite_are_found_and_the_tests_go_on():
    def overflow(learner, *_):
        if isinstance(learner.engine, ShardedDDP):
            next(learner.method.parameters()).data.fill_(torch.inf)

    faults = [one_network, after(Learner, "step", overflow, rank=None)]
    tests, _ = doctor(faults=faults, only=[storage, precision])
    assert with_status(tests, "failed") == ["precision, sharded_ddp"] and tests["precision, fsdp"]["status"] == "passed"
    assert "not finite" in tests["precision, sharded_ddp"]["summary"]


def sleep_for_ever():
    time.sleep(1000)


def fail():
    watchdog.PATIENCE_AFTER_ERROR_S = 0.5
    raise OSError("the cause")


@pytest.mark.parametrize(
    ("action", "timeout_s", "expected"),
    [
        (sleep_for_ever, 3, "rank 1: is in sleep_for_ever (commands/doctor/collectives.py:"),
        pytest.param(send_self(signal.SIGSTOP), 3, "rank 1: does not answer", marks=pytest.mark.slow),
        (fail, 600, "rank 1: OSError: the cause"),
        (send_self(signal.SIGKILL), 600, "Rank 1 was killed by SIGKILL"),
        (send_self(signal.SIGTERM), 600, "Stopped by SIGTERM"),
    ],
)
def test_a_rank_that_hangs_or_ends_is_named_with_the_test(action, timeout_s, expected):
    tests, output = doctor(f"doctor.timeout_s={timeout_s}", faults=[in_broadcast_test(action)], only=[collectives])
    assert with_status(tests, "failed") == ["gloo broadcast"] and tests["gloo all_reduce"]["status"] == "passed"
    assert expected in tests["gloo broadcast"]["summary"] and expected in output


@pytest.mark.slow
def test_a_hang_under_a_launcher_ends_every_rank():
    before = preparation(in_broadcast_test(sleep_for_ever), only=[storage, collectives])
    first, second = joined("doctor.timeout_s=3", "out=report.json", before=before)
    with second:
        assert "FAILED   gloo broadcast" in first.wait(1) and second.wait(1) == ""
    assert with_status(stored_report(), "failed") == ["gloo broadcast"]


@pytest.mark.slow
def test_a_frozen_first_rank_is_named_by_the_second():
    faults = [in_broadcast_test(send_self(signal.SIGSTOP), rank=0)]
    tests, output = doctor("doctor.timeout_s=3", faults=faults, only=[collectives])
    assert with_status(tests, "failed") == ["gloo broadcast"] and "rank 0: does not answer" in output


@pytest.mark.slow
def test_a_killed_first_rank_leaves_a_report_that_names_the_test():
    before = preparation(in_broadcast_test(send_self(signal.SIGKILL), rank=0), only=[collectives])
    first, second = joined("out=report.json", before=before)
    with second:
        first.wait(-signal.SIGKILL)
        second.wait(1)
    report = json.loads(Path("report.json").read_text())
    assert (report["passed"], report["running"]) == (False, "gloo broadcast")


@pytest.mark.slow
def test_a_failure_under_a_launcher_is_told_once_and_is_every_ranks_status():
    def low_limit(site):
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))

    first, second = joined(before=preparation(after(limits, "tests", low_limit), only=[limits]))
    with second:
        assert "error: Do not start a long job here" in first.wait(1) and second.wait(1) == ""


@pytest.mark.slow
def test_under_torchrun():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, f"--master-port={free_port()}", "-m", "sslrun", "doctor", "out=report.json"]
    result = subprocess.run(command, capture_output=True, text=True, env=with_sslrun(), timeout=300)
    assert result.returncode == 0 and result.stdout.count("No test failed") == 1, result.stdout + result.stderr
    tests = stored_report()
    assert len(tests["devices"]["details"]["ranks"]) == 2 and with_status(tests, "skipped") == [TRITON]


@pytest.mark.slow
def test_on_two_simulated_gpus_only_triton_fails():
    """Triton needs the real driver, so this is also a machine on which it does not work."""
    tests, _ = doctor(faults=[simulated_cuda.installer(2)])
    assert with_status(tests, "failed") == [TRITON] and "C compiler" in tests[TRITON]["cure"]
    assert [rank["device"] for rank in tests["devices"]["details"]["ranks"]] == ["cuda:0", "cuda:1"]
    assert tests["nccl reduce_scatter"]["status"] == "passed" and not with_status(tests, "skipped")
    assert tests["precision, fsdp"]["details"]["precision"] == "bf16"


INTERPRET = """
import torch
from sslrun.data.views.triton_kernels import augment
torch.save(augment(*torch.load("arguments.pt", weights_only=True)), "views.pt")
"""


@pytest.mark.slow
def test_tritons_interpreter_passes_and_a_wrong_pixel_fails():
    pytest.importorskip("triton")

    def interpreted(*arguments):
        torch.save([*(tensor.cpu() for tensor in arguments[:-1]), arguments[-1]], "arguments.pt")
        subprocess.run([sys.executable, "-c", INTERPRET], check=True, env=with_sslrun() | {"TRITON_INTERPRET": "1"})
        return torch.load("views.pt", weights_only=True).cuda()

    def one_wrong_pixel(*arguments):
        views = torch.load("views.pt", weights_only=True)
        views[-1, -1, -1] += 1e-3
        return views.cuda()

    for kernels, status in ((interpreted, 0), (one_wrong_pixel, 1)):

        def use_kernels(kernels=kernels):
            augmentation._IMAGES = 4
            sys.modules["sslrun.data.views.triton_kernels"] = types.SimpleNamespace(augment=kernels)

        tests, _ = doctor(faults=[simulated_cuda.installer(1), use_kernels], only=[augmentation], status=status)
        assert tests[TRITON]["status"] == ("passed", "failed")[status]
    assert "differ from torch's by 1.0e-03" in tests[TRITON]["summary"]


def open_files_after_runs():
    site = Site(torch.device("cpu"), 1, Path().absolute(), DistributedConfig(), 60)
    counts = []
    for name in ("first", "second"):
        trials.train(site, trials.trial_config(site, "BatchNorm", "sharded_ddp", site.scratch / name))
        counts.append(len(os.listdir("/proc/self/fd")))
    return counts


@pytest.mark.slow
def test_a_run_gives_the_sockets_of_its_groups_back():
    assert all(first == second for first, second in on_ranks(2, open_files_after_runs))


def test_many_ranks_are_named_briefly():
    assert name_ranks([0, 1, 2, 5, 8, 9]) == "ranks 0-2, 5, 8-9"
    assert name_ranks(range(0, 512, 2)) == "ranks 0, 2, 4, 6, 8, 10, 12, 14, ... (256 in all)"
