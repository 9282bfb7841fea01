"""Which code may know about which."""

import ast

import pytest

from support import REPOSITORY


def imports_below(folder):
    files = list((REPOSITORY / folder).rglob("*.py"))
    assert files
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                parent = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from (parent + alias.name for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("common", ("fedgant.server", "fedgant.client", "fedgant.cli.")),
        ("server", ("fedgant.client", "fedgant.cli.")),
        ("client", ("fedgant.server", "fedgant.cli.")),
        ("server/fedgant/server/scoring", ("grpc", "fedgant.proto")),
        ("server/fedgant/server/logic", ("grpc", "fedgant.proto", "torch", "time", "sqlite3")),
    ],
)
def test_imports(folder, forbidden):
    assert [name for name in imports_below(folder) if name.startswith(forbidden)] == []
