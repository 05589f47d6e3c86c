"""Opening pickles safely: each name that a file may use stands for something of ours that only holds data."""

import argparse
import io
import math
import mmap
import pickle
import re
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gan_ddp.errors import first_line
from gan_ddp.files import pickles
from gan_ddp.storage.importers.nets import Inert, Unusable

_ZIP, _BINARY_PICKLE = b"PK", b"\x80"
_OLD_TORCH_SAVE = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
# Stable Diffusion's .ckpt files name Lightning's callback.
_BESIDE_WEIGHTS: list[Any] = [
    argparse.Namespace,
    (Inert, "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint"),
]
_INERT = re.compile(
    r"(training\.networks|R3GAN)\..+"
    r"|torch\.nn\.modules\.(conv\.Conv2d|linear\.Linear|container\.ModuleList)"
    r"|torch\.(float32|float16|bfloat16)"
    r"|numpy\.(dtype|ndarray|_?core\.(multiarray\._reconstruct|numeric\._frombuffer))"
)


def is_plain_pickle(path: Path) -> bool:
    """As opposed to what `torch.save` writes."""
    head = _head(path)
    is_torch = head.startswith(_ZIP) or _OLD_TORCH_SAVE in head
    return not is_torch and (head.startswith(_BINARY_PICKLE) or path.suffix.lower() in (".pkl", ".pickle"))


def load_pickle(path: Path) -> Any:
    try:
        # Unlike a file, a map makes no room for bytes that are announced and not there.
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            pickles.check_pickle(data)
            data.seek(0)
            with warnings.catch_warnings(action="ignore"):
                return _Unpickler(data).load()
    except Unusable:
        raise
    except Exception as error:  # Damaged bytes surface as almost any exception.
        _refuse_if_named(error)
        raise Unusable(f"it is damaged or is not a pickle ({first_line(error)}). Download it again.") from error


def load_torch(path: Path) -> Any:
    try:
        with torch.serialization.safe_globals(_BESIDE_WEIGHTS), warnings.catch_warnings(action="ignore"):
            return pickles.load_torch(path)
    except Exception as error:
        _refuse_if_named(error)
        raise


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (full := f"{module}.{name}") in _STAND_INS:
            return _STAND_INS[full]
        if _INERT.fullmatch(full):
            return Inert
        if module.startswith("dnnlib.tflib"):
            raise Unusable(
                f"it names {full[:200]}, so it is TensorFlow's. Convert it with legacy.py of NVIDIA's stylegan3."
            )
        raise _refusal(full)


def _refuse_if_named(error: Exception) -> None:
    """`torch.load` says what it would not import, amid advice to switch its check off."""
    if named := re.search(r"GLOBAL (\S+)", str(error)):
        raise _refusal(named[1]) from error


def _refusal(name: str) -> Unusable:
    return Unusable(
        f"it holds more than tensors and plain values. It names {name[:200]!r}, which is no part of a format that "
        "gan_ddp reads, and loading that could run code."
    )


def _storage(data: bytes) -> Tensor:
    if data.startswith(_ZIP):
        raise ValueError("a storage is an archive")
    pickles.check_old_torch_file(io.BytesIO(data))
    storage = torch.load(io.BytesIO(data), "cpu", weights_only=True)
    if storage.nbytes() > len(data):
        raise ValueError("a storage is larger than its bytes")
    return torch.empty(0, dtype=storage.dtype).set_(storage)


def _tensor(storage: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> Tensor:
    if math.prod(map(int, shape)) > len(storage):
        raise ValueError("a tensor is larger than its storage")
    return storage.as_strided(shape, strides, offset)


def _scalar(dtype: Inert, data: bytes) -> Any:
    kind, byte_order = dtype.arguments[0], dtype.state[1]
    return np.frombuffer(data, byte_order + kind).item() if re.fullmatch(r"[biuf]\d", kind) else None


def _persistent(meta: dict[str, Any]) -> Inert:
    """Beside the state lies the source of its class, which NVIDIA's own reader would run."""
    module = Inert()
    module.state = meta["state"]
    return module


_STAND_INS: dict[str, Any] = {
    "builtins.set": set,
    "collections.OrderedDict": OrderedDict,
    "dnnlib.util.EasyDict": OrderedDict,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray.scalar": _scalar,
    "torch.storage._load_from_bytes": _storage,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch_utils.persistence._reconstruct_persistent_obj": _persistent,
}
