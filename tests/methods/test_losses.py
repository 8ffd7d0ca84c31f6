"""Each loss and its gradient against lightly's, or against the paper's formula where lightly has none."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sslrun.commands.train.method import build_method
from sslrun.methods.parts import blocks
from sslrun.methods.parts.sinkhorn import PrototypeScorer, sinkhorn
from sslrun.schedules import Progress
from tests.support.commands import SMALL
from tests.support.methods import small
from tests.support.objects import config_of, steps_of

LATE = Progress(step=7, total_steps=10, steps_per_epoch=5)


@pytest.fixture(scope="module")
def theirs():
    import lightly.loss

    return lightly.loss


def method_of(name, *overrides):
    torch.manual_seed(0)
    return build_method(config_of(*SMALL, *small(name), *overrides)).double()


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def cosines(*shape):
    return (torch.rand(shape, dtype=torch.float64) * 2 - 1).requires_grad_()


def units(*shape):
    return F.normalize(torch.randn(shape, dtype=torch.float64), dim=-1).requires_grad_()


@pytest.fixture(params=[2**24, 50], ids=["whole", "in_blocks"])
def _block_sizes(request, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", request.param)


def assert_same(ours, expected, *leaves):
    torch.testing.assert_close(ours, expected.reshape(()), atol=1e-5, rtol=0)
    gradients = [torch.autograd.grad(loss, leaves, retain_graph=True) for loss in (ours, expected)]
    assert all(gradient.abs().max() > 1e-4 for gradient in gradients[0])
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)


def test_simclr(theirs):
    method, projections = method_of("simclr"), leaf(6, 2, 8)
    expected = theirs.NTXentLoss(method.config.temperature)(*projections.unbind(1))
    assert_same(method.loss({"projections": projections}, LATE), expected, projections)


def test_moco_v2_over_steps_that_wrap_the_queue(theirs):
    method = method_of("moco_v2", "loss.queue_length=12")
    criterion = theirs.NTXentLoss(method.config.temperature, memory_bank_size=(12, 8)).double()
    criterion.memory_bank.bank.copy_(method.queue.rows)
    for _ in range(5):
        outputs = {"queries": leaf(4, 8), "keys": leaf(4, 8).detach()}
        assert_same(method.loss(outputs, LATE), criterion(*outputs.values()), outputs["queries"])
        with torch.no_grad():
            method.after_step(outputs, LATE)


def test_moco_v3():
    """Algorithm 1 of the paper. lightly's NTXentLoss is SimCLR's, with negatives from both views."""
    method, queries, keys = method_of("moco_v3"), leaf(6, 2, 8), leaf(6, 2, 8)
    tau = method.config.temperature

    def contrast(first, second):
        scores = (F.cosine_similarity(first[:, None], second[None], dim=2) / tau).exp()
        return 2 * tau * -(scores.diagonal() / scores.sum(dim=1)).log().mean()

    expected = contrast(queries[:, 0], keys[:, 1]) + contrast(queries[:, 1], keys[:, 0])
    assert_same(method.loss({"queries": queries, "keys": keys}, LATE), expected, queries)


@pytest.mark.parametrize(("name", "scale", "offset"), [("simsiam", 0.5, 0), ("byol", 2, 4)])
def test_predicting_the_other_view(theirs, name, scale, offset):
    """lightly's examples use SimSiam's scale for BYOL too. BYOL's paper adds up two terms of 2 - 2 cos."""
    predictions, targets = leaf(6, 2, 8), leaf(6, 2, 8).detach()
    both = sum(theirs.NegativeCosineSimilarity()(predictions[:, view], targets[:, 1 - view]) for view in (0, 1))
    ours = method_of(name).loss({"predictions": predictions, "targets": targets}, LATE)
    assert_same(ours, offset + scale * both, predictions)


@pytest.mark.usefixtures("_block_sizes")
@pytest.mark.parametrize("queued", [False, True])
@pytest.mark.parametrize("views", [2, 5])
def test_swav(theirs, views, queued):
    method = method_of("swav", f"views.local_count={views - 2}")
    embeddings, directions = units(6, views, 8), method.prototypes.directions()
    scores = embeddings @ directions.T
    queue = list(method.prototypes(method.queue.rows).unbind(1)) if queued else None
    expected = theirs.SwaVLoss()(list(scores[:, :2].unbind(1)), list(scores[:, 2:].unbind(1)), queue)
    progress = dataclasses.replace(LATE, step=2 if queued else 1)
    ours = method.loss({"embeddings": embeddings, "directions": directions}, progress)
    assert_same(ours, expected, embeddings, directions)


def test_sinkhorn_balances_where_exponentials_would_overflow():
    scores = torch.rand(40, 5, generator=torch.manual_seed(0))
    codes = sinkhorn(scores, PrototypeScorer(torch.eye(5), 0.005), 2000)(scores)
    torch.testing.assert_close(codes.sum(dim=0), torch.full((5,), 8.0), atol=0.02, rtol=0)


@pytest.mark.parametrize("count", [5, 12])
def test_barlow_twins(theirs, count):
    method, projections = method_of("barlow_twins"), leaf(count, 2, 8)
    expected = theirs.BarlowTwinsLoss(method.config.redundancy_weight)(*projections.unbind(1))
    assert_same(method.loss({"projections": projections}, LATE), expected, projections)


@pytest.mark.parametrize("count", [5, 12])
def test_vicreg(theirs, count):
    """The paper adds the two views' variance terms. lightly averages them, so its weight must be doubled."""
    method, projections = method_of("vicreg"), leaf(count, 2, 8)
    expected = theirs.VICRegLoss(25, 2 * 25, 1)(*projections.unbind(1))
    assert_same(method.loss({"projections": projections}, LATE), expected, projections)


def test_dino_with_its_centre_and_temperature_schedule(theirs):
    method = method_of("dino", "loss.temperature=0.1", "loss.teacher_temperature=0.04")
    criterion = theirs.DINOLoss(11).double()
    for step, temperature in [(0, 0.04), (2, 0.052), (5, 0.07), (9, 0.07)]:
        progress = dataclasses.replace(LATE, step=step)
        outputs = {"teacher": cosines(6, 2, 11).detach(), "student": cosines(6, 4, 11)}
        expected = criterion(*(list(scores.unbind(1)) for scores in outputs.values()), teacher_temp=temperature)
        assert_same(method.loss(outputs, progress), expected, outputs["student"])
        with torch.no_grad():
            method.after_step(outputs, progress)


@pytest.mark.usefixtures("_block_sizes")
def test_dino_with_sinkhorns_algorithm(theirs):
    from lightly.loss.swav_loss import sinkhorn

    method = method_of("dino", "loss.temperature=0.1", "loss.sinkhorn_iterations=3")
    outputs = {"teacher": cosines(6, 2, 11).detach(), "student": cosines(6, 4, 11)}
    targets = sinkhorn(outputs["teacher"].flatten(0, 1), epsilon=0.07).log().view(6, 2, 11)
    expected = theirs.DINOLoss(11)(list(targets.unbind(1)), list(outputs["student"].unbind(1)), teacher_temp=1.0)
    assert_same(method.loss(outputs, LATE), expected, outputs["student"])


@pytest.mark.usefixtures("_block_sizes")
def test_dinov2(theirs):
    """lightly centres with a moving mean, and the paper with Sinkhorn's algorithm.

    So lightly's losses are given the logarithms of lightly's Sinkhorn assignments, at a temperature of 1.
    """
    from lightly.loss.swav_loss import sinkhorn

    method, real = method_of("dinov2"), torch.arange(4) < torch.tensor([1, 4, 2, 3, 4, 1])[:, None]
    tokens = leaf(6, 2, 64)
    outputs = {"real": real, "class_tokens": tokens, "student_images": units(6, 4, 8), "teacher_images": units(6, 2, 8)}
    outputs |= {"student_patches": units(6, 4, 8), "teacher_patches": units(6, 4, 8)}
    outputs |= {key: units(11, 8) for key in method.shared_outputs}
    student = outputs["student_images"] @ outputs["student_image_directions"].T
    patches = outputs["student_patches"] @ outputs["student_patch_directions"].T
    teacher = (outputs["teacher_images"] @ outputs["teacher_image_directions"].T).detach()
    teacher_patches = (outputs["teacher_patches"] @ outputs["teacher_patch_directions"].T).detach()
    targets = sinkhorn(teacher.flatten(0, 1), epsilon=0.07).log().view(6, 2, 11)
    expected = theirs.DINOLoss(11)(list(targets.unbind(1)), list(student.unbind(1)), teacher_temp=1.0)
    masks = torch.cat([real, torch.zeros_like(real)]).view(12, 2, 2)
    patch_targets = sinkhorn(teacher_patches[real], epsilon=0.07).log()
    expected = expected + theirs.IBOTPatchLoss(11)(patch_targets, patches[real], masks, teacher_temp=1.0)
    expected = expected + 0.1 * sum(theirs.KoLeoLoss()(view) for view in tokens.unbind(1))
    trained = [value for key, value in outputs.items() if key.startswith("student")]
    assert_same(method.loss(outputs, LATE), expected, tokens, *trained)


@pytest.mark.usefixtures("_block_sizes")
def test_lejepa(theirs):
    """lightly integrates to 3 by default. Nine knots from 0 to 5 are the paper's 17 from -5 to 5."""
    method, projections = method_of("lejepa"), leaf(6, 4, 8)
    directions = torch.from_numpy(method.directions(LATE.step))
    torch.testing.assert_close(directions.norm(dim=0), torch.ones(9, dtype=torch.float64))
    assert not np.allclose(directions, method.directions(LATE.step + 1))
    criterion = theirs.LeJEPALoss(0.05, sigreg_knots=9, sigreg_t_max=5.0)
    criterion.sigreg._generate_unit_vectors = lambda *_: directions
    views = projections.transpose(0, 1)
    ours = method.loss({"projections": projections}, LATE)
    assert_same(ours, criterion(global_proj=views[:2], local_proj=views[2:]), projections)

    knots = torch.linspace(-5, 5, 17, dtype=torch.float64)
    gaussian, empirical = (-(knots**2) / 2).exp(), (1j * (views @ directions)[..., None] * knots).exp().mean(dim=1)
    statistic = 6 * torch.trapezoid((empirical - gaussian).abs().square() * gaussian, knots).mean()
    assert_same(ours, 0.95 * (views[:2].mean(dim=0) - views).square().mean() + 0.05 * statistic, projections)


def first_batch(name):
    return steps_of(config_of(*SMALL, *small(name), "train.precision=fp64"), 1)[0][0]


def test_mae_as_the_paper_describes_it():
    """The decoder gets all tokens in the image's order, and the loss is taken on the masked patches."""
    from lightly.models.utils import get_2d_sincos_pos_embed, patchify

    from sslrun.data.views.crops import view_keys
    from sslrun.methods.parts.masks import random_patch_order

    method, batch = method_of("mae", "model.drop_path=0"), first_batch("mae")
    vit, losses = method.backbone, []
    positions = torch.from_numpy(get_2d_sincos_pos_embed(32, 4, cls_token=True)).double()
    theirs = torch.from_numpy(get_2d_sincos_pos_embed(64, 4, cls_token=True)).double()
    torch.testing.assert_close(vit.pos_embed[0], theirs, atol=1e-6, rtol=0)
    for image, order in zip(batch.views[0], random_patch_order(view_keys(batch.keys, 0), 16), strict=True):
        shown, hidden = np.sort(order[:4]), order[4:]
        patches = vit.patch_embed(image[None])[0].flatten(1).T + vit.pos_embed[0, 1:]
        tokens = torch.cat([vit.cls_token[0], patches[shown]])[None]
        encoded = method.embed(vit.norm(nn.Sequential(*vit.blocks)(tokens)))[0]
        everything = method.mask_token[0].repeat(17, 1)
        everything[[0, *(shown + 1)]] = encoded
        predictions = method.head(method.decoder((everything + positions)[None]))[0, 1:]
        pixels = patchify(image[None], 4)[0].view(16, 4, 4, 3).permute(0, 3, 1, 2).flatten(1)
        pixels = (pixels - pixels.mean(dim=1, keepdim=True)) / (pixels.var(dim=1, keepdim=True) + 1e-6).sqrt()
        losses.append((predictions - pixels)[hidden].square().mean())
    weights = method.mask_token, vit.patch_embed.proj.weight, method.head[1].weight
    assert_same(method.loss(method(batch), LATE), torch.stack(losses).mean(), *weights)


def test_rotnet():
    method, batch = method_of("rotnet"), first_batch("rotnet")
    turned = np.concatenate([np.rot90(batch.views[0].numpy(), turns, (2, 3)) for turns in range(4)])
    logits = method.head(method.backbone(torch.from_numpy(turned)))
    expected = F.cross_entropy(logits, torch.arange(4).repeat_interleave(len(batch)))
    assert_same(method.loss(method(batch), LATE), expected, method.head[0].weight)


def test_supervised_passes_over_images_without_a_label():
    method, logits = method_of("supervised", "loss.classes=5", "loss.label_smoothing=0.2"), leaf(4, 5)
    labels = torch.tensor([3, -1, 0, 3])
    targets = 0.8 * F.one_hot(labels[[0, 2, 3]], 5) + 0.2 / 5
    expected = -(targets * logits[[0, 2, 3]].softmax(dim=1).log()).sum() / 4
    assert_same(method.loss({"logits": logits, "labels": labels}, LATE), expected, logits)
