"""Samples from noise (Goodfellow et al., arXiv:1406.2661)."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from gan_ddp.config.schema import NonNegative, PositiveCount
from gan_ddp.contracts import call, makes_guesses
from gan_ddp.errors import UserError
from gan_ddp.tasks.batch import Batch
from gan_ddp.tasks.infogan import latent_error, thumbnail_error
from gan_ddp.tasks.scene import Scene
from gan_ddp.tasks.task import Task


class Generate(Task):
    """The two weights are those of the errors of a D that is `contracts.Guessing`. Any other D adds no term."""

    from_noise, paired = True, False

    def __init__(
        self, latent_dim: PositiveCount | None = None, latent_guess: NonNegative = 1, thumbnail_guess: NonNegative = 10
    ) -> None:
        super().__init__()
        self.latent_dim, self.latent_guess, self.thumbnail_guess = latent_dim, latent_guess, thumbnail_guess

    def prepare(self, G: Any, batch: Batch) -> Batch:
        if not isinstance(latent_dim := self.latent_dim or getattr(G, "latent_dim", None), int):
            raise UserError(
                "The generator needs an integer attribute 'latent_dim'. Give it one, or set task.latent_dim."
            )
        return replace(batch, latents=batch.draws.normal(latent_dim))

    def generate(self, G: Any, batch: Batch) -> Tensor:
        return call(G, batch.latents, batch.labels)

    def discriminate(self, D: Any, samples: Tensor, batch: Batch) -> Any:
        return call(D, samples, batch.labels, **({"guess": True} if makes_guesses(D) else {}))

    def generator_terms(self, scene: Scene) -> dict[str, Tensor]:
        return (
            {"g_latent": self.latent_guess * latent_error(scene)} if "guesses" in scene.verdict("fake").extras else {}
        )

    def discriminator_terms(self, scene: Scene) -> dict[str, Tensor]:
        if "guesses" not in scene.verdict("real").extras:
            return {}
        thumbnail = thumbnail_error(scene)
        return {"d_latent": self.latent_guess * latent_error(scene), "d_thumbnail": self.thumbnail_guess * thumbnail}

    def pretraining_terms(self, scene: Scene) -> dict[str, Tensor]:
        return {}

    def preview(self, G: Any, batch: Batch) -> list[Tensor]:
        return [self.infer(G, batch)]
