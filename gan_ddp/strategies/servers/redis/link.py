"""What a Redis server and its workers share: a run's keys, and the form of their messages.

    gan_ddp:RUN:server     the live server's session, while it keeps renewing it
    gan_ddp:RUN:requests   a list with at most one request from each worker
    gan_ddp:RUN:ROLE       a net's version and weights; likewise `objective`

Replies are published on a channel for each worker. Every key expires unless the server is alive to renew it.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import redis
import safetensors.torch
import torch
from redis.backoff import NoBackoff
from redis.retry import Retry
from torch import Tensor

from gan_ddp.config.schema import ROLES
from gan_ddp.config.stored import hide_password
from gan_ddp.errors import PeerLost, UserError

PASSWORD_VARIABLE = "GAN_DDP_REDIS_PASSWORD"
KEYS = ("server", "requests", "objective")
POLL_SECONDS = 0.25
_COMMANDS = (
    "PING, SELECT, GET, SET, DEL, HGET, HMGET, HSET, RPUSH, BLPOP, PEXPIRE, PTTL, MULTI, EXEC, EVAL, PUBLISH, "
    "SUBSCRIBE and PUBSUB"
)
_LEAST_SIZE_LIMIT = 2**20  # No Redis can be set to refuse less.


class Link:
    def __init__(self, url: str, timeout_seconds: float) -> None:
        self.timeout, self._shown_url, self._prefix = timeout_seconds, hide_password(url), ""
        self._largest_sent = _LEAST_SIZE_LIMIT
        try:
            if urlsplit(url).fragment or "@" in urlsplit(url).path:
                raise ValueError
            self.client: Any = redis.Redis.from_url(
                url,
                password=os.environ.get(PASSWORD_VARIABLE),
                socket_timeout=timeout_seconds,
                socket_connect_timeout=min(timeout_seconds, 10),
                retry=Retry(NoBackoff(), 0),
            )
        except ValueError:  # Its message may quote the password.
            raise UserError(
                "strategy.url must look like redis://host:6379/0, rediss://host:6380/0 or unix:///path. "
                f"Percent-encode a password in it, or set {PASSWORD_VARIABLE}."
            ) from None
        try:
            self.client.ping()
        except redis.AuthenticationError:
            raise UserError(
                f"Redis at {self._shown_url} wants another password. Put it in strategy.url, or in {PASSWORD_VARIABLE}."
            ) from None
        except redis.ResponseError as error:
            raise self._refusal(error) from None
        except (redis.RedisError, TypeError) as error:  # The second is for an option that the scheme does not take.
            raise UserError(f"Cannot reach Redis at {self._shown_url} ({error}). Check strategy.url.") from None
        self.subscription = self.client.pubsub(ignore_subscribe_messages=True)

    def scope_to(self, run_name: str) -> None:
        """Channels, unlike keys, are shared by all databases, so the name holds that number too."""
        identity = os.path.normpath(run_name), self.client.get_connection_kwargs().get("db", 0)
        self._prefix = f"gan_ddp:{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"

    def key(self, name: str) -> str:
        return f"{self._prefix}:{name}"

    def subscribe(self, channel: str) -> None:
        """Return only once Redis has confirmed it, so that nothing published afterwards is missed."""
        self.subscription.subscribe(self.key(channel))
        self.subscription.get_message(timeout=self.timeout)

    def listeners(self, channel: str) -> int:
        return self.client.pubsub_numsub(self.key(channel))[0][1]

    def live_session(self) -> str | None:
        """A killed server's subscription ends at once, and a frozen one's key expires."""
        session = self.client.get(self.key("server"))
        return session.decode() if session and self.listeners(f"alive:{session.decode()}") else None

    @contextmanager
    def reporting_faults(self) -> Iterator[None]:
        try:
            yield
        except redis.ResponseError as error:
            raise self._refusal(error) from None
        except redis.RedisError as error:
            raise PeerLost(
                f"Lost Redis at {self._shown_url} ({error}). Once it is back, launch the same command again to resume."
            ) from None

    @contextmanager
    def sending(self, message: bytes, content: str) -> Iterator[None]:
        """Redis hangs up on a value that is too large, usually before its reason can be read."""
        try:
            yield
        except (redis.ConnectionError, redis.ResponseError) as error:
            hung_up = isinstance(error, redis.ConnectionError) or "Protocol error" in str(error)
            if hung_up and len(message) > self._largest_sent and self.client.ping():
                raise UserError(
                    f"Redis at {self._shown_url} does not take a value as large as {content}: "
                    f"{len(message) / 2**20:,.1f} MB. Raise its proto-max-bulk-len and client-query-buffer-limit "
                    "above that, or choose another strategy."
                ) from None
            raise
        self._largest_sent = max(self._largest_sent, len(message))

    def close(self) -> None:
        self.subscription.close()
        self.client.close()

    def _refusal(self, error: redis.ResponseError) -> UserError:
        # Without the command's arguments, which may be weights or a password.
        reason = str(error).rpartition(" caused error: ")[2].partition(", with args")[0].partition(" script: ")[0]
        if isinstance(error, redis.OutOfMemoryError) or "maxmemory" in reason:
            remedy = "Raise its maxmemory: it holds both nets, and a gradient from each worker."
        elif re.search("permission|unknown command|can't run|can't access", reason, re.I):
            remedy = f"Allow {_COMMANDS}, on keys and channels that begin with gan_ddp:."
        else:
            remedy = "strategy.url must name a database of a single, writable Redis."
        return UserError(f"Redis at {self._shown_url} refused a command ({reason.rstrip('. ')}). {remedy}")


def encode(header: dict[str, Any], **groups: dict[str, Tensor]) -> bytes:
    """A JSON header and named groups of tensors, as one safetensors file."""
    tensors = {"header": torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8)}
    for group, members in groups.items():
        tensors |= {f"{group}/{name}": tensor.detach().cpu().contiguous() for name, tensor in members.items()}
    return safetensors.torch.save(tensors)


def decode(message: bytes) -> tuple[dict[str, Any], dict[str, Tensor]]:
    tensors = safetensors.torch.load(message)
    return json.loads(bytes(tensors.pop("header").tolist())), tensors


def members(tensors: dict[str, Tensor], group: str, like: dict[str, Tensor]) -> list[Tensor]:
    """A decoded group's tensors, in the order of `like`."""
    return [tensors[f"{group}/{name}"] for name in like]


def weights_key(net: str) -> str:
    return net if net in ROLES else f"net:{net}"
