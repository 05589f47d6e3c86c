"""AdaScale (Johnson et al., arXiv:2007.05105): a large batch takes longer steps, as far as its lower noise allows."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gan_ddp.backend.torch_internals import zero_each_
from gan_ddp.errors import UserError
from gan_ddp.strategies.base import StrategySetup, short_name
from gan_ddp.strategies.ddp import DDPStrategy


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

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._hooks: list[RemovableHandle] = []

    def check(self, run_name: str, micro_batches: int) -> None:
        self._micro_batches = micro_batches
        if self.group.size * micro_batches < 2:
            raise UserError(
                "strategy.adascale compares gradients, so it needs two or more: "
                "use more ranks, or a train.micro_batch_size below train.batch_size."
            )

    def build_optimizers(self, nets: dict[str, nn.Module], setup: StrategySetup) -> None:
        super().build_optimizers(nets, setup)
        self._progress = 0.0  # In small-batch steps.
        self._gains: dict[str, Gain] = {}  # By phase, as a lazy penalty's gradient is not the loss's.
        self._squares = {role: [self._tally(role, each) for each in self.weights[role].values()] for role in self.nets}

    def progress(self, done: int) -> float:
        return max(self._progress, done)  # The run may have begun without AdaScale.

    def begin_step(self, step: int, last: bool) -> int:
        self._progress, self._step_is_counted = self.progress(step - 1), False
        zero_each_([each for some in self._squares.values() for each in some])  # Checks at launch leave some.
        return step

    def close(self, failed: bool) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def state_dict(self) -> dict[str, Any]:
        gains = {phase: [gain.variance, gain.square] for phase, gain in self._gains.items()}
        return super().state_dict() | {"adascale": {"progress": self._progress, "gains": gains}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        saved = state.get("adascale", {"progress": 0.0, "gains": {}})
        self._progress, self._gains = saved["progress"], {key: Gain(*pair) for key, pair in saved["gains"].items()}

    def _tally(self, role: str, weight: Tensor) -> Tensor:
        """The sum of the weight's squared gradients. A hook sees each micro-batch's before it is added or reduced."""
        squares, factor = weight.new_zeros(()), self.loss_scales[role].factor

        def note(gradient: Tensor | None) -> None:
            if gradient is not None:
                squares.add_((gradient.detach() / factor).square().sum())

        self._hooks.append(weight.register_hook(note))
        return squares

    def _before_step(self, phase: str, role: str, norm: Tensor) -> dict[str, Tensor]:
        # Each micro-batch's loss was divided by their number, and so its squared gradient by that squared.
        micro_batches = self._micro_batches
        mean_of_squares = self.group.mean(torch.stack(self._squares[role]).sum() * micro_batches)
        zero_each_(self._squares[role])
        gain = 1.0
        if (mean_of_squares + norm).isfinite():
            scale = self.group.size * micro_batches
            gain = self._gains.setdefault(phase, Gain()).update(mean_of_squares.item(), norm.item() ** 2, scale)
        self.optimizers[role].set_options({"lr": self.options[role]["lr"] * gain})
        if role == "generator" and not self._step_is_counted:
            self._progress, self._step_is_counted = self._progress + gain, True
        return {f"adascale/gain_{short_name(role)}": norm.new_tensor(gain)}
