from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision.transforms.v2 as T
from sklearn.neighbors import KNeighborsClassifier
from torchvision.datasets import ImageFolder

from sslrun.commands.train.method import build_method
from sslrun.data.loading.loader import Loader
from sslrun.data.splits import open_splits
from sslrun.diagnostics.validation import Validator
from sslrun.evaluation.neighbours import KnnClassifier
from tests.support.commands import CONFIG_DIR, SMALL, TINY, difference, metrics, saved_state, train
from tests.support.images import write_classes, write_image
from tests.support.objects import assert_same, config_of, started_learner, state_copy
from tests.support.ranks import ENGINES, on_ranks


def scikit_learn(bank, labels, k, temperature=0.07):
    classifier = KNeighborsClassifier(k, metric="cosine", weights=lambda distance: np.exp((1 - distance) / temperature))
    return classifier.fit(bank, labels)


@pytest.mark.parametrize(("k", "temperature"), [(1, 0.07), (20, 0.07), (500, 1.0), (20, 0.002)])
def test_knn_equals_scikit_learns(k, temperature):
    torch.manual_seed(0)
    bank, labels, queries = torch.randn(300, 8).double(), torch.randint(7, (300,)), torch.randn(200, 8).double()
    expected = scikit_learn(bank, labels, min(k, 300), temperature).predict(queries)
    assert KnnClassifier(bank, labels, k, temperature).predict(queries).tolist() == expected.tolist()


def test_the_reported_accuracy_is_that_of_the_saved_network(images):
    overrides = [*images, *TINY, "data.size=18", "train.steps=3", "train.precision=fp64", "eval.k=5"]
    train(*overrides, "run.dir=run", "distributed.nproc=2")
    config = config_of(*overrides)
    method = build_method(config).double().eval()
    method.load_state_dict({k[6:]: v for k, v in saved_state("run").items() if k.startswith("model/")})

    def centre(image):
        side = min(image.size)
        square = T.functional.crop(
            T.ToImage()(image), (image.height - side) // 2, (image.width - side) // 2, side, side
        )
        return T.Normalize(config.data.mean, config.data.std)(T.Resize(18)(square).double() / 255)

    def features(path):
        pictures, labels = zip(*ImageFolder(path, centre), strict=True)
        return method.backbone(torch.stack(pictures)).detach(), labels

    expected = scikit_learn(*features(config.data.path), 5).score(*features(config.data.val_path))
    assert metrics("run", "val/knn_top1")[-1] == (3, pytest.approx(100 * expected))


def validate(config):
    learner, steps = started_learner(config, 1)
    learner.step(*steps[0])
    splits, seen = open_splits(config.data), []
    loaders = [
        Loader(source, config.data, config.views, learner.engine.precision, 0) for source in (splits.train, splits.val)
    ]
    validator = Validator(config.eval, learner.method, learner.engine, *loaders, 4, config.seed)
    loss = learner.method.loss
    learner.method.loss = lambda outputs, progress: (seen.append(len(outputs["projections"])), loss(outputs, progress))[
        1
    ]
    state, gradients = state_copy(learner), [shard.grad.clone() for shard in learner.engine.shards.values()]
    values = validator(steps[0][1], lambda: None).metrics
    assert_same((state_copy(learner), [shard.grad for shard in learner.engine.shards.values()]), (state, gradients))
    assert learner.method.training
    return values, seen


@pytest.mark.parametrize("engine", ENGINES)
def test_each_image_counts_once_with_unequal_and_idle_ranks(images, engine):
    config = config_of(*images, *TINY, "train.precision=fp64", "eval.batch_size=14", f"distributed={engine}")
    ((expected, _),) = on_ranks(1, validate, config)
    results = on_ranks(3, validate, config)
    assert [seen for _, seen in results] == [[14], [9], []]
    assert [values for values, _ in results] == [pytest.approx(expected, abs=1e-10, rel=0)] * 3


@pytest.mark.parametrize("engine", [*ENGINES, "fsdp distributed.reshard_after_forward=false"])
def test_validation_does_not_change_the_training(images, engine):
    common = [
        *images,
        *SMALL,
        "model.width=4",
        "loss=probe",
        "loss.dropout=0.2",
        "train.steps=4",
        "distributed.nproc=3",
    ]
    common += [*f"distributed={engine}".split(), *CONFIG_DIR]
    train(*common, "run.dir=with", "eval.every_steps=1", "eval.batch_size=16", "eval.bank_size=20")
    train(*common, "run.dir=without", "eval.every_steps=0")
    assert difference("with", "without") == 0
    assert [step for step, _ in metrics("with", "val/loss")] == [0, 1, 2, 3, 4] and not metrics("without", "val/loss")


def test_the_bank_is_capped(images):
    train(*images, *TINY, "train.steps=1", "eval.bank_size=1", "run.dir=run")
    # One neighbour can name only one of the three classes, of 8, 8 and 7 images.
    assert {round(value * 23 / 100) for _, value in metrics("run", "val/knn_top1")} <= {7, 8}


def test_without_labels_there_is_only_the_loss():
    for index in range(12):
        write_image(Path("flat") / f"{index}.png", seed=index)
    train("data=folder", "data.path=flat", "data.val_path=flat", *TINY, "train.steps=2", "run.dir=run")
    assert len(metrics("run", "val/loss")) == 3 and not metrics("run", "val/knn_top1")


def test_unreadable_validation_images_are_left_out(images):
    write_classes(Path("val"), 10, seed=1)
    common = [*images, *TINY, "data.val_path=val", "train.steps=1", "eval.batch_size=2", "data.max_bad_fraction=0.5"]
    train(*common, "run.dir=clean")
    for name in ("zz1.png", "zz2.png"):  # A whole batch.
        Path("val/cat", name).write_bytes(b"")
    train(*common, "run.dir=dirty", "distributed=fsdp", "distributed.nproc=2", "data.cache_mb=0")
    for key in ("val/loss", "val/knn_top1"):
        assert metrics("dirty", key)[0] == pytest.approx(metrics("clean", key)[0], rel=1e-5)
    assert Path("dirty/skipped.tsv").read_text().count("the file is empty") == 2
