"""Follows each page of the manual from top to bottom, as its reader would."""

import re
from pathlib import Path

import pytest

from tests.manual import inputs
from tests.manual.excuses import excuse_for
from tests.manual.hub import with_stand_ins
from tests.manual.pages import PAGES, examples
from tests.manual.running import SSLRUN, run_python, run_shell, run_sslrun

QUICK_START_RUN = "runs/photos"


def follow(text):
    found = examples(text)
    users = [example.code for example in found if QUICK_START_RUN in example.code]
    if users and not any(code.startswith("sslrun train") for code in users):
        inputs.run(Path(QUICK_START_RUN))
    for kind, code, path in found:
        print(f"$ {code}")  # A failure shows how far the page got.
        inputs.provide(code)
        code = with_stand_ins(code)
        if kind == "file":
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_text(code)
        elif kind == "python":
            run_python(code)
        elif excuse := excuse_for(code):
            print(f"Not run as it stands: it {excuse.reason}.")
            excuse.instead(code)
        elif re.match(SSLRUN, code):
            run_sslrun(code)
        else:
            run_shell(code)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page.read_text())], ids=lambda page: page.stem)
def test_the_examples_run(page):
    follow(page.read_text())


@pytest.mark.parametrize(
    ("language", "code", "complaint"),
    [
        ("bash", "sslrun train train.batch_size=-1", "train.batch_size=-1"),  # Although another is appended.
        ("bash", "sslrun export run.dir=runs/never out=a.pt", "does not exist"),
        ("bash", "sslrun train model=timm model.weights=pretrained", "model.arch"),  # Although it is excused.
        ("bash", "sslrun embed model.weights=hf://facebook/dinov2-smal", "check that the hub has"),
        ("bash", "true\nfalse", "exit status 1"),
        ("python", "import sslrun\nsslrun.open", "the program failed"),
        ("sh", "true", "mark this block"),
    ],
)
def test_a_wrong_example_is_noticed(language, code, complaint):
    with pytest.raises(Exception, match=complaint):
        follow(f"```{language}\n{code}\n```\n")
