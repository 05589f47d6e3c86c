"""Items that all have one size, with their labels."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gan_ddp.config.schema import DataConfig, simplest
from gan_ddp.data.fields import Field, Label, Vector
from gan_ddp.data.fields.framing import Framing
from gan_ddp.data.history import key_of
from gan_ddp.data.holding_out import Division
from gan_ddp.data.images.decoding import note_enlarging
from gan_ddp.data.sources.containers import expand_home
from gan_ddp.data.sources.files import Wanted
from gan_ddp.data.sources.user_data import UserData, is_user_data
from gan_ddp.data.store.cache import cache_folder, find_store, open_store
from gan_ddp.data.store.origins import Request, locate
from gan_ddp.data.store.store import MANIFEST, Store
from gan_ddp.data.training_set import Indices, Samples, TrainingSet
from gan_ddp.data.views.dividing import held_out_stores, require_one_shape, stems_of


class Whole(TrainingSet):
    """A held-out split is given the training split's `label`, and has no other classes or tags."""

    def __init__(self, store: Store, label: Label | None = None) -> None:
        index, framing, self.store = store.index, store.preparation, store
        label = label or Label(names=tuple(index.class_names))
        names = () if isinstance(label, Vector) else label.names
        numbers = {name: number for number, name in enumerate(names)}
        self._numbers = np.array([numbers.get(name, -1) if names else 0 for name in index.class_names or [""]])
        self.rows = index.usable[self._labels(index.usable) >= 0]
        self.fingerprint, self.statements, self.skipped = index.fingerprint, index.statements, [*index.faults.values()]
        self.notes, target = index.notes, framing
        if isinstance(framing, Framing):
            *size, channels = index.shape(index.usable[0])
            target = store.field(index.usable, tuple(size), channels)
            self.notes = [*index.notes, *note_enlarging(index.records["size"][self.rows], size[-2:], framing.fit)]
        require_one_shape(store, index.usable, target.shape)
        self.fields = {"target": target, "label": label}
        self._vectors: torch.Tensor | None = None

    def with_condition(self, training: Vector | None = None) -> "Whole":
        """With the store's vectors as its labels."""
        values = self.store.vectors[self.rows]
        own = Vector.fitted(self.store.condition, values)
        self.fields = {"target": self.target, "label": training or own}
        self._vectors = (training or own).taken_from(own, torch.from_numpy(values))
        content = repr((self.fingerprint, own.names)).encode() + values.tobytes()
        self.fingerprint = hashlib.sha256(content).hexdigest()[:32]
        return self

    def __len__(self) -> int:
        return len(self.rows)

    def samples(self, indices: Indices, seeds: object = None) -> Samples:
        rows = self.rows[places := np.asarray(indices, np.int64).copy()]
        values = torch.from_numpy(self.store.read_whole(rows)).movedim(-1, 1)
        labels = torch.from_numpy(self._labels(rows)) if self._vectors is None else self._vectors[places]
        return {"target": values, "label": labels}

    def content_keys(self, of_files: bool = False) -> list[np.ndarray]:
        return [self.store.content_keys(self.rows, of_files)]

    def stems(self) -> list[Sequence[str]]:
        return [stems_of(self.store.names, self.rows.tolist())]

    def files(self) -> dict[str, tuple[str, str]]:
        classes, files = self.class_names or [""], self.store.files(self.rows).items()
        labels = [classes[label] for label in self._labels(self.rows)]
        if self._vectors is not None:
            labels = [f"{key_of(row.tobytes()):x}" for row in self._vectors.numpy()]
        return {name: (digest, label) for (name, digest), label in zip(files, labels, strict=True)}

    def class_sizes(self) -> list[int]:
        return np.bincount(self._labels(self.rows), minlength=len(self.class_names))[: len(self.class_names)].tolist()

    def _labels(self, rows: np.ndarray) -> np.ndarray:
        return self._numbers[self.store.index.records["label"][rows]]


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
        has_no_classes = config.conditional is False or bool(config.condition)
        is_strict = holds_out and config.held_out > 0 and has_no_classes and "split" not in config.args
        request = replace(Request.of_targets(config), holds_out=is_strict)
        request = replace(request, wanted=Wanted(field.suffixes)) if field else request
        data = Whole(_open_store(request, config, field))
        data = data.with_condition() if config.condition else data
        for split, (_, open_split) in held_out_stores(request, config, data.store).items() if holds_out else ():
            if len(held_out := Whole(open_split(), data.label)):
                held_out = held_out.with_condition(data.condition) if config.condition else held_out
                return Division(data, config.held_out, held_out, split).apply()
    return Division(data, config.held_out).apply() if holds_out and data.held_out is None else data


def _open_store(request: Request, config: DataConfig, field: Field | None) -> Store:
    path, framing = expand_home(config.source), Framing(config.resolution, config.fit, channels=config.channels)
    if os.access(path / MANIFEST, os.F_OK) and not (config.args or field):
        stored = (prepared := Store(path)).preparation
        has_labels = config.condition in ([], [column.name for column in prepared.condition])
        if stored.side == simplest(config.resolution) and config.channels in (None, stored.channels) and has_labels:
            return prepared
    origin = locate(request, cache_folder(config))
    if field:
        return open_store(origin, config, field)
    usual = replace(framing, channels=0)
    # A resumed run names the channels that its first launch left to the source.
    found = find_store(origin, config, usual) if config.channels else open_store(origin, config, usual)
    is_wanted = found is not None and config.channels in (None, found.preparation.channels)
    return found if found is not None and is_wanted else open_store(origin, config, framing)
