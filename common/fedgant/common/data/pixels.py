"""From a picture in any mode, or an array of any type, to the uint8 pixels that a run takes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

Pixels = NDArray[np.uint8]
Shape = tuple[int, int, int]

_CHANNELS = (1, 3, 4)
_SHORTEST_SIDE = 4
_HALF_A_LEVEL = 0.5 / 255
_OVERSHOOT = 0.25
"""Bicubic scaling takes pixels this far outside [0, 1] at a sharp edge."""


def conform(image: Image.Image, shape: Shape) -> Pixels:
    """Converts the colours, scales to cover `shape` and crops the centre. Channels come first."""
    channels, height, width = shape
    plain = _plain(image).convert("L" if channels == 1 else "RGB")
    fitted = ImageOps.fit(plain, (width, height))
    return np.asarray(fitted).reshape(height, width, channels).transpose(2, 0, 1)


def conform_array(image: Pixels, shape: Shape) -> Pixels:
    """Converts a channels-first array to `shape`.

    A fourth channel is dropped, since it need not be transparency.
    """
    if image.shape == shape:
        return image
    return conform(as_picture(image[:3]), shape)


def as_picture(image: Pixels) -> Image.Image:
    return Image.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0))


def channels_first(batch: NDArray[Any], shape: Shape) -> NDArray[Any]:
    """Returns a channels-first view of `batch`. Raises ValueError if its layout is unclear."""
    sides = batch.shape[1:]
    if batch.size and len(sides) == 2:
        return batch[:, None]
    readings = [batch, batch.transpose(0, 3, 1, 2)] if batch.size and len(sides) == 3 else []
    readings = [reading for reading in readings if reading.shape[1] in _CHANNELS]
    if not readings:
        raise ValueError(
            "an image should be height x width, with 1, 3 or 4 channels, if any, before or after"
        )
    exact = [reading for reading in readings if reading.shape[1:] == shape]
    likely = [reading for reading in readings if min(reading.shape[2:]) >= _SHORTEST_SIDE]
    if len(readings := exact or likely or readings) > 1:
        raise ValueError(
            "the channels could be first or last. Resize the images to the run's height and width"
        )
    return readings[0]


def full_scale(low: float, high: float, is_whole: bool, dtype: np.dtype[Any]) -> int:
    """Works out the value of white, 1 or 255. Raises ValueError if it is neither."""
    if not np.isfinite([low, high]).all():
        raise ValueError("the pixels include NaN or infinity")
    if dtype.kind in "bf" and low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT:
        return 1
    if low >= 0 and high <= 255 and (is_whole or high >= 128):
        return 255
    found = f"the pixels run from {low:.4g} to {high:.4g}"
    if dtype.kind == "f" and high < 128:
        raise ValueError(
            f"{found}, so they seem to be normalised already. Give them in [0, 1], and set "
            "data.mean and data.std in the run's config"
        )
    raise ValueError(f"{found}. Scale them to 0..255, or to floats in [0, 1]")


def as_uint8(values: NDArray[Any], white: int | None = None) -> Pixels:
    """Scales pixels to uint8. `white` is from `full_scale`, or else is found from these values."""
    if values.dtype == np.uint8:
        return values
    if white is None:
        is_whole = bool((values % 1 == 0).all())
        white = full_scale(float(values.min()), float(values.max()), is_whole, values.dtype)
    levels: NDArray[np.float32] = np.rint(values.astype(np.float32) * (255 / white))
    return levels.clip(0, 255).astype(np.uint8)


def _plain(image: Image.Image) -> Image.Image:
    """Converts an image to 8-bit grey or colour, with any transparency laid over white."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if image.mode == "F" and values.min() >= 0 and 1 + _HALF_A_LEVEL < values.max() <= 255:
            return image.convert("L")
        # Pillow would clip the others to 0..255, and not scale them.
        is_16_bit = image.mode.startswith("I;16") or (
            image.mode == "I" and (image.format == "PPM" or 255 < values.max() < 1 << 16)
        )
        return Image.fromarray(as_uint8(values >> 8 if is_16_bit else values))
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    return image if image.mode in ("L", "RGB", "YCbCr") else image.convert("RGB")
