"""Builds the `Diagnostics` of a run, and chooses the metric that decides its best checkpoint."""

import logging

from sslrun.checkpoint.best import BestRule
from sslrun.commands.train.advice import advice_if_worse
from sslrun.commands.train.patches import PatchPlan
from sslrun.config.schema import Config
from sslrun.data.loading.loader import Loader
from sslrun.diagnostics.collapse_alarm import CollapseAlarm
from sslrun.diagnostics.diagnostics import Diagnostics
from sslrun.diagnostics.feature_sample import FeatureSampler
from sslrun.diagnostics.judge import Judge
from sslrun.diagnostics.leave_one_out import LeaveOneOut, labelled_sample
from sslrun.diagnostics.online_probe import MOST_WEIGHTS, OnlineProbe
from sslrun.diagnostics.patch_features import MaskScorer, PatchSampler
from sslrun.diagnostics.validation import Validator
from sslrun.errors import UserError
from sslrun.evaluation.features import Encoder
from sslrun.evaluation.multi_label import has_label_sets
from sslrun.monitor.metrics import KNN, MIOU, RANKME, TRAIN_KNN, VAL_LOSS, VAL_PROBE
from sslrun.monitor.monitor import SilentMonitor
from sslrun.runtime import comm
from sslrun.training.learner import Learner

log = logging.getLogger(__name__)

_ENOUGH_TO_JUDGE = 200
"""Fewer validation images can miss that good weights were ruined, so the training images are then judged too."""


def build_diagnostics(
    config: Config, patches: PatchPlan, learner: Learner, train: Loader, val: Loader | None = None
) -> Diagnostics:
    """Return the diagnostics that the config asks for. They report to nobody until they are given a monitor."""
    method = learner.method
    engine = learner.engine
    pass_size = config.train.pass_size(comm.world_size())
    feature_dim = method.backbone.feature_dim
    classes = 0 if has_label_sets(train.source) else len(train.source.classes)
    validator = None
    if val is not None:
        validator = Validator(config.eval, method, engine, train, val, pass_size, config.seed)
    sampled = val or train
    has_few_images = val is not None and len(val.source) < min(_ENOUGH_TO_JUDGE, len(train.source))
    needs_training_images = bool(config.model.weights) and has_few_images
    if needs_training_images:
        sampled = train
    leave_one_out = None
    if validator is None or not validator.has_labels or needs_training_images:
        leave_one_out = _leave_one_out(config, Encoder(engine, pass_size), train, feature_dim)
    feature_sampler = None
    if config.monitor.samples_features and config.eval.every_steps != 0:
        feature_sampler = FeatureSampler(
            Encoder(engine, pass_size),
            sampled,
            feature_dim,
            config.monitor.images,
            config.eval.batch_size,
            config.seed,
        )
    mask_scorer = None
    if patches.masks:
        mask_scorer = MaskScorer(patches.masks, config.eval, engine, (val or train).workers)
    patch_sampler = None
    if patches.picture_sizing:
        patch_sampler = PatchSampler(Encoder(engine, pass_size), val or train, patches.picture_sizing, config.seed)
    multi_label = has_label_sets(train.source, val.source if val else None)
    if multi_label:
        log.warning(_several_labels_notice(train))
    probe = None
    if config.monitor.probe and classes * feature_dim > MOST_WEIGHTS:
        log.warning(f"There is no online probe: for {classes:,} classes it would slow the training.")
    elif config.monitor.probe and classes > 1:
        probe = OnlineProbe(feature_dim, classes, engine.precision)
    alarm = None
    if config.monitor.alarm != "none":
        alarm = CollapseAlarm()
    preprocessing = repr((config.data.size, config.data.mean, config.data.std))
    if train.augmenter.pixel_format:
        preprocessing += repr(train.augmenter.pixel_format)
    diagnostics = Diagnostics(
        config=config.monitor,
        schedule=config.eval,
        monitor=SilentMonitor(),
        validator=validator,
        leave_one_out=leave_one_out,
        feature_sampler=feature_sampler,
        mask_scorer=mask_scorer,
        patch_sampler=patch_sampler,
        judge=Judge(bool(config.model.weights), preprocessing, advice_if_worse(config, method.backbone)),
        probe=probe,
        alarm=alarm,
        embedding=method.embedding,
        multi_label=multi_label,
    )
    if config.monitor.worse == "stop" and not diagnostics.can_judge:
        log.warning(
            "monitor.worse=stop cannot stop this run. It needs model.weights, eval.every_steps above 0, and labels, "
            "masks or monitor.health=true."
        )
    return diagnostics


def _several_labels_notice(train: Loader) -> str:
    split = "training" if has_label_sets(train.source) else "validation"
    return (
        f"Some {split} images have several labels. kNN and the online probe need one, so this run takes the {split} "
        "images as unlabelled. `sslrun evaluate` and `sslrun compare` score them by mean average precision."
    )


def _leave_one_out(config: Config, encoder: Encoder, train: Loader, feature_dim: int) -> LeaveOneOut | None:
    if config.eval.every_steps == 0:
        return None
    indices = labelled_sample(train.source.labels, config.monitor.knn_images, config.seed)
    if not len(indices):
        return None
    return LeaveOneOut(config.eval, encoder, train, feature_dim, indices, config.seed)


def best_rule(config: Config, diagnostics: Diagnostics) -> BestRule:
    pretrained = bool(config.model.weights)
    # A metric that the user has named decides alone.
    worse_competes = not pretrained or config.checkpoint.best != "auto"
    return BestRule(_best_metric(config, diagnostics), start_competes=pretrained, worse_competes=worse_competes)


def _best_metric(config: Config, diagnostics: Diagnostics) -> str | None:
    """Return the key of the metric that chooses the best checkpoint, or None if none is kept."""
    choice = config.checkpoint.best
    if choice == "none":
        return None
    unmet_needs = _unmet_needs(config, diagnostics)
    if choice == "auto":
        for metric in (KNN, MIOU, TRAIN_KNN, RANKME):
            if metric.key not in unmet_needs:
                return metric.key
        return None
    if choice in unmet_needs:
        need = unmet_needs[choice]
        if config.eval.every_steps == 0:
            need = "eval.every_steps above 0"
        raise UserError(f"checkpoint.best={choice} needs {need}.\nOr use checkpoint.best=auto.")
    return choice


def _unmet_needs(config: Config, diagnostics: Diagnostics) -> dict[str, str]:
    """Return what the run lacks, for each choice of `checkpoint.best` that it does not measure."""
    labelled = diagnostics.validator is not None and diagnostics.validator.has_labels
    needs = {}
    if not labelled:
        needs[KNN.key] = "labelled images in data.path and data.val_path"
    if diagnostics.mask_scorer is None:
        needs[MIOU.key] = "data.masks and data.val_masks"
    if diagnostics.leave_one_out is None:
        needs[TRAIN_KNN.key] = "labels in data.path, none in data.val_path, and monitor.knn_images above 0"
    if not labelled or diagnostics.probe is None:
        needs[VAL_PROBE.key] = "monitor.probe=true and labelled validation images"
    if diagnostics.validator is None:
        needs[VAL_LOSS.key] = "data.val_path"
    if diagnostics.feature_sampler is None or not config.monitor.health:
        needs[RANKME.key] = "monitor.health=true"
    if diagnostics.multi_label:
        for key in needs.keys() & {KNN.key, TRAIN_KNN.key, VAL_PROBE.key}:
            needs[key] = "one label for each image, and some have several"
    return needs
