"""Running a net on an image of any size, in overlapping tiles that fade into each other."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from gan_ddp.data import to_float
from gan_ddp.data.fields.image import to_picture
from gan_ddp.models.ops.convolution import widen
from gan_ddp.models.ops.layers import per_channel
from gan_ddp.models.translation.image_sizes import crop_like, pad_to_multiple, round_up

_LARGEST_INPUT, _LARGEST_OUTPUT = 512, 640  # Sides of a default tile. Memory follows the output's.
_USUAL_OVERLAP = 32
_SURVEY_ROWS = 4
Box = tuple[int, int, int, int]  # Left, top, right, bottom.


@dataclass(frozen=True)
class TiledNet:
    """`run` calls `net` on a batch whose sides are multiples of `stride`, and enlarges it `scale` times."""

    net: nn.Module
    run: Callable[[Tensor], Tensor]
    scale: int
    stride: int
    device: torch.device
    dtype: torch.dtype
    tile: int | None = None

    @property
    def side(self) -> int:
        """Of a tile, in the input's pixels."""
        default = max(min(_LARGEST_INPUT, _LARGEST_OUTPUT // self.scale), 4 * self.stride)
        return max(round_up(self.tile or default, self.stride), 2 * self.overlap_unit)

    @property
    def overlap_unit(self) -> int:
        return round_up(8, self.stride)

    @property
    def overlap(self) -> int:
        return round_up(max(self.side // 6, min(self.side // 3, _USUAL_OVERLAP)), self.overlap_unit)

    def boxes(self, image: Image.Image) -> list[list[Box]]:
        """The tiles, row by row. They start on multiples of the stride, so all see the same grid."""
        step = self.side - self.overlap
        lefts, tops = (range(0, max(length - self.overlap, 1), step) for length in image.size)
        return [
            [(left, top, min(left + self.side, image.width), min(top + self.side, image.height)) for left in lefts]
            for top in tops
        ]

    @torch.no_grad()
    def __call__(self, image: Image.Image, after_tile: Callable[[], None] = lambda: None) -> Image.Image:
        """Besides the result, this holds one tile and the strips that later tiles overlap."""
        rows, margin = self.boxes(image), self.overlap * self.scale
        result: Image.Image | None = None
        above: dict[int, Tensor] = {}
        with self._shared_statistics(image) if len(rows) * len(rows[0]) > 1 else nullcontext():
            for row in rows:
                beside = None
                for left, top, right, bottom in row:
                    tile = self._outputs(image, [(left, top, right, bottom)])[0].to("cpu", torch.float32, copy=True)
                    tile, beside = _join(beside, tile, 2, margin if right < image.width else 0)
                    tile, above[left] = _join(above.get(left), tile, 1, margin if bottom < image.height else 0)
                    piece = to_picture(tile)
                    result = result or Image.new(piece.mode, (image.width * self.scale, image.height * self.scale))
                    result.paste(piece, (left * self.scale, top * self.scale))
                    after_tile()
        assert result is not None
        return result

    def _outputs(self, image: Image.Image, boxes: list[Box]) -> Tensor:
        pixels = torch.from_numpy(np.stack([np.atleast_3d(np.asarray(image.crop(box))) for box in boxes]))
        inputs = to_float(pixels.to(self.device), self.dtype).permute(0, 3, 1, 2)
        padded = inputs if getattr(self.net, "pads_itself", False) else pad_to_multiple(inputs, self.stride)
        return crop_like(self.run(padded), inputs, self.scale)

    @contextmanager
    def _shared_statistics(self, image: Image.Image) -> Iterator[None]:
        """Instance and group norms would give each tile its own tint. Fix them to a survey of the whole image."""
        norms = [layer for layer in self.net.modules() if _uses_own_statistics(layer)]
        statistics: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        with ExitStack() as hooks:
            for norm in norms:
                hooks.enter_context(norm.register_forward_hook(partial(_normalise_by_first_batch, statistics)))
            if norms:
                self._outputs(image, self._survey(image))
            yield

    def _survey(self, image: Image.Image) -> list[Box]:
        """Crops spread over the image, with under twice a tile's area in all."""
        width, height = (min(round_up(self.side // 3, self.overlap_unit), length) for length in image.size)
        lefts, tops = _spread(width, image.width), _spread(height, image.height)
        return [(left, top, left + width, top + height) for left, top in product(lefts, tops)]


def _spread(side: int, length: int) -> list[int]:
    """Where crops start that are centred on equal parts of a length."""
    centres = (np.arange(_SURVEY_ROWS) + 0.5) * length / _SURVEY_ROWS
    return (centres - side / 2).clip(0, length - side).astype(int).tolist()


def _join(earlier: Tensor | None, tile: Tensor, axis: int, margin: int) -> tuple[Tensor, Tensor]:
    """Fade in from the strip that the tile before left over. Return what is now final, and the next strip."""
    if earlier is not None:
        length = earlier.shape[axis]
        # The outer quarters count for nothing: there the net saw its own padding.
        share = (2 * (torch.arange(length) + 0.5) / length - 0.5).clamp(0, 1)
        tile.narrow(axis, 0, length).lerp_(earlier, 1 - (share if axis == 2 else share[:, None]))
    final, strip = tile.split([tile.shape[axis] - margin, margin], dim=axis)
    return final, strip.clone()


def _uses_own_statistics(layer: nn.Module) -> bool:
    return isinstance(layer, nn.GroupNorm) or (isinstance(layer, nn.InstanceNorm2d) and not layer.track_running_stats)


def _normalise_by_first_batch(
    statistics: dict[nn.Module, tuple[Tensor, Tensor]], norm: nn.Module, inputs: tuple[Tensor, ...], output: Tensor
) -> Tensor:
    assert isinstance(norm, nn.GroupNorm | nn.InstanceNorm2d)
    x = inputs[0]
    if x.ndim != 4:
        return output
    if norm not in statistics:
        groups = norm.num_groups if isinstance(norm, nn.GroupNorm) else x.shape[1]
        moments = torch.var_mean(widen(x).unflatten(1, (groups, -1)), dim=(0, 2, 3, 4), correction=0)
        variance, mean = (moment.repeat_interleave(x.shape[1] // groups) for moment in moments)
        gain = (variance + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
        statistics[norm] = gain, (0 if norm.bias is None else norm.bias) - mean * gain
    gain, shift = statistics[norm]
    return torch.addcmul(per_channel(shift, x), x, per_channel(gain, x), out=output)
