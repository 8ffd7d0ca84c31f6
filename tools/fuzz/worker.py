"""One run of libFuzzer on one parser: `python -m tools.fuzz.worker PARSER FOUND CORPUS [libFuzzer's flags]`."""

import sys
import traceback
import warnings
from pathlib import Path

import atheris

from tools.fuzz.parsers import parser_named


def main() -> None:
    name, found, *arguments = sys.argv[1:]
    warnings.simplefilter("ignore")
    with atheris.instrument_imports(include=["sslrun"], enable_loader_override=False):
        parser = parser_named(name)

    def try_input(content: bytes) -> None:
        try:
            parser.check(content)
        except Exception as error:  # Fuzzing goes on, with one input kept for each place that fails.
            place = traceback.extract_tb(error.__traceback__)[-1]
            saved = Path(found, f"{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}")
            if not saved.exists():
                saved.write_bytes(content)
                traceback.print_exc()

    atheris.Setup([sys.argv[0], *arguments], try_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
