"""An optimizer step that a non-finite gradient cannot harm, decided on the device."""

from typing import Any

import torch
from torch import Tensor, optim

from gan_ddp.strategies.optimizers import OptimizerFactory
from gan_ddp.strategies.tensors import laid_out_like

LARGE_WEIGHT = 2**18


class GuardedOptimizer:
    """One net's optimizer. Its state is stored by parameter name, so that any strategy can resume it."""

    def __init__(self, parameters: dict[str, Tensor], factory: OptimizerFactory) -> None:
        self.parameters = parameters
        self.optimizer = factory(list(self.parameters.values()))
        self._large_on_cpu = [each for each in parameters.values() if each.is_cpu and each.numel() >= LARGE_WEIGHT]

    @property
    def local(self) -> optim.Optimizer:
        """The torch optimizer that holds this process's state."""
        return self.optimizer

    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]

    def set_options(self, options: dict[str, Any]) -> None:
        for group in self.optimizer.param_groups:
            group.update(options)

    def step(self, finite: Tensor) -> None:
        """Step if `finite`, and else change nothing. Either way the gradients are gone afterwards."""
        with torch.profiler.record_function("optimizer"):
            if self.local.defaults.get("fused"):
                self._step_fused(finite)
            else:
                self._step_and_undo(finite)
        self.optimizer.zero_grad()

    def state_dict(self) -> dict[str, dict[str, Any]]:
        state = self.local.state
        return {name: state[parameter] for name, parameter in self.parameters.items() if state.get(parameter)}

    def load_state_dict(self, saved: dict[str, dict[str, Any]]) -> None:
        names = {parameter: name for name, parameter in self.parameters.items()}
        held = [parameter for group in self.local.param_groups for parameter in group["params"]]
        state = {
            index: {key: _restored(parameter, value) for key, value in saved[names[parameter]].items()}
            for index, parameter in enumerate(held)
            if names[parameter] in saved
        }
        self.local.load_state_dict({"state": state, "param_groups": self.local.state_dict()["param_groups"]})

    def _step_fused(self, finite: Tensor) -> None:
        if self.local.defaults.get("momentum") and not self.local.state:
            # Fused SGD would leave its buffers uninitialised if its first step were skipped.
            for group in self.local.param_groups:
                for parameter in group["params"]:
                    self.local.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        for weight in self._large_on_cpu:
            # The CPU's kernel walks memory in order, yet first makes an unused copy of a channels-last gradient.
            if weight.grad is not None:
                weight.grad = weight.grad.as_strided(weight.shape, _ordinary_strides(weight))
        self.local.found_inf = (~finite).float()  # type: ignore[attr-defined]
        self.optimizer.step()

    @torch.no_grad()
    def _step_and_undo(self, finite: Tensor) -> None:
        state = [value for entry in self.local.state.values() for value in entry.values() if torch.is_tensor(value)]
        tensors = [tensor for tensor in [*self.parameters.values(), *state] if tensor.device == finite.device]
        before = [tensor.clone() for tensor in tensors]
        for gradient in self.gradients():
            gradient.masked_fill_(~finite, 0)  # State that this step creates has no "before".
        self.optimizer.step()
        for tensor, old in zip(tensors, before, strict=True):
            torch.where(finite, tensor, old, out=tensor)


def _ordinary_strides(weight: Tensor) -> list[int]:
    return [weight.shape[axis + 1 :].numel() for axis in range(weight.ndim)]


def _restored(parameter: Tensor, value: Any) -> Any:
    is_moment = torch.is_tensor(value) and value.ndim > 0 and value.shape == parameter.shape
    return laid_out_like(parameter, value) if is_moment else value
