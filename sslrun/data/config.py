"""The keys under `data` and `pack`."""

from dataclasses import dataclass

from sslrun.errors import UserError
from sslrun.settings import Section, setting

SMALL_IMAGE_SIDE = 64
"""Up to this `data.size`, stems, views and optimizers default to their small-image settings."""

MOST_CHANNELS = 256

_PATHS = {
    "folder": "FOLDER",
    "filelist": "LIST",
    "catalog": "dataset_catalog.json",
    "torchvision": "ROOT",
    "shards": "FOLDER, or a pattern of tar files",
    "packed": "FOLDER",
    "parquet": "FOLDER, or a pattern of Parquet files",
    "zip": "ARCHIVE.zip, or a pattern of them",
}
_SOURCES_OF_KEY = {
    "labels": ("filelist",),
    "dataset": ("catalog", "torchvision"),
    "split": ("filelist", "catalog", "torchvision", "parquet", "zip"),
    "download": ("torchvision",),
}
_SOURCES_OF_KEY_WITHOUT_VAL_PATH = {
    **dict.fromkeys(("root", "val_root", "val_labels"), ("filelist", "catalog")),
    "encoding": ("filelist", "catalog", "zip"),
    "split_column": ("filelist", "catalog", "parquet"),
    "label_separator": ("filelist", "catalog", "shards", "parquet"),
    **dict.fromkeys(("image_column", "val_label_column"), ("filelist", "catalog", "parquet", "zip")),
    "label_column": ("filelist", "catalog", "parquet", "zip"),
    "val_split": _SOURCES_OF_KEY["split"],
    "exclude": ("folder", "filelist", "catalog", "shards", "zip"),
}
"""With `data.val_path`, which may be a source of any kind, these keys may be meant for that."""
_SOURCES_OF_NONE = {"label_column": ("folder", "shards"), "label_separator": ("demo", *_PATHS, "python")}
"""These sources also take the value `none` of these keys."""


@dataclass
class DataConfig(Section):
    name: str = setting(
        "Selects the kind of source that holds the images; `data=NAME` sets it.",
        "demo",
        choices=("demo", *_PATHS, "python"),
    )
    path: str | None = setting(
        "Locates the training images: a folder, a list, a catalog, a pack, or tar, zip or Parquet files.",
        None,
        operational=True,
        path=True,
    )
    val_path: str | None = setting(
        "Locates the validation images, which may be a source of another kind. A catalog, a pack or a torchvision set "
        "may bring its own.",
        None,
        operational=True,
        path=True,
    )
    size: int = setting(
        "Sets the side of the global views, in pixels, and the shorter side of a whole image in a segmentation.",
        224,
        at_least=8,
        at_most=4096,
    )
    mean: list[float] = setting(
        "This mean, one for each channel, is subtracted from values in [0, 1] to normalise them. For deep or "
        "multi-band images, an estimate replaces the default.",
        [0.485, 0.456, 0.406],
    )
    std: list[float] = setting(
        "Values are divided by this standard deviation, one for each channel, after `data.mean` is subtracted. For "
        "deep or multi-band images, an estimate replaces the default.",
        [0.229, 0.224, 0.225],
        above=0,
    )
    workers: int | None = setting(
        "Each rank loads images with this many worker processes; null chooses from the number of cores.",
        None,
        at_least=0,
        operational=True,
    )
    max_bad_fraction: float = setting(
        "A command stops when more than this share of a data set's images is unreadable.",
        0.01,
        at_least=0,
        below=1,
        operational=True,
    )
    cache_mb: int = setting(
        "A data set that fits in this many MiB when decoded is kept in memory.",
        1024,
        at_least=0,
        operational=True,
    )
    cache_index: bool = setting(
        "A large data set's cached index is reused while its files look unchanged; false lists them again.",
        True,
        operational=True,
    )
    root: str | None = setting(
        "Relative paths in a file list or a catalog start at this folder; null is the folder that holds it.",
        None,
        operational=True,
        path=True,
    )
    val_root: str | None = setting(
        "Relative paths in a file list of validation images start at this folder; null is as `data.root` says.",
        None,
        operational=True,
        path=True,
    )
    exclude: str | None = setting(
        "Leaves out the files and folders that match one of these patterns, such as `masks,*_gt.png`.", None, text=True
    )
    labels: str | None = setting(
        "Names the .npy file of labels that goes with a .npy list in `data.path`.", None, operational=True, path=True
    )
    val_labels: str | None = setting(
        "Names the .npy file of labels that goes with a .npy list in `data.val_path`.",
        None,
        operational=True,
        path=True,
    )
    image_column: str | None = setting(
        "Selects the column of images in a file list or in Parquet files; null finds the column.", None, text=True
    )
    label_column: str | None = setting(
        "Selects the column of labels by its name or its number from 1, or a list's one-hot columns as `a,b,c` or "
        "`a..c`; `none` reads no labels, and null finds the column.",
        None,
        text=True,
    )
    val_label_column: str | None = setting(
        "Selects the column of the validation images' labels; null is as `data.label_column` says.",
        None,
        operational=True,
        text=True,
    )
    val_positions: bool = setting(
        "The validation labels are numbers that count the sorted training classes from 0, as in Caffe's val.txt.",
        False,
        operational=True,
    )
    label_separator: str | None = setting(
        "A file list's cell holds several labels with this text between them, such as `;` or `space`; `none` takes "
        "each cell as one label, and null divides at `|`, in brackets and between whole numbers.",
        None,
        text=True,
        former="none",
    )
    repeated_rows: str = setting(
        "With `merge`, an image that a file list names in several rows counts once and has all their labels; with "
        "`keep`, each row is an image.",
        "merge",
        choices=("merge", "keep"),
        former="keep",
    )
    split_column: str | None = setting(
        "Selects the column in which `data.split` and `data.val_split` are looked up, in a list or in Parquet files; "
        "null finds it.",
        None,
        text=True,
    )
    encoding: str | None = setting(
        "Names the text encoding, such as cp1252, of a file list that is not in UTF-8, UTF-16 or UTF-32, or of the "
        "names in a zip archive.",
        None,
        operational=True,
    )
    dataset: str | None = setting("Names the data set in a VISSL catalog or in torchvision.", None, text=True)
    split: str | None = setting(
        "Selects the training split of a data set that has several; null is the usual one, and all of a file list.",
        None,
        text=True,
    )
    val_split: str | None = setting(
        "Selects the validation split of a data set that has several; null is val, or else test, and none of a file "
        "list.",
        None,
        operational=True,
        text=True,
    )
    download: bool = setting("Downloads a torchvision data set that is not in `data.path`.", False, operational=True)
    fraction: float = setting(
        "Training uses this share of the images of each class, and at least one of each.", 1.0, above=0, at_most=1
    )
    fraction_seed: int = setting(
        "This seed chooses the images that `data.fraction` keeps, whatever `seed` is.", 0, at_least=0, below=2**63
    )
    masks: str | None = setting(
        "Locates the folder of the training images' segmentation masks. A mask has its image's relative path, "
        "apart from the extension.",
        None,
        operational=True,
        path=True,
    )
    val_masks: str | None = setting(
        "Locates the folder of the validation images' segmentation masks.", None, operational=True, path=True
    )
    mask_classes: str | None = setting(
        "Names a text file that lists the masks' classes, one a line; null takes the values in `data.masks`.",
        None,
        operational=True,
        path=True,
    )
    require_masks: bool = setting(
        "An image without a mask is an error; with false, a segmentation uses only the images that have one.",
        True,
        operational=True,
    )
    channels: str | list[int] = setting(
        "The network gets these bands: a list of numbers from 0, or a word. `all` is every band at full depth, `rgb` "
        "is 8-bit RGB or else `data.rgb_bands`, and `auto` is `rgb` for ordinary 8-bit images and `all` for others.",
        "auto",
        choices=("auto", "rgb", "all"),
        at_least=0,
        below=MOST_CHANNELS,
    )
    rgb_bands: list[int] | None = setting(
        "These bands of a file, counted from 0, are red, green and blue, for pictures and for RGB weights.",
        None,
        length=3,
        at_least=0,
        below=MOST_CHANNELS,
    )
    band_count: int | None = setting(
        "A file is unreadable unless it has this many bands; null takes the most frequent number.",
        None,
        at_least=1,
        at_most=MOST_CHANNELS,
    )
    low: list[float] | None = setting(
        "This value of a file becomes 0. Give one for each channel, or one for all; null estimates them.", None
    )
    high: list[float] | None = setting(
        "This value of a file becomes 1. Give one for each channel, or one for all; null estimates them.", None
    )
    estimate_normalization: bool = setting(
        "With false, deep RGB images keep the defaults of `data.mean` and `data.std`. Typing those values sets it.",
        True,
        operational=True,
    )
    scaling: str = setting(
        "Values are scaled by the data set's `data.low` and `data.high`, or by each image's own range in each channel.",
        "dataset",
        choices=("dataset", "image"),
    )
    nodata: float | None = setting(
        "This value marks missing data, which counts in no estimate and becomes 0, as NaN does; null takes the value "
        "that each file declares, or else a frequent one far from all others.",
        None,
    )
    window: str | list[float] | None = setting(
        "DICOM values are cut to this window, [centre,width], or to the one in each file; null keeps them all.",
        None,
        choices=("file",),
        length=2,
    )
    region: int | None = setting(
        "Views come from a square of at most this many pixels a side, and only that is read of a large scene. It lies "
        "at random in training, and in the centre otherwise; null is the whole image.",
        None,
        at_least=8,
    )

    def check(self) -> None:
        if isinstance(self.window, list) and self.window[1] < 1:
            raise UserError(f"data.window is [centre,width], and its width, {self.window[1]:g}, must be at least 1.")
        if self.scaling == "image" and (self.low or self.high):
            raise UserError("data.low and data.high have no meaning with data.scaling=image.\nLeave them out.")
        if self.name == "demo" and (self.path or self.val_path):
            key = "data.path" if self.path else "data.val_path"
            raise UserError(f"{key} is set, but data=demo uses the embedded images.\nAdd data=folder.")
        if self.name in _PATHS and self.path is None:
            raise UserError(f"data={self.name} needs data.path={_PATHS[self.name]}.")
        if self.name == "torchvision" and self.dataset is None:
            raise UserError("data=torchvision needs data.dataset=NAME, such as cifar10.")
        sources_of_key: dict[str, tuple[str, ...]] = dict(_SOURCES_OF_KEY)
        if not self.val_path:
            sources_of_key |= _SOURCES_OF_KEY_WITHOUT_VAL_PATH
        for key, sources in sources_of_key.items():
            is_switched_off = getattr(self, key) == "none" and self.name in _SOURCES_OF_NONE.get(key, ())
            if getattr(self, key) and self.name not in sources and not is_switched_off:
                raise UserError(f"data.{key} has no meaning with data={self.name}.\nIt goes with data={sources[0]}.")
        if self.name == "filelist" and self.val_split and not (self.split or self.val_path):
            raise UserError("data.val_split needs data.split too, or training would take every row of the list.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise UserError(f"data.encoding={self.encoding} is not a known encoding, such as cp1252.") from None


@dataclass
class PackConfig(Section):
    shorter_side: int | None = setting(
        "A pack shrinks larger images to this many pixels on their shorter side, as JPEG; null keeps every file as "
        "it is.",
        None,
        at_least=8,
    )
    quality: int = setting("Sets the JPEG quality of the images that a pack shrinks.", 90, at_least=1, at_most=100)
    shard_mb: int = setting("Each tar file of a pack holds about this many MiB.", 1024, at_least=1)
