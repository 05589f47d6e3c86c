"""The one part of replaying that is CUDA's own."""

import warnings
from collections.abc import Sequence

import torch

from gan_ddp.training.replay.update import Update


def capture(updates: Sequence[Update]) -> None:
    """Give each update a CUDA graph. They share their memory, as they run one at a time and in this order."""
    side, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
    noise = torch.cuda.default_generators[torch.cuda.current_device()]
    sound_noise, debug_mode = noise.clone_state(), torch.cuda.get_sync_debug_mode()
    torch.cuda.synchronize()
    with torch.cuda.stream(side), warnings.catch_warnings(action="ignore"):
        # The rehearsal makes this stream's workspaces. A wait for the device fails here, and not in mid-capture.
        torch.cuda.set_sync_debug_mode("error")
        try:
            for update in updates:
                update.compute()
        finally:
            torch.cuda.set_sync_debug_mode(debug_mode)
            torch.cuda.synchronize()
        try:
            for update in updates:
                graph = torch.cuda.CUDAGraph()
                # Each replay then reads their seeds afresh. Newer versions find the generators by themselves.
                for generator in update.generators if hasattr(graph, "register_generator_state") else ():
                    graph.register_generator_state(generator)
                # Other threads go on calling CUDA: one pins the next batch, and NCCL's watchdog polls.
                with torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"):
                    update.compute()
                update.play = graph.replay
        except RuntimeError:
            noise.graphsafe_set_state(sound_noise)  # A broken capture would leave it unusable for eager updates.
            raise
