"""Each command names what the machine has run out of, and does its work although nobody reads its output."""

import ctypes
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from sslrun.commands.pack import write
from sslrun.data.images.decode import ImageFile
from sslrun.errors import UserError
from sslrun.launch.failure import describe
from tests.support.commands import TINY, Command
from tests.support.images import write_image

_CLONE_NEWNS = 0x00020000
_CLONE_NEWUSER = 0x10000000
NETWORK = ["model=resnet18", "data.size=16"]
full = pytest.mark.full


@pytest.fixture
def commands(images):
    data = [*images, "data.workers=1"]
    training = [*data, *TINY, "train.steps=2", "train.precision=fp32", "data.cache_mb=0", "run.dir=out/run"]
    return {
        "train": ["train", *training],
        "check": ["check", *training, "check.seconds=0.1"],
        "pack": ["pack", *data, "out=out/pack"],
        "export": ["export", *NETWORK, "out=out/backbone.pt"],
        "embed": ["embed", *NETWORK, *data, "out=out/features.npz"],
        "evaluate": ["evaluate", "eval=knn", *NETWORK, *data, "out=out/scores.json"],
    }


def failure_of(arguments, before):
    command = Command(*arguments, before=before)
    _, status = os.waitpid(command.pid, 0)
    output = command.output
    assert os.waitstatus_to_exitcode(status) in (1, 2), output
    assert "Traceback" not in output and "unreadable" not in output.replace("0 unreadable", ""), output
    return output


def small_disk(folder, kilobytes, filled=False):
    """For `before`: mount a small file system, which only the command sees."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "--map-root-user", "--mount", "true"]).returncode:
        pytest.skip("cannot make a mount namespace")

    def mount():
        maps = {"setgroups": "deny", "uid_map": f"0 {os.getuid()} 1", "gid_map": f"0 {os.getgid()} 1"}
        libc = ctypes.CDLL(None)
        # With a user namespace of its own, no mount can spread to the machine.
        assert libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS) == 0
        for name, text in maps.items():
            Path("/proc/self", name).write_text(text)
        os.makedirs(folder, exist_ok=True)
        assert libc.mount(b"none", os.fsencode(folder), b"tmpfs", 0, f"size={kilobytes}k".encode()) == 0
        if filled:
            Path(folder, "ballast").write_bytes(bytes(1024 * kilobytes))

    return mount


def cases(quick, *others):
    return [quick, *(pytest.param(name, marks=full) for name in others)]


@pytest.mark.parametrize("name", cases("train", "pack", "export", "embed"))
def test_a_full_disk_is_named(commands, name):
    output = failure_of(commands[name], small_disk("out", 40))
    assert "No space left on device" in output or "MiB free" in output


@full
def test_a_full_disk_is_named_although_it_holds_the_temporary_files_too(commands):
    mount = small_disk("out", 60)

    def use_one_disk():
        mount()
        tempfile.tempdir = os.path.abspath("out")

    output = failure_of(commands["train"], use_one_disk)
    assert output.count("error: ") == 1 and "No space left on device" in output


@pytest.mark.parametrize("name", cases("pack", "train", "check", "embed", "evaluate"))
def test_full_shared_memory_is_named(commands, name):
    assert "Shared memory (/dev/shm) is full" in failure_of(commands[name], small_disk("/dev/shm", 4, filled=True))


def leave_descriptors(spare):
    def lower():
        taken = [os.open(os.devnull, os.O_RDONLY) for _ in range(spare)]
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(taken) + 1,) * 2)
        for descriptor in taken:
            os.close(descriptor)

    return lower


@pytest.mark.parametrize("spare", cases(8, 1, 3, 5))
@pytest.mark.parametrize("name", cases("pack", "train", "embed"))
def test_the_open_file_limit_is_named(commands, name, spare):
    output = failure_of(commands[name], leave_descriptors(spare))
    assert "ran out of file descriptors at its open-file limit" in output and "ulimit" in output


def test_an_image_is_not_blamed_for_the_open_file_limit():
    write_image(Path("a.png"))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(OSError, match="Too many open files") as raised:
            ImageFile("a.png")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    wrapped = UserError("data.path: cannot read the list.")
    wrapped.__context__ = raised.value
    assert "open-file limit" in describe(wrapped).message


@pytest.mark.parametrize(("number", "words"), [(signal.SIGKILL, "memory runs out"), (signal.SIGBUS, "/dev/shm")])
def test_a_dead_worker_of_pack_is_named(commands, number, words):
    def die_at_an_image():
        write.stored_form = lambda *arguments: os.kill(os.getpid(), number)

    output = failure_of(commands["pack"], die_at_an_image)
    assert f"A loader worker was killed by {number.name}" in output and words in output
    assert not Path("out/pack").exists()


def no_reader():
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)


def closed():
    os.close(1)
    sys.stdout = None  # As Python leaves it after `>&-`.


def no_room():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)


@pytest.mark.parametrize("spoil", [no_reader, closed, no_room])
@pytest.mark.parametrize("name", cases("pack", "train", "check", "export", "embed"))
def test_a_command_does_its_work_without_its_standard_output(commands, name, spoil):
    output = Command(*commands[name], before=spoil).wait()
    assert "Traceback" not in output and "error" not in output
    assert name == "check" or os.listdir("out")
