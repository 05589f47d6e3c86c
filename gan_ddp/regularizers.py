"""Regularisers, for a loop of your own."""

from gan_ddp.objectives.regularizers import R1, R2, FeatureMatching, GradientPenalty, LeCam, PathLength

__all__ = ["R1", "R2", "FeatureMatching", "GradientPenalty", "LeCam", "PathLength"]
