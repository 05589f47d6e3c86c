"""What an image is made from, and the file in which `project` stores that."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gan_ddp.contracts import has_style_space
from gan_ddp.errors import UserError, listing
from gan_ddp.storage.description import Choice
from gan_ddp.storage.loading import Model

LATENT_FILE = "latent.safetensors"
_NAMES = {"z": "z", "w": "w", "ws": "w", "dlatents": "w", "labels": "labels", "c": "labels"}
_UNNAMED = "z or w"
_NOISE_SEED_KEY = "gan_ddp.noise_seed"
LabelValue = int | tuple[float, ...] | None  # A class, or a whole vector.


@dataclass(frozen=True)
class Latent:
    name: str  # The stem of its image's file.
    code: Tensor  # A batch of one: z, or with `is_style` w.
    label: LabelValue
    noise_seed: int  # Fixes whatever the generator draws by itself.
    is_style: bool = False


def label_of(model: Model, seed: int, chosen: Choice) -> LabelValue:
    """Seeds take the classes, or the data's rows, in turn. What is `chosen` comes first."""
    if (field := model.description.label) is None or isinstance(chosen, int):
        return cast(int | None, chosen)
    return _amended(field.in_turn(torch.tensor([seed]))[0].tolist(), chosen)


def _amended(label: int | list[float], chosen: Choice) -> LabelValue:
    changes = chosen if isinstance(chosen, dict) else {}
    return tuple(changes.get(at, value) for at, value in enumerate(label)) if isinstance(label, list) else label


def labels_for(model: Model, label: LabelValue, count: int = 1) -> Tensor | None:
    return None if label is None else torch.tensor([label] * count, device=model.device)


def encode_latent(inputs: dict[str, Tensor], noise_seed: int) -> bytes:
    return safetensors.torch.save(inputs, {_NOISE_SEED_KEY: str(noise_seed)})


def read_latents(model: Model, paths: Sequence[Path], chosen: Choice) -> list[Latent]:
    """Each row of each file, or of the one in a folder from `project`. A `chosen` class replaces the stored ones."""
    latents: dict[str, Latent] = {}
    for given in paths:
        path = given / LATENT_FILE if given.is_dir() else given
        tensors, noise_seed = _read(path)
        codes, is_style = _codes(model, tensors, path)
        stem = f"latent-{path.resolve().parent.name if path.name == LATENT_FILE else path.stem}"
        labels = _labels(model, tensors.get("labels"), len(codes), is_style, chosen, path)
        for row, label in enumerate(labels):
            name = stem if len(codes) == 1 else f"{stem}-{row:06d}"
            if name.casefold() in latents:  # Some file systems ignore case.
                name += f"~{len(latents) + 1}"
            latents[name.casefold()] = Latent(name, codes[row, None], label, noise_seed, is_style)
    return list(latents.values())


def _read(path: Path) -> tuple[dict[str, Tensor], int]:
    mend = f"Give a folder that `gan-ddp project` wrote, or the {LATENT_FILE} in it."
    if not path.exists():
        raise UserError(f"There are no latents at '{path}'. {mend}")
    if path.suffix.lower() in (".npy", ".npz"):
        return _read_arrays(path), 0
    try:
        with safe_open(path, framework="pt") as file:
            tensors = {name: file.get_tensor(name) for name in {"z", "w", "labels"}.intersection(file.keys())}
            noise_seed = int((file.metadata() or {}).get(_NOISE_SEED_KEY, 0)) % 2**32
    except (SafetensorError, OSError, ValueError) as error:
        raise UserError(f"{path} is damaged or is not a safetensors file ({error}). {mend}") from error
    if not tensors.keys() & {"z", "w"}:
        raise UserError(f"{path} holds no latent named z or w. {mend}")
    return tensors, noise_seed


def _read_arrays(path: Path) -> dict[str, Tensor]:
    """As NVIDIA's projectors and others' tools save them. A bare array is known by its file's name, or its shape."""
    try:
        loaded = np.load(path)
        arrays = {path.stem: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        found = {
            _NAMES.get(name.lower(), name): torch.tensor(each.astype(np.float32))
            for name, each in arrays.items()
            if name.lower() in _NAMES or len(arrays) == 1
        }
    except Exception as error:  # Damaged bytes surface as almost any exception.
        raise UserError(f"{path} is damaged or holds no plain arrays ({error}). Save it with numpy.savez.") from error
    if len(arrays) == 1 and not found.keys() & {"z", "w"}:
        said = {"z", "w"} & set(re.split(r"[\W\d_]+", path.stem.lower().replace("dlatent", "w")))
        return {said.pop() if len(said) == 1 else _UNNAMED: found.popitem()[1]}
    if not found.keys() & {"z", "w"}:
        raise UserError(f"{path} holds no latent named z or w, but {listing(list(arrays))}. Save it under such a name.")
    return found


def _codes(model: Model, tensors: dict[str, Tensor], path: Path) -> tuple[Tensor, bool]:
    generator: Any = model.generator
    wanted = z = torch.zeros(1, model.latent_dim, device=model.device)
    if has_styles := has_style_space(generator):
        wanted = generator.styles(z, labels_for(model, label_of(model, 0, None)))
    name = next(name for name in ("w", "z", _UNNAMED) if name in tensors)
    codes = torch.atleast_2d(tensors[name].float())
    has_layers = wanted.ndim == 3 and (codes.ndim == 3 or codes.shape == wanted.shape[1:])
    if name == _UNNAMED and has_styles and not has_layers:
        raise UserError(f"{path} may hold z or w. Put that letter in its name, as in face_w.npy.")
    is_style = name == "w" or (name == _UNNAMED and has_styles)
    mend = "Use the model that it was projected with, or project the photo again."
    if is_style and not has_styles:
        raise UserError(f"{path} holds styles, and this model has none. {mend}")
    if not is_style:
        wanted = z
    elif wanted.ndim == 3:  # One style may serve all layers.
        codes = codes if codes.ndim > 2 else codes[None] if has_layers else codes[:, None]
        codes = codes.expand(-1, wanted.shape[1], -1) if codes.ndim == 3 and codes.shape[1] == 1 else codes
    if codes.shape[1:] != wanted.shape[1:] or not len(codes):
        shape = " x ".join(map(str, ["N", *wanted.shape[1:]]))
        raise UserError(f"The latent in {path} has the shape {tuple(codes.shape)}, and this model's {shape}. {mend}")
    if not codes.isfinite().all():
        raise UserError(f"The latent in {path} has values that are not finite. Project the photo again.")
    return codes, is_style


def _labels(
    model: Model, stored: Tensor | None, count: int, is_style: bool, chosen: Choice, path: Path
) -> Sequence[LabelValue]:
    if model.description.condition:
        return _vectors(model, stored, count, is_style, chosen, path)
    assert not isinstance(chosen, dict)
    classes = len(model.description.class_names)
    if stored is not None and stored.ndim == 2 and stored.shape[1] != 1:  # NVIDIA's are one-hot.
        stored = stored.argmax(1) if stored.numel() else torch.empty(0)
    if not classes or (chosen is not None and (stored is None or not is_style)):
        return [chosen] * count
    if stored is None and is_style and path.suffix != ".safetensors":  # It only chooses what truncation pulls toward.
        return [0] * count
    if stored is None:
        raise UserError(f"{path} holds no labels, and this model has classes. Give --class.")
    labels = stored.flatten().tolist()
    if len(labels) != count or not all(label in range(classes) for label in labels):
        raise UserError(f"The labels in {path} are not one of this model's {classes:,} classes for each latent.")
    if chosen is not None and set(labels) != {chosen}:
        raise UserError(f"The styles in {path} hold another class. Leave out --class, or give it to `gan-ddp project`.")
    return [int(label) for label in labels]


def _vectors(
    model: Model, stored: Tensor | None, count: int, is_style: bool, chosen: Choice, path: Path
) -> list[LabelValue]:
    if chosen and is_style:
        raise UserError(f"The styles in {path} hold their condition. Leave out --condition, or give it to `project`.")
    if stored is None:
        return [label_of(model, row, chosen) for row in range(count)]
    if stored.numel() != count * (length := len(model.description.label_names)) or not stored.isfinite().all():
        raise UserError(f"The labels in {path} are not this model's {length:,} number(s) for each latent.")
    return [_amended(row, chosen) for row in stored.float().reshape(count, length).tolist()]
