"""A task says what is being learnt. A scene plays it out on one micro-batch."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp.config.schema import DataConfig, NonNegative, PositiveCount
from gan_ddp.contracts import Side, call, makes_guesses, returns_styles, takes_parts
from gan_ddp.data import TrainingSet, open_data
from gan_ddp.distributed.global_mean import widen
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.objectives.batch import Batch, Verdict


class Task(nn.Module):
    """As it stands, G maps the data's input to its target, and D judges the target alone. Override what differs.

    Take randomness from `batch.draws`, and keep state in buffers. Weights of its own train with G.
    """

    role = "generator"
    from_noise = False  # If so, G needs no real sample to work on.
    paired = True  # Whether a fake should equal the real sample beside it.
    higher_is_better: tuple[str, ...] = ()  # Among its `metrics`.

    def prepare(self, G: Any, batch: Batch) -> Batch:
        """Add what G is given: `latents`, `condition` or `extras`."""
        return batch

    def generate(self, G: Any, batch: Batch) -> Any:
        """The fakes, or `(fakes, dict)` with whatever else the loss terms need."""
        if batch.condition is None:
            raise UserError(f"{type(self).__name__} has nothing to give G. Use pairs, or set `condition` in `prepare`.")
        return call(G, batch.condition, batch.labels)

    def discriminate(self, D: Any, samples: Tensor, batch: Batch) -> Any:
        """D's result for real or fake samples."""
        return call(D, samples, batch.labels)

    def generator_terms(self, scene: "Scene") -> dict[str, Tensor]:
        """Weighted means that join G's adversarial loss. Each is logged as `loss/NAME`."""
        return {}

    def discriminator_terms(self, scene: "Scene") -> dict[str, Tensor]:
        """Likewise for D's."""
        return {}

    def adversarial_weight(self, scene: "Scene", adversarial: Tensor, terms: dict[str, Tensor]) -> float | Tensor:
        return 1.0

    def pretraining_terms(self, scene: "Scene") -> dict[str, Tensor]:
        """G's whole loss during `train.pretrain_steps`, before D joins."""
        return self.generator_terms(scene)

    def fakes_for_d(self, fakes: Tensor, batch: Batch) -> Tensor:
        """The fakes that D trains on, which need not be the newest."""
        return fakes

    def images_in(self, samples: Tensor, batch: Batch) -> list[Tensor]:
        """Where a sample joins several images along its channels, each is augmented on its own."""
        return [samples]

    def infer(self, G: Any, batch: Batch) -> Tensor:
        """What a user gets from G."""
        return split_output(self.generate(G, batch))[0]

    def preview(self, G: Any, batch: Batch) -> list[Tensor]:
        """The pictures that stand side by side for each sample in the grid."""
        return [each for each in (batch.condition, self.infer(G, batch), batch.reals) if each is not None]

    def metrics(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Scores of what `infer` gave, a value a sample. `best.pt` follows the first."""
        return {}

    def open_data(self, config: DataConfig, group: Group, dataset: Any) -> TrainingSet:
        return open_data(config, group, dataset, pairs=not self.from_noise)

    def adapt(self, data: TrainingSet, batch_size: int) -> dict[str, Any]:
        """Called once the data is open. Returns arguments for a model that has parameters of those names."""
        return {"input_channels": data.input_shape[0]} if data.input_shape else {}

    def settled_arguments(self) -> dict[str, Any]:
        """What it chose for itself when it was built, for the run's configuration."""
        return {}


class Generate(Task):
    """Samples from noise. The two weights are those of the errors of a D that is `contracts.Guessing`."""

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

    def generator_terms(self, scene: "Scene") -> dict[str, Tensor]:
        """G must let D tell its latents apart, so it cannot make one image of many (Chen et al., arXiv:1606.03657)."""
        return {"g_latent": self._latent_error(scene)} if scene.verdict("fake").guesses else {}

    def discriminator_terms(self, scene: "Scene") -> dict[str, Tensor]:
        """To redraw a real image, D must keep sight of all of it (Liu et al., arXiv:2101.04775)."""
        if not (guesses := scene.verdict("real").guesses):
            return {}
        height, width = guesses["thumbnail"].shape[2:]
        error = F.mse_loss(guesses["thumbnail"], F.adaptive_avg_pool2d(scene.batch.reals, (height, width)))
        return {"d_latent": self._latent_error(scene), "d_thumbnail": self.thumbnail_guess * error}

    def pretraining_terms(self, scene: "Scene") -> dict[str, Tensor]:
        return {}

    def _latent_error(self, scene: "Scene") -> Tensor:
        guess, latents = scene.verdict("fake").guesses["latent"], scene.batch.latents
        if guess.shape != latents.shape:
            raise UserError(
                f"The discriminator guesses latents of {guess.shape[1]} numbers, and the generator takes "
                f"{latents.shape[1]}. Set model.args.latent_dim={latents.shape[1]}, or another model.name."
            )
        return self.latent_guess * F.mse_loss(guess, latents)

    def preview(self, G: Any, batch: Batch) -> list[Tensor]:
        return [self.infer(G, batch)]


def split_output(output: Any) -> tuple[Tensor, dict[str, Any]]:
    return output if isinstance(output, tuple) else (output, {})


class Scene:
    """The forward passes of one micro-batch, each made at most once and shared by all terms of a loss.

    `generate` gives G's output. `input_gradients` names the sides whose input gradient will be asked for.
    """

    def __init__(
        self,
        task: Task,
        generator: Any,
        discriminator: Any,
        augment: nn.Module,
        batch: Batch,
        generate: Callable[[], Any],
        input_gradients: Collection[Side] = (),
    ) -> None:
        self.generator, self.batch, self.paired = generator, batch, task.paired
        self._task, self._discriminator, self._augment, self._generate = task, discriminator, augment, generate
        self._differentiated = set(input_gradients)
        self._verdicts: dict[Side, Verdict] = {}
        self._gradients: dict[Side, Tensor] = {}
        self._judged_together = False
        self.logged: dict[str, Tensor] = {}  # Scalars that are no part of the loss.

    @cached_property
    def reals(self) -> Tensor:
        return self._as_input(self.batch.reals, "real")

    @cached_property
    def fakes(self) -> Tensor:
        return self._as_input(self._output[0], "fake")

    @property
    def outputs(self) -> dict[str, Any]:
        """What the task's `generate` gave beside the fakes."""
        return self._output[1]

    def verdict(self, side: Side) -> Verdict:
        """What D makes of the real or the fake samples."""
        if side not in self._verdicts:
            self._verdicts[side] = self.judge(self._samples(side), side)
        return self._verdicts[side]

    def both_verdicts(self) -> tuple[Verdict, Verdict]:
        """On real and on fake; from one pass where D allows it, and no input gradient would be computed in vain."""
        if takes_parts(self._discriminator) and not self._verdicts and len(self._differentiated) != 1:
            self._judge_together()
        return self.verdict("real"), self.verdict("fake")

    def judge(self, samples: Tensor, stream: str = "other") -> Verdict:
        """D's verdict on any samples. Those judged with one `stream` of draws are augmented alike."""
        samples, batch = self._augmented(samples, stream)
        return Verdict.of(self._task.discriminate(self._discriminator, samples, batch), len(samples))

    def logits(self, side: Side) -> Tensor:
        """One logit a sample."""
        return self.verdict(side).scores

    def both_logits(self) -> tuple[Tensor, Tensor]:
        real, fake = self.both_verdicts()
        return real.scores, fake.scores

    def logits_of(self, samples: Tensor) -> Tensor:
        return self.judge(samples).scores

    def input_gradient(self, side: Side) -> Tensor:
        """The gradient of D's logits with respect to the real or the fake samples, itself differentiable."""
        if side not in self._differentiated:
            raise ValueError(f"A regulariser that asks for this gradient must list {side!r} in `input_gradients`.")
        if side not in self._gradients:
            sides: list[Side] = ["real", "fake"] if self._judged_together else [side]
            total = torch.stack([self.logits(each).sum() for each in sides]).sum()
            gradients = torch.autograd.grad(total, [self._samples(each) for each in sides], create_graph=True)
            self._gradients.update(zip(sides, gradients, strict=True))
        return self._gradients[side]

    def generate_with_styles(self, latents: Tensor, every: int = 1) -> tuple[Tensor, Tensor]:
        """Images, and the styles that made them, for every n-th latent. Without styles, the latents stand in."""
        latents, labels = latents[::every], None if self.batch.labels is None else self.batch.labels[::every]
        latents = latents.detach().requires_grad_()  # Or the styles of a frozen mapping net would have no gradient.
        if returns_styles(self.generator):
            images, styles = call(self.generator, latents, labels, return_styles=True)
        else:
            images, styles = call(self.generator, latents, labels), latents
        return widen(images), styles

    @cached_property
    def _output(self) -> tuple[Tensor, dict[str, Any]]:
        return split_output(self._generate())

    def _judge_together(self) -> None:
        """One pass of D over the reals followed by the fakes."""
        (reals, with_reals), (fakes, with_fakes) = (
            self._augmented(self.reals, "real"),
            self._augmented(self.fakes, "fake"),
        )
        D, both = self._discriminator.given(parts=2), with_reals.joined(with_fakes)
        result = self._task.discriminate(D, torch.cat([reals, fakes]), both)
        self._verdicts["real"], self._verdicts["fake"] = Verdict.of(result, 2 * len(reals)).halves()
        self._judged_together = True

    def _samples(self, side: Side) -> Tensor:
        return self.reals if side == "real" else self.fakes

    def _as_input(self, samples: Tensor, side: Side) -> Tensor:
        samples = samples.to(self.batch.reals.dtype)
        return samples.detach().requires_grad_() if side in self._differentiated else samples

    def _augmented(self, samples: Tensor, name: str) -> tuple[Tensor, Batch]:
        """A condition of the same size is transformed alike, so that D sees a pair that still fits."""
        batch = self.batch
        if batch.condition is not None and batch.condition.shape[2:] == samples.shape[2:]:
            batch = replace(batch, condition=self._augment(batch.condition, batch.draws.fork(name)))
        images = self._task.images_in(samples, batch)
        augmented = [self._augment(each, batch.draws.fork(name)) for each in images]
        return augmented[0] if len(images) == 1 else torch.cat(augmented, dim=1), batch
