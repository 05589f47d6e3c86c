"""Whether float32 products may be rounded to TF32.

torch has two interfaces for that, `allow_tf32` and `fp32_precision`. Reading the first raises while the two disagree,
and its compiler reads both.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_backends: Any = torch.backends
_CUDA = _backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn
_CPU = _backends.mkldnn.matmul, _backends.mkldnn.conv, _backends.mkldnn.rnn


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Decide it for CUDA, whatever the user has set, and then put that back. The CPU keeps full precision."""
    before = [(switch, switch.fp32_precision) for switch in (*_CUDA, *_CPU)]
    older = _read_older_switches()
    _backends.cuda.matmul.allow_tf32 = _backends.cudnn.allow_tf32 = allowed
    for switch in _CUDA:
        switch.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older[0])
        _backends.cudnn.allow_tf32 = older[1]
        for switch, precision in before:
            switch.fp32_precision = "none"  # Which follows `torch.backends.fp32_precision`, as it may have done.
            if switch.fp32_precision != precision:
                switch.fp32_precision = precision


def _read_older_switches() -> tuple[str, bool]:
    """This sets the newer ones to full precision, against which the older ones can be told."""
    for switch in (*_CUDA, *_CPU):
        switch.fp32_precision = "ieee"
    matmul = torch.get_float32_matmul_precision()
    try:
        return matmul, _backends.cudnn.allow_tf32
    except RuntimeError:
        return matmul, True
