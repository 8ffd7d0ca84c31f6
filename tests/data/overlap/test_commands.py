"""The commands on sets that overlap, against the same commands on sets that do not."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import sslrun.apps.embed
import sslrun.apps.evaluate
import sslrun.commands.embed.rank
import sslrun.commands.evaluate.rank
from sslrun.data.overlap.outcome import NONE_LEFT_OUT
from tests.support.commands import TINY, Command, difference, refused, train
from tests.support.images import write_classes
from tests.support.masks import write_scenes

UNTRAINED = ["model=convnet", "model.width=4", "data.size=16", "data.workers=0"]
SHORT = [*TINY, "train.steps=4", "eval.every_steps=0", "data.workers=0"]
CLEAN = ["data=folder", "data.path=train", "data.val_path=val"]
MIXED = ["data=folder", "data.path=all", "data.val_path=val"]


@pytest.fixture(autouse=True)
def _sets():
    write_classes(Path("train"), 27, seed=0)
    write_classes(Path("val"), 9, seed=1)
    shutil.copytree("train", "all")
    for path in Path("val").glob("*/*"):
        shutil.copy(path, Path("all", path.parent.name, f"{path.stem}-copy.png"))


def evaluated(*keys, **options):
    output = Command("evaluate", *keys, "out=scores.json", **options).wait()
    return json.loads(Path("scores.json").read_text()), output


def as_the_first_releases():
    """They left nothing out."""
    sslrun.data.splits.to_leave_out = lambda *_: NONE_LEFT_OUT


def test_a_run_trains_as_on_the_clean_set_and_keeps_to_that_when_the_validation_images_change():
    train(*CLEAN, *SHORT, "run.dir=clean")
    output = train(*MIXED, *SHORT, "run.dir=mixed", "train.stop_at=2")
    assert "Left out 9 of the 36 training images, which are also validation images" in output
    output = train(*MIXED, *SHORT, "run.dir=mixed", "data.val_path=train/bee")
    assert "when this run began" in output and "These scores are on training images: all 9" in output
    assert difference("clean", "mixed") == 0


def test_a_run_that_began_with_the_validation_images_keeps_them_and_says_so():
    train(*MIXED[:2], *SHORT, "run.dir=unbroken")
    train(*MIXED[:2], *SHORT, "run.dir=run", "train.stop_at=2")
    output = train(*MIXED, *SHORT, "run.dir=run", "run.accept_changes=true")
    assert "These scores are on training images" in output and "A new run.dir would leave them out" in output
    assert difference("unbroken", "run") == 0
    scores, _ = evaluated("run.dir=run", "eval=knn", "data.workers=0")
    assert scores["images"]["train"] == 27 and "did not leave out 9 of the validation images" in scores["warnings"][-1]


def test_a_run_on_a_root_with_its_splits_has_seen_the_validation_images():
    shutil.copytree("train", "root/train")
    shutil.copytree("val", "root/val")
    train("data=folder", "data.path=root", *SHORT, "run.dir=run")
    keys = ["run.dir=run", "eval=knn", "data.workers=0", "data.path=root/train"]
    assert "did not leave out 9 of the validation images" in evaluated(*keys, "data.val_path=root/val")[0]["caveat"]
    write_classes(Path("other"), 9, seed=2)
    assert evaluated(*keys, "data.val_path=other")[0]["caveat"] is None


def test_the_bank_lacks_the_validation_images_and_embed_keeps_every_row():
    clean, _ = evaluated(*CLEAN, *UNTRAINED, "eval=knn")
    mixed, _ = evaluated(*MIXED, *UNTRAINED, "eval=knn")
    assert (mixed["top1"], mixed["images"]) == (clean["top1"], clean["images"])
    assert clean["warnings"] == [] and mixed["warnings"][0].startswith("Left out 9 of the 36")
    assert "include 9 of the validation images" in Command("embed", *MIXED, *UNTRAINED, "out=rows.npz").wait()
    assert len(np.load("rows.npz")["features"]) == 36


def test_one_set_for_both_is_scored_and_the_result_says_so():
    scores, output = evaluated(*CLEAN, "data.val_path=train", *UNTRAINED, "eval=knn")
    assert scores["images"] == {"train": 27, "val": 27}
    assert "These scores are on training images" in output and "on training images" in scores["warnings"][0]


def test_too_few_remaining_images_are_blamed_on_the_overlap():
    message = refused(*MIXED, *SHORT, "train.batch_size=30")
    assert "Left out 9 of the 36" in message and "That leaves 27" in message


@pytest.mark.slow
def test_a_segmentation_learns_from_no_mask_of_a_validation_image():
    keys = [*write_scenes("scenes"), *UNTRAINED, "eval=segmentation"]
    clean, _ = evaluated(*keys)
    for kind in ("images", "masks"):
        shutil.copy(f"scenes/val/{kind}/002.png", f"scenes/train/{kind}/002-copy.png")
    mixed, _ = evaluated(*keys)
    assert (mixed["miou"], mixed["images"]) == (clean["miou"], clean["images"])


@pytest.mark.slow
def test_a_fine_tuning_leaves_them_out_unless_it_began_with_them():
    keys = [*MIXED, *UNTRAINED, "eval=finetune", "train.batch_size=12", "train.steps=4"]
    assert evaluated(*keys, "eval.dir=new")[0]["images"]["train"] == 27
    Command("evaluate", *keys, "out=scores.json", "train.stop_at=2", before=as_the_first_releases).wait()
    scores, output = evaluated(*keys)
    assert "Continuing from step 2" in output and scores["images"]["train"] == 36
    assert [warning.partition(":")[0] for warning in scores["warnings"]] == ["These scores are on training images"]
