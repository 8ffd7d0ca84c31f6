"""`sslrun evaluate` and `sslrun embed`, as a user runs them."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier

import sslrun.apps.embed
import sslrun.apps.evaluate
import sslrun.commands.embed.rank
import sslrun.commands.evaluate.rank  # noqa: F401 - Imported for the forks.
from sslrun.evaluation import neighbours
from tests.support.commands import TINY, Command, difference, free_port, refused, saved_state, status_of, train
from tests.support.images import texture, write_classes, write_image
from tests.support.methods import full
from tests.support.ranks import wait_for

UNTRAINED = ["model=convnet", "model.width=4", "data.size=16"]
FINETUNE = ["eval=finetune", "train.batch_size=12", "train.steps=6", "data.workers=0"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trained on 101 images, with 23 for validation. Do not change the files."""
    root = tmp_path_factory.mktemp("evaluated")
    for split, count in (("train", 101), ("val", 23)):
        for index in range(count):
            # The colour tells the class, but for one image in eight, so that no score is perfect.
            pixels = texture(18 + index % 5, 22, seed=1000 * count + index) // 2
            pixels[..., (index + (index % 8 == 7)) % 3] += 90
            folder = root / split / ("ant", "bee", "cat")[index % 3]
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{index:03d}.png")
    data = ["data=folder", f"data.path={root / 'train'}", f"data.val_path={root / 'val'}"]
    train(*data, *TINY, "train.steps=4", "data.workers=0", f"run.dir={root / 'run'}")
    return root / "run"


def evaluate(*arguments, **options):
    """The result and the console's output."""
    output = Command("evaluate", "data.workers=0", *arguments, "out=scores.json", **options).wait()
    return json.loads(Path("scores.json").read_text()), output


def embed(*arguments):
    output = Command("embed", "data.workers=0", *arguments, "out=features.npz").wait()
    with np.load("features.npz") as arrays:
        return dict(arrays), output


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_101_images_give_101_rows_in_order_and_the_same_on_any_ranks(run):
    first, *others = (embed(f"run.dir={run}", "eval.batch_size=8", f"distributed.nproc={n}")[0] for n in (1, 2, 3))
    paths = sorted(run.parent.glob("train/*/*.png"))
    assert first["features"].shape == (101, 32) and first["features"].dtype == np.float32
    assert first["paths"].tolist() == list(map(str, paths))
    assert first["classes"][first["labels"]].tolist() == [path.parent.name for path in paths]
    for other in others:
        assert all(np.array_equal(first[key], other[key]) for key in first)


@pytest.mark.parametrize(
    "protocol",
    [
        "eval=knn",
        "eval=linear eval.epochs=20",
        "eval=linear eval.augment=true eval.epochs=2 eval.probe_batch_size=20",
        "eval=low_shot eval.shots=[1,8] eval.seeds=2",
        "eval=retrieval",
        "eval=health",
    ],
)
def test_scores_are_the_same_on_1_2_and_3_ranks(run, protocol):
    before, common = files_in(run), [f"run.dir={run}", "eval.batch_size=8", *protocol.split()]
    (first, output), *others = (evaluate(*common, f"distributed.nproc={ranks}") for ranks in (1, 2, 3))
    assert [scores for scores, _ in others] == [first, first] and files_in(run) == before
    assert first["images"]["train"] == 101 or "low_shot" in protocol
    headline = first["rankme"] if "health" in protocol else first["top1"]
    assert f"{headline:.2f}" in output and headline > (1 if "health" in protocol else 65)


def test_knn_equals_scikit_learns_on_the_embedded_features(run):
    bank, queries = (embed(f"run.dir={run}", f"eval.split={split}")[0] for split in ("train", "val"))
    peer = KNeighborsClassifier(7, metric="cosine", weights=lambda distance: np.exp(-distance / 0.2))
    expected = 100 * peer.fit(bank["features"], bank["labels"]).score(queries["features"], queries["labels"])
    scores, _ = evaluate(f"run.dir={run}", "eval.k=7", "eval.temperature=0.2")
    assert scores["top1"] == pytest.approx(expected) and scores["top5"] is None
    assert scores["images"] == {"train": 101, "val": 23} and scores["step"] == 4


def test_embed_equals_timms_features_with_published_weights():
    timm, hub = pytest.importorskip("timm"), pytest.importorskip("huggingface_hub")
    try:
        weights = hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    # The centre 7/8 of these is 224 pixels, so nothing is resampled and both networks see the same pixels.
    pictures = [Image.fromarray(texture(256, width, seed)) for seed, width in enumerate((256, 300, 340))]
    Path("photos").mkdir()
    for number, picture in enumerate(pictures):
        picture.save(f"photos/{number}.png")
    arrays, _ = embed("model=resnet18", f"model.weights={weights}", "data=folder", "data.path=photos")
    peer = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(
        224, crop_pct=0.875, mean=peer.default_cfg["mean"], std=peer.default_cfg["std"]
    )
    with torch.no_grad():
        expected = peer(torch.stack([transform(picture) for picture in pictures])).numpy()
    assert expected.max() > 1 and np.abs(arrays["features"] - expected).max() < 1e-4
    assert arrays["labels"].tolist() == [-1] * 3


@pytest.fixture
def damaged(run):
    """Overrides for a copy of the images with four files that cannot be read, and those files."""
    broken = [Path(name).absolute() for name in ("train/ant/000 é.png", "train/cat/zz.png", "val/bee/0.png")]
    broken.append(broken[0].with_name("001\tb.png"))
    for split in ("train", "val"):
        shutil.copytree(run.parent / split, split)
    for length, path in enumerate(broken, start=200):  # Equal files would be left out as being in both sets.
        path.write_bytes(Path("train/ant/000.png").read_bytes()[:length])
    return [f"run.dir={run}", "data.path=train", "data.val_path=val"], sorted(map(str, broken))


def test_unreadable_images_are_left_out_and_named(run, damaged):
    arguments, broken = damaged
    clean, _ = embed(f"run.dir={run}", "eval.batch_size=1")
    arrays, output = embed(*arguments, "eval.batch_size=1", "distributed.nproc=2", "data.workers=1")
    assert np.array_equal(arrays["features"], clean["features"]) and np.array_equal(arrays["labels"], clean["labels"])
    assert [Path(path).name for path in arrays["paths"]] == [Path(path).name for path in clean["paths"]]
    assert arrays["skipped"].tolist() == broken[:3] and "Left out 3 unreadable images" in output
    for protocol in (["eval=knn"], ["eval=linear", "eval.augment=true", "eval.epochs=1"]):
        scores, output = evaluate(*arguments, *protocol, "eval.batch_size=8", "distributed.nproc=2")
        assert scores["images"] == {"train": 101, "val": 23} and output.count("Left out 4 unreadable images") == 1
        assert [entry["path"] for entry in scores["skipped"]] == broken


def test_an_unknown_class_is_left_out_and_k_is_cut_to_the_bank(run):
    write_classes(Path("val"), 12, seed=1, classes=("ant", "dog", "cat"))
    scores, output = evaluate(f"run.dir={run}", "data.val_path=val", "eval.k=500")
    assert scores["images"] == {"train": 101, "val": 8} and scores["k"] == 101
    assert "4 of 12" in output and "'dog'" in output and "eval.k=500" in output and len(scores["warnings"]) == 2


def test_without_validation_images_retrieval_is_among_the_others_and_health_needs_no_labels(run):
    scores, _ = evaluate("eval=retrieval", f"run.dir={run}", f"data.path={run.parent / 'val'}")
    assert scores["queries"] == 23 and scores["images"] == {"train": 23}
    scores, _ = evaluate("eval=health", *UNTRAINED, f"data.path={run.parent / 'train/ant'}", "eval.images=20")
    assert scores["images"] == {"train": 20} and sum(scores["spectrum"]) == pytest.approx(1)


def test_the_svm_protocol_says_what_flatters_it(run):
    scores, output = evaluate(f"run.dir={run}", "eval=low_shot", "eval.classifier=svm", "eval.shots=34", "eval.seeds=1")
    assert scores["map"] == max(row["map"] for row in scores["by_shots"][0]["by_cost"])
    assert "chosen on the validation images" in output and "1 of 3 classes have fewer than 34" in output


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("evaluate", "No network is given"),
        ("evaluate run.dir=nowhere", "does not exist"),
        ("evaluate RUN eval=linaer", "Did you mean linear?"),
        ("evaluate RUN eval.k=0", "out of range"),
        ("evaluate RUN +eval.shots=3", "eval.shots is not a config key"),
        ("evaluate RUN out=scores.txt", "ends in .json"),
        ("evaluate RUN out=flat/0.png/scores.json", "not a folder that you can write to"),
        ("evaluate RUN out=ROOT/run/checkpoints/step-00000004/manifest.json", "would alter a run"),
        ("evaluate RUN data.path=flat data.val_path=flat", "data.path has no labels"),
        ("evaluate RUN data.path=ROOT/train", "Add data.val_path"),
        ("evaluate RUN data.val_path=flat distributed.nproc=2", "No image of data.val_path is in a class"),
        ("evaluate RUN data=demo train.batch_size=8", "train.batch_size has no effect"),
        ("evaluate RUN eval=linear views.flip_p=0", "Add eval.augment=true"),
        ("evaluate RUN eval=finetune eval.dir=ROOT/run", "holds the checkpoint"),
        ("evaluate RUN eval=finetune data.path=ROOT/train", "Add data.val_path"),
        ("embed RUN out=features.json", "ends in .npz"),
        ("embed RUN data.path=flat eval.split=val", "no validation images"),
        ("embed RUN data.path=broken distributed.nproc=2", "is readable"),
    ],
)
def test_bad_input_is_refused_with_its_cause(run, arguments, expected):
    write_image(Path("flat/0.png"))
    Path("broken").mkdir()
    Path("broken/0.png").write_bytes(Path("flat/0.png").read_bytes()[:100])
    command, *overrides = arguments.replace("RUN", "run.dir=ROOT/run").replace("ROOT", str(run.parent)).split()
    assert expected in refused(*overrides, command=command)
    assert sorted(os.listdir()) == ["broken", "flat"]


def test_the_default_file_is_named_after_the_settings_and_a_sweep_numbers_its_files(run):
    before = files_in(run)
    for k in (1, 2, 1):
        Command("evaluate", f"run.dir={run}", f"eval.k={k}").wait()
    assert sorted(json.loads(path.read_text())["k"] for path in Path("evaluations").glob("run-knn-*.json")) == [1, 2]
    Command("evaluate", "--multirun", f"run.dir={run}", "eval.k=3,4", "out=sweep.json").wait()
    assert [json.loads(Path(f"sweep-{job}.json").read_text())["k"] for job in (0, 1)] == [3, 4]
    assert files_in(run) == before


@pytest.mark.parametrize("protocol", [["eval=knn"], full(FINETUNE)])
def test_the_command_joins_the_ranks_of_a_launcher(run, protocol):
    common = [f"run.dir={run}", *protocol, "eval.batch_size=8", "data.workers=0"]
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [Command("evaluate", *common, "out=joined.json", env=env | {"RANK": str(rank)}) for rank in (0, 1)]
    first, second = (rank.wait() for rank in ranks)
    assert "2 x cpu" in first and "top-1" in first and not second
    assert json.loads(Path("joined.json").read_text())["top1"] == evaluate(*common, "distributed.nproc=2")[0]["top1"]


def slowly(seconds):
    def knn_scores(train, test, k, temperature, advance):
        Path("voting").touch()
        for _ in range(int(seconds * 20)):
            time.sleep(0.05)
            advance(0.5)
        return {"top1": 1.0, "top5": None, "mean_class_top1": 1.0}

    return lambda: setattr(neighbours, "knn_scores", knn_scores)


@pytest.mark.full
def test_the_waiting_ranks_do_not_time_out(run):
    scores, _ = evaluate(f"run.dir={run}", "distributed.nproc=2", "distributed.timeout_s=3", before=slowly(5))
    assert scores["top1"] == 1


def test_a_signal_ends_every_rank_and_keeps_the_older_result(run):
    Path("scores.json").write_text("older")
    command = Command("evaluate", f"run.dir={run}", "distributed.nproc=2", "out=scores.json", before=slowly(100))
    wait_for(Path("voting").exists)
    os.killpg(command.pid, signal.SIGINT)
    output = command.wait(1)
    assert "Stopped by SIGINT" in output and "Saving" not in output and "Traceback" not in output
    assert Path("scores.json").read_text() == "older" and not command.family()


def test_finetuning_starts_from_the_network_and_scores_its_classifier(run):
    before = files_in(run)
    still, _ = evaluate(f"run.dir={run}", *FINETUNE, "optim.lr=0")
    pretrained, tuned = saved_state(run), saved_state(still["dir"])
    weights = [key for key in pretrained if key.startswith("model/backbone.") and key.endswith("weight")]
    assert weights and all(torch.equal(pretrained[key], tuned[key]) for key in weights)

    scores, _ = evaluate(f"run.dir={run}", *FINETUNE, "train.steps=40", "optim.lr=0.02", "data.fraction=0.5")
    assert scores["dir"] != still["dir"] and files_in(run) == before
    assert scores["images"] == {"train": 51, "val": 23} and scores["top1"] > 70
    arrays, state = embed(f"run.dir={scores['dir']}", "eval.split=val")[0], saved_state(scores["dir"])
    logits = arrays["features"] @ state["model/head.weight"].numpy().T + state["model/head.bias"].numpy()
    assert scores["top1"] == pytest.approx(100 * (logits.argmax(axis=1) == arrays["labels"]).mean())


def test_finetuning_is_the_same_after_a_stop_on_other_engines_and_beside_unreadable_files(run, damaged):
    common = [*FINETUNE, "train.precision=fp64"]
    whole, _ = evaluate(f"run.dir={run}", *common, "eval.dir=whole")
    common += [*damaged[0], "data.max_bad_fraction=0.1"]
    output = Command("evaluate", *common, "train.stop_at=3", "distributed=fsdp", "distributed.nproc=2").wait()
    (folder,) = Path("evaluations").iterdir()
    assert status_of(folder)["step"] == 3 and "has stopped" in output and "top-1" not in output
    output = Command("evaluate", *common, "distributed=sharded_ddp", "distributed.nproc=3").wait()
    scores = json.loads(folder.with_suffix(".json").read_text())
    assert "Continuing from step 3" in output and difference("whole", folder) < 1e-9
    assert (scores["top1"], scores["images"], len(scores["skipped"])) == (whole["top1"], whole["images"], 4)


def test_a_finetuning_folder_refuses_other_weights_of_the_same_name(run):
    arguments = [
        *UNTRAINED,
        "model.weights=weights.pt",
        f"data.path={run.parent / 'train'}",
        *FINETUNE,
        "eval.dir=tuned",
    ]
    arguments.append(f"data.val_path={run.parent / 'val'}")
    Command("export", f"run.dir={run}", "out=weights.pt").wait()
    evaluate(*arguments)
    Command("export", *UNTRAINED, "out=weights.pt").wait()
    assert "started from other weights" in Command("evaluate", *arguments).wait(2)


def test_each_split_of_a_catalog_gets_its_own_result(run):
    splits = {
        name: [str(run.parent / folder)] for name, folder in (("train", "train"), ("val", "val"), ("test", "train"))
    }
    Path("catalog.json").write_text(json.dumps({"mine": splits}))
    for split in ("val", "test"):
        Command(
            "evaluate", f"run.dir={run}", "data=catalog", "data.path=catalog.json", f"data.val_split={split}"
        ).wait()
    assert len(os.listdir("evaluations")) == 2
