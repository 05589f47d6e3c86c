"""The filter that every form of the blur applies."""

from typing import NamedTuple


class Filter(NamedTuple):
    taps: int
    gain: float  # What the kernel sums to.
    padding: int
    stride: int = 1

    def output_side(self, side: int) -> int:
        return (side + 2 * self.padding - self.taps) // self.stride + 1
