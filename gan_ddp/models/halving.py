"""The 4x4 convolution of stride 2 and padding 1, in the forms that are fastest on a CPU.

oneDNN is slow at both ends of a DCGAN. On the smallest maps it spends its time laying out the weights, so a matrix
product over patches wins. With one to three output channels it leaves most vector lanes empty, so it pays to make
the four pixels of each 2x2 block as channels.

`large` and `small` are the maps on either side, and weights are small channels x large channels x 4 x 4.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from gan_ddp.torch_internals import onednn_linear

_MANY_WEIGHTS, _VERY_MANY_WEIGHTS = 2**17, 2**20


def halve(large: Tensor, weight: Tensor) -> Tensor:
    batch, _, height, width = large.shape
    if height * width > 8 * 8 or weight.numel() < _MANY_WEIGHTS:
        return F.conv2d(large, weight, None, 2, 1)
    return _linear(patches(large), _matrix(weight)).view(batch, height // 2, width // 2, -1).permute(0, 3, 1, 2)


def double(small: Tensor, weight: Tensor) -> Tensor:
    """The transposed convolution."""
    if weight.shape[1] <= 4:
        blocks = _blocks_by_convolution(small, weight)
    elif small.shape[2:].numel() <= 4 * 4 and weight.numel() >= _VERY_MANY_WEIGHTS:
        blocks = _blocks_by_product(small, weight)
    else:
        return F.conv_transpose2d(small, weight, None, 2, 1)
    padded = blocks.reshape(len(small), 2 * small.shape[2] + 2, 2 * small.shape[3] + 2, -1)
    return padded[:, 1:-1, 1:-1].permute(0, 3, 1, 2).clone(memory_format=torch.channels_last)


def has_fast_weight_gradient(small: Tensor, weight: Tensor) -> bool:
    return small.shape[2:].numel() <= 8 * 8 and weight.numel() >= _MANY_WEIGHTS


def weight_gradient(large: Tensor, small: Tensor) -> Tensor:
    """One of the two maps is the layer's input, and the other the gradient of its output."""
    matrix = _linear(_rows(small).T.contiguous(), patches(large).T)
    return matrix.view(len(matrix), 4, 4, -1).permute(0, 3, 1, 2)


def _blocks_by_convolution(small: Tensor, weight: Tensor) -> Tensor:
    """The padded output as N x H+1 x 2 x W+1 x 2C. Each 2x2 block of it depends on 2x2 pixels of `small`."""
    taps = weight.unflatten(3, (2, 2)).unflatten(2, (2, 2)).flip(2, 4).permute(3, 5, 1, 0, 2, 4).flatten(0, 2)
    return F.conv2d(small, taps, padding=1).permute(0, 2, 3, 1).unflatten(3, (2, -1)).transpose(2, 3)


def _blocks_by_product(small: Tensor, weight: Tensor) -> Tensor:
    """The same, from each pixel's 4x4 patch, whose four quarters fall on neighbouring blocks."""
    batch, _, height, width = small.shape
    quarters = _linear(_rows(small), _matrix(weight).T).view(batch, height, width, 2, 2, 2, -1).transpose(2, 4)
    blocks = quarters.new_zeros(batch, height + 1, 2, width + 1, quarters.shape[-1])
    for down in (0, 1):
        for right in (0, 1):
            blocks[:, down : down + height, :, right : right + width] += quarters[:, :, :, down, :, right]
    return blocks


def patches(large: Tensor, side: int = 4, stride: int = 2, padding: int = 1) -> Tensor:
    """A row for each position of a kernel."""
    padded = F.pad(large.permute(0, 2, 3, 1), (0, 0, *[padding] * 4))
    return (
        padded.unfold(1, side, stride)
        .unfold(2, side, stride)
        .permute(0, 1, 2, 4, 5, 3)
        .reshape(-1, side**2 * large.shape[1])
    )


def _rows(small: Tensor) -> Tensor:
    return small.permute(0, 2, 3, 1).flatten(0, 2)


def _matrix(weight: Tensor) -> Tensor:
    return weight.permute(0, 2, 3, 1).flatten(1)


def _linear(rows: Tensor, matrix: Tensor) -> Tensor:
    if rows.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # F.linear would go to MKL, which runs at half of oneDNN's rate on AMD processors.
        return onednn_linear(rows, matrix)
    return F.linear(rows, matrix)
