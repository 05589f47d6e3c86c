"""A file that may hold a model, read once and without running its code."""

from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from gan_ddp.errors import UserError
from gan_ddp.storage.importers.nets import Unusable, reason_of
from gan_ddp.storage.importers.unpickling import is_plain_pickle, load_pickle, load_torch
from gan_ddp.storage.runs.checkpoint_file import DamagedCheckpoint


class ModelFile(NamedTuple):
    path: Path
    contents: Any
    metadata: dict[str, str] | None = None  # Only a safetensors file has any.
    is_pickle: bool = False  # As opposed to what `torch.save` writes.

    @classmethod
    def read(cls, path: Path) -> "ModelFile":
        try:
            if path.suffix == ".safetensors":
                with safe_open(path, framework="pt") as file:
                    return cls(path, {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {})  # noqa: SIM118 (not a dict)
            return (
                cls(path, load_pickle(path), is_pickle=True) if is_plain_pickle(path) else cls(path, load_torch(path))
            )
        except SafetensorError as error:
            raise UserError(f"{path} is damaged or is not a safetensors file ({error}). Export it again.") from error
        except Unusable as error:
            raise UserError(f"Cannot use {path}: {reason_of(error)}") from error
        except (PermissionError, IsADirectoryError) as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from error
        except MemoryError:
            raise
        except Exception as error:  # Damaged bytes surface as almost any exception.
            raise DamagedCheckpoint(f"{path} is damaged or is not a checkpoint ({error}).") from error
