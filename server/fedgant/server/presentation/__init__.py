"""Results as people see them: the page, the workbook and the curves."""

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
MOST_LINES = 6
"""The most classes or clients that get a colour each in one chart."""
