"""Properties of how a batch is split."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gan_ddp.config.schema import TrainConfig
from gan_ddp.distributed.draws import Draws
from gan_ddp.training.feed import Shard


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.integers(1, 9), st.integers(1, 20), st.integers(1, 25), st.integers(0, 2**40))
def test_micro_batches_draw_together_what_one_batch_does(workers, per_worker, limit, seed):
    size = workers * per_worker
    config = TrainConfig(batch_size=size, micro_batch_size=limit)
    pieces = [rows for worker in range(workers) for rows in Shard.of_worker(config, worker, workers).micro_rows]
    assert all(0 < rows.stop - rows.start <= limit for rows in pieces)
    whole = Draws((seed, 1), size).normal(3)
    assert torch.equal(torch.cat([Draws((seed, 1), size, rows).normal(3) for rows in pieces]), whole)
    assert len(whole.unique(dim=0)) == size
    assert not torch.equal(whole, Draws((seed, 2), size).normal(3))
