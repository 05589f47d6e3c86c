"""One net under `fully_shard`, and what a gradient penalty needs of it."""

from typing import Any, cast

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from gan_ddp.backend.torch_internals import finish_sharded_backward, is_view
from gan_ddp.strategies.block_map import BlockMap, tensors_in


class ShardedNet:
    """Shards a net in place, and moves it to the device block by block.

    A block with `least_bytes` of weights is gathered on its own, and a smaller one with the block around it.
    """

    def __init__(self, net: nn.Module, block_map: BlockMap, mesh: DeviceMesh, device: torch.device, least_bytes: float):
        self._root, self._held = cast(FSDPModule, net), False
        unsharded = {
            weight
            for name, weight in net.named_parameters()
            if name in block_map.loose or weight.ndim == 0 or not weight.requires_grad
        }
        for tensor in (*unsharded, *net.buffers()):
            tensor.data = tensor.data.to(device)

        def shard(name: str, module: nn.Module) -> int:
            """Returns the bytes that are left to an enclosing block."""
            own = [weight for weight in module.parameters(recurse=False) if weight not in unsharded]
            for weight in own:
                weight.data = weight.data.contiguous()  # `fully_shard` takes no other layout.
            size = sum(weight.nbytes for weight in own)
            del own
            size += sum(shard(f"{name}.{key}".lstrip("."), child) for key, child in module.named_children())
            if name and (not block_map.is_block(name) or size < max(least_bytes, 1)):
                return size
            module.register_forward_hook(_copy_views)
            module.register_forward_hook(self._watch_backward)
            fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=unsharded)
            return 0

        shard("", net)
        self._blocks = [module for module in net.modules() if isinstance(module, FSDPModule)]

    def settle(self) -> None:
        """After an update's last backward: all gradients are reduced, and no gathered weight outlives the step."""
        if self._held:
            self._hold(False)
            finish_sharded_backward(self._root)
        for block in self._blocks:
            block.reshard()

    def _watch_backward(self, block: nn.Module, inputs: Any, output: Any) -> None:
        for tensor in tensors_in(output):
            if tensor.requires_grad:
                tensor.register_hook(self._hold_for_penalty)

    def _hold_for_penalty(self, gradient: Tensor) -> None:
        """A backward that records a graph leaves nodes that read the weights, and FSDP knows nothing of them.

        They may run at any point of the real backward, so nothing is freed or reduced until that has ended.
        """
        if torch.is_grad_enabled() and not self._held:
            self._hold(True)

    def _hold(self, held: bool) -> None:
        self._held = held
        self._root.set_reshard_after_forward(not held)
        self._root.set_reshard_after_backward(not held)
        self._root.set_requires_gradient_sync(not held)


def _copy_views(block: nn.Module, inputs: Any, output: Any) -> Any:
    """A view may be of a weight that is about to be freed, and loses FSDP's hook if it is changed in place."""

    def copied(tensor: Tensor) -> Tensor:
        return tensor.clone() if is_view(tensor) or isinstance(tensor, nn.Parameter) else tensor

    return apply_to_collection(output, Tensor, copied, allow_frozen=True)
