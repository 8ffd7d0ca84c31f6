import re
import shlex

import pytest

from sslrun.config.compose import compose_config
from tests.support.commands import ROOT, Command
from tools import config_reference

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_reference_is_up_to_date():
    assert config_reference.PAGE.read_text() == config_reference.page(), "run python -m tools.config_reference"


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def shown_commands():
    for page in PAGES:
        for match in re.finditer(
            r"^sslrun (?:train|submit|check).*", page.read_text().replace("\\\n", ""), re.MULTILINE
        ):
            if "--" not in match[0]:
                yield match[0]


@pytest.mark.parametrize("line", sorted(set(shown_commands())))
def test_the_manuals_commands_are_valid(line):
    _, command, *overrides = shlex.split(line, comments=True)
    Command(command, *overrides, "--cfg", "job").wait()
    assert compose_config(*(override for override in overrides if not override.startswith("cluster"))).optim.lr > 0
