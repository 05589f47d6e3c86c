"""The forward passes of one micro-batch, each made at most once and shared by the loss and the regularisers."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gan_ddp.models.convolution import widen
from gan_ddp.objectives.batch import Batch


def unwrap(net: nn.Module) -> nn.Module:
    return net.module if isinstance(net, DistributedDataParallel) else net


def _uncompiled(net: nn.Module) -> AbstractContextManager[Any]:
    """A compiled graph has no second derivative, so passes that a penalty differentiates run eagerly."""
    return nullcontext() if unwrap(net)._compiled_call_impl is None else torch.compiler.set_stance("force_eager")


class Scene:
    """What a regulariser sees. `slopes` names the sides, "real" or "fake", whose input gradient will be asked for."""

    def __init__(
        self,
        generator: nn.Module,
        discriminator: nn.Module,
        augment: nn.Module,
        batch: Batch,
        make_fakes: Callable[[], Tensor],
        slopes: Collection[str] = (),
    ) -> None:
        self._generator, self._discriminator, self._augment = generator, discriminator, augment
        self._make_fakes, self._slopes = make_fakes, set(slopes)
        self._logits: dict[str, Tensor] = {}
        self._gradients: dict[str, Tensor] = {}
        self._scored_together = False
        self._outputs: list[Tensor] = []
        self.batch = batch

    @cached_property
    def reals(self) -> Tensor:
        return self._as_input(self.batch.reals, "real")

    @cached_property
    def fakes(self) -> Tensor:
        return self._as_input(self._make_fakes(), "fake")

    def logits(self, side: str) -> Tensor:
        """D's verdict on the "real" or the "fake" samples, after augmentation."""
        if side not in self._logits:
            self._logits[side] = self._discriminate(self._augmented(side), twice_differentiable=side in self._slopes)
        return self._logits[side]

    def both_logits(self) -> tuple[Tensor, Tensor]:
        """Real and fake logits; from one pass where D allows it, and where no slope would be computed in vain."""
        if getattr(unwrap(self._discriminator), "takes_parts", False) and not self._logits and len(self._slopes) != 1:
            images = torch.cat([self._augmented("real"), self._augmented("fake")])
            self._logits["real"], self._logits["fake"] = self._discriminate(images, bool(self._slopes), 2).chunk(2)
            self._scored_together = True
        return self.logits("real"), self.logits("fake")

    def slope(self, side: str) -> Tensor:
        """The gradient of D's logits with respect to the "real" or the "fake" samples, itself differentiable."""
        if side not in self._slopes:
            raise ValueError(f"A regulariser that calls scene.slope({side!r}) must list {side!r} in its `slopes`.")
        if side not in self._gradients:
            sides = ["real", "fake"] if self._scored_together else [side]
            total = torch.stack([self.logits(each).sum() for each in sides]).sum()
            inputs = [self.reals if each == "real" else self.fakes for each in sides]
            self._gradients.update(zip(sides, torch.autograd.grad(total, inputs, create_graph=True), strict=True))
        return self._gradients[side]

    def score(self, images: Tensor) -> Tensor:
        """D's twice-differentiable verdict on other images, with this batch's labels and augmentation."""
        return self._discriminate(self._augment(images, self.batch.draws.fork("other")), twice_differentiable=True)

    def generate_with_styles(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Twice-differentiable images, and the styles that made them. For a G without styles, those are its latents."""
        with _uncompiled(self._generator):
            if hasattr(unwrap(self._generator), "styles"):
                images, styles = self._generator(latents, self.batch.labels, return_styles=True)
            else:
                styles = latents.detach().requires_grad_()
                images = self._generator(styles, self.batch.labels)
        self._outputs.append(images)
        return widen(images), styles

    def anchor(self) -> Tensor | float:
        """A zero that depends on every output.

        A penalty alone gives the last bias no gradient, and DDP reduces nothing until all parameters have one.
        """
        return sum((widen(output).mean() * 0 for output in self._outputs), start=0.0)

    def _as_input(self, images: Tensor, side: str) -> Tensor:
        images = images.to(self.batch.reals.dtype)
        return images.detach().requires_grad_() if side in self._slopes else images

    def _augmented(self, side: str) -> Tensor:
        return self._augment(self.reals if side == "real" else self.fakes, self.batch.draws.fork(side))

    def _discriminate(self, images: Tensor, twice_differentiable: bool, parts: int = 1) -> Tensor:
        labels = None if self.batch.labels is None else self.batch.labels.repeat(parts)
        with _uncompiled(self._discriminator) if twice_differentiable else nullcontext():
            logits = self._discriminator(images, labels, **({"parts": parts} if parts > 1 else {}))
        self._outputs.append(logits)
        return widen(logits).reshape(len(images))
