import ast
import configparser
import graphlib
import re

import pytest

from sslrun.engines.config import ENGINES
from tests.support.commands import ROOT

LEVELS = {
    "sslrun": """
        _version errors settings seeding schedules plugins runtime run_folder data models optim methods adapt engines
        monitor checkpoint weights evaluation teacher diagnostics training launch config commands extend
        api apps __main__
    """,
    "sslrun.data": """
        config batch source datasets sampler subset fingerprint images in_memory bands index sources locate overlap
        splits views masks loading
    """,
    "sslrun.commands": "train check doctor evaluate compare embed export pack submit",
}
"""The members of these packages, each of which imports only from those before it."""

SOURCES = sorted([*ROOT.glob("sslrun/**/*.py"), *ROOT.glob("apps/*.py")])


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return "sslrun." * (parts[0] == "apps") + ".".join(parts).removesuffix(".__init__")


def imports(path):
    """All of them, also inside functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def graph():
    """The modules of sslrun that each one imports. The package's own __init__ is a facade that calls the rest."""
    modules = {module_name(path): path for path in SOURCES if path != ROOT / "sslrun" / "__init__.py"}
    found = {}
    for module, path in modules.items():
        names = [name if name in modules else name.rpartition(".")[0] for name in imports(path)]
        found[module] = {name for name in names if name in modules}
    return found


def member_of(package, module):
    if module.startswith(f"{package}."):
        return module.removeprefix(f"{package}.").partition(".")[0]
    return None


@pytest.mark.parametrize("package", LEVELS)
def test_imports_point_to_earlier_levels(graph, package):
    order = LEVELS[package].split()
    for module, imported in graph.items():
        importer = member_of(package, module)
        assert importer is None or importer in order, f"give {module} a level"
        for other in imported:
            if importer and member_of(package, other):
                assert order.index(member_of(package, other)) <= order.index(importer), f"{module} imports {other}"


def test_no_modules_import_each_other_in_a_circle(graph):
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES) - 1


def test_engines_know_no_method(graph):
    for module, imported in graph.items():
        if member_of("sslrun", module) == "engines":
            assert "methods" not in {member_of("sslrun", other) for other in imported}, module


def words_in_code(source):
    """The names and the string constants, without comments and docstrings."""
    tree = ast.parse(source)
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if not (isinstance(node, ast.Constant) and node in docstrings):
            yield from (value for _, value in ast.iter_fields(node) if isinstance(value, str))


def engines_named(source):
    # A file of "VISSL's FSDP" has another program's format.
    pattern = re.compile(f"(?<!VISSL's )({'|'.join(ENGINES)})", re.IGNORECASE)
    return [word for word in words_in_code(source) if pattern.search(word)]


def test_only_the_engines_and_the_answers_to_vissls_keys_name_an_engine():
    for path in SOURCES:
        module = module_name(path)
        if member_of("sslrun", module) != "engines" and module != "sslrun.config.vissl":
            assert engines_named(path.read_text()) == [], path


def test_an_engine_is_found_in_strings_names_and_imports_but_not_in_docstrings():
    for line in ['name == "ddp"', 'f"Use distributed=fsdp, not {x}"', "x.is_ddp", "f(fsdp=1)", "from x import FSDP"]:
        assert engines_named(line), line
    assert not engines_named('"""Under FSDP."""\nsize = 1  # As DDP does.')


def test_only_the_files_that_compose_know_hydra_and_none_of_its_internals():
    composing = {f"sslrun.config.{name}" for name in ("arguments", "command_line", "compose", "hydra_errors")}
    for path in SOURCES:
        for name in imports(path):
            assert not name.startswith("hydra") or module_name(path) in composing, f"{path} imports {name}"
            assert "._internal" not in name, f"{path} imports {name}"


def test_the_commands_do_not_import_hydra_even_indirectly(graph):
    reached = {module for module in graph if member_of("sslrun", module) == "commands"}
    for module in reversed(list(graphlib.TopologicalSorter(graph).static_order())):
        if module in reached:
            reached |= graph[module]
    assert "sslrun.training.trainer" in reached and "sslrun.config.compose" not in reached


def test_only_the_apps_print():
    for path in ROOT.glob("sslrun/**/*.py"):
        calls = [node.func for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)]
        assert "print" not in map(ast.unparse, calls), path


def test_every_package_is_installed():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("sslrun/**/__init__.py")}
    assert set(setup["options"]["packages"].split()) == found | {"sslrun.apps", "sslrun.configs"}


def test_the_source_neither_unpickles_nor_downloads():
    # It copies a Dataset or a notebook's classes from a process to its own child, which no other format can.
    own_processes_only = ROOT / "sslrun" / "launch" / "transfer.py"
    for path in SOURCES:
        calls = [ast.unparse(node) for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)]
        for line in [call for call in calls if not call.startswith("UserError(")] + list(imports(path)):
            assert "torch.load(" not in line or "weights_only=True" in line, path
            harmless = re.sub(r"allow_pickle=False|pickle\.UnpicklingError|Unpickl", "", line)
            if path == own_processes_only:
                harmless = harmless.replace("pickle", "")
            assert not re.search(r"pickle\b|_object\(|urllib|requests", harmless), f"{path}: {line}"
