"""`fedgant key`, and the --peers file."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from fedgant.cli.main import app
from fedgant.client.masking.peers import key_path, line_for, make_site_key, read_peers
from fedgant.common.errors import InputError

NAMES = "St Mary's #2", "Zürich", "north"


@pytest.fixture
def lines():
    return [line_for(name, make_site_key(name)) for name in NAMES]


def test_the_command_prints_one_line_and_keeps_its_key():
    first, second = (CliRunner().invoke(app, ["key", "north"]).stdout for _ in range(2))
    assert first == second == f"{line_for('north', make_site_key('north'))}\n"
    assert key_path("north").stat().st_mode & 0o777 == 0o600
    assert make_site_key("north") != make_site_key("North")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_people_save_it(lines, encoding):
    text = "\r\n".join(["# Our members", "", *lines, f"  {lines[0]}  "])
    (file := Path("peers.txt")).write_bytes(text.encode(encoding))
    assert tuple(read_peers(file, "north")) == NAMES


@pytest.mark.parametrize(
    ("change", "name", "expected"),
    [
        (lambda lines: [*lines, lines[0][3:]], "north", "Line 4 of peers.txt is not a key"),
        (lambda lines: [*lines, f"{lines[0]} again"], "north", "repeats a name or a key"),
        (lambda lines: [*lines, line_for("north", bytes(32))], "north", "repeats a name"),
        (lambda lines: lines[1:], "north", "lists 2 members"),
        (lambda lines: [*lines[:2], line_for("north", bytes(32))], "north", "lacks this site's"),
        (list, "south", "no signing key for 'south'"),
        (list, None, "--peers needs --name"),
    ],
)
def test_a_faulty_file_is_explained(lines, change, name, expected):
    (file := Path("peers.txt")).write_text("\n".join(change(lines)))
    with pytest.raises(InputError, match=expected):
        read_peers(file, name)


def test_a_missing_file_and_a_damaged_key_are_explained(lines):
    with pytest.raises(InputError, match="Cannot read the --peers file"):
        read_peers(Path("absent"), "north")
    key_path("north").write_text("12")
    with pytest.raises(InputError, match="is damaged"):
        make_site_key("north")
