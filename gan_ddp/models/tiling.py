"""Running a net on an image of any size, in overlapping tiles that fade into each other."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn

from gan_ddp import console
from gan_ddp.data.pixels import to_float, to_levels
from gan_ddp.errors import UserError
from gan_ddp.models.ops.convolution import widen
from gan_ddp.models.ops.layers import per_channel
from gan_ddp.models.translation.image_sizes import crop_like, pad_to_multiple, round_up

_TRIAL_SIDES = {1: 65, 2: 66, 4: 68, 8: 72, 16: 80, 32: 96, 64: 64, 128: 128, 256: 256}  # Odd multiples of strides.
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

    @classmethod
    def of(
        cls, net: nn.Module, run: Callable[[Tensor], Tensor], channels: int, device: torch.device, tile: int | None
    ) -> "TiledNet":
        dtype = next((weight.dtype for weight in net.parameters()), torch.float32)
        scale, stride = getattr(net, "scale", None), getattr(net, "stride", None)
        if not (isinstance(scale, int) and isinstance(stride, int)):
            scale, found_stride = _find_by_trial(run, torch.zeros(1, channels, 1, 1, device=device, dtype=dtype))
            stride = stride if isinstance(stride, int) else found_stride
        return cls(net, run, scale, stride, device, dtype, tile)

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

    def boxes(self, height: int, width: int) -> list[list[Box]]:
        """The tiles, row by row. They start on multiples of the stride, so all see the same grid."""
        step = self.side - self.overlap
        lefts, tops = (range(0, max(length - self.overlap, 1), step) for length in (width, height))
        return [
            [(left, top, min(left + self.side, width), min(top + self.side, height)) for left in lefts] for top in tops
        ]

    @torch.no_grad()
    def __call__(self, image: np.ndarray, finish: Callable[[np.ndarray], np.ndarray], name: str = "") -> np.ndarray:
        """From levels to what `finish` makes of the result's. It holds one tile, and the strips that others overlap."""
        (height, width, _), scale = image.shape, self.scale
        rows, margin = self.boxes(height, width), self.overlap * scale
        result: np.ndarray | None = None
        above: dict[int, Tensor] = {}
        tiles = len(rows) * len(rows[0])
        bar = console.progress(f"Tiles of {name}", tiles) if name and tiles > 1 else nullcontext()
        with bar as task, self._shared_statistics(image) if tiles > 1 else nullcontext():
            for row in rows:
                beside = None
                for left, top, right, bottom in row:
                    tile = self._outputs(image, [(left, top, right, bottom)])[0].to("cpu", torch.float32, copy=True)
                    tile, beside = _join(beside, tile, 2, margin if right < width else 0)
                    tile, above[left] = _join(above.get(left), tile, 1, margin if bottom < height else 0)
                    piece = finish(to_levels(tile).permute(1, 2, 0).numpy())
                    if result is None:
                        result = np.empty((height * scale, width * scale, piece.shape[2]), piece.dtype)
                    result[top * scale :, left * scale :][: piece.shape[0], : piece.shape[1]] = piece
                    if task:
                        task.advance()
        assert result is not None
        return result

    def _outputs(self, image: np.ndarray, boxes: list[Box]) -> Tensor:
        pixels = torch.from_numpy(np.stack([image[top:bottom, left:right] for left, top, right, bottom in boxes]))
        inputs = to_float(pixels.to(self.device), self.dtype).permute(0, 3, 1, 2)
        padded = inputs if getattr(self.net, "pads_itself", False) else pad_to_multiple(inputs, self.stride)
        return crop_like(self.run(padded), inputs, self.scale)

    @contextmanager
    def _shared_statistics(self, image: np.ndarray) -> Iterator[None]:
        """Instance and group norms would give each tile its own tint. Fix them to a survey of the whole image."""
        norms = [layer for layer in self.net.modules() if _uses_own_statistics(layer)]
        statistics: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        with ExitStack() as hooks:
            for norm in norms:
                hooks.enter_context(norm.register_forward_hook(partial(_normalise_by_first_batch, statistics)))
            if norms:
                self._outputs(image, self._survey(image))
            yield

    def _survey(self, image: np.ndarray) -> list[Box]:
        """Crops spread over the image, with under twice a tile's area in all."""
        height, width = (min(round_up(self.side // 3, self.overlap_unit), length) for length in image.shape[:2])
        lefts, tops = _spread(width, image.shape[1]), _spread(height, image.shape[0])
        return [(left, top, left + width, top + height) for left, top in product(lefts, tops)]


@torch.no_grad()
def _find_by_trial(run: Callable[[Tensor], Tensor], pixel: Tensor) -> tuple[int, int]:
    """The scale, and the smallest stride whose multiples come out at a whole multiple of their size."""
    for stride, side in _TRIAL_SIDES.items():
        try:
            outputs = run(pixel.repeat(1, 1, side, side))
        except (RuntimeError, ValueError, AssertionError) as error:
            reason = str(error).partition("\n")[0][:200]
            continue
        if outputs.ndim == 4 and outputs.shape[2] == outputs.shape[3] and outputs.shape[2] % side == 0:
            return outputs.shape[2] // side, stride
        reason = f"{side}x{side} pixels gave the shape {tuple(outputs.shape)}"
    raise UserError(
        f"This model does not map images of {pixel.shape[1]} channels to images a whole number of times as large "
        f"({reason}). Give it the integer attributes scale and stride."
    )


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
