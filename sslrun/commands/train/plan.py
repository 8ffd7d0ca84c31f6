"""Everything that can be checked and prepared before the ranks start. It writes nothing."""

from dataclasses import dataclass
from typing import Any

from sslrun.adapt.config import AdaptConfig
from sslrun.adapt.defaults import Architecture
from sslrun.adapt.rates import rate_warnings
from sslrun.checkpoint.manifest import Manifest, checkpoint_folders, newest_manifest
from sslrun.commands.train.backbone import meta_backbone, with_settled_model
from sslrun.commands.train.images import load_small_data, open_data, with_settled_bands
from sslrun.commands.train.method import check_method, fit_to_data, meta_method
from sslrun.commands.train.patches import PatchPlan, plan_patches
from sslrun.commands.train.teacher_plan import TeacherPlan, plan_teacher, teacher_changes
from sslrun.config.diff import changed_settings
from sslrun.config.schema import Config
from sslrun.data.bands.settle import RGB_KEYS
from sslrun.data.datasets import NO_DATASETS, Datasets
from sslrun.data.sampler import StepSampler
from sslrun.data.splits import Splits
from sslrun.errors import UserError
from sslrun.methods.parts.memory_bank import BankConfig
from sslrun.models.backbone import Backbone
from sslrun.models.sync_batchnorm import batch_norms
from sslrun.monitor.history import read_rows
from sslrun.monitor.trackers.destinations import check_trackers
from sslrun.plugins import is_plugin
from sslrun.run_folder import RunFolder
from sslrun.runtime import comm


@dataclass
class Plan:
    config: Config
    """The parsed config, with the keys settled that follow the weights or the images."""
    splits: Splits
    identity: dict[str, Any]
    """What decides the training besides the config: the data, BatchNorm's group, and any teacher."""
    warnings: list[str]
    changes: list[str]
    """The warnings of what differs from the run's checkpoint, which `run.accept_changes` has allowed."""
    patches: PatchPlan
    teacher: TeacherPlan | None

    def compare_under_the_lock(self, manifest: Manifest | None) -> None:
        """Refuse to continue from this checkpoint if it is of another training, or to start over a lost run.

        The plan was made without the lock. Another job may have saved since, or the checkpoint that the plan saw may
        have proved damaged.
        """
        self.warnings = [warning for warning in self.warnings if warning not in self.changes]
        self.changes = []
        if manifest is None:
            _require_no_lost_run(RunFolder(self.config.run.dir))
        else:
            same_images = manifest["data"] == self.identity["data"]
            self.changes = _check_changes(self.config, manifest, self.identity, same_images)
        self.warnings += self.changes

    def load_small_data(self) -> None:
        if RunFolder(self.config.run.dir).status().get("state") == "finished" and not self.config.run.accept_changes:
            return
        load_small_data(self.config, self.splits)


def make_plan(config: Config, world_size: int, datasets: Datasets = NO_DATASETS) -> Plan:
    """Check the config against the ranks, the network, the images and any earlier run in its folder."""
    _check_division(config, world_size)
    check_method(config)
    check_trackers(config.monitor)
    folder = RunFolder(config.run.dir)
    folder.require_usable()
    # Ranks that each looked for themselves could find different ones, while another job is still saving.
    previous = comm.json_from_first_rank(lambda: newest_manifest(folder.checkpoints))
    if previous is None:
        _require_no_lost_run(folder)
    # Listing the images takes long, so the model is tried first. A user's own may not take RGB, and has to wait.
    tried = None if is_plugin(config.model.name) else _tried_model(config, previous)
    splits, data, same = open_data(config, folder, previous, datasets)
    config = with_settled_bands(config, splits, previous)
    if tried is None or config.data.channels != "rgb" or tried[0].model.changes_rgb_filters:
        config, backbone = _tried_model(config, previous)
    else:
        config, backbone = tried[0].with_keys({f"data.{key}": value for key, value in RGB_KEYS.items()}), tried[1]
    _require_a_whole_batch(len(splits.train), config.train.batch_size, world_size)
    config = _with_bounded_schedule(config, len(splits.train))
    config, adaptations = fit_to_data(config, splits.train)
    teacher = plan_teacher(config, previous)
    method = meta_method(config, backbone, teacher)
    identity: dict[str, Any] = {"data": data, "batch_norm": None}
    if batch_norms(method):
        identity["batch_norm"] = _normalization(config, world_size)
    if teacher:
        identity["teacher"] = teacher.identity
        adaptations += teacher.warnings
    patches = plan_patches(config, splits)
    warnings = splits.warnings + patches.warnings + adaptations + config.distributed.warnings()
    changes = []
    if previous is None:
        architecture = Architecture(has_batch_norm=bool(batch_norms(backbone)))
        warnings += rate_warnings(config.adapt, config.optim, config.train.batch_size, architecture)
    else:
        changes = _check_changes(config, previous, identity, same)
    return Plan(config, splits, identity, warnings + changes, changes, patches=patches, teacher=teacher)


def _tried_model(config: Config, previous: Manifest | None) -> tuple[Config, Backbone]:
    """Return the config with all that follows from the weights, and the checked backbone without storage."""
    config = with_settled_model(config, previous)
    return config, meta_backbone(config)


def _check_division(config: Config, world_size: int) -> None:
    batch = config.train.batch_size
    micro = config.train.pass_size(world_size)
    if batch % world_size:
        nearest = max(1, round(batch / world_size)) * world_size
        raise UserError(
            f"train.batch_size={batch} is the global batch, and does not divide among {world_size} ranks "
            f"(distributed.nproc times distributed.nnodes).\nTry train.batch_size={nearest}."
        )
    share = batch // world_size
    if share % micro:
        nearest = next(size for size in range(micro, 0, -1) if share % size == 0)
        raise UserError(
            f"train.micro_batch_size={micro} does not divide a rank's {share} images of train.batch_size={batch}.\n"
            f"Try train.micro_batch_size={nearest}."
        )
    if world_size % (config.distributed.shard_ranks or 1):
        raise UserError(
            f"distributed.shard_ranks={config.distributed.shard_ranks} does not divide the {world_size} ranks "
            "(distributed.nproc times distributed.nnodes)."
        )


def _require_a_whole_batch(images: int, batch_size: int, world_size: int) -> None:
    if images >= batch_size:
        return
    fitting = images // world_size * world_size
    cure = "Add images."
    if fitting >= 2:
        cure = f"Try train.batch_size={fitting}."
    raise UserError(f"There are {images} training images, fewer than train.batch_size={batch_size}.\n{cure}")


def _with_bounded_schedule(config: Config, images: int) -> Config:
    """Return the config with `train.steps` set, if its epochs are too few or too many steps for an adaptation."""
    if config.train.steps is not None:
        return config
    steps = config.train.total_steps(StepSampler(images, config.train.batch_size, config.seed).steps_per_epoch)
    bounded = config.adapt.bounded_steps(steps)
    if bounded == steps:
        return config
    return config.with_keys({"train.steps": bounded})


def _require_no_lost_run(folder: RunFolder) -> None:
    """Refuse to start afresh where a run has had checkpoints. All ranks go by what rank 0 sees."""

    def require() -> None:
        if checkpoint_folders(folder.checkpoints):
            return
        status = folder.status()
        step = max((row["step"] for row in read_rows(folder.metrics)), default=0)
        # Without a status, nothing tells that the run was killed before its first save.
        if folder.has_saved() or (step and not status):
            raise UserError(
                f"The run in {str(folder.path)!r} got to step {max(step, status.get('step', 0))}, "
                "but its checkpoints are gone.\nPut them back, or choose another run.dir to start afresh."
            )

    comm.json_from_first_rank(require)


def _normalization(config: Config, world_size: int) -> dict[str, int]:
    """Return how many images BatchNorm sees together, and how many such groups a pass has."""
    size = config.train.pass_size(world_size)
    if config.distributed.sync_batchnorm:
        return {"images": size * world_size, "groups": 1}
    return {"images": size, "groups": world_size}


def _check_changes(config: Config, previous: Manifest, identity: dict[str, Any], same_images: bool) -> list[str]:
    """Refuse what differs from the checkpoint, or return it as a warning under `run.accept_changes`."""
    changes = changed_settings(previous["config"], config) + teacher_changes(previous, identity.get("teacher"))
    if not same_images:
        counts = f"{previous['data']['images']} before, {identity['data']['images']} now"
        changes.append(f"the training images are not the same ({counts})")
    old = previous["batch_norm"]
    new = identity["batch_norm"]
    if old and new and old != new:
        changes.append(
            f"BatchNorm's group, set by the ranks and train.micro_batch_size: {old['groups']} x {old['images']} "
            f"images before, {new['groups']} x {new['images']} now"
        )
    if not changes:
        return []
    listed = "".join(f"\n  {change}" for change in changes)
    if AdaptConfig(**previous["config"].get("adapt", {})).structure != config.adapt.structure:
        raise UserError(
            f"The run in {config.run.dir!r} was trained differently:{listed}\n"
            "A run cannot change what trains, or add or drop its anchor. Restore the keys of adapt, or choose another "
            "run.dir and give this run as model.weights."
        )
    if previous["config"]["model"].get("in_channels", 3) != config.model.in_channels:
        raise UserError(
            f"The run in {config.run.dir!r} was trained differently:{listed}\n"
            "A run cannot change its number of channels. Restore data.channels, or choose another run.dir."
        )
    if isinstance(config.loss, BankConfig) and previous["data"]["images"] != identity["data"]["images"]:
        raise UserError(
            f"The run in {config.run.dir!r} was trained differently:{listed}\n"
            "Its memory bank has a row for each image. Restore the images, or choose another run.dir and give this "
            "run as model.weights."
        )
    if not config.run.accept_changes:
        raise UserError(
            f"The run in {config.run.dir!r} was trained differently:{listed}\n"
            "Restore these, choose another run.dir, or add run.accept_changes=true to continue with them."
        )
    return [f"Continuing with these changes:{listed}"]
