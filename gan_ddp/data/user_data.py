"""A user's own `Dataset`, named as `my_pkg.data:factory`."""

import hashlib
import operator
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import IterableDataset

from gan_ddp import console
from gan_ddp.config.registry import Registry
from gan_ddp.config.schema import DataConfig
from gan_ddp.data.decoding import ImageFormat, decode
from gan_ddp.data.training_set import Indices, TrainingSet
from gan_ddp.errors import UserError

_FINGERPRINTED_ITEMS = 64
_MOST_CLASSES_OF_A_SMALL_SET = 1000


class UserData(TrainingSet):
    """Images are brought to the configured format as they are read. Float tensors pass untouched."""

    uses_global_rng = True

    def __init__(self, config: DataConfig) -> None:
        self._name = config.source
        with _own_global_rngs():
            _seed_global_rngs(0)  # A factory that draws or splits at random must do so alike on every rank.
            self._dataset = _call_factory(config)
            first, label = split_item(self._dataset[0])
            self.is_images = not _is_float(first)
            if self.is_images:
                image = _as_image(first, self._name)
                # One grey photo says nothing about the next, but arrays are alike.
                is_grey = isinstance(image, np.ndarray) and np.atleast_3d(image).shape[2] <= 2
                self._format = ImageFormat(config.resolution, config.channels or (1 if is_grey else 3), config.fit)
            example = self._convert(first)
            self.item_shape, self._dtype = tuple(example.shape), example.dtype
            self.class_names = [] if label is None else self._find_class_names(config.conditional)
        self.fingerprint = self._sample_fingerprint()

    def __len__(self) -> int:
        return len(self._dataset)

    def fetch(self, indices: Indices, seeds: Sequence[int] | None = None) -> tuple[Tensor, Tensor]:
        chosen = np.asarray(indices, np.int64).tolist()
        items = torch.empty(len(chosen), *self.item_shape, dtype=self._dtype, device="cpu")
        labels = []
        with _own_global_rngs():
            for place, index in enumerate(chosen):
                _seed_global_rngs(index if seeds is None else seeds[place])
                value, label = split_item(self._dataset[index])
                item = self._convert(value)
                self._check(index, item, label)
                items[place] = item
                labels.append(label or 0)
        return items, torch.tensor(labels, dtype=torch.int64, device="cpu")

    def _convert(self, value: Any) -> Tensor:
        if self.is_images:
            return torch.tensor(decode(_as_image(value, self._name), self._format)).permute(2, 0, 1)
        return value.detach() if isinstance(value, Tensor) else torch.tensor(value)

    def _check(self, index: int, item: Tensor, label: int | None) -> None:
        if item.shape != self.item_shape:
            raise UserError(
                f"Item {index} of '{self._name}' has shape {tuple(item.shape)}, but item 0 has {self.item_shape}. "
                "Give all float tensors one shape."
            )
        if self.class_names and label not in range(len(self.class_names)):
            raise UserError(
                f"Item {index} of '{self._name}' has label {label}. "
                f"With {len(self.class_names)} classes, labels must run from 0 to {len(self.class_names) - 1}."
            )

    def _find_class_names(self, needed: bool) -> list[str]:
        if declared := declared_class_names(self._dataset):
            return declared
        values = read_labels(self._dataset) if needed else declared_labels(self._dataset)
        highest = max((value for value in values or () if value is not None), default=-1)
        are_identifiers = highest > max(len(self), _MOST_CLASSES_OF_A_SMALL_SET)
        return [] if are_identifiers else [str(index) for index in range(highest + 1)]

    def _sample_fingerprint(self) -> str:
        """Reading everything could take hours, so evenly spread items stand for the rest."""
        spread = np.linspace(0, len(self) - 1, min(len(self), _FINGERPRINTED_ITEMS)).astype(np.int64)
        declared = declared_class_names(self._dataset), declared_labels(self._dataset)
        digest = hashlib.sha256(repr((len(self), self.item_shape, declared)).encode())
        for index in spread:
            item, label = self.fetch([index])
            # Half precision hides the last bits, in which the arithmetic of two CPUs may differ.
            digest.update(item.half().numpy().tobytes() + label.numpy().tobytes())
        return digest.hexdigest()[:32]


def _call_factory(config: DataConfig) -> Any:
    context = {"resolution": config.resolution, "channels": config.channels or 3}
    dataset: Any = Registry("data set", {}).build(config.source, config.args, "data.args", **context)
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UserError(
            f"'{config.source}' returned a {type(dataset).__name__}. Return a data set with __len__ and __getitem__: "
            "shuffling over ranks and resuming need items by index."
        )
    if len(dataset) == 0:
        raise UserError(f"'{config.source}' returned an empty data set. Check its arguments in data.args.")
    return dataset


def split_item(item: Any) -> tuple[Any, int | None]:
    """The content and the class of `x`, `(x, label)` or `{"image": x, "label": label}`. Other targets are dropped."""
    label = None
    if isinstance(item, Mapping):
        label = item.get("label")
        item = next((item[key] for key in ("image", "img", "pixel_values") if key in item), item)
    elif isinstance(item, tuple | list) and item and not isinstance(item[0], int | float):
        item, label = item[0], item[1] if len(item) > 1 else None
    return item, _as_class(label)


def _as_class(label: Any) -> int | None:
    if isinstance(label, Tensor | np.ndarray | np.generic) and np.prod(label.shape) == 1:
        label = label.item()
    if isinstance(label, float) and label.is_integer():
        return int(label)
    return operator.index(label) if isinstance(label, int) else None


def declared_class_names(dataset: Any) -> list[str]:
    for attribute in ("class_names", "classes"):
        if isinstance(names := getattr(dataset, attribute, None), list | tuple):
            return [str(name[0] if isinstance(name, tuple) else name) for name in names]  # ImageNet lists synonyms.
    return []


def declared_labels(dataset: Any) -> list[int | None] | None:
    """The labels that a data set lists beside its items, as torchvision's do."""
    for attribute in ("targets", "labels", "_labels"):
        values = getattr(dataset, attribute, None)
        if isinstance(values, list | Tensor | np.ndarray) and len(values) == len(dataset):
            return [_as_class(value) for value in (values if isinstance(values, list) else values.tolist())]
    return None


def read_labels(dataset: Any) -> list[int | None]:
    if (declared := declared_labels(dataset)) is not None:
        return declared
    labels = []
    with console.progress("Reading labels", len(dataset)) as task:
        for index in range(len(dataset)):
            labels.append(split_item(dataset[index])[1])
            task.advance()
    return labels


def _is_float(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point()
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "f"


def _as_image(value: Any, source: str) -> np.ndarray | Image.Image:
    if isinstance(value, Image.Image):
        return ImageOps.exif_transpose(value)
    pixels = value.numpy(force=True) if isinstance(value, Tensor) else value
    if isinstance(pixels, np.ndarray) and pixels.dtype == np.uint8:
        if pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] <= 4):
            return pixels
        if pixels.ndim == 3 and pixels.shape[0] <= 4:
            return pixels.transpose(1, 2, 0)
    found = f"{pixels.dtype} of shape {pixels.shape}" if isinstance(pixels, np.ndarray) else type(value).__name__
    raise UserError(f"'{source}' yields {found}. Yield a PIL image, a uint8 image or a float tensor, with any label.")


@contextmanager
def _own_global_rngs() -> Iterator[None]:
    """Transforms draw from the global generators, which must look untouched afterwards."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def _seed_global_rngs(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
