"""Offers all that a method or a backbone of your own may import, and all that the built-in methods use.

Later releases keep these names and their arguments. See docs/extending.md.
"""

from sslrun.data.batch import Batch
from sslrun.data.source import NO_LABEL, Source
from sslrun.data.views.config import ViewsConfig
from sslrun.errors import UserError
from sslrun.methods.base import EncodeSet, Method, Outputs, encode_views, join_views, project
from sslrun.methods.config import MethodConfig, MomentumConfig, ProjectorConfig
from sslrun.methods.parts.blocks import sum_over_blocks
from sslrun.methods.parts.contrastive import log_partition
from sslrun.methods.parts.correlation import off_diagonal_squares
from sslrun.methods.parts.dino_head import SelfDistillationConfig, dino_head
from sslrun.methods.parts.draws import step_generator, to_device
from sslrun.methods.parts.ema_teacher import Teacher
from sslrun.methods.parts.frozen_teacher import FrozenTeacher, TeacherOutputs
from sslrun.methods.parts.instances import (
    Candidates,
    InstanceConfig,
    candidates_from_bank,
    candidates_from_batch,
    instance_loss,
)
from sslrun.methods.parts.kmeans import kmeans
from sslrun.methods.parts.koleo import koleo
from sslrun.methods.parts.masks import blockwise_patch_order, random_patch_order
from sslrun.methods.parts.memory_bank import BankConfig, MemoryBank
from sslrun.methods.parts.mixing import mixed_batch
from sslrun.methods.parts.per_view import PerViewConfig, encode_and_project, project_views
from sslrun.methods.parts.queue import Queue, fit_queue
from sslrun.methods.parts.sinkhorn import (
    PrototypeScorer,
    TemperedScores,
    cross_view_entropy,
    sinkhorn,
    swapped_prediction,
)
from sslrun.methods.parts.tiles import TilesConfig, cut_tiles
from sslrun.models.backbone import Backbone
from sslrun.models.config import ModelConfig
from sslrun.models.heads import Prototypes, mlp
from sslrun.models.vit import TransformerBlock, VisionTransformer, sincos_positions, take_tokens
from sslrun.models.wrapped import Wrapped
from sslrun.runtime.comm import gather, mean, own_rows, world_size
from sslrun.schedules import Progress
from sslrun.seeding import keyed_uniform
from sslrun.settings import probability, setting

__all__ = [
    "NO_LABEL",
    "Backbone",
    "BankConfig",
    "Batch",
    "Candidates",
    "EncodeSet",
    "FrozenTeacher",
    "InstanceConfig",
    "MemoryBank",
    "Method",
    "MethodConfig",
    "ModelConfig",
    "MomentumConfig",
    "Outputs",
    "PerViewConfig",
    "Progress",
    "ProjectorConfig",
    "PrototypeScorer",
    "Prototypes",
    "Queue",
    "SelfDistillationConfig",
    "Source",
    "Teacher",
    "TeacherOutputs",
    "TemperedScores",
    "TilesConfig",
    "TransformerBlock",
    "UserError",
    "ViewsConfig",
    "VisionTransformer",
    "Wrapped",
    "blockwise_patch_order",
    "candidates_from_bank",
    "candidates_from_batch",
    "cross_view_entropy",
    "cut_tiles",
    "dino_head",
    "encode_and_project",
    "encode_views",
    "fit_queue",
    "gather",
    "instance_loss",
    "join_views",
    "keyed_uniform",
    "kmeans",
    "koleo",
    "log_partition",
    "mean",
    "mixed_batch",
    "mlp",
    "off_diagonal_squares",
    "own_rows",
    "probability",
    "project",
    "project_views",
    "random_patch_order",
    "setting",
    "sincos_positions",
    "sinkhorn",
    "step_generator",
    "sum_over_blocks",
    "swapped_prediction",
    "take_tokens",
    "to_device",
    "world_size",
]
