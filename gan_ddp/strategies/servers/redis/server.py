"""The server of the asynchronous strategy. It applies each gradient as it arrives, and keeps the run folder."""

import json
import threading
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar

import redis
import torch
from torch import Tensor, nn

from gan_ddp import console
from gan_ddp.distributed.group import Group
from gan_ddp.errors import PeerLost, UserError
from gan_ddp.strategies.base import Closure, Gradients, Outcome, Strategy, StrategySetup, norm_key
from gan_ddp.strategies.servers.redis.link import KEYS, POLL_SECONDS, Link, decode, encode, members, weights_key
from gan_ddp.strategies.servers.redis.private import PrivateRedis
from gan_ddp.strategies.tensors import gradient_norm, laid_out_like, overwrite, stored_buffers


class RedisServer(Strategy):
    """A step is complete when some worker has been through all its phases, and its update of G was not too stale."""

    statistic_names: ClassVar[set[str]] = {"staleness"}

    def __init__(self, alone: Group, link: Link, max_staleness: int, private: PrivateRedis | None, launch: str) -> None:
        super().__init__(alone)
        self.workers, self.counters = None, {"dropped_gradients": 0, "rejected_gradients": 0}
        self._link, self._max_staleness, self._private, self._launch = link, max_staleness, private, launch
        self._session, self._closing = uuid.uuid4().hex, threading.Event()
        self._renewer = threading.Thread(target=self._renew_keys, name="redis-keys", daemon=True)
        self._versions: Counter[str] = Counter()
        self._statistics: dict[str, list[float]] = defaultdict(list)
        self._failure: PeerLost | UserError | None = None

    def check(self, run_name: str, micro_batches: int) -> None:
        self._run_name = run_name
        self._link.scope_to(run_name)

    def build_optimizers(self, nets: dict[str, nn.Module], setup: StrategySetup) -> None:
        super().build_optimizers(nets, setup)
        with self._link.reporting_faults():
            if self._link.live_session():
                raise UserError(
                    f"This Redis already has a server for {self._run_name}. Add strategy.role=worker to join it, "
                    "or choose another run.dir."
                )

    def begin_step(self, step: int, last: bool) -> int | None:
        try:
            with self._link.reporting_faults():
                if self._renewer.ident is None:
                    self._last_ticket = step - 1
                    self._announce()
                return step if self._serve_step(last) else None
        except (PeerLost, UserError) as error:
            if not any(self._versions.values()):  # There is nothing new to save.
                raise
            self._failure = error  # Raised in `close`, after the loop has saved what there is.
            return None

    def update(self, phase: str, role: str, closures: Sequence[Closure]) -> Outcome:
        return self.apply(phase, role, Gradients({}, {}))

    def apply(self, phase: str, role: str, gradients: Gradients) -> Outcome:
        """The updates have happened by now. This hands over what they reported."""
        device, statistics = self.group.device, self._statistics
        means = {name: torch.tensor(sum(values) / len(values), device=device) for name, values in statistics.items()}
        statistics.clear()
        return Outcome(means, torch.tensor(self._step_was_finite, device=device))

    def close(self, failed: bool) -> None:
        self._closing.set()
        with suppress(redis.RedisError):
            if self._renewer.is_alive():
                self._renewer.join(POLL_SECONDS)
            if not (failed or self._failure):
                self._link.client.publish(self._link.key("workers"), json.dumps({"finished": True}))
            elif self._renewer.ident is None:  # Its workers are still waiting for it to appear.
                self._link.client.publish(self._link.key("workers"), json.dumps({"failed": self._launch}))
            if self._failure is None and self._link.live_session() == self._session:
                self._link.client.delete(*self._keys)
            deadline = time.monotonic() + self._link.timeout
            while self._private and not (failed or self._failure) and time.monotonic() < deadline:
                if not self._link.listeners("workers"):
                    break
                time.sleep(POLL_SECONDS / 5)
        self._link.close()
        if self._private:
            self._private.stop()
        if self._failure and not failed:
            raise self._failure

    def _announce(self) -> None:
        self._link.client.delete(*self._keys)
        for role in self.nets:
            self._publish_weights(role)
        setup = self.setup
        self._publish(
            "objective",
            encode({"identity": setup.identity}, buffers=setup.objective_buffers, frozen=setup.frozen_state),
        )
        self._link.subscribe(f"alive:{self._session}")
        self._link.client.set(self._link.key("server"), self._session, px=self._lifetime)
        self._renewer.start()

    @property
    def _keys(self) -> list[str]:
        return [self._link.key(name) for name in (*KEYS, *map(weights_key, self.nets))]

    @property
    def _lifetime(self) -> int:
        return round(self._link.timeout * 1000)

    def _renew_keys(self) -> None:
        with suppress(redis.RedisError):  # The main thread meets the same error, and reports it.
            while not self._closing.wait(min(self._link.timeout / 4, 10)):
                for key in self._keys:
                    self._link.client.pexpire(key, self._lifetime)

    def _publish_weights(self, role: str) -> None:
        net = self.nets[role]
        state = dict(net.named_parameters()) | stored_buffers(net) | self.beside_nets[role]
        self._publish(weights_key(role), encode({}, state=state), self._versions[role])

    def _publish(self, name: str, message: bytes, version: int = 0) -> None:
        key = self._link.key(name)
        transaction = self._link.client.pipeline().hset(key, mapping={"version": version, "message": message})
        with self._link.sending(message, f"the {name}"):
            transaction.pexpire(key, self._lifetime).execute()

    def _serve_step(self, last: bool) -> bool:
        """Answer requests until a worker completes a step. False if asked to stop first."""
        while (request := self._next_request()) is not None:
            header, tensors = request
            if header["kind"] == "gradient":
                self._reply(header, {"verdict": self._take_gradient(header, tensors)})
                continue
            self._last_ticket += 1
            if not (header["completed"] and last):
                self._reply(header, {"step": self._last_ticket})
            if header["completed"]:
                buffers = self.setup.objective_buffers
                overwrite(buffers.values(), members(tensors, "buffers", buffers))
                self._step_was_finite = header["finite"]
                return True
        return False

    def _next_request(self) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
        deadline = time.monotonic() + self._link.timeout
        while not self.setup.stop_requested():
            if popped := self._link.client.blpop(self._link.key("requests"), POLL_SECONDS):
                return decode(popped[1])
            if time.monotonic() > deadline:
                raise PeerLost(
                    f"No worker has been heard from for {self._link.timeout:g} s (train.timeout_seconds). Launch the "
                    "same command again to resume, and start workers with strategy.role=worker."
                )
        return None

    def _reply(self, header: dict[str, Any], reply: dict[str, Any]) -> None:
        self._link.client.publish(self._link.key(f"worker:{header['worker']}"), json.dumps(reply))

    def _take_gradient(self, header: dict[str, Any], tensors: dict[str, Tensor]) -> str:
        role, worker = header["role"], header["worker"]
        weights, buffers = self.weights[role], stored_buffers(self.nets[role])
        gradients = members(tensors, "gradients", weights)
        norm, staleness = gradient_norm(gradients), self._versions[role] - header["version"]
        if not norm.isfinite():
            self.counters["rejected_gradients"] += 1
            console.warn(f"Rejected a non-finite {role} gradient from worker {worker}.")
            return "rejected"
        self._note({f"worker/{worker}/{norm_key(role)}": norm.item(), f"worker/{worker}/staleness": staleness})
        if staleness > self._max_staleness:
            self.counters["dropped_gradients"] += 1
            return "dropped"
        for weight, gradient in zip(weights.values(), gradients, strict=True):
            weight.grad = laid_out_like(weight, gradient)
        self._clip_(role, self.optimizers[role].gradients(), norm)
        self.optimizers[role].step(norm.isfinite().to(self.group.device))
        overwrite(buffers.values(), members(tensors, "buffers", buffers))
        self._versions[role] += 1
        self._publish_weights(role)
        self._note(header["statistics"] | {norm_key(role): norm.item(), "staleness": staleness})
        return "applied"

    def _note(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._statistics[name].append(value)
