"""Differentiable augmentation of everything D sees, real or fake, and the control of its strength."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from gan_ddp.config.registry import Registry
from gan_ddp.config.schema import Fraction, NonNegative, Positive, PositiveCount
from gan_ddp.distributed.draws import Draws
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.models.ops.convolution import widen
from gan_ddp.objectives.augment import ada, diffaugment
from gan_ddp.objectives.augment.fading_blur import FadingBlur


class Augmentation(nn.Module):
    """No augmentation, and the base class of the others. All state lives in buffers."""

    def forward(self, images: Tensor, draws: Draws) -> Tensor:
        """Transform each image, with randomness from `draws` alone."""
        return images

    def observe(self, real_logits: Tensor) -> None:
        """Take note of D's detached scores for one micro-batch of real images."""

    def advance(self, group: Group, step: int, burn_in: float) -> dict[str, Tensor]:
        """Update after a training step, on all ranks together. Returns scalars to log."""
        return {}


class InstanceNoise(Augmentation):
    """Gaussian noise (Sønderby et al., arXiv:1610.04490). D cannot win on a flaw that is fainter than `sigma`."""

    def __init__(self, sigma: NonNegative = 0.1) -> None:
        super().__init__()
        self.sigma = sigma

    def forward(self, images: Tensor, draws: Draws) -> Tensor:
        return images + self.sigma * draws.normal(*images.shape[1:])


class DiffAugment(Augmentation):
    """DiffAugment (Zhao et al., 2020): every transform of the policy, on every image.

    `cutout` is the share of each side that the hole spans.
    """

    def __init__(
        self,
        policy: tuple[Literal["color", "translation", "cutout"], ...] = ("color", "translation", "cutout"),
        cutout: Fraction = 0.5,
    ) -> None:
        super().__init__()
        self.policy, self.cutout = policy, cutout

    def forward(self, images: Tensor, draws: Draws) -> Tensor:
        transforms = diffaugment.TRANSFORMS | {"cutout": partial(diffaugment.cutout, size=self.cutout)}
        with _full_precision(images) as images:
            for name in self.policy:
                images = transforms[name](images, draws)
        return images


class AdaptiveAugmentation(Augmentation):
    """ADA (Karras et al., 2020): each transform has probability p, which rises while D overfits.

    p starts at `probability`. It moves so that the mean sign of D's real scores stays at `target`, fast enough to
    cover 0 to 1 in `ramp_images`. With `final_probability`, it follows the burn-in to that value instead.
    The transforms of colour have `color_share` times p.

    A `blur_sigma` blurs every image first, less and less over `blur_images`.
    """

    p: Tensor
    tally: Tensor

    def __init__(
        self,
        groups: tuple[Literal["blit", "geometric", "color", "cutout"], ...] = ("blit", "geometric", "color"),
        probability: Fraction = 0.0,
        final_probability: Fraction | None = None,
        target: Fraction = 0.6,
        ramp_images: Positive = 500_000,
        every: PositiveCount = 4,
        color_share: Fraction = 1.0,
        blur_sigma: NonNegative = 0.0,
        blur_images: Positive = 200_000,
        batch_size: int | None = None,
    ) -> None:
        super().__init__()
        self.groups = [name for name in ada.GROUPS if name in groups]
        self.probability, self.final_probability = probability, final_probability
        self.target, self.ramp_images, self.every = target, ramp_images, every
        self.color_share = color_share
        self.register_buffer("p", torch.tensor(float(probability)))
        self.register_buffer("tally", torch.zeros(2))  # This rank's sum of signs, and count, since the last update.
        self.blur: nn.Module = nn.Identity()
        if blur_sigma:
            if batch_size is None:
                raise UserError("The blur fades by the number of images. Give a batch_size with blur_sigma.")
            self.blur = FadingBlur(blur_sigma, blur_images / batch_size)

    def forward(self, images: Tensor, draws: Draws) -> Tensor:
        with _full_precision(images) as images:
            images = self.blur(images)
            for name in self.groups:
                images = ada.GROUPS[name](images, draws, self.p * self.color_share if name == "color" else self.p)
        return images

    def observe(self, real_logits: Tensor) -> None:
        if self.final_probability is None:
            self.tally[0] += (real_logits > 0).sum() - (real_logits < 0).sum()  # A NaN counts as neither.
            self.tally[1] += real_logits.numel()

    def advance(self, group: Group, step: int, burn_in: float) -> dict[str, Tensor]:
        if self.final_probability is not None:
            self.p.fill_(self.probability + burn_in * (self.final_probability - self.probability))
        elif step % self.every == 0:
            signs, count = group.sum_(self.tally)
            self.p.add_(torch.sign(signs - self.target * count) * count / self.ramp_images).clamp_(0, 1)
            self.tally.zero_()
        return {"augment/p": self.p.clone()}


@contextmanager
def _full_precision(images: Tensor) -> Iterator[Tensor]:
    """Check the images and widen them: half precision cannot address a pixel's position."""
    if images.ndim != 4:
        raise UserError(
            f"Augmentation needs 2-D images, but a sample has shape {tuple(images.shape[1:])}. Set augment.name=none."
        )
    device = images.device.type
    with torch.autocast(device, enabled=False) if torch.amp.is_autocast_available(device) else nullcontext():
        yield widen(images)


AUGMENTATIONS: Registry[Augmentation] = Registry(
    "augmentation",
    {"none": Augmentation, "noise": InstanceNoise, "diffaugment": DiffAugment, "ada": AdaptiveAugmentation},
)
