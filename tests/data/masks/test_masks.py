import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from sslrun.data.config import DataConfig
from sslrun.data.loading.mask_survey import open_masks
from sslrun.data.loading.whole_images import Sizing, batches_by_shape, load_whole
from sslrun.data.masks.pairs import Pair
from sslrun.data.splits import open_splits
from sslrun.errors import UserError
from tests.support.masks import COLOURS, scene, write_scenes
from tests.support.tars import write_tar

KEYS = {"path": "train/images", "val_path": "val/images", "masks": "train/masks", "val_masks": "val/masks"}


@pytest.fixture(autouse=True)
def _scenes(_in_a_scratch_folder):
    write_scenes(".", train=4, val=2)


def opened(ignore_index=255, most=100, **keys):
    data = DataConfig(**{"name": "folder", "size": 16, "workers": 0, **KEYS, **keys})
    return open_masks(open_splits(data), data, ignore_index, most, None, seed=0)


def loaded(images):
    return [batch.masks[0] for batch in load_whole(images, Sizing(16, 1), [[0], [1]], workers=0)]


def rewrite(change, pattern="*/masks/*.png", **options):
    for path in Path().glob(pattern):
        change(np.array(Image.open(path))).save(path, **options)


def with_palette(mask, colours=COLOURS[::-1]):
    image = Image.fromarray(mask)
    image.putpalette(np.pad(colours, ((0, 253), (0, 0)), constant_values=9).tobytes())
    return image


def in_colour(mask):
    """The colours' values rise as the indices do."""
    return Image.fromarray(np.where(mask[..., None] == 255, 255, COLOURS[::-1][mask % 3]).astype(np.uint8))


def transparent_background(mask):
    pixels = np.array(in_colour(mask).convert("RGBA"))
    pixels[mask == 0] = (250, 3, 7, 0)
    return Image.fromarray(pixels)


@pytest.mark.parametrize(
    "change",
    [
        with_palette,
        in_colour,
        transparent_background,
        lambda mask: Image.fromarray(mask).convert("RGB"),
        lambda mask: Image.fromarray(mask).convert("LA"),
        lambda mask: Image.fromarray(np.where(mask == 2, 700, mask.astype(np.uint16))),
    ],
)
def test_every_kind_of_mask_reads_like_indices(change):
    expected = [np.array(Image.open(path)).clip(max=3) for path in sorted(Path("val/masks").iterdir())]
    rewrite(change)
    for found, wanted in zip(loaded(opened().val), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_a_photograph_and_its_mask_are_turned_upright():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    expected = loaded(opened().val)[0]
    rewrite(lambda stored: Image.fromarray(np.rot90(stored)), "val/*/000.png", exif=exif)
    np.testing.assert_array_equal(loaded(opened().val)[0], expected)


@pytest.mark.parametrize("mode", ["L", "1"])
def test_black_and_white_masks_are_read_or_get_the_cure(mode):
    rewrite(lambda mask: Image.fromarray(mask == 1).convert(mode))
    if mode == "L":
        with pytest.raises(UserError, match=r"only the value 0.*\n.*eval.ignore_index=null"):
            opened()
    assert len(opened(ignore_index=None).val.classes) == 2


def test_doubtful_masks_get_a_warning():
    assert opened().warnings == []
    rewrite(with_palette)
    rewrite(lambda mask: with_palette(mask, COLOURS), "val/masks/001.png")
    assert "'val/masks/001.png'. A palette mask is read by its indices" in opened().warnings[0]
    rewrite(in_colour)
    assert "White in the colour masks is ignored" in opened().warnings[0]


def test_a_listed_class_that_does_not_count_gets_a_warning():
    Path("classes.txt").write_text("0 sky\n1 tree\n2 car\n255 road\n")
    assert "'road' of data.mask_classes has the value 255" in opened(mask_classes="classes.txt").warnings[0]
    assert opened(None, mask_classes="classes.txt").warnings == []


def test_smoothed_edges_are_refused_and_many_classes_are_not():
    def in_squares(mask):
        rows, columns = np.indices(mask.shape)
        return Image.fromarray((rows // 2 % 8 * 8 + columns // 2 % 8).astype(np.uint8))

    rewrite(in_squares)
    assert len(opened().train.classes) == 64
    rewrite(lambda mask: Image.fromarray(mask > 27).convert("L").rotate(17, Image.Resampling.BICUBIC))
    with pytest.raises(UserError, match="without smoothed edges"):
        opened()


def with_value(value):
    return lambda mask: Image.fromarray(np.where(mask == 2, value, mask).astype(np.uint8))


def stray_colour():
    rewrite(in_colour)
    rewrite(lambda pixels: Image.fromarray(np.where(pixels == 200, 201, pixels)), "val/masks/001.png")


FAULTS = {
    r"no mask for 1 of the 4 images:\n  'train/images/002.png' needs 'train/masks/002.png'": lambda: Path(
        "train/masks/002.png"
    ).unlink(),
    r"no mask for 2 of the 2 images(.|\n)*named like '000_gt.png'": lambda: [
        path.rename(path.with_stem(f"{path.stem}_gt")) for path in sorted(Path("val/masks").iterdir())
    ],
    r"'val/masks/001.png' has 24 x 31 pixels, and its image 'val/images/001.png' has 24 x 32": lambda: rewrite(
        lambda mask: Image.fromarray(mask[1:]), "val/masks/001.png"
    ),
    r"'val/masks/001.png' has the unknown value 77": lambda: rewrite(with_value(77), "val/masks/001.png"),
    r"'val/masks/001.png' has the unknown value \(40, 40, 201\)": stray_colour,
    r"'train/masks/001.png' is unreadable: the file is empty": lambda: Path("train/masks/001.png").write_bytes(b""),
    r"is a JPEG, whose compression": lambda: rewrite(Image.fromarray, "train/masks/001.png", format="JPEG"),
    r"'val/masks/000.png' has \d+ different values": lambda: shutil.copy("val/images/000.png", "val/masks"),
    r"'val/masks/000.bmp' and 'val/masks/000.png'": lambda: shutil.copy("val/masks/000.png", "val/masks/000.bmp"),
    r"Every pixel of data.val_masks is ignored": lambda: rewrite(lambda mask: Image.fromarray(mask | 255), "val/m*/*"),
    r"data.val_masks: the folder 'val/masks' does not exist": lambda: shutil.rmtree("val/masks"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(message):
    FAULTS[message]()
    with pytest.raises(UserError, match=message):
        opened()


def test_wrong_keys_are_named():
    with pytest.raises(UserError, match=r"Add data\.val_path=FOLDER data\.val_masks=FOLDER"):
        opened(val_path=None, val_masks=None)
    with pytest.raises(UserError, match=r"is among the images, and also among the masks of data\.masks"):
        opened(path="train")


def test_images_may_lack_a_mask_if_the_user_says_so():
    Path("train/masks/002.png").unlink()
    masked = opened(require_masks=False)
    assert [pair.image for pair in masked.train.pairs] == [0, 1, 3]
    assert masked.warnings == ["data.masks has masks for 3 of the 4 images."]


def test_a_class_outside_the_sample_of_training_masks_is_known():
    (chosen,) = opened(most=1).train.pairs
    other = next(path for path in Path("train/masks").iterdir() if str(path) != chosen.mask)
    for pattern in (str(other), "val/masks/000.png"):
        rewrite(with_value(9), pattern)
    masked = opened(most=1)
    assert masked.val.classes.values == [0, 1, 2, 9]
    assert masked.warnings[0].endswith("score 0: 9.")


@pytest.mark.parametrize("kind", ["folder", "filelist", "shards"])
def test_masks_are_matched_by_relative_path(kind):
    names = ["a/v1.2.jpg", "b/v1.2.jpeg", "b/deep/é.jpg"]
    for seed, name in enumerate(names):
        pixels, mask = scene(20 + seed, 20, seed)
        mask_name = name.rpartition(".")[0].replace("é", "e\u0301") + ".PNG"
        for path, array in ((Path("set/pictures", name), pixels), (Path("labels", mask_name), mask)):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(path)
    Path("list.txt").write_text("".join(f"set/pictures/{name}\n" for name in names), encoding="utf-8")
    write_tar(Path("tars/0.tar"), {name: Path("set/pictures", name).read_bytes() for name in names})
    path = {"folder": "set/pictures", "filelist": "list.txt", "shards": "tars"}[kind]
    pairs = opened(name=kind, path=path, masks="labels").train.pairs
    assert {pair.height: Path(pair.mask).parent.name for pair in pairs} == {20: "a", 21: "b", 22: "deep"}


def test_the_masks_decide_between_listed_numbers_and_colours():
    def listed():
        return loaded(opened(mask_classes="classes.csv").val)[0]

    rows = [f"{value},class {value},{red},{green},{blue}" for value, (red, green, blue) in enumerate(COLOURS[::-1])]
    Path("classes.csv").write_text("\n".join(["id,name,r,g,b", *rows]))
    by_number = listed()
    rewrite(in_colour)
    assert np.array_equal(listed(), by_number)


def test_a_value_that_the_file_lacks_is_unknown_in_training_too():
    Path("classes.txt").write_text("red\ngreen\nblue\n")
    rewrite(with_value(3), "train/masks/001.png")
    with pytest.raises(UserError, match=r"'train/masks/001\.png' has the unknown value 3, which data\.mask_classes"):
        opened(mask_classes="classes.txt")


def test_a_mask_that_changes_later_only_leaves_its_image_out():
    val = opened().val
    rewrite(with_value(9), "val/masks/000.png")
    Path("val/masks/001.png").unlink()
    (batch,) = load_whole(val, Sizing(16, 1), [[0, 1]], workers=0)
    assert not batch.places and list(batch.skipped) == ["val/images/000.png", "val/images/001.png"]


def test_whole_images_keep_their_aspect_in_bounded_batches():
    sizing = Sizing(168, 14)
    shapes = [(360, 480), (480, 360), (10, 10_000)]
    assert [sizing.of(*shape) for shape in shapes] == [(168, 224), (224, 168), (168, 8 * 168)]
    pairs = [Pair(0, "", *shape) for shape in shapes * 4]
    assert batches_by_shape(pairs, sizing, 4) == [[0, 3, 6], [1, 4, 7], [2], [5], [8], [9], [10], [11]]
    assert batches_by_shape([Pair(0, "", 4000, 4000)] * 3, sizing, 16) == [[0, 1], [2]]
