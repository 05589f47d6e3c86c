"""Opening the data of each kind of task, on all ranks together. A `dataset` stands in for `config.source`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gan_ddp import console
from gan_ddp.config.degradations import PRESETS, Degradation
from gan_ddp.config.schema import DataConfig, Resolution, sides, simplest, spelled
from gan_ddp.data.fields import Bands, Field, Label
from gan_ddp.data.images.scale import stated
from gan_ddp.data.sound.mel import Mel
from gan_ddp.data.sources.user_data import is_user_data
from gan_ddp.data.training_set import TrainingSet
from gan_ddp.data.views.clips import Peaks, clips
from gan_ddp.data.views.crops import crops, crops_of_kind, results
from gan_ddp.data.views.pairs import paired, unpaired
from gan_ddp.data.views.patches import Cropping, Patches
from gan_ddp.data.views.whole import open_whole
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError, list_some, suggest

_MOST_NAMED = 20


def load_dataset(
    source: str | Path, resolution: Resolution = 32, channels: int | None = None, **options: Any
) -> TrainingSet:
    """A map-style data set of (C x H x W from 0 to 255, label). `options` are the other keys of the `data` section.

    With `inputs` or `side_by_side` its items are (input, target), and its `held_out` has those kept for validation.
    """
    config = data_config(source=source, resolution=resolution, channels=channels, **options)
    return open_data(config, Group(), pairs=_pair_key(config) is not None)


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


def open_data(
    config: DataConfig, group: Group, dataset: Any = None, pairs: bool = False, field: Field | None = None
) -> TrainingSet:
    """Items at one size: images, or the files of another `field`.

    `pairs` is for a task that gives G something of the data. It gets inputs if the data has them, and a held-out part.
    """
    if key := _pair_key(config):
        if field is not None:
            raise UserError(f"data.{key} pairs images, and this task reads {field.kind} files. Set it to null.")
        if pairs:
            return open_pairs(config, group, dataset)
        raise UserError(
            f"data.{key} is set, but this task gives G no images. "
            f"Set task.name to translate, cycle or upscale, or set data.{key}=null."
        )
    data = _on_all_ranks(lambda: open_whole(config, dataset, pairs, field), config, group)
    if config.condition and not data.condition:
        raise UserError("This data set was loaded without a condition. Pass condition=[...] to load_dataset.")
    if config.conditional and not data.label.names:
        mend = "Give each class a subfolder, add a metadata.csv with the columns file_name and label"
        if dataset is not None or is_user_data(config.source):
            mend = "Yield (item, label) with labels counted from 0"
        raise UserError(
            f"data.conditional is true, but '{config.source}' has no class labels. "
            f"{mend}, or set data.conditional=false. For measurements or tags, name their columns in data.condition."
        )
    sizes = (config.conditional and data.class_sizes()) or []
    if empty := [name for name, count in zip(data.class_names, sizes, strict=False) if not count]:
        console.warn(f"{len(empty):,} class(es) have no images, and will not be learnt:{list_some(empty, 5)}")
    return data


def open_pairs(config: DataConfig, group: Group, dataset: Any = None) -> TrainingSet:
    """Inputs with their targets: from two sources, from the halves of each image, or from a user's pairs."""
    if config.inputs and config.side_by_side:
        raise UserError("data.inputs and data.side_by_side both say where the inputs are. Set one of them to null.")
    if isinstance(dataset, Patches) and dataset.input_shape is not None:  # From `load_dataset`.
        return _on_all_ranks(lambda: dataset, config, group)
    return _without_classes(lambda: paired(config, dataset), config, group)


def open_unpaired(config: DataConfig, group: Group, dataset: Any = None) -> TrainingSet:
    """Two sets of any sizes: from two sources, from trainA and trainB in one, or from a user's pairs."""
    if config.side_by_side:
        raise UserError("data.side_by_side is for pairs. Set task.name=translate, or data.side_by_side=null.")
    return _without_classes(lambda: unpaired(config, dataset), config, group)


def open_crops(
    config: DataConfig,
    group: Group,
    dataset: Any = None,
    scale: int = 1,
    degradation: Degradation | str | None = None,
    turns: bool = False,
    field: Field | None = None,
    sharpen: bool = False,
) -> TrainingSet:
    """Crops of full-size images, or of the files of another `field`.

    With a `degradation`, or a `scale` above 1, they have inputs that are so much smaller.
    """
    if field is not None:
        if dataset is not None or is_user_data(config.source) or _pair_key(config):
            raise UserError(f"This task crops {field.kind} files. Give only data.source, as a folder or an archive.")
        return _without_classes(lambda: crops_of_kind(config, field), config, group)
    if isinstance(degradation, str) and degradation not in PRESETS:
        raise UserError(f"Unknown degradation '{degradation}'. {suggest(degradation, PRESETS)}")
    restores = scale > 1 or degradation not in (None, "bicubic")
    making = Cropping(Label(), None, True, scale, Degradation.model_validate(degradation or {}), turns, sharpen)
    if scale < 1:
        raise UserError(f"The scale is {scale}. Set task.scale to a whole number from 1.")
    if (multiple := simplest([side + -side % scale for side in sides(config.resolution)])) != config.resolution:
        raise UserError(
            f"data.resolution is {spelled(config.resolution)}, which the scale of {scale} does not divide. "
            f"Set it to a multiple, such as {spelled(multiple)}."
        )
    unused = ["side_by_side", "jitter", "label_maps", "fit", *([] if restores else ["inputs", "input_channels"])]
    for key in unused:
        if getattr(config, key) != DataConfig.model_fields[key].default:
            raise UserError(
                f"data.{key} is set, but this task takes crops of full-size images and has no use for it. "
                "Leave it out, or choose another task.name."
            )
    return _without_classes(lambda: crops(config, dataset, making, restores), config, group)


def open_results(config: DataConfig, group: Group) -> TrainingSet:
    return _on_all_ranks(lambda: results(config), config, group)


def open_clips(config: DataConfig, group: Group, dataset: Any, mel: Mel, peaks: Peaks | None) -> TrainingSet:
    """Segments of recordings with their mels, which are those of `data.inputs` if that is set."""
    return _on_all_ranks(lambda: clips(config, dataset, mel, peaks), config, group)


def _without_classes(open_here: Callable[[], TrainingSet], config: DataConfig, group: Group) -> TrainingSet:
    if config.conditional or config.condition:
        mend = "data.condition=null" if config.condition else "data.conditional=false"
        raise UserError(f"Tasks from images to images take no class labels or other conditions. Set {mend}.")
    return _on_all_ranks(open_here, config, group)


def _on_all_ranks(open_here: Callable[[], TrainingSet], config: DataConfig, group: Group) -> TrainingSet:
    """Each node's first rank downloads and decodes, and then the others find its work done."""
    first = group.together(lambda: open_here() if group.local_rank == 0 else None)
    data = group.together(lambda: open_here() if first is None else first)
    views = group.gather((len(data), data.fingerprint))
    for rank, view in enumerate(views):
        if view != views[0]:
            raise UserError(
                f"Ranks 0 and {rank} see different data in '{config.source}': {views[0][0]:,} and {view[0]:,} items, "
                f"fingerprints {views[0][1][:8]} and {view[1][:8]}. Give every node the same files."
            )
    _report(data)
    return data


def _report(data: TrainingSet) -> None:
    for note in data.notes:
        console.warn(note)
    for statement in data.statements:
        console.say(statement)
    if skipped := data.skipped:
        rest = "\n`gan-ddp prepare` lists them all." * (len(skipped) > _MOST_NAMED)
        console.warn(f"Skipped {len(skipped):,} unusable {data.target.noun}(s):{list_some(skipped, _MOST_NAMED)}{rest}")
    if data.condition:
        console.say(f"Labels   {data.condition.summary}")
    of_targets, of_inputs = (data.fields.get(name, data.target).value_ranges for name in ("target", "input"))
    if isinstance(target := data.target, Bands) and target.bands > 1:
        colours = "" if target.bands == 3 else "; data.channels=3 takes colours from them"
        mirrored = "" if target.can_mirror else ", and are never mirrored"
        console.say(f"Bands    All {target.bands} channels are kept as they are{mirrored}{colours}")
    if of_targets:
        console.say(f"Scale    {stated(of_targets)}")
    if of_inputs and of_inputs != of_targets:
        console.say(f"Scale    {stated(of_inputs, 'data.input_value_range')}")


def _pair_key(config: DataConfig) -> str | None:
    return "inputs" if config.inputs else "side_by_side" if config.side_by_side else None
