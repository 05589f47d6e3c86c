"""Room for a checkpoint that is too large for memory."""

import mmap
import tempfile
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

ALIGNMENT = 64
_mappings: WeakSet[mmap.mmap] = WeakSet()


class DiskBuffer:
    """Keeps up to `size` bytes of tensors in a file without a name, which goes when they do, or the process dies."""

    def __init__(self, folder: Path, size: int) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._file.truncate(size + 1)
        self._mapping, self._used = mmap.mmap(self._file.fileno(), 0), 0
        self._failure: OSError | None = None
        _mappings.add(self._mapping)

    def keep(self, tensor: Tensor) -> Tensor:
        """A copy that takes memory only from being read until `release_pages`."""
        tensor = tensor.detach().cpu().contiguous()
        if not tensor.numel():
            return tensor.clone()
        start, self._used = self._used, self._used + tensor.nbytes + -tensor.nbytes % ALIGNMENT
        try:  # Not through the mapping, where a full disk would be a bus error.
            self._file.seek(start)
            self._file.write(tensor.view(-1).view(torch.uint8).numpy().data)
        except OSError as error:
            self._failure = error
        flat = torch.frombuffer(self._mapping, dtype=tensor.dtype, count=tensor.numel(), offset=start)
        return flat.view(tensor.shape)

    def keep_storage(self, storage: Any, location: str) -> Any:
        """As the `map_location` of `torch.load`."""
        return self.keep(torch.empty(0, dtype=torch.uint8).set_(storage)).untyped_storage()

    def seal(self) -> None:
        """Call this before reading the copies. A failure to write is raised only here, as ranks may wait on `keep`."""
        self._file.close()
        if self._failure:
            raise self._failure


def release_pages() -> None:
    """Give back the memory of whatever has been read from spools. It can be read again."""
    for mapping in _mappings:
        mapping.madvise(mmap.MADV_DONTNEED)
