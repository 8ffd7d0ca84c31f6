"""`evaluate eval=segmentation` and `embed eval.features=patches`, as a user runs them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file
from sklearn.metrics import confusion_matrix, jaccard_score
from sklearn.neighbors import NearestNeighbors

from sslrun.models.config import ConvNetConfig
from sslrun.models.convnet import ConvNet
from tests.support.commands import TINY, Command, refused, train
from tests.support.masks import write_scenes

CONVNET = ["model=convnet", "model.width=4", "data.size=32", "data.workers=0"]


def segment(*keys, out="scores.json", **options):
    Command("evaluate", "eval=segmentation", *keys, f"out={out}", **options).wait()
    return json.loads(Path(out).read_text())


def saved_convnet():
    torch.manual_seed(0)
    network = ConvNet(ConvNetConfig("convnet", width=4)).eval().requires_grad_(False)
    save_file(network.state_dict(), "weights.safetensors")
    return network


def patches_and_masks(network, split):
    """The images have the right size as they are, and a patch is 8 x 8 pixels."""
    for path in sorted(Path(split, "images").iterdir()):
        pixels = (np.array(Image.open(path)) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        patches = network.double().layers(torch.from_numpy(pixels).permute(2, 0, 1)[None])[0].permute(1, 2, 0)
        yield patches.numpy(), np.array(Image.open(Path(split, "masks", path.name)))


def test_patch_knn_equals_a_plain_version_scored_by_scikit_learn():
    data = write_scenes(".", shapes=[(32, 48), (64, 32), (32, 32)])
    network = saved_convnet()
    features = []
    shares = []
    for patches, mask in patches_and_masks(network, "train"):
        for row, column in np.ndindex(patches.shape[:2]):
            counts = np.bincount(mask[8 * row : 8 * row + 8, 8 * column : 8 * column + 8].ravel(), minlength=3)[:3]
            features.append(patches[row, column])
            shares.append(counts / counts.sum())
    bank = NearestNeighbors(n_neighbors=30, metric="cosine").fit(features)
    truth = []
    prediction = []
    for patches, mask in patches_and_masks(network, "val"):
        distances, neighbours = bank.kneighbors(patches.reshape(-1, 32))
        weights = np.exp(-distances / 0.02)
        votes = np.einsum("pk,pkc->cp", weights / weights.sum(axis=1, keepdims=True), np.array(shares)[neighbours])
        resized = F.interpolate(torch.tensor(votes).view(1, 3, *patches.shape[:2]), mask.shape, mode="bilinear")
        truth.extend(mask[mask != 255])
        prediction.extend(resized[0].argmax(dim=0).numpy()[mask != 255])

    scores = segment(*data, *CONVNET, "model.weights=weights.safetensors", "train.precision=fp64", "eval.batch_size=3")
    assert scores["confusion"] == confusion_matrix(truth, prediction).tolist()
    assert scores["miou"] == pytest.approx(100 * jaccard_score(truth, prediction, average="macro"), abs=1e-12)
    assert scores["miou"] > 40  # Guessing gives 20.
    assert (scores["bank_size"], scores["classes"], scores["images"]) == (len(features), 3, {"train": 13, "val": 7})
    assert Image.open(scores["picture"]).height > 7 * 200


@pytest.mark.parametrize("head", ["knn", pytest.param("linear", marks=pytest.mark.slow)])
def test_the_number_of_ranks_changes_nothing(head):
    keys = [*write_scenes("."), *CONVNET, f"eval.head={head}", "eval.bank_size=100", "eval.batch_size=3"]
    whole = Path("val/images/002.png").read_bytes()
    Path("val/images/002.png").write_bytes(whole[:-500])  # Its header is sound.
    Path("train/images/001.png").write_bytes(b"")
    results = []
    for ranks in (1, 2, 3):
        scores = segment(*keys, f"distributed.nproc={ranks}", f"data.workers={ranks % 2}")
        results.append([scores[key] for key in ("miou", "confusion", "bank_size", "images", "skipped")])
        results[-1].append(Path("scores.png").read_bytes())
    assert results[0] == results[1] == results[2]
    assert scores["bank_size"] == 100 < scores["bank_available"]
    assert scores["images"] == {"train": 12, "val": 6} and len(scores["skipped"]) == 2


@pytest.mark.slow
def test_more_ranks_than_batches():
    keys = [*write_scenes(".", train=1, val=1), *CONVNET]
    assert segment(*keys, "distributed.nproc=3")["confusion"] == segment(*keys)["confusion"]


def test_a_missing_mask_and_features_that_are_not_finite_are_named_on_two_ranks():
    keys = ["eval=segmentation", *write_scenes(".", val=2), *CONVNET, "distributed.nproc=2"]
    network = saved_convnet()
    network.layers[0].conv.weight.fill_(3e38)
    save_file(network.state_dict(), "weights.safetensors")
    assert ".png' is not finite" in refused(*keys, "model.weights=weights.safetensors", command="evaluate")
    Path("val/masks/001.png").unlink()
    assert "val/images/001.png' needs" in refused(*keys, command="evaluate")


def test_a_key_of_the_other_head_is_refused():
    message = refused("eval=segmentation", "model=convnet", "eval.head=linear", "eval.k=3", command="evaluate")
    assert "eval.k has no effect with eval.head=linear" in message


def test_embedded_patches_are_the_feature_map():
    data = write_scenes(".", shapes=[(32, 32)])
    network = saved_convnet()
    keys = [*data, *CONVNET, "model.weights=weights.safetensors", "eval.batch_size=4", "distributed.nproc=2"]
    Command("embed", *keys, "eval.features=patches", "out=patches.npz").wait()
    expected = np.stack([patches for patches, _ in patches_and_masks(network, "train")])
    assert expected.shape == (13, 4, 4, 32)
    np.testing.assert_allclose(np.load("patches.npz")["features"], expected, atol=1e-6)


def test_patches_that_would_not_fit_are_refused_beforehand():
    keys = ["model=convnet", "model.width=4", "eval.features=patches", "out=patches.npz"]

    def small_disk():
        usage = shutil.disk_usage(".")._replace(free=2**20)
        shutil.disk_usage = lambda _: usage

    message = refused(*keys, "data.size=32", command="embed", before=small_disk)
    assert "[10000, 4, 4, 32] in float32 is 19.5 MiB" in message and "at most 512 images" in message
    assert not list(Path().iterdir())


@pytest.mark.full
def test_dinov2_segments_camvid(real_images):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("facebook/dinov2-small", "model.safetensors")
    except OSError:
        pytest.skip("cannot download facebook/dinov2-small")
    root = real_images("camvid.tar.xz") / "camvid"
    keys = [f"data.path={root}/train/images", f"data.val_path={root}/val/images"]
    keys += [f"data.masks={root}/train/masks", f"data.val_masks={root}/val/masks", "data.size=168"]
    Command("evaluate", "eval=segmentation", "model.weights=hf://facebook/dinov2-small", *keys, "out=s.json").wait(
        0, 900
    )
    assert json.loads(Path("s.json").read_text())["miou"] > 52


@pytest.mark.slow
def test_a_runs_masks_come_with_its_ignore_index():
    keys = [*write_scenes("."), *TINY, "train.steps=1", "eval.every_steps=0", "eval.ignore_index=null"]
    train(*keys, "run.dir=run")
    assert segment("run.dir=run")["class_names"] == ["0", "1", "2", "255"]
    assert segment("run.dir=run", "eval.ignore_index=255")["class_names"] == ["0", "1", "2"]
    Command("compare", "compare.models=[run]", "compare.start=false", "out=c.json").wait()
    assert json.loads(Path("c.json").read_text())["rows"][0]["class_names"] == ["0", "1", "2", "255"]


def test_a_key_of_another_protocol_names_that_protocol():
    assert "It goes with eval=segmentation" in refused("model=convnet", "eval.ignore_index=0", command="evaluate")
