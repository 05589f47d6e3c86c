"""Dynamic loss scaling for fp16.

`torch.amp.GradScaler` must sit beside the optimizer, and under a parameter server the two are in different processes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gan_ddp.backend.torch_internals import divide_each_

_FIRST_SCALE = 2.0**14
_GOOD_UPDATES_BEFORE_GROWTH = 2000


class LossScale:
    def __init__(self, enabled: bool, device: torch.device) -> None:
        self.enabled = enabled
        self.factor = torch.full((), _FIRST_SCALE if enabled else 1.0, device=device)
        self._good_updates = torch.zeros((), dtype=torch.int64, device=device)

    def scale(self, loss: Tensor) -> Tensor:
        return loss * self.factor if self.enabled else loss

    def unscale_(self, gradients: Sequence[Tensor]) -> None:
        if self.enabled:
            divide_each_(gradients, self.factor)

    def update(self, finite: Tensor) -> None:
        """Halve the scale after an overflow, and double it after a long time without one."""
        if self.enabled:
            grow = self._good_updates.add_(1).mul_(finite) >= _GOOD_UPDATES_BEFORE_GROWTH
            self.factor.mul_(torch.where(finite, grow + 1, 0.5))  # In place, as a replayed update reads it.
            self._good_updates.masked_fill_(grow, 0)

    def state_dict(self) -> dict[str, Tensor]:
        return {"factor": self.factor, "good_updates": self._good_updates} if self.enabled else {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        if self.enabled and state:
            self.factor.copy_(state["factor"])
            self._good_updates.copy_(state["good_updates"])
