"""The time that SimCLR on the convnet needs for a kNN accuracy on CIFAR-10, and what each of sslrun's parts adds.

DATA holds cifar10/train and cifar10/test, with class folders. Times leave out loading and scoring.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from sslrun.config.compose import compose_config
from tools.benchmarks import runs
from tools.benchmarks.peers.job import Job
from tools.benchmarks.peers.server import Peer
from tools.benchmarks.report import PEERS_PYTHON, best_device, print_machine, print_table
from tools.benchmarks.speed import EXAMPLE_WORKERS

TARGET = 60
_FULL_SIZE = ["views.stages=null", "train.epochs=8"]
EXAMPLE = [
    *_FULL_SIZE,
    *("loss.temperature=0.5", "views.global_scale=[0.08,1]", "views.hue=0.2"),
    *(f"views.{key}=0.8" for key in ("brightness", "contrast", "saturation")),
    *("optim.name=sgd", "optim.lr=0.06", "optim.momentum=0", "optim.weight_decay=0"),
    *("optim.warmup_fraction=0", "optim.final_lr_fraction=1"),
]
ABLATIONS = {
    "sslrun, its recipe at 32 px throughout": _FULL_SIZE,
    "sslrun, the settings of lightly's example": EXAMPLE,
}


def ours(overrides: list[str]) -> dict[str, float]:
    train, rows = compose_config(*overrides).train, runs.train(overrides)
    knn = [row["val/knn_top1"] for row in rows if "val/knn_top1" in row]
    return {"epochs": train.epochs, "seconds": max(runs.clock(rows, train.batch_size).values()), "knn": knn[-1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--peers-python", default=PEERS_PYTHON, help="the interpreter that has lightly")
    parser.add_argument("--device", choices=("cpu", "cuda"), default=best_device())
    parser.add_argument("--patience", type=float, default=5, help="lightly gets at least this many times our time")
    args = parser.parse_args()
    lightly, images = Peer("lightly", args.peers_python), args.data / "cifar10"
    print_machine(lightly.versions, device=args.device)
    common = ["recipe=simclr_cifar10_cpu", f"data.path={images / 'train'}", f"data.val_path={images / 'test'}"]
    common += ["eval.every_steps=1000000", f"distributed.device={args.device}", "distributed.nproc=1"]
    job = Job(compose_config(*common, *EXAMPLE).stored(), args.device, EXAMPLE_WORKERS, tuned=False, bf16=False)

    def results() -> Iterator[tuple[str, dict[str, float]]]:
        """One by one, so that each row is printed when it is known."""
        yield "sslrun, its recipe", (recipe := ours(common))
        yield "lightly's example", lightly.quality(job, TARGET, args.patience * recipe["seconds"])
        for name, overrides in ABLATIONS.items():
            yield name, ours([*common, *overrides])

    print_table(
        ["", "epochs", "seconds", "kNN top-1", f"reached {TARGET}"],
        (
            (name, r["epochs"], f"{r['seconds']:.1f}", f"{r['knn']:.1f}", "yes" if r["knn"] >= TARGET else "no")
            for name, r in results()
        ),
    )
