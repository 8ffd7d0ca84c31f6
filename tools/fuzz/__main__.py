"""Runs atheris, a coverage-guided fuzzer, on each of sslrun's own parsers. Needs `pip install atheris`.

An input that breaks a parser's rule, crashes it, or takes too much time or memory is saved in OUT/PARSER/found.
"""

import argparse
import math
import re
import subprocess
import sys
import time
from pathlib import Path

from tools.fuzz.parsers import PARSERS, parser_named

_LIMITS = ["-timeout=20", "-rss_limit_mb=3000", "-malloc_limit_mb=2000", "-max_len=16384"]


def fuzz(name: str, folder: Path, seconds: float) -> int:
    """Fuzz one parser for this long, also past a crash, and return the number of inputs tried."""
    corpus = folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    (folder / "found").mkdir(exist_ok=True)
    for number, content in enumerate(parser_named(name).seeds()):
        (corpus / f"seed-{number}").write_bytes(content)
    command = [sys.executable, "-m", "tools.fuzz.worker", name, str(folder / "found"), str(corpus), *_LIMITS]
    command += [f"-artifact_prefix={folder / 'found'}/", "-print_final_stats=1"]
    log = folder / "log.txt"
    end = time.monotonic() + seconds
    with log.open("wb") as output:
        while time.monotonic() < end:
            left = math.ceil(end - time.monotonic())
            subprocess.run([*command, f"-max_total_time={left}"], stdout=output, stderr=output, check=False)
    return sum(map(int, re.findall(rb"number_of_executed_units: (\d+)", log.read_bytes())))


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--parsers", nargs="+", choices=PARSERS, default=list(PARSERS))
    arguments.add_argument("--minutes", type=float, default=10, help="The time for each parser.")
    arguments.add_argument("--out", type=Path, default=Path("runs/fuzz"), help="The inputs stay here for the next run.")
    options = arguments.parse_args()
    failed = False
    for name in options.parsers:
        tried = fuzz(name, options.out / name, 60 * options.minutes)
        found = sorted((options.out / name / "found").iterdir())
        print(f"{name}: {tried:,} inputs, {len(found)} found", *found, sep="\n  ", flush=True)
        failed = failed or bool(found) or not tried
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
