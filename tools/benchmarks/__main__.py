"""python -m tools.benchmarks NAME [arguments]. docs/performance.md has the results."""

import importlib
import sys

BENCHMARKS = {
    "speed": "four workloads beside lightly, stable-pretraining, the bare step and the matrix peak",
    "quality": "the time to a kNN accuracy on CIFAR-10, beside lightly's example",
    "limits": "the time to the first step, memory over a long run, and a contrastive loss on a large batch",
    "contention": "training on the CPU beside other busy processes",
    "pipeline": "the input pipeline on one core",
    "packed": "the input pipeline from a pack",
    "archives": "zip archives and Parquet files beside a folder",
    "scale": "millions of paths",
    "engines": "each engine's step time and memory",
    "ranks": "the host's work for a step and a save on 8, 64 and 512 ranks",
    "saving": "the cost of a checkpoint",
    "estimates": "the estimates of `sslrun check` against real runs",
    "knn": "kNN beside scikit-learn",
    "methods": "every method on CIFAR-10",
    "bank": "the memory that a bank for 1.3 million images adds to a rank",
    "adapting": "published networks before and after they adapt to EuroSAT, CIFAR-10 and CamVid",
    "frozen": "the time and the memory that frozen blocks save in a step",
    "distilling": "students of DINOv2-S on CIFAR-10, EuroSAT and CamVid",
    "distilling_speed": "distillation with and without the teacher's cache, beside lightly-train",
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in BENCHMARKS:
        sys.exit("\n".join([str(__doc__), "", *(f"  {name:18}{job}" for name, job in BENCHMARKS.items())]))
    name = sys.argv.pop(1)
    sys.argv[0] = f"python -m tools.benchmarks {name}"
    importlib.import_module(f"tools.benchmarks.{name}").main()
