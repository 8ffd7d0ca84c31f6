"""What is found in a data set, and which keys override it."""

import numpy as np
import pytest

from sslrun.data.bands.settle import settle_bands
from sslrun.data.bands.survey import Kind, kind_of
from sslrun.data.config import DataConfig
from sslrun.data.images.pixel_format import OVERSHOOT, PixelFormat
from sslrun.data.source import GREY, RGB, Bands
from sslrun.data.sources.arrays import ArraySource
from sslrun.data.sources.dataset import DatasetSource
from sslrun.errors import UserError
from tests.support.bands import LEVELS, SPREADS, HeldSource, tile

IMAGENET = DataConfig()


def tiles(count=40, **options):
    random = np.random.default_rng(0)
    return np.stack([tile(random, **options) for _ in range(count)])


def settled(arrays, has_rgb_weights=False, val=None, stored=None, declared=None, **keys):
    source = HeldSource(arrays, declared)
    return settle_bands(DataConfig(**keys), source, val and HeldSource(val), has_rgb_weights, stored).data


def in_file_units(data):
    """Return the mean and the deviation."""
    width = np.subtract(data.high, data.low)
    return data.low + width * data.mean, width * data.std


def test_the_estimates_are_numpys():
    arrays = tiles()
    data = settled(arrays)
    assert (data.channels, data.band_count, data.nodata) == ("all", 13, None)
    mean, std = in_file_units(data)
    assert np.abs((mean - arrays.mean(axis=(0, 1, 2))) / SPREADS).max() < 0.05
    np.testing.assert_allclose(std, arrays.std(axis=(0, 1, 2)), rtol=0.03)
    ends = np.quantile(arrays, [0.001, 0.999], axis=(0, 1, 2))
    assert (np.abs([data.low, data.high] - ends) <= np.maximum(0.4 * SPREADS, 1)).all()


def hot_pixels(arrays):
    arrays[:, [3, 9, 12], [4, 9, 1]] = 60000 + np.arange(3)[:, None]


def damaged_image(arrays):
    arrays[7] = np.random.default_rng(1).integers(0, 65535, arrays[7].shape)


def border(value):
    def paint(arrays):
        arrays[::2, :6] = value

    return paint


def border_of_one_band(arrays):
    arrays[:, :6, :, 4] = -9999


def border_and_hot_pixels(arrays):
    border(-9999)(arrays)
    hot_pixels(arrays)


@pytest.mark.parametrize(
    ("spoil", "dtype", "declared"),
    [
        (hot_pixels, np.uint16, None),
        (damaged_image, np.uint16, None),
        (border(65535), np.uint16, None),
        (border(0), np.uint16, None),
        (border(500), np.uint16, 500),
        (border(-9999), np.int16, None),
        (border_of_one_band, np.int16, None),
        (border_and_hot_pixels, np.float32, None),
        (border(np.nan), np.float32, None),
        (border(np.inf), np.float32, None),
        (border(np.finfo(np.float32).min), np.float32, None),
    ],
)
def test_faults_do_not_move_the_estimates(spoil, dtype, declared):
    arrays = tiles().astype(dtype)
    clean_mean, clean_std = in_file_units(settled(arrays))
    spoil(arrays)
    data = settled(arrays, declared=declared)
    mean, std = in_file_units(data)
    assert np.abs((mean - clean_mean) / clean_std).max() < 0.1
    np.testing.assert_allclose(std, clean_std, rtol=0.1)
    scaled = np.stack([PixelFormat.of(data).read(picture) for picture in HeldSource(arrays, declared).pictures])
    assert scaled.min() >= -OVERSHOOT and scaled.max() <= 1 + OVERSHOOT


def test_a_small_bright_cell_in_every_image_is_not_cut_off():
    random = np.random.default_rng(0)
    arrays = random.normal(100, 3, (30, 128, 128, 1)).astype(np.uint16)
    arrays[:, 50:53, 50:53] = random.integers(3000, 4000, (30, 1, 1, 1))
    data = settled(arrays)
    assert data.nodata is None and data.low[0] + (1 + OVERSHOOT) * (data.high[0] - data.low[0]) > 3800


@pytest.mark.parametrize("value", [0, 7, -1e-9, np.nan])
def test_a_constant_or_empty_band_gives_finite_values(value):
    arrays = tiles(8).astype(np.float32)
    arrays[..., 2] = value
    data = settled(arrays)
    assert data.high[2] > data.low[2] and data.std[2] > 0 and np.isfinite(data.mean).all()


@pytest.mark.parametrize(
    ("dtype", "offset", "level"), [(np.float32, 0, 1e-12), (np.float64, 1e9, 1), (np.int32, 2**30, 1)]
)
def test_any_scale_and_offset_keeps_its_levels(dtype, offset, level):
    levels = np.random.default_rng(0).integers(0, 50, (8, 16, 16, 2))
    arrays = (offset + level * levels).astype(dtype)
    scaled = PixelFormat.of(settled(arrays)).read(HeldSource(arrays).open(0))
    np.testing.assert_allclose(scaled, levels[0] / 49, atol=1e-4)


def test_keys_override_each_estimate():
    arrays = tiles()
    estimated = settled(arrays)
    data = settled(arrays, low=[0], high=[10000])
    assert (data.low, data.high) == ([0] * 13, [10000] * 13)
    np.testing.assert_allclose(in_file_units(data), in_file_units(estimated), rtol=0.01)
    data = settled(arrays, mean=[0.25], low=[-1.0 * band for band in range(13)])
    assert data.mean == [0.25] * 13 and data.high == estimated.high and data.low[5] == -5
    data = settled(arrays, channels=[12, 9], std=[1, 2])
    assert data.std == [1, 2]
    np.testing.assert_allclose(in_file_units(data)[0], LEVELS[[12, 9]], rtol=0.02)
    assert settled(tiles(bands=3), estimate_normalization=False).mean == IMAGENET.mean != settled(tiles(bands=3)).mean


def test_rgb_weights_keep_their_normalisation_on_their_bands():
    arrays = tiles()
    estimated = settled(arrays)
    data = settled(arrays, has_rgb_weights=True, rgb_bands=[3, 2, 1])
    assert data.mean == [estimated.mean[0], *IMAGENET.mean[::-1], *estimated.mean[4:]]
    assert settled(arrays, has_rgb_weights=True).std == estimated.std
    assert settled(arrays[..., :1], has_rgb_weights=True).mean == [pytest.approx(np.mean(IMAGENET.mean))]
    data = settled((arrays[..., :4] // 16).astype(np.uint8), has_rgb_weights=True, rgb_bands=[0, 1, 2])
    assert data.high[:3] == [255] * 3 and data.high[3] < 200


@pytest.mark.parametrize(
    "keys", [{}, {"channels": [1, 2, 3], "rgb_bands": [3, 2, 1]}, {"channels": "rgb", "rgb_bands": [3, 2, 1]}]
)
@pytest.mark.parametrize("has_rgb_weights", [False, True])
def test_other_images_change_neither_settled_nor_stored_keys(keys, has_rgb_weights):
    first = settled(tiles(), has_rgb_weights, **keys)
    brighter = 2 * tiles()
    assert settled(brighter, has_rgb_weights, **keys).high != first.high
    assert settled(brighter, has_rgb_weights, stored=vars(first), **keys) == first
    assert settled(brighter, has_rgb_weights, **vars(first)) == first


def test_ordinary_images_stay_rgb_unless_a_key_asks_for_more():
    source = ArraySource("", np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8), np.zeros(4), [])
    for keys in ({}, {"channels": "rgb"}, {"rgb_bands": [0, 1, 2]}):
        assert settle_bands(DataConfig(**keys), source, None, False) == (DataConfig(channels="rgb"), [])
    assert settle_bands(DataConfig(scaling="image"), source, None, False).data.channels == "all"
    with pytest.raises(UserError, match="list of 3 numbers"):
        settle_bands(DataConfig(mean=[0.5]), source, None, False)


def test_the_kind_is_that_of_most_files():
    grey16, rgb16, thirteen = (Bands(count, np.dtype(np.uint16), False) for count in (1, 3, 13))
    assert kind_of([GREY] * 9 + [RGB]) == Kind(3, ordinary=True)
    assert kind_of([grey16] * 6 + [RGB] * 2) == Kind(3, ordinary=True)
    assert kind_of([grey16._replace(takes_window=True)] * 6 + [RGB] * 2) == Kind(3, ordinary=False)
    assert kind_of([grey16] * 30 + [GREY]) == Kind(1, ordinary=False)
    assert kind_of([grey16] * 9 + [rgb16]) == Kind(3, ordinary=False)
    assert kind_of([thirteen] * 5 + [RGB] * 3) == Kind(13, ordinary=False)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"channels": [13]}, "names band 13, and the images have 13 bands"),
        ({"rgb_bands": [1, 2, 20]}, "data.rgb_bands names band 20"),
        ({"channels": [0, 1], "rgb_bands": [3, 2, 1]}, "not in data.channels"),
        ({"mean": [0.1, 0.2, 0.3]}, "data.mean has 3 values, and the network gets 13 bands"),
        ({"high": [1, 2]}, "data.high has 2 values"),
        ({"low": [5000]}, "data.low must be below data.high"),
        ({"band_count": 12}, "it has 13 bands, and the data set has 12 bands"),
        ({"val": list(tiles(4, bands=4))}, "data.val_path: .* it has 4 bands, and the data set has 13 bands"),
    ],
)
def test_keys_that_do_not_fit_the_images_are_refused(keys, complaint):
    with pytest.raises(UserError, match=complaint):
        settled(tiles(4), **keys)


def test_a_bright_patch_of_one_value_is_not_taken_for_missing_data():
    arrays = tiles(bands=1)
    arrays[:, :4, :4] = 40000
    data = settled(arrays)
    assert (data.nodata, data.high) == (None, [40000])


def test_depths_that_one_range_cannot_serve_get_a_warning():
    deep = list(tiles(8, bands=3))
    shallow = [(values // 16).astype(np.uint8) for values in deep]

    def warnings(arrays, **keys):
        return " ".join(settle_bands(DataConfig(**keys), HeldSource(arrays), None, False).warnings)

    assert "data.scaling=image" in warnings(deep + shallow[:1])
    assert "data.high=255" in warnings(shallow, low=[0], high=[10000])
    assert not warnings(deep) and not warnings(shallow) and not warnings(deep + shallow, scaling="image")


def test_an_undeclared_border_does_not_move_an_images_own_range():
    arrays = tiles(8, side=32).astype(np.int16)
    inner = HeldSource(arrays[:, 6:].copy()).open(0)
    border(-9999)(arrays)
    data = settled(arrays, scaling="image")
    pixel_format = PixelFormat.of(data)
    np.testing.assert_allclose(pixel_format.read(HeldSource(arrays).open(0))[6:], pixel_format.read(inner), atol=1e-6)
    assert settled(tiles(8), stored=vars(data), scaling="image") == data


def test_naming_the_colours_among_four_eight_bit_channels_keeps_the_fourth():
    source = DatasetSource((tiles(4, bands=4) // 16).astype(np.uint8), "dataset")
    assert settle_bands(DataConfig(), source, None, False).data.channels == "rgb"
    assert len(settle_bands(DataConfig(rgb_bands=[0, 1, 2]), source, None, False).data.mean) == 4


def test_four_deep_bands_are_not_reduced_to_rgb_in_silence():
    source = DatasetSource(tiles(4, bands=4), "dataset")
    assert "reduced to 8-bit RGB" in settle_bands(DataConfig(channels="rgb"), source, None, False).warnings[0]
