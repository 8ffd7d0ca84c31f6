"""iBOT against lightly's losses, and I-JEPA against its definition, each from the images on."""

import numpy as np
import pytest
import torch

from sslrun.data.views.crops import view_keys
from sslrun.methods.parts import blocks
from sslrun.models.positions import sincos_positions
from sslrun.seeding import derive
from tests.methods.test_losses import LATE, assert_same, first_batch, method_of
from tests.support.commands import refused

KEYS = derive(np.arange(400))


def with_another_teacher(name, *overrides):
    method = method_of(name, "model.drop_path=0", *overrides)
    for weight in method.teacher.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    return method


@pytest.mark.parametrize("block_elements", [2**24, 50])
def test_ibot_over_steps_that_move_its_centres(block_elements, monkeypatch):
    """lightly's patch centre follows the masked patches, and the authors' all patches. So it is moved here."""
    from lightly.loss import DINOLoss, IBOTPatchLoss

    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", block_elements)
    method, batch = with_another_teacher("ibot", "loss.batch_norm=false"), first_batch("ibot")
    teacher = method.teacher
    class_loss, patch_loss = DINOLoss(11).double(), IBOTPatchLoss(11, center_momentum=1.0).double()
    images = torch.cat(batch.views[:2])
    hidden = torch.from_numpy(np.concatenate([method.masks(view_keys(batch.keys, view), 4) for view in range(2)]))
    assert 0 < hidden.any(dim=1).sum() < len(hidden)
    for _ in range(2):
        student = method.backbone.tokens(images, None, replace=lambda x: x.where(~hidden[..., None], method.mask_token))
        u_classes, u_patches = map(method.head, student)
        v_classes, v_patches = map(teacher["head"], teacher["backbone"].tokens(images, None))
        u_local = [method.head(method.backbone(view)) for view in batch.views[2:]]
        expected = class_loss(list(v_classes.chunk(2)), [*u_classes.chunk(2), *u_local], teacher_temp=0.07)
        expected = expected + patch_loss(v_patches[hidden], u_patches[hidden], hidden.view(-1, 4, 4), teacher_temp=0.07)
        patch_loss.center.center = 0.9 * patch_loss.center.center + 0.1 * v_patches.mean(dim=(0, 1))
        outputs = method(batch)
        assert_same(method.loss(outputs, LATE), expected, method.mask_token, method.head.prototypes.weight)
        with torch.no_grad():
            method.after_step(outputs, LATE)


def test_ibot_with_sinkhorns_centring():
    """lightly's losses are given the logarithms of lightly's assignments, at a temperature of 1."""
    from lightly.loss import DINOLoss, IBOTPatchLoss
    from lightly.loss.swav_loss import sinkhorn

    method = with_another_teacher("ibot", "loss.sinkhorn_iterations=3")
    outputs = method(first_batch("ibot"))
    hidden = outputs["hidden"]
    u_classes, u_patches, v_classes, v_patches = (
        outputs[f"{network}_{tokens}"] @ outputs[f"{network}_directions"].T
        for network in ("student", "teacher")
        for tokens in ("classes", "patches")
    )
    targets = sinkhorn(v_classes.flatten(0, 1), epsilon=0.07).log().view_as(v_classes)
    expected = DINOLoss(11)(list(targets.unbind(1)), list(u_classes.unbind(1)), teacher_temp=1.0)
    targets = sinkhorn(v_patches[hidden], epsilon=0.07).log()
    expected = expected + IBOTPatchLoss(11)(targets, u_patches[hidden], hidden.reshape(-1, 4, 4), teacher_temp=1.0)
    assert_same(method.loss(outputs, LATE), expected, method.mask_token, method.head.prototypes.weight)


def test_ibot_masks_half_of_the_views_with_shares_from_its_interval():
    shares = method_of("ibot").masks(KEYS, 14).mean(axis=1)
    assert (shares == 0).mean() == pytest.approx(0.5, abs=0.06)
    assert np.quantile(shares[shares > 0], [0, 0.5, 1]) == pytest.approx([0.1, 0.3, 0.5], abs=0.03)


def test_ibot_without_a_masked_patch_still_gives_every_parameter_a_gradient():
    method = method_of("ibot", "loss.mask_p=0")
    method.loss(method(first_batch("ibot")), LATE).backward()
    assert all(weight.grad.isfinite().all() for weight in method.parameters() if weight.requires_grad)


def test_ijepa_predicts_each_block_of_each_image_on_its_own():
    method, batch = with_another_teacher("ijepa"), first_batch("ijepa")
    positions = sincos_positions(4, 8, method.mask_token)
    terms = []
    for image, context, targets in zip(batch.views[0], *method.masks(view_keys(batch.keys, 0), 4), strict=True):
        s_y = method.teacher["backbone"].tokens(image[None], None)[1][0]
        s_y = (s_y - s_y.mean(dim=1, keepdim=True)) / (s_y.var(dim=1, correction=0, keepdim=True) + 1e-5).sqrt()
        s_x = method.backbone.tokens(image[None], None, visible=torch.from_numpy(context)[None])[1][0]
        for block in targets:
            tokens = torch.cat([method.mask_token[0] + positions[block], method.embed(s_x) + positions[context]])
            errors = (method.head(method.predictor(tokens[None]))[0, : len(block)] - s_y[block]).abs()
            terms.append(torch.where(errors < 1, errors**2 / 2, errors - 0.5).mean())
    leaves = (method.mask_token, method.backbone.patch_embed.proj.weight)
    assert_same(1e3 * method.loss(method(batch), LATE), 1e3 * sum(terms) / len(terms), *leaves)


@pytest.mark.parametrize("grid", [3, 4, 7, 16])
def test_ijepas_targets_are_blocks_outside_of_the_context(grid):
    method = method_of("ijepa")
    contexts, targets = method.masks(KEYS, grid)
    assert set(contexts.flat) == set(range(grid**2))
    assert all(set(axis.flat) == set(range(grid)) for axis in np.divmod(targets, grid))
    for context, of_image in zip(contexts[:40], targets, strict=False):
        assert len(set(context)) == len(context) and not set(context) & set(of_image.flat)
        for block in of_image:
            height, width = (np.ptp(axis) + 1 for axis in np.divmod(block, grid))
            assert (height - 1) * width < len(set(block)) == len(block) <= height * width
    for alone, in_a_batch in zip(method.masks(KEYS[5:6], grid), (contexts, targets), strict=True):
        assert (alone == in_a_batch[5:6]).all()


def test_ijepas_teacher_moves_with_a_linear_momentum():
    method = with_another_teacher("ijepa", "loss.momentum=0.5", "loss.final_momentum=1.0")
    student, teacher = method.backbone.norm.weight, method.teacher["backbone"].norm.weight
    expected = 0.85 * teacher + 0.15 * student
    with torch.no_grad():
        method.after_step({}, LATE)
    torch.testing.assert_close(teacher, expected)


def test_ijepa_refuses_settings_that_cannot_work():
    assert "can leave no context" in refused("loss=ijepa", "loss.target_blocks=3")
    assert "Choose a multiple of 4" in refused("loss=ijepa", "loss.predictor_heads=3")
