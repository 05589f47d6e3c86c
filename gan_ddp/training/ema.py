"""The averaged generator."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parametrize

from gan_ddp.config.schema import EmaConfig
from gan_ddp.distributed.draws import Draws, private_randomness

CALIBRATION_SAMPLES, _CALIBRATION_BATCH = 512, 32


class AveragedGenerator:
    """`average` is a second, bare copy of `live`. `labels` are typical ones, for calibration."""

    def __init__(
        self, live: nn.Module, average: nn.Module, config: EmaConfig, batch_size: int, labels: Tensor | None
    ) -> None:
        self._live, self._config, self._batch_size, self._labels = live, config, batch_size, labels
        self._average = average.eval().requires_grad_(False)
        self._average.load_state_dict(live.state_dict())
        self._parameters: tuple[list[Tensor], list[Tensor]] = list(average.parameters()), list(live.parameters())
        self._calibrated = False

    @torch.no_grad()
    def update(self, step: int, burn_in: float) -> None:
        first, final, rampup = self._config.half_life_images, self._config.final_half_life_images, self._config.rampup
        half_life = first if final is None else first + (final - first) * burn_in
        if rampup is not None:  # Or the random first weights would linger.
            half_life = min(half_life, rampup * step * self._batch_size)
        kept = 0.5 ** (self._batch_size / half_life) if half_life else 0.0
        torch._foreach_lerp_(*self._parameters, 1 - kept)
        self._calibrated = False

    @property
    def net(self) -> nn.Module:
        """As it stands: its buffers are stale until `calibrate` has run."""
        return self._average

    @torch.no_grad()
    def calibrate(self) -> None:
        """Measure the statistics that belong to the averaged weights. The live net's do not fit them."""
        if self._calibrated:
            return
        for ours, theirs in zip(self._average.buffers(), self._live.buffers(), strict=True):
            ours.copy_(theirs)
        if trackers := [layer for layer in self._average.modules() if _tracks_weights(layer)]:
            self._measure(trackers)
        self._calibrated = True

    def _measure(self, trackers: list[nn.Module]) -> None:
        for layer in trackers:
            layer.train()
            if isinstance(layer, _BatchNorm):
                layer.reset_running_stats()
                layer.momentum = None  # A plain mean over the batches.
        weight = next(self._average.parameters())
        draws = Draws(("calibration",), CALIBRATION_SAMPLES, device=weight.device, dtype=weight.dtype)
        latents = draws.normal(getattr(self._average, "latent_dim"))  # noqa: B009
        with private_randomness(0, weight.device):
            for start in range(0, CALIBRATION_SAMPLES, _CALIBRATION_BATCH):
                rows = slice(start, start + _CALIBRATION_BATCH)
                self._average(latents[rows], None if self._labels is None else self._labels[rows])
        self._average.eval()

    def state_dict(self) -> dict[str, Any]:
        return self._average.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._average.load_state_dict(state)


def _tracks_weights(layer: nn.Module) -> bool:
    """Batch norm, and spectral norm in either of torch's forms."""
    return isinstance(layer, _BatchNorm | parametrize.ParametrizationList) or hasattr(layer, "weight_u")
