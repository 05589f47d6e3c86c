"""How an error on one rank reaches the others, with its cause."""

import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist

from gan_ddp.errors import LocalError, LocalMistake, PeerLost, TrainingError, UserError

# How long a failing rank waits for the others to hear it.
_PATIENCE = timedelta(seconds=10)
_LOST_PEER = re.compile(r"gloo/transport|Connection (closed|reset) by|Timed out waiting|NCCL.*(timeout|remote)", re.I)
_AGREED = "_failures_by_rank"  # On an error that all ranks already know of.
_NEVER_SENT = 2**30  # A tag.


@dataclass(frozen=True)
class Failure:
    """An error, in a form that can be sent."""

    rank: int
    cause: str
    is_mistake: bool
    host: str = field(default_factory=socket.gethostname)

    @classmethod
    def of(cls, error: Exception | None, rank: int) -> "Failure | None":
        """None also for an error that only passes on another rank's."""
        if error is None:
            return None
        if (agreed := getattr(error, _AGREED, None)) is not None:
            return next((each for each in agreed if each and each.rank == rank), None)
        cause = str(error) if isinstance(error, UserError | TrainingError) else f"{type(error).__name__}: {error}"
        return cls(rank, cause, isinstance(error, UserError))

    def as_error(self) -> Exception:
        kind = UserError if self.is_mistake else TrainingError
        return kind(f"Rank {self.rank} on {self.host} failed: {self.cause}")


Failures = Sequence[Failure | None]  # By rank.


def raise_agreed(error: Exception | None, failures: Failures) -> None:
    """If any rank has failed, raise this one's error or else the first. Every rank holds the same `failures`."""
    if error is None and (first := next(filter(None, failures), None)):
        error = UserError(first.cause) if first.is_mistake else first.as_error()
    if error is not None:
        vars(error)[_AGREED] = failures
        raise error


def explain(error: Exception, rank: int, last_words: "LastWords | None", timeout: timedelta) -> Exception:
    """What a rank should raise as it leaves the others: the cause, and whose it is."""
    own = None if _is_loss(error) and not hasattr(error, _AGREED) else Failure.of(error, rank)
    failures = vars(error).pop(_AGREED, None)
    is_frozen = own is None and "Timed out waiting" in str(error)  # Then nobody would answer.
    if failures is None and last_words and not is_frozen:
        failures = last_words.exchange(own)

    if own is None:
        if first := next(filter(None, failures or ()), None):
            return first.as_error()
        if isinstance(error, PeerLost):
            return error
        return PeerLost(
            f"Rank {rank} lost contact with another rank, which died or did not answer within "
            f"{timeout.total_seconds():g} s (train.timeout_seconds). Launch the same command again to resume. "
            "If a net of your own skips a batch norm on some passes, set train.sync_batchnorm=false."
        )
    if not isinstance(error, UserError | TrainingError):  # Its traceback is what helps.
        error.add_note(f"This happened on rank {rank}, on {own.host}.")
        return error
    if rank == 0 or (failures and all(each and each.cause == own.cause for each in failures)):
        return error
    if failures is None:  # No other rank will say it.
        return (LocalMistake if own.is_mistake else LocalError)(str(own.as_error()))
    return own.as_error()


def _is_loss(error: Exception) -> bool:
    if isinstance(error, UserError | TrainingError):
        return isinstance(error, PeerLost)
    return isinstance(error, dist.DistError) or (
        isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error)))
    )


class LastWords:
    """A channel that is kept free, so that a failing rank can be heard whichever collective the others are in."""

    def __init__(self, timeout: timedelta) -> None:
        self._channel = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))
        self._channel.set_timeout(min(timeout, _PATIENCE))
        self._others: list[dist.ProcessGroup] = []
        self._heard: list[Failures | None] = []

    def watch(self, *channels: dist.ProcessGroup) -> None:
        """Note channels on which other ranks may wait for this one."""
        self._others += [channel for channel in channels if dist.get_backend(channel) == "gloo"]

    def exchange(self, own: Failure | None) -> Failures | None:
        """Wake the ranks that wait for this one, and compare failures. None if some rank does not take part."""
        if not self._heard:
            for channel in self._others:
                with suppress(RuntimeError):  # gloo has no `abort`, but it closes a channel on which a wait times out.
                    channel.recv_anysource([torch.empty(1)], _NEVER_SENT).wait(timedelta(milliseconds=1))
            failures: list[Failure | None] = [None] * self._channel.size()
            try:
                dist.all_gather_object(failures, own, group=self._channel)
                self._heard.append(failures)
            except RuntimeError:
                self._heard.append(None)
        return self._heard[0]
