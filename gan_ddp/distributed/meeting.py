"""The ranks' first meeting, in the launcher's store. It needs no process group, so it can decide how they are made."""

import os
import pickle
import time
import uuid
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from gan_ddp.errors import PeerLost, first_line

T = TypeVar("T")


class Meeting:
    """Of the ranks of an existing process group, or else of the launcher's, or else of this process alone."""

    def __init__(self, timeout: timedelta) -> None:
        store: dist.Store
        try:
            if dist.group.WORLD is not None:
                store, self.rank, self.size = dist.group.WORLD.get_group_store(), dist.get_rank(), dist.get_world_size()
            elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
                store, self.rank, self.size = next(dist.rendezvous("env://", timeout=timeout))
            else:
                store, self.rank, self.size = dist.HashStore(), 0, 1
            prefix = self._agree_on_fresh_prefix(dist.PrefixStore("gan_ddp", store), timeout)
        except dist.DistError as error:
            raise PeerLost(
                f"The ranks did not all meet ({first_line(error)}). "
                "Check that every one starts, and can reach MASTER_ADDR and MASTER_PORT."
            ) from error
        self.store = dist.PrefixStore(prefix, store)

    @property
    def host(self) -> str | None:
        """Where the store is, unless it is a file."""
        store: dist.Store = self.store
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        return store.host if isinstance(store, dist.TCPStore) else None

    def gather(self, topic: str, value: T) -> list[T]:
        """Every rank's picklable value, in rank order, on every rank."""
        keys = [f"{topic}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], pickle.dumps(value))  # type: ignore[arg-type]
        values = [pickle.loads(each) for each in self.store.multi_get(keys)]
        self.store.set(f"{keys[self.rank]}/read", "")
        if self.rank == 0:  # It may hold the store, and be about to exit.
            self.store.wait([f"{key}/read" for key in keys])
        return values

    def _agree_on_fresh_prefix(self, store: dist.Store, timeout: timedelta) -> str:
        """A name for this attempt alone.

        The launcher's store outlives its workers, and addresses left by an earlier attempt would break this one. The
        restart count will not do as a name: a node that comes back counts from zero.
        """
        token = uuid.uuid4().hex
        if self.rank > 0:
            store.set(f"hello/{self.rank}", token)
            store.wait([f"welcome/{token}"], timeout)
            prefix = store.get(f"welcome/{token}").decode()
            store.set(f"{prefix}/{self.rank}", "")
            return prefix
        deadline = time.monotonic() + timeout.total_seconds()
        waiting = list(range(1, self.size))
        while waiting := [other for other in waiting if not store.check([f"{token}/{other}"])]:
            if time.monotonic() > deadline:
                raise PeerLost(f"Rank(s) {waiting} did not start within {timeout.total_seconds():g} s.")
            for other in waiting:
                if store.check([f"hello/{other}"]):
                    store.set(f"welcome/{store.get(f'hello/{other}').decode()}", token)
            time.sleep(0.02)
        return token
