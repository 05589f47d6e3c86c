"""The averaged generator."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from gan_ddp.distributed.draws import private_randomness
from gan_ddp.objectives.wrapped import unwrap
from gan_ddp.torch_internals import BatchNorm, lerp_each_

M = TypeVar("M", bound=nn.Module)


class AveragedGenerator:
    """A moving average of G's weights. Its half-life is in images, of which each update brings `batch_size`.

    `exercise(net)` runs a generator on typical inputs, so that batch norm and spectral norm can be measured for the
    averaged weights. Without it, they keep the live net's statistics. `spare` is a copy of G to keep the average in.
    """

    def __init__(
        self,
        generator: nn.Module,
        batch_size: int,
        half_life_images: float = 10_000,
        final_half_life_images: float | None = None,
        rampup: float | None = 0.05,
        exercise: Callable[[nn.Module], object] | None = None,
        spare: nn.Module | None = None,
    ) -> None:
        self._live, self._batch_size, self._rampup, self._exercise = unwrap(generator), batch_size, rampup, exercise
        self._half_lives = half_life_images, final_half_life_images
        # Its buffers are stale until `calibrate` has run.
        self.net = (copy_of(self._live) if spare is None else spare).eval().requires_grad_(False)
        self.net.load_state_dict(self._live.state_dict())
        self._averages, self._weights = list(self.net.parameters()), list(self._live.parameters())
        self._calibrated = False

    @torch.no_grad()
    def update(self, step: int, burn_in: float = 1.0) -> None:
        """Call this after each update of G, counting steps from 1."""
        first, final = self._half_lives
        half_life = first if final is None else first + (final - first) * burn_in
        if self._rampup is not None:  # Or the random first weights would linger.
            half_life = min(half_life, self._rampup * step * self._batch_size)
        kept = 0.5 ** (self._batch_size / half_life) if half_life else 0.0
        lerp_each_(self._averages, self._weights, 1 - kept)
        self._calibrated = False

    def calibrated(self) -> nn.Module:
        """The averaged net, in eval mode and ready to sample."""
        self.calibrate()
        return self.net

    @torch.no_grad()
    def calibrate(self) -> None:
        if self._calibrated:
            return
        self._take_live_buffers()
        if self._exercise and (trackers := [layer for layer in self.net.modules() if _tracks_weights(layer)]):
            for layer in trackers:
                layer.train()
                if isinstance(layer, BatchNorm):
                    layer.reset_running_stats()
                    layer.momentum = None  # A plain mean over the batches.
            try:
                with private_randomness(0, self._averages[0].device):
                    self._exercise(self.net)
            except Exception:
                self._take_live_buffers()  # The net is still saved, and must be of use.
                raise
            finally:
                self.net.eval()
        self._calibrated = True

    def _take_live_buffers(self) -> None:
        for ours, theirs in zip(self.net.buffers(), self._live.buffers(), strict=True):
            ours.copy_(theirs)

    def state_dict(self) -> dict[str, Any]:
        return self.net.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.net.load_state_dict(state)
        self._calibrated = False


def copy_of(module: M) -> M:
    """`deepcopy` alone refuses the weight that the older spectral norm leaves behind after a forward."""
    held = [value for part in module.modules() for value in vars(part).values() if torch.is_tensor(value)]
    return deepcopy(module, {id(value): value.detach().clone() for value in held if not value.is_leaf})


def _tracks_weights(layer: nn.Module) -> bool:
    """Batch norm, and spectral norm in either of torch's forms."""
    return isinstance(layer, BatchNorm | parametrize.ParametrizationList) or hasattr(layer, "weight_u")
