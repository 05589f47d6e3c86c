"""A synchronous parameter server over `torch.distributed.rpc`.

A penalty cannot be differentiated across an RPC call, so each worker finds its gradient g locally. The server then
sends its parameters p inside a distributed autograd context, and the worker answers with the sum of p * g, whose
gradient is g.
"""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.autograd as dist_autograd
from torch import Tensor, nn, optim
from torch.distributed import rpc

from gan_ddp.distributed.group import Group
from gan_ddp.errors import PeerLost, UserError
from gan_ddp.strategies.base import StrategySetup
from gan_ddp.strategies.optimizers import OptimizerFactory
from gan_ddp.strategies.rpc_optimizer import ScheduledDistributedOptimizer
from gan_ddp.strategies.servers.synchronous import SynchronousServer
from gan_ddp.strategies.stepping import GuardedOptimizer
from gan_ddp.strategies.tensors import gradient_norm, overwrite

# What a worker's main thread leaves for its RPC threads: "gradients", "buffers" and "weights".
_outbox: dict[str, list[Tensor]] = {}


def _answer(parameters: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    products = [(parameter * each).sum() for parameter, each in zip(parameters, _outbox["gradients"], strict=True)]
    return torch.stack(products).sum(), _outbox["buffers"]


def _receive(values: list[Tensor]) -> None:
    overwrite(_outbox["weights"] + _outbox["buffers"], values)


class _OwnedOptimizer(GuardedOptimizer):
    def __init__(self, weights: dict[str, Tensor], factory: OptimizerFactory) -> None:
        # Gradients that come over RPC need not have the strides that a fused step relies on.
        unfused = partial(factory, fused=False) if getattr(factory, "keywords", {}).get("fused") else factory

        def build(parameters: list[Tensor]) -> optim.Optimizer:
            self.distributed = ScheduledDistributedOptimizer(unfused, [rpc.RRef(each) for each in parameters])
            return self.distributed.remote_optimizers[0].local_value().optim

        super().__init__(weights, build)


class RpcServer(SynchronousServer):
    def __init__(self, world: Group) -> None:
        if world.device.type != "cpu":
            raise UserError("Distributed autograd runs on the CPU only. Use strategy.name=ps, or train.device=cpu.")
        super().__init__(world)
        self._started = False

    def build_optimizers(self, nets: dict[str, nn.Module], setup: StrategySetup) -> None:
        self._start_rpc()
        super().build_optimizers(nets, setup)

    def close(self, failed: bool) -> None:
        _outbox.clear()
        self.optimizers.clear()
        if self._started:
            rpc.shutdown(graceful=not failed)
            if not failed:
                self.group.barrier()  # A worker is still reading the server's store until its own shutdown returns.

    def _start_rpc(self) -> None:
        # A store of its own, as the launcher's may hold the addresses of an earlier attempt.
        host, leader = os.environ.get("MASTER_ADDR", "localhost"), self.group.is_leader
        self._store = dist.TCPStore(host, 0, None, True, wait_for_workers=False, multi_tenant=True) if leader else None
        port = self.group.share(self._store.port if self._store else 0)
        options = rpc.TensorPipeRpcBackendOptions(
            num_worker_threads=4, rpc_timeout=self.group.timeout.total_seconds(), init_method=f"tcp://{host}:{port}"
        )
        with warnings.catch_warnings(action="ignore"):  # It warns of torch's own deprecated calls.
            rpc.init_rpc(f"rank{self.group.rank}", None, self.group.rank, self.group.size, options)
        self._started = True

    def _build_optimizer(self, role: str) -> GuardedOptimizer:
        return _OwnedOptimizer(self.weights[role], self.setup.optimizers[role])

    def _serve(self, role: str, zeros: list[Tensor]) -> Tensor:
        optimizer, weights, buffers = self.optimizers[role], self._weights(role), self._buffers(role)
        assert isinstance(optimizer, _OwnedOptimizer)
        workers = range(1, self.group.size)
        self.group.barrier()
        with _reporting_lost_workers():
            with dist_autograd.context() as context:
                views = [weight.view_as(weight) for weight in weights]  # A Parameter would arrive cut from its graph.
                calls = [rpc.rpc_async(worker, _answer, (views,)) for worker in workers]
                products, worker_buffers = zip(*torch.futures.wait_all(calls), strict=True)
                dist_autograd.backward(context, [torch.stack(products).mean()])
                norm = gradient_norm(gradients := dist_autograd.get_gradients(context).values())
                self._clip_(role, gradients, norm)
                optimizer.distributed.step(context)
            overwrite(buffers, [torch.stack(each).double().mean(0) for each in zip(*worker_buffers, strict=True)])
            state = [tensor.detach() for tensor in weights + buffers]
            torch.futures.wait_all([rpc.rpc_async(worker, _receive, (state,)) for worker in workers])
        self.group.barrier()
        return norm

    def _submit(self, role: str, gradients: list[Tensor]) -> None:
        _outbox.update(gradients=gradients, buffers=self._buffers(role), weights=self._weights(role))
        self.group.barrier()
        self.group.barrier()  # Between the two, the server makes its calls.


@contextmanager
def _reporting_lost_workers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLost(
            f"The server lost contact with a worker ({str(error).strip().splitlines()[0]}). "
            "Launch the same command again to resume."
        ) from error
