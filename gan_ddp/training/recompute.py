"""`train.recompute`: a block keeps only its inputs, and runs again when backward needs what lay inside it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from gan_ddp.backend.torch_internals import BatchNorm
from gan_ddp.contracts import takes_parts
from gan_ddp.strategies.block_map import BlockMap

_LISTS = nn.Sequential | nn.ModuleList | nn.ModuleDict


@contextmanager
def recomputing(net: nn.Module, block_map: BlockMap, sharded: bool) -> Iterator[None]:
    """Results, random numbers and buffers stay as they would be without it."""
    with ExitStack() as changes:
        for block in _outermost_blocks(net, block_map):
            changes.enter_context(_overridden(block, "forward", partial(_forward, block, block.forward)))
        # What is left is mostly the inside of one block, which halves if real and fake pass apart. But spectral norm
        # would then iterate twice, and a sharded net's whole gradient would wait for the second pass.
        spectral = any(is_parametrized(layer) or hasattr(layer, "weight_orig") for layer in net.modules())
        if takes_parts(net) and not (spectral or sharded):
            changes.enter_context(_overridden(net, "takes_parts", False))
        yield


@contextmanager
def _overridden(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    attributes = vars(module)
    own = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(own)


def _outermost_blocks(module: nn.Module, block_map: BlockMap, prefix: str = "") -> Iterator[nn.Module]:
    for name, child in module.named_children():
        # A second `forward` runs no hooks: neither the older spectral norm's, nor those that synchronise batch norm.
        is_block = block_map.is_block(prefix + name) and not (
            hasattr(child, "weight_orig") or isinstance(child, BatchNorm)
        )
        if is_block and next(child.parameters(), None) is not None and not _has_list_of_blocks(child):
            yield child
        else:
            yield from _outermost_blocks(child, block_map, f"{prefix}{name}.")


def _has_list_of_blocks(module: nn.Module) -> bool:
    """A list of single layers, such as convolution, norm and activation, is itself one block."""
    lists = [each for each in _layers(module) if isinstance(each, _LISTS)]
    return any(len(_layers(entry)) > 1 for each in lists for entry in each.children())


def _layers(module: nn.Module) -> list[nn.Module]:
    return [each for name, each in module.named_modules() if "parametrizations" not in name.split(".")]


def _forward(block: nn.Module, forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **options)
    # Stopping early would skip the hooks that follow the forward of a sharded layer.
    with set_checkpoint_early_stop(False):
        return checkpoint(
            partial(forward, **options), *args, use_reentrant=False, context_fn=lambda: (nullcontext(), _Rewind(block))
        )


class _Rewind:
    """Puts a block back as it was before its first run, for the time of a further one.

    That run gets copies of the old buffers: spectral norm finds the same vectors, and batch norm's statistics move
    once. And D is frozen again, if it was.
    """

    def __init__(self, block: nn.Module) -> None:
        self._block = block
        self._places = [(layer, name) for layer in block.modules() for name, _ in layer.named_buffers(recurse=False)]
        self._buffers = [getattr(layer, name).clone() for layer, name in self._places]
        self._trained = [weight.requires_grad for weight in block.parameters()]

    def __enter__(self) -> None:
        weights = list(self._block.parameters())
        self._now = [getattr(*place) for place in self._places], weights, [weight.requires_grad for weight in weights]
        self._set([buffer.clone() for buffer in self._buffers], weights, self._trained)

    def __exit__(self, *_: object) -> None:
        self._set(*self._now)
        del self._now

    def _set(self, buffers: list[Tensor], weights: list[nn.Parameter], trained: list[bool]) -> None:
        for (layer, name), buffer in zip(self._places, buffers, strict=True):
            setattr(layer, name, buffer)
        for weight, flag in zip(weights, trained, strict=True):
            weight.requires_grad = flag
