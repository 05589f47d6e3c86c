"""A user's own `Dataset`: passed as an object, or named as `my_pkg.data:factory`."""

import hashlib
import operator
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import IterableDataset

from gan_ddp import console
from gan_ddp.config.registry import Registry, is_import_path
from gan_ddp.config.schema import DataConfig, ValueRange, sides, simplest
from gan_ddp.data.fields import Array, Field, Label
from gan_ddp.data.fields import Image as ImageField
from gan_ddp.data.fields.framing import Framing
from gan_ddp.data.images.levels import require_channels
from gan_ddp.data.images.own_items import ItemScale, Levels
from gan_ddp.data.images.scale import Ranges
from gan_ddp.data.sources.own_condition import OwnCondition
from gan_ddp.data.training_set import Indices, Samples, TrainingSet, stack
from gan_ddp.errors import UserError

_FINGERPRINTED_ITEMS = 64
_MOST_CLASSES_OF_A_SMALL_SET = 1000


def is_user_data(source: str) -> bool:
    return is_import_path(source) and not source.startswith(("builtin:", "torchvision:")) and not Path(source).exists()


class _Converter:
    """Brings images to one format as they are read. Float tensors pass untouched."""

    def __init__(self, first: Any, config: DataConfig, source: str) -> None:
        self._source, self._framing = source, None
        if not _is_float(first):
            image = _as_image(first, source)
            # One grey photo says nothing about the next, but arrays are alike.
            is_grey = isinstance(image, np.ndarray) and np.atleast_3d(image).shape[2] <= 2
            require_channels(channels := config.channels or (1 if is_grey else 3), bands=0)
            self._framing = Framing(config.resolution, config.fit, channels=channels)
            self._known = self._framing.describe(np.array([self._framing.decode(image).size]), np.zeros(1))
        self.shape = tuple(self(first).shape)

    def field(self, ranges: Ranges) -> Field:
        return Array(self.shape, ranges) if self._framing is None else ImageField(self.shape, ranges, **self._known)

    def __call__(self, value: Any) -> Tensor:
        if self._framing is not None:
            return torch.tensor(self._framing.decode(_as_image(value, self._source)).values).permute(2, 0, 1)
        if not _is_float(value):
            raise UserError(f"'{self._source}' yields floats, and then other kinds of items. Yield one kind.")
        return value.detach().cpu() if isinstance(value, Tensor) else torch.tensor(value)


class UserData(TrainingSet):
    """With `pairs`, an item may also be an input and its target."""

    uses_global_rng = True

    def __init__(self, config: DataConfig, dataset: Any = None, pairs: bool = False) -> None:
        self.name = config.source if dataset is None else type(dataset).__name__
        with _own_global_rngs():
            _seed_global_rngs(0)  # A factory that draws or splits at random must do so alike on every rank.
            self._dataset = _indexable(_call_factory(config) if dataset is None else dataset, self.name)
            item = self._dataset[0]
            self._pairs = pairs and _split_pair(item) is not None
            if not pairs and _split_pair(item) is not None:
                console.warn(f"'{self.name}' yields pairs, and this task uses one of each. task.name chooses another.")
            self._scales: list[ItemScale] = []
            self._scales = [
                self._find_scale(item, 0, config.value_range),
                self._find_scale(item, 2, config.input_value_range),
            ]
            first, label, given = self._split(item)
            self._convert = _Converter(first, config, self.name)
            self.fields: dict[str, Field] = {"target": self._convert.field(self._scales[0].ranges)}
            if given is not None:  # It keeps its channels, and its size relative to the target.
                small, large = _side(given, self.name), _side(first, self.name)
                size = simplest([max(round(side * small / large), 1) for side in sides(config.resolution)])
                own = config.model_copy(update={"resolution": size, "channels": None})
                self._convert_input = _Converter(given, own, self.name)
                self.fields["input"] = self._convert_input.field(self._scales[1].ranges)
            self._condition = (
                OwnCondition(self._dataset, self.name, config.condition, self._pairs) if config.condition else None
            )
            has_classes = label is not None and not self._condition
            names = tuple(self._find_class_names(bool(config.conditional))) if has_classes else ()
            self.fields["label"] = self._condition.field if self._condition else Label(names=names)
        self._class_count = len(self.class_names)
        self.fingerprint = self._sample_fingerprint()

    def __len__(self) -> int:
        return len(self._dataset)

    def samples(self, indices: Indices, seeds: Sequence[int] | None = None) -> Samples:
        items, labels, inputs = [], [], []
        with _own_global_rngs():
            for place, index in enumerate(np.asarray(indices, np.int64).tolist()):
                _seed_global_rngs(index if seeds is None else seeds[place])
                value, label, given = self._split(item := self._dataset[index])
                items.append(self._convert(value))
                labels.append(
                    self._condition.read(item, index) if self._condition else torch.tensor(label or 0, device="cpu")
                )
                self._check(index, items[-1], self.item_shape, label)
                if self.input_shape is not None:
                    inputs.append(self._convert_input(given))
                    self._check(index, inputs[-1], self.input_shape, label)
        columns = {"target": items, "input": inputs}
        stacked = {name: stack(columns[name], field.shape) for name, field in self.fields.items() if name in columns}
        return stacked | {
            "label": stack(labels, self.label.shape).to(torch.float32 if self._condition else torch.int64)
        }

    def unconverted(self, index: int, seed: int) -> list[Any]:
        """An item's target, and its input if it has one, at their own sizes. Floats keep their order of axes."""
        with _own_global_rngs():
            _seed_global_rngs(seed)
            target, _, given = self._split(self._dataset[index])
        return [
            torch.as_tensor(value).numpy(force=True)
            if _is_float(value)
            else value
            if isinstance(value, Levels)
            else _as_image(value, self.name)
            for value in ([target] if given is None else [target, given])
        ]

    def _content(self, index: int) -> Any:
        """The target as it is given, with the input where that is blank."""
        arrays = [
            np.ascontiguousarray(each[0] if isinstance(each, Levels) else each) for each in self.unconverted(index, 0)
        ]
        return arrays[-1] if arrays[0].min() == arrays[0].max() else arrays[0]

    def _split(self, item: Any) -> tuple[Any, int | None, Any]:
        target, label, given = (self._pairs and _split_pair(item)) or (*split_item(item), None)
        return (self._scales[0](target), label, self._scales[1](given)) if self._scales else (target, label, given)

    def _find_scale(self, first: Any, place: int, given: ValueRange | None) -> ItemScale:
        examples = ((index, self._split(self._dataset[index])[place]) for index in self._spread().tolist())
        return ItemScale(given, value := self._split(first)[place], _is_float(value), examples)

    def _spread(self) -> np.ndarray:
        return np.linspace(0, len(self) - 1, min(len(self), _FINGERPRINTED_ITEMS)).astype(np.int64)

    def _check(self, index: int, item: Tensor, shape: tuple[int, ...], label: int | None) -> None:
        if item.shape != shape:
            raise UserError(
                f"Item {index} of '{self.name}' has shape {tuple(item.shape)}, but item 0 has {shape}. "
                "Give all float tensors one shape."
            )
        if self._class_count and label not in range(self._class_count):
            raise UserError(
                f"Item {index} of '{self.name}' has label {label}. "
                f"With {len(self.class_names)} classes, labels must run from 0 to {len(self.class_names) - 1}."
            )

    def _find_class_names(self, needed: bool) -> list[str]:
        if declared := declared_class_names(self._dataset):
            return declared
        values = (
            read_labels(self._dataset, lambda item: self._split(item)[1]) if needed else declared_labels(self._dataset)
        )
        highest = max((value for value in values or () if value is not None), default=-1)
        are_identifiers = highest > max(len(self), _MOST_CLASSES_OF_A_SMALL_SET)
        return [] if are_identifiers else [str(index) for index in range(highest + 1)]

    def _sample_fingerprint(self) -> str:
        """Reading everything could take hours, so evenly spread items stand for the rest."""
        declared = declared_class_names(self._dataset), declared_labels(self._dataset)
        digest = hashlib.sha256(repr((len(self), self.item_shape, declared)).encode())
        for index in self._spread():
            item, label, given = map(self.samples([index]).get, ("target", "label", "input"))
            assert item is not None and label is not None
            # Half precision hides the last bits, in which the arithmetic of two CPUs may differ.
            if self.condition:
                label = ((label - torch.tensor(self.condition.mean)) / torch.tensor(self.condition.scale)).half()
            digest.update(item.half().numpy().tobytes() + label.numpy().tobytes())
            digest.update(b"" if given is None else given.half().numpy().tobytes())
        return digest.hexdigest()[:32]


def _call_factory(config: DataConfig) -> Any:
    context = {"resolution": config.resolution, "channels": config.channels or 3}
    return Registry("data set", {}).build(config.source, config.args, "data.args", **context)


def _indexable(dataset: Any, name: str) -> Any:
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UserError(
            f"'{name}' gave a {type(dataset).__name__}. Give a data set with __len__ and __getitem__: "
            "shuffling over ranks and resuming need items by index."
        )
    if len(dataset) == 0:
        raise UserError(f"'{name}' gave an empty data set. Check its arguments.")
    return dataset


def _split_pair(item: Any) -> tuple[Any, int | None, Any] | None:
    """The target, class and input of `(input, target[, label])` or `{"input": ..., "target": ...}`."""
    if isinstance(item, Mapping) and {"input", "target"} <= item.keys():
        return item["target"], _as_class(item.get("label")), item["input"]
    second = item[1] if isinstance(item, tuple | list) and len(item) > 1 else None
    if isinstance(second, Image.Image) or (getattr(second, "ndim", 0) >= 2 and _as_class(second) is None):
        return second, _as_class(item[2]) if len(item) > 2 else None, item[0]
    return None


def _side(value: Any, source: str) -> int:
    if _is_float(value):
        return min(value.shape[-2:], default=1)
    image = _as_image(value, source)
    return min(image.size if isinstance(image, Image.Image) else image.shape[:2])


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


def read_labels(dataset: Any, label_of: Callable[[Any], Any] = lambda item: split_item(item)[1]) -> list[int | None]:
    if (declared := declared_labels(dataset)) is not None:
        return declared
    labels = []
    with console.progress("Reading labels", len(dataset)) as task:
        for index in range(len(dataset)):
            labels.append(label_of(dataset[index]))
            task.advance()
    return labels


def _is_float(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point()
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "f"


def _as_image(value: Any, source: str) -> np.ndarray | Image.Image:
    if isinstance(value, Levels):
        return value.values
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
