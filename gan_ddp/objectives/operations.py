"""The operations that consume the wrapped nets. Each maps a batch to one net's loss, and never calls `backward`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gan_ddp.contracts import (
    AdversarialLoss,
    input_gradients_of,
    needs_batch_mean,
    needs_parts,
    needs_reals,
    observes_batches,
)
from gan_ddp.errors import UserError
from gan_ddp.objectives.augment.augmentation import Augmentation
from gan_ddp.objectives.losses import NonSaturating
from gan_ddp.objectives.wrapped import Net, anchor, frozen
from gan_ddp.tasks.batch import Batch, Result
from gan_ddp.tasks.generate import Generate
from gan_ddp.tasks.scene import Scene, split_output
from gan_ddp.tasks.task import Task

_DEFAULT_LOSS = NonSaturating()


class Operation(nn.Module):
    """With `loss=None`, only the regularisers count. `nets` are further ones, and `factors` weigh terms by name."""

    def __init__(
        self,
        generator: nn.Module,
        discriminator: nn.Module,
        loss: AdversarialLoss | None = _DEFAULT_LOSS,
        regularizers: Mapping[str, nn.Module] | None = None,
        augment: Augmentation | None = None,
        task: Task | None = None,
        nets: Mapping[str, nn.Module] | None = None,
        factors: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__()
        self.generator, self.discriminator, self.loss = generator, discriminator, loss
        self.nets = {"generator": generator, "discriminator": discriminator, **(nets or {})}
        self.regularizers, self.factors = dict(regularizers or {}), factors or {}
        self.augment = Augmentation() if augment is None else augment  # The base class changes nothing.
        self.task = Generate() if task is None else task
        self.input_gradients = {side for each in self.regularizers.values() for side in input_gradients_of(each)}

    def forward(self, batch: Batch) -> Result:
        outputs: list[Any] = []
        nets = {name: Net(net, outputs) for name, net in self.nets.items()}  # They act as the bare nets do.
        if needs_parts(nets["discriminator"]):
            nets["discriminator"] = nets["discriminator"].given(parts=1)
        G = nets["generator"]
        scene = Scene(self.task, nets, self.augment, batch, lambda: self._generate(G, batch), self.input_gradients)

        with self._others_frozen():
            terms = self._terms(scene)
            terms |= {f"penalty/{name}": regularizer(scene) for name, regularizer in self.regularizers.items()}
        loss = torch.stack(list(terms.values())).sum()

        statistics = {name: value.detach() for name, value in (terms | scene.logged).items()}
        if self.loss is None:  # The anchor is zero. It gives every weight the gradient that DDP waits for.
            loss = loss + anchor(outputs)
        return Result(loss, statistics)

    def shared_fakes(self, batch: Batch) -> Any:
        """G's output with its graph, for `batch.fakes`: D's update and G's may then share one pass."""
        return self.task.generate(_observing(Net(self.generator, [])), batch)

    def _terms(self, scene: Scene) -> dict[str, Tensor]:
        raise NotImplementedError

    def _generate(self, G: Net, batch: Batch) -> Any:
        raise NotImplementedError

    def _stays_free(self, net: str) -> bool:
        raise NotImplementedError

    @contextmanager
    def _others_frozen(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, net in self.nets.items():
                if not self._stays_free(name):
                    stack.enter_context(frozen(net))
            yield

    def _weighted(self, terms: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: self.factors[name] * term if name in self.factors else term for name, term in terms.items()}

    def _over_heads(
        self, formula: Callable[..., Tensor], reals: list[Any], fakes: list[Tensor], scene: Scene
    ) -> Tensor:
        options = {"mean": scene.batch.mean} if needs_batch_mean(self.loss) else {}
        losses = [formula(real, fake, **options) for real, fake in zip(reals, fakes, strict=True)]
        return self.task.over_heads(scene, losses)


class DiscriminatorOperation(Operation):
    """D's loss on one batch. No gradient reaches G."""

    def _terms(self, scene: Scene) -> dict[str, Tensor]:
        if self.loss is None:
            return {}
        on_real, on_fake = scene.both_verdicts()  # `heads` lists D's logits, unchanged: one tensor for most Ds.
        adversarial = self._over_heads(self.loss.discriminator, on_real.heads, on_fake.heads, scene)

        real, fake = on_real.scores.detach(), on_fake.scores.detach()  # One logit a sample.
        self.augment.observe(real)
        scene.logged |= {
            "score/real": real.mean(),
            "score/fake": fake.mean(),
            "score/accuracy": (real > fake).float().mean(),
        }
        return _as_logged({"d": adversarial} | self._weighted(self.task.discriminator_terms(scene)))

    def _generate(self, G: Net, batch: Batch) -> Tensor:
        with torch.no_grad():
            output = self.task.generate(_observing(G), batch) if batch.fakes is None else batch.fakes
        return self.task.fakes_for_d(split_output(output)[0].detach(), batch)

    def _stays_free(self, net: str) -> bool:
        return net in ("discriminator", "generator")  # G's graph may be waiting for G's update.


class GeneratorOperation(Operation):
    """G's loss on one batch. Gradients flow through D, but not into its weights."""

    def _terms(self, scene: Scene) -> dict[str, Tensor]:
        if self.loss is None:
            return {}
        reals = scene.verdict("real").heads if needs_reals(self.loss) else None
        fakes = scene.verdict("fake").heads
        adversarial = self._over_heads(self.loss.generator, reals or [None] * len(fakes), fakes, scene)

        further = self._weighted(self.task.generator_terms(scene))
        weight = self.task.adversarial_weight(scene, adversarial, further) * self.factors.get("adversarial", 1)
        scene.logged["loss/g"] = adversarial  # Without its weight.
        return _as_logged({"g": weight * adversarial} | further)

    def _generate(self, G: Net, batch: Batch) -> Any:
        return self.task.generate(G, batch) if batch.fakes is None else batch.fakes

    def _stays_free(self, net: str) -> bool:
        return net == "generator"


class PretrainingOperation(GeneratorOperation):
    """G's loss before D joins."""

    def _terms(self, scene: Scene) -> dict[str, Tensor]:
        if not (terms := self.task.pretraining_terms(scene)):
            raise UserError("This task gives G nothing to learn without D. Set train.pretrain_steps=0.")
        return _as_logged(self._weighted(terms))


class FurtherNetOperation(Operation):
    """The loss of the further net `name`: the task's terms for it. No gradient reaches another net."""

    def __init__(self, name: str, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.name = name

    def _terms(self, scene: Scene) -> dict[str, Tensor]:
        if not (terms := getattr(self.task, f"{self.name}_terms")(scene)):
            raise UserError(f"{self.name}_terms gave no term. Without that method, the {self.name} is frozen.")
        return _as_logged(self._weighted(terms))

    def _generate(self, G: Net, batch: Batch) -> Any:
        with torch.no_grad():
            return self.task.generate(G, batch) if batch.fakes is None else batch.fakes

    def _stays_free(self, net: str) -> bool:
        return net == self.name


def _as_logged(terms: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"loss/{name}": term for name, term in terms.items()}


def _observing(G: Net) -> Net:
    """A G with running means takes them from the fakes that D trains on."""
    return G.given(observe=True) if observes_batches(G) else G
