"""Scores on training images carry their caveat into every table and file."""

import json
from pathlib import Path

from tests.support.commands import TINY, Command, train

CAVEAT = "These scores are on training images: all 66 validation images are also training images."


def test_one_set_for_both_is_named_beside_each_score(images):
    same = [*images[:2], images[1].replace("data.path", "data.val_path"), "data.workers=0"]
    output = train(*same, *TINY, "train.steps=2", "run.dir=run")
    assert CAVEAT in output.partition("Finished")[2]
    assert json.loads(Path("run/verdict.json").read_text())["caveat"] == CAVEAT

    output = Command("evaluate", "run.dir=run", "data.workers=0", "out=scores.json").wait()
    scores = json.loads(Path("scores.json").read_text())
    assert CAVEAT in output.partition("top-1 %")[2] and scores["caveat"] == CAVEAT
    assert scores["overlap"] == {"left_out_of_training": 0, "validation_images_in_training": 66}

    output = Command("compare", "compare.models=[run]", "compare.start=false", "data.workers=0").wait()
    assert output.partition("against first")[2].count(CAVEAT) == 1
