"""A rank's micro-batches for each phase: its share of the real samples, and latents to match."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

from gan_ddp.config.schema import TrainConfig
from gan_ddp.data import Batches
from gan_ddp.distributed.draws import Draws
from gan_ddp.errors import LocalError, UserError
from gan_ddp.objectives.batch import Batch
from gan_ddp.training.phases import Phase


@dataclass(frozen=True)
class Share:
    """The rows of the global batch that one rank works on."""

    batch_size: int
    rows: slice
    micro_rows: list[slice]

    @classmethod
    def of_worker(cls, config: TrainConfig, worker: int | None, workers: int) -> "Share":
        size, left_over = divmod(config.batch_size, workers)
        if left_over:
            fitting = " or ".join(str(each * workers) for each in (size, size + 1) if each)
            raise UserError(
                f"train.batch_size={config.batch_size} cannot be split evenly over {workers} training ranks. "
                f"Use {fitting}."
            )
        if worker is None:
            return cls(config.batch_size, slice(0, 0), [])
        pieces = math.ceil(size / (config.micro_batch_size or size))
        bounds = [worker * size + size * piece // pieces for piece in range(pieces + 1)]
        return cls(config.batch_size, slice(bounds[0], bounds[-1]), [slice(*pair) for pair in pairwise(bounds)])

    @property
    def size(self) -> int:
        return self.rows.stop - self.rows.start


class Feed:
    def __init__(
        self, batches: Batches, share: Share, d_steps: int, seed: int, latent_dim: int, conditional: bool
    ) -> None:
        self.share = share
        self._batches, self._seed, self._latent_dim, self._conditional = batches, seed, latent_dim, conditional
        self._images_per_step = share.batch_size * d_steps
        self._position = self._step = 0
        self._previous: list[Batch] = []

    def seek(self, step: int) -> None:
        """Move to the start of a step. An asynchronous worker passes over the steps that others take."""
        self._position += (step - 1 - self._step) * self._images_per_step
        self._step = step

    def next(self, phase: Phase, burn_in: float) -> list[Batch]:
        if phase.new_reals:
            try:
                self._reals, self._labels = self._batches.at(self._position)
            except UserError as error:
                raise LocalError(str(error)) from error
            self._position += self.share.batch_size
        batches = []
        for index, rows in enumerate(self.share.micro_rows):
            position = (self._seed, self._step, phase.name)
            draws = Draws(position, self.share.batch_size, rows, self._reals.device, self._reals.dtype)
            if phase.new_latents:
                batches.append(self._new_batch(rows, draws, burn_in, phase.keeps_fakes))
            else:
                batches.append(replace(self._previous[index], draws=draws))
        self._previous = batches
        return batches

    def _new_batch(self, rows: slice, draws: Draws, burn_in: float, keep_fakes: bool) -> Batch:
        mine = slice(rows.start - self.share.rows.start, rows.stop - self.share.rows.start)
        labels = self._labels[mine] if self._conditional else None
        # Keeping G's graph for several micro-batches would undo what accumulation saves; G then runs again.
        keep_fakes = keep_fakes and len(self.share.micro_rows) == 1
        return Batch(self._reals[mine], draws.normal(self._latent_dim), labels, draws, burn_in, keep_fakes)

    def state_dict(self) -> dict[str, int]:
        return {"position": self._position, "step": self._step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._position, self._step = state["position"], state["step"]

    def close(self) -> None:
        self._batches.close()
