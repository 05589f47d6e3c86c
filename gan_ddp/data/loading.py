"""Opening `data.source`, in one process or on all ranks together."""

import os
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import ValidationError
from torch import Tensor

from gan_ddp import console
from gan_ddp.config.schema import DataConfig, Resolution, ValueRange
from gan_ddp.data.cache.entries import cache_folder, open_cached
from gan_ddp.data.cache.prepared import MANIFEST, PreparedImages
from gan_ddp.data.cache.scanning import list_some, state_scale, warn_of_skipped
from gan_ddp.data.decoding import ImageFormat, decode
from gan_ddp.data.depth.scale import Scale
from gan_ddp.data.formats.containers import expand_home, read_file
from gan_ddp.data.limits import UnusableImage, memory_for
from gan_ddp.data.origins import locate
from gan_ddp.data.pairs import open_pairs
from gan_ddp.data.ranks import open_on_all_ranks
from gan_ddp.data.training_set import TrainingSet
from gan_ddp.data.user_data import UserData, is_user_data
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError, suggest


def load_dataset(
    source: str | Path, resolution: Resolution = 32, channels: int | None = None, **options: Any
) -> TrainingSet:
    """A map-style data set of (uint8 C x H x W, label). `options` are the other keys of the `data` section.

    With `inputs` or `side_by_side` its items are (input, target), and its `held_out` has those kept for validation.
    """
    config = data_config(source=source, resolution=resolution, channels=channels, **options)
    return open_data(config, Group(), pairs=_pair_key(config) is not None)


def read_image(
    path: str | Path,
    resolution: Resolution,
    channels: int,
    fit: Literal["crop", "pad"] = "crop",
    value_range: ValueRange | None = None,
) -> Tensor:
    """An image file as uint8 C x H x W, exactly as training would see it."""
    try:
        with memory_for(path):
            image = Scale(value_range)(read_file(Path(path).expanduser()))
            pixels = decode(image, ImageFormat(resolution, channels, fit))
    except OSError as error:
        raise UserError(f"Cannot read '{path}': {error.strerror}. Give the path of an image file.") from error
    except UnusableImage as error:
        raise UserError(f"Cannot use '{path}': {error}. Give another image.") from error
    return torch.tensor(pixels).permute(2, 0, 1).contiguous()


def data_config(**values: Any) -> DataConfig:
    """A checked `data` section from Python's or the command line's arguments."""
    values = {key: str(value) if isinstance(value, Path) else value for key, value in values.items()}
    try:
        return DataConfig.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            raise UserError(f"Unknown data option '{key}'. {suggest(key, DataConfig.model_fields)}") from None
        raise UserError(f"'{key}' is {values[key]!r}: {problem['msg']}.") from None


def open_data(config: DataConfig, group: Group, dataset: Any = None, pairs: bool = False) -> TrainingSet:
    """All ranks call this.

    A `dataset` stands in for `config.source`. With `pairs`, the task takes inputs if the data has them.
    """
    if key := _pair_key(config):
        if pairs:
            return open_pairs(config, group, dataset)
        raise UserError(
            f"data.{key} is set, but this task gives G no images. "
            f"Set task.name to translate, cycle or upscale, or set data.{key}=null."
        )
    data = open_on_all_ranks(lambda: open_source(config, dataset, pairs), config.source, group)
    if isinstance(data, PreparedImages):
        for note in data.inventory.notes:
            console.warn(note)
        for statement in data.inventory.statements:
            console.say(statement)
        skipped = data.inventory.skipped
        warn_of_skipped(skipped, "\n`gan-ddp prepare` lists them all." * (len(skipped) > 20))
    state_scale(data.value_ranges)
    if config.conditional and not data.class_names:
        mend = "Give each class a subfolder, add a metadata.csv with the columns file_name and label"
        if isinstance(data, UserData):
            mend = "Yield (item, label) with labels counted from 0"
        raise UserError(
            f"data.conditional is true, but '{config.source}' has no class labels. "
            f"{mend}, or set data.conditional=false."
        )
    if config.conditional and isinstance(data, PreparedImages):
        empty = [name for name, count in zip(data.class_names, data.class_sizes(), strict=True) if not count]
        if empty:
            console.warn(f"{len(empty):,} class(es) have no images, and will not be learnt:{list_some(empty, 5)}")
    return data


def _pair_key(config: DataConfig) -> str | None:
    return "inputs" if config.inputs else "side_by_side" if config.side_by_side else None


def open_source(config: DataConfig, dataset: Any = None, pairs: bool = False) -> TrainingSet:
    """Open the data in this process alone, and report nothing but progress."""
    if isinstance(dataset, TrainingSet):
        return dataset
    if dataset is not None or is_user_data(config.source):
        return UserData(config, dataset, pairs)
    path = expand_home(config.source)
    if os.access(path / MANIFEST, os.F_OK) and not config.args:
        images = PreparedImages(path)
        stored = images.inventory.image_format
        if stored == ImageFormat(config.resolution, config.channels or stored.channels, stored.fit):
            return images
    root = cache_folder(config)
    return open_cached(locate(config, root), config, root)
