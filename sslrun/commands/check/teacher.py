"""Measures what a run's teacher will cost, besides the steps, without building its cache."""

import time
from dataclasses import dataclass

import numpy as np

from sslrun.commands.check.timing import slowest
from sslrun.data.source import Source
from sslrun.runtime import comm
from sslrun.runtime.rank_sync import agree
from sslrun.teacher.cache import cache_folder, chunk_count, find_files
from sslrun.teacher.cache_builder import lack_of_room
from sslrun.teacher.config import TeacherConfig
from sslrun.teacher.encoder import PASS_IMAGES, Group, TeacherEncoder

_SAMPLED_CHUNKS = 8
"""So many files of each set tell what share of its cache is there. Looking for all would read every image."""
_LONGEST_PASS_S = 10


@dataclass(frozen=True)
class TeacherCosts:
    parameters: int
    size: int
    view_s: float
    """The teacher takes one rank this long for one view."""
    views: int
    """It encodes this many views outside of the steps: for the part of its cache that is missing, or for its scores."""
    cache_bytes: int = 0
    cached_share: float = 0.0
    problem: str | None = None


def costs_without_cache(encoder: TeacherEncoder, train: Source, scored_images: int) -> TeacherCosts:
    """Return the costs of a teacher that runs in each step. All ranks call this together."""
    return TeacherCosts(encoder.spec.parameters, encoder.spec.input.size, _view_seconds(encoder, train), scored_images)


def costs_with_cache(config: TeacherConfig, encoder: TeacherEncoder, sources: list[Source]) -> TeacherCosts:
    """Return the costs of the cache for the images that are trained and validated on. All ranks call this together."""
    spec = encoder.spec
    view_s = _view_seconds(encoder, sources[0])
    views = np.zeros(len(sources))
    sizes = np.zeros(len(sources))
    shares = np.zeros(len(sources))
    for place, source in enumerate(sources):
        numbers = np.unique(np.linspace(0, chunk_count(source) - 1, _SAMPLED_CHUNKS).astype(int)).tolist()
        files = find_files(config, encoder, source, numbers, lambda share: agree())
        views[place] = len(source) * config.cache_views
        sizes[place] = files.format.file_bytes(len(source)) * config.cache_views
        shares[place] = np.mean([files.boxes(chunk) is not None for chunk in files])
    problem = lack_of_room(cache_folder(config, encoder), int(sizes @ (1 - shares)))
    cached_share = float(sizes @ shares / sizes.sum())
    missing_views = int(views @ (1 - shares))
    return TeacherCosts(
        spec.parameters, spec.input.size, view_s, missing_views, int(sizes.sum()), cached_share, problem
    )


def _view_seconds(encoder: TeacherEncoder, source: Source) -> float:
    """Time the teacher on a few images, and if that is quick, on a pass of the real size."""
    encoder.load()
    seconds = 0.0
    images = 1
    # The second pass of each size is timed, since the first chooses the kernels.
    for count in (2, 2, PASS_IMAGES, PASS_IMAGES):
        if count > 2 and seconds * count / images > _LONGEST_PASS_S:
            break
        groups = [Group(0, np.array(source.spread_indices(count)))] * comm.world_size()
        for _, batch in encoder.own_batches(source, groups, lambda share: agree()):
            start = time.perf_counter()
            encoder.encode(batch, source, with_patches=encoder.spec.map_shape is not None)
            seconds = slowest(time.perf_counter() - start)
            images = max(1, len(batch))
    encoder.unload()
    return seconds / images
