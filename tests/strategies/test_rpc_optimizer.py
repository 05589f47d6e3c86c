"""The optimizer wrapper on its own: one process owns a parameter, and another trains it."""

import os

import pytest
import torch
import torch.distributed.autograd as dist_autograd
from launching import Job
from torch.distributed import rpc
from torch.optim.lr_scheduler import ReduceLROnPlateau

from gan_ddp.strategies.rpc_optimizer import ScheduledDistributedOptimizer


def new_parameter():
    return torch.tensor([1.0, -2.0], requires_grad=True)


def build(parameters):
    optimizer = ScheduledDistributedOptimizer(torch.optim.Adam, parameters, lr=0.1)
    optimizer.set_scheduler(ReduceLROnPlateau, factor=0.5, patience=1)
    return optimizer


def drive():
    used, idle = (rpc.remote("rank0", new_parameter) for _ in range(2))
    optimizer, local = build([used, idle]), new_parameter()
    reference = torch.optim.Adam([local], lr=0.1)
    plateau = ReduceLROnPlateau(reference, factor=0.5, patience=1)
    for step, metric in enumerate([3, 3, 3, 3, 3, 2]):
        with dist_autograd.context() as context:
            loss = used.to_here().square().sum() + (idle.to_here().sum() if step == 0 else 0)
            dist_autograd.backward(context, [loss])
            optimizer.step(context)
        optimizer.step_scheduler(metric)
        reference.zero_grad()
        local.square().sum().backward()
        reference.step()
        plateau.step(metric)
        if step == 3:
            state, optimizer = optimizer.state_dict(), build([used, idle])
            optimizer.load_state_dict(state)
    torch.testing.assert_close(used.to_here(), local)
    torch.testing.assert_close(idle.to_here(), new_parameter() - 0.1)  # A stale gradient would have moved it on.
    assert optimizer.learning_rates() == pytest.approx([0.025])


def be_rank():
    rank = int(os.environ["RANK"])
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=2)
    try:
        if rank == 1:
            drive()
    finally:
        rpc.shutdown()


def test_matches_a_local_optimizer_with_its_scheduler_across_a_restore():
    Job(be_rank, ranks=2).expect(0)
