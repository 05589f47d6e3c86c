"""Fitting the process to its hardware: precision, threads, kernels and the allocator."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gan_ddp.backend.tf32 import tf32
from gan_ddp.backend.torch_internals import cpu_has_bf16
from gan_ddp.config.schema import TrainConfig
from gan_ddp.distributed.group import Group
from gan_ddp.distributed.world import usable_cores

_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Precision:
    name: str
    device: torch.device

    @classmethod
    def choose(cls, wanted: str, group: Group) -> "Precision":
        if wanted == "auto":
            wanted = "fp32" if group.any(not has_native_bf16(group.device)) else "bf16"
        return cls(wanted, group.device)

    @property
    def dtype(self) -> torch.dtype:
        """The type of weights and inputs."""
        return torch.float64 if self.name == "fp64" else torch.float32

    @property
    def half_type(self) -> torch.dtype | None:
        return _AUTOCAST_TYPES.get(self.name)

    def on_host(self) -> "Precision":
        return Precision("fp64" if self.name == "fp64" else "fp32", torch.device("cpu"))

    def autocast(self) -> AbstractContextManager[Any]:
        if self.name not in _AUTOCAST_TYPES:
            return nullcontext()
        # Tracing would turn the cache of cast weights off, and so round differently.
        return torch.autocast(self.device.type, _AUTOCAST_TYPES[self.name], cache_enabled=True)

    def place(self, net: nn.Module, channels_last: bool | None = None) -> nn.Module:
        net.to(self.device, self.dtype)
        is_last = channels_last and getattr(net, "takes_channels_last", True)
        layout = torch.channels_last if is_last else torch.contiguous_format
        for parameter in net.parameters():
            if parameter.ndim == 4 and channels_last is not None:
                parameter.data = torch.empty_like(parameter, memory_format=layout).copy_(parameter.data)
        return net


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return cpu_has_bf16()


@contextmanager
def tuned(config: TrainConfig, group: Group, sharded: bool = False) -> Iterator[None]:
    """Set torch's global switches for a run, and put them back after it."""
    with ExitStack() as restore:
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(config.threads or _threads_per_rank(group.local_size))
        if group.device.type == "cuda":
            restore.enter_context(tf32(config.tf32))
            restore.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = not config.deterministic
            if config.deterministic:
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
                restore.callback(
                    torch.use_deterministic_algorithms,
                    torch.are_deterministic_algorithms_enabled(),
                    warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
                )
                torch.use_deterministic_algorithms(True, warn_only=True)
        else:
            # Kept blocks of whole weights would fragment the heap, until it held what sharding saves.
            _keep_freed_memory(up_to=1 << 20 if sharded else 32 << 20)
        with torch.random.fork_rng(devices=[group.device] if group.device.type == "cuda" else []):
            yield


def _threads_per_rank(ranks: int) -> int:
    # torchrun sets OMP_NUM_THREADS=1 for several ranks, however many cores there are. Any other value is the user's.
    if ranks == 1 or os.environ.get("OMP_NUM_THREADS", "1") != "1":
        return torch.get_num_threads()
    cores = usable_cores()
    with suppress(OSError, ValueError):
        cores //= 1 + int(Path("/sys/devices/system/cpu/smt/active").read_text())
    with suppress(OSError, ValueError):  # A container's quota.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, quota // period)
    return max(cores // ranks, 1)


def _keep_freed_memory(up_to: int) -> None:
    """glibc hands large freed blocks back to the kernel, so each step would fault its activations in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, up_to)
        mallopt(trim_threshold, 1 << 30)
