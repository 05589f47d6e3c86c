"""Samples from noise (Goodfellow et al., arXiv:1406.2661)."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from gan_ddp.config.schema import NonNegative, PositiveCount
from gan_ddp.contracts import call, has_taps, makes_guesses
from gan_ddp.data import TrainingSet
from gan_ddp.errors import UserError
from gan_ddp.tasks.batch import Batch
from gan_ddp.tasks.frechet import FrechetLoss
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
        self.frechet = nn.ModuleDict()  # Keyed by the data, so that a run whose data has changed drops the old moments.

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

    def before_pretraining(self, D: Any, data: TrainingSet, reals: Iterable[Batch]) -> None:
        if has_taps(D):
            self.frechet = nn.ModuleDict({data.fingerprint: FrechetLoss(D, reals, len(data.label.names))})

    def pretraining_terms(self, scene: Scene) -> dict[str, Tensor]:
        loss = next(iter(self.frechet.values()), None)
        return {} if loss is None else {"frechet": loss(scene.nets["discriminator"], scene.fakes, scene.batch)}

    def preview(self, G: Any, batch: Batch) -> list[Tensor]:
        return [self.infer(G, batch)]
