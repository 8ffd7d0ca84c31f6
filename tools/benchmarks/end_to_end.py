"""FOLDER [options]: the convnet workload of `speed` beside this environment's lightly, under its earlier name."""

import sys

from tools.benchmarks import speed

if __name__ == "__main__":
    only = ["--workloads=convnet", "--peers=lightly", f"--peers-python={sys.executable}"]
    speed.main([".", *only, "--small-images", *sys.argv[1:]])
