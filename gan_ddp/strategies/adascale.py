"""AdaScale (Johnson et al., arXiv:2007.05105): a large batch takes longer steps, as far as its lower noise allows."""

from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from gan_ddp.config.schema import Config
from gan_ddp.errors import UserError
from gan_ddp.objectives.batch import Role
from gan_ddp.strategies.base import ROLES, Plan
from gan_ddp.strategies.ddp import DDPStrategy
from gan_ddp.strategies.tensors import trained_parameters


class Gain:
    """How many small-batch steps one step on `scale` small batches is worth: from 1 to `scale`."""

    def __init__(self, variance: float = 0.0, square: float = 0.0) -> None:
        self.variance, self.square = variance, square  # Moving averages of the noise, and of the true gradient squared.

    def update(self, mean_of_squares: float, square_of_mean: float, scale: int) -> float:
        """Take the small batches' mean squared gradient norm, and the squared norm of their mean gradient."""
        variance = max(scale / (scale - 1) * (mean_of_squares - square_of_mean), 0.0)
        square = max(square_of_mean - variance / scale, 0.0)
        kept = max(1 - scale / 1000, 0.0)
        self.variance = kept * self.variance + (1 - kept) * variance
        self.square = kept * self.square + (1 - kept) * square
        return (self.variance + self.square) / (self.variance / scale + self.square) if self.variance else 1.0


class AdaScaleStrategy(DDPStrategy):
    """`train.steps` counts small-batch steps here, so a run ends after fewer updates than that."""

    statistic_names: ClassVar[set[str]] = {"adascale/gain_d", "adascale/gain_g"}

    def check(self, config: Config, micro_batches: int) -> None:
        if self.group.size * micro_batches < 2:
            raise UserError(
                "strategy.adascale compares gradients, so it needs two or more: "
                "use more ranks, or a train.micro_batch_size below train.batch_size."
            )

    def build_optimizers(self, generator: nn.Module, discriminator: nn.Module, plan: Plan) -> None:
        super().build_optimizers(generator, discriminator, plan)
        self._progress = 0.0  # In small-batch steps.
        self._gains: dict[str, Gain] = {}  # By phase, as a lazy penalty's gradient is not the loss's.
        self._squares: dict[Role, list[Tensor]] = {role: [] for role in ROLES}
        for role in ROLES:
            for parameter in trained_parameters(self.nets[role]).values():
                # A tensor's hook sees each micro-batch's gradient before it is accumulated or reduced.
                parameter.register_hook(partial(self._note_square, role))

    def steps(self, done: int) -> Iterator[int]:
        self._progress = max(self._progress, done)  # The run may have begun without AdaScale.
        for step in super().steps(done):
            self._step_is_counted = False
            yield step

    def scheduled_step(self, step: int) -> float:
        return self._progress + 1

    def finished(self, done: int) -> bool:
        return max(self._progress, done) >= self.plan.steps

    def state_dict(self) -> dict[str, Any]:
        gains = {phase: [gain.variance, gain.square] for phase, gain in self._gains.items()}
        return super().state_dict() | {"adascale": {"progress": self._progress, "gains": gains}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        saved = state.get("adascale", {"progress": 0.0, "gains": {}})
        self._progress, self._gains = saved["progress"], {key: Gain(*pair) for key, pair in saved["gains"].items()}

    def _note_square(self, role: Role, gradient: Tensor) -> None:
        self._squares[role].append((gradient / self.loss_scales[role].factor).square().sum())

    def _before_step(self, phase: str, role: Role, norm: Tensor, micro_batches: int) -> dict[str, Tensor]:
        # Each micro-batch's loss was divided by their number, and so its squared gradient by that squared.
        mean_of_squares = self.group.mean(torch.stack(self._squares[role]).sum() * micro_batches)
        self._squares[role].clear()
        gain = 1.0
        if (mean_of_squares + norm).isfinite():
            scale = self.group.size * micro_batches
            gain = self._gains.setdefault(phase, Gain()).update(mean_of_squares.item(), norm.item() ** 2, scale)
        self.optimizers[role].set_options({"lr": self.options[role]["lr"] * gain})
        if role == "generator" and not self._step_is_counted:
            self._progress, self._step_is_counted = self._progress + gain, True
        return {f"adascale/gain_{role[0]}": norm.new_tensor(gain)}
