"""Features of real data, kept on disk so that each data set goes through each network once."""

import hashlib
import zlib
from pathlib import Path

import safetensors.torch
import torch
from filelock import FileLock
from safetensors import SafetensorError
from torch import Tensor

from gan_ddp import console
from gan_ddp.data import cache_root
from gan_ddp.files.atomic import atomic_write


def cache_path(*identity: object) -> Path:
    return cache_root() / "features" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.safetensors"


def read_features(path: Path, count: int, first_rows: Tensor) -> Tensor | None:
    """The cached table, if it starts with rows just computed. That catches edited code, which no file name can."""
    try:
        stored = safetensors.torch.load(path.read_bytes())
        table = stored["features"]
    except (OSError, KeyError, SafetensorError):
        return None
    if table.shape != (count, first_rows.shape[1]) or ("checksum" in stored and stored["checksum"] != _checksum(table)):
        return None
    drift = torch.dist(table[: len(first_rows)], first_rows)
    return table if drift <= 1e-3 * first_rows.norm() else None


def _checksum(table: Tensor) -> Tensor:
    return torch.tensor(zlib.crc32(table.contiguous().numpy().data))


def write_features(path: Path, table: Tensor) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")), atomic_write(path) as file:
            file.write(safetensors.torch.save({"features": table, "checksum": _checksum(table)}))
    except OSError as error:
        console.warn(f"Cannot cache features in {path.parent}: {error.strerror}. Set GAN_DDP_CACHE to another folder.")
