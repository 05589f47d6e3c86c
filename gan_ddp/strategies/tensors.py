"""A net's tensors: listing them, measuring them, their shards, and packing them for transport."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gan_ddp.backend.torch_internals import norm_of_each
from gan_ddp.objectives.wrapped import unwrap


def trained_parameters(net: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in unwrap(net).named_parameters() if parameter.requires_grad}


def stored_buffers(module: nn.Module) -> dict[str, Tensor]:
    """The buffers that are state, and not constants."""
    stored = unwrap(module).state_dict().keys()
    return {name: buffer for name, buffer in unwrap(module).named_buffers() if name in stored}


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a `DTensor`, which only a sharded run should have to import."""
    return hasattr(tensor, "to_local")


def local_part(tensor: Any) -> Tensor:
    """What this rank holds of a tensor, in the same memory."""
    return (tensor.detach().to_local() if is_sharded(tensor) else tensor).detach()


def whole(tensor: Any) -> Tensor:
    """For a sharded tensor, all ranks call this."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor


def shard_like(weight: Any, leaders: Tensor | None) -> Tensor:
    """The leader's tensor, sharded as `weight` is. All ranks call this."""
    from torch.distributed.tensor import distribute_tensor

    tensor = local_part(weight).new_empty(weight.shape) if leaders is None else leaders.to(weight.device, weight.dtype)
    return distribute_tensor(tensor.contiguous(), weight.device_mesh, weight.placements)


def gradient_norm(gradients: Iterable[Tensor]) -> Tensor:
    return torch.linalg.vector_norm(torch.stack(list(norm_of_each(list(gradients)))))


def laid_out_like(parameter: Tensor, value: Tensor) -> Tensor:
    """Fused optimizers walk a parameter, its gradient and its state in memory order, so their strides must agree."""
    return torch.empty_like(parameter).copy_(value)


def flat_like(tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """One vector of zeros, and a view of it laid out like each tensor. One call on it does the work of many."""
    sizes = [tensor.numel() for tensor in tensors]
    flat = tensors[0].new_zeros(sum(sizes))
    layouts = [torch.empty_like(tensor, device="meta") for tensor in tensors]
    return flat, [
        piece.as_strided(like.shape, like.stride()) for piece, like in zip(flat.split(sizes), layouts, strict=True)
    ]


def overwrite(targets: Iterable[Tensor], values: Iterable[Tensor]) -> None:
    for target, value in zip(targets, values, strict=True):
        target.data.copy_(value if target.is_floating_point() or not value.is_floating_point() else value.round())


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """One vector, of the first tensor's type."""
    return torch.cat([tensor.detach().reshape(-1).to(tensors[0].dtype) for tensor in tensors])


def unpack(vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    pieces = vector.split([tensor.numel() for tensor in like])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, like, strict=True)]
