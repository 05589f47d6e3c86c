"""A blur of D's inputs that fades out early in a run (Karras et al., arXiv:2106.12423)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp.distributed.group import Group
from gan_ddp.models.ops.resampling import linear_map


class FadingBlur(nn.Module):
    """`sigma` falls linearly from `first` to 0 over `steps`. Taps that it no longer reaches are 0, so shapes stay."""

    sigma: Tensor

    def __init__(self, first: float, steps: float) -> None:
        super().__init__()
        self.first, self.steps = first, steps
        self.register_buffer("sigma", torch.tensor(float(first)))

    def forward(self, images: Tensor) -> Tensor:
        reach, channels = int(3 * self.first), images.shape[1]
        places = torch.arange(-reach, reach + 1, device=images.device, dtype=images.dtype)
        taps = (-(places / self.sigma.clamp(min=0.1)).square()).exp2() * (places.abs() <= 3 * self.sigma)
        row = (taps / taps.sum()).repeat(channels, 1, 1, 1)

        def blur(x: Tensor) -> Tensor:
            x = F.conv2d(x, row, padding=(0, reach), groups=channels)
            return F.conv2d(x, row.view(channels, 1, -1, 1), padding=(reach, 0), groups=channels)

        return linear_map(images, blur, blur)

    def advance(self, group: Group, step: int, burn_in: float) -> dict[str, Tensor]:
        self.sigma.fill_(self.first * max(1 - step / self.steps, 0))
        return {"augment/blur_sigma": self.sigma.clone()}
