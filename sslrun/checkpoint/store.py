"""The checkpoints of one run: finding the newest good one, adding one in the background, and keeping the best."""

import dataclasses
import itertools
import json
import logging
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from sslrun.checkpoint.best import Score
from sslrun.checkpoint.config import CheckpointConfig
from sslrun.checkpoint.manifest import (
    BEST,
    Checkpoint,
    Damaged,
    Manifest,
    checkpoint_folders,
    folder_name,
    newest_manifest,
    read_manifest,
    read_newest,
    step_of,
    write_manifest,
)
from sslrun.checkpoint.tensors import snapshot, verify_file, write_file
from sslrun.errors import RunError, UserError
from sslrun.runtime import comm
from sslrun.runtime.atomic_files import flush_to_disk
from sslrun.runtime.tensor_shard import TensorShard

log = logging.getLogger(__name__)


class CheckpointStore:
    """Reads and writes a run's checkpoints. Every rank makes the same calls, except for `due` and `poll`."""

    def __init__(
        self, folder: Path, config: CheckpointConfig, timeout_s: float, on_save: Callable[[], None] = lambda: None
    ) -> None:
        """Rank 0 calls `on_save` whenever a checkpoint other than the best has got its name."""
        self._on_save = on_save
        self._folder = folder
        self._config = config
        self._rank = comm.rank()
        # The writer's collectives must not interleave with those of training.
        self._group = None
        if comm.world_size() > 1:
            self._group = comm.new_group(timeout_s, "gloo")
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._last_save = time.monotonic()
        self.best: Score | None = None
        self.clean_step: int | None = None
        """While rank 0 has this set, the last checkpoint up to this step stays, and so does the best before it."""

    def path(self, step: int, best: bool = False) -> Path:
        if best:
            return self._folder / BEST / folder_name(step)
        return self._folder / folder_name(step)

    def find_best(self, resumed: bool) -> None:
        """Set `best` from the best checkpoint on disk.

        It may be ahead of the newest checkpoint. The steps that are repeated then come to the same choice.
        """

        def stored() -> dict[str, Any] | None:
            if not resumed:
                # An attempt's copy of its starting weights holds no training, and each failed start would leave one.
                _remove([path for path in checkpoint_folders(self._folder / BEST) if path == self.path(0, best=True)])
            if not resumed and checkpoint_folders(self._folder / BEST):
                # It is of an attempt that never saved, with who knows what settings.
                names = (self._folder / f"earlier-best-{number}" for number in itertools.count(1))
                aside = (self._folder / BEST).rename(next(name for name in names if not name.exists()))
                log.warning(f"Moved the best checkpoint of an earlier attempt to {aside}.")
            manifest = newest_manifest(self._folder / BEST)
            if manifest is None or "best" not in manifest:
                return None
            return dataclasses.asdict(Score.of(manifest))

        score = comm.json_from_first_rank(stored)
        if score:
            self.best = Score(**score)

    def newest_good(self) -> Checkpoint | None:
        """Return the newest checkpoint that matches its checksums, and set the damaged ones after it aside."""
        names = comm.from_first_rank(self._tidy_and_list).decode().split()
        checkpoint, damaged = read_newest([self._folder / name for name in names], self._verify)
        if checkpoint is None and damaged:
            problems = "".join(f"\n  {path.name}: {problem}" for path, problem in damaged.items())
            raise UserError(
                f"No checkpoint in {str(self._folder)!r} is whole:{problems}\n"
                "Restore one, or choose another run.dir. On several nodes, run.dir must be shared by all."
            )
        if checkpoint is not None and self._rank == 0:
            for path, problem in damaged.items():
                aside = path.rename(path.with_name(f"damaged-{path.name}-{time.time_ns()}"))
                log.warning(f"{path.name} is damaged: {problem}. Kept as {aside.name}; using {checkpoint.folder.name}.")
        return checkpoint

    def last_whole_step_up_to(self, step: int) -> int | None:
        """Return the step of the last whole checkpoint that is not after this one. Rank 0 may call this alone."""

        def verified_step(folder: Path) -> int:
            for name, entry in read_manifest(folder)["files"].items():
                verify_file(folder / name, entry)
            return step_of(folder)

        found, _ = read_newest(_up_to(self._folder, step), verified_step)
        return found

    def remove_after(self, step: int) -> None:
        """Remove the checkpoints after this step, and the best unless it is before. Only rank 0 calls this."""
        self._remove_leftovers()
        for parent, last_kept in ((self._folder / BEST, step - 1), (self._folder, step)):
            for path in checkpoint_folders(parent):
                if step_of(path) > last_kept:
                    path.rename(path.with_name(f".removed-{path.name}"))
        self._remove_leftovers()

    def remove_surplus(self) -> None:
        """Remove the checkpoints that were held, or whose removal a kill has prevented. Only rank 0 calls this."""
        _remove(checkpoint_folders(self._folder)[self._config.keep :])
        if self.best:
            _remove([path for path in checkpoint_folders(self._folder / BEST) if step_of(path) != self.best.step])

    def _remove_leftovers(self) -> None:
        for pattern in (".partial-step-*", ".removed-step-*", f"{BEST}/.removed-step-*"):
            for leftover in list(self._folder.glob(pattern)):
                if leftover.is_symlink():
                    leftover.unlink()
                shutil.rmtree(leftover, ignore_errors=True)

    def _tidy_and_list(self) -> bytes:
        self._remove_leftovers()
        return " ".join(folder.name for folder in checkpoint_folders(self._folder)).encode()

    def _verify(self, folder: Path) -> Checkpoint:
        """Share the checksums among the ranks, and raise `Damaged` on all of them if one finds a fault."""
        manifest: Manifest = {}
        own_problem = ""
        try:
            manifest = read_manifest(folder)
            for name, entry in list(manifest["files"].items())[self._rank :: comm.world_size()]:
                verify_file(folder / name, entry)
        except Damaged as error:
            own_problem = str(error)
        problem = max(comm.gather_text(own_problem))
        if problem:
            raise Damaged(problem)
        return Checkpoint(folder, manifest)

    def due(self, step: int) -> bool:
        """Return whether a save is due. It goes by this rank's clock, so the ranks have to agree before they save."""
        steps = self._config.every_steps
        minutes = self._config.every_minutes
        by_time = minutes is not None and time.monotonic() - self._last_save >= 60 * minutes
        return by_time or (steps is not None and step % steps == 0)

    def save(
        self, step: int, tensor_shards: dict[str, TensorShard], details: dict[str, Any], best: Score | None = None
    ) -> None:
        """Copy the tensors, and write them as a checkpoint in the background.

        `details` join the manifest. With a score, the checkpoint becomes the best one.
        """
        self.wait()
        if best:
            self.best = best
            details = {**details, "best": {"metric": best.metric, "value": best.value}}
        else:
            self._last_save = time.monotonic()
        self._writing = self._writer.submit(self._write, step, snapshot(tensor_shards), details)

    def poll(self) -> None:
        """Raise the error of a save that has failed meanwhile."""
        if self._writing is not None and self._writing.done():
            self.wait()

    def wait(self) -> None:
        """Wait for the save that is under way, and raise its error."""
        writing = self._writing
        self._writing = None
        if writing is not None:
            writing.result()

    def _write(self, step: int, tensor_shards: dict[str, TensorShard], details: dict[str, Any]) -> None:
        partial = self._folder / f".partial-{folder_name(step)}"
        report: dict[str, Any] = {
            "files": {},
            # Whoever holds a tensor's first rows tells its shape.
            "shapes": {
                name: tensor_shard.shape for name, tensor_shard in tensor_shards.items() if tensor_shard.start == 0
            },
        }
        try:
            if tensor_shards:
                partial.mkdir(parents=True, exist_ok=True)
                name = f"rank-{self._rank:05d}.safetensors"
                report["files"][name] = write_file(partial / name, tensor_shards)
        except (OSError, SafetensorError) as error:
            report["error"] = str(error)
        tensor_shards.clear()
        reports = self._on_first_rank(report)
        problem = ""
        if self._rank == 0:
            problem = max(report.get("error", "") for report in reports)
            try:
                if not problem:
                    self._commit(partial, step, reports, details)
            except OSError as error:
                problem = str(error)
            shutil.rmtree(partial, ignore_errors=True)
        # No rank may end before the commit: its launcher could take the others down with it.
        if self._group is not None:
            problem = comm.gather_text(problem, self._group)[0]
        if problem:
            raise RunError(
                f"Cannot save the checkpoint of step {step} in {str(self._folder)!r}: {problem}\n"
                "The earlier checkpoints are whole. Make room or repair the disk, then run the same command again."
            )

    def _on_first_rank(self, report: dict[str, Any]) -> list[dict[str, Any]]:
        """Return all ranks' reports on rank 0 alone: under FSDP they add up to many megabytes."""
        if self._group is None:
            return [report]
        return [json.loads(text) for text in comm.texts_on_first_rank(json.dumps(report), self._group)]

    def _commit(self, partial: Path, step: int, reports: list[dict[str, Any]], details: dict[str, Any]) -> None:
        """Add the manifest, give the folder its final name, and remove the checkpoints that it replaces."""
        files: dict[str, Any] = {}
        shapes: dict[str, Any] = {}
        for report in reports:
            files.update(report["files"])
            shapes.update(report["shapes"])
        write_manifest(partial, {"step": step, **details, "shapes": shapes, "files": files})
        flush_to_disk(partial)
        best = "best" in details
        target = self.path(step, best)
        if best:
            target.parent.mkdir(exist_ok=True)
            if target.exists():  # A step was repeated, with another result.
                _remove([target])
        partial.rename(target)
        flush_to_disk(target.parent)
        present = checkpoint_folders(target.parent)
        kept = [target]
        if not best:
            self._on_save()
            kept = present[: self._config.keep]
        clean_step = self.clean_step
        if clean_step is not None:
            # The validation of the clean step may have lacked images, so its score does not count.
            kept += _up_to(target.parent, clean_step - 1 if best else clean_step)[:1]
        _remove([path for path in present if path not in kept])


def _up_to(parent: Path, step: int) -> list[Path]:
    """Return the checkpoints that are not after this step, the newest first."""
    return [path for path in checkpoint_folders(parent) if step_of(path) <= step]


def _remove(checkpoints: list[Path]) -> None:
    for old in checkpoints:
        if old.is_symlink():  # A link is the user's way of keeping a checkpoint elsewhere.
            continue
        try:
            # Renamed first, so that a crash leaves no half of it under a checkpoint's name.
            shutil.rmtree(old.rename(old.with_name(f".removed-{old.name}")))
        except OSError as error:  # As on NFS while somebody reads it. The next start tries again.
            log.warning(f"Could not remove the old checkpoint {old.name}: {error}")
