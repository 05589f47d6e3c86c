"""An ordinary optimizer on this rank's rows of each weight."""

from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.distributed.tensor import DTensor

from gan_ddp.strategies.base import gradient_or_zeros
from gan_ddp.strategies.optimizers import OptimizerFactory
from gan_ddp.strategies.stepping import GuardedOptimizer
from gan_ddp.strategies.tensors import local_part


class LocalOptimizer(GuardedOptimizer):
    """Its state comes and goes as distributed tensors, laid out like their weights."""

    def __init__(self, weights: dict[str, Tensor], factory: OptimizerFactory) -> None:
        super().__init__({name: local_part(weight).requires_grad_() for name, weight in weights.items()}, factory)
        self._weights = weights

    def take_gradients(self) -> None:
        for name, weight in self._weights.items():
            self.parameters[name].grad = local_part(gradient_or_zeros(weight))
            weight.grad = None

    def state_dict(self) -> dict[str, dict[str, Any]]:
        return {
            name: apply_to_collection(state, Tensor, _spread_like, self._weights[name])
            for name, state in super().state_dict().items()
        }

    def load_state_dict(self, saved: dict[str, dict[str, Any]]) -> None:
        super().load_state_dict(apply_to_collection(saved, DTensor, local_part))


def treats_rows_apart(factory: OptimizerFactory, device: torch.device) -> bool:
    """Whether stepping the pieces of a weight gives what stepping all of it does."""
    values = torch.arange(48.0, device=device).view(3, 4, 4)
    start, *gradients = values.cos() * values

    def stepped(rows: int) -> Tensor:
        pieces = [piece.clone().requires_grad_() for piece in start.split(rows)]
        optimizer = factory(pieces)
        for gradient in gradients:
            for piece, its_gradient in zip(pieces, gradient.split(rows), strict=True):
                piece.grad = its_gradient.clone()
            optimizer.step()
        return torch.cat(pieces).detach()

    return torch.allclose(stepped(4), stepped(1), rtol=1e-6, atol=1e-8)


def _spread_like(value: Tensor, weight: Tensor) -> Tensor:
    if not isinstance(weight, DTensor) or value.ndim == 0:  # A step count is the same on all ranks.
        return value
    return DTensor.from_local(value, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())
