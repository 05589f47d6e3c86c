"""Augmentations, for a loop of your own."""

from gan_ddp.objectives.augmentation import AdaptiveAugmentation, Augmentation, DiffAugment

__all__ = ["AdaptiveAugmentation", "Augmentation", "DiffAugment"]
