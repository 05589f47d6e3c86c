"""A scene plays a task out on one micro-batch."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gan_ddp.contracts import Side, call, returns_styles, takes_parts
from gan_ddp.distributed.global_mean import widen
from gan_ddp.tasks.batch import Batch, Verdict


class Judging(Protocol):
    """What a scene asks of its task."""

    paired: bool

    def discriminate(self, D: Any, samples: Tensor, batch: Batch) -> Any: ...

    def images_in(self, samples: Tensor, batch: Batch) -> list[Tensor]: ...

    def lines_up(self, samples: Tensor, batch: Batch) -> bool: ...


def split_output(output: Any) -> tuple[Tensor, dict[str, Any]]:
    return output if isinstance(output, tuple) else (output, {})


class Scene:
    """The forward passes of one micro-batch, each made at most once and shared by all terms of a loss.

    `nets` are all the run's, by name. `generate` gives G's output. `input_gradients` names the sides whose input
    gradient will be asked for.
    """

    def __init__(
        self,
        task: Judging,
        nets: Mapping[str, Any],
        augment: nn.Module,
        batch: Batch,
        generate: Callable[[], Any],
        input_gradients: Collection[Side] = (),
    ) -> None:
        self.nets, self.generator, self.batch, self.paired = nets, nets["generator"], batch, task.paired
        self._task, self._discriminator, self._augment, self._generate = task, nets["discriminator"], augment, generate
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
        batch = self.batch
        if self._task.lines_up(samples, batch):  # So that D sees a pair that still fits.
            batch = replace(batch, condition=self._augment(batch.condition, batch.draws.fork(name)))
        images = self._task.images_in(samples, batch)
        augmented = [self._augment(each, batch.draws.fork(name)) for each in images]
        return augmented[0] if len(images) == 1 else torch.cat(augmented, dim=1), batch
