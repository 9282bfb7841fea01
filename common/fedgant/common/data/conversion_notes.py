"""What converting a set of images has dropped or spoilt, gathered so that it is said once."""

import json
from dataclasses import asdict, dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedgant.common import logs
from fedgant.common.text import counted, listed

_logger = logs.get_logger(__name__)

Change = Literal[
    "frames",
    "fourth-channel",
    "transparency",
    "colour",
    "cropped",
    "orientation",
    "high-bits",
    "guessed-scale",
    "not-windowed",
    "own-window",
    "stored-bits",
    "burned-in",
]

_SENTENCES: dict[Change, str] = {
    "frames": "only the first page or frame is used",
    "fourth-channel": "the channels after the third are dropped",
    "transparency": "transparent parts are laid over white",
    "colour": "the colour is dropped, since data.shape has one channel",
    "cropped": "over a tenth is cropped away, to fit the proportions of data.shape",
    "orientation": "the EXIF data cannot be read, so its orientation is ignored",
    "high-bits": "only the high 8 bits of each pixel are kept, since data.window is not set",
    "guessed-scale": "the value of white is guessed from all such images together. Other data "
    "may get another guess, unless the run sets data.window",
    "not-windowed": "data.window is not applied, since it goes beyond the 0..255 of 8-bit pixels",
    "own-window": "each file's own window decides the brightness, so other scanners and sites may "
    "show the same values otherwise. The run's data.window would be the same for all",
    "stored-bits": "black and white are the ends of what the stored bits can hold, since neither "
    "the file nor the run's data.window gives a window. Other scanners may store other bits",
}
_EXAMPLES = 3
_BLANK_LEVELS = 16
"""As many as a 12-bit image keeps when it is read as a 16-bit one."""
_DULL_LEVELS = 64
_SAMPLED_SIDE = 64


@dataclass(frozen=True)
class Decoded:
    """One image as a run takes it, and what was done to it."""

    pixels: NDArray[np.uint8]
    changes: set[Change]
    span: tuple[float, float] | None = None
    """The lowest and highest stored value, where data.window decides their brightness or could."""
    most_levels: int = 256
    """It has no more grey levels than this, apart from those that scaling has made."""


@dataclass
class ConversionNotes:
    """The changes to a set's images, counted, with a few names for each."""

    images: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    """By a `Change`, or `blank`, or `deep` for the images that have a span."""
    examples: dict[str, list[str]] = field(default_factory=dict)
    span: list[float] = field(default_factory=list)
    levels: int = 0
    """The most grey levels that one of the deep images covers."""

    def add(self, name: str, image: Decoded) -> None:
        is_plain = not image.span and _is_plainly_varied(image.pixels)
        levels = 256 if is_plain else _levels_covered(image.pixels)
        kinds: list[str] = [*image.changes, *(["blank"] if levels <= _BLANK_LEVELS else [])]
        if image.span:
            kinds.append("deep")
            self._cover(list(image.span), min(levels, image.most_levels))
        self.images += 1
        for kind in kinds:
            self._count(kind, 1, [name])

    def merge(self, other: "ConversionNotes") -> None:
        self.images += other.images
        for kind, count in other.counts.items():
            self._count(kind, count, other.examples[kind])
        self._cover(other.span, other.levels)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def log(self, title: str) -> None:
        for change, sentence in _SENTENCES.items():
            if change in self.counts:
                _logger.info(f"In {self._which(change, title)}, {sentence}.")
        if "burned-in" in self.counts:
            _logger.warning(
                f"Warning: in {self._which('burned-in', title)}, the file says that text which "
                "identifies the patient is burned into the pixels. A model can learn from it, and "
                "a sample that is shared for scoring would show it. Blank it out first."
            )
        dull = self.counts.get("deep", 0) if self.levels <= _DULL_LEVELS else 0
        if dull:
            _logger.warning(
                f"Warning: in {self._which('deep', title)}, the picture comes out dark or nearly "
                f"blank, with at most {self.levels} of 256 grey levels.{self._window_advice()}"
            )
        if "blank" in self.counts and dull < self.images:
            _logger.warning(
                f"Warning: in {self._which('blank', title)}, the picture comes out blank or nearly "
                f"so, as when it is all dark.{'' if dull else self._window_advice()}"
            )

    def _count(self, kind: str, count: int, names: list[str]) -> None:
        self.counts[kind] = self.counts.get(kind, 0) + count
        self.examples[kind] = [*self.examples.get(kind, ()), *names][:_EXAMPLES]

    def _cover(self, span: list[float], levels: int) -> None:
        if ends := self.span + span:
            self.span = [min(ends), max(ends)]
        self.levels = max(self.levels, levels)

    def _which(self, kind: str, title: str) -> str:
        count, names = self.counts[kind], self.examples[kind]
        rest = [f"{count - len(names):,} more"] if count > len(names) else []
        of_all = f" of the {self.images:,}" if count < self.images else ""
        return f"{counted(count, 'image')}{of_all} from {title} ({listed(names + rest)})"

    def _window_advice(self) -> str:
        if not self.span:
            return ""
        low, high = self.span
        bits = int(high).bit_length()
        is_from_zero = 0 <= low < high / 4 and bits > 8
        example = f", such as [{low:.6g}, {high:.6g}]" if low < high else ""
        if is_from_zero:
            example = f", such as [0, {2**bits - 1}] for {bits}-bit images" if bits < 16 else ""
        return (
            f" The values run from {low:.6g} to {high:.6g}. Set data.window in the run's "
            f"config to the values of black and white{example}."
        )


def _is_plainly_varied(pixels: NDArray[np.uint8]) -> bool:
    """Whether a glance at the middle row shows that an image is not blank, as it does for most."""
    step = 1 + min(pixels.shape[1:]) // _SAMPLED_SIDE
    channel = pixels[0, ::step, ::step]
    row, strays = sorted(channel[len(channel) // 2].tolist()), channel.size // 200
    return 2 * strays < len(row) and row[-1 - strays] - row[strays] >= _BLANK_LEVELS


def _levels_covered(pixels: NDArray[np.uint8]) -> int:
    """The range of the most varied channel, less a few stray pixels at each end."""
    step = 1 + min(pixels.shape[1:]) // _SAMPLED_SIDE
    ordered = np.sort(pixels[:, ::step, ::step].reshape(len(pixels), -1), kind="stable")
    strays = ordered.shape[1] // 200
    return int((ordered[:, -1 - strays] - ordered[:, strays]).max()) + 1
