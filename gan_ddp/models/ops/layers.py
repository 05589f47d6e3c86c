"""Small parts that several architectures share."""

from torch import Tensor, nn

from gan_ddp.errors import UserError
from gan_ddp.models.ops.convolution import conv2d


def tapered_widths(resolution: int, width: int, taper_from: int) -> list[int]:
    """Channels at 4x4, 8x8, ... `resolution`: `width` up to `taper_from`, then half as many at each doubling."""
    sizes = [2**level for level in range(2, resolution.bit_length())]
    return [min(width, max(width * taper_from // size, 8)) for size in sizes]


def first_map(features: Tensor, base: tuple[int, int]) -> Tensor:
    """A projected latent as N x C x H x W, channels-last."""
    return features.unflatten(1, (*base, -1)).permute(0, 3, 1, 2)


def one_for_each(values: int | list[int], count: int, argument: str) -> list[int]:
    """A model's argument that is one number, or a list with an entry for each of its levels."""
    if isinstance(values, list) and len(values) != count:
        raise UserError(
            f"'model.args.{argument}' has {len(values)} entries, and the net has {count} levels at this "
            "data.resolution. Give one for each."
        )
    return values if isinstance(values, list) else [values] * count


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Values (... x C) shaped to broadcast over the feature maps `x`, and cast so as not to widen them."""
    return values.to(x.dtype)[..., None, None]


class Conv(nn.Conv2d):
    """A convolution that keeps the size, followed by a leaky ReLU if it has a `slope`."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, groups: int = 1, bias: bool = True, slope: float | None = None
    ) -> None:
        super().__init__(inputs, outputs, kernel, padding=kernel // 2, groups=groups, bias=bias)
        self.slope = slope

    def forward(self, x: Tensor) -> Tensor:
        padding = self.kernel_size[0] // 2
        return conv2d(x, self.weight, self.bias, padding=padding, groups=self.groups, slope=self.slope)
