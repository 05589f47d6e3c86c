"""All that the objective knows of DDP. Tasks, losses and regularisers see plain nets."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, cast

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gan_ddp.distributed.global_mean import widen


def unwrap(net: nn.Module) -> nn.Module:
    return net.module if isinstance(net, DistributedDataParallel) else net


class Net:
    """Is called through the wrapper, if there is one, and has the attributes of the module inside it."""

    def __init__(self, net: nn.Module, outputs: list[Any], **options: Any) -> None:
        self._net, self._outputs, self._options = net, outputs, options

    def __call__(self, *args: Any, **options: Any) -> Any:
        self._outputs.append(self._net(*args, **self._options, **options))
        return self._outputs[-1]

    def __getattr__(self, name: str) -> Any:
        return getattr(unwrap(self._net), name)

    def __getitem__(self, key: Any) -> Any:
        return cast(Any, unwrap(self._net))[key]

    def given(self, **options: Any) -> "Net":
        """The same net, with these keywords added to every call."""
        return Net(self._net, self._outputs, **options)


def anchor(outputs: list[Any]) -> Tensor | float:
    """A zero that depends on every output.

    A penalty alone gives the last bias no gradient, and DDP reduces nothing until all parameters have one.
    """
    tensors: list[Tensor] = []
    apply_to_collection(outputs, Tensor, tensors.append)
    return sum((widen(tensor).mean() * 0 for tensor in tensors if tensor.requires_grad), start=0.0)


@contextmanager
def frozen(net: nn.Module) -> Iterator[None]:
    """Gradients flow through the net, but not into its weights."""
    trained = [parameter for parameter in net.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.requires_grad = False
    try:
        # Outside no_sync, a forward would arm DDP's reducer for gradients that never come.
        with net.no_sync() if isinstance(net, DistributedDataParallel) else nullcontext():
            yield
    finally:
        for parameter in trained:
            parameter.requires_grad = True
