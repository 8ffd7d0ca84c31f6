"""Tests that all ranks share the scratch folder, and how much room its file system has."""

import functools
import shutil
import time

from sslrun.commands.doctor.base import Site, Test
from sslrun.commands.doctor.report import Finding, name_ranks
from sslrun.runtime import comm
from sslrun.runtime.atomic_files import nearest_existing, shared_folder_deadline, write_atomically

SHARED_FOLDER = "shared folder"

_ROOM_FOR_CHECKPOINTS = 10 * 2**30


def tests(site: Site) -> list[Test]:
    return [
        Test(
            SHARED_FOLDER,
            functools.partial(_meet_in_folder, site),
            functools.partial(_judge_sharing, site),
            "Set doctor.dir, and later run.dir, to a folder that every node shares and can write to.",
        ),
        Test(
            "free disk",
            lambda: shutil.disk_usage(nearest_existing(site.scratch)).free,
            functools.partial(_judge_room, site),
            "Make room, or choose another file system. A run holds checkpoint.keep + 2 checkpoints at its peak.",
        ),
    ]


def _meet_in_folder(site: Site) -> list[int]:
    """Rank 0 makes the folder, and each rank that sees it writes a file. Rank 0 returns those it does not see."""
    deadline = shared_folder_deadline(site.timeout_s)
    if comm.rank() == 0:
        site.scratch.mkdir(parents=True, exist_ok=True)
    while not site.scratch.exists():
        if time.monotonic() > deadline:
            return []
        time.sleep(0.1)
    write_atomically(site.scratch / f"rank-{comm.rank()}", "")
    unseen = []
    if comm.rank() == 0:
        unseen = list(range(comm.world_size()))
    while unseen and time.monotonic() < deadline:
        time.sleep(0.1)
        names = {path.name for path in site.scratch.iterdir()}
        unseen = [rank for rank in unseen if f"rank-{rank}" not in names]
    return unseen


def _judge_sharing(site: Site, ranks: list[list[int]]) -> Finding:
    folder = str(site.scratch.parent)
    unseen = ranks[0]
    if unseen:
        return Finding("failed", f"Rank 0 does not share {folder!r} with {name_ranks(unseen)}.")
    return Finding("passed", f"every rank writes to {folder!r}")


def _judge_room(site: Site, free: list[int]) -> Finding:
    summary = f"{free[0] / 2**30:,.1f} GiB in {str(site.scratch.parent)!r}, not counting any quota"
    details = {"free_bytes": free[0]}
    if free[0] < _ROOM_FOR_CHECKPOINTS:
        return Finding("warning", summary, details=details)
    return Finding("passed", summary, details=details)
