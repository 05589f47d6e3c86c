"""Strategies by name. Their functions' parameters are the keys beside `strategy.name`.

FSDP, Redis and RPC are imported only when chosen.
"""

from typing import Literal

from gan_ddp.config.registry import Registry
from gan_ddp.config.schema import Count, NonNegative, Positive, StrategyConfig
from gan_ddp.distributed.group import Group
from gan_ddp.errors import require_extra
from gan_ddp.strategies.adascale import AdaScaleStrategy
from gan_ddp.strategies.base import Strategy
from gan_ddp.strategies.ddp import DDPStrategy
from gan_ddp.strategies.servers.synchronous import CollectiveServer
from gan_ddp.strategies.zero import ZeroStrategy


def _ddp(
    world: Group,
    bucket_megabytes: Positive = 8,
    compress_gradients: bool = False,
    adascale: bool = False,
) -> Strategy:
    return (AdaScaleStrategy if adascale else DDPStrategy)(world, bucket_megabytes, compress_gradients)


def _zero(world: Group, bucket_megabytes: Positive = 8, compress_gradients: bool = False) -> Strategy:
    return ZeroStrategy(world, bucket_megabytes, compress_gradients)


def _fsdp(world: Group, block_megabytes: NonNegative = 4) -> Strategy:
    from gan_ddp.strategies.fsdp.strategy import FSDPStrategy

    return FSDPStrategy(world, block_megabytes)


def _rpc(world: Group) -> Strategy:
    from gan_ddp.strategies.servers.rpc import RpcServer

    return RpcServer(world)


def _redis(
    world: Group, url: str | None = None, role: Literal["auto", "worker"] = "auto", max_staleness: Count = 8
) -> Strategy:
    require_extra("redis", "redis", "strategy.name=redis")
    from gan_ddp.strategies.servers.redis.launch import take_redis_role

    return take_redis_role(world, url, role, max_staleness)


STRATEGIES: Registry[Strategy] = Registry(
    "strategy", {"ddp": _ddp, "zero": _zero, "fsdp": _fsdp, "ps": CollectiveServer, "redis": _redis, "rpc": _rpc}
)


def build_strategy(config: StrategyConfig, world: Group) -> Strategy:
    """Here a process becomes server or worker, once."""
    return STRATEGIES.build(config.name, config.arguments, "strategy", world=world)


def shares_gpus(config: StrategyConfig) -> bool:
    """Processes that never use NCCL may."""
    return config.name == "redis"


def joins_a_run(config: StrategyConfig) -> bool:
    """Whether the launch only works for a server that another launch began."""
    return config.arguments.get("role") == "worker"
