"""Gives a training its `val/miou`: patch kNN on a bounded sample of the images with masks."""

import logging

from sslrun.data.config import DataConfig
from sslrun.data.loading.mask_survey import open_masks
from sslrun.data.loading.unreadable import Skip
from sslrun.data.splits import Splits
from sslrun.evaluation.batches import BetweenBatches
from sslrun.evaluation.config import EvalConfig
from sslrun.evaluation.patches.bank import build_bank
from sslrun.evaluation.patches.encoder import LastMap, MapEncoder, NotFinite
from sslrun.evaluation.patches.iou import PixelCounts
from sslrun.evaluation.patches.knn import PatchKnn
from sslrun.evaluation.patches.segment import segment
from sslrun.evaluation.patches.sizing import sizing_for
from sslrun.evaluation.protocols.segmentation import SegmentationConfig
from sslrun.models.config import ModelConfig
from sslrun.runtime import comm
from sslrun.runtime.precision import Precision

log = logging.getLogger(__name__)

_BATCH_SIZE = 8
"""It is fixed, because a micro-batch's size follows the number of ranks, and could change the last digits."""


class MaskValidator:
    """It holds no network and no device, so it can be made and checked before the ranks start."""

    def __init__(self, splits: Splits, data: DataConfig, config: EvalConfig, model: ModelConfig, seed: int) -> None:
        """Raise a UserError if the masks or the backbone cannot serve. All ranks that exist call this together."""
        self._data = data
        self._bank_size = config.patch_bank_size
        self._seed = seed
        self._sizing = sizing_for(model, data.size)
        bank_images = min(config.mask_images, config.patch_bank_size)
        self.masked = open_masks(splits, data, config.ignore_index, bank_images, config.mask_images, seed)
        self.warnings = self.masked.warnings
        self._reported: set[str] = set()
        self._missing: list[Skip] = []

    def __call__(
        self, last_map: LastMap, precision: Precision, workers: int, between_batches: BetweenBatches
    ) -> PixelCounts | None:
        """Return the counts, or None if the features are not finite or nothing is readable.

        All ranks call this together."""

        def advance(share: float) -> None:
            between_batches()

        encoder = MapEncoder(last_map, self._sizing, self._data, precision, _BATCH_SIZE, workers)
        try:
            bank = build_bank(encoder, self.masked.train, self._bank_size, self._seed, advance)
            if not len(bank.features):
                return None
            head = PatchKnn(bank, SegmentationConfig.k, SegmentationConfig.temperature)
            counts = segment(encoder, self.masked.val, head, advance)
        except NotFinite:
            return None
        finally:
            self._report(self.masked.skipped | encoder.skipped)
            for images, place in encoder.missing:
                pair = images.pairs[place]
                self._missing.append(Skip(int(images is self.masked.val), pair.image, True, pair.mask))
        if not counts.confusion.any():
            return None
        return counts

    def take_missing(self) -> list[Skip]:
        """Return the images that were missing, or whose masks were, since the last call."""
        missing = self._missing
        self._missing = []
        return missing

    def _report(self, skipped: dict[str, str]) -> None:
        new = sorted(skipped.keys() - self._reported)
        self._reported.update(new)
        if new and comm.rank() == 0:
            log.warning(f"val/miou leaves out {len(new):,} of its images, such as {new[0]!r}: {skipped[new[0]]}.")
