"""Adversarial losses. Each maps D's logits, one a sample, to a scalar."""

from typing import Protocol

from torch import Tensor
from torch.nn.functional import relu, softplus

from gan_ddp.config.registry import Registry


class AdversarialLoss(Protocol):
    """`generator` is given None for `real`, which saves a pass through D, unless `generator_needs_reals` is true."""

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor: ...

    def generator(self, real: Tensor | None, fake: Tensor) -> Tensor: ...


class NonSaturating:
    """Goodfellow et al., arXiv:1406.2661."""

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor:
        return (softplus(-real) + softplus(fake)).mean()

    def generator(self, real: Tensor | None, fake: Tensor) -> Tensor:
        return softplus(-fake).mean()


class Hinge:
    """Lim and Ye, arXiv:1705.02894."""

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor:
        return (relu(1 - real) + relu(1 + fake)).mean()

    def generator(self, real: Tensor | None, fake: Tensor) -> Tensor:
        return -fake.mean()


class LeastSquares:
    """Mao et al., arXiv:1611.04076, with targets 1 for real and 0 for fake."""

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor:
        return ((real - 1).square() + fake.square()).mean() / 2

    def generator(self, real: Tensor | None, fake: Tensor) -> Tensor:
        return (fake - 1).square().mean() / 2


class Wasserstein:
    """Arjovsky et al., arXiv:1701.07875. Something else must bound D's slope."""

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


LOSSES: Registry[AdversarialLoss] = Registry(
    "loss",
    {
        "non_saturating": NonSaturating,
        "hinge": Hinge,
        "least_squares": LeastSquares,
        "wasserstein": Wasserstein,
        "relativistic": Relativistic,
    },
)
