"""Reading what `torch.save` and `pickle` wrote, without running its code or letting it exhaust the process."""

import mmap
import os
import pickletools
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

_MOST_PACKING = 20  # torch.save does not compress, and weights hardly could be.
_MOST_LEVELS, _MOST_HASHED = 100, 1_000_000
_PICKLES_IN_AN_OLD_FILE = 5
_FILLING = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"}


class _Value(NamedTuple):
    levels: int = 0
    hashed: int = 1  # How many values a hash of it would visit. Only a tuple's goes into its items.


def check_pickle(data: Any) -> None:
    """Follow one pickle's stack. Python hashes a key by recursion in C, and fills a table up to the highest index."""
    stack: list[_Value] = []
    marks: list[int] = []
    memo: dict[Any, _Value] = {}
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        name, before = opcode.name, opcode.stack_before
        if name == "MARK":
            marks.append(len(stack))
        elif name.endswith("PUT") or name == "MEMOIZE":
            if argument is not None and argument > count:
                raise ValueError(f"memo index {argument}")
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET") or name == "DUP":
            stack.append(stack[-1] if name == "DUP" else memo[argument])
        elif not before:
            stack += [_Value()] * len(opcode.stack_after)
        else:
            has_mark = pickletools.markobject in before
            start = marks.pop() - before.index(pickletools.markobject) if has_mark else len(stack) - len(before)
            taken, stack[start:] = stack[start:], []
            levels = [each.levels + (place > 0 or name not in _FILLING) for place, each in enumerate(taken)]
            made = _Value(max(levels, default=0), 1 + sum(each.hashed for each in taken) * name.startswith("TUPLE"))
            if made.levels > _MOST_LEVELS or made.hashed > _MOST_HASHED:
                raise ValueError("its values are nested too deeply")
            stack += [made] * len(opcode.stack_after)


def load_torch(path: Path, map_location: Any = "cpu") -> Any:
    """`torch.load` of tensors and plain values, with what that leaves out: the archive's checksums and the nesting."""
    with path.open("rb") as file:
        if file.read(2) == b"PK":
            _check_archive(zipfile.ZipFile(file), path.stat().st_size, with_tensors=map_location != "meta")
        else:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                check_old_torch_file(data)
        file.seek(0)
        return torch.load(file, map_location, weights_only=True)


def check_old_torch_file(data: Any) -> None:
    for _ in range(_PICKLES_IN_AN_OLD_FILE):
        if data.read(1):  # Of one that is cut short, torch says more.
            data.seek(-1, os.SEEK_CUR)
            check_pickle(data)


def load_state_dict(path: Path) -> dict[str, Any]:
    """Of a pretrained net."""
    return safetensors.torch.load_file(path) if path.suffix == ".safetensors" else dict(load_torch(path))


def _check_archive(archive: zipfile.ZipFile, size: int, with_tensors: bool) -> None:
    if (unpacked := sum(each.file_size for each in archive.infolist())) > _MOST_PACKING * size:
        raise zipfile.BadZipFile(f"it unpacks to {unpacked:,} bytes")
    if with_tensors and (member := archive.testzip()) is not None:
        raise zipfile.BadZipFile(f"wrong checksum in {member}")
    for entry in archive.infolist():
        if entry.filename.lower().endswith("data.pkl"):
            check_pickle(archive.read(entry))
