"""`sslrun.load` on exports. tests/weights/test_export.py loads one of every backbone and format."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import sslrun
from sslrun.errors import UserError
from tests.support.commands import ROOT, SMALL, Command, refused, train
from tests.support.methods import small
from tests.support.ranks import on_ranks


@pytest.fixture
def _exports():
    shutil.copytree(ROOT / "tests/compatibility/release_1/exports", ".", dirs_exist_ok=True)


def change_sidecar(export, **changes):
    path = Path(f"{export}.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_vit_keeps_its_features_through_another_size_and_an_export_of_an_export(images):
    normalization = ["data.mean=[0.1,0.2,0.3]", "data.std=[0.5,0.6,0.7]"]
    train(*images, *SMALL, *small("dino", vit=True), "model.registers=2", *normalization, "train.steps=2", "run.dir=a")
    Command("export", "run.dir=a", "data.size=24", "out=first.safetensors").wait()
    Command("export", "model.weights=first.safetensors", "out=second.pt").wait()
    pixels = torch.randn(2, 3, 24, 24, generator=torch.Generator().manual_seed(0))
    expected = sslrun.load("a")[0](pixels)
    for export in ("first.safetensors", "second.pt"):
        backbone, preprocess = sslrun.load(export)
        assert (preprocess.size, preprocess.mean, preprocess.std) == (24, [0.1, 0.2, 0.3], [0.5, 0.6, 0.7])
        torch.testing.assert_close(backbone(pixels), expected, atol=1e-5, rtol=0)


@pytest.mark.usefixtures("_exports")
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"sslrun_export": 3}, "written by a later sslrun"),
        ({"sslrun_export": "one"}, "damaged.*no version"),
        ({"size": None}, "damaged.*size=null must be a whole number"),
        ({"mean": [0.5, 0.5]}, "damaged.*mean"),
        ({"std": [1, 0, 1]}, "damaged.*std=0.0 is out of range"),
        ({"model": None}, "damaged.*none of this version's models"),
        ({"model": {"name": "convnet", "width": "wide"}}, "damaged.*model.width=wide"),
        ({"model": {"name": "convnet", "height": 1}}, "damaged.*model.height is not a config key"),
        ({"model": {"name": "convnet", "width": 5}}, "does not fit"),
    ],
)
def test_a_wrong_sidecar_is_refused(changes, expected):
    change_sidecar("backbone.pt", **changes)
    with pytest.raises(UserError, match=expected):
        sslrun.load("backbone.pt")


@pytest.mark.usefixtures("_exports")
@pytest.mark.parametrize(
    "content", [b"", b'{"sslrun_export": 1, "si', b"[1]", b"\xff\xfe\xfd", b'{"sslrun_export": 1}']
)
def test_an_unreadable_sidecar_is_refused(content):
    Path("backbone.pt.json").write_bytes(content)
    with pytest.raises(UserError, match=r"backbone\.pt\.json' is damaged"):
        sslrun.load("backbone.pt")


@pytest.mark.usefixtures("_exports")
def test_a_missing_sidecar_and_a_choice_of_checkpoint_are_refused():
    with pytest.raises(UserError, match="chooses among a run's checkpoints"):
        sslrun.load("backbone.pt", checkpoint="best")
    Path("backbone.pt.json").unlink()
    with pytest.raises(UserError, match=r"has no backbone\.pt\.json beside it"):
        sslrun.load("backbone.pt")


@pytest.mark.usefixtures("_exports")
def test_a_sidecar_cannot_have_a_module_imported(monkeypatch):
    Path("bystander.py").write_text("")
    monkeypatch.syspath_prepend(Path.cwd())
    change_sidecar("backbone.pt", model={"name": "bystander.Net"})
    with pytest.raises(UserError, match="none of this version's models"):
        sslrun.load("backbone.pt")
    assert "bystander" not in sys.modules


def misuse_onnx():
    # The graph is all that is needed, also where a user's package defined the backbone.
    change_sidecar("backbone.onnx", model={"name": "not_installed.Net"})
    backbone, _ = sslrun.load("backbone.onnx")
    with pytest.raises(UserError, match=r"shape \[3, 16, 16\], not \[1, 3, 20, 20\]"):
        backbone(torch.zeros(1, 3, 20, 20))
    change_sidecar("backbone.onnx", size=20)
    with pytest.raises(UserError, match="it has size 20"):
        sslrun.load("backbone.onnx")
    Path("backbone.onnx").write_bytes(Path("backbone.onnx").read_bytes()[:1000])
    with pytest.raises(UserError, match="onnxruntime cannot load"):
        sslrun.load("backbone.onnx")


@pytest.mark.usefixtures("_exports")
def test_the_limits_of_onnx_are_explained():
    assert "only sslrun.load opens" in refused("model.weights=backbone.onnx", "out=a.pt", command="export")
    # In a fork, because onnxruntime starts threads, and later tests fork from this process.
    on_ranks(1, misuse_onnx)


def test_what_is_no_path_is_refused():
    with pytest.raises(UserError, match="takes a path, and got a NoneType"):
        sslrun.load(None)
