"""Items that all have one size, with their labels."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gan_ddp.config.schema import DataConfig, simplest
from gan_ddp.data.fields import Field, Image, Label
from gan_ddp.data.fields.framing import Framing
from gan_ddp.data.images.decoding import note_enlarging
from gan_ddp.data.sources.containers import expand_home
from gan_ddp.data.sources.files import Wanted
from gan_ddp.data.sources.user_data import UserData, is_user_data
from gan_ddp.data.store.cache import cache_folder, find_store, open_store
from gan_ddp.data.store.origins import Request, locate
from gan_ddp.data.store.store import MANIFEST, Store
from gan_ddp.data.training_set import Indices, Samples, TrainingSet
from gan_ddp.data.views.dividing import choose_share, held_out_stores, stems_of
from gan_ddp.errors import UserError


class Whole(TrainingSet):
    """A held-out split numbers its classes as the training split's `class_names` do, and has no others."""

    def __init__(self, store: Store, class_names: Sequence[str] | None = None) -> None:
        index, framing, self.store = store.index, store.preparation, store
        names = index.class_names if class_names is None else class_names
        numbers = {name: number for number, name in enumerate(names)}
        self._numbers = np.array([numbers.get(name, -1) if names else 0 for name in index.class_names or [""]])
        self.rows = index.usable[self._labels(index.usable) >= 0]
        self.fingerprint, self.statements, self.skipped = index.fingerprint, index.statements, [*index.faults.values()]
        self.notes, target = index.notes, framing
        if isinstance(framing, Framing):
            height, width, channels = index.shape(index.usable[0])
            target = Image((channels, height, width), index.value_ranges, framing.fit)
            self.notes = [*index.notes, *note_enlarging(index.records["size"][self.rows], (height, width), framing.fit)]
        else:
            _require_one_shape(store, target)
        self.fields = {"target": target, "label": Label(names=tuple(names))}

    def __len__(self) -> int:
        return len(self.rows)

    def samples(self, indices: Indices, seeds: object = None) -> Samples:
        rows = self.rows[np.asarray(indices, np.int64)]
        values = torch.from_numpy(self.store.read_whole(rows)).movedim(-1, 1)
        return {"target": values, "label": torch.from_numpy(self._labels(rows))}

    def files(self) -> dict[str, tuple[str, str]]:
        classes, files = self.class_names or [""], self.store.files(self.rows).items()
        return {
            name: (digest, classes[label]) for (name, digest), label in zip(files, self._labels(self.rows), strict=True)
        }

    def class_sizes(self) -> list[int]:
        return np.bincount(self._labels(self.rows), minlength=len(self.class_names))[: len(self.class_names)].tolist()

    def _labels(self, rows: np.ndarray) -> np.ndarray:
        return self._numbers[self.store.index.records["label"][rows]]


class Part(TrainingSet):
    """Some items of another training set."""

    def __init__(self, whole: TrainingSet, places: Sequence[int]) -> None:
        self._whole, self._places = whole, np.array(places, np.int64)
        self.fields, self.uses_seeds, self.uses_global_rng = whole.fields, whole.uses_seeds, whole.uses_global_rng
        self.notes, self.statements, self.skipped = whole.notes, whole.statements, whole.skipped
        self.fingerprint = hashlib.sha256(whole.fingerprint.encode() + self._places.tobytes()).hexdigest()[:32]

    def __len__(self) -> int:
        return len(self._places)

    def samples(self, indices: Indices, seeds: Sequence[int] | None = None) -> Samples:
        return self._whole.samples(self._places[np.asarray(indices, np.int64)], seeds)

    def files(self) -> dict[str, tuple[str, str]]:
        return self._whole.files()


def open_whole(
    config: DataConfig, dataset: Any = None, holds_out: bool = False, field: Field | None = None
) -> TrainingSet:
    """In this process alone. With `holds_out`, a user's items may be pairs. A `field` reads files of its kind."""
    if isinstance(dataset, TrainingSet):
        data = dataset
    elif dataset is not None or is_user_data(config.source):
        data = UserData(config, dataset, pairs=holds_out)
    else:
        # Under classes, a folder named val may be one of them.
        is_strict = holds_out and config.held_out > 0 and config.conditional is False and "split" not in config.args
        request = replace(Request.of_targets(config), holds_out=is_strict)
        request = replace(request, wanted=Wanted(field.suffixes)) if field else request
        data = Whole(_open_store(request, config, field))
        for split, open_split in held_out_stores(request, config, data.store).items() if holds_out else ():
            if len(held_out := Whole(open_split(), data.class_names)):
                return _holding_out(data, held_out, f"the {split} folder")
    if not holds_out or data.held_out is not None:
        return data
    stems = stems_of(data.store.names, data.rows.tolist()) if isinstance(data, Whole) else [*map(str, range(len(data)))]
    kept, held = choose_share(stems, config.held_out)
    return _holding_out(Part(data, kept), Part(data, held), "a fixed share") if held else data


def _holding_out(data: TrainingSet, held_out: TrainingSet, origin: str) -> TrainingSet:
    data.held_out, data.summary = held_out, f"{len(held_out):,} more held out ({origin})"
    return data


def _open_store(request: Request, config: DataConfig, field: Field | None) -> Store:
    path, framing = expand_home(config.source), Framing(config.resolution, config.fit, channels=config.channels)
    if os.access(path / MANIFEST, os.F_OK) and not (config.args or field):
        stored = (prepared := Store(path)).preparation
        if stored.side == simplest(config.resolution) and config.channels in (None, stored.channels):
            return prepared
    origin = locate(request, cache_folder(config))
    if field or config.channels:
        return open_store(origin, config, field or framing)
    for channels in (3, 1):  # Opening the source to ask would take as long as listing it.
        found = find_store(origin, config, replace(framing, channels=channels))
        if found and found.index.source_channels == channels:
            return found
    return open_store(origin, config, replace(framing, channels=origin.source.channels))


def _require_one_shape(store: Store, field: Field) -> None:
    for row in store.index.usable.tolist():
        if (shape := store.index.shape(row))[-1:] + shape[:-1] != field.shape:
            raise UserError(
                f"'{store.names[row]}' has the shape {shape[-1:] + shape[:-1]}, and the task takes {field.shape}."
            )
