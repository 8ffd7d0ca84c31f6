from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslrun.data.batch import Batch
from sslrun.data.views.config import ViewsConfig
from sslrun.methods.base import Method, Outputs, join_views, project
from sslrun.methods.parts.blocks import sum_over_blocks
from sslrun.methods.parts.dino_head import SelfDistillationConfig, dino_head
from sslrun.methods.parts.draws import to_device
from sslrun.methods.parts.ema_teacher import Teacher
from sslrun.methods.parts.koleo import koleo
from sslrun.methods.parts.masks import blockwise_patch_order
from sslrun.methods.parts.sinkhorn import PrototypeScorer, sinkhorn, swapped_prediction
from sslrun.models.backbone import Backbone
from sslrun.models.heads import Prototypes
from sslrun.models.vit import VisionTransformer, take_tokens
from sslrun.runtime.comm import mean
from sslrun.schedules import Progress
from sslrun.seeding import keyed_uniform
from sslrun.settings import setting

_WATCHED_PROTOTYPES = 2048
"""The collapse alarm reads the teacher's scores for this many."""


@dataclass
class DINOv2Config(SelfDistillationConfig):
    mask_ratio: list[float] = setting(
        "Each mask hides a share of the patches that is drawn uniformly from this interval.",
        interval=True,
        at_least=0,
        at_most=1,
    )
    patch_weight: float = setting("DINOv2 weights iBOT's loss on the masked patches by this factor.", at_least=0)
    koleo_weight: float = setting(
        "DINOv2 weights the KoLeo term, which spreads the features, by this factor.", at_least=0
    )
    sinkhorn_iterations: int = setting(
        "Sinkhorn's algorithm centres the teacher's scores in this many rounds; 0 subtracts DINO's centre instead.",
        at_least=0,
    )
    _: KW_ONLY  # So that a subclass may add keys without a default.
    center_momentum: float = setting(
        "Without Sinkhorn's algorithm, the centres of images and of patches keep this share of themselves in a step.",
        0.9,
        at_least=0,
        at_most=1,
    )
    shared_head: bool = setting("The patches go through the images' head, and not through one of their own.", False)
    koleo_group_size: int | None = setting(
        "KoLeo seeks an image's neighbour among this many images of the global batch, as the authors do among the 64 "
        "of one GPU; null searches the whole batch.",
        None,
        at_least=2,
    )
    mask_token_in_backbone: bool = setting(
        "The mask token counts to the backbone, as the authors' does: it has the first layer's learning rate, and it "
        "starts as that of `model.weights`, if they have one.",
        False,
    )


class Masks(NamedTuple):
    """Describes the masks of a batch, in which each image has one masked global view."""

    rows: np.ndarray
    """[n]: the row of each image's masked view among the joined global views."""
    places: np.ndarray
    """[n, longest]: the indices of its masked patches, padded to one length."""
    hidden: np.ndarray
    """[global views * n, patches]: true for a masked patch."""
    real: np.ndarray
    """[n, longest]: false for the padding in `places`."""


class DINOv2(Method):
    """Oquab et al., "DINOv2: Learning Robust Visual Features without Supervision", 2023.

    DINO's loss, plus iBOT's on masked patches, plus KoLeo. The authors mask a random half of each GPU's global
    views; this masks one of each image's, which does not depend on the ranks.

    `encode` stops before the heads' last layers and hands their prototypes to `loss`, which scores a block of rows at
    a time. One image's scores would take 50 MiB with the paper's sizes.
    """

    Config = DINOv2Config
    embedding = "teacher"
    evaluated = "teacher.backbone"
    needs_vit = True
    input_parameters = ("mask_token",)
    shared_outputs = (
        "student_image_directions",
        "teacher_image_directions",
        "student_patch_directions",
        "teacher_patch_directions",
    )
    loss_only_outputs = ("student_images", "teacher_images", "student_patches", "teacher_patches", "class_tokens")
    backbone: VisionTransformer
    backbone_parameters: tuple[str, ...] = ()
    """The optimizer treats these like the backbone's first layer."""
    image_center: Tensor
    patch_center: Tensor
    _matmul_dtype: torch.dtype | None = None

    def __init__(self, config: DINOv2Config, backbone: Backbone, views: ViewsConfig) -> None:
        super().__init__(config, backbone, views)
        self.mask_token = nn.Parameter(torch.zeros(1, 1, backbone.feature_dim))
        if config.mask_token_in_backbone:
            self.backbone_parameters = self.input_parameters
            if self.backbone.loaded_mask_token is not None:
                self.mask_token.detach().copy_(self.backbone.loaded_mask_token)
        self.head = dino_head(config, backbone.feature_dim)
        self._heads = ["head"]  # The last one is that of the patches.
        if not config.shared_head:
            self.patch_head = dino_head(config, backbone.feature_dim)
            self._heads.append("patch_head")
        self.teacher = Teacher(self, ["backbone", *self._heads])
        if not config.sinkhorn_iterations:
            self.register_buffer("image_center", torch.zeros(config.prototypes))
            self.register_buffer("patch_center", torch.zeros(config.prototypes))

    def encode(self, batch: Batch) -> Outputs:
        global_count = self.views.global_count
        images, keys = join_views(batch, range(global_count))  # [global views * n, channels, side, side]
        local_views = []
        if len(batch.views) > global_count:
            local_views.append(join_views(batch, range(global_count, len(batch.views))))
        masks = self.masks(batch)
        rows = to_device(masks.rows, images)
        places = to_device(masks.places, images)
        hidden = to_device(masks.hidden, images)

        def hide(patches: Tensor) -> Tensor:
            return torch.where(hidden[..., None], self.mask_token, patches)

        student_global, student_patches, student_local = self.backbone.tokens_with_other_sizes(
            images, keys, local_views, replace=hide
        )
        teacher_backbone = cast(VisionTransformer, self.teacher["backbone"])
        teacher_global, teacher_patches = teacher_backbone.tokens(images, keys)
        # The class tokens become [views, n, width], and the masked patches [longest, n, width].
        student_all = torch.cat([student_global, *student_local]).unflatten(0, (len(batch.views), len(batch)))
        student_global = student_global.unflatten(0, (global_count, len(batch)))
        teacher_global = teacher_global.unflatten(0, (global_count, len(batch)))
        student_patches = take_tokens(student_patches[rows], places).transpose(0, 1)
        teacher_patches = take_tokens(teacher_patches[rows], places).transpose(0, 1)
        patch_head = self.get_submodule(self._heads[-1])
        teacher_patch_head = self.teacher[self._heads[-1]]
        outputs = {
            "student_images": self._embed(self.head, student_all),
            "teacher_images": self._embed(self.teacher["head"], teacher_global),
            "student_patches": self._embed(patch_head, student_patches),
            "teacher_patches": self._embed(teacher_patch_head, teacher_patches),
            "student_image_directions": _directions(self.head),
            "teacher_image_directions": _directions(self.teacher["head"]),
            "student_patch_directions": _directions(patch_head),
            "teacher_patch_directions": _directions(teacher_patch_head),
            # It stays on the host, so that `loss` can leave out the padding without waiting for the device.
            "real": torch.from_numpy(masks.real),
            "class_tokens": student_global.transpose(0, 1),
            "features": teacher_global[0],
        }
        watched = outputs["teacher_image_directions"][:_WATCHED_PROTOTYPES]
        outputs["teacher"] = F.linear(outputs["teacher_images"][:, 0], watched)
        if not self.config.sinkhorn_iterations:
            outputs |= self._score_sums(outputs, to_device(masks.real, images))
        return outputs

    def _score_sums(self, outputs: Outputs, real: Tensor) -> Outputs:
        """Return each image's sums [n, prototypes] of the teacher's scores, which move the centres."""
        # The scores are linear in the embeddings, so the narrow embeddings can be added up first.
        images = outputs["teacher_images"].sum(dim=1)
        patches = (outputs["teacher_patches"] * real[..., None]).sum(dim=1)
        return {
            "image_score_sums": F.linear(images, outputs["teacher_image_directions"]),
            "patch_score_sums": F.linear(patches, outputs["teacher_patch_directions"]),
            "patch_counts": real.sum(dim=1).to(self.patch_center.dtype),
        }

    def _embed(self, head: nn.Module, features: Tensor) -> Tensor:
        """Return the unit vectors [n, count, dim] that the head's last layer gets for `features` [count, n, width]."""
        projections = project(head.get_submodule("mlp"), features)
        self._matmul_dtype = projections.dtype
        return F.normalize(projections, dim=2)

    def masks(self, batch: Batch) -> Masks:
        """Draw which global view of each image is masked, and which of its patches."""
        grid = batch.views[0].shape[-1] // self.backbone.patch_size
        view_draws, ratio_draws = keyed_uniform(batch.keys, "sslrun.mask", 2).T
        views = (view_draws * self.views.global_count).astype(int)
        rows = views * len(batch) + np.arange(len(batch))
        counts = self._masked_counts(ratio_draws, grid)
        longest = int(self._masked_counts(np.array(1.0), grid))
        places = blockwise_patch_order(batch.keys, grid, counts)[:, :longest].copy()
        real = np.arange(longest) < counts[:, None]
        hidden = np.zeros((self.views.global_count * len(batch), grid**2), bool)
        hidden[rows[:, None], places] = real
        return Masks(rows, places, hidden, real)

    def _masked_counts(self, draws: np.ndarray, grid: int) -> np.ndarray:
        """Return the numbers of masked patches for draws from 0 to 1, which span the interval `mask_ratio`."""
        ratios = np.interp(draws, (0, 1), self.config.mask_ratio)
        return np.rint(ratios * grid**2).clip(1).astype(int)

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        dino_loss = self._dino_loss(outputs, progress)
        ibot_loss = self._ibot_loss(outputs, progress)
        class_tokens = outputs["class_tokens"].unbind(dim=1)
        koleo_loss = torch.stack([koleo(of_view, self.config.koleo_group_size) for of_view in class_tokens]).sum()
        return dino_loss + self.config.patch_weight * ibot_loss + self.config.koleo_weight * koleo_loss

    def _dino_loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        teacher = outputs["teacher_images"].detach()  # [n, global views, dim]
        assign = self._assignment(teacher.flatten(0, 1), outputs["teacher_image_directions"], "image_center", progress)
        score = PrototypeScorer(outputs["student_image_directions"], self.config.temperature, self._matmul_dtype)
        return swapped_prediction(teacher, assign, outputs["student_images"], score)

    def _ibot_loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        real = outputs["real"].numpy()
        counts = real.sum(axis=1)
        # A mean over each mask, and then over all global views, to which the unmasked ones add nothing.
        shares = np.repeat(1 / counts, counts) / (len(real) * self.views.global_count)
        padded = outputs["student_patches"]  # [n, longest, dim]
        rows = to_device(np.flatnonzero(real), padded)
        weights = to_device(shares, padded)
        student = padded.flatten(0, 1).index_select(0, rows)  # [masked patches, dim]
        teacher = outputs["teacher_patches"].detach().flatten(0, 1).index_select(0, rows)
        assign = self._assignment(teacher, outputs["teacher_patch_directions"], "patch_center", progress)
        score = PrototypeScorer(outputs["student_patch_directions"], self.config.temperature, self._matmul_dtype)

        def weighted_cross_entropy(teacher: Tensor, student: Tensor, weights: Tensor) -> Tensor:
            entropies = -(assign(teacher) * score(student).log_softmax(dim=1)).sum(dim=1)
            return (entropies * weights).sum()

        return sum_over_blocks(weighted_cross_entropy, len(score.directions), teacher, student, weights)

    def _assignment(
        self, embeddings: Tensor, directions: Tensor, center: str, progress: Progress
    ) -> Callable[[Tensor], Tensor]:
        """Return the function from the teacher's embeddings to its targets.

        They are centred over all ranks' `embeddings`, or without Sinkhorn's algorithm by the buffer called `center`.
        """
        # Converted once, since every block is scored several times.
        directions = directions.detach().to(dtype=self._matmul_dtype)
        score = PrototypeScorer(directions, self.config.teacher_temperature_at(progress), self._matmul_dtype)
        if self.config.sinkhorn_iterations:
            return sinkhorn(embeddings, score, self.config.sinkhorn_iterations)
        offsets = self.get_buffer(center) / score.temperature
        return lambda block: (score(block) - offsets).softmax(dim=-1)

    def frozen(self, progress: Progress) -> tuple[str, ...]:
        if progress.epochs < self.config.freeze_epochs:
            return ("head.prototypes.", "patch_head.prototypes.")
        return ()

    def after_step(self, outputs: Outputs, progress: Progress) -> None:
        self.teacher.follow(self, self.config, progress)
        if self.config.sinkhorn_iterations:
            return
        image_mean = mean(outputs["image_score_sums"].mean(dim=0)) / self.views.global_count
        patch_mean = mean(outputs["patch_score_sums"].sum(dim=0)) / mean(outputs["patch_counts"].sum())
        self.image_center.lerp_(image_mean, 1 - self.config.center_momentum)
        self.patch_center.lerp_(patch_mean, 1 - self.config.center_momentum)


def _directions(head: nn.Module) -> Tensor:
    return cast(Prototypes, head.prototypes).directions()
