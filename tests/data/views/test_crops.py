import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as TF
from PIL import Image
from scipy import stats
from torchvision.transforms import RandomResizedCrop

from sslrun.data.config import DataConfig
from sslrun.data.images.decode import ImageFile
from sslrun.data.in_memory import cached_if_small
from sslrun.data.sampler import samples_at
from sslrun.data.splits import open_splits
from sslrun.data.views.config import ViewsConfig
from sslrun.data.views.crops import Box, Cropper, center_box, random_boxes, resized_crop
from sslrun.errors import UserError
from sslrun.seeding import derive
from tests.support.images import write_image

RATIO = [3 / 4, 4 / 3]


@pytest.mark.parametrize(("shape", "scale"), [((375, 500), [0.08, 1]), ((32, 32), [0.3, 1]), ((40, 300), [0.1, 1])])
def test_boxes_are_distributed_like_torchvisions(shape, scale):
    torch.manual_seed(0)
    theirs = np.array([RandomResizedCrop.get_params(torch.empty(1, *shape), scale, RATIO) for _ in range(3000)])
    ours = random_boxes(np.tile(shape, (3000, 1)), derive(np.arange(3000)), scale, RATIO)
    assert min(stats.ks_2samp(ours[:, column], theirs[:, column]).pvalue for column in range(4)) > 0.001


def test_boxes_lie_inside_any_image():
    shapes = np.random.default_rng(0).choice([1, 2, 3, 17, 5000], (2000, 2))
    boxes = random_boxes(shapes, derive(np.arange(2000)), [0.05, 1], RATIO)
    assert (boxes[:, :2] >= 0).all() and (boxes[:, 2:] >= 1).all() and (boxes[:, :2] + boxes[:, 2:] <= shapes).all()


@pytest.mark.parametrize("box", [Box(3, 5, 90, 110), Box(50, 0, 9, 7), Box(0, 0, 32, 100), Box(99, 119, 1, 1)])
def test_a_crop_is_torchvisions_and_pillows(box):
    pixels = np.random.default_rng(0).integers(0, 256, (100, 120, 3), np.uint8)
    ours = resized_crop(pixels, box, 32).astype(int)
    theirs = TF.resized_crop(torch.from_numpy(pixels).permute(2, 0, 1), *box, [32, 32], antialias=True)
    assert np.array_equal(ours, theirs.permute(1, 2, 0))
    assert np.abs(ours - np.array(TF.resized_crop(Image.fromarray(pixels), *box, [32, 32]))).max() <= 1


def test_the_centre_crop():
    assert center_box((256, 512), 224) == Box(16, 144, 224, 224)
    assert center_box((32, 40), 32) == Box(0, 4, 32, 32)


@pytest.fixture
def photos(tmp_path):
    for index, side in enumerate([20, 70, 133, 301, 640, 97]):
        write_image(tmp_path / f"{index}.jpg", side, side * 5 // 4, seed=index)
    return open_splits(DataConfig("folder", str(tmp_path))).train


def crops_of(source, indices, replace=True, epoch=0):
    views = ViewsConfig(local_count=1, local_size=8)
    return Cropper(source, 16, views, replace)(samples_at(np.array(indices), seed=0, epoch=epoch))


def test_the_cache_changes_no_pixel(photos):
    cached = cached_if_small(photos, 2**30, smallest_view=16)
    assert cached.in_memory and cached_if_small(photos, 2**20, smallest_view=16) is photos
    for epoch in range(10):
        for ours, theirs in zip(*(crops_of(s, range(6), epoch=epoch).views for s in (cached, photos)), strict=True):
            assert torch.equal(ours, theirs)


def test_large_jpegs_are_decoded_small_without_visible_change(photos, monkeypatch):
    reductions, pixels = [], ImageFile.pixels
    monkeypatch.setattr(ImageFile, "pixels", lambda self, r: (reductions.append(r), pixels(self, r))[1])
    reduced = crops_of(photos, [0, 4]).views
    assert reductions == [1, 8]
    monkeypatch.setattr("sslrun.data.views.crops._reduction", lambda *_: 1)
    for small, full in zip(reduced, crops_of(photos, [0, 4]).views, strict=True):
        assert (small.float() - full.float()).abs().mean() < 2


@pytest.mark.parametrize("keep_bytes", [0, 700])
def test_an_unreadable_image_is_replaced_by_its_key_alone_or_left_out(photos, tmp_path, keep_bytes):
    clean = crops_of(photos, [1, 3, 5])
    (tmp_path / "3.jpg").write_bytes((tmp_path / "3.jpg").read_bytes()[:keep_bytes])
    replaced, alone = crops_of(photos, [1, 3, 5]), crops_of(photos, [3])
    assert list(replaced.skipped) == [3] and replaced.samples.indices[1] != 3
    assert torch.equal(replaced.views[0][::2], clean.views[0][::2])
    assert torch.equal(replaced.views[0][1], alone.views[0][0])
    left_out = crops_of(photos, [1, 3, 5], replace=False)
    assert left_out.samples.indices.tolist() == [1, 5] and torch.equal(left_out.views[2], clean.views[2][::2])


def test_vanished_data_is_an_error(photos, tmp_path):
    for path in tmp_path.glob("*.jpg"):
        path.unlink()
    with pytest.raises(UserError, match="Is the data still there"):
        crops_of(photos, [0, 1])


@pytest.mark.parametrize("side", [24, 90])
def test_bicubic_views_equal_pillows(side, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    for name in "ab":
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
    source = open_splits(DataConfig(name="folder", path=str(tmp_path))).train
    views = ViewsConfig(global_count=1, global_scale=[1, 1], ratio=[1, 1], interpolation="bicubic")
    crops = Cropper(source, 32, views, replace=False)(samples_at(np.arange(2), 0, 0))
    theirs = np.array(Image.fromarray(pixels).resize((32, 32), Image.Resampling.BICUBIC), int)
    assert np.abs(crops.views[0].numpy() - theirs).max() <= 2


def test_a_bicubic_crop_of_floats_stays_within_their_range():
    edge = np.repeat([0.0, 1.0], 32).reshape(8, 8, 1).astype(np.float32)
    crop = resized_crop(edge, Box(0, 0, 8, 8), 20, "bicubic")
    assert (crop.min(), crop.max()) == (0, 1)
