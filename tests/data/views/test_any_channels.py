"""Crops and augmentation of deep and multi-band images, against torchvision and plain formulas."""

import dataclasses

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as TF

from sslrun.data.config import DataConfig
from sslrun.data.images.pixel_format import PixelFormat
from sslrun.data.in_memory import CachedSource, cached_if_small
from sslrun.data.loading.loader import Loader
from sslrun.data.sampler import samples_at
from sslrun.data.views.augment import Augmenter, blur_radius
from sslrun.data.views.config import ViewsConfig
from sslrun.data.views.crops import Cropper
from sslrun.data.views.parameters import draw, draw_channels
from sslrun.runtime.precision import Precision
from sslrun.seeding import derive
from tests.support.bands import HeldSource

CPU = torch.device("cpu")
FIVE = PixelFormat(5, (4, 0, 2, 1), low=(0, 10, 20, 30), high=(65535, 60000, 50000, 40000), rgb_bands=(2, 1, 0))
DATA = DataConfig(size=8, mean=[0.1, 0.2, 0.3, 0.4], std=[0.5, 0.4, 0.3, 0.2], **FIVE.keys())


def noise(count, height=20, width=27, bands=5):
    return np.random.default_rng(0).integers(0, 65536, (count, height, width, bands), np.uint16)


def first(count):
    return samples_at(np.arange(count), 0, 0)


def test_a_format_round_trips_and_knows_its_colours():
    assert PixelFormat.of(DATA) == PixelFormat.of(FIVE.keys()) == FIVE
    assert FIVE.rgb_channels == (2, 3, 1)
    assert PixelFormat.of(DataConfig()) is PixelFormat.of({"channels": "rgb"}) is PixelFormat.of({}) is None


@pytest.mark.parametrize("region", [None, 12])
def test_crops_equal_torchvisions_of_the_scaled_bands(region):
    arrays = noise(6)
    source = HeldSource(arrays)
    pixel_format = dataclasses.replace(FIVE, region=region)
    crops = Cropper(source, 8, ViewsConfig(local_count=1), replace=False, pixel_format=pixel_format)(first(6))
    scaled = (arrays[..., list(FIVE.channels)] - np.array(FIVE.low)) / np.subtract(FIVE.high, FIVE.low)
    boxes = np.rint(crops.boxes * [20, 27, 20, 27]).astype(int)
    for row, image in enumerate(torch.from_numpy(scaled).permute(0, 3, 1, 2)):
        for view, box in zip(crops.views, boxes[row].tolist(), strict=True):
            expected = TF.resized_crop(image, *box, [view.shape[1]] * 2).permute(1, 2, 0)
            torch.testing.assert_close(view[row], expected.float())
    read = np.array([picture.boxes for picture in source.pictures])
    assert read.shape == (6, 1, 4) and read[..., 2:].max() <= (region or 27)


def test_one_level_of_sixteen_bits_reaches_the_network_under_autocast():
    arrays = np.stack([np.full((8, 8, 1), level, np.uint16) for level in (60000, 60001)])
    data = DataConfig(size=8, channels="all", band_count=1, low=[0], high=[65535], mean=[60000 / 65535], std=[1e-4])
    precision = Precision("bf16", CPU)
    with precision.autocast():
        (batch,) = Loader(HeldSource(arrays), data, ViewsConfig(), precision, 0).centered([first(2)], [0])
    assert batch.views[0].bfloat16().mean(dim=(1, 2, 3)).tolist() == pytest.approx([0, 1e4 / 65535], abs=0.005)


def test_an_image_that_is_scaled_by_itself_may_have_any_gain_and_offset():
    image = noise(1)[0] // 100
    image[3, 3] = 2000
    source = HeldSource([image, 7 * image + np.array([0, 100, 200, 300, 400], np.uint16)])
    own = PixelFormat(5, tuple(range(5)), scaling="image")
    darker, brighter = map(own.read, source.pictures)
    np.testing.assert_allclose(darker, brighter, atol=1e-5)
    assert np.median(darker) == pytest.approx(0.5, abs=0.05)


def test_a_file_with_other_bands_is_unreadable_but_grey_is_rgb():
    source = HeldSource([noise(1)[0], noise(1, bands=4)[0], noise(1, bands=1)[0]])
    skipped = Cropper(source, 8, None, replace=False, pixel_format=FIVE)(first(3)).skipped
    assert skipped == {n: f"it has {own}, and the data set has 5 bands" for n, own in ((1, "4 bands"), (2, "1 band"))}
    rgb = PixelFormat(3, (0, 1, 2), (0,) * 3, (65535,) * 3).read(source.open(2))
    np.testing.assert_allclose(rgb, noise(1, bands=1)[0].repeat(3, axis=2) / 65535, atol=1e-6)


def test_the_cache_and_the_workers_change_nothing():
    source = HeldSource([*noise(9), noise(1, bands=2)[0]])
    cached = cached_if_small(source, 2**20, 8, pixel_format=FIVE)
    assert isinstance(cached, CachedSource) and list(cached.unreadable) == [9]
    assert cached_if_small(source, noise(9).nbytes, 8, pixel_format=FIVE) is source
    plan = [samples_at(indices, 0, 0) for indices in np.split(np.arange(10), 5)]

    def views(source, workers):
        loader = Loader(source, DATA, ViewsConfig(), Precision("fp32", CPU), workers)
        batches = [*loader.augmented(plan, range(5), replace=True), *loader.centered(plan, range(5))]
        return [batch.views for batch in batches]

    torch.testing.assert_close(views(cached, 1), views(source, 0), rtol=0, atol=0)


def test_a_batch_equals_the_formula_for_each_sample():
    views = ViewsConfig(blur_p=[0.5], solarize_p=[1.0], channel_drop_p=0.3)
    keys = derive(np.arange(40))
    crops = torch.rand(40, 8, 8, 4, generator=torch.Generator().manual_seed(0))
    augmenter = Augmenter(DATA, views, CPU, torch.float64)
    batch = augmenter(crops, 1, keys)
    assert batch.is_contiguous(memory_format=torch.channels_last)
    draws = draw(views, 1, keys)
    factors = torch.from_numpy(draw_channels(views, 1, keys, draws, 4))[..., None, None]
    for row, image in enumerate(crops.double().permute(0, 3, 1, 2)):
        brightness, contrast, kept = factors[:, row]
        image = image * brightness
        mean = image.mean(dim=(1, 2), keepdim=True)
        image = mean + contrast * (image - mean)
        if draws.flip[row]:
            image = TF.horizontal_flip(image)
        if draws.sigma[row]:
            image = TF.gaussian_blur(image, [2 * blur_radius(views, 8) + 1] * 2, [draws.sigma[row]] * 2)
        torch.testing.assert_close(batch[row], TF.normalize(image, DATA.mean, DATA.std) * kept)
        torch.testing.assert_close(batch[row], augmenter(crops[row : row + 1], 1, keys[row : row + 1])[0])
    torch.testing.assert_close(
        augmenter.pictures(augmenter.normalize(crops)).float(), crops.permute(0, 3, 1, 2)[:, [2, 3, 1]]
    )


def test_the_draws_follow_their_keys():
    keys = derive(np.arange(4000))

    def drawn(channels, **settings):
        views = ViewsConfig(**settings)
        return draw_channels(views, 0, keys, draw(views, 0, keys), channels)

    brightness, contrast, kept = drawn(13, jitter_p=1, brightness=0, contrast=0.5, channel_jitter=0.2)
    assert (brightness.min(), brightness.max()) == pytest.approx((0.8, 1.2), abs=0.01)
    assert (contrast.min(), contrast.max()) == pytest.approx((0.5 * 0.8, 1.5 * 1.2), abs=0.03)
    assert kept.mean() == pytest.approx(0.9, abs=0.01)
    assert (drawn(13, jitter_p=0) == 1).all()
    assert (drawn(3, jitter_p=1, channel_drop_p=1)[2].sum(axis=1) == 1).all()
