"""Augmentations, for a loop of your own."""

from gan_ddp.objectives.augment.augmentation import AdaptiveAugmentation, Augmentation, DiffAugment, InstanceNoise

__all__ = ["AdaptiveAugmentation", "Augmentation", "DiffAugment", "InstanceNoise"]
