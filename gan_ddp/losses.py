"""Adversarial losses, for a loop of your own."""

from gan_ddp.objectives.losses import (
    Hinge,
    LeastSquares,
    NonSaturating,
    Relativistic,
    RelativisticAverage,
    Wasserstein,
)

__all__ = ["Hinge", "LeastSquares", "NonSaturating", "Relativistic", "RelativisticAverage", "Wasserstein"]
