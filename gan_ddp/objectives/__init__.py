"""The two operations, adversarial losses, regularisers and augmentation."""
