"""`sslrun compare` against `evaluate`, a run's own validation, and scipy."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from scipy import stats
from sklearn.neighbors import KNeighborsClassifier

from sslrun.commands.compare.rows import finished_rows
from sslrun.config.path_lists import with_quoted_items
from sslrun.evaluation.headline import IMAGE_SCORES, TOP1
from sslrun.models.convnet import ConvNet
from tests.support.commands import SMALL, TINY, Command, checkpoints, free_port, metrics, refused, train
from tests.support.masks import write_scenes
from tests.support.methods import small
from tests.support.ranks import wait_for

UNTRAINED = "{name:convnet,width:2,size:16}"


@pytest.fixture(scope="module")
def run(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run (1e3) [é]"
    # A run validates in its own precision, which is bf16 on some processors, and `compare` scores in fp32.
    train(*images, *TINY, "train.steps=3", "seed=5", "train.precision=fp32", f"run.dir={folder}")
    return folder


def untimed(before=lambda: None):
    """Return a function that spares the test the timing's repeats."""

    def prepare():
        from sslrun.commands.compare import rank

        rank._TIMED_SECONDS = 0
        before()

    return prepare


def compare(models, *arguments, before=lambda: None):
    listing = f"compare.models=[{','.join(map(str, models))}]"
    output = Command("compare", listing, "data.workers=0", "out=c.json", *arguments, before=untimed(before)).wait()
    return json.loads(Path("c.json").read_text())["rows"], output


def evaluate(*arguments):
    Command("evaluate", *arguments, "data.workers=0", "out=e.json").wait()
    return json.loads(Path("e.json").read_text())


def knn_hits(*network):
    arrays = []
    for split in ("train", "val"):
        Command("embed", *network, f"eval.split={split}", "data.workers=0", "out=f.npz").wait()
        arrays.append(dict(np.load("f.npz")))
    knn = KNeighborsClassifier(20, metric="cosine", weights=lambda distances: np.exp((1 - distances) / 0.07))
    knn.fit(arrays[0]["features"], arrays[0]["labels"])
    return 100.0 * (knn.predict(arrays[1]["features"]) == arrays[1]["labels"])


def test_a_run_its_export_and_its_start_on_the_runs_own_images(run, images):
    Command("export", f"run.dir={run}", "out=w.pt").wait()
    (of_run, of_export), output = compare([run, "w.pt"])
    assert [of_run["model"], of_export["model"]] == [str(run), "w.pt"] and "start" not in of_export
    trained = knn_hits(f"run.dir={run}")
    start = knn_hits("model=convnet", "model.width=4", "data.size=16", "seed=5", *images)
    assert of_run["top1"] == of_export["top1"] == pytest.approx(trained.mean())
    assert of_run["standard_error"] == pytest.approx(stats.sem(trained))
    assert of_run["start"]["top1"] == pytest.approx(start.mean()) == metrics(run, "val/knn_top1")[0][1]
    assert of_run["against_start"]["standard_error"] == pytest.approx(stats.sem(trained - start))
    assert of_export["against_first"] == {
        "difference": 0,
        "standard_error": 0,
        "p": 1,
        "verdict": "no measurable change",
    }
    weights = [tensor for name, tensor in torch.load("w.pt").items() if name.endswith(("weight", "bias"))]
    assert of_run["parameters"] == sum(tensor.numel() for tensor in weights)
    assert of_run["size"] == 16 and of_run["images_per_second"] > 0 and IMAGE_SCORES not in Path("c.json").read_text()
    assert f"{of_run['top1']:.2f} +- {of_run['standard_error']:.2f}" in output and "its start, untrained" in output


@pytest.mark.slow
def test_the_start_of_a_run_from_weights_is_those_weights(run, images):
    Command("export", f"run.dir={run}", "out=w.pt").wait()
    train(*images, *TINY, "model=convnet", "model.weights=w.pt", "train.steps=1", "run.dir=b")
    (row,), output = compare(["b"], "eval=retrieval")
    assert row["start"]["map"] == evaluate(f"run.dir={run}", "eval=retrieval")["map"] != row["map"]
    assert "is newer than" not in output
    Path("w.pt").touch()
    assert "w.pt is newer than the run's checkpoint" in compare(["b"])[1]


@pytest.mark.slow
def test_the_start_is_the_checkpoint_that_another_run_had_then(images):
    parent = [*images, *TINY, "train.steps=4", "checkpoint.keep=5", "run.dir=parent"]
    child = [*images, *TINY, "model=convnet", "model.weights=parent", "train.steps=2", "run.dir=child"]
    train(*parent, "train.stop_at=1")
    then = evaluate("run.dir=parent", "eval=retrieval")["map"]
    train(*child, "train.stop_at=1")
    train(*parent)
    train(*child)
    assert compare(["child"], "eval=retrieval")[0][0]["start"]["map"] == then
    shutil.rmtree("parent/checkpoints/step-00000001")
    assert "no longer there" in compare(["child"], "eval=retrieval")[0][0]["start"]["error"]


@pytest.mark.full
def test_the_default_protocol_follows_the_images(images):
    labelled = images[1]
    assert compare([UNTRAINED], labelled)[0][0]["protocol"] == "retrieval"
    assert compare([UNTRAINED], f"{labelled}/ant")[0][0]["protocol"] == "health"
    scenes = write_scenes(Path("scenes").absolute())
    assert compare([UNTRAINED], *scenes)[0][0]["protocol"] == "segmentation"
    for_both = refused(f"compare.models=[{UNTRAINED},{UNTRAINED}]", labelled, "eval=knn", command="compare")
    assert for_both.startswith("error: eval=knn needs labelled validation images")


@pytest.mark.full
def test_the_start_keeps_the_runs_patches_at_another_size(images):
    train(*images, *SMALL, *small("simclr", vit=True), "model.patch_size=null", "train.steps=1", "run.dir=vit")
    (row,), _ = compare(["vit"], "data.size=48")
    assert row["start"]["size"] == 48 and row["start"]["parameters"] == row["parameters"]


def failing_by_width():
    forward = ConvNet.forward

    def fail(self, *arguments):
        width = self.layers[0].conv.out_channels
        if width == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        if width == 6:
            torch.empty(2**50)
        if width == 7:
            raise ValueError("a fault in the model")
        return forward(self, *arguments)

    ConvNet.forward = fail


def test_each_failing_model_gets_a_row_that_says_why(images):
    Path("cut.pt").write_bytes(b"PK\3\4")
    broken = [f"{{name:convnet,width:{width}}}" for width in (5, 6, 7)]
    rows, output = compare([*broken, "gone", "cut.pt", UNTRAINED], *images, "data.size=16", before=failing_by_width)
    table = output[output.index("top-1 %") :].splitlines()[1:]
    for row, line, cause in zip(
        rows, table, ["SIGKILL", "out of memory", "a fault in", "gone", "cut.pt"], strict=False
    ):
        assert cause in row["error"] and "top1" not in row and cause in line.partition("failed:")[2]
    assert len(rows) == 6 and rows[-1]["top1"] > 0 and "against_first" not in rows[-1]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "needs a list of models"),
        ("compare.models=[]", "needs a list of models"),
        ("compare.models=[a] model.depth=1", "{weights:FILE,KEY:VALUE}"),
        ("compare.models=[a] compare.strat=false", "compare.start"),
        ("compare.models=[a] data.path=nowhere", "nowhere"),
        ("compare.models=[a] out=a.csv", "ends in .json"),
        ("compare.models=[a,b]", "No model could be scored"),
    ],
)
def test_refused(arguments, expected):
    assert expected in refused(*arguments.split(), command="compare")
    assert not os.listdir()


def test_the_ranks_of_a_launcher_are_refused():
    env = {"WORLD_SIZE": "2", "RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    assert "distributed.nproc" in refused("compare.models=[a]", command="compare", env=env)


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("[hf://a/b-1.5@main, runs/x]", ["hf://a/b-1.5@main", "runs/x"]),
        ("[1e3,007,null,true]", ["1e3", "007", "null", "true"]),
        ("[my run (2),lr=0.1/a[1],it's,é#;&,back\\]", ["my run (2)", "lr=0.1/a[1]", "it's", "é#;&", "back\\"]),
        ("['a,b',\"c,d\",]", ["a,b", "c,d"]),
        ("[{weights:hf://a/b,options:{x:[1,2]}},c]", [{"weights": "hf://a/b", "options": {"x": [1, 2]}}, "c"]),
        ("a,b", ["a", "b"]),
    ],
)
def test_any_path_survives_hydras_grammar(typed, expected):
    override = with_quoted_items(f"compare.models={typed}", "compare.models")
    assert OverridesParser.create().parse_override(override).value() == expected


def row_of(scores):
    return {"top1": float(np.mean(scores)), IMAGE_SCORES: list(scores), "skipped": []}


@pytest.mark.parametrize(
    ("gained", "lost", "verdict"), [(12, 1, "better"), (1, 12, "worse"), (4, 0, "no measurable change")]
)
def test_the_verdict_is_mcnemars(gained, lost, verdict):
    now = [100] * gained + [0] * lost + [100, 0] * 20
    before = [0] * gained + [100] * lost + [100, 0] * 20
    paired = finished_rows([row_of(now) | {"start": row_of(before)}], TOP1)[0]["against_start"]
    assert paired["verdict"] == verdict and paired["p"] == pytest.approx(stats.binomtest(lost, gained + lost).pvalue)


def test_graded_scores_get_a_paired_t_test_and_other_images_get_none():
    before = np.random.default_rng(0).uniform(0, 90, 30)
    now = before + np.random.default_rng(1).normal(1, 2, 30)
    rows = finished_rows([row_of(before), row_of(now), row_of(now) | {"skipped": ["a.png"]}], TOP1)
    assert rows[1]["against_first"]["p"] == pytest.approx(stats.ttest_rel(now, before).pvalue)
    assert rows[2]["against_first"]["p"] is None


PROTOCOLS = {
    "linear": ("top1", "eval.epochs=3"),
    "low_shot": ("top1", "eval.shots=[1,2] eval.seeds=2"),
    "finetune": ("top1", "train.batch_size=12 train.steps=2 eval.dir=tuned"),
    "retrieval": ("map", ""),
    "health": ("rankme", ""),
    "segmentation": ("miou", ""),
}


@pytest.mark.full
@pytest.mark.parametrize("name", PROTOCOLS)
def test_each_protocol_on_two_ranks_scores_as_evaluate_does(run, name):
    key, more = PROTOCOLS[name]
    keys = [f"eval={name}", *more.split(), "seed=3"]
    if name == "segmentation":
        keys += write_scenes(Path("scenes").absolute())
    (row,), _ = compare([run], *keys, "distributed.nproc=2")
    shutil.rmtree("tuned", ignore_errors=True)
    assert row[key] == pytest.approx(evaluate(f"run.dir={run}", *keys)[key])
    assert row["against_start"]["difference"] == row[key] - row["start"][key]
    assert (row["standard_error"] is None) == (name == "health")


@pytest.mark.slow
def test_a_pattern_the_best_checkpoint_and_the_default_file(run):
    shutil.copytree(run, "sweep/0")
    shutil.copytree(checkpoints(run)[-1], "sweep/1")
    arguments = ["compare.models=[sweep/*]", "compare.start=false", "run.checkpoint=best", "data.workers=0"]
    Command("compare", *arguments, before=untimed()).wait()
    (out,) = Path("evaluations").glob("compare-knn-*.json")
    rows = json.loads(out.read_text())["rows"]
    assert [row["model"] for row in rows] == ["sweep/0", "sweep/1"] and "start" not in rows[0]
    assert "/best/" in rows[0]["config"]["model"]["weights"]


@pytest.mark.slow
def test_a_signal_ends_the_whole_comparison(images):
    def wait_in_the_second():
        forward = ConvNet.forward

        def signalled(self, *arguments):
            if self.layers[0].conv.out_channels == 3:
                Path("second").touch()
                wait_for(Path("signalled").exists)
            return forward(self, *arguments)

        ConvNet.forward = signalled

    models = f"compare.models=[{UNTRAINED},{{name:convnet,width:3,size:16}},third]"
    command = Command("compare", models, *images, "data.workers=0", "out=c.json", before=untimed(wait_in_the_second))
    wait_for(Path("second").exists)
    os.kill(command.pid, signal.SIGTERM)
    Path("signalled").touch()
    output = command.wait(1)
    assert "== third" not in output and "top-1 %" in output and not Path("c.json").exists()


def test_less_than_a_point_of_miou_is_no_change():
    headline = TOP1._replace(key="miou")
    for loss, verdict in ((0.5, "no measurable change"), (1.5, "worse")):
        scores = {"start": [50, 51, 52, 53], "run": [50 - loss, 51.01 - loss, 52 - loss, 53 - loss]}
        start, run = ({"miou": sum(row) / 4, IMAGE_SCORES: row, "skipped": {}} for row in scores.values())
        (row,) = finished_rows([run | {"start": start}], headline)
        assert row["against_start"]["p"] < 0.001 and row["against_start"]["verdict"] == verdict


@pytest.mark.slow
def test_a_model_may_have_its_own_normalisation(images):
    rows, _ = compare([UNTRAINED, "{name:convnet,width:2,size:16,mean:[0.1,0.2,0.3]}"], *images)
    assert [row["config"]["data"]["mean"][0] for row in rows] == [0.485, 0.1]
