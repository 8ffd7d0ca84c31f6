"""Every command on images with several labels or sparse label ids: a true score, or the reason for none."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score
from sklearn.neighbors import KNeighborsRegressor

from tests.support import simulated_cuda
from tests.support.commands import TINY, Command, metrics, refused, train
from tests.support.images import texture

NETWORK = ["model=convnet", "model.width=4", "data.size=16", "data.workers=0", "eval.batch_size=16"]
COLOURS = ["blue", "green", "red"]
PROTOCOLS = ["eval=linear eval.epochs=20", "eval=low_shot eval.classifier=svm eval.shots=8 eval.seeds=1"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Each image has the colours that its labels name, but for one label in eight, so that no score is perfect."""
    root = tmp_path_factory.mktemp("several")
    random = np.random.default_rng(0)
    for split, count in (("train", 60), ("val", 40)):
        targets = (random.random((count, 3)) < 0.4).astype(int)
        shown = targets ^ (random.random(targets.shape) < 1 / 8)
        targets[random.random(targets.shape) < 0.1 * (split == "val")] = -1
        names = [str(root / f"{split}{index:02d}.png") for index in range(count)]
        for index, name in enumerate(names):
            pixels = texture(16, 16, seed=count * 100 + index) // 4 + (150 * shown[index, ::-1]).astype(np.uint8)
            Image.fromarray(pixels).save(name)
        rows = [["image", *COLOURS], *([name, *map(str, row)] for name, row in zip(names, targets, strict=True))]
        (root / f"{split}.csv").write_text("".join(",".join(row) + "\n" for row in rows))
        np.save(root / f"{split}.npy", targets)
    return root


@pytest.fixture
def lists(root):
    paths = [f"data.path={root / 'train.csv'}", f"data.val_path={root / 'val.csv'}"]
    return ["data=filelist", *paths, "data.label_column=blue..red"]


def evaluate(*arguments, command="evaluate"):
    output = Command(command, *arguments, "out=scores.json").wait()
    return json.loads(Path("scores.json").read_text()), output


def embed(*arguments):
    Command("embed", *NETWORK, *arguments, "out=features.npz").wait()
    with np.load("features.npz") as arrays:
        return dict(arrays)


def knn_precision(bank, queries, targets):
    peer = KNeighborsRegressor(60, metric="cosine", weights=lambda distance: np.exp(-distance / 0.07))
    shares = peer.fit(bank["features"].astype(float), bank["label_sets"]).predict(queries["features"].astype(float))
    columns = zip(targets.T, shares.T, strict=True)
    return 100 * np.mean([average_precision_score(truth[truth >= 0], share[truth >= 0]) for truth, share in columns])


def test_embed_writes_the_label_sets_and_knn_equals_scikit_learns_on_them(root, lists):
    bank, queries = (embed(*lists, f"eval.split={split}") for split in ("train", "val"))
    targets = np.load(root / "val.npy")
    assert queries["classes"].tolist() == COLOURS and set(queries["labels"]) == {-1}
    assert np.array_equal(queries["label_sets"], targets == 1)
    assert np.array_equal(queries["ignored_labels"], targets == -1)
    scores, output = evaluate(*NETWORK, *lists, "eval.k=60")
    assert scores["map_uninterpolated"] == pytest.approx(knn_precision(bank, queries, targets))
    assert scores["class_names"] == COLOURS and "top1" not in scores and f"{scores['map']:.2f}" in output


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_probes_report_the_mean_average_precision(lists, protocol):
    scores, output = evaluate(*NETWORK, *lists, *protocol.split())
    assert 60 < scores["map"] < 100 and scores["map"] == pytest.approx(np.mean(scores["class_ap"]))
    assert f"{scores['map']:.2f}" in output and "top-1" not in output and "flatters" not in output


@pytest.mark.full
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_two_ranks_agree_with_one(lists, protocol):
    common = [*NETWORK, *lists, *protocol.split()]
    assert evaluate(*common)[0] == evaluate(*common, "distributed.nproc=2")[0]


@simulated_cuda.required
@pytest.mark.full
@pytest.mark.parametrize("protocol", ["eval=knn", "eval=linear eval.augment=true eval.epochs=2", *PROTOCOLS])
def test_a_gpu_agrees_with_the_cpu(lists, protocol):
    common = [*NETWORK, *lists, *protocol.split(), "train.precision=fp64"]
    simulated_cuda.run("evaluate", *common, "out=gpu.json")
    assert json.loads(Path("gpu.json").read_text())["class_ap"] == pytest.approx(evaluate(*common)[0]["class_ap"])


def test_one_label_in_validation_is_scored_like_several(root, lists):
    targets = np.load(root / "val.npy")
    rows = [f"{root}/val{index:02d}.png,{COLOURS[label]}\n" for index, label in enumerate(targets.argmax(axis=1))]
    Path("single.csv").write_text("image,colour\n" + "".join(rows))
    keys = [*lists, "data.val_path=single.csv", "data.val_label_column=colour"]
    expected = knn_precision(embed(*keys), embed(*keys, "eval.split=val"), np.eye(3)[targets.argmax(axis=1)])
    assert evaluate(*NETWORK, *keys, "eval.k=60")[0]["map_uninterpolated"] == pytest.approx(expected)


@pytest.mark.parametrize("arguments", ["evaluate eval=retrieval", "evaluate eval=finetune", "train loss=supervised"])
def test_what_needs_one_label_says_so(lists, arguments):
    command, key = arguments.split()
    batch = ["train.batch_size=12"] * (command == "train")
    assert f"{key} needs one label for each image" in refused(*NETWORK, *lists, key, *batch, command=command)


def test_a_training_reports_no_accuracy_and_compare_judges_it_by_precision(lists):
    output = train(*lists, *TINY, "train.steps=2", "data.workers=0", "run.dir=run")
    assert "images have several labels" in output and "top-1" not in output and "eval=linear" in output
    assert metrics("run", "val/loss") and "top1" not in Path("run/metrics.jsonl").read_text()
    result, output = evaluate("compare.models=[run]", "data.workers=0", command="compare")
    (row,) = result["rows"]
    assert result["headline"] == "map" and f"{row['map']:.2f} +- {row['standard_error']:.2f}" in output
    assert row["against_start"]["difference"] == row["map"] - row["start"]["map"] and 0 < row["against_start"]["p"] <= 1


def test_embed_keeps_sparse_ids(root):
    ids = [40210, 7, 99084, 7, -1]
    Path("ids.csv").write_text("".join(f"{root}/val{index:02d}.png,{value}\n" for index, value in enumerate(ids)))
    arrays = embed("data=filelist", "data.path=ids.csv")
    assert arrays["labels"].tolist() == ids and arrays["label_values"].tolist() == [7, 40210, 99084]
    assert arrays["classes"][arrays["labels"][:4]].tolist() == ["40210", "7", "99084", "7"]
