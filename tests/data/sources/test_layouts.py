"""Data sets as they are shipped either work, or get keys that do."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from sslrun.data.index.exclusion import Exclusion
from sslrun.errors import UserError
from sslrun.evaluation.results import write_scores
from sslrun.run_folder import RunFolder
from tests.support.layouts import following_advice, labels_by_file, opened, write_images, write_lines, write_pack
from tests.support.tars import write_tar

CLASSES = ["n01", "n02", "n03"]
TRAIN = {f"{name}_{number}.JPEG": [name] for name in CLASSES for number in range(2)}
VAL = {f"val_{number}.JPEG": [CLASSES[number * 2 % 3]] for number in range(4)}


def unlabelled(*names):
    return {name: [] for name in names}


def both(splits):
    return labels_by_file(splits.train), labels_by_file(splits.val)


def tar_of(path, *names, **other_files):
    write_images(*(f"loose/{name}" for name in names))
    write_tar(path, {name: Path("loose", name).read_bytes() for name in names} | other_files)


def test_imagenet_as_kaggle_ships_it():
    root = "my data/ILSVRC/Data/CLS-LOC"
    write_images(*(f"{root}/train/{label}/{name}" for name, (label,) in TRAIN.items()), f"{root}/test/test_0.JPEG")
    write_images(*(f"{root}/val/{name}" for name in VAL))
    rows = [f"{name[:-5]},{label} 1 2 30 31 {label} 0 1 1 0 " for name, (label,) in VAL.items()]
    write_lines("my data/LOC_val_solution.csv", "ImageId,PredictionString", *rows)
    write_lines("my data/LOC_synset_mapping.txt", "n01 tench, Tinca tinca")
    splits, typed = following_advice(path=root)
    assert (both(splits), splits.warnings, typed) == ((TRAIN, VAL), [], 2)
    splits, typed = following_advice(path=f"{root}/train", val_path="my data/LOC_val_solution.csv")
    assert (both(splits), typed) == ((TRAIN, VAL), 1)


@pytest.mark.parametrize("keys", [{"path": "."}, {"path": "train", "val_path": "val/val_annotations.txt"}])
def test_tiny_imagenet(keys):
    write_images(*(f"train/{label}/images/{name}" for name, (label,) in TRAIN.items()), "test/images/test_0.JPEG")
    write_images(*(f"val/images/{name}" for name in VAL))
    write_lines("val/val_annotations.txt", *(f"{name}\t{label}\t0\t32\t44\t62" for name, (label,) in VAL.items()))
    write_lines("wnids.txt", *CLASSES)
    splits, typed = following_advice(**keys)
    assert (both(splits), splits.warnings, typed) == ((TRAIN, VAL), [], 2)


def test_imagenet_with_caffes_list_of_class_numbers():
    write_images(*(f"train/{label}/{name}" for name, (label,) in TRAIN.items()), *(f"val/{name}" for name in VAL))
    write_lines("val.txt", *(f"{name} {CLASSES.index(label)}" for name, (label,) in VAL.items()))
    splits, typed = following_advice(path="train", val_path="val")
    assert (both(splits), splits.warnings, typed) == ((TRAIN, VAL), [], 2)
    write_lines("val.txt", "val/val_0.JPEG 3")
    with pytest.raises(UserError, match="'3' is no position among the 3 training classes"):
        opened(path="train", val_path="val.txt", val_positions=True)


def test_a_flat_validation_folder_without_a_list_is_told_what_it_needs():
    write_images("train/a/1.png", "train/b/1.png", "val/1.png")
    (warning,) = opened(path="train", val_path="val").warnings
    assert "they have no labels" in warning and "a list of their paths and labels" in warning


@pytest.mark.parametrize("keys", [{"path": "train"}, {"name": "filelist", "path": "train.csv"}])
@pytest.mark.parametrize("header", ["id,label", ",image_id,label", "label,Image"])
def test_kaggles_ids_without_an_extension(header, keys):
    """The row numbers and the labels are the names of files too, and the test images have the same names."""
    files = {"3.jpg": ["1"], "0.jpg": ["1"], "2.png": ["0"], "1.jpg": ["0"], "a.b.7.jpg": ["2"]}
    write_images(*(f"{folder}/{name}" for name in files for folder in ("train", "test")))
    form = {"id,label": "{1},{2}", ",image_id,label": "{0},{1},{2}", "label,Image": "{2},{1}"}[header]
    rows = [form.format(row, name[:-4], label) for row, (name, (label,)) in enumerate(files.items())]
    write_lines("train.csv", header, *rows)
    write_lines("sample_submission.csv", "id,label", "0,0", "1,0")
    splits, typed = following_advice(**keys)
    assert (labels_by_file(splits.train), splits.warnings, typed) == (files, [], 1)
    assert Path(splits.train.name(0)).parent.name == "train" and not opened(path="test").warnings


@pytest.mark.parametrize("name", ["trainLabels.csv", "labels.csv"])
def test_the_training_images_labels_are_not_offered_for_test_images_with_the_same_numbers(name):
    write_images(*(f"{folder}/{number}.png" for folder in ("train", "test") for number in (1, 2)))
    write_lines(name, "id,label", "1,frog", "2,truck")
    truth = {"1.png": ["frog"], "2.png": ["truck"]}
    assert both(following_advice(path=".")[0]) == (truth, unlabelled(*truth))
    assert Path(following_advice(name="filelist", path=name)[0].train.name(0)).parent.name == "train"
    write_lines("testLabels.csv", "id,label", "1,truck", "2,truck")
    assert both(following_advice(path=".")[0]) == (truth, {"1.png": ["truck"], "2.png": ["truck"]})


def test_a_header_of_unknown_names_above_rows_that_end_in_a_comma():
    write_images("a.png", "b.png")
    write_lines("list.csv", "Image Index,Finding Labels,Patient ID,", "a.png,Hernia|Mass,1,", "b.png,Mass,2,")
    source = opened(name="filelist", path="list.csv", label_column="Finding Labels").train
    assert labels_by_file(source) == {"a.png": ["Hernia", "Mass"], "b.png": ["Mass"]}


def test_json_lines_whose_unlabelled_images_come_first():
    write_images("a.png", "b.png")
    write_lines("list.jsonl", *['{"file_name": "a.png"}'] * 300, '{"file_name": "b.png", "label": "cat"}')
    assert labels_by_file(opened(name="filelist", path="list.jsonl").train) == {"a.png": [], "b.png": ["cat"]}


def test_an_id_whose_file_is_missing_stays_listed_and_a_key_chooses_the_column():
    write_images("a.jpg", "b.jpg", "masks/a.png", "masks/b.png")
    write_lines("list.csv", "id,label", "gone,1", "a,0", "b,1")
    source = opened(name="filelist", path="list.csv").train
    assert [Path(source.name(index)).name for index in range(3)] == ["gone.jpg", "a.jpg", "b.jpg"]
    write_lines("list.csv", "outline,scan,label", "masks/a.png,a,0", "masks/b.png,b,1")
    source = opened(name="filelist", path="list.csv", image_column="scan").train
    assert labels_by_file(source) == {"a.jpg": ["0"], "b.jpg": ["1"]}


@pytest.mark.parametrize(
    ("header", "train", "val"),
    [("split", "train", "test"), ("data set", "Training", "valid"), ("is_valid", "False", "True")],
)
def test_a_column_of_splits(header, train, val):
    write_images(*TRAIN, *VAL)
    rows = [f"{name},{val if name in VAL else train},{label}" for name, (label,) in (VAL | TRAIN).items()]
    write_lines("all.csv", f"path,{header},label", *rows)
    assert len(opened(name="filelist", path="all.csv").train) == 10
    splits, typed = following_advice(name="filelist", path="all.csv")
    assert (both(splits), splits.warnings, typed) == ((TRAIN, VAL), [], 1)


@pytest.mark.parametrize(("header", "train", "val"), [("is_train", "1", "0"), ("is_test", "False", "True")])
def test_a_heading_says_which_rows_are_for_training_even_if_they_are_fewer(header, train, val):
    write_images("a.png", "b.png", "c.png")
    write_lines("all.csv", f"path,{header}", f"a.png,{val}", f"b.png,{val}", f"c.png,{train}")
    splits, _ = following_advice(name="filelist", path="all.csv")
    assert both(splits) == (unlabelled("c.png"), unlabelled("a.png", "b.png"))


def test_rows_without_a_split_are_counted():
    write_images("a.png", "b.png", "c.png")
    write_lines("all.csv", "path,split", "a.png,train", "b.png,", "c.png,test")
    splits = opened(name="filelist", path="all.csv", split="train", val_split="test")
    assert splits.warnings == ["data.path: passed over 1 rows whose split is empty."]


def test_splits_are_joined_and_wrong_ones_refused():
    write_images("a.png", "b.png", "c.png")
    write_lines("all.csv", "path,label,fold", "a.png,x,0", "b.png,y,1", "c.png,x,2")
    keys = {"name": "filelist", "path": "all.csv"}
    splits = opened(**keys, split_column="fold", split="0+1", val_split="2")
    assert both(splits) == ({"a.png": ["x"], "b.png": ["y"]}, {"c.png": ["x"]})
    for wrong, message in (
        ({"split": "0"}, "Name it with data.split_column"),
        ({"split_column": "fold", "split": "0+3"}, "data.split=3 is not an option.\nThe options are: 0, 1, 2"),
        ({"split_column": "fold", "val_split": "2"}, "needs data.split too"),
    ):
        with pytest.raises(UserError, match=message):
            opened(**keys, **wrong)


def test_splits_in_the_place_of_labels():
    write_images("a.png", "b.png", "c.png")
    write_lines("all.txt", "a.png train", "b.png test", "c.png train")
    splits, _ = following_advice(name="filelist", path="all.txt")
    assert both(splits) == (unlabelled("a.png", "c.png"), unlabelled("b.png"))


def test_hugging_faces_imagefolder():
    for folder, files in (("train", TRAIN), ("validation", VAL)):
        write_images(*(f"{folder}/{name}" for name in files))
        records = [{"text": '# a "b",\nc', "file_name": name, "label": label} for name, (label,) in files.items()]
        write_lines(f"{folder}/metadata.jsonl", *map(json.dumps, records), "")
    splits, _ = following_advice(path=".")
    assert (both(splits), splits.warnings) == ((TRAIN, VAL), [])


@pytest.mark.parametrize("as_lines", [False, True])
def test_json_with_labels_inside_an_object(as_lines):
    write_images("a.png", "b.png")
    records = [{"image": "a.png", "objects": {"box": [[1, 2]], "kinds": [4, 7]}}, {"image": "b.png", "objects": None}]
    Path("list.json").write_text("\n".join(map(json.dumps, records)) if as_lines else json.dumps(records, indent=1))
    source = opened(name="filelist", path="list.json", label_column="objects.kinds").train
    assert labels_by_file(source) == {"a.png": ["4", "7"], "b.png": []}


def test_cocos_root():
    categories = [{"id": 1, "name": "person"}, {"id": 7, "name": "train"}, {"id": 90, "name": "hot dog"}]
    objects = {"train2017": {1: [1, 7, 1], 2: [90], 3: []}, "val2017": {4: [90, 1]}}
    for split, images in objects.items():
        write_images(*(f"{split}/{number}.jpg" for number in images))
        document = {
            "images": [{"id": number, "file_name": f"{number}.jpg"} for number in images],
            "annotations": [
                {"image_id": number, "category_id": kind, "segmentation": [[1.5, 2]]}
                for number, kinds in images.items()
                for kind in kinds
            ],
            "categories": categories,
        }
        write_lines(f"annotations/instances_{split}.json", json.dumps(document))
    write_images("test2017/5.jpg", "annotations/panoptic_train2017/1.png")
    splits, _ = following_advice(path=".")
    train = {"1.jpg": ["person", "train"], "2.jpg": ["hot dog"], "3.jpg": []}
    assert (both(splits), splits.warnings) == ((train, {"4.jpg": ["hot dog", "person"]}), [])


@pytest.mark.parametrize("form", ["{kind}/{split}/{name}", "{split}/{kind}/{name}", "set/{kind}/{split}2017/{name}"])
def test_yolos_roots(form):
    for split, name in (("train", "a"), ("train", "b"), ("valid", "c"), ("test", "d")):
        write_images(form.format(kind="images", split=split, name=f"{name}.jpg"))
        write_lines(form.format(kind="labels", split=split, name=f"{name}.txt"), "0 0.5 0.5 0.1 0.1")
    splits, typed = following_advice(path=".")
    assert (both(splits), splits.warnings, typed) == ((unlabelled("a.jpg", "b.jpg"), unlabelled("c.jpg")), [], 1)


def test_splits_inside_each_class_or_inside_a_tar_file_are_left_out():
    names = [f"{label}/{split}/{label}-{split}.png" for label in ("bottle", "cable") for split in ("train", "test")]
    tar_of("all.tar", *names, "cable/train/more.png")
    for keys in ({"path": "loose"}, {"name": "shards", "path": "all.tar"}):
        splits, _ = following_advice(**keys)
        assert labels_by_file(splits.train) == {
            "bottle-train.png": ["bottle"],
            "cable-train.png": ["cable"],
            "more.png": ["cable"],
        }


def test_shards_of_several_splits():
    for name in ("train-00", "train-01", "val-00", "test-00"):
        tar_of(f"shards/set-{name}.tar", f"{name}.jpg")
    splits, _ = following_advice(path="shards")
    assert both(splits) == (unlabelled("train-00.jpg", "train-01.jpg"), unlabelled("val-00.jpg"))


def test_img2datasets_output():
    names = [f"{shard:05}{number:04}.jpg" for shard in range(2) for number in range(2)]
    for shard in ("00000", "00001"):
        own = [name for name in names if name.startswith(shard)]
        write_images(*(f"files/{shard}/{name}" for name in own))
        tar_of(f"tars/{shard}.tar", *own, **{name.replace("jpg", "json"): b'{"url": "x"}' for name in own})
        for folder in ("files", "tars"):
            Path(folder, f"{shard}.parquet").write_bytes(b"PAR1")
            write_lines(f"{folder}/{shard}_stats.json", "{}")
    splits = opened(path="files", val_path="tars")
    assert both(splits) == (unlabelled(*names), unlabelled(*names)) and "are no classes" in splits.warnings[0]
    assert labels_by_file(following_advice(path="tars")[0].train) == unlabelled(*names)


@pytest.mark.parametrize("folders", [("part-1", "part-2"), ("images_001", "images_002"), ("00000", "01000")])
def test_folders_of_shards_are_not_classes_in_silence(folders):
    write_images(f"{folders[0]}/a.png", f"{folders[1]}/b.png")
    splits, typed = following_advice(path=".")
    assert (labels_by_file(splits.train), typed) == (unlabelled("a.png", "b.png"), 1)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.jpg", "masks/{}.jpg"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
        ("leftImg8bit/aachen/{}.png", "gtFine/aachen/{}_gtFine_labelIds.png"),
        ("train/{}.png", "trainannot/{}.png"),
        ("train/{}.png", "train_labels/{}_L.png"),
        ("scans/{}.tif", "Task 1, Ground Truth/{}.tif"),
        ("{}.tif", "{}_mask.tif"),
        ("{}.png", "{}_mask_1.png"),
        ("{}.jpg", "{}.mask.png"),
        ("{}.jpg", "{}.png"),
    ],
)
@pytest.mark.parametrize(
    "keys", [{"path": "loose"}, {"name": "shards", "path": "all.tar"}, {"name": "filelist", "path": "all.txt"}]
)
def test_masks_are_not_images_in_silence(keys, image, mask):
    names = [form.format(name) for name in "ab" for form in (image, mask)]
    tar_of("all.tar", *names)
    write_lines("all.txt", *(f"loose/{name}" for name in names))
    splits, typed = following_advice(**keys)
    images = unlabelled(*(Path(image.format(name)).name for name in "ab"))
    assert (labels_by_file(splits.train), splits.warnings, typed) == (images, [], 1)


@pytest.mark.parametrize(
    "names",
    [
        ("bullet_train/1.jpg", "test_tube/1.jpg", "train/1.jpg"),
        ("gas_mask/1.png", "with_mask/1.png", "mask/1.jpg"),
        ("00000/00000_00001.ppm", "00001/00000_00001.ppm"),
        ("1/1001.jpg", "2/2001.jpg"),
        ("cat/cat.1.jpg", "cat/cat.2.jpg", "dog/dog.1.jpg"),
        ("a/1_mask.png", "b/1_mask.png"),
    ],
)
def test_classes_that_only_resemble_those_get_no_warning(names):
    write_images(*names)
    splits = opened(path=".")
    assert (len(splits.train), splits.warnings) == (len(names), [])
    assert splits.train.classes == sorted({name.partition("/")[0] for name in names})


@pytest.mark.parametrize(
    ("patterns", "left_out"),
    [
        ("masks", {"masks/1.png", "a/masks/1.png"}),
        ("./masks/", {"masks/1.png"}),
        ("a/masks, *_gt.png", {"a/masks/1.png", "a/1_gt.png"}),
        ("*/?.png", {"masks/1.png", "my masks/1.png"}),
        ("(1)+.png", set()),
    ],
)
def test_patterns_to_exclude(patterns, left_out):
    names = {"masks/1.png", "a/masks/1.png", "my masks/1.png", "a/1_gt.png", "a/1_gt.png.jpg"}
    assert set(filter(Exclusion(patterns).matches, names)) == left_out


@pytest.mark.parametrize("run_dir", ["runs/first", "."])
def test_sslruns_own_output_is_neither_images_nor_classes(run_dir):
    write_images("a/1.jpg", "b/2.jpg", "b/photo.png")
    write_lines("b/photo.json", '{"shapes": []}')
    before = opened(path=".")
    run = RunFolder(run_dir)
    with run.locked():
        run.config.touch()
        np.savez(run.start)
    write_images(run.tensorboard / "00007/sprite.png", run.trackers / "views-1.png", "sslrun-views.png", "b/miou.png")
    write_scores(Path("b/miou.json"), {"protocol": "segmentation"})
    write_images("evaluations/vit-segmentation-0123abcd.png")
    np.savez("evaluations/vit-embed-0123abcd.npz")
    write_pack("pack/train", before.train)
    after = opened(path=".")
    assert (labels_by_file(after.train), after.warnings) == (labels_by_file(before.train), [])
    tar_of("one.tar", "3.jpg")
    assert len(opened(name="shards", path=".").train) == 1
    assert len(following_advice(path="pack")[0].train) == 3


@pytest.mark.parametrize("train", ["folder", "filelist", "shards", "packed"])
def test_training_and_validation_may_be_any_two_kinds(train):
    for split, files in (("a", TRAIN), ("b", VAL)):
        names = [f"{label}/{name}" for name, (label,) in files.items()]
        tar_of(f"{split}/shards/1.tar", *names)
        shutil.move("loose", f"{split}/folder")
        write_lines(f"{split}/filelist", *(f"folder/{name} {name[:3]}" for name in names))
        write_pack(f"{split}/packed/train", opened(path=f"{split}/folder").train)
    for val in ("folder", "filelist", "shards", "packed"):
        splits = opened(name=train, path=f"a/{train}", val_path=f"b/{val}")
        assert (both(splits), splits.warnings) == ((TRAIN, VAL), [])


def test_two_lists_may_have_their_own_roots_and_columns():
    write_images("first/a.png", "first/b.png", "second/a.png")
    write_lines("train.csv", "path,kind,site", "a.png,x,1", "b.png,y,1")
    write_lines("val.csv", "path,site,sort", "a.png,1,y")
    keys = {"root": "first", "val_root": "second", "label_column": "kind", "val_label_column": "sort"}
    splits = opened(name="filelist", path="train.csv", val_path="val.csv", **keys)
    assert both(splits) == ({"a.png": ["x"], "b.png": ["y"]}, {"a.png": ["y"]})


def test_every_dropped_format_is_counted():
    write_images("a.png")
    for name in ("b.png.gz", "c.nii.gz", "d.mp4", "e.h5", "f.cr2", "notes.txt.gz", "1.dat"):
        Path(name).write_bytes(b"unknown")
    shutil.copy("a.png", "2.dat")
    (warning,) = opened(path=".").warnings
    assert "(1 .cr2, 1 .dat, 1 .h5, 1 .mp4, 1 .nii.gz, 1 .png.gz)" in warning
    write_lines("list.csv", "f.cr2,x", "a.png,y")
    assert "passed over 1 rows that name no image" in opened(name="filelist", path="list.csv").warnings[0]
    tar_of("shards/1.tar", "1.png")
    for name in ("1.tar.gz", "2.tgz"):
        write_tar(f"shards/{name}", {"2.png": b""}, "w:gz")
    (warning,) = opened(name="shards", path="shards").warnings
    assert "1 compressed tar files, such as '2.tgz'" in warning


@pytest.mark.parametrize("name", ["list.json", "list.jsonl"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", ["a.png cat\n", 'path,label\n"a.png",cat\n', '\n {"path": "a.png", "label": "cat"}' * 2]
)
def test_a_list_that_is_named_as_json_may_be_text(name, encoding, text):
    write_images("a.png")
    Path(name).write_text(text, encoding)
    assert labels_by_file(opened(name="filelist", path=name).train) == {"a.png": ["cat"]}
