"""The two loss operations. They consume the wrapped nets, and never call `backward`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gan_ddp.objectives.augmentation import Augmentation
from gan_ddp.objectives.batch import Batch, Result
from gan_ddp.objectives.losses import AdversarialLoss, NonSaturating
from gan_ddp.objectives.scene import Scene

_DEFAULT_LOSS = NonSaturating()


class _Operation(nn.Module):
    """With `loss=None`, only the regularisers count: that is a lazy regularisation step."""

    def __init__(
        self,
        generator: nn.Module,
        discriminator: nn.Module,
        loss: AdversarialLoss | None = _DEFAULT_LOSS,
        regularizers: Mapping[str, nn.Module] | None = None,
        augment: Augmentation | None = None,
    ) -> None:
        super().__init__()
        self.generator, self.discriminator, self.loss = generator, discriminator, loss
        self.regularizers = dict(regularizers or {})
        self.augment = Augmentation() if augment is None else augment
        self.slopes = {side for penalty in self.regularizers.values() for side in getattr(penalty, "slopes", ())}

    def _scene(self, batch: Batch) -> Scene:
        make_fakes = partial(self._make_fakes, batch)
        return Scene(self.generator, self.discriminator, self.augment, batch, make_fakes, self.slopes)

    def _make_fakes(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def _total(self, scene: Scene, terms: dict[str, Tensor], scores: dict[str, Tensor]) -> Result:
        terms = terms | {f"penalty/{name}": penalty(scene) for name, penalty in self.regularizers.items()}
        loss = torch.stack(list(terms.values())).sum()
        statistics = {name: value.detach() for name, value in (terms | scores).items()}
        return Result(loss + scene.anchor() if self.loss is None else loss, statistics)


class DiscriminatorOperation(_Operation):
    """D's loss on one batch. No gradient reaches G."""

    def forward(self, batch: Batch) -> Result:
        scene = self._scene(batch)
        if self.loss is None:
            return self._total(scene, {}, {})
        real, fake = scene.both_logits()
        self.augment.observe(real.detach())
        scores = {"score/real": real.mean(), "score/fake": fake.mean(), "score/accuracy": (real > fake).float().mean()}
        return self._total(scene, {"loss/d": self.loss.discriminator(real, fake)}, scores)

    def _make_fakes(self, batch: Batch) -> Tensor:
        with torch.set_grad_enabled(batch.keep_fakes):
            fakes = self.generator(batch.latents, batch.labels)
        if batch.keep_fakes:
            batch.fakes = fakes
        return fakes.detach()


class GeneratorOperation(_Operation):
    """G's loss on one batch. Gradients flow through D, but not into its weights."""

    def forward(self, batch: Batch) -> Result:
        scene = self._scene(batch)
        with _frozen(self.discriminator):
            if self.loss is None:
                return self._total(scene, {}, {})
            real = scene.logits("real") if getattr(self.loss, "generator_needs_reals", False) else None
            return self._total(scene, {"loss/g": self.loss.generator(real, scene.logits("fake"))}, {})

    def _make_fakes(self, batch: Batch) -> Tensor:
        kept, batch.fakes = batch.fakes, None
        return self.generator(batch.latents, batch.labels) if kept is None else kept


@contextmanager
def _frozen(net: nn.Module) -> Iterator[None]:
    trained = [parameter for parameter in net.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.requires_grad = False
    try:
        # Outside no_sync, a forward would arm DDP's reducer for gradients that never come.
        with net.no_sync() if isinstance(net, DistributedDataParallel) else nullcontext():
            yield
    finally:
        for parameter in trained:
            parameter.requires_grad = True
