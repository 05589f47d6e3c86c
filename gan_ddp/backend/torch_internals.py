"""Every private name of torch that the package uses. `tests/test_torch_internals.py` pins what each one does."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode as OperatorMode

__all__ = ["BatchNorm", "OperatorMode"]


def add_each_(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    torch._foreach_add_(list(targets), list(values))


def copy_each_(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(values))


def divide_each_(targets: Sequence[Tensor], divisor: Tensor) -> None:
    torch._foreach_div_(list(targets), divisor)


def lerp_each_(targets: Sequence[Tensor], ends: Sequence[Tensor], weight: float) -> None:
    torch._foreach_lerp_(list(targets), list(ends), weight)


def norm_of_each(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_norm(list(tensors))


def zero_each_(targets: Sequence[Tensor]) -> None:
    torch._foreach_zero_(list(targets))


def with_norms(directions: Tensor, norms: Tensor) -> Tensor:
    """Weight norm along the first axis, in one kernel."""
    return torch._weight_norm(directions, norms, 0)


def cpu_has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def backward_reaches(node: torch.autograd.graph.Node) -> bool:
    """Whether the backward pass that is running will execute a node."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # Raised for a leaf that `autograd.grad` was asked about.
        return True


def times_changed(tensor: Tensor) -> int:
    """A count that grows with each change in place."""
    return tensor._version


def copy_on_write(tensor: Tensor) -> Tensor:
    return torch._lazy_clone(tensor)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def finish_sharded_backward(root: Any) -> None:
    """Reduce the gradients that a net under `fully_shard` has kept back, as the end of a backward would."""
    root._get_fsdp_state()._root_post_backward_final_callback()


def one_fake_mode() -> AbstractContextManager[Any]:
    """Otherwise `make_fx` makes a new one for each value that it notes, which doubles its time."""
    from torch._guards import TracingContext, tracing
    from torch._subclasses import FakeTensorMode

    return tracing(TracingContext(FakeTensorMode(allow_non_fake_inputs=True)))


def release_failed_capture(pool: tuple[int, int]) -> None:
    """After `capture_end` has raised. Before 2.14, the allocator would go on capturing, and keep the pool for good."""
    device = torch.cuda.current_device()
    with suppress(RuntimeError):  # Raised where torch has got this far itself.
        torch._C._cuda_endAllocateToPool(device, pool)
    # A second release would abort the process, and ROCm's builds have the mend in older versions too.
    if torch.__version__ < "2.14.0.dev0" and torch.version.hip is None:
        torch._C._cuda_releasePool(device, pool)


def drop_input_guards(program: "torch.export.ExportedProgram") -> None:
    program._guards_code = []
