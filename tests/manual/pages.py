"""The manual's pages, and the examples in them."""

import re
import textwrap
from typing import NamedTuple

from tests.support.commands import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *```(?P<language>\w*)(?: title=\"(?P<title>.+)\")?\n(?P<code>(?s:.*?))^ *```$", re.MULTILINE)


class Example(NamedTuple):
    kind: str
    """`bash` for one command, `python` for a program, or `file`."""
    code: str
    path: str | None = None


def examples(text):
    found = []
    assert "```" not in FENCE.sub("", text), "a fence that these tests cannot read"
    for block in FENCE.finditer(text):
        language, code = block["language"], textwrap.dedent(block["code"])
        if block["title"]:
            found.append(Example("file", code, block["title"]))
        elif language == "bash":
            lines = re.sub(r" *\\\n *", " ", code).splitlines()
            found += [Example("bash", line) for line in lines if line and not line.startswith("#")]
        elif language == "python":
            found.append(Example("python", code))
        else:
            assert language == "text", f"mark this block as bash, python or text, or give it a title:\n{code}"
    return found
