"""DDP, with each rank holding only a share of the optimizer's state."""

from functools import partial
from typing import Any, cast

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, optim

from gan_ddp.distributed.group import Group
from gan_ddp.strategies.ddp import DDPStrategy
from gan_ddp.strategies.optimizers import OptimizerFactory
from gan_ddp.strategies.stepping import GuardedOptimizer


class _ShardedOptimizer(GuardedOptimizer):
    def __init__(self, parameters: dict[str, Tensor], factory: OptimizerFactory, group: Group) -> None:
        from torch.distributed.optim import ZeroRedundancyOptimizer  # Its package imports RPC.

        sharded = partial(ZeroRedundancyOptimizer, optimizer_class=cast(Any, factory), process_group=group.tensors)
        super().__init__(parameters, sharded)
        self._group = group

    @property
    def local(self) -> optim.Optimizer:
        return cast(Any, self.optimizer).optim

    def state_dict(self) -> dict[str, dict[str, Any]]:
        shares = self._group.gather(apply_to_collection(super().state_dict(), Tensor, Tensor.cpu))
        return {name: state for share in shares for name, state in share.items()}


class ZeroStrategy(DDPStrategy):
    def _build_optimizer(self, role: str) -> GuardedOptimizer:
        return _ShardedOptimizer(self.weights[role], self.setup.optimizers[role], self.group)
