"""From a config to the method, and to the learner around it."""

from typing import Any

import torch

from sslrun.adapt.adaptation import adapted_method, adapted_treatments
from sslrun.commands.train.backbone import starting_backbone
from sslrun.commands.train.teacher_plan import TeacherPlan, plan_teacher
from sslrun.config.schema import Config
from sslrun.data.source import Source
from sslrun.engines.build import build_engine
from sslrun.errors import UserError
from sslrun.methods.base import Method
from sslrun.methods.parts.frozen_teacher import FrozenTeacher
from sslrun.methods.registry import method_class, require_fitting_model
from sslrun.models.backbone import Backbone
from sslrun.models.placeholders import placeholder_weights
from sslrun.models.single_pixels import pad_single_pixels
from sslrun.optim.groups import treatments
from sslrun.runtime import comm
from sslrun.runtime.precision import Precision
from sslrun.settings import editable_copy, frozen_copy
from sslrun.teacher.modules import CachedTeacher, LiveTeacher
from sslrun.teacher.network import TeacherNetwork
from sslrun.training.backprop import Backprop
from sslrun.training.learner import Learner


def check_method(config: Config) -> None:
    """Refuse a backbone or a number of views that the method cannot use."""
    name = config.loss.name
    views = config.views
    method = method_class(name)
    require_fitting_model(name, config.model.name)
    if views.count < method.min_views:
        raise UserError(f"loss={name} needs {method.min_views} views, and views.global_count={views.global_count}.")
    if method.max_views and views.count > method.max_views:
        raise UserError(
            f"loss={name} uses {method.max_views} of the {views.count} views.\n"
            f"Set views.global_count={method.max_views} and views.local_count=0."
        )


def fit_to_data(config: Config, source: Source) -> tuple[Config, list[str]]:
    """Return the config with the method's keys that depend on the training images, and any warnings."""
    loss = editable_copy(config.loss)
    warnings = method_class(config.loss.name).fit(loss, source)
    return frozen_copy(config, loss=loss), warnings


def meta_method(config: Config, backbone: Backbone, teacher: TeacherPlan | None = None) -> Method:
    """Return the method without storage, for the checks before any rank starts."""
    if method_class(config.loss.name).needs_vit:
        side = min([config.data.size, *(config.views.stages or ())])
        if side < 2 * backbone.smallest_side:
            raise UserError(
                f"loss={config.loss.name} needs global views of at least 2 x 2 patches, and {side} pixels are fewer.\n"
                "Try a smaller model.patch_size."
            )
    with torch.device("meta"):
        # The plan has tried the teacher already, so the kind without a network will do.
        method = _method_around(backbone, config, CachedTeacher(teacher.spec) if teacher else None)
    treatments(config.optim, method)
    return method


def build_method(config: Config, resumed: bool = False, teacher: TeacherPlan | None = None) -> Method:
    """Build the method. Without the plan's `teacher`, all ranks call this together, and it is read anew."""
    backbone = starting_backbone(config, resumed)
    teacher = teacher or plan_teacher(config)
    if teacher is None:
        return _method_around(backbone, config, None)
    if config.teacher.cache_views:
        return _method_around(backbone, config, CachedTeacher(teacher.spec))
    return _method_around(backbone, config, LiveTeacher(teacher.spec, config.data))


def _method_around(backbone: Backbone, config: Config, teacher: FrozenTeacher | None) -> Method:
    def build(backbone: Backbone) -> Method:
        arguments: list[Any] = [editable_copy(config.loss), backbone, editable_copy(config.views)]
        if teacher is not None:
            arguments.append(teacher)
        return method_class(config.loss.name)(*arguments)

    return adapted_method(config.adapt, backbone, config.data.size, build)


def build_learner(
    config: Config, precision: Precision, resumed: bool = False, teacher: TeacherPlan | None = None
) -> Learner:
    """Build the method with its engine and its optimizer. All ranks call this together."""
    train = config.train
    teacher = teacher or plan_teacher(config)
    torch.manual_seed(config.seed)
    # An engine that shards the parameters sends rank 0's weights to the other ranks one unit at a time.
    with placeholder_weights(enabled=config.distributed.shards_parameters and comm.rank() > 0):
        method = build_method(config, resumed, teacher)
    if precision.device.type == "cpu" and precision.name == "bf16":
        pad_single_pixels(method)
    engine = build_engine(method, config.distributed, precision, train.activation_checkpointing, train.compile)
    if not config.distributed.shards_parameters:
        for module in method.modules():
            if isinstance(module, TeacherNetwork):
                module.round_weights(precision.autocast_dtype)
    backprop = Backprop(method, engine, train.pass_size(comm.world_size()), train.activation_checkpointing, config.seed)
    of_parameters = adapted_treatments(config.adapt, method, treatments(config.optim, method))
    return Learner(method, engine, backprop, config.optim, train.batch_size, of_parameters)
