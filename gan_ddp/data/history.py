"""Which samples a model has trained on, and which were held out from it. A sample is known by a key to its content."""

import hashlib
from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

KEY = np.dtype("<u4")  # Two samples that share one by chance only count as copies.


def key_of(content: Any) -> int:
    """Of bytes, or of an array in one piece."""
    return int.from_bytes(hashlib.sha256(content).digest()[: KEY.itemsize], "little")


def _none() -> np.ndarray:
    return np.empty(0, KEY)


@dataclass(frozen=True)
class History:
    trained: np.ndarray = field(default_factory=_none)  # By the model, or by one that it was tuned from.
    held_out: np.ndarray = field(default_factory=_none)
    trained_files: np.ndarray = field(default_factory=_none)  # Of files that it may have trained on.

    def __add__(self, other: "History") -> "History":
        joined = {each.name: np.union1d(getattr(self, each.name), getattr(other, each.name)) for each in fields(self)}
        return History(**joined | {"held_out": np.setdiff1d(joined["held_out"], joined["trained"])})

    def describe(self) -> dict[str, str]:
        return {name: b64encode(keys.astype(KEY).tobytes()).decode() for name, keys in vars(self).items()}

    @classmethod
    def of(cls, description: Mapping[str, str] | None) -> "History":
        return cls(**{name: np.frombuffer(b64decode(text), KEY) for name, text in (description or {}).items()})
