"""Affine warping that does not blur, and has derivatives of every order."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_BILINEAR, _REFLECTION = 0, 2  # ATen's codes for the modes of grid_sample.


def warp(images: Tensor, matrices: Tensor) -> Tensor:
    """Read each output pixel from where its matrix (N x 2 x 3) sends it, in coordinates from -1 to 1.

    Bilinear sampling blurs, which would hide fine detail from D. So it is done at twice the resolution.
    """
    sides = images.shape[2:]
    (up_y, down_y), (up_x, down_x) = (_resampling_matrices(side, images.device, images.dtype) for side in sides)
    y, x = ((torch.arange(2 * side, device=images.device, dtype=images.dtype) + 0.5) / side - 1 for side in sides)
    along_x, along_y, origin = matrices[..., None, None].unbind(2)
    grid = (origin + along_y * y[:, None]) + along_x * x
    return down_y @ _Sample.apply(up_y @ images @ up_x.T, grid.permute(0, 2, 3, 1)) @ down_x.T


@cache
def _resampling_matrices(side: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Bicubic doubling along one axis, and its least-squares inverse, which makes the round trip exact."""
    with torch.inference_mode(False):
        identity = torch.eye(side, dtype=torch.float64, device="cpu")
        up = F.interpolate(identity[None, None], scale_factor=(2, 1), mode="bicubic")[0, 0]
        down = torch.linalg.solve(up.T @ up, up.T)
        down[down.abs() < 1e-18] = 0  # The far taps would be denormal numbers, which are slow.
        return up.to(device, dtype), down.to(device, dtype)


class _Sample(torch.autograd.Function):
    """`grid_sample`, which lacks a second derivative on some versions, as a linear map of the images."""

    @staticmethod
    def forward(images: Tensor, grid: Tensor) -> Tensor:
        return torch.ops.aten.grid_sampler_2d(images, grid, _BILINEAR, _REFLECTION, False)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Scatter.apply(grad, *ctx.saved_tensors), None


class _Scatter(_Sample):
    """The transpose of `_Sample`. Each is the other's gradient."""

    @staticmethod
    def forward(images: Tensor, grid: Tensor) -> Tensor:
        # The second argument only lends its shape.
        wanted = [True, False]
        return torch.ops.aten.grid_sampler_2d_backward(images, images, grid, _BILINEAR, _REFLECTION, False, wanted)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Sample.apply(grad, *ctx.saved_tensors), None
