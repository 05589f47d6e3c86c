"""Opening the data of each kind of task. All ranks call these, and a `dataset` stands in for `config.source`."""

from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from statistics import median_low
from typing import Any, Literal, get_args

import numpy as np

from gan_ddp import console
from gan_ddp.config.schema import DataConfig, sides, simplest, spelled
from gan_ddp.data.cache.scanning import list_some, state_scale, warn_of_skipped
from gan_ddp.data.decoding import note_enlarging
from gan_ddp.data.framing import Framing
from gan_ddp.data.pairs.layouts import advice_for_pairs, domain_pattern, has_domains
from gan_ddp.data.pairs.matching import pair_by_stem, require_fitting_sizes, without_faults
from gan_ddp.data.pairs.patches import Cropping, Degradation, Patches
from gan_ddp.data.pairs.sides import (
    Aligned,
    Division,
    Selection,
    Side,
    divide,
    locate_side,
    open_side,
    sort_into_splits,
)
from gan_ddp.data.pairs.user_frames import UserFrames, UserItems
from gan_ddp.data.ranks import open_on_all_ranks
from gan_ddp.data.training_set import TrainingSet
from gan_ddp.data.user_data import UserData, is_user_data
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError, suggest


def open_pairs(config: DataConfig, group: Group, dataset: Any = None) -> TrainingSet:
    """Inputs with their targets: from two sources, from the halves of each image, or from a user's pairs."""
    if config.inputs and config.side_by_side:
        raise UserError("data.inputs and data.side_by_side both say where the inputs are. Set one of them to null.")
    if isinstance(dataset, Patches) and dataset.input_shape is not None:  # From `load_dataset`.
        return open_on_all_ranks(lambda: dataset, config.source, group)
    return _open(lambda: _pairs(config, dataset), config, group)


def open_unpaired(config: DataConfig, group: Group, dataset: Any = None) -> TrainingSet:
    """Two sets of any sizes: from two sources, from trainA and trainB in one, or from a user's pairs."""
    if config.side_by_side:
        raise UserError("data.side_by_side is for pairs. Set task.name=translate, or data.side_by_side=null.")
    return _open(lambda: _unpaired(config, dataset), config, group)


def open_crops(
    config: DataConfig,
    group: Group,
    dataset: Any = None,
    scale: int = 1,
    degradation: Degradation = "bicubic",
    turns: bool = False,
) -> TrainingSet:
    """Crops of full-size images. With a `scale` above 1, their inputs are that many times smaller."""
    if degradation not in get_args(Degradation):
        raise UserError(f"Unknown degradation '{degradation}'. {suggest(degradation, get_args(Degradation))}")
    if scale < 1:
        raise UserError(f"The scale is {scale}. Set task.scale to a whole number from 1.")
    if (multiple := simplest([side + -side % scale for side in sides(config.resolution)])) != config.resolution:
        raise UserError(
            f"data.resolution is {spelled(config.resolution)}, which the scale of {scale} does not divide. "
            f"Set it to a multiple, such as {spelled(multiple)}."
        )
    unused = ["side_by_side", "jitter", "label_maps", "fit", *(["inputs", "input_channels"] if scale == 1 else [])]
    for key in unused:
        if getattr(config, key) != DataConfig.model_fields[key].default:
            raise UserError(
                f"data.{key} is set, but this task takes crops of full-size images and has no use for it. "
                "Leave it out, or choose another task.name."
            )
    return _open(lambda: _crops(config, dataset, scale, degradation, turns), config, group)


def _open(open_here: Callable[[], Patches], config: DataConfig, group: Group) -> Patches:
    if config.conditional:
        raise UserError("Tasks from images to images take no class labels. Set data.conditional=false.")
    data = open_on_all_ranks(open_here, config.source, group)
    for note in data.notes:
        console.warn(note)
    warn_of_skipped(data.skipped)
    state_scale(data.value_ranges)
    if data.input_value_ranges is not data.value_ranges:
        state_scale(data.input_value_ranges, "data.input_value_range")
    return data


def _pairs(config: DataConfig, dataset: Any) -> Patches:
    items = _user_items(config, dataset)
    for_targets, for_inputs = _resized(config, "targets"), _resized(config, "inputs")
    if config.side_by_side:
        is_left = config.side_by_side == "input_left"
        targets = _side(config, items, replace(for_targets, half="right" if is_left else "left"))
        inputs = _side(_of_inputs(config), items, replace(for_inputs, half="left" if is_left else "right"))
    elif found := _inputs(config, items, for_inputs):
        targets, inputs = _side(config, items, for_targets), found
    else:
        if items is None:
            origin = locate_side(config.source, config)
            advice = advice_for_pairs(origin.open(), origin.folder)
        else:
            advice = f" Or let '{items.data.name}' yield (input, target)."
        raise UserError(
            "This task needs an input for each image of data.source. Set data.inputs to a folder of files with the "
            f"same stems or, if each file holds a pair, data.side_by_side to input_left or input_right.{advice}"
        )
    skipped: list[str] = []

    def align(parts: Aligned) -> Aligned:
        parts = without_faults(pair_by_stem(parts[0], parts[1]) if config.inputs else parts, skipped)
        require_fitting_sizes(parts[0], parts[1])
        return parts

    division = divide([targets, inputs], config.held_out, align)
    data = _assemble(division, _resized_cropping(config, division, paired=True), "{0:,} pairs", skipped)
    return _noting_enlarged(data, division.train[:1], config)


def _unpaired(config: DataConfig, dataset: Any) -> Patches:
    items = _user_items(config, dataset)
    for_targets, for_inputs = _resized(config, "targets"), _resized(config, "inputs")
    if inputs := _inputs(config, items, for_inputs):
        sets = [_side(config, items, for_targets), inputs]
    elif items is None and has_domains(locate_side(config.source, config).open()):
        sets = [
            open_side(config, for_targets, domain_pattern("B")),
            open_side(_of_inputs(config), for_inputs, domain_pattern("A")),
        ]
    else:
        raise UserError(
            "This task needs two sets of images. Set data.inputs to those that G is given and data.source to those "
            "that it should learn to make, or data.source alone to a folder that holds trainA and trainB."
        )
    skipped: list[str] = []

    def divide_each(share: float) -> list[Division]:
        skipped.clear()
        return [divide([side], share, lambda parts: without_faults(parts, skipped)) for side in sets]

    first, second = divide_each(config.held_out)
    if first.held_out and second.held_out:
        origin = " and ".join(dict.fromkeys([second.origin, first.origin]))
        division = Division(first.train + second.train, first.held_out + second.held_out, origin)
    else:  # One side's held-out images are of no use alone.
        first, second = divide_each(0)
        division = Division(first.train + second.train, None, "")
    cropping = _resized_cropping(config, division, paired=False)
    return _noting_enlarged(
        _assemble(division, cropping, "{1:,} inputs and {0:,} targets", skipped), division.train, config
    )


def _noting_enlarged(data: Patches, targets: Aligned, config: DataConfig) -> Patches:
    sizes = [size for part in targets for place in range(len(part)) if (size := part.size(place))]
    data.notes += note_enlarging(np.array(sizes), config.resolution, config.fit) if data.is_images else []
    return data


def _crops(config: DataConfig, dataset: Any, scale: int, degradation: Degradation, turns: bool) -> Patches:
    items, crop = _user_items(config, dataset), sides(config.resolution)
    inputs = _inputs(config, items, Framing()) if scale > 1 else None
    if inputs and degradation != "bicubic":
        raise UserError("The data has its own low-resolution inputs, so none are made. Drop them or the degradation.")
    targets = _side(config, items, Framing())
    if degradation != "bicubic" and targets["train"].frames.floats is not None:
        raise UserError("The realistic degradation needs 8-bit images, not floats. Yield PIL or uint8 images.")
    skipped: list[str] = []
    small: dict[str, Fraction] = {}  # For each image that a crop does not fit into, the scale at which it would.
    enlarge = scale == 1 and targets["train"].frames.floats is None

    def align(parts: Aligned) -> Aligned:
        parts = without_faults(pair_by_stem(parts[0], parts[1], scale) if config.inputs else parts, skipped)
        if inputs:
            require_fitting_sizes(parts[0], parts[1], scale)
        rooms = [min(map(Fraction, parts[0].size(place) or crop, crop)) for place in range(len(parts[0]))]
        small.update({parts[0].name(place): room for place, room in enumerate(rooms) if room < 1})
        return [part.take(place for place, room in enumerate(rooms) if enlarge or room >= 1) for part in parts]

    division = divide([targets, inputs] if inputs else [targets], config.held_out, align)
    # Only some of a user's items have been seen, so the small ones cannot all be left out.
    if small and not enlarge and (items or not division.train[0]):
        room = min(small.values()) if items else median_low(small.values())
        fitting = [max(room * side // scale, 1) * scale for side in crop]
        raise UserError(
            f"Images of '{targets['train'].title}' are too small for crops of {spelled(crop)}, and enlarged targets "
            f"would teach blur. Set data.resolution to {spelled(fitting)} or less, or give larger images."
        )
    channels = _channels(division.train[0], config.channels)
    input_shape = None if scale == 1 else (channels, crop[0] // scale, crop[1] // scale)
    if scale > 1 and config.input_channels not in (None, channels):
        raise UserError("Upscaling keeps the channels. Set data.channels for both, and data.input_channels=null.")
    cropping = Cropping((channels, *crop), input_shape, True, scale, degradation, turns)
    made = "" if scale == 1 else f", x{scale} from {'their own' if inputs else degradation} inputs"
    data = _assemble(division, cropping, "{0:,} images", skipped, f", cropped at full size{made}")
    if small:
        fate = "are enlarged to fit" if scale == 1 else "are left out, as enlarged targets would teach blur"
        data.notes.append(
            f"{len(small):,} image(s) are smaller than the crop of {spelled(crop)} and {fate}. "
            f"A lower data.resolution would take them as they are:{list_some(list(small), 5)}"
        )
    return data


def _user_items(config: DataConfig, dataset: Any) -> UserItems | None:
    is_own = dataset is not None or is_user_data(config.source)
    return UserItems(UserData(config, dataset, pairs=True)) if is_own else None


def _side(config: DataConfig, items: UserItems | None, framing: Framing, of_inputs: bool = False) -> Side:
    if items is None:
        return open_side(config, framing)
    return sort_into_splits(items.data.name, UserFrames(items, framing, of_inputs))


def _inputs(config: DataConfig, items: UserItems | None, framing: Framing) -> Side | None:
    """Those of `data.inputs`, or else of a user's pairs."""
    if config.inputs is None:
        return _side(config, items, framing, of_inputs=True) if items and items.data.input_shape else None
    # The other arguments are those of the targets' reader.
    args = {} if is_user_data(config.inputs) else {key: value for key, value in config.args.items() if key == "labels"}
    own = _of_inputs(config).model_copy(update={"source": config.inputs, "args": args})
    try:
        return _side(own, _user_items(own, None), framing)
    except UserError as error:
        raise UserError(str(error).replace("data.source", "data.inputs").replace(".value_", ".input_value_")) from error


def _of_inputs(config: DataConfig) -> DataConfig:
    """The halves of one file share its scale, unless they are given their own."""
    shared = config.value_range if config.side_by_side else None
    return config.model_copy(update={"value_range": config.input_value_range or shared})


def _resized(config: DataConfig, role: Literal["inputs", "targets"]) -> Framing:
    label_maps = None if config.label_maps == "auto" else config.label_maps in (role, "both")
    return Framing(
        [round(side * config.jitter) for side in sides(config.resolution)], config.fit, label_maps=label_maps
    )


def _resized_cropping(config: DataConfig, division: Division, paired: bool) -> Cropping:
    def shape(part: Selection, channels: int | None) -> tuple[int, int, int]:
        if (floats := part.frames.floats) is None:
            return _channels(part, channels), *sides(config.resolution)
        return floats.shape

    targets, inputs = division.train
    cropping = Cropping(shape(targets, config.channels), shape(inputs, config.input_channels), paired)
    if paired and (targets.frames.floats is None) != (inputs.frames.floats is None):
        floats = inputs.frames.floats if targets.frames.floats is None else targets.frames.floats
        if config.jitter != 1 or floats is None or floats.shape[1:] != sides(config.resolution):
            raise UserError(
                "Floats are never resized, so they would not line up with their partners. "
                "Set data.resolution to their size and data.jitter=1, or yield images on both sides."
            )
    return cropping


def _channels(part: Selection, chosen: int | None) -> int:
    return (chosen or part.frames.channels(part.rows)) if part.frames.floats is None else len(part.frames.floats)


def _assemble(division: Division, cropping: Cropping, counts: str, skipped: list[str], more: str = "") -> Patches:
    """`counts` is a template for the numbers of targets and inputs."""
    if not all(map(len, division.train)):
        raise UserError(f"Nothing usable is left to train on. Repair or remove these:{list_some(skipped, 10)}")
    data = Patches(division.train, cropping)
    data.skipped, data.notes = skipped, list(division.train[0].frames.notes)
    data.notes += [
        note.replace("data.value_", "data.input_value_") for part in division.train[1:] for note in part.frames.notes
    ]
    shapes = " to ".join("x".join(map(str, shape)) for shape in (data.input_shape, data.item_shape) if shape)
    clauses = [f"{counts.format(*map(len, division.train))} of {shapes}{more}"]
    for role, part in zip(("targets", "inputs"), division.train, strict=False):
        if part.frames.framing.label_maps:
            clauses.append(f"the {role} are label maps, resized without blending (data.label_maps)")
    if division.held_out is None:
        clauses.append("nothing is held out")
    else:
        data.held_out = Patches(division.held_out, cropping, fixed=True)
        data.held_out.summary = f"{counts.format(*map(len, division.held_out))} held out ({division.origin})"
        clauses.append(data.held_out.summary)
    data.summary = "; ".join(clauses)
    return data
