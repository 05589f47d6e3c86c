"""A net as another trainer stored it: tensors and attributes by their dotted names."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor

from gan_ddp.errors import UserError, first_line

_MOST_MODULES, _LONGEST_NAME = 10_000, 200  # A pickle's modules may contain themselves.


class Unusable(Exception):
    """The message ends a sentence that begins with the file's name."""


def reason_of(error: Exception) -> str:
    if isinstance(error, Unusable | UserError):
        return str(error)
    return f"it is damaged, or not as its trainer writes it ({type(error).__name__}: {first_line(error)})."


class Inert:
    """Stands in for an object of the file, and keeps what the file says about it."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


@dataclass
class ForeignNet:
    """It notes which tensors have been asked for: one that is left over belongs to a layer that we would skip."""

    room: int  # The file's bytes, less one for each number read. Views could make far more of a few.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    _used: set[str] = field(default_factory=set)

    @classmethod
    def of_module(cls, module: object, file_size: int) -> "ForeignNet":
        net, found = cls(file_size), [("", module)] if isinstance(module, Inert) else []
        for prefix, each in found:
            state = each.state
            net.attributes |= {prefix + name: value for name, value in state.items()}
            tensors = {**state["_parameters"], **state["_buffers"]}
            net.tensors |= {prefix + name: tensor for name, tensor in tensors.items() if tensor is not None}
            found += [(prefix + name + ".", child) for name, child in state["_modules"].items() if child is not None]
            if len(found) > _MOST_MODULES or len(prefix) > _LONGEST_NAME:
                raise Unusable("its modules nest without end.")
        return net

    @classmethod
    def of_state_dict(cls, state: object, file_size: int) -> "ForeignNet":
        items = state.items() if isinstance(state, Mapping) else ()
        return cls(file_size, {name.removeprefix("module."): value for name, value in items if isinstance(name, str)})

    def __getitem__(self, name: str) -> Tensor:
        if (tensor := self.tensors.get(name)) is None:
            raise Unusable(f"'{name}' is missing.")
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel()):
            raise Unusable(f"'{name}' is not a tensor of real numbers.")
        if name not in self._used:
            self._used.add(name)
            self.room -= tensor.numel()
            if self.room < 0:
                raise Unusable(f"its tensors, such as '{name}', claim more numbers than the file has bytes.")
            if not tensor.float().isfinite().all():
                raise Unusable(f"'{name}' is not finite: its training had diverged. Give an earlier snapshot.")
        return tensor.detach().float()

    def has(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.tensors)

    def count(self, pattern: str, first: int = 0) -> int:
        """How many tensors there are in a row, with the numbers from `first` on in the pattern's braces."""
        return next(number for number in count(first) if pattern.format(number) not in self.tensors) - first

    def matches(self, pattern: str) -> list[re.Match[str]]:
        return [match for name in self.tensors if (match := re.fullmatch(pattern, name))]

    def expect(self, attribute: str, *values: object) -> None:
        if (found := self.attributes.get(attribute, values[0])) not in values:
            supported = " or ".join(map(repr, values))
            raise Unusable(f"'{attribute}' is {reprlib.repr(found)}, and gan_ddp's nets have {supported}.")

    def expect_bilinear(self, pattern: str) -> None:
        """Our resampling filter is not a tensor that could be loaded."""
        line = torch.tensor([1, 3, 3, 1]) / 8
        for match in self.matches(pattern):
            kernel = self[match[0]]
            if kernel.numel() != 16 or not torch.allclose(kernel.reshape(4, 4) / kernel.sum(), line.outer(line)):
                raise Unusable(f"'{match[0]}' is not the filter [1, 3, 3, 1], the only one that gan_ddp's nets have.")

    def expect_all_used(self) -> None:
        if left_over := sorted(self.tensors.keys() - self._used):
            raise Unusable(f"'{left_over[0][:_LONGEST_NAME]}' has no place in gan_ddp's nets. Is it from a fork?")
