"""What a page or a workbook states, apart from its wording and layout.

Another version may draw a report differently, and say less. It cannot state other figures.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html.parser import HTMLParser
from xml.etree import ElementTree

_NUMBER = re.compile(r"[0-9a-f]{64}|(?:(?<!\w)[-\N{MINUS SIGN}])?\d(?:[\d,.]*\d)?")
_PAYOUT_COLUMNS = "ABCDE"


@dataclass(frozen=True)
class Figures:
    """The content of one page or workbook."""

    payouts: list[list[str]]
    """The rows that say who gets what."""
    figures: list[str]
    """Every number and name, in order."""
    text: str

    def agree_with(self, drawn: "Figures", warnings: Iterable[str]) -> bool:
        """Whether these have the payouts and warnings of `drawn`, and no figure that it lacks."""
        remaining = iter(drawn.figures)
        return (
            self.payouts == drawn.payouts
            and all(figure in remaining for figure in self.figures)
            and all(warning in self.text for warning in {*warnings} if warning in drawn.text)
        )


def page_figures(page: str) -> Figures:
    reader = _PageReader()
    reader.feed(page)
    reader.close()
    return Figures(reader.payouts, reader.figures, "".join(reader.text))


class _PageReader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.payouts: list[list[str]] = []
        self.figures: list[str] = []
        self.text: list[str] = []
        self._tag = ""
        self._in_shares = self._in_payouts = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._tag = tag
        if tag == "table":
            self._in_shares = ("class", "shares") in attrs
        elif tag == "tbody":
            self._in_payouts = self._in_shares
        elif tag == "tr" and self._in_payouts:
            self.payouts.append([])
        elif tag == "script":
            # No version draws one, and it could show anything.
            self.figures.append("<script>")

    def handle_endtag(self, tag: str) -> None:
        self._tag = ""
        if tag == "table":
            self._in_shares = self._in_payouts = False

    def handle_data(self, data: str) -> None:
        if self._tag == "style":
            data = " ".join(re.findall(r"content\s*:([^;}]*)", data, re.IGNORECASE))
        else:
            self.text.append(data)
        # Names are set in <bdi>.
        found = [data] if self._tag == "bdi" else _NUMBER.findall(data)
        self.figures += found
        if self._in_payouts and self.payouts:
            self.payouts[-1] += found


def workbook_figures(parts: Mapping[str, str]) -> Figures:
    """Reads the cells of an unpacked workbook. It raises if they are malformed."""
    table = ElementTree.fromstring(parts.get("xl/sharedStrings.xml", "<sst/>"))
    strings = ["".join(item.itertext()) for item in table]
    payouts, text = [], list[str]()
    for sheet in sorted(name for name in parts if re.fullmatch(r"xl/worksheets/[^/]+", name)):
        for row in ElementTree.fromstring(parts[sheet]).iterfind(".//{*}row"):
            cells = {cell.get("r", "").rstrip("0123456789"): _value(cell, strings) for cell in row}
            if sheet.endswith("/sheet1.xml") and row.get("r") != "1":
                payouts.append([cells.get(column, "") for column in _PAYOUT_COLUMNS])
            text += cells.values()
    figures = [figure for value in text for figure in _NUMBER.findall(value)]
    return Figures(payouts, figures, "\n".join(text))


def _value(cell: ElementTree.Element, strings: Sequence[str]) -> str:
    if cell.find("{*}f") is not None:
        raise ValueError("no version writes a formula")
    content, kind = "".join(cell.itertext()), cell.get("t", "n")
    if kind == "s":
        return strings[int(content)]
    # Versions of XlsxWriter differ in how they write a number.
    return f"{float(content):.14g}" if content and kind == "n" else content
