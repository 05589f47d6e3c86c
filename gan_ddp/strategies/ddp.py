"""The default strategy: every rank holds all nets, and DDP averages their gradients."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import record_function

from gan_ddp.distributed.group import Group
from gan_ddp.distributed.wrapping import reaching_every_weight, wrap
from gan_ddp.strategies.base import Closure, Gradients, Outcome, Strategy, add_statistics, gradient_or_zeros, norm_key
from gan_ddp.strategies.tensors import gradient_norm


class DDPStrategy(Strategy):
    def __init__(self, world: Group, bucket_megabytes: float, compress_gradients: bool) -> None:
        super().__init__(world)
        self._bucket_megabytes, self._compress_gradients = bucket_megabytes, compress_gradients
        self._armed: set[nn.Module] = set()  # Wrappers that the micro-batch in hand has called.

    def wrap(self, net: nn.Module) -> nn.Module:
        wrapped = wrap(net, process_group=self.group.tensors, bucket_cap_mb=self._bucket_megabytes)
        wrapped.register_forward_pre_hook(lambda own, _: self._armed.add(own) if torch.is_grad_enabled() else None)
        if self._compress_gradients:
            cast(DistributedDataParallel, wrapped).register_comm_hook(self.group.tensors, _average_as_bf16)
        return wrapped

    def update(self, phase: str, role: str, closures: Sequence[Closure]) -> Outcome:
        """Each closure runs an operation on one micro-batch. DDP averages the gradients during the last backward."""
        net = cast(DistributedDataParallel, self.nets[role])
        statistics: dict[str, Tensor] = {}
        self._clear_gradients(role)
        for closure in closures:
            self._armed.clear()
            with nullcontext() if closure is closures[-1] else net.no_sync():
                loss, own = closure()
                loss = reaching_every_weight(loss, self.weights[role].values())
                with record_function("backward"):
                    self.loss_scales[role].scale(loss).backward()
            add_statistics(statistics, own)
        # DDP sees neither a loss term's own weights, nor a net of which only parts were called.
        for weight in (self.beside_nets if net in self._armed else self.weights)[role].values():
            weight.grad = self._average_(gradient_or_zeros(weight))
        return self._step(phase, role, statistics)

    def apply(self, phase: str, role: str, gradients: Gradients) -> Outcome:
        """A replayed update goes round DDP, and its gradients are averaged here."""
        assert gradients.flat is not None
        self._average_(gradients.flat)
        for name, weight in self.weights[role].items():
            weight.grad = gradients.by_name[name]
        return self._step(phase, role, gradients.statistics)

    def _step(self, phase: str, role: str, statistics: dict[str, Tensor]) -> Outcome:
        optimizer, loss_scale = self.optimizers[role], self.loss_scales[role]
        loss_scale.unscale_(optimizer.gradients())  # The scale is 1, except in fp16.
        # One rank's infinity is in every rank's average, so all decide alike with no further collective.
        norm = self._gradient_norm(role)
        finite = norm.isfinite()
        statistics = statistics | self._before_step(phase, role, norm) | {norm_key(role): norm}
        self._clip_(role, optimizer.gradients(), norm)
        optimizer.step(finite)  # The torch optimizer's step if `finite`, and then its zero_grad.
        loss_scale.update(finite)
        return Outcome(statistics, finite)

    def _gradient_norm(self, role: str) -> Tensor:
        return gradient_norm(self.optimizers[role].gradients())

    def _before_step(self, phase: str, role: str, norm: Tensor) -> dict[str, Tensor]:
        """A last chance to change the optimizer's options, with the averaged gradient at hand."""
        return {}

    def _average_(self, gradient: Tensor) -> Tensor:
        if self._compress_gradients:
            return gradient.copy_(self.group.sum_(gradient.to(torch.bfloat16) / self.group.size))
        return self.group.sum_(gradient.div_(self.group.size)) if self.group.size > 1 else gradient


def _average_as_bf16(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    # Under its own name, DDP refuses this hook in a build without NCCL, though gloo can run it.
    return bf16_compress_hook(group, bucket)
