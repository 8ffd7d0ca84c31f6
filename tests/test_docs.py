"""The manual's text. tests/manual runs its examples."""

import re

import sslrun.extend
from sslrun.config.compose import compose_config
from sslrun.config.schema import settings_of
from tests.manual.pages import FENCE, PAGES
from tests.support.commands import ROOT
from tools import config_reference


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_the_reference_is_up_to_date():
    assert config_reference.PAGE.read_text() == config_reference.page(), "run python -m tools.config_reference"


def test_the_reference_has_the_defaults_that_a_run_gets():
    for name, size in [("dino", 64), ("mae", 65)]:  # Their files differ in form.
        composed = compose_config(f"loss={name}", f"data.size={size}").loss
        assert config_reference.loss_values(name, size) == {key: value for key, value, _ in settings_of(composed)}


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {path}#{anchor}"


def test_the_files_that_the_architecture_page_names_exist():
    paths = re.findall(r"`([\w/]+(?:\.py|\.yaml|/))`", prose(ROOT / "docs/architecture.md"))
    assert len(paths) > 50
    assert [
        path for path in paths if not any(any(ROOT.glob(start + path)) for start in ("", "sslrun/", "sslrun/*/*/"))
    ] == []


def test_the_readme_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(PAGES[0])] == []


def test_the_keys_in_the_text_exist():
    known = set(re.findall(r"^\| `(\w+\.\w+)`", config_reference.PAGE.read_text(), re.MULTILINE))
    sections = "|".join({key.partition(".")[0] for key in known})
    for page in PAGES:
        spans = " ".join(re.findall(r"`([^`]+)`", prose(page)))
        named = set(re.findall(rf"(?<![\w./-])(?:{sections})\.(?!log\b|csv\b|safetensors\b|py\b)[a-z_]+", spans))
        assert named - known == set(), page.name


def test_the_public_python_names_are_in_the_manual():
    spans = " ".join(re.findall(r"`([^`]+)`", prose(ROOT / "docs/extending.md")))
    assert set(sslrun.extend.__all__) - set(re.findall(r"\w+", spans)) == set()
    assert all(f"`sslrun.{name}`" in prose(ROOT / "docs/architecture.md") for name in ("load", "extend", "__version__"))
