"""Convolutions with normalised weights, under the names that published vocoders have for them.

They work on N x C x rows x columns. One along time has a single row: only with four axes can channels come last.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp.backend.autocast import is_autocast, without_autocast
from gan_ddp.backend.torch_internals import with_norms

SLOPE = 0.1


class Conv(nn.Module):
    """Takes its form and its first weights from a stock layer, and has weight norm (arXiv:1602.07868)."""

    def __init__(self, like: nn.Conv1d | nn.Conv2d | nn.ConvTranspose1d) -> None:
        super().__init__()
        self.stride, self.dilation = (1, *like.stride)[-2:], (1, *like.dilation)[-2:]
        self.padding, self.groups = (0, *map(int, like.padding))[-2:], like.groups
        self.transposed, self.bias = like.transposed, like.bias
        self._adopt(like.weight.detach())

    def _adopt(self, weight: Tensor) -> None:
        self.weight_g, self.weight_v = nn.Parameter(norms(weight)), nn.Parameter(weight)

    def folded(self) -> Tensor:
        if self.weight_v.ndim == 4:  # The fused kernel would copy a weight whose channels come last.
            return with_norms(self.weight_v.permute(0, 2, 3, 1), self.weight_g).permute(0, 3, 1, 2)
        return with_norms(self.weight_v, self.weight_g)

    def forward(self, x: Tensor) -> Tensor:
        weight, padding = self.folded(), self.padding
        weight = weight if weight.ndim == 4 else weight[:, :, None]
        if self.transposed:
            return F.conv_transpose2d(x, weight, self.bias, self.stride, padding)
        if self.groups > 1 and is_plain_cpu(x):  # Padding as wide as theirs would halve its speed.
            x, padding = F.pad(x, (padding[1], padding[1])), (0, 0)
        return F.conv2d(x, weight, self.bias, self.stride, padding, self.dilation, self.groups)


class ColumnConv(Conv):
    """Its kernel is a column. A CPU is slow to convolve maps of few columns, so there it multiplies matrices."""

    def forward(self, x: Tensor) -> Tensor:
        if not is_plain_cpu(x):
            return super().forward(x)
        weight, rows, stride, padding = self.folded().permute(0, 2, 3, 1), x.shape[2], self.stride[0], self.padding[0]
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 0, 0, padding, padding))
        taps = torch.cat([padded[:, at : at + rows : stride] for at in range(weight.shape[1])], 3)
        return F.linear(taps, weight.flatten(1), self.bias).permute(0, 3, 1, 2)


class SpectralConv(Conv):
    """With spectral norm instead (arXiv:1802.05957), and one power iteration for each pass in training."""

    weight_u: Tensor

    def _adopt(self, weight: Tensor) -> None:
        self.weight_orig = nn.Parameter(weight)
        for name, size in zip(("weight_u", "weight_v"), weight.flatten(1).shape, strict=True):
            self.register_buffer(name, F.normalize(torch.randn(size), dim=0))

    def folded(self) -> Tensor:
        matrix = self.weight_orig.flatten(1)
        with without_autocast(matrix):
            if self.training:
                with torch.no_grad():
                    self.weight_v.copy_(F.normalize(self.weight_u @ matrix, dim=0))
                    self.weight_u.copy_(F.normalize(matrix @ self.weight_v, dim=0))
            return self.weight_orig / (self.weight_u.clone() @ (matrix @ self.weight_v.clone()))


def norms(weight: Tensor) -> Tensor:
    """For each index of the first axis."""
    return torch.linalg.vector_norm(weight, dim=tuple(range(1, weight.ndim)), keepdim=True)


def along_time(inputs: int, outputs: int, kernel: int, dilation: int = 1) -> Conv:
    return Conv(nn.Conv1d(inputs, outputs, kernel, padding=kernel // 2 * dilation, dilation=dilation))


def is_plain_cpu(x: Tensor) -> bool:
    """In full precision, a CPU has other kernels, whose wide convolutions are slower with the channels last."""
    return x.is_cpu and not is_autocast(x)


def as_row(x: Tensor) -> Tensor:
    """From N x C x T to N x C x 1 x T, with the channels last in memory."""
    return x.transpose(1, 2).contiguous()[:, None].permute(0, 3, 1, 2)
