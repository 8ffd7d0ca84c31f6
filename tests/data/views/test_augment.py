"""Given the same parameters, each operation is torchvision's."""

import colorsys
import dataclasses

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as TF

from sslrun.data.config import DataConfig
from sslrun.data.views import augment, color
from sslrun.data.views.augment import Augmenter, blur_radius, draw
from sslrun.data.views.config import ViewsConfig
from sslrun.seeding import derive
from tests.support.images import texture

VIEWS = ViewsConfig(brightness=0.8, contrast=0.8, saturation=0.8, hue=0.5, blur_p=[0.5], solarize_p=[0.3])
JITTER = [TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue]


def crops_of(count, side=16):
    crops = np.stack([texture(side, side, seed) for seed in range(count)])
    # Greys, primaries and ties between channels are where a hue formula breaks.
    crops[:, 0, :8] = [
        [0, 0, 0],
        [255, 255, 255],
        [9, 9, 9],
        [255, 0, 0],
        [0, 255, 255],
        [7, 7, 200],
        [90, 5, 90],
        [1, 0, 0],
    ]
    return torch.from_numpy(crops)


def with_torchvision(crop, draws, row):
    image = crop.permute(2, 0, 1).double() / 255
    image = TF.horizontal_flip(image) if draws.flip[row] else image
    for operation in draws.order[row] if draws.jitter[row] else ():
        image = JITTER[operation](image, float(draws.amounts[row, operation]))
    image = TF.rgb_to_grayscale(image, 3) if draws.grayscale[row] else image
    if draws.sigma[row]:
        image = TF.gaussian_blur(image, 2 * blur_radius(VIEWS, image.shape[-1]) + 1, float(draws.sigma[row]))
    image = TF.solarize(image, 0.5) if draws.solarize[row] else image
    return TF.normalize(image, DataConfig().mean, DataConfig().std)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-5), (torch.float64, 2e-5)])
@pytest.mark.parametrize("side", [8, 24])
def test_the_whole_chain_in_every_order(dtype, tolerance, side):
    """torchvision shifts hue in fp32, whatever it is given."""
    crops, draws = crops_of(200, side), draw(VIEWS, 0, derive(np.arange(200)))
    assert len({tuple(order) for order in draws.order[draws.jitter]}) == 24
    views = Augmenter(DataConfig(), VIEWS, torch.device("cpu"), dtype).apply(crops, draws)
    expected = torch.stack([with_torchvision(crop, draws, row) for row, crop in enumerate(crops)])
    torch.testing.assert_close(views.double(), expected, atol=tolerance, rtol=0)
    assert views.dtype == dtype and views.is_contiguous(memory_format=torch.channels_last)


def test_hue_is_a_shift_in_hsv():
    images = crops_of(9).permute(0, 3, 1, 2).double() / 255
    turns = torch.linspace(-0.5, 0.5, 9, dtype=torch.float64)
    shifted = images.clone()
    color.shift_hue_(shifted, turns)
    for image, result, turn in zip(images, shifted, turns.tolist(), strict=True):
        pixels = [colorsys.rgb_to_hsv(*pixel) for pixel in image.flatten(1).T.tolist()]
        expected = [colorsys.hsv_to_rgb((hue + turn) % 1, saturation, value) for hue, saturation, value in pixels]
        np.testing.assert_allclose(result.flatten(1).T, expected, atol=1e-12)


def test_a_sample_does_not_depend_on_its_batch_or_chunk(monkeypatch):
    crops, keys = crops_of(20), derive(np.arange(20))
    augmenter = Augmenter(DataConfig(), VIEWS, torch.device("cpu"), torch.float64)
    together = augmenter(crops, 1, keys)
    singly = torch.cat([augmenter(crops[row : row + 1], 1, keys[row : row + 1]) for row in range(20)])
    monkeypatch.setitem(augment._CHUNK_PIXELS, "cpu", 700)
    for other in (singly, augmenter(crops, 1, keys)):
        torch.testing.assert_close(other, together, atol=1e-13, rtol=0)


def test_draws_follow_the_config_and_the_view():
    views = dataclasses.replace(VIEWS, brightness=1.5, hue=0.1, blur_p=[1.0, 0.1, 0.5], solarize_p=[0.0, 0.2, 0.0])
    keys = derive(np.arange(20_000))
    draws = [draw(views, view, keys) for view in range(4)]
    assert [(d.sigma > 0).mean() for d in draws] == pytest.approx([1, 0.1, 0.5, 0.5], abs=0.015)
    assert [d.solarize.mean() for d in draws] == pytest.approx([0, 0.2, 0, 0], abs=0.015)
    first = draws[0]
    assert [first.flip.mean(), first.jitter.mean(), first.grayscale.mean()] == pytest.approx([0.5, 0.8, 0.2], abs=0.015)
    assert first.amounts.min(axis=0) == pytest.approx([0, 0.2, 0.2, -0.1], abs=0.002)
    assert first.amounts.max(axis=0) == pytest.approx([2.5, 1.8, 1.8, 0.1], abs=0.002)
    assert (first.sigma.min(), first.sigma.max()) == pytest.approx((0.1, 2), abs=0.002)
    assert (first.flip == draws[1].flip).mean() == pytest.approx(0.5, abs=0.015)


def test_normalize_is_torchvisions_and_restore_undoes_it():
    augmenter, crops = Augmenter(DataConfig(), VIEWS, torch.device("cpu"), torch.float32), crops_of(3)
    plain = crops.permute(0, 3, 1, 2) / 255
    torch.testing.assert_close(augmenter.normalize(crops), TF.normalize(plain, DataConfig().mean, DataConfig().std))
    torch.testing.assert_close(augmenter.restore(augmenter.normalize(crops)), plain)


def test_flips_and_quarter_turns_give_the_eight_orientations_equally_often():
    views = ViewsConfig(vertical_flip_p=0.5, quarter_turn_p=0.5, jitter_p=0, grayscale_p=0)
    augmenter = Augmenter(DataConfig(), views, torch.device("cpu"), torch.float64)
    crop = torch.from_numpy(texture(6, 6, 0))
    crops = crop.repeat(1600, 1, 1, 1)
    shown = augmenter.restore(augmenter(crops, 0, derive(np.arange(1600))))
    image = crop.permute(2, 0, 1).double() / 255
    orientations = [side.rot90(turns, (1, 2)) for side in (image, TF.horizontal_flip(image)) for turns in range(4)]
    counts = [int(((shown - orientation).abs().amax(dim=(1, 2, 3)) < 1e-9).sum()) for orientation in orientations]
    assert sum(counts) == 1600 and min(counts) > 150
    assert (crops == crop).all()
