"""The closing lines of a run: whether it worked, what it left, and what to type next."""

import shlex
import statistics
from collections.abc import Iterator

from sslrun.config.quoting import override, shell_override
from sslrun.diagnostics.collapse_alarm import PATIENCE, earliest_alarm
from sslrun.diagnostics.wording import not_judged
from sslrun.monitor.judgement import WORSE
from sslrun.monitor.metrics import BEST_CHOICES, KNN, MIOU, OF_THE_TEACHER, RANKME, TRAIN_PROBE, VAL_PROBE, VERDICT
from sslrun.run_folder import RunFolder
from sslrun.training.trainer import Trainer

_LIMITING_SHARE = {"cpu": 0.5, "cuda": 0.25}
"""The loader is the limit when getting batches takes this share of the time.

On a CPU that includes augmentation, which no setting moves elsewhere.
"""
_HOW_TO_CONTINUE = {
    "train.stop_at": "Run it again without train.stop_at,",
    "monitor.alarm": "Start a new run with other settings. Or run it again with monitor.alarm=warn, and",
    "monitor.worse": "Start a new run with other settings. Or run it again with monitor.worse=warn, and",
}


def verdict(trainer: Trainer, folder: RunFolder, reason: str | None) -> Iterator[str]:
    """Yield the closing lines. `reason` is what stopped the run."""
    step = trainer.progress.step
    judge = trainer.diagnostics.judge
    if _is_worse(trainer):
        yield from _judgement(trainer)
        yield judge.advice
    if reason is None:
        yield f"Finished at step {step}."
    else:
        again = _HOW_TO_CONTINUE.get(reason, "Run the same command,")
        yield f"Stopped at step {step} by {reason}. {again} with {shell_override('run.dir', folder.path)}, to continue."
    yield from _metrics_against_step_0(trainer, judge.pretrained)
    if judge.caveat and trainer.diagnostics.validator:
        yield judge.caveat
    yield from _alarm_state(trainer)
    if not _is_worse(trainer):
        yield from _judgement(trainer)
    if trainer.diagnostics.multi_label:
        yield "No score above uses the images' several labels. `sslrun compare` judges the run by them."
    yield from _loading(trainer)
    yield from _files(trainer, folder)
    if reason in (None, "monitor.worse"):
        yield from _next_commands(trainer, folder)


def _is_worse(trainer: Trainer) -> bool:
    latest = trainer.diagnostics.judge.latest
    return latest is not None and latest.outcome == WORSE


def _judgement(trainer: Trainer) -> Iterator[str]:
    diagnostics = trainer.diagnostics
    if diagnostics.judge.latest:
        yield diagnostics.judge.latest.summary
        return
    if not diagnostics.judge.pretrained:
        return
    if diagnostics.schedule.every_steps == 0:
        yield "Not tested against the starting weights: that takes eval.every_steps above 0."
    elif diagnostics.can_judge:
        yield "Not tested against the starting weights yet: that happens at the next validation step."
    else:
        yield not_judged(pretrained=True, lacks_start=False, has_teacher=diagnostics.judge.has_teacher)


def _metrics_against_step_0(trainer: Trainer, pretrained: bool) -> Iterator[str]:
    at_step_0 = "untrained"
    if pretrained:
        at_step_0 = "at the start"
    for metric in VERDICT:
        series = trainer.monitor.series(metric.key)
        last_step = max(series, default=0)
        if last_step == 0:
            continue
        first = ""
        if 0 in series:
            first = f"{metric.format(series[0])} {at_step_0}, "
        line = f"{metric.title}: {first}{metric.format(series[last_step])} at step {last_step}"
        if metric in OF_THE_TEACHER:
            teacher = trainer.monitor.series(OF_THE_TEACHER[metric].key)
            if last_step in teacher:
                line += f"; the teacher has {metric.format(teacher[last_step])}"
        yield f"{line}."
    train_probe = trainer.monitor.series(TRAIN_PROBE.key)
    if train_probe and not trainer.monitor.series(VAL_PROBE.key):
        last_step = max(train_probe)
        accuracy = TRAIN_PROBE.format(train_probe[last_step])
        yield f"{TRAIN_PROBE.title}: {accuracy} on augmented training images at step {last_step}."


def _alarm_state(trainer: Trainer) -> Iterator[str]:
    alarm = trainer.diagnostics.alarm
    if alarm is None:
        return
    if alarm.ringing:
        yield f"The features have collapsed: see the alarm at step {alarm.fired_at}."
    elif alarm.fired_at:
        yield f"The collapse alarm rang at step {alarm.fired_at}, and the features have recovered since."
    elif len(trainer.monitor.series("health/alarm")) > PATIENCE:
        yield "The collapse alarm did not ring."
    elif trainer.progress.step < earliest_alarm(trainer.diagnostics.config.alarm_every):
        yield _too_short_for_the_alarm(trainer)


def _too_short_for_the_alarm(trainer: Trainer) -> str:
    every = trainer.diagnostics.config.alarm_every
    text = (
        f"The run was too short for the collapse alarm, which cannot ring before step {earliest_alarm(every)} "
        f"with monitor.alarm_every={every}."
    )
    # Twice the checks that it needs, since a collapse takes some steps to begin.
    fitting = max(1, trainer.progress.total_steps // (2 * PATIENCE))
    if earliest_alarm(fitting) <= trainer.progress.total_steps < earliest_alarm(every):
        text += f" Try monitor.alarm_every={fitting}."
    return text


def _loading(trainer: Trainer) -> Iterator[str]:
    waits = trainer.monitor.series("speed/data_wait")
    if not waits:
        return
    share = statistics.median(waits.values())
    if share < _LIMITING_SHARE[trainer.learner.engine.precision.device.type]:
        yield f"The loader was not the limit: getting batches took {share:.0%} of the time."
        return
    cure = "more data.workers"
    if not trainer.loader.source.in_memory:
        cure += ", or `sslrun pack`"
    yield f"The loader was the limit: getting batches took {share:.0%} of the time. Try {cure}."


def _files(trainer: Trainer, folder: RunFolder) -> Iterator[str]:
    if trainer.skipped.listed:
        yield f"Unreadable images: {len(trainer.skipped.listed)}, listed in {folder.skipped}"
    if trainer.saved_step:
        yield f"Checkpoint: {trainer.checkpoints.path(trainer.saved_step)}"
    best = trainer.checkpoints.best
    if best:
        metric = BEST_CHOICES[best.metric]
        path = trainer.checkpoints.path(best.step, True)
        score = f"{metric.label} {metric.format(best.value)}"
        if best.step == 0:
            score += ", is the starting weights"
        yield f"Best checkpoint, with {score}: {path}"
        if best.step == 0 and not _prefers_the_best_checkpoint(trainer) and trainer.saved_step:
            yield "RankMe is only a hint, and a good adaptation often lowers it. The last checkpoint may be better."
    yield f"Curves: tensorboard --logdir {shlex.quote(str(folder.tensorboard))}"


def _next_commands(trainer: Trainer, folder: RunFolder) -> Iterator[str]:
    network = shell_override("run.dir", folder.path)
    if _prefers_the_best_checkpoint(trainer):
        network += " run.checkpoint=best"
    protocol = "health"
    diagnostics = trainer.diagnostics
    if trainer.monitor.series(KNN.key) or (diagnostics.multi_label and diagnostics.validator):
        protocol = "linear"
    elif trainer.monitor.series(MIOU.key):
        protocol = "segmentation"
    yield "Next:"
    if trainer.loader.source.digest is not None:  # The command line could not give it this Dataset.
        arguments = ", ".join(map(repr, shlex.split(network)))
        yield f"  sslrun.evaluate({arguments}, 'eval={protocol}', dataset=..., val_dataset=...)"
        yield f"  sslrun.export({arguments}, {override('out', folder.path / 'backbone.safetensors')!r})"
        return
    yield f"  sslrun evaluate {network} eval={protocol}"
    yield f"  sslrun export {network} {shell_override('out', folder.path / 'backbone.safetensors')}"


def _prefers_the_best_checkpoint(trainer: Trainer) -> bool:
    """Return whether an earlier checkpoint is a better choice than the last."""
    best = trainer.checkpoints.best
    if best is None or best.step >= trainer.saved_step:
        return False
    # RankMe is too weak a sign to pass over the end of a healthy run.
    alarm = trainer.diagnostics.alarm
    return best.metric != RANKME.key or _is_worse(trainer) or (alarm is not None and alarm.ringing)
