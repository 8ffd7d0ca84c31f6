"""The losses of loss=distill and their gradients, against their formulas written out one image at a time."""

import pytest
import torch
import torch.nn.functional as F

from sslrun.commands.train.method import build_method
from sslrun.schedules import Progress
from tests.support.commands import SMALL
from tests.support.methods import small
from tests.support.objects import config_of, started_learner, steps_of
from tests.support.teachers import TEACHER_MEAN, TEACHER_SIZE, TEACHER_STD, teacher_backbone

LATE = Progress(step=7, total_steps=10, steps_per_epoch=5)


def cosine(a, b):
    return a @ b / (a.norm() * b.norm())


def kl_of_similarities(teacher, teachers_others, student, students_others, temperature):
    p = torch.stack([cosine(teacher, other) / temperature for other in teachers_others]).softmax(0)
    q = torch.stack([cosine(student, other) / temperature for other in students_others]).softmax(0)
    return (p * (p / q).log()).sum()


def loss_of_an_image(method, s, t, student_patches, teacher_patches):
    config = method.config
    if config.global_loss == "cosine":
        loss = 1 - cosine(s, t - method.center)
    else:
        others = [t, *method.queue.rows]
        loss = kl_of_similarities(t, others, s, others, config.temperature)
    for x, y in zip(student_patches, teacher_patches, strict=True):
        if config.patch_loss == "cosine":
            term = 1 - cosine(x, y - method.patch_center)
        else:
            term = kl_of_similarities(y, teacher_patches, x, student_patches, config.temperature)
        loss = loss + config.patch_weight * term / len(student_patches)
    return loss


def method_of(*overrides):
    config = config_of(*SMALL, *small("distill", vit=True), "train.precision=fp64", "loss.patch_weight=0.7", *overrides)
    torch.manual_seed(0)
    method = build_method(config).double().eval()
    method.center.normal_()
    method.patch_center.normal_()
    if config.loss.global_loss == "similarities":  # Its first rows had their length in fp32.
        method.queue.rows = F.normalize(method.queue.rows, dim=1)
    return config, method


def assert_same(ours, expected, leaves):
    torch.testing.assert_close(ours, expected, atol=1e-10, rtol=0)
    gradients = [torch.autograd.grad(loss, leaves, retain_graph=True) for loss in (ours, expected)]
    assert all(gradient.abs().max() > 1e-4 for gradient in gradients[0])
    torch.testing.assert_close(*gradients, atol=1e-10, rtol=0)


@pytest.mark.parametrize("grid", ["student", "teacher"])
@pytest.mark.parametrize("form", ["cosine", "similarities"])
def test_from_the_view_to_the_loss_across_widths_grids_sizes_and_normalisations(form, grid):
    config, method = method_of(f"loss.global_loss={form}", f"loss.patch_loss={form}", f"loss.patch_grid={grid}")
    [(batch, _)] = steps_of(config, 1)
    batch = batch[:2]
    view = batch.views[0]

    def per_channel(values):
        return torch.tensor(values, dtype=torch.float64)[:, None, None]

    pixels = view * per_channel(config.data.std) + per_channel(config.data.mean)
    enlarged = F.interpolate(pixels, TEACHER_SIZE, mode="bilinear")
    teachers_view = (enlarged - per_channel(TEACHER_MEAN)) / per_channel(TEACHER_STD)
    teacher = teacher_backbone().double()
    teacher_maps = teacher.feature_maps(teachers_view)[-1]
    student_maps = method.patch_head(method.backbone.feature_maps(view)[-1].movedim(1, 3)).movedim(3, 1)
    assert (teacher_maps.shape[-1], student_maps.shape[-1]) == (6, 4)
    if grid == "student":
        teacher_maps = F.interpolate(teacher_maps, 4, mode="bilinear", antialias=True)
    else:
        student_maps = F.interpolate(student_maps, 6, mode="bilinear")
    patches = [maps.flatten(2).mT for maps in (student_maps, teacher_maps.detach())]
    images = zip(method.head(method.backbone(view)), teacher(teachers_view).detach(), *patches, strict=True)
    expected = torch.stack([loss_of_an_image(method, *image) for image in images]).mean()
    leaves = [method.head.weight, method.patch_head.weight, method.backbone.patch_embed.proj.weight]
    assert_same(method.loss(method(batch), LATE), expected, leaves)


@pytest.mark.parametrize("form", ["cosine", "similarities"])
def test_patches_that_the_teacher_has_not_seen_do_not_count(form):
    _, method = method_of(f"loss.patch_loss={form}")
    s, t = torch.randn(2, 3, 32, dtype=torch.float64)
    x, y = torch.randn(2, 3, 5, 32, dtype=torch.float64) + 2  # Alike, or each softmax would be one-hot.
    covered = torch.tensor([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1]], dtype=torch.bool)
    leaves = [s.requires_grad_(), x.requires_grad_()]
    outputs = {"predictions": s, "targets": t, "patch_predictions": x, "patch_targets": y, "covered": covered.double()}
    losses = [loss_of_an_image(method, s[n], t[n], x[n, covered[n]], y[n, covered[n]]) for n in range(3)]
    assert_same(method.loss(outputs, LATE), torch.stack(losses).mean(), leaves)


def test_the_centres_are_the_means_so_far_and_the_queue_has_the_latest_targets():
    similarities = ["loss.global_loss=similarities", "loss.patch_grid=teacher"]
    learner, steps = started_learner(config_of(*SMALL, *small("distill"), *similarities, "train.precision=fp64"), 3)
    for step in steps:
        learner.step(*step)
    method = learner.method
    outputs = [method.teacher(batch) for batch, _ in steps]
    features = torch.cat([output.features for output in outputs])
    torch.testing.assert_close(method.center, features.mean(0))
    torch.testing.assert_close(method.patch_center, torch.cat([output.patches for output in outputs]).mean((0, 1, 2)))
    oldest_first = method.queue.rows.roll(-int(method.queue.position), 0)
    torch.testing.assert_close(oldest_first, F.normalize(features[-17:], dim=1))


def test_the_high_rate_is_only_for_our_convolutional_networks_on_small_images():
    def base_lr(*overrides):
        return config_of("loss=distill", "teacher.weights=teacher.pth", *overrides).optim.base_lr

    assert base_lr("data.size=32") == base_lr("data.size=32", "model=resnet18") == 0.014
    assert base_lr("data.size=32", "model=vit_mini") == base_lr("model=timm", "model.arch=test_vit") == 0.003
    assert base_lr("data.size=224") == 0.002
