"""What whoever uses a checkpoint's network should know of its run's verdict."""

from pathlib import Path

from sslrun.checkpoint.manifest import BEST, Manifest, newest_manifest
from sslrun.monitor.judgement import WORSE, Judgement, read_judgements
from sslrun.run_folder import RunFolder


def quality_warnings(folder: Path, manifest: Manifest) -> list[str]:
    """Return a warning if the checkpoint in `folder` is worse than its run's start, or is that start itself."""
    if manifest["step"] == 0:
        return ["This checkpoint holds the run's starting weights, because no later step scored higher."]
    run = _run_around(folder)
    judgement = _last_judgement(run, manifest)
    if judgement is None or judgement.outcome != WORSE:
        return []
    warning = judgement.summary
    best = run and newest_manifest(run.checkpoints / BEST)
    if best and best["step"] == 0:
        warning += " run.checkpoint=best gives the starting weights."
    elif best and "verdict" in best and best["verdict"]["outcome"] != WORSE:
        warning += f" run.checkpoint=best gives step {best['step']}, which is not worse."
    return [warning]


def _run_around(checkpoint: Path) -> RunFolder | None:
    """Return the run of which this is a regular checkpoint, and not the best one or a copy."""
    parent = checkpoint.absolute().parent
    run = RunFolder(parent.parent)
    if parent == run.checkpoints:
        return run
    return None


def _last_judgement(run: RunFolder | None, manifest: Manifest) -> Judgement | None:
    """Return the judgement of the last validation up to the checkpoint's step.

    A step is saved before it is validated, so the run folder may know a later one than the manifest.
    """
    judgements = []
    if "verdict" in manifest:
        judgements.append(Judgement.of(manifest["verdict"]))
    if run is not None:
        judgements += read_judgements(run.verdict, manifest["step"])
    return max(judgements, key=lambda judgement: judgement.step, default=None)
