"""The training loop's part in surviving a storage outage, which checkpoint/outage.py explains."""

from sslrun.checkpoint.outage import Miss, MissingImages, Outage
from sslrun.checkpoint.store import CheckpointStore
from sslrun.data.loading.unreadable import Skip, SkippedImages
from sslrun.errors import UserError
from sslrun.runtime import comm
from sslrun.schedules import Progress

_WATCHED_AT_ONCE = 4
"""Of the images that go missing together, this many are watched."""


class OutageWatch:
    """All ranks make the same calls, and rank 0 keeps the record."""

    def __init__(self, skipped: SkippedImages, missing: MissingImages, checkpoints: CheckpointStore) -> None:
        self._skipped = skipped
        self._missing = missing
        self._checkpoints = checkpoints
        self._checkpoints.clean_step = missing.clean_step
        self._damaged: list[Miss] = []
        """These files could not be decoded, or were expected to go missing. They are watched if they end the run."""

    def collect(self, clean_step: int, saved_step: int) -> UserError | None:
        """Record the unreadable images of all ranks, and past their limit return the error to end the run with."""
        self._damaged = [miss for miss in self._damaged if miss.saved_step == saved_step]
        error = self._skipped.collect(lambda skips: self.note(skips, clean_step, saved_step))
        if error:
            # Failing storage may also give empty or cut files.
            self._missing.add(self._damaged)
        self._checkpoints.clean_step = self._missing.clean_step
        return error

    def note(self, skips: list[Skip], clean_step: int, saved_step: int) -> None:
        """Record unreadable images that rank 0 knows of."""

        def as_misses(skips: list[Skip]) -> list[Miss]:
            listed = len(self._skipped.listed)
            return [self._missing.miss_of(skip, clean_step, saved_step, listed) for skip in skips[:_WATCHED_AT_ONCE]]

        def shows_an_outage(skip: Skip) -> bool:
            return skip.is_missing and not self._missing.are_expected

        if comm.rank() == 0:
            self._missing.add(as_misses([skip for skip in skips if shows_an_outage(skip)]))
            self._damaged += as_misses([skip for skip in skips if not shows_an_outage(skip)])
            self._checkpoints.clean_step = self._missing.clean_step

    def look(self, progress: Progress) -> None:
        """Raise `Outage` if a missing image is back, and stop watching those that have stayed away for long."""
        found = comm.json_from_first_rank(self._missing.first_that_is_back)
        if found:
            raise Outage(Miss(*found))
        self._missing.forget_if_old(progress.step, progress.steps_per_epoch)
        self._checkpoints.clean_step = self._missing.clean_step

    def finish(self) -> None:
        """Let go of all that was held for going back, once the last checkpoint is written."""
        if comm.rank() == 0:
            self._missing.forget()
            self._checkpoints.remove_surplus()
