"""Joining the other ranks: NCCL with one GPU a rank where there is CUDA, gloo on the CPU."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from typing import NamedTuple, NoReturn

import torch
import torch.distributed as dist

from gan_ddp import console
from gan_ddp.distributed.failures import Failure, LastWords, explain, raise_agreed
from gan_ddp.distributed.gpus import Gpus, check_one_kind, deal_gpus, least_used_gpu, visible_gpus
from gan_ddp.distributed.group import Group, backend_for, open_channels
from gan_ddp.distributed.meeting import Meeting
from gan_ddp.distributed.network import check_interface, choose_interface, connecting
from gan_ddp.errors import PeerLost, UserError

# Ranks import torch at their own pace, so a short collective timeout must not apply to the first meeting.
_LEAST_JOIN_TIMEOUT = timedelta(seconds=120)
_SECONDS_TO_SAVE = 30
_STOP_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
STOP_SIGNALS = [getattr(signal, name) for name in _STOP_NAMES if hasattr(signal, name)]


class _Member(NamedTuple):
    host: str
    gpus: Gpus
    failure: Failure | None


@contextmanager
def join_world(device: str = "auto", timeout_seconds: float = 300, share_gpus: bool = False) -> Iterator[Group]:
    """The group of all ranks: those of the launcher, or this process alone. An existing process group is kept.

    An error in the block is raised on every rank. Processes that never use NCCL may `share_gpus`.
    """
    timeout = timedelta(seconds=timeout_seconds)
    meeting, last_words = Meeting(max(timeout, _LEAST_JOIN_TIMEOUT)), None
    rank, size = meeting.rank, meeting.size
    console.set_rank(rank)
    with ExitStack() as cleanup:
        try:
            members = _introduce(meeting, partial(visible_gpus, device))
            try:
                chosen = _take_device([member.gpus for member in members], rank, share_gpus, cleanup)
            except UserError as refusal:  # Every rank reaches it from the same facts.
                raise_agreed(refusal, [Failure.of(refusal, other) for other in range(size)])
            with connecting(rank):
                if not dist.is_initialized():
                    _start_default_group(meeting, chosen, max(timeout, _LEAST_JOIN_TIMEOUT))
                    cleanup.callback(_end_default_group, chosen)
                channels = open_channels(None, chosen, timeout)
                if size > 1:
                    last_words = LastWords(timeout)
                    last_words.watch(*channels)
                world = Group(rank, size, *_place_on_node(members, rank), chosen, timeout, *channels, last_words)
                world.barrier()  # Rank 0 may hold the store, which the others need until they are connected.
            yield world
        except Exception as error:
            if size == 1 or (explained := explain(error, rank, last_words, timeout)) is error:
                raise
            raise explained from error


def join_launcher(device: torch.device, timeout: timedelta = timedelta(minutes=10)) -> None:
    """Start the default process group, for a loop of the user's own."""
    meeting = Meeting(timeout)
    _introduce(meeting, dict)
    with connecting(meeting.rank):
        _start_default_group(meeting, device, timeout)


def fail_to_join(error: Exception) -> NoReturn:
    """Raise an error that comes before `join_world`, here and on the ranks that wait there."""

    def fail() -> NoReturn:
        raise error

    try:
        meeting = Meeting(_LEAST_JOIN_TIMEOUT)
    except PeerLost:
        raise error from None
    with suppress(type(error)):
        _introduce(meeting, fail)
    raise explain(error, meeting.rank, None, _LEAST_JOIN_TIMEOUT) if meeting.size > 1 else error


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _introduce(meeting: Meeting, find_gpus: Callable[[], Gpus]) -> list[_Member]:
    """Learn where each rank is and what it has, or why it cannot join."""
    gpus, error = {}, None
    try:
        gpus = find_gpus()
        check_interface()
    except Exception as caught:
        error = caught
    members = meeting.gather("member", _Member(socket.gethostname(), gpus, Failure.of(error, meeting.rank)))
    raise_agreed(error, [member.failure for member in members])
    choose_interface(meeting)
    return members


def _place_on_node(members: list[_Member], rank: int) -> tuple[int, int]:
    """This rank's number on its node, and how many are there. Only torchrun is sure to say."""
    here = [other for other, member in enumerate(members) if member.host == members[rank].host]
    return int(os.environ.get("LOCAL_RANK", here.index(rank))), int(os.environ.get("LOCAL_WORLD_SIZE", len(here)))


def _take_device(seen: list[Gpus], rank: int, share_gpus: bool, cleanup: ExitStack) -> torch.device:
    check_one_kind(seen)
    if not seen[rank]:
        return torch.device("cpu")
    index = cleanup.enter_context(least_used_gpu(seen[rank])) if share_gpus else deal_gpus(seen)[rank]
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _start_default_group(meeting: Meeting, device: torch.device, timeout: timedelta) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        _exit_with_launcher()
    hook, backend = sys.excepthook, backend_for(device)
    dist.init_process_group(backend, store=meeting.store, rank=meeting.rank, world_size=meeting.size, timeout=timeout)
    sys.excepthook = hook  # Each start would add another "[rank0]:" to every line of every later traceback.


def _end_default_group(device: torch.device) -> None:
    # After a failure, NCCL would wait here for peers that are stuck in a collective, and the cause would go unsaid.
    if not (device.type == "cuda" and sys.exception()):
        dist.destroy_process_group()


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
