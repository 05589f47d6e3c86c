"""A mean over the ranks that can be differentiated to any order, traced and compiled."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from gan_ddp.distributed.group import Group

_groups: WeakValueDictionary[str, Group] = WeakValueDictionary()  # An operator takes a name, and not an object.
_apart: list[bool] = []


def widen(x: Tensor) -> Tensor:
    """The same values in single precision or better, as sums need them."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def mean_over_ranks(tensor: Tensor, group: Group) -> Tensor:
    """All ranks call this, with tensors of one shape."""
    if group.size == 1 or group.tensors is None:
        return tensor
    _groups[group.tensors.group_name] = group
    return _mean(tensor, group.tensors.group_name)


@contextmanager
def without_communication() -> Iterator[None]:
    """Each rank takes its own value for the mean, so that one may fail or be slow without stranding the others."""
    _apart.append(True)
    try:
        yield
    finally:
        _apart.pop()


@torch.library.custom_op("gan_ddp::mean_over_ranks", mutates_args=())
def _mean(tensor: Tensor, group_name: str) -> Tensor:
    group, total = _groups[group_name], tensor.clone(memory_format=torch.contiguous_format)
    if _apart:
        return total
    dist.all_reduce(total, group=group.tensors)
    return total / group.size


def _remember_group(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    ctx.group_name = inputs[1]


_mean.register_fake(lambda tensor, group_name: tensor.new_empty(tensor.shape))
_mean.register_autograd(lambda ctx, gradient: (_mean(gradient, ctx.group_name), None), setup_context=_remember_group)
