"""The terms of a D that also guesses what made an image: see `contracts.Guessing`."""

import torch.nn.functional as F
from torch import Tensor

from gan_ddp.errors import UserError
from gan_ddp.tasks.scene import Scene


def latent_error(scene: Scene) -> Tensor:
    """G must let D tell its latents apart, so it cannot make one image of many (Chen et al., arXiv:1606.03657)."""
    guess, latents = scene.verdict("fake").extras["guesses"]["latent"], scene.batch.latents
    if guess.shape != latents.shape:
        raise UserError(
            f"The discriminator guesses latents of {guess.shape[1]} numbers, and the generator takes "
            f"{latents.shape[1]}. Set model.args.latent_dim={latents.shape[1]}, or another model.name."
        )
    return F.mse_loss(guess, latents)


def thumbnail_error(scene: Scene) -> Tensor:
    """To redraw a real image, D must keep sight of all of it (Liu et al., arXiv:2101.04775)."""
    thumbnail = scene.verdict("real").extras["guesses"]["thumbnail"]
    return F.mse_loss(thumbnail, F.adaptive_avg_pool2d(scene.batch.reals, (thumbnail.shape[2], thumbnail.shape[3])))
