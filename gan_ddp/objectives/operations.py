"""D's loss and G's loss: the two operations that consume the wrapped nets, and the formulas that they apply."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import relu, softplus

from gan_ddp.config.registry import Registry
from gan_ddp.contracts import AdversarialLoss, input_gradients_of, needs_reals
from gan_ddp.objectives.augmentation import Augmentation
from gan_ddp.objectives.batch import Batch, Result
from gan_ddp.objectives.task import Generate, Scene, Task, split_output
from gan_ddp.objectives.wrapped import Net, anchor, frozen


class NonSaturating:
    """Goodfellow et al., arXiv:1406.2661."""

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor:
        return (softplus(-real) + softplus(fake)).mean()

    def generator(self, real: Tensor | None, fake: Tensor) -> Tensor:
        return softplus(-fake).mean()


class Hinge:
    """Lim and Ye, arXiv:1705.02894."""

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor:
        return (relu(1 - real) + relu(1 + fake)).mean()

    def generator(self, real: Tensor | None, fake: Tensor) -> Tensor:
        return -fake.mean()


class LeastSquares:
    """Mao et al., arXiv:1611.04076, with targets 1 for real and 0 for fake."""

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor:
        return ((real - 1).square() + fake.square()).mean() / 2

    def generator(self, real: Tensor | None, fake: Tensor) -> Tensor:
        return (fake - 1).square().mean() / 2


class Wasserstein:
    """Arjovsky et al., arXiv:1701.07875. Something else must bound D's input gradient."""

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor:
        return (fake - real).mean()

    def generator(self, real: Tensor | None, fake: Tensor) -> Tensor:
        return -fake.mean()


class Relativistic:
    """Jolicoeur-Martineau, arXiv:1807.00734: each fake is judged against the real sample paired with it."""

    generator_needs_reals = True

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor:
        return softplus(fake - real).mean()

    def generator(self, real: Tensor | None, fake: Tensor) -> Tensor:
        assert real is not None
        return softplus(real - fake).mean()


LOSSES: Registry[AdversarialLoss] = Registry(
    "loss",
    {
        "non_saturating": NonSaturating,
        "hinge": Hinge,
        "least_squares": LeastSquares,
        "wasserstein": Wasserstein,
        "relativistic": Relativistic,
    },
)
_DEFAULT_LOSS = NonSaturating()


class _Operation(nn.Module):
    """Maps a batch to a loss, and never calls `backward`. With `loss=None`, only the regularisers count."""

    def __init__(
        self,
        generator: nn.Module,
        discriminator: nn.Module,
        loss: AdversarialLoss | None = _DEFAULT_LOSS,
        regularizers: Mapping[str, nn.Module] | None = None,
        augment: Augmentation | None = None,
        task: Task | None = None,
    ) -> None:
        super().__init__()
        self.generator, self.discriminator, self.loss = generator, discriminator, loss
        self.regularizers = dict(regularizers or {})
        self.augment = Augmentation() if augment is None else augment
        self.task = Generate() if task is None else task
        self.input_gradients = {side for each in self.regularizers.values() for side in input_gradients_of(each)}

    def forward(self, batch: Batch) -> Result:
        outputs: list[Any] = []
        G, D = Net(self.generator, outputs), Net(self.discriminator, outputs)
        scene = Scene(self.task, G, D, self.augment, batch, lambda: self._generate(G, batch), self.input_gradients)

        terms, scores = ({}, {}) if self.loss is None else self._terms(scene, self.loss)
        terms |= {f"penalty/{name}": regularizer(scene) for name, regularizer in self.regularizers.items()}
        loss = torch.stack(list(terms.values())).sum()

        statistics = {name: value.detach() for name, value in (terms | scores).items()}
        return Result(loss + anchor(outputs) if self.loss is None else loss, statistics)

    def _generate(self, G: Net, batch: Batch) -> Any:
        raise NotImplementedError

    def _terms(self, scene: Scene, loss: AdversarialLoss) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """What is added up to the loss, and what is only logged."""
        raise NotImplementedError


class DiscriminatorOperation(_Operation):
    """D's loss on one batch. No gradient reaches G."""

    def _terms(self, scene: Scene, loss: AdversarialLoss) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        on_real, on_fake = scene.both_verdicts()
        adversarial = _mean([loss.discriminator(*pair) for pair in zip(on_real.heads, on_fake.heads, strict=True)])

        real, fake = on_real.scores.detach(), on_fake.scores.detach()
        self.augment.observe(real)
        scores = {"score/real": real.mean(), "score/fake": fake.mean(), "score/accuracy": (real > fake).float().mean()}
        return {"loss/d": adversarial}, scores

    def _generate(self, G: Net, batch: Batch) -> Tensor:
        with torch.set_grad_enabled(batch.keep_fakes):
            output = self.task.generate(G, batch)
        if batch.keep_fakes:
            batch.fakes = output
        return split_output(output)[0].detach()


class GeneratorOperation(_Operation):
    """G's loss on one batch. Gradients flow through D, but not into its weights."""

    def forward(self, batch: Batch) -> Result:
        with frozen(self.discriminator):
            return super().forward(batch)

    def _terms(self, scene: Scene, loss: AdversarialLoss) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        reals = scene.verdict("real").heads if needs_reals(loss) else None
        fakes = scene.verdict("fake").heads
        adversarial = _mean([loss.generator(reals[head] if reals else None, fake) for head, fake in enumerate(fakes)])

        further = {f"loss/{name}": term for name, term in self.task.generator_terms(scene).items()}
        return {"loss/g": adversarial} | further, {}

    def _generate(self, G: Net, batch: Batch) -> Any:
        kept, batch.fakes = batch.fakes, None
        return self.task.generate(G, batch) if kept is None else kept


def _mean(of_each_head: list[Tensor]) -> Tensor:
    return of_each_head[0] if len(of_each_head) == 1 else torch.stack(of_each_head).mean()
