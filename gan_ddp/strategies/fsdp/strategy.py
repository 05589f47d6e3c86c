"""Each rank holds some rows of every weight, and gathers a block only while it runs."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.profiler import record_function

from gan_ddp import console
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.strategies.base import Closure, Outcome, add_statistics, gradient_or_zeros
from gan_ddp.strategies.block_map import BlockMap
from gan_ddp.strategies.ddp import DDPStrategy
from gan_ddp.strategies.fsdp.net import ShardedNet
from gan_ddp.strategies.fsdp.optimizer import LocalOptimizer, treats_rows_apart
from gan_ddp.strategies.stepping import GuardedOptimizer
from gan_ddp.strategies.tensors import gradient_norm, is_sharded, overwrite, pack, trained_parameters, unpack


class FSDPStrategy(DDPStrategy):
    shards_weights = True

    def __init__(self, world: Group, block_megabytes: float) -> None:
        super().__init__(world, bucket_megabytes=0, compress_gradients=False)
        self._block_bytes = block_megabytes * 2**20
        self._mesh = DeviceMesh.from_group(cast(dist.ProcessGroup, world.tensors), world.device.type)
        self._sharded: list[ShardedNet] = []

    def shard(self, role: str, net: nn.Module, block_map: BlockMap) -> None:
        if any(isinstance(module, torch.jit.ScriptModule) for module in net.modules()):
            raise UserError(f"The {role} holds TorchScript, which fsdp cannot shard. Pass plain modules, or use zero.")
        sizes = {name: weight.numel() for name, weight in trained_parameters(net).items()}
        loose = {name: size for name, size in sizes.items() if name in block_map.loose}
        if (share := sum(loose.values()) / sum(sizes.values())) > 0.1:
            console.warn(
                f"{share:.0%} of the {role}'s weights, such as {max(loose, key=loose.__getitem__)}, stay whole on "
                "every rank: they are tied, changed by a forward, or used outside a call of the net."
            )
        self.group.broadcast_([*net.parameters(), *net.buffers()])
        self._sharded.append(ShardedNet(net, block_map, self._mesh, self.group.device, self._block_bytes))

    def wrap(self, net: nn.Module) -> nn.Module:
        """A sharded net is its own wrapper."""
        return net

    def update(self, phase: str, role: str, closures: Sequence[Closure]) -> Outcome:
        """FSDP reduces a block's gradients in every backward, so that accumulation too keeps only shards."""
        statistics: dict[str, Tensor] = {}
        self._clear_gradients(role)
        for closure in closures:
            loss, own = closure()
            with record_function("backward"):
                self.loss_scales[role].scale(loss).backward()
            add_statistics(statistics, own)
        for net in self._sharded:
            net.settle()
        self._average_unsharded(role)
        cast(LocalOptimizer, self.optimizers[role]).take_gradients()
        return self._step(phase, role, statistics)

    def _average_unsharded(self, role: str) -> None:
        for weight in self.beside_nets[role].values():
            weight.grad = gradient_or_zeros(weight)
        if gradients := [gradient_or_zeros(each) for each in self.weights[role].values() if not is_sharded(each)]:
            overwrite(gradients, unpack(self._average_(pack(gradients)), gradients))

    def _gradient_norm(self, role: str) -> Tensor:
        # The leader alone counts what all ranks hold.
        counted = [
            piece.grad
            for name, piece in self.optimizers[role].parameters.items()
            if piece.grad is not None and (self.group.is_leader or is_sharded(self.weights[role][name]))
        ]
        nothing = next(iter(self.optimizers[role].parameters.values())).new_zeros(1)
        return self.group.sum_(gradient_norm([nothing, *counted]).square()).sqrt()

    def _build_optimizer(self, role: str) -> GuardedOptimizer:
        if not treats_rows_apart(self.setup.optimizers[role], self.group.device):
            raise UserError(
                f"'optim.{role}' looks at whole weights, and under fsdp a rank has only some rows of each. "
                "Use strategy.name=zero, or an optimizer that treats each number apart, such as adam."
            )
        return LocalOptimizer(self.weights[role], self.setup.optimizers[role])
