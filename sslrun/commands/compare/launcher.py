"""Scores one model after the other, each on ranks of its own, so that none can take the others down with it."""

import dataclasses
import functools
import hashlib
import json
import logging
from pathlib import Path

from sslrun.checkpoint.manifest import FILE_NAME, is_checkpoint, read_manifest, read_newest
from sslrun.commands.compare.config import WITH_KEYS, Comparison, Entry
from sslrun.commands.compare.images import with_images
from sslrun.commands.compare.rank import score_entry
from sslrun.commands.compare.rows import Row, finished_rows
from sslrun.commands.compare.table import report
from sslrun.commands.evaluate.config import Job
from sslrun.commands.evaluate.prepare import destination
from sslrun.data.images.pixel_format import FORMAT_KEYS
from sslrun.errors import RunError, UserError
from sslrun.evaluation.headline import headline_of
from sslrun.evaluation.protocols.registry import PROTOCOLS
from sslrun.evaluation.results import write_scores
from sslrun.launch.environment import found_place
from sslrun.launch.start import prepare_local_ranks, run_local_ranks
from sslrun.runtime.processes import control

log = logging.getLogger(__name__)


def compare(comparison: Comparison) -> Path:
    place = found_place()
    if place is not None and place.world_size > 1:
        raise UserError(
            "compare starts its own ranks, so that it outlives a model that crashes.\n"
            "Run it as one task, without torchrun, and give distributed.nproc."
        )
    ranks = prepare_local_ranks(comparison.job.distributed)
    job = with_images(comparison)
    destination(job, "", ".json")  # It refuses a file that cannot be written.
    scorer = _Scorer(job, ranks)
    rows = []
    for entry in comparison.entries:
        row = scorer.row(entry)
        if comparison.start and row.get("step") is not None:
            row["start"] = _row_of_start(row, scorer)
        rows.append(row)
    scored = next((row for row in rows if "error" not in row), {})
    headline = headline_of(scored, PROTOCOLS[job.name].headline)
    rows = finished_rows(rows, headline)
    if any("error" not in row for row in rows):
        log.info(f"\n{report(rows, headline)}\n")
    if control.signal:
        raise RunError("Stopped by a signal, so no file was written.")
    if all("error" in row for row in rows):
        raise _no_score(rows, scorer.errors)
    out = destination(job, _digest(rows), ".json")
    write_scores(out, {"protocol": job.name, "headline": headline.key, "rows": rows})
    return out


class _Scorer:
    """Gives each entry its row. Runs that share their start have it scored once."""

    def __init__(self, job: Job, ranks: int) -> None:
        self._job = job
        self._ranks = ranks
        self._results: dict[str, Row] = {}
        self.errors: list[RunError] = []

    def row(self, entry: Entry) -> Row:
        key = repr(dataclasses.replace(entry, label=""))
        if key not in self._results:
            self._results[key] = self._result(entry)
        return {"model": entry.label, **self._results[key]}

    def _result(self, entry: Entry) -> Row:
        stopped = {"error": "The comparison was stopped."}
        if control.signal:
            return stopped
        log.info(f"\n== {entry.label}")
        work = functools.partial(score_entry, self._job, entry)
        try:
            result = run_local_ranks(work, self._ranks, self._job.distributed, saves=self._job.eval.trains)
        except RunError as error:
            self.errors.append(error)
            message = str(error)
            if "model=" in message or " model." in message.partition("\n")[2]:
                message += f"\n{WITH_KEYS}"
            log.warning(message)
            return {"error": message}
        return result or stopped


def _row_of_start(run: Row, scorer: _Scorer) -> Row:
    """Return the row of the network that a run started from, with the preprocessing of the run's own row."""
    label = f"start of {run['model']}"
    checkpoint = Path(run["config"]["model"]["weights"])
    manifest, _ = read_newest([checkpoint], read_manifest)
    if manifest is None:
        return {"model": label, "error": f"The run has gone on, and removed {checkpoint.name}.\nCompare again."}
    config = manifest["config"]
    started_from = manifest.get("started_from")
    if started_from and not is_checkpoint(Path(started_from)):
        return {"model": label, "error": f"The run started from {started_from}, which is no longer there."}
    # The row has the stem and the patch size that the run was built with, which another data.size must not change.
    model = run["config"]["model"] | {"weights": started_from or config["model"].get("weights")}
    data = {key: run["config"]["data"][key] for key in ("size", "mean", "std")}
    seed = 0 if model.get("weights") else config["seed"]
    bands = {key: run["config"]["data"][key] for key in FORMAT_KEYS}
    row = scorer.row(Entry(label, model, data, seed=seed, is_final=True, bands=bands))
    if "error" not in row and _changed_since(row["config"]["model"]["weights"], checkpoint):
        warning = f"{model['weights']} is newer than the run's checkpoint, so the run may have started otherwise."
        log.warning(warning)
        row |= {"doubt": warning}
    return row


def _changed_since(weights: str | None, checkpoint: Path) -> bool:
    """Return whether weights on disk were written after the checkpoint, which records only their path."""
    if weights is None:
        return False
    path = Path(weights, FILE_NAME) if is_checkpoint(Path(weights)) else Path(weights)
    try:
        return path.stat().st_mtime > (checkpoint / FILE_NAME).stat().st_mtime
    except OSError:  # They come from the hub.
        return False


def _no_score(rows: list[Row], errors: list[RunError]) -> RunError:
    """Return the error for a comparison without any score. One cause for all is most likely the data or a key."""
    kind = UserError if all(isinstance(error, UserError) for error in errors) else RunError
    if len({row["error"] for row in rows}) == 1:
        return kind(rows[0]["error"])
    return kind("\n".join(["No model could be scored.", *(f"{row['model']}: {row['error']}" for row in rows)]))


def _digest(rows: list[Row]) -> str:
    settings = json.dumps([(row["model"], row.get("config")) for row in rows], sort_keys=True)
    return hashlib.sha256(settings.encode()).hexdigest()[:8]
