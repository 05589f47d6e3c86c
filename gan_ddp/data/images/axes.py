"""The axes of an array as people save it, named by letters: C for channels, and D, H and W for space."""

import io
from collections.abc import Sequence
from typing import Literal

import numpy as np

from gan_ddp.data.limits import UnusableFile

NPY = b"\x93NUMPY"
Axes = Literal["HW", "HWC", "CHW", "DHW", "DHWC", "CDHW"]


def guess_axes(shape: Sequence[int]) -> str:
    """Of one sample. The channels are at the end that is very short, or unlike the other sides, or shorter."""
    if len(shape) not in (2, 3, 4):
        raise UnusableFile(f"its shape, {tuple(shape)}, is not that of an image or a volume")
    if len(shape) == 2:
        return "HW"
    space, first, last = "DHW"[4 - len(shape) :], shape[0], shape[-1]
    if min(first, last) <= 4:
        return space + "C" if last <= 4 else "C" + space
    if len(set(shape)) == 1 and len(shape) == 3:
        return "DHW"
    is_last = len(set(shape[:-1])) == 1 or (len(set(shape[1:])) > 1 and last < first)
    return space + "C" if is_last else "C" + space


def channels_last(values: np.ndarray, axes: str) -> np.ndarray:
    """Further axes may stand in front."""
    return np.moveaxis(values, -len(axes), -1) if axes[0] == "C" else values if "C" in axes else values[..., None]


def in_axes(values: np.ndarray, axes: str) -> np.ndarray:
    """The inverse of `channels_last`."""
    if "C" not in axes and values.shape[-1] == 1:
        return values[..., 0]
    return values if axes[-1] == "C" else np.moveaxis(values, -1, -len(axes.lstrip("C")) - 1)


def read_array(content: bytes) -> np.ndarray:
    try:
        values = np.lib.format.read_array(io.BytesIO(content))
    except MemoryError:
        raise UnusableFile("it is cut short of the size that its header claims") from None
    except Exception as error:  # NumPy parses a header as Python.
        raise UnusableFile(f"it is no array of numbers ({error})") from error
    if values.dtype.kind not in "buif" or not values.size:
        raise UnusableFile(f"it holds {values.dtype} of shape {values.shape}, and no real numbers")
    return values
