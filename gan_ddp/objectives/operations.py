"""D's loss and G's loss: the two operations that consume the wrapped nets, and the formulas that they apply."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import relu, softplus

from gan_ddp.config.registry import Registry
from gan_ddp.contracts import (
    AdversarialLoss,
    input_gradients_of,
    needs_batch_mean,
    needs_parts,
    needs_reals,
    observes_batches,
)
from gan_ddp.errors import UserError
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


class RelativisticAverage:
    """The same paper's other form, as ESRGAN uses it: each sample is judged against the other side's mean."""

    generator_needs_reals = needs_batch_mean = True

    def discriminator(self, real: Tensor, fake: Tensor, mean: Callable[[Tensor], Tensor] = torch.mean) -> Tensor:
        mean_real, mean_fake = mean(real.detach()).mean(), mean(fake.detach()).mean()
        return (softplus(mean_fake - real) + softplus(fake - mean_real)).mean() / 2

    def generator(self, real: Tensor | None, fake: Tensor, mean: Callable[[Tensor], Tensor] = torch.mean) -> Tensor:
        assert real is not None
        return (softplus(real - mean(fake).mean()) + softplus(mean(real).mean() - fake)).mean() / 2


LOSSES: Registry[AdversarialLoss] = Registry(
    "loss",
    {
        "non_saturating": NonSaturating,
        "hinge": Hinge,
        "least_squares": LeastSquares,
        "wasserstein": Wasserstein,
        "relativistic": Relativistic,
        "relativistic_average": RelativisticAverage,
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
        self.augment = Augmentation() if augment is None else augment  # The base class changes nothing.
        self.task = Generate() if task is None else task
        self.input_gradients = {side for each in self.regularizers.values() for side in input_gradients_of(each)}

    def forward(self, batch: Batch) -> Result:
        outputs: list[Any] = []
        G, D = Net(self.generator, outputs), Net(self.discriminator, outputs)  # They act as the bare nets do.
        D = D.given(parts=1) if needs_parts(D) else D
        scene = Scene(self.task, G, D, self.augment, batch, lambda: self._generate(G, batch), self.input_gradients)

        terms = self._terms(scene)
        terms |= {f"penalty/{name}": regularizer(scene) for name, regularizer in self.regularizers.items()}
        loss = torch.stack(list(terms.values())).sum()

        statistics = {name: value.detach() for name, value in (terms | scene.logged).items()}
        if self.loss is None:  # The anchor is zero. It gives every weight the gradient that DDP waits for.
            loss = loss + anchor(outputs)
        return Result(loss, statistics)

    def _generate(self, G: Net, batch: Batch) -> Any:
        raise NotImplementedError

    def _terms(self, scene: Scene) -> dict[str, Tensor]:
        raise NotImplementedError

    def _made_or_kept(self, G: Net, batch: Batch) -> Any:
        """G's output, which the update before may have left in the batch, and which the next may want."""
        output = self.task.generate(G, batch) if batch.fakes is None else batch.fakes
        batch.fakes = output if batch.keep_fakes else None
        return output

    def _over_heads(
        self, formula: Callable[..., Tensor], reals: list[Any], fakes: list[Tensor], batch: Batch
    ) -> Tensor:
        """The mean of a formula over D's heads."""
        options = {"mean": batch.mean} if needs_batch_mean(self.loss) else {}
        losses = [formula(real, fake, **options) for real, fake in zip(reals, fakes, strict=True)]
        return losses[0] if len(losses) == 1 else torch.stack(losses).mean()


class DiscriminatorOperation(_Operation):
    """D's loss on one batch. No gradient reaches G."""

    def _terms(self, scene: Scene) -> dict[str, Tensor]:
        if self.loss is None:
            return {}
        on_real, on_fake = scene.both_verdicts()  # `heads` lists D's logits, unchanged: one tensor for most Ds.
        adversarial = self._over_heads(self.loss.discriminator, on_real.heads, on_fake.heads, scene.batch)

        real, fake = on_real.scores.detach(), on_fake.scores.detach()  # One logit a sample.
        self.augment.observe(real)
        scene.logged |= {
            "score/real": real.mean(),
            "score/fake": fake.mean(),
            "score/accuracy": (real > fake).float().mean(),
        }
        further = self.task.discriminator_terms(scene)
        return {"loss/d": adversarial} | {f"loss/{name}": term for name, term in further.items()}

    def _generate(self, G: Net, batch: Batch) -> Tensor:
        with torch.set_grad_enabled(batch.keep_fakes):
            output = self._made_or_kept(G.given(observe=True) if observes_batches(G) else G, batch)
        return self.task.fakes_for_d(split_output(output)[0].detach(), batch)


class GeneratorOperation(_Operation):
    """G's loss on one batch. Gradients flow through D, but not into its weights."""

    def forward(self, batch: Batch) -> Result:
        with frozen(self.discriminator):
            return super().forward(batch)

    def _terms(self, scene: Scene) -> dict[str, Tensor]:
        if self.loss is None:
            return {}
        reals = scene.verdict("real").heads if needs_reals(self.loss) else None
        fakes = scene.verdict("fake").heads
        adversarial = self._over_heads(self.loss.generator, reals or [None] * len(fakes), fakes, scene.batch)

        further = self.task.generator_terms(scene)
        weight = self.task.adversarial_weight(scene, adversarial, further)
        scene.logged["loss/g"] = adversarial  # Without its weight.
        return {"loss/g": weight * adversarial} | {f"loss/{name}": term for name, term in further.items()}

    def _generate(self, G: Net, batch: Batch) -> Any:
        return self._made_or_kept(G.given(observe=True) if batch.keep_fakes and observes_batches(G) else G, batch)


class PretrainingOperation(GeneratorOperation):
    """G's loss before D joins."""

    def _terms(self, scene: Scene) -> dict[str, Tensor]:
        if not (terms := self.task.pretraining_terms(scene)):
            raise UserError("This task gives G nothing to learn without D. Set train.pretrain_steps=0.")
        return {f"loss/{name}": term for name, term in terms.items()}
