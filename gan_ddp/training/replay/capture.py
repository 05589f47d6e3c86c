"""The one part of replaying that is CUDA's own."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch

from gan_ddp.backend.torch_internals import release_failed_capture
from gan_ddp.training.replay.update import Update


def capture(updates: Sequence[Update]) -> None:
    """Give each update a CUDA graph. They share their memory, as they run one at a time and in this order."""
    pool = torch.cuda.graph_pool_handle()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), warnings.catch_warnings(action="ignore"), ExitStack() as restore:
        _warm_up(updates)
        # cuDNN keeps the plans that it has tuned. If one's workspace no longer fits, tuning again would break the
        # capture, where a guess does not.
        restore.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        torch.backends.cudnn.benchmark = False
        for update in updates:
            update.play = _record(update, pool)


def _warm_up(updates: Sequence[Update]) -> None:
    """This makes the stream's workspaces. A wait for the device fails here, and not in mid-capture."""
    debug_mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for update in updates:
            update.compute()
    finally:
        torch.cuda.set_sync_debug_mode(debug_mode)
        torch.cuda.synchronize()
    torch.cuda.empty_cache()  # The pool cannot use cached blocks, and none can be freed during a capture.


def _record(update: Update, pool: Any) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph(keep_graph=True)  # Or `capture_end` would also instantiate, and fail in two ways.
    # Each replay then reads their seeds afresh. Newer versions find the generators by themselves.
    for generator in update.generators if hasattr(graph, "register_generator_state") else ():
        graph.register_generator_state(generator)
    noise = torch.cuda.default_generators[torch.cuda.current_device()]
    sound_noise = noise.clone_state()

    def end() -> None:
        try:
            graph.capture_end()
        except RuntimeError:  # Eager updates must find the generator and the allocator out of their capturing modes.
            noise.graphsafe_set_state(sound_noise)
            release_failed_capture(pool)
            raise

    # Other threads go on calling CUDA: one pins the next batch, and NCCL's watchdog polls.
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        update.compute()
    except BaseException:
        with suppress(RuntimeError):  # It would only say that something went wrong before.
            end()
        raise
    end()
    graph.instantiate()
    return graph.replay
