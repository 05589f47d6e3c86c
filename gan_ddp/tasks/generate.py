"""Samples from noise (Goodfellow et al., arXiv:1406.2661)."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from gan_ddp.config.schema import PositiveCount
from gan_ddp.contracts import call
from gan_ddp.errors import UserError
from gan_ddp.tasks.batch import Batch
from gan_ddp.tasks.task import Task


class FromNoise(Task):
    from_noise, paired = True, False

    def __init__(self, latent_dim: PositiveCount | None = None) -> None:
        super().__init__()
        self.latent_dim = latent_dim

    def prepare(self, G: Any, batch: Batch) -> Batch:
        if not isinstance(latent_dim := self.latent_dim or getattr(G, "latent_dim", None), int):
            raise UserError(
                "The generator needs an integer attribute 'latent_dim'. Give it one, or set task.latent_dim."
            )
        return replace(batch, latents=batch.draws.normal(latent_dim))

    def generate(self, G: Any, batch: Batch) -> Tensor:
        return call(G, batch.latents, batch.labels)

    def preview(self, G: Any, batch: Batch) -> list[Tensor]:
        return [self.infer(G, batch)]
