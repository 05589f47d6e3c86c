"""Strategies by name. Each is imported only when chosen."""

from gan_ddp.config.registry import Registry
from gan_ddp.config.schema import StrategyConfig
from gan_ddp.distributed.group import Group
from gan_ddp.strategies.base import Strategy
from gan_ddp.strategies.ddp import DDPStrategy

STRATEGIES: Registry[Strategy] = Registry("strategy", {"ddp": DDPStrategy})


def build_strategy(config: StrategyConfig, world: Group) -> Strategy:
    """Here a process becomes server or worker, once."""
    return STRATEGIES.build(config.name, config.arguments, "strategy", world=world)
