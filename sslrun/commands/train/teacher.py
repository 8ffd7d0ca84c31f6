"""Gives a rank's objects their teacher: the cache for the loaders, and its scores for the diagnostics."""

import contextlib
import logging
from collections.abc import Iterator

from sslrun.commands.train.plan import Plan
from sslrun.config.schema import Config
from sslrun.data.loading.loader import Loader
from sslrun.data.source import Source
from sslrun.diagnostics.diagnostics import Diagnostics
from sslrun.diagnostics.teacher_scores import TeacherScores
from sslrun.evaluation.patches.validation import MaskValidator
from sslrun.models.backbone import NoFeatureMaps
from sslrun.runtime import comm
from sslrun.runtime.atomic_files import shared_folder_deadline
from sslrun.runtime.rank_sync import Advance, agree_now, progress
from sslrun.teacher.cache import cache_folder, chunk_count, find_files, once_visible
from sslrun.teacher.cache_builder import build, missing_chunks, needed_bytes, prepare_folder
from sslrun.teacher.cache_reader import CacheReader
from sslrun.teacher.encoder import TeacherEncoder

log = logging.getLogger(__name__)


class CacheInterrupted(Exception):
    """Raised on all ranks after a stop signal, which the message names. The files that are done stay."""


def open_cache(config: Config, encoder: TeacherEncoder, loaders: list[Loader]) -> dict[Source, CacheReader]:
    """Compute what the cache lacks, on all ranks, and have the loaders read it. Return each source's reader."""
    folder = cache_folder(config.teacher, encoder)
    sets = []
    for loader in loaders:
        source = loader.source
        with _stoppable(f"Looking for {len(source):,} images in the teacher's cache") as advance:
            files = find_files(config.teacher, encoder, source, range(chunk_count(source)), advance)
            sets.append((files, missing_chunks(files, encoder, lambda share: _stop_after_a_signal())))
    size = sum(needed_bytes(files, list(files)) for files, _ in sets)
    needed = sum(needed_bytes(files, missing) for files, missing in sets)
    log.info(f"The teacher's cache in {folder} takes {size / 2**20:,.1f} MiB, and {1 - needed / size:.0%} is there.")
    if needed:
        comm.json_from_first_rank(lambda: prepare_folder(folder, encoder, needed))
        once_visible(folder, lambda path: path.is_dir() or None, shared_folder_deadline(config.distributed.timeout_s))
    for files, missing in sets:
        if missing:
            views = sum(len(chunk.group.indices) for chunk in missing)
            with _stoppable(f"Encoding {views:,} views with the teacher") as advance:
                build(files, missing, encoder, advance)
    encoder.unload()
    deadline = shared_folder_deadline(config.distributed.timeout_s)
    readers = {}
    for loader, (files, _) in zip(loaders, sets, strict=True):
        reader = CacheReader(files, config.views, encoder.precision.dtype, deadline)
        loader.source = reader.source
        loader.extras = reader
        readers[reader.source] = reader
    return readers


def teacher_scores(
    plan: Plan,
    encoder: TeacherEncoder,
    readers: dict[Source, CacheReader],
    diagnostics: Diagnostics,
) -> TeacherScores:
    """Return what scores the teacher on the images on which the `diagnostics` score the student."""
    config = plan.config
    masks = None
    if plan.patches.masks:
        with contextlib.suppress(NoFeatureMaps):  # The student's mIoU then stands alone.
            masks = MaskValidator(plan.splits, encoder.data, config.eval, encoder.spec.model, config.seed)
    sampled = None
    if diagnostics.feature_sampler and config.monitor.health:
        sampled = diagnostics.feature_sampler.loader.source
    return TeacherScores(
        config.eval, encoder, readers, diagnostics.validator, diagnostics.leave_one_out, sampled, masks
    )


@contextlib.contextmanager
def _stoppable(title: str) -> Iterator[Advance]:
    with progress(title) as show:

        def advance(share: float) -> None:
            show(share)
            _stop_after_a_signal()

        yield advance


def _stop_after_a_signal() -> None:
    stop_signal = agree_now().stop_signal
    if stop_signal:
        raise CacheInterrupted(stop_signal)
