"""Roles under the redis strategy: rank 0 serves, unless the whole launch only joins as workers."""

import uuid

from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.strategies.base import Strategy
from gan_ddp.strategies.servers.redis.link import Link
from gan_ddp.strategies.servers.redis.private import PrivateRedis
from gan_ddp.strategies.servers.redis.server import RedisServer
from gan_ddp.strategies.servers.redis.worker import RedisWorker


def take_redis_role(world: Group, url: str | None, role: str, max_staleness: int) -> Strategy:
    private = None
    if url is None:
        if role == "worker" or world.size == 1 or world.local_size != world.size:
            raise UserError(
                "Without strategy.url, the redis strategy needs its server and workers in one launch on one node: "
                "torchrun --nproc-per-node 2 or more. Otherwise give strategy.url=redis://host:6379."
            )
        private = world.together(lambda: PrivateRedis() if world.is_leader else None)
        url = world.share(private.url if private else "")
    link = world.together(lambda: Link(url, world.timeout.total_seconds()))
    launch = world.share(uuid.uuid4().hex)
    # From here on no process waits for another, so each is a group of its own.
    alone = Group(device=world.device, timeout=world.timeout)
    if world.is_leader and role != "worker":
        return RedisServer(alone, link, max_staleness, private, launch)
    return RedisWorker(alone, link, launch)
