"""Takes a run folder back to before a storage outage. Only rank 0 calls this, under the folder's lock."""

import logging

from sslrun.checkpoint.outage import Miss, MissingImages
from sslrun.checkpoint.store import CheckpointStore
from sslrun.data.loading.unreadable import keep_listed
from sslrun.monitor.history import read_rows, write_rows
from sslrun.monitor.metrics import VALIDATION_LINE
from sslrun.run_folder import RunFolder

log = logging.getLogger(__name__)


def go_back(folder: RunFolder, checkpoints: CheckpointStore, missing: MissingImages, miss: Miss) -> None:
    """Remove all that was made while the image of `miss` was away.

    The record of the miss goes last, so the next start completes what a kill interrupts.
    """
    news = f"Images that were unreadable after step {miss.clean_step} are back"
    step = checkpoints.last_whole_step_up_to(miss.clean_step)
    if step is None and miss.saved_step:
        log.warning(f"{news}, but the checkpoint from before is damaged or gone. The steps since used other images.")
        missing.forget()
        return
    place = f"step {step}"
    if step is None:
        place = "its start"
        folder.forget_saves()
    if missing.are_expected:
        log.warning(
            f"{news}, once again. The run goes back to {place}. Since their storage keeps failing, this job from now "
            "on only replaces them, up to data.max_bad_fraction, and its result will depend on that."
        )
    else:
        log.warning(f"{news}. The run goes back to {place}, and will end as if they had never been away.")
    folder.set_status("running", step or 0)
    checkpoints.remove_after(0 if step is None else miss.clean_step)
    rows = [row for row in read_rows(folder.metrics) if not _may_lack_images(row, miss)]
    write_rows(folder.metrics, rows)
    keep_listed(folder.skipped, miss.listed)
    missing.keep_before(miss.clean_step)


def _may_lack_images(row: dict[str, float], miss: Miss) -> bool:
    is_validation = any(metric.key in row for metric in VALIDATION_LINE)
    return row["step"] > miss.clean_step or (is_validation and row["step"] == miss.clean_step)
