"""The inputs in found/ once broke a parser's rule under `python -m tools.fuzz`."""

import gc
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest

from sslrun.data.images.decode import EncodedImage
from sslrun.data.source import UnreadableImage
from tools.fuzz.parsers import PARSERS, parser_named

FOUND = sorted(Path(__file__).parent.glob("found/*/*"))


@pytest.mark.parametrize("path", FOUND, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_what_the_fuzzer_found_keeps_the_rule(path):
    parser_named(path.parent.name).check(path.read_bytes())


@pytest.mark.parametrize("name", PARSERS)
def test_the_fuzzers_seeds_keep_the_rule(name):
    parser = parser_named(name)
    seeds = list(parser.seeds())
    assert seeds
    for content in seeds:
        parser.check(content)


def test_a_damaged_deep_png_can_fail_any_number_of_times():
    whole = bytes(imagecodecs.png_encode(np.arange(400, dtype=np.uint16).reshape(20, 20)))
    image = EncodedImage(whole[:50] + bytes(8) + whole[58:])
    gc.collect()
    references = sys.getrefcount(None)
    for _ in range(500):
        with pytest.raises(UnreadableImage):
            image.values()
    gc.collect()
    assert sys.getrefcount(None) > references - 250
