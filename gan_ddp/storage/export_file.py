"""The exported `.safetensors`: a generator's state dict, with its description in the file's metadata."""

import json

import safetensors.torch
import torch
from pydantic import ValidationError
from torch import Tensor

from gan_ddp.config.migrations import migrate_description
from gan_ddp.errors import UserError
from gan_ddp.storage.description import Description, StoredModel
from gan_ddp.storage.importers.model_file import ModelFile

FORMAT_VERSION = 2  # Version 1 takes `${...}` in the description as text. A file without any is written as that.
DESCRIPTION_KEY, _VERSION_KEY = "gan_ddp.description", "gan_ddp.format_version"


def encode_export(description: Description, state: dict[str, Tensor], half: bool = False) -> bytes:
    # safetensors refuses tied and channels-last tensors, hence the copies.
    tensors = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in state.items()}
    if half:
        tensors = {name: tensor.half() if _worth_halving(tensor) else tensor for name, tensor in tensors.items()}
    text = description.model_dump_json()
    metadata = {_VERSION_KEY: str(FORMAT_VERSION if "${" in text else 1), DESCRIPTION_KEY: text}
    # safetensors writes the two entries in either order, and one model should give one file.
    entries = [f'"{key}":{json.dumps(text, ensure_ascii=False)}'.encode() for key, text in metadata.items()]
    return safetensors.torch.save(tensors, metadata).replace(b",".join(entries[::-1]), b",".join(entries), 1)


def _worth_halving(tensor: Tensor) -> bool:
    # Biases and batch statistics take little room and need their range.
    return tensor.is_floating_point() and tensor.ndim > 1 and bool(tensor.half().isfinite().all())


def read_export(file: ModelFile) -> StoredModel | None:
    """None unless `gan-ddp export` wrote it."""
    path, metadata = file.path, file.metadata or {}
    if not (version := metadata.get(_VERSION_KEY, "")).isdecimal():
        return None
    if int(version) > FORMAT_VERSION:
        raise UserError(
            f"{path} has format_version {version}, and this gan_ddp reads up to {FORMAT_VERSION}. Upgrade gan_ddp."
        )
    try:
        description = Description.model_validate_json(metadata.get(DESCRIPTION_KEY, ""))
    except ValidationError as error:
        raise UserError(f"The model's description in {path} is damaged. Export it again.") from error
    return StoredModel(Description(**migrate_description(dict(description), int(version))), file.contents)
