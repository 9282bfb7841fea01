"""The manual names every setting and flag, and its links lead somewhere."""

import re

import pytest
import typer

from fedgant.cli.main import app
from fedgant.common.config.settings import Settings
from support import REPOSITORY

DOCS = REPOSITORY / "docs"


def keys_of(tree, prefix=""):
    for name, value in tree.items():
        if isinstance(value, dict) and name != "partition":
            yield from keys_of(value, f"{prefix}{name}.")
        else:
            yield prefix + name


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_table_of_settings_lists_each_key_and_no_other():
    table = (DOCS / "config.md").read_text().split("## Settings")[1].split("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE))
    assert set(re.findall(r"`(.*?)`", first_cells)) == set(keys_of(Settings().model_dump()))


def test_every_flag_is_documented():
    commands = typer.main.get_command(app).commands.values()
    flags = {flag for command in commands for option in command.params for flag in option.opts}
    documented = set(re.findall(r"--[a-z-]+", (DOCS / "commands.md").read_text()))
    assert {flag for flag in flags if flag.startswith("--")} - documented == set()


@pytest.mark.parametrize(
    "page", [REPOSITORY / "README.md", *DOCS.glob("*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)
