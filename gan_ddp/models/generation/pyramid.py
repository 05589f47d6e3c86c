"""The sizes that a generator reaches by doubling a small first map."""

from typing import NamedTuple

from gan_ddp.config.schema import Resolution, sides, spelled
from gan_ddp.errors import UserError

_SHORT_SIDES = range(3, 10)  # Of the first map. It is 4 for a power of two, and 9 for 16:9.
_FEWEST_DOUBLINGS = 2


class Pyramid(NamedTuple):
    base: tuple[int, int]  # The first map's height and width.
    doublings: int

    @property
    def nominal_side(self) -> int:
        """The power of two whose nets have as many levels, and so the same widths and the same convolutions."""
        return 4 << self.doublings

    def size(self, level: int) -> tuple[int, int]:
        return self.base[0] << level, self.base[1] << level


def pyramid(model: str, resolution: Resolution) -> Pyramid:
    """The deepest one that ends at `resolution`."""
    height, width = sides(resolution)
    levels = range(_FEWEST_DOUBLINGS, max(min(height, width).bit_length(), _FEWEST_DOUBLINGS + 1))
    for doublings in reversed(levels):
        base = height >> doublings, width >> doublings
        if min(base) in _SHORT_SIDES and (found := Pyramid(base, doublings)).size(doublings) == (height, width):
            return found
    near = {
        Pyramid((rows, columns), level).size(level)
        for level in levels
        for rows in _around(height, level)
        for columns in _around(width, level)
        if min(rows, columns) in _SHORT_SIDES and (height != width or rows == columns)
    }
    nearest = sorted(near, key=lambda size: (abs(size[0] - height) + abs(size[1] - width), size))[:2]
    raise UserError(
        f"{model} cannot make {height}x{width} images, as it doubles a small map. The nearest sizes that it can: "
        f"data.resolution={' or '.join(map(spelled, sorted(nearest)))}."
    )


def _around(side: int, level: int) -> tuple[int, int]:
    below = max(side >> level, _SHORT_SIDES[0])
    return below, below + 1
