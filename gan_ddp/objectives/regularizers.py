"""Regularisers: each maps a `Scene` to a penalty. See `contracts.Regularizer`."""

from collections.abc import Collection
from typing import ClassVar

import torch
from torch import Tensor, nn

from gan_ddp.config.registry import Registry
from gan_ddp.config.schema import Fraction, NonNegative, PositiveCount, Resolution, sides
from gan_ddp.contracts import Side, input_gradients_of
from gan_ddp.distributed.global_mean import widen
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.tasks.scene import Scene


class RunningMean(nn.Module):
    """A moving average over all ranks. It moves only between steps, so every micro-batch sees the same value."""

    value: Tensor
    pending: Tensor

    def __init__(self, decay: float) -> None:
        super().__init__()
        self.decay = decay
        self.register_buffer("value", torch.zeros(()))
        self.register_buffer("pending", torch.zeros(2))  # Sum and count.

    def observe(self, samples: Tensor) -> None:
        self.pending[0] += samples.detach().sum()
        self.pending[1] += samples.numel()

    def advance(self, group: Group, step: int, burn_in: float) -> dict[str, Tensor]:
        total, count = group.sum_(self.pending)
        self.value.copy_(torch.where(count > 0, self.value.lerp(total / count, 1 - self.decay), self.value))
        self.pending.zero_()
        return {}


class DebiasedMean(RunningMean):
    """The weights of the steps so far add up to 1, so the 0 that it starts at leaves no trace."""

    mass: Tensor

    def __init__(self, decay: float) -> None:
        super().__init__(decay)
        self.register_buffer("mass", torch.zeros(()))

    def advance(self, group: Group, step: int, burn_in: float) -> dict[str, Tensor]:
        total, count = group.sum_(self.pending)
        self.mass.copy_(torch.where(count > 0, self.decay * self.mass + 1, self.mass))
        self.value.copy_(torch.where(count > 0, self.value.lerp(total / count, 1 / self.mass), self.value))
        self.pending.zero_()
        return {}


def _squared_norms(gradient: Tensor) -> Tensor:
    return gradient.square().reshape(len(gradient), -1).sum(1)


def _norms(squares: Tensor) -> Tensor:
    # The square root has no finite slope at zero.
    return squares.clamp(min=1e-24).sqrt()


class GradientPenalty(nn.Module):
    """Holds the norm of D's input gradient at 1 between real and fake samples (Gulrajani et al., arXiv:1704.00028)."""

    def __init__(self, weight: NonNegative = 10.0) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, scene: Scene) -> Tensor:
        mix = scene.batch.draws.fork("gradient_penalty").uniform(*[1] * (scene.reals.ndim - 1))
        between = scene.fakes.lerp(scene.reals, mix).detach().requires_grad_()
        (gradient,) = torch.autograd.grad(scene.logits_of(between).sum(), between, create_graph=True)
        return self.weight * (_norms(_squared_norms(gradient)) - 1).square().mean()


class R1(nn.Module):
    """Holds D's input gradient at 0 on real samples (Mescheder et al., arXiv:1801.04406)."""

    input_gradients: ClassVar[tuple[Side]] = ("real",)

    def __init__(
        self,
        resolution: Resolution | None = None,
        batch_size: int | None = None,
        gamma: NonNegative | None = None,
        final_gamma: NonNegative | None = None,
    ) -> None:
        super().__init__()
        if gamma is None:
            if resolution is None or batch_size is None:
                raise UserError(f"Write {type(self).__name__}(gamma=...), or give a resolution and a batch size.")
            height, width = sides(resolution)
            gamma = 0.0002 * (height * width) / batch_size  # The rule of thumb of Karras et al., arXiv:2006.06676.
        self.gamma = gamma
        self.final_gamma = self.gamma if final_gamma is None else final_gamma

    def forward(self, scene: Scene) -> Tensor:
        gamma = scene.batch.scheduled(self.gamma, self.final_gamma)
        (side,) = input_gradients_of(self)  # "real" for R1, and "fake" for R2.
        return gamma / 2 * _squared_norms(scene.input_gradient(side)).mean()


class R2(R1):
    """Holds D's input gradient at 0 on fake samples."""

    input_gradients = ("fake",)


class PathLength(nn.Module):
    """Makes a step in style space change the image equally much everywhere (Karras et al., arXiv:1912.04958).

    It is measured on every `batch_shrink`-th sample.
    """

    role = "generator"

    def __init__(self, weight: NonNegative = 2.0, decay: Fraction = 0.99, batch_shrink: PositiveCount = 1) -> None:
        super().__init__()
        self.weight, self.target, self.batch_shrink = weight, RunningMean(decay), batch_shrink

    def split_dependence(self, batch_size: int, micro_sizes: Collection[int]) -> str | None:
        if any(size % self.batch_shrink for size in micro_sizes):
            return (
                f"the samples of path_length, whose batch_shrink of {self.batch_shrink} does not divide a micro-batch"
            )
        return None

    def forward(self, scene: Scene) -> Tensor:
        if scene.batch.latents is None:
            raise UserError("path_length is for a generator that is given latents. Remove it from loss.regularizers.")
        images, styles = scene.generate_with_styles(scene.batch.latents, self.batch_shrink)
        noise = scene.batch.draws.fork("path_length").normal(*images.shape[1:])[:: self.batch_shrink]
        direction = noise / images.shape[2:].numel() ** 0.5
        (gradient,) = torch.autograd.grad((images * direction).sum(), styles, create_graph=True)
        layers = styles.shape[1:-1].numel()
        lengths = _norms(_squared_norms(gradient.to(images.dtype)) / layers)
        self.target.observe(lengths)
        return self.weight * (lengths - self.target.value).square().mean()


class FeatureMatching(nn.Module):
    """The L1 distance between D's features of fake and real samples, averaged over its layers.

    Under a paired task, a fake is held to its own target (Wang et al., arXiv:1711.11585). Otherwise the two batch
    means are held together (Salimans et al., arXiv:1606.03498).
    """

    role = "generator"

    def __init__(self, weight: NonNegative = 10.0) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, scene: Scene) -> Tensor:
        if not (fakes := scene.verdict("fake").features):
            raise UserError("feature_matching needs a discriminator that returns (logits, features).")
        with torch.no_grad():
            reals = scene.judge(scene.reals, stream="fake").features
        differences = [widen(fake) - real for fake, real in zip(fakes, reals, strict=True)]
        if not scene.paired:
            differences = [scene.batch.mean(each) for each in differences]
        return self.weight * torch.stack([each.abs().mean() for each in differences]).mean()


class LeCam(nn.Module):
    """Draws logits back where they are beyond the other side's running mean (Tseng et al., arXiv:2104.03310).

    `plain` draws them toward it from both directions, and lets the means rise slowly from 0.
    """

    def __init__(self, weight: NonNegative = 0.3, decay: Fraction = 0.99, plain: bool = False) -> None:
        super().__init__()
        mean = RunningMean if plain else DebiasedMean
        self.weight, self.plain, self.real_mean, self.fake_mean = weight, plain, mean(decay), mean(decay)

    def forward(self, scene: Scene) -> Tensor:
        real, fake = scene.both_logits()
        self.real_mean.observe(real)
        self.fake_mean.observe(fake)
        above, below = real - self.fake_mean.value, self.real_mean.value - fake
        if not self.plain:
            above, below = above.relu(), below.relu()
        return self.weight * (above.square() + below.square()).mean()


REGULARIZERS: Registry[nn.Module] = Registry(
    "regulariser",
    {
        "gradient_penalty": GradientPenalty,
        "r1": R1,
        "r2": R2,
        "path_length": PathLength,
        "lecam": LeCam,
        "feature_matching": FeatureMatching,
    },
)
