"""A generator's state dict as a file: `.safetensors`, with its description in the metadata, or a bare `.pth`."""

import io
import json

import safetensors.torch
import torch
from pydantic import ValidationError
from torch import Tensor

from gan_ddp.config.migrations import migrate_description
from gan_ddp.config.registry import SPANDREL
from gan_ddp.errors import UserError
from gan_ddp.models.translation.spandrel_nets import from_published
from gan_ddp.storage.description import Description, StoredModel
from gan_ddp.storage.importers.model_file import ModelFile

# A file has the lowest version that holds it. Version 1 takes `${...}` in the description as text, and 2 has
# neither a prefix nor a condition.
FORMAT_VERSION = 3
_PRIVATE = "gan_ddp."  # Before each key, where other programs would take the weights for another net.
DESCRIPTION_KEY, _VERSION_KEY = "gan_ddp.description", "gan_ddp.format_version"


def encode_export(
    description: Description, state: dict[str, Tensor], half: bool = False, private: bool = False
) -> bytes:
    tensors = {_PRIVATE * private + name: tensor for name, tensor in storable(state, half).items()}
    text = description.model_dump_json()
    metadata = {
        _VERSION_KEY: str(3 if private or description.condition else 2 if "${" in text else 1),
        DESCRIPTION_KEY: text,
    }
    # safetensors writes the two entries in either order, and one model should give one file.
    entries = [f'"{key}":{json.dumps(text, ensure_ascii=False)}'.encode() for key, text in metadata.items()]
    return safetensors.torch.save(tensors, metadata).replace(b",".join(entries[::-1]), b",".join(entries), 1)


def encode_pth(state: dict[str, Tensor], half: bool = False) -> bytes:
    """In BasicSR's wrapper, which every reader of upscalers knows."""
    torch.save({"params": storable(state, half)}, content := io.BytesIO())
    return content.getvalue()


def encode_safetensors(state: dict[str, Tensor], half: bool = False) -> bytes:
    """As Hugging Face's libraries store weights."""
    return safetensors.torch.save(storable(state, half), {"format": "pt"})


def storable(state: dict[str, Tensor], half: bool) -> dict[str, Tensor]:
    # safetensors refuses tied and channels-last tensors, hence the copies.
    tensors = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in state.items()}
    return {name: tensor.half() if half and _worth_halving(tensor) else tensor for name, tensor in tensors.items()}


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
    state = {name.removeprefix(_PRIVATE): tensor for name, tensor in file.contents.items()}
    state = from_published(state) if description.name.startswith(SPANDREL) else state
    return StoredModel(Description(**migrate_description(dict(description), int(version))), state)
