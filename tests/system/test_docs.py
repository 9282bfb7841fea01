"""The manual names every setting and flag, and its links lead somewhere."""

import inspect
import re
import typing

import pytest
import typer

from fedgant.cli.main import app
from fedgant.common.config.reference import markdown_table
from fedgant.server.logic import events
from fedgant.server.report.sentences import SENTENCES
from support import REPOSITORY

DOCS = REPOSITORY / "docs"
PAGES = [
    page
    for pattern in ("*.md", "docs/*.md", "benchmarks/**/README.md", "server/*.md", "tests/*.md")
    for page in sorted(REPOSITORY.glob(pattern))
]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_table_of_settings_is_fresh():
    assert f"\n{markdown_table()}\n\n" in (DOCS / "config.md").read_text(), "run `make docs`"


def test_every_flag_is_documented():
    commands = typer.main.get_command(app).commands.values()
    flags = {flag for command in commands for option in command.params for flag in option.opts}
    documented = set(re.findall(r"--[a-z-]+", (DOCS / "commands.md").read_text()))
    assert {flag for flag in flags if flag.startswith("--")} - documented == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def test_each_failure_names_tests_that_exist():
    suite = "".join(file.read_text() for file in (REPOSITORY / "tests").rglob("test_*.py"))
    page = (REPOSITORY / "tests/README.md").read_text()
    table = page.split("## Known failures")[1].split("\n## ")[0]
    for row in re.findall(r"^\|.*", table, re.MULTILINE)[2:]:
        assert (names := re.findall(r"`(test_\w+)`", row)), row
        assert [name for name in names if f"def {name}(" not in suite] == []


def test_the_coordinators_page_lists_each_event_with_its_fields():
    page = (REPOSITORY / "server/README.md").read_text()
    for kind in typing.get_args(typing.get_args(events.Event)[0]):
        (row,) = re.findall(rf"^\| `{kind.model_fields['kind'].default}` .*", page, re.MULTILINE)
        assert [name for name in kind.model_fields if f"`{name}`" not in row] == ["kind"]


def test_the_architecture_names_files_that_exist():
    for page in (DOCS / "architecture.md", REPOSITORY / "CONTRIBUTING.md"):
        paths = re.findall(r"`((common|server|client)/(?!fedgant)[\w/]+\.py)`", page.read_text())
        assert paths
        assert [p for p, root in paths if not (REPOSITORY / root / "fedgant" / p).exists()] == []


def test_each_warning_has_a_sentence_and_is_documented():
    source = "".join(file.read_text() for file in (REPOSITORY / "server").rglob("*.py"))
    assert set(re.findall(r'Notice\.of\(\s*"([\w-]+)"', source)) == SENTENCES.keys()
    page = (REPOSITORY / "server" / "README.md").read_text()
    for code, words in SENTENCES.items():
        (row,) = re.findall(rf"^\| `{code}` (.*)", page, re.MULTILINE)
        assert re.findall(r"`(\w+)`", row) == list(inspect.signature(words).parameters)
