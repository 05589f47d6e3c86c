"""Finding a net's blocks by watching it run, as its tree of modules does not say who uses which weight."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from gan_ddp.backend.torch_internals import times_changed


@dataclass
class BlockMap:
    """Names of modules and weights, which hold for any copy of the net."""

    called: set[str] = field(default_factory=set)
    entangled: set[str] = field(default_factory=set)  # Their inputs change, or their weights are used without them.
    loose: set[str] = field(default_factory=set)  # Weights: tied, changed by a forward, or used outside the net.

    def is_block(self, module: str) -> bool:
        """Whether it can be gathered, or run again, on its own. A parametrization is a step of its layer."""
        return module in self.called and module not in self.entangled and "parametrizations" not in module.split(".")


@contextmanager
def surveying(net: nn.Module, block_map: BlockMap) -> Iterator[None]:
    """Add to `block_map` what the net is seen to do inside this block."""
    weights = dict(net.named_parameters(remove_duplicate=False))
    holders = Counter(weights.values())
    versions = {name: times_changed(weight) for name, weight in weights.items()}
    survey = _Survey(net, block_map)
    with register_module_forward_pre_hook(survey.enter), register_module_forward_hook(survey.leave), survey:
        yield
    block_map.loose |= {
        name for name, weight in weights.items() if holders[weight] > 1 or times_changed(weight) != versions[name]
    }


def tensors_in(collection: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    apply_to_collection(collection, Tensor, tensors.append, allow_frozen=True)
    return tensors


class _Survey(TorchFunctionMode):
    def __init__(self, net: nn.Module, block_map: BlockMap) -> None:
        super().__init__()
        self._anatomy = block_map
        self._module_names = {module: name for name, module in net.named_modules()}
        self._weight_names = {id(weight): name for name, weight in net.named_parameters()}
        self._running: list[str] = []
        self._inputs: list[tuple[str, Tensor, int]] = []

    def enter(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if (name := self._module_names.get(module)) is not None:
            self._running.append(name)
            self._anatomy.called.add(name)
            self._inputs += [(name, each, times_changed(each)) for each in tensors_in(inputs)]

    def leave(self, module: nn.Module, *_: Any) -> None:
        if module in self._module_names:
            self._running.pop()
            if not self._running:
                self._anatomy.entangled |= {name for name, each, then in self._inputs if times_changed(each) != then}
                self._inputs = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Sequence = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if tensors_in(result):  # Asking for a shape is no use of the values.
            for tensor in tensors_in([args, kwargs]):
                if name := self._weight_names.get(id(tensor)):
                    self._note_use(name)
        return result

    def _note_use(self, weight: str) -> None:
        if "" not in self._running:
            self._anatomy.loose.add(weight)
        else:
            path = weight.split(".")
            self._anatomy.entangled |= {".".join(path[:end]) for end in range(1, len(path))}.difference(self._running)
