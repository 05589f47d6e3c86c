"""Between two sets of images that are not paired (Zhu et al., arXiv:1703.10593)."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import l1_loss

from gan_ddp.config.schema import Count, DataConfig, NonNegative
from gan_ddp.data import TrainingSet, open_unpaired
from gan_ddp.distributed.draws import Draws
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.tasks.batch import Batch
from gan_ddp.tasks.scene import Scene
from gan_ddp.tasks.task import Task


class Cycle(Task):
    """A sample is a target and an input, joined along the channels. For the inputs' side, G and D take `reverse`."""

    paired = False

    def __init__(
        self, cycle: NonNegative = 10.0, identity: NonNegative = 5.0, adversarial: NonNegative = 4.0, pool: Count = 50
    ) -> None:
        super().__init__()
        self.cycle, self.identity, self.adversarial, self.pool_size = cycle, identity, adversarial, pool
        self.pool: Pool | None = None

    def open_data(self, config: DataConfig, group: Group, dataset: Any) -> TrainingSet:
        return open_unpaired(config, group, dataset)

    def adapt(self, data: TrainingSet, batch_size: int) -> dict[str, Any]:
        assert data.input_shape is not None
        (channels, *size), input_channels = data.item_shape, data.input_shape[0]
        if self.identity and channels != input_channels:
            raise UserError(
                f"The identity term needs equal channels, and the inputs have {input_channels} and the targets "
                f"{channels}. Set task.identity=0, or data.channels=3 data.input_channels=3."
            )
        self.pool = Pool(self.pool_size, batch_size, (channels + input_channels, *size)) if self.pool_size else None
        return super().adapt(data, batch_size)

    def prepare(self, G: Any, batch: Batch) -> Batch:
        return replace(batch, reals=torch.cat([batch.reals, batch.condition], dim=1))

    def images_in(self, samples: Tensor, batch: Batch) -> list[Tensor]:
        return list(samples.tensor_split([-batch.condition.shape[1]], dim=1))

    def generate(self, G: Any, batch: Batch) -> Tensor:
        targets, inputs = self.images_in(batch.reals, batch)
        return torch.cat([G(inputs), G(targets, reverse=True)], dim=1)

    def fakes_for_d(self, fakes: Tensor, batch: Batch) -> Tensor:
        return fakes if self.pool is None else self.pool(fakes, batch.draws.fork("pool"))

    def discriminate(self, D: Any, samples: Tensor, batch: Batch) -> Any:
        targets, inputs = self.images_in(samples, batch)
        return [D(targets), D(inputs, reverse=True)]

    def generator_terms(self, scene: Scene) -> dict[str, Tensor]:
        G, (targets, inputs) = scene.generator, self.images_in(scene.reals, scene.batch)
        fake_targets, fake_inputs = self.images_in(scene.fakes, scene.batch)
        terms = {
            "cycle": self.cycle * (l1_loss(G(fake_targets, reverse=True), inputs) + l1_loss(G(fake_inputs), targets))
        }
        if self.identity:
            terms["identity"] = self.identity * (
                l1_loss(G(targets), targets) + l1_loss(G(inputs, reverse=True), inputs)
            )
        return terms

    def adversarial_weight(self, scene: Scene, adversarial: Tensor, terms: dict[str, Tensor]) -> float:
        # The paper adds the two directions and does not halve G's squares, which makes 4 under `least_squares`.
        return self.adversarial

    def infer(self, G: Any, batch: Batch) -> Tensor:
        return G(batch.condition)

    def preview(self, G: Any, batch: Batch) -> list[Tensor]:
        targets, inputs = self.images_in(batch.reals, batch)
        return [inputs, G(inputs), targets, G(targets, reverse=True)]


class Pool(nn.Module):
    """Past fakes, one pool for all ranks (Shrivastava et al., arXiv:1612.07828).

    Once it is full, half of the fakes trade places with a stored one. They go in between steps, so every micro-batch
    on every rank draws from the same pool.
    """

    images: Tensor
    filled: Tensor
    arrivals: Tensor
    places: Tensor

    def __init__(self, size: int, batch_size: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("images", torch.zeros(size, *shape))
        self.register_buffer("filled", torch.zeros((), dtype=torch.int64))
        # A row for each sample of the global batch. Places count from 1, and 0 is nowhere.
        self.register_buffer("arrivals", torch.zeros(batch_size, *shape), persistent=False)
        self.register_buffer("places", torch.zeros(batch_size, dtype=torch.int64), persistent=False)

    def forward(self, fakes: Tensor, draws: Draws) -> Tensor:
        size, rows, fakes = len(self.images), draws.rows(), fakes.to(self.images.dtype)
        chosen, trades = draws.integers(size), (draws.uniform() < 0.5) & (self.filled == size)
        self.arrivals.index_copy_(0, rows, fakes)
        self.places.index_copy_(0, rows, torch.where(self.filled < size, self.filled + rows + 1, trades * (chosen + 1)))
        return torch.where(trades.view(-1, 1, 1, 1), self.images[chosen], fakes)

    def advance(self, group: Group, step: int, burn_in: float) -> dict[str, Tensor]:
        arrivals, places, size = group.sum_(self.arrivals), group.sum_(self.places), len(self.images)
        places = places * arrivals.isfinite().all()  # Those of a skipped update would spoil many more.
        wanted = places == torch.arange(1, size + 1, device=places.device)[:, None]
        taken, winners = wanted.max(dim=1)  # The first sample that wants a place gets it.
        torch.where(taken.view(-1, 1, 1, 1), arrivals[winners], self.images, out=self.images)
        self.filled.add_(taken.sum()).clamp_(max=size)
        self.arrivals.zero_()
        self.places.zero_()
        return {}
