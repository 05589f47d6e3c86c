"""The averaged generator."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gan_ddp.backend.torch_internals import copy_on_write, lerp_each_
from gan_ddp.evaluation.calibration import calibrate, needs_calibration
from gan_ddp.objectives.wrapped import unwrap
from gan_ddp.strategies.tensors import is_sharded, local_part, whole

M = TypeVar("M", bound=nn.Module)


class AveragedGenerator:
    """A moving average of G's weights. Its half-life is in images, of which each update brings `batch_size`.

    `exercise(net)` runs a generator on typical inputs, so that batch norm and spectral norm can be measured for the
    averaged weights. Without it, they keep the live net's statistics. `spare` is a copy of G to keep the average in.
    G's `frozen` weights are copied instead, so that not a bit of them changes.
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
        frozen: Iterable[Tensor] = (),
    ) -> None:
        self._live, self._batch_size, self._rampup, self.exercise = unwrap(generator), batch_size, rampup, exercise
        self._half_lives = half_life_images, final_half_life_images
        # Its buffers and frozen weights are stale until `calibrate` has run.
        self.net = (copy_of(self._live) if spare is None else spare).eval().requires_grad_(False)
        self._start_from_live()
        pairs = list(zip(self.net.parameters(), self._live.parameters(), strict=True))
        copied = set(map(id, frozen))
        self._frozen = [pair for pair in pairs if id(pair[1]) in copied]
        self._averages, self._weights = (
            [local_part(each) if is_sharded(each) else each for each in side]
            for side in zip(*(pair for pair in pairs if id(pair[1]) not in copied), strict=True)
        )
        self._calibrated = False

    def gather(self) -> None:
        """Make `net` whole on every rank, until `release`. All ranks call this before any of them samples."""

    def release(self) -> None:
        """Keep no more than `update` needs."""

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

    @property
    def is_calibrated(self) -> bool:
        return self._calibrated or not (self.exercise and needs_calibration(self.net))

    def calibrate(self) -> None:
        if not self._calibrated:
            self._take_unaveraged()
            if self.exercise and not self.is_calibrated:
                calibrate(self.net, self.exercise)
            self._calibrated = True

    @torch.no_grad()
    def _take_unaveraged(self) -> None:
        for ours, theirs in (*zip(self.net.buffers(), self._live.buffers(), strict=True), *self._frozen):
            ours.copy_(theirs)

    def state_dict(self) -> dict[str, Any]:
        """With the live net's statistics, unless it has been calibrated since the last update."""
        if not self._calibrated:
            self._take_unaveraged()
        return self.net.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.net.load_state_dict(state)
        self._calibrated = False

    def _start_from_live(self) -> None:
        self.net.load_state_dict(self._live.state_dict())


class ShardedAverage(AveragedGenerator):
    """The average of a sharded G, sharded like it. The `spare` need hold no weights, and may be on another device."""

    _gathered = False

    def gather(self) -> None:
        if not self._gathered:
            self._put_in({name: whole(shard) for name, shard in self._shards.items()})
            self._gathered = True

    def release(self) -> None:
        if self._gathered:
            self._put_in(self._shards)
            self._gathered = False

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.release()
        super().load_state_dict(state)

    def _start_from_live(self) -> None:
        live = dict(self._live.named_parameters()) | dict(self._live.named_buffers())
        for name, tensor in (*self.net.named_parameters(), *self.net.named_buffers()):
            if not is_sharded(live[name]):
                tensor.data = live[name].detach().clone()
        self._shards = {name: weight.detach().clone() for name, weight in live.items() if is_sharded(weight)}
        self._put_in(self._shards)

    def _put_in(self, weights: dict[str, Tensor]) -> None:
        for path, weight in weights.items():
            owner, _, name = path.rpartition(".")
            self.net.get_submodule(owner).register_parameter(name, nn.Parameter(weight, requires_grad=False))


def copy_of(module: M, lazily: bool = False) -> M:
    """`lazily` shares each weight's memory until either side changes it."""
    # `deepcopy` alone refuses the weight that the older spectral norm leaves behind after a forward.
    held = [value for part in module.modules() for value in vars(part).values() if torch.is_tensor(value)]
    copies: dict[int, Any] = {id(value): value.detach().clone() for value in held if not value.is_leaf}
    for weight in module.parameters() if lazily else ():
        copies[id(weight)] = nn.Parameter(copy_on_write(weight.detach()), weight.requires_grad)
    return deepcopy(module, copies)
