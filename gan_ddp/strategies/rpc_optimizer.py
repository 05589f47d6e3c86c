"""The public home of `ScheduledDistributedOptimizer`."""

from gan_ddp.strategies.rpc.optimizer import ScheduledDistributedOptimizer

__all__ = ["ScheduledDistributedOptimizer"]
