"""Samples from noise, with a D that may also guess what made them."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from gan_ddp.config.schema import NonNegative, PositiveCount
from gan_ddp.contracts import call, makes_guesses
from gan_ddp.errors import UserError
from gan_ddp.tasks.batch import Batch
from gan_ddp.tasks.generate import FromNoise
from gan_ddp.tasks.scene import Scene


class Generate(FromNoise):
    """The two weights are those of the errors of a D that is `contracts.Guessing`. Any other D adds no term."""

    def __init__(
        self, latent_dim: PositiveCount | None = None, latent_guess: NonNegative = 1, thumbnail_guess: NonNegative = 10
    ) -> None:
        super().__init__(latent_dim)
        self.latent_guess, self.thumbnail_guess = latent_guess, thumbnail_guess

    def discriminate(self, D: Any, samples: Tensor, batch: Batch) -> Any:
        return call(D, samples, batch.labels, **({"guess": True} if makes_guesses(D) else {}))

    def generator_terms(self, scene: Scene) -> dict[str, Tensor]:
        """G must let D tell its latents apart, so it cannot make one image of many (Chen et al., arXiv:1606.03657)."""
        return {"g_latent": self._latent_error(scene)} if "guesses" in scene.verdict("fake").extras else {}

    def discriminator_terms(self, scene: Scene) -> dict[str, Tensor]:
        """To redraw a real image, D must keep sight of all of it (Liu et al., arXiv:2101.04775)."""
        if not (guesses := scene.verdict("real").extras.get("guesses")):
            return {}
        height, width = guesses["thumbnail"].shape[2:]
        error = F.mse_loss(guesses["thumbnail"], F.adaptive_avg_pool2d(scene.batch.reals, (height, width)))
        return {"d_latent": self._latent_error(scene), "d_thumbnail": self.thumbnail_guess * error}

    def pretraining_terms(self, scene: Scene) -> dict[str, Tensor]:
        return {}

    def _latent_error(self, scene: Scene) -> Tensor:
        guess, latents = scene.verdict("fake").extras["guesses"]["latent"], scene.batch.latents
        if guess.shape != latents.shape:
            raise UserError(
                f"The discriminator guesses latents of {guess.shape[1]} numbers, and the generator takes "
                f"{latents.shape[1]}. Set model.args.latent_dim={latents.shape[1]}, or another model.name."
            )
        return self.latent_guess * F.mse_loss(guess, latents)
