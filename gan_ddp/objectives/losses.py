"""Adversarial losses: each maps D's logits to a mean. See `contracts.AdversarialLoss`."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import relu, softplus

from gan_ddp.config.registry import Registry
from gan_ddp.contracts import AdversarialLoss


class NonSaturating:
    """Goodfellow et al., arXiv:1406.2661."""

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor:
        return (softplus(-real) + softplus(fake)).mean()

    def generator(self, real: Tensor | None, fake: Tensor) -> Tensor:
        return softplus(-fake).mean()


class Hinge:
    """Lim and Ye, arXiv:1705.02894. With `for_generator`, G too gains nothing from a logit above 1, as in Vocos."""

    def __init__(self, for_generator: bool = False) -> None:
        self.for_generator = for_generator

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor:
        return (relu(1 - real) + relu(1 + fake)).mean()

    def generator(self, real: Tensor | None, fake: Tensor) -> Tensor:
        return relu(1 - fake).mean() if self.for_generator else -fake.mean()


class LeastSquares:
    """Mao et al., arXiv:1611.04076, with targets 1 for real and 0 for fake. HiFi-GAN's is not `halved`."""

    def __init__(self, halved: bool = True) -> None:
        self.divisor = 2 if halved else 1

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor:
        return ((real - 1).square() + fake.square()).mean() / self.divisor

    def generator(self, real: Tensor | None, fake: Tensor) -> Tensor:
        return (fake - 1).square().mean() / self.divisor


class Wasserstein:
    """Arjovsky et al., arXiv:1701.07875. Something else must bound D's input gradient."""

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor:
        return (fake - real).mean()

    def generator(self, real: Tensor | None, fake: Tensor) -> Tensor:
        return -fake.mean()


class Relativistic:
    """Jolicoeur-Martineau, arXiv:1807.00734: each fake is judged against the real sample paired with it."""

    generator_needs_reals = True

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor:
        return softplus(fake - real).mean()

    def generator(self, real: Tensor | None, fake: Tensor) -> Tensor:
        assert real is not None
        return softplus(real - fake).mean()


class RelativisticAverage:
    """The same paper's other form, as ESRGAN uses it: each sample is judged against the other side's mean."""

    generator_needs_reals = needs_batch_mean = True

    def discriminator(self, real: Tensor, fake: Tensor, mean: Callable[[Tensor], Tensor] = torch.mean) -> Tensor:
        mean_real, mean_fake = mean(real.detach()).mean(), mean(fake.detach()).mean()
        return (softplus(mean_fake - real) + softplus(fake - mean_real)).mean() / 2

    def generator(self, real: Tensor | None, fake: Tensor, mean: Callable[[Tensor], Tensor] = torch.mean) -> Tensor:
        assert real is not None
        return (softplus(real - mean(fake).mean()) + softplus(mean(real).mean() - fake)).mean() / 2


LOSSES: Registry[AdversarialLoss] = Registry(
    "loss",
    {
        "non_saturating": NonSaturating,
        "hinge": Hinge,
        "least_squares": LeastSquares,
        "wasserstein": Wasserstein,
        "relativistic": Relativistic,
        "relativistic_average": RelativisticAverage,
    },
)
