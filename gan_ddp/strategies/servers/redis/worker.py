"""A worker of the asynchronous strategy. It trains on whole batches, at its own pace, and may come and go."""

import json
import os
import socket
import time
import uuid
from collections import defaultdict
from typing import Any

from torch import Tensor

from gan_ddp.distributed.group import Group
from gan_ddp.errors import PeerLost, UserError
from gan_ddp.strategies.base import Gradients, Outcome, Strategy
from gan_ddp.strategies.servers.redis.link import POLL_SECONDS, Link, decode, encode, members, weights_key
from gan_ddp.strategies.tensors import gradient_norm, overwrite, stored_buffers

# Only for the server that we know, so that no request outlives it or reaches its successor.
_PUSH = """
if redis.call('GET', KEYS[1]) == ARGV[1] then
    redis.call('RPUSH', KEYS[2], ARGV[2])
    redis.call('PEXPIRE', KEYS[2], math.max(redis.call('PTTL', KEYS[1]), 1))
end
"""


class RedisWorker(Strategy):
    def __init__(self, alone: Group, link: Link, launch: str) -> None:
        super().__init__(alone)
        self.keeps_records, self._link, self._launch = False, link, launch
        self._name = f"{socket.gethostname()}-{os.getpid()}-{uuid.uuid4().hex[:4]}"
        self._versions: dict[str, int] = defaultdict(lambda: -1)
        self._verdicts: list[tuple[str, str]] = []  # Of this step's gradients.
        self._run_is_over, self._session = False, ""

    def check(self, run_name: str, micro_batches: int) -> None:
        # Listening before the ranks next meet, a worker cannot miss a server that has nothing left to do.
        self._run_name = run_name
        self._link.scope_to(run_name)
        with self._link.reporting_faults():
            self._link.subscribe(f"worker:{self._name}")
            self._link.subscribe("workers")
            self._push(b"")  # Without a session this does nothing, but a Redis that forbids scripts says so now.

    def begin_step(self, step: int, last: bool) -> int | None:
        """The server hands out the numbers, and says when the run is over."""
        with self._link.reporting_faults():
            if not self._session:
                self._join()
            if (reply := self._request(self._report(), buffers=self.setup.objective_buffers)) is None:
                return None
            self._verdicts = []
            for role in self.nets:
                self._pull(role)
        return reply["step"]

    def apply(self, phase: str, role: str, gradients: Gradients) -> Outcome:
        own, statistics = gradients.by_name, gradients.statistics
        self.loss_scales[role].unscale_(list(own.values()))
        finite = gradient_norm(own.values()).isfinite()
        self.loss_scales[role].update(finite)
        header: dict[str, Any] = {"kind": "gradient", "role": role, "version": self._versions[role]}
        header["statistics"] = {name: value.item() for name, value in statistics.items()}
        with self._link.reporting_faults():
            if reply := self._request(header, gradients=own, buffers=stored_buffers(self.nets[role])):
                self._verdicts.append((role, reply["verdict"]))
                self._pull(role)
        return Outcome({}, finite)

    def close(self, failed: bool) -> None:
        self._link.close()

    def _holds_optimizers(self) -> bool:
        return False

    def _join(self) -> None:
        deadline = time.monotonic() + self._link.timeout
        while not (session := self._link.live_session()):
            self._listen()
            if self._run_is_over or self.setup.stop_requested():
                self._run_is_over = True
                return
            if time.monotonic() > deadline:
                raise PeerLost(
                    f"No server for {self._run_name} appeared within {self._link.timeout:g} s. "
                    "Start it with the same run.dir and strategy.url, and without strategy.role=worker."
                )
        self._session = session
        if message := self._link.client.hget(self._link.key("objective"), "message"):
            header, tensors = decode(message)
            if header["identity"] != self.setup.identity:
                raise UserError(
                    f"The server of {self._run_name} has another model, loss, data, batch size or seed. "
                    "Launch a worker with the server's own command, plus strategy.role=worker."
                )
            for name, state in [("buffers", self.setup.objective_buffers), ("frozen", self.setup.frozen_state)]:
                overwrite(state.values(), members(tensors, name, state))

    def _report(self) -> dict[str, Any]:
        """The request for a step, which also tells how the last one went."""
        of_generator = [verdict for role, verdict in self._verdicts if role == "generator"]
        decisive = of_generator or [verdict for _, verdict in self._verdicts]  # D may be learning alone.
        finite = all(verdict != "rejected" for _, verdict in self._verdicts)
        return {"kind": "step", "completed": bool(decisive) and decisive[0] != "dropped", "finite": finite}

    def _request(self, header: dict[str, Any], **groups: dict[str, Tensor]) -> dict[str, Any] | None:
        """Wait for the server's reply for as long as it lives. None once the run is over."""
        if self._run_is_over:
            return None
        self._push(encode(header | {"worker": self._name}, **groups))
        while not (reply := self._listen()) and not self._run_is_over:
            if self._link.live_session() != self._session:
                while self._listen():  # It may have said goodbye in the meantime.
                    pass
                if not self._run_is_over:
                    raise PeerLost(f"The server of {self._run_name} is gone. Launch it again to resume the run.")
        return reply

    def _push(self, request: bytes) -> None:
        keys = self._link.key("server"), self._link.key("requests")
        with self._link.sending(request, "a gradient"):
            self._link.client.eval(_PUSH, 2, *keys, self._session, request)

    def _listen(self) -> dict[str, Any] | None:
        if (message := self._link.subscription.get_message(timeout=POLL_SECONDS)) is None:
            return None
        reply = json.loads(message["data"])
        if "failed" in reply:
            if reply["failed"] == self._launch:
                raise PeerLost(f"The server of {self._run_name}, rank 0, failed to start. Its log says why.")
            return None  # Another launch's, which may have been refused as a second server.
        self._run_is_over |= "finished" in reply
        return None if self._run_is_over else reply

    def _pull(self, role: str) -> None:
        key, net = self._link.key(weights_key(role)), self.nets[role]
        if self._link.client.hget(key, "version") == str(self._versions[role]).encode():
            return
        version, message = self._link.client.hmget(key, "version", "message")
        if message is not None:  # Else the run has just ended.
            state: dict[str, Tensor] = dict(net.named_parameters()) | stored_buffers(net) | self.beside_nets[role]
            overwrite(state.values(), members(decode(message)[1], "state", state))
            self._versions[role] = int(version)
