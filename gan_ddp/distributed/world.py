"""Joining the other ranks: NCCL with one GPU a rank where there is CUDA, gloo on the CPU."""

import os
import re
import signal
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from gan_ddp import console
from gan_ddp.distributed.group import Group, backend_for, open_channels
from gan_ddp.errors import PeerLost, TrainingError, UserError

# Ranks import torch at their own pace, so a short collective timeout must not apply to the first meeting.
_LEAST_JOIN_TIMEOUT = timedelta(seconds=120)
_SECONDS_TO_SAVE = 30
_STOP_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
STOP_SIGNALS = [getattr(signal, name) for name in _STOP_NAMES if hasattr(signal, name)]
_LOST_PEER = re.compile(r"gloo/transport|Connection (closed|reset) by|Timed out waiting|NCCL.*(timeout|remote)", re.I)


@contextmanager
def join_world(device: str = "auto", timeout_seconds: float = 300) -> Iterator[Group]:
    """The group of all ranks: those of the launcher, or this process alone. An existing process group is kept."""
    local_rank, local_size = int(os.environ.get("LOCAL_RANK", "0")), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    chosen = _choose_device(device, local_rank, local_size)
    timeout = timedelta(seconds=timeout_seconds)
    ours = not dist.is_initialized()
    if ours:
        join_launcher(chosen, max(timeout, _LEAST_JOIN_TIMEOUT))
    console.set_rank(dist.get_rank())
    try:
        tensors, control = open_channels(None, chosen, timeout)
        yield Group(dist.get_rank(), dist.get_world_size(), local_rank, local_size, chosen, timeout, tensors, control)
    except TrainingError:
        raise
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or _LOST_PEER.search(str(error)):
            raise PeerLost(
                f"Rank {dist.get_rank()} lost contact with another rank, which died or did not answer within "
                f"{timeout_seconds:g} s (train.timeout_seconds). Launch the same command again to resume."
            ) from error
        raise
    finally:
        # After a failure, NCCL would wait here for peers that are stuck in a collective, and the cause would go unsaid.
        if ours and not (chosen.type == "cuda" and sys.exception()):
            dist.destroy_process_group()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _choose_device(wanted: str, local_rank: int, local_size: int) -> torch.device:
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if local_size > (gpus := torch.cuda.device_count()):
        raise UserError(
            f"This node has {gpus} GPU(s) for {local_size} rank(s), and each rank needs its own. "
            "Lower --nproc-per-node, or set train.device=cpu."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def join_launcher(device: torch.device, timeout: timedelta = timedelta(minutes=10)) -> None:
    """Start the default process group."""
    store: dist.Store
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        store = dist.PrefixStore(_agree_on_fresh_prefix(dist.PrefixStore("gan_ddp", store), rank, size, timeout), store)
        if "TORCHELASTIC_RUN_ID" in os.environ:
            _exit_with_launcher()
    else:
        store, rank, size = dist.HashStore(), 0, 1
    dist.init_process_group(backend_for(device), store=store, rank=rank, world_size=size, timeout=timeout)


def _agree_on_fresh_prefix(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """A name for this attempt alone.

    The launcher's store outlives its workers, and addresses left by an earlier attempt would break this one. The
    restart count will not do as a name: a node that comes back counts from zero.
    """
    token = uuid.uuid4().hex
    if rank > 0:
        store.set(f"hello/{rank}", token)
        prefix = store.get(f"welcome/{token}").decode()
        store.set(f"{prefix}/{rank}", "")
        return prefix
    deadline = time.monotonic() + timeout.total_seconds()
    waiting = list(range(1, size))
    while waiting := [other for other in waiting if not store.check([f"{token}/{other}"])]:
        if time.monotonic() > deadline:
            raise PeerLost(f"Rank(s) {waiting} did not start within {timeout.total_seconds():g} s.")
        for other in waiting:
            if store.check([f"hello/{other}"]):
                store.set(f"welcome/{store.get(f'hello/{other}').decode()}", token)
        time.sleep(0.02)
    return token


@cache
def _exit_with_launcher() -> None:
    """Workers outlive a killed torchrun, and would keep the run folder locked. Stop as if it had asked us to."""
    launcher = os.getppid()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_SECONDS_TO_SAVE)
        os._exit(1)

    threading.Thread(target=watch, name="launcher-watch", daemon=True).start()
