"""Which code may know about which. The order is read from docs/architecture.md."""

import ast
import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name

import pytest

from support import REPOSITORY

GRPC = ("grpc", "fedgant.proto")
FORBIDDEN = {
    "server.logic": (*GRPC, "torch", "time", "sqlite3"),
    "server.live.ledger": ("logging", "fedgant.common.logs", "fedgant.server.presentation"),
    "server.scoring.shapley": ("fedgant",),
    "server.storage": (*GRPC, "torch"),
    "server.aggregation": GRPC,
    "server.free_riders": GRPC,
    "server.scoring": GRPC,
    "server.report": GRPC,
    "server.presentation": (*GRPC, "torch"),
    "common.config": (*GRPC, "torch"),
    "common.data": GRPC,
}
FILES = {
    ".".join(file.relative_to(root).with_suffix("").parts): file
    for root in (REPOSITORY / name for name in ("proto", "common", "server", "client", "cli"))
    for file in root.glob("fedgant/**/*.py")
}
PACKAGES = {module.rpartition(".")[0] for module in FILES}


def read_layers():
    """For each package, how far down each of its parts is, and with which others."""
    page = (REPOSITORY / "docs" / "architecture.md").read_text()
    block = re.search(r"## Layers\n.*?```text\n(.*?)```", page, re.DOTALL)[1]
    return {
        package: {part: depth for depth, row in enumerate(rows.split(">")) for part in row.split()}
        for package, rows in re.findall(r"(\S+):([^:]*)\n", block)
    }


LAYERS = read_layers()


def imports_in(module, source):
    """Those inside functions, and those only for type checking, count too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((module, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from ((module, f"{base}.{alias.name}") for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    return [pair for module, file in FILES.items() for pair in imports_in(module, file.read_text())]


def fork(importer, imported):
    """The package in which the two names part, and the part of it that each lies in."""
    ours, theirs = importer.split("."), imported.split(".")
    for depth, (one, other) in enumerate(zip(ours, theirs, strict=False)):
        if one != other:
            return ".".join(ours[:depth]), one, other
    return "", "", ""


def depth_of(package, part):
    """A package has to be listed, and a module that is not takes the place of `*`."""
    layers, is_package = LAYERS[package], f"{package}.{part}" in PACKAGES
    assert part in layers or not is_package, f"Add {package}.{part} to docs/architecture.md"
    return layers[part if part in layers else "*"]


def problems(imports):
    graph = defaultdict(set)
    for importer, imported in imports:
        for package, libraries in FORBIDDEN.items():
            is_named = any(f"{imported}.".startswith(f"{library}.") for library in libraries)
            if is_named and f"{importer}.".startswith(f"fedgant.{package}."):
                yield f"{importer} imports {imported}, which {package} must not know"
        package, one, other = fork(importer, imported)
        if package:
            graph[f"{package}.{one}"].add(f"{package}.{other}")
        if package in LAYERS:
            ours, theirs = depth_of(package, one), depth_of(package, other)
            if theirs < ours or theirs == ours != LAYERS[package].get("*"):
                yield f"{importer} imports {imported}, but {other} is not below {one}"
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        yield f"There is a cycle: {' < '.join(error.args[1])}"


def test_the_source_keeps_to_the_layers(imports):
    assert list(problems(imports)) == []


def test_the_rules_name_only_code_that_exists():
    named = {f"{package}.{part}" for package in LAYERS for part in LAYERS[package].keys() - {"*"}}
    assert named | {f"fedgant.{package}" for package in FORBIDDEN} <= PACKAGES | FILES.keys()


@pytest.mark.parametrize(
    ("module", "line", "problem"),
    [
        ("cli.main", "from fedgant import api", "api is not below cli"),
        ("client.options", "import fedgant.server.logic", "server is not below client"),
        ("server.stop_requests", "def f(): import fedgant.client", "client is not below server"),
        ("server.storage.store", "from ..access import gate", "access is not below storage"),
        ("server.audit.sources", "import fedgant.server.results", "not below audit"),
        ("common.text", "from fedgant.common.config import data", "config is not below"),
        ("client.options", "from fedgant.client.join import join", "There is a cycle"),
        ("server.logic.rounds", "from time import time", "server.logic must not know"),
    ],
)
def test_an_import_against_them_is_found(imports, module, line, problem):
    found = problems([*imports, *imports_in(f"fedgant.{module}", line)])
    assert any(problem in text for text in found)
