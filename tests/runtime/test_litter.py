"""What a killed process leaves is removed by the next, and what a live one holds is not."""

import os
import signal
from pathlib import Path

import pytest

from sslrun.commands.pack.out_folder import require_empty, unfinished_pack
from sslrun.errors import UserError
from sslrun.runtime.atomic_files import open_atomically, write_atomically
from sslrun.runtime.scratch import scratch_folder


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def in_a_child(work):
    """Return the child's exit status."""
    pid = os.fork()
    if pid == 0:
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def test_the_next_write_uses_up_what_a_killed_one_has_left():
    def write_and_die():
        with open_atomically(Path("a")) as file:
            file.write(bytes(100_000))
            die()

    assert in_a_child(write_and_die) == -signal.SIGKILL and len(os.listdir()) == 1
    write_atomically(Path("a"), "whole")
    assert os.listdir() == ["a"] and Path("a").read_text() == "whole"


def test_two_writers_of_one_file_do_not_mix():
    with open_atomically(Path("a")) as file:
        file.write(b"the slow one")
        file.flush()
        write_atomically(Path("a"), "the quick one")
        assert Path("a").read_text() == "the quick one"
    assert os.listdir() == ["a"] and Path("a").read_text() == "the slow one"


def test_only_abandoned_scratch_folders_are_removed():
    def work_and_die():
        with scratch_folder(Path(), "work-") as folder:
            (folder / "file").touch()
            die()

    Path("work-of the user").mkdir()
    Path("work-of the user/notes").touch()
    with scratch_folder(Path(), "work-") as live:
        in_a_child(work_and_die)
        assert len(os.listdir()) == 3
        with scratch_folder(Path(), "work-"):
            assert len(os.listdir()) == 3 and live.is_dir()
    assert os.listdir() == ["work-of the user"] and os.listdir("work-of the user") == ["notes"]


def write_pack(text):
    require_empty(Path("out"))
    with unfinished_pack(Path("out")) as folder:
        for split in ("train", "val"):
            (folder / split).mkdir()
            (folder / split / "index.npz").write_text(text)


@pytest.mark.parametrize("renamings", [0, 1, 2])
def test_a_pack_that_was_killed_while_it_moved_its_splits_out_gives_way(renamings):
    def pack_and_die():
        done = []
        rename = Path.rename

        def rename_or_die(path, target):
            if len(done) < renamings:
                done.append(rename(path, target))
            if len(done) == renamings:
                die()

        Path.rename = rename_or_die
        write_pack("first")

    assert in_a_child(pack_and_die) == -signal.SIGKILL and len(os.listdir("out")) == 1 + renamings
    write_pack("second")
    assert {name: Path("out", name, "index.npz").read_text() for name in os.listdir("out")} == {
        "train": "second",
        "val": "second",
    }


def test_a_pack_takes_over_neither_a_live_one_nor_the_users_files():
    with unfinished_pack(Path("out")) as folder:
        with pytest.raises(UserError, match="Another pack is being written"):
            write_pack("second")
        assert folder.is_dir()
    Path("out/.unfinished").mkdir(parents=True)
    Path("out/train").mkdir()
    with pytest.raises(UserError, match="it holds 'train'"):
        write_pack("third")
