"""The page's charts as PNG files. Every run draws them, and matplotlib would add over a second."""

import io

from PIL import Image, ImageDraw, ImageFont

from fedgant.server.presentation.curves import COLOURS
from fedgant.server.presentation.page.charts import Line, LineChart

_FINER = 2
"""Pillow's lines are jagged, so the image is drawn this many times as large as it is saved."""
_WIDTH, _HEIGHT = 1920, 1200
_LEFT, _TOP, _RIGHT, _BOTTOM = 170, 170, 1840, 900
_INK, _SOFT, _GRID = "#17222e", "#55626f", "#dde3e9"


def curve_image(chart: LineChart) -> bytes:
    image = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(40)
    draw.text((50, 45), chart.name, _INK, ImageFont.load_default(58))
    for label, percent in chart.y_ticks.items():
        _, y = _pixel(0, percent)
        draw.line([(_LEFT, y), (_RIGHT, y)], _GRID, width=2)
        draw.text((_LEFT - 24, y), label, _SOFT, font, anchor="rm")
    for label, percent in chart.x_ticks.items():
        draw.text((_pixel(percent, 0)[0], _BOTTOM + 50), label, _SOFT, font, anchor="mm")
    draw.text(((_LEFT + _RIGHT) / 2, _BOTTOM + 105), "Round", _SOFT, font, anchor="mm")
    for row, line in reversed(list(enumerate(chart.lines))):
        points, y = [_pixel(*point) for point in line.points], _BOTTOM + 175 + 60 * row
        _stroke(draw, line, points, marked=points[-len(line.marked) :])
        _stroke(draw, line, [(_LEFT, y), (_LEFT + 80, y)], marked=[(_LEFT + 40, y)])
        draw.text(
            (_LEFT + 110, y), f"{line.label}: {line.last} in the last round", _INK, font, "lm"
        )
    png = io.BytesIO()
    image.reduce(_FINER).save(png, "png")
    return png.getvalue()


def _pixel(across: float, down: float) -> tuple[float, float]:
    return _LEFT + (_RIGHT - _LEFT) * across / 100, _TOP + (_BOTTOM - _TOP) * down / 100


def _stroke(
    draw: ImageDraw.ImageDraw,
    line: Line,
    points: list[tuple[float, float]],
    marked: list[tuple[float, float]],
) -> None:
    """The clients' own figures are thin and hollow, to differ without colour too."""
    colour, fill = (COLOURS[0], COLOURS[0]) if line.is_on_test_data else (COLOURS[1], "white")
    draw.line(points, colour, width=8 if line.is_on_test_data else 4, joint="curve")
    for x, y in marked:
        draw.ellipse((x - 11, y - 11, x + 11, y + 11), fill, colour, width=4)
