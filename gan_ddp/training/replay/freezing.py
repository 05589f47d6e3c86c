"""A trace freezes Python. These checks find the parts that would be wrong for it."""

import operator
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from gan_ddp.training.replay.program import Program, aten

_READERS = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__"}
_BOOKKEEPING = set(vars(nn.Module())) - {"training"}
_DEPTH = 3  # How far into lists, dicts and plain objects an attribute is followed.


class NotReplayable(Exception):
    """The message says why."""


class _NoReading(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(function, "__name__", "")) in _READERS:
            raise NotReplayable(f"it reads a tensor's value into Python ({name}), which a trace would freeze")
        return function(*args, **(kwargs or {}))


@contextmanager
def refusing_python(parts: Mapping[str, nn.Module]) -> Iterator[None]:
    """Raise if the block reads a value, draws from Python's or NumPy's generator, or changes an attribute."""
    attributes, generators = Attributes(parts), _generator_states()
    with _NoReading():
        yield
    if changed := attributes.first_change():
        raise NotReplayable(f"{changed} changes from one call to the next, and a trace would freeze it")
    if generators != _generator_states():
        raise NotReplayable("it draws from Python's or NumPy's random numbers, which a trace would freeze")


def require_fixed_shapes(program: Program) -> None:
    for node in program.calls:
        if torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ()):
            by_mask = any(getattr(used.meta.get("val"), "dtype", None) == torch.bool for used in node.all_input_nodes)
            if by_mask or node.target is not aten.index.Tensor:
                raise NotReplayable(f"the shape that {node.target} gives depends on values")


def require_no_host_work(program: Program) -> None:
    """A CUDA graph holds only the device's kernels, so what is on the CPU stays as it was in the capture."""
    constants: set[fx.Node] = set()
    for node in program.calls:
        varying = [used for used in node.all_input_nodes if not (used in constants and _is_on_host(used))]
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        # Attention also returns a seed, which is on the CPU only outside a capture.
        if node.target in (aten.lift_fresh_copy.default, operator.getitem) or not (varying or is_random):
            constants.add(node)
        elif any(map(_is_on_host, [node, *varying])):
            raise NotReplayable(f"{node.target} works on a CPU tensor, which a CUDA graph would freeze")


def _is_on_host(node: fx.Node) -> bool:
    value = node.meta.get("val")
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, Tensor) and first.device.type == "cpu"


def require_alike(first: Program, second: Program) -> None:
    if first.code != second.code or len(first.held) != len(second.held):
        raise NotReplayable("its traces differ from one call to the next")
    for ours, theirs in zip(first.held.values(), second.held.values(), strict=True):
        if not (ours.is_set_to(theirs) or torch.equal(ours, theirs)):
            raise NotReplayable("it brings in a tensor that differs from one call to the next")


class Attributes:
    """The Python side of some modules, as it is now."""

    def __init__(self, parts: Mapping[str, nn.Module]) -> None:
        self._parts = parts
        self._then = self._read()

    def first_change(self) -> str | None:
        then, now = self._then, self._read()
        return None if then == now else next(key for key in then | now if then.get(key) != now.get(key))

    def _read(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for role, part in self._parts.items():
            for path, module in part.named_modules(prefix=role):
                tensors = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
                for name, value in (vars(module) | tensors).items():
                    # The older spectral norm and weight norm set the weight anew at each call.
                    if name not in _BOOKKEEPING and not {f"{name}_orig", f"{name}_g"} & tensors.keys():
                        found[f"{path}.{name}"] = _summary(value, _DEPTH)
        return found


class _Identity:
    """Keeps its tensor alive, so that no other can take its address."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._key = tensor, (id(tensor), tensor.data_ptr(), tensor.requires_grad)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._key == other._key


def _summary(value: Any, depth: int) -> Any:
    if isinstance(value, Tensor):
        return _Identity(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes()
    if isinstance(value, random.Random):
        return value.getstate()
    if depth == 0 or isinstance(value, nn.Module | type | ModuleType):
        return repr(value) if isinstance(value, int | float | str) else None
    if isinstance(value, list | tuple):
        return [_summary(each, depth - 1) for each in value]
    if isinstance(value, dict) or hasattr(value, "__dict__"):
        return {
            key: _summary(each, depth - 1) for key, each in (value if isinstance(value, dict) else vars(value)).items()
        }
    return repr(value)


def _generator_states() -> tuple[Any, ...]:
    _, keys, *position = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position
