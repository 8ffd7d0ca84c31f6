"""What `sslrun check` estimates, beside the real run with the same arguments."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tools.benchmarks.report import print_machine, print_table

CASES = {
    "convnet": ["model=convnet", "train.steps=150"],
    "vit_tiny": [
        "model=vit_tiny",
        "train.steps=60",
        "train.batch_size=32",
        "eval.bank_size=1000",
        "eval.every_steps=60",
    ],
}
_SECONDS = {"s": 1, "min": 60, "h": 3600}


def sslrun(*arguments: str) -> str:
    return subprocess.run(
        [sys.executable, "-m", "sslrun", *arguments], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def compare(arguments: list[str]) -> list[tuple[str, float, float]]:
    with tempfile.TemporaryDirectory() as scratch:
        arguments = [*arguments, f"run.dir={scratch}/run"]
        report = sslrun("check", *arguments, "out=null")
        start = time.perf_counter()
        sslrun("train", *arguments)
        seconds = time.perf_counter() - start
        rows = [json.loads(line) for line in Path(scratch, "run", "metrics.jsonl").read_text().splitlines()]
    steps = [row for row in rows if "speed/images_per_s" in row]
    (rate,), (memory,) = (re.findall(pattern, report) for pattern in (r"([\d,.]+) images/s", r"([\d,]+) MiB  \(chosen"))
    ((amount, unit),) = re.findall(r"the run: +([\d.]+) (\w+)", report)
    return [
        (
            "images/s",
            float(rate.replace(",", "")),
            statistics.harmonic_mean(r["speed/images_per_s"] for r in steps[1:]),
        ),
        ("the whole command, s", float(amount) * _SECONDS[unit], seconds),
        ("a rank's peak, MiB", float(memory.replace(",", "")), max(row["memory/peak_mib"] for row in steps)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for both commands; the data is the demo's unless they say")
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    args = parser.parse_args()
    print_machine()
    rows = [
        (case, what, f"{estimate:,.1f}", f"{real:,.1f}", f"{estimate / real - 1:+.0%}")
        for case in args.cases
        for what, estimate, real in compare([*CASES[case], *args.overrides])
    ]
    print_table(["model", "", "check", "train", "error"], rows)


if __name__ == "__main__":
    main()
