"""Tells images from other arrays, and makes them ready to draw."""

from typing import NamedTuple

import numpy as np

from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.frames import Stacking

from .item_reports import Picture

MAX_IMAGES, MAX_SIDE = 16, 256
_THUMBNAIL_SIDE = 128


class Drawing(NamedTuple):
    picture: Picture
    notes: list[str]


def draw(array: NDArrayAny, stacking: Stacking | None) -> Drawing | None:
    """Stacked frames become separate images, and so do channels other than three."""
    images = _images(array, stacking)
    return None if images is None else _drawing(images, MAX_SIDE)


def thumbnail(array: NDArrayAny, stacking: Stacking | None) -> Picture | None:
    """The last image, which in a stack is the latest."""
    images = _images(array, stacking)
    return None if images is None else _drawing(images[-1:], _THUMBNAIL_SIDE).picture


def _images(array: NDArrayAny, stacking: Stacking | None) -> NDArrayAny | None:
    # A grid world is small, but so is a matrix of floats that is better read as numbers.
    least = 2 if stacking else 5 if array.dtype.itemsize == 1 else 16
    if stacking and stacking.axis is not None:
        return _as_images(np.moveaxis(array, stacking.axis, 0), least)
    return _as_images(array if array.ndim == 4 else array[None], least)


def _drawing(images: NDArrayAny, side: int) -> Drawing:
    notes = [f"{MAX_IMAGES} of {len(images):,} images"] if len(images) > MAX_IMAGES else []
    step = -(-max(images.shape[1:3]) // side)
    if step > 1:
        notes.append(f"one pixel in {step}, each way")
    pixels = _as_bytes(images[:MAX_IMAGES, ::step, ::step], notes)
    count, height, width, channels = pixels.shape
    return Drawing(Picture(count, height, width, channels, pixels.tobytes()), notes)


def _as_images(stack: NDArrayAny, least: int) -> NDArrayAny | None:
    """With the axes (count, height, width, channels)."""
    if stack.ndim == 3:
        stack = stack[..., None]
    if stack.ndim != 4 or not stack.size:
        return None
    first, middle, last = stack.shape[1:]
    # The two equal axes are the image. Otherwise the shorter end is the channels.
    if first != middle and (middle == last or first < last) and last >= least:
        stack = np.moveaxis(stack, 1, 3)
    if min(stack.shape[1:3]) < least:
        return None
    if stack.shape[3] != 3:
        stack = np.moveaxis(stack, 3, 1).reshape(-1, *stack.shape[1:3], 1)
    return stack


def _as_bytes(images: NDArrayAny, notes: list[str]) -> NDArrayAny:
    # Small whole numbers, such as a grid's tiles, would all be black.
    if images.dtype == np.uint8 and not 0 < images.max() < 16:
        return images
    with np.errstate(invalid="ignore", over="ignore"):
        values = images.astype(np.float64)
        finite = np.isfinite(values)
        low, high = (values[finite].min(), values[finite].max()) if finite.any() else (0, 1)
        if low >= 0 and high <= 1:
            low, high = 0, 1
        scale = f"black is {low:.6g}"
        notes.append(scale if low == high else f"{scale} and white is {high:.6g}")
        if not finite.all():
            notes.append(f"NaN and infinity are black ({np.count_nonzero(~finite):,} shown)")
        # In halves, since the whole range may overflow.
        scaled = (values / 2 - low / 2) / (high / 2 - low / 2 or 1) * 255
    return np.where(finite, scaled, 0).round().astype(np.uint8)
