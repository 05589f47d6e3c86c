"""`DistributedOptimizer` with what it lacks: schedulers on the owners, `zero_grad`, and state that can be saved."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import optim
from torch.distributed import rpc
from torch.distributed.optim import DistributedOptimizer


class ScheduledDistributedOptimizer(DistributedOptimizer):
    """Keeps one real `torch.optim` optimizer, and at most one scheduler, on each owner of parameters.

    Build one for a net and let one process drive it: each instance has its own moments.
    """

    def __init__(
        self, optimizer_class: Callable[..., optim.Optimizer], params_rref: Sequence[Any], *args: Any, **kwargs: Any
    ) -> None:
        # A class that the parent knows is swapped for a functional optimizer, which takes no scheduler and has no
        # state_dict. It does not know a partial, and then logs advice that does not apply here.
        log = logging.getLogger(DistributedOptimizer.__module__)
        was_disabled, log.disabled = log.disabled, True
        try:
            super().__init__(partial(optimizer_class), params_rref, *args, **kwargs)
        finally:
            log.disabled = was_disabled

    def step(self, context_id: int) -> None:
        """Apply a distributed autograd context's gradients, and clear them so that no later step sees them."""
        super().step(context_id)
        self.zero_grad()

    def zero_grad(self) -> None:
        self._on_owners(_zero_grad)

    def set_scheduler(self, scheduler_class: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._on_owners(_set_scheduler, scheduler_class, args, kwargs)

    def step_scheduler(self, *metric: float) -> None:
        """Step each owner's scheduler once. `ReduceLROnPlateau` takes its metric here."""
        self._on_owners(_step_scheduler, metric)

    def learning_rates(self) -> list[float]:
        return self._on_owners(_learning_rate)

    def state_dict(self) -> dict[str, Any]:
        return {"owners": self._on_owners(_state)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """If the state has a scheduler's, call `set_scheduler` first."""
        for holder, saved in zip(self.remote_optimizers, state["owners"], strict=True):
            rpc.rpc_sync(holder.owner(), _load_state, (holder, saved))

    def _on_owners(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        calls = [rpc.rpc_async(holder.owner(), function, (holder, *args)) for holder in self.remote_optimizers]
        return [call.wait() for call in calls]


def _zero_grad(holder: Any) -> None:
    holder.local_value().optim.zero_grad()


def _set_scheduler(holder: Any, kind: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    holder.local_value().scheduler = kind(holder.local_value().optim, *args, **kwargs)


def _step_scheduler(holder: Any, metric: tuple[float, ...]) -> None:
    _scheduler(holder).step(*metric)


def _learning_rate(holder: Any) -> float:
    return holder.local_value().optim.param_groups[0]["lr"]


def _state(holder: Any) -> dict[str, Any]:
    scheduler = getattr(holder.local_value(), "scheduler", None)
    return {"optimizer": holder.local_value().optim.state_dict(), "scheduler": scheduler and scheduler.state_dict()}


def _load_state(holder: Any, saved: dict[str, Any]) -> None:
    if saved["scheduler"] is not None:
        _scheduler(holder).load_state_dict(saved["scheduler"])
    holder.local_value().optim.load_state_dict(saved["optimizer"])


def _scheduler(holder: Any) -> Any:
    if not hasattr(holder.local_value(), "scheduler"):
        raise RuntimeError("There is no scheduler yet: call set_scheduler first.")
    return holder.local_value().scheduler
