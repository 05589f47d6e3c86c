"""A capture that fails leaves eager updates a sound generator and allocator."""

import gc
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from launching import Job
from torch.torch_version import TorchVersion

from gan_ddp.errors import is_out_of_memory
from gan_ddp.training.replay.capture import capture


def failing_when_captured(is_capturing, deed):
    return SimpleNamespace(generators=[], compute=lambda: deed() if is_capturing() else None)


@pytest.fixture
def cuda(monkeypatch):
    """A stand-in that notes all calls."""
    stand_in = MagicMock()
    stand_in.current_device.return_value = 0
    monkeypatch.setattr(torch, "cuda", stand_in)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", stand_in.end_allocating, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_releasePool", stand_in.release, raising=False)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    return stand_in


@pytest.mark.parametrize(
    ("version", "is_broken", "releases"),
    [("2.11.0+cu128", True, 1), ("2.13.1", True, 1), ("2.14.0.dev20260801", True, 0), ("2.11.0", False, 0)],
)
def test_the_pool_is_released_once_and_the_first_error_is_told(cuda, monkeypatch, version, is_broken, releases):
    """Torch itself releases it from 2.14 on, and always if the capture could be ended."""
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    graph = cuda.CUDAGraph.return_value
    graph.capture_end.side_effect = RuntimeError("a previous error") if is_broken else None
    cuda.end_allocating.side_effect = None if version < "2.13" else RuntimeError("not currently recording")
    with pytest.raises(ZeroDivisionError):
        capture([failing_when_captured(lambda: graph.capture_begin.called, lambda: 1 / 0)])
    assert graph.capture_end.call_count == 1
    assert (cuda.end_allocating.call_count, cuda.release.call_count) == (is_broken, releases)
    assert cuda.default_generators[0].graphsafe_set_state.called == is_broken
    assert torch.backends.cudnn.benchmark


def test_cudnn_tunes_before_the_capture_and_not_in_it(cuda):
    tuning = []
    update = SimpleNamespace(generators=[], compute=lambda: tuning.append(torch.backends.cudnn.benchmark))
    capture([update])
    assert [*tuning, torch.backends.cudnn.benchmark] == [True, False, True]
    assert update.play is cuda.CUDAGraph.return_value.replay


def break_a_capture():
    before = torch.cuda.memory_reserved()
    update = failing_when_captured(
        torch.cuda.is_current_stream_capturing, lambda: (torch.ones(2**28, device="cuda"), torch.cuda.synchronize())
    )
    with pytest.raises(RuntimeError, match="captur"):
        capture([update])
    assert torch.randn(2**28, device="cuda").std().item() == pytest.approx(1, abs=0.01)
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before < 2**28  # Each of the two tensors had four times that.


@pytest.mark.cuda
def test_a_broken_capture_gives_all_back():
    Job(break_a_capture).expect(0)


@pytest.mark.parametrize(
    ("message", "is_memory"),
    [
        ("FIND was unable to find an engine to execute this computation", True),
        ("GET was unable to find an engine to execute this computation", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", False),
    ],
)
def test_the_libraries_words_for_out_of_memory(message, is_memory):
    assert is_out_of_memory(RuntimeError(message)) == is_memory
