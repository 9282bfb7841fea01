"""Rewrites the table of settings in docs/config.md from the settings' own docstrings."""

import re
from pathlib import Path

from fedgant.common.config.reference import markdown_table

page = Path(__file__).parents[1] / "docs" / "config.md"
table = re.compile(r"\| Key \| Default \| Meaning \|(\n\|.*)+")
page.write_text(table.sub(lambda _: markdown_table(), page.read_text(), count=1))
