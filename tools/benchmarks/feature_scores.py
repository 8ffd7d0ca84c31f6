"""Prints a run's kNN and linear scores and its untrained network's as JSON: RUN DATA CACHE.

It does what four calls of `sslrun evaluate` would, with half of the forward passes or fewer.
"""

import dataclasses
import functools
import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import torch

from sslrun.data.config import DataConfig
from sslrun.data.loading.loader import Loader
from sslrun.data.sampler import samples_at
from sslrun.data.splits import open_splits
from sslrun.data.views.config import ViewsConfig
from sslrun.evaluation.accuracy import Labelled
from sslrun.evaluation.config import EvalConfig
from sslrun.evaluation.linear_probe import linear_scores
from sslrun.evaluation.neighbours import knn_scores
from sslrun.evaluation.protocols.linear import LinearConfig
from sslrun.runtime.atomic_files import write_atomically
from sslrun.runtime.hardware import keep_freed_memory
from sslrun.runtime.precision import Precision
from sslrun.weights.config import NetworkChoice, NetworkRunConfig
from sslrun.weights.network import Network, load_network


@torch.no_grad()
def scores(network: Network, folder: Path) -> dict[str, float]:
    data = DataConfig("folder", str(folder / "train"), str(folder / "test"), network.preprocessing.size)
    splits = open_splits(data)
    sets = []
    for source in (splits.train, splits.val):
        assert source is not None
        loader = Loader(source, data, ViewsConfig(), Precision("fp32", torch.device("cpu")), workers=0)
        plan = [samples_at(indices, 0, 0) for indices in np.array_split(np.arange(len(source)), len(source) // 128)]
        batches = [(network.backbone(b.views[0]), b.labels) for b in loader.centered(plan, range(len(plan)))]
        sets.append(Labelled(*map(torch.cat, zip(*batches, strict=True))))
    knn = functools.partial(knn_scores, k=EvalConfig.k, temperature=EvalConfig.temperature)
    return {"knn": knn(*sets)["top1"], "linear": linear_scores(sets[0], sets[1], LinearConfig())["top1"]}


def main(run: Path, data: Path, cache: Path) -> None:
    keep_freed_memory()
    trained = load_network(NetworkChoice(NetworkRunConfig(str(run))))
    model = dataclasses.replace(trained.model, weights=None)
    # Methods with the same backbone start from the same weights.
    known = cache / f"untrained-{hashlib.sha256(repr(model).encode()).hexdigest()[:8]}.json"
    if not known.exists():
        untrained = load_network(NetworkChoice(NetworkRunConfig(), model, size=trained.preprocessing.size))
        write_atomically(known, json.dumps(scores(untrained, data)))
    print(json.dumps({"untrained": json.loads(known.read_text()), "trained": scores(trained, data)}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
