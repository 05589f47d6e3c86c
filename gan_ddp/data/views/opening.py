"""Pairs, two unpaired sets, and crops of large items, in this process alone. A `dataset` stands in for the source."""

from dataclasses import replace
from fractions import Fraction
from statistics import median_low
from typing import Any, Literal, cast

import numpy as np

from gan_ddp.config.schema import DataConfig, sides, spelled
from gan_ddp.data.fields import Array, Field, Image
from gan_ddp.data.fields.framing import Framing
from gan_ddp.data.images.decoding import note_enlarging
from gan_ddp.data.sources.files import Wanted
from gan_ddp.data.sources.user_data import UserData, is_user_data
from gan_ddp.data.store.cache import cache_folder
from gan_ddp.data.store.origins import Origin, Request, locate
from gan_ddp.data.store.store import Store
from gan_ddp.data.views.dividing import Aligned, Division, Selection, Side, divide, open_side
from gan_ddp.data.views.layouts import advice_for_pairs, domain_pattern, has_domains
from gan_ddp.data.views.matching import pair_by_stem, require_fitting_sizes, without_faults
from gan_ddp.data.views.patches import Cropping, Degradation, Patches
from gan_ddp.data.views.user_columns import UserColumn, UserItems
from gan_ddp.errors import UserError, list_some


def pairs(config: DataConfig, dataset: Any) -> Patches:
    items = _user_items(config, dataset)
    for_targets, for_inputs = _resized(config, "targets"), _resized(config, "inputs")
    if config.side_by_side:
        is_left = config.side_by_side == "input_left"
        targets = _side(config, items, replace(for_targets, half="right" if is_left else "left"))
        inputs = _side(
            config, items, replace(for_inputs, half="left" if is_left else "right"), Request.of_inputs(config)
        )
    elif found := _inputs(config, items, for_inputs):
        targets, inputs = _side(config, items, for_targets), found
    else:
        if items is None:
            origin = _unopened(config)
            advice = advice_for_pairs(origin.source, origin.folder)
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


def unpaired(config: DataConfig, dataset: Any) -> Patches:
    items = _user_items(config, dataset)
    for_targets, for_inputs = _resized(config, "targets"), _resized(config, "inputs")
    if inputs := _inputs(config, items, for_inputs):
        sets = [_side(config, items, for_targets), inputs]
    elif items is None and has_domains(_unopened(config).source):
        sets = [
            open_side(
                replace(Request.of_targets(config), wanted=Wanted(pattern=domain_pattern("B"))), config, for_targets
            ),
            open_side(
                replace(Request.of_inputs(config), wanted=Wanted(pattern=domain_pattern("A"))), config, for_inputs
            ),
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
    data.notes = [*data.notes, *(note_enlarging(np.array(sizes), config.resolution, config.fit) * data.is_images)]
    return data


def crops(config: DataConfig, dataset: Any, scale: int, degradation: Degradation, turns: bool) -> Patches:
    items, crop = _user_items(config, dataset), sides(config.resolution)
    inputs = _inputs(config, items, Framing()) if scale > 1 else None
    if inputs and degradation != "bicubic":
        raise UserError("The data has its own low-resolution inputs, so none are made. Drop them or the degradation.")
    targets = _side(config, items, Framing())
    if degradation != "bicubic" and targets["train"]().column.floats is not None:
        raise UserError("The realistic degradation needs 8-bit images, not floats. Yield PIL or uint8 images.")
    skipped: list[str] = []
    small: dict[str, Fraction] = {}  # For each image that a crop does not fit into, the scale at which it would.
    enlarge = scale == 1 and targets["train"]().column.floats is None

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
            f"Images of '{targets['train']().title}' are too small for crops of {spelled(crop)}, and enlarged targets "
            f"would teach blur. Set data.resolution to {spelled(fitting)} or less, or give larger images."
        )
    target = _field(division.train[0], config.channels, crop)
    if scale > 1 and config.input_channels not in (None, target.shape[0]):
        raise UserError("Upscaling keeps the channels. Set data.channels for both, and data.input_channels=null.")
    given = _field(division.train[-1], target.shape[0], (crop[0] // scale, crop[1] // scale)) if scale > 1 else None
    cropping = Cropping(target, given, True, scale, degradation, turns)
    made = "" if scale == 1 else f", x{scale} from {'their own' if inputs else degradation} inputs"
    data = _assemble(division, cropping, "{0:,} images", skipped, f", cropped at full size{made}")
    if small:
        fate = "are enlarged to fit" if scale == 1 else "are left out, as enlarged targets would teach blur"
        data.notes = [
            *data.notes,
            f"{len(small):,} image(s) are smaller than the crop of {spelled(crop)} and {fate}. "
            f"A lower data.resolution would take them as they are:{list_some(list(small), 5)}",
        ]
    return data


def crops_of_kind(config: DataConfig, field: Field) -> Patches:
    """Of files that `field` reads, at its size."""
    skipped: list[str] = []

    def align(parts: Aligned) -> Aligned:
        (part,) = without_faults(parts, skipped)
        index = cast(Store, part.column).index
        fits = [all(np.greater_equal(index.shape(row)[:-1], field.shape[1:])) for row in part.rows]
        skipped.extend(f"{part.name(place)}: it is shorter than a crop" for place, fit in enumerate(fits) if not fit)
        return [part.take(np.flatnonzero(fits).tolist())]

    division = divide([open_side(Request.of_targets(config), config, field)], config.held_out, align)
    return _assemble(division, Cropping(field, None), "{0:,} files", skipped)


def _unopened(config: DataConfig) -> Origin:
    return locate(replace(Request.of_targets(config), labelled=False), cache_folder(config))


def _user_items(config: DataConfig, dataset: Any) -> UserItems | None:
    is_own = dataset is not None or is_user_data(config.source)
    return UserItems(UserData(config, dataset, pairs=True)) if is_own else None


def _side(
    config: DataConfig,
    items: UserItems | None,
    framing: Framing,
    request: Request | None = None,
    of_inputs: bool = False,
) -> Side:
    if items is None:
        return open_side(request or Request.of_targets(config), config, framing)
    selection = Selection.of(items.data.name, UserColumn(items, framing, of_inputs))
    return {"train": lambda: selection}


def _inputs(config: DataConfig, items: UserItems | None, framing: Framing) -> Side | None:
    """Those of `data.inputs`, or else of a user's pairs."""
    if config.inputs is None:
        return _side(config, items, framing, of_inputs=True) if items and items.data.input_shape else None
    request = Request.of_inputs(config)
    own = config.model_copy(update={"source": request.source, "args": request.args, "value_range": request.value_range})
    return _side(config, _user_items(own, None), framing, request)


def _resized(config: DataConfig, role: Literal["inputs", "targets"]) -> Framing:
    label_maps = None if config.label_maps == "auto" else config.label_maps in (role, "both")
    return Framing(
        [round(side * config.jitter) for side in sides(config.resolution)], config.fit, label_maps=label_maps
    )


def _resized_cropping(config: DataConfig, division: Division, paired: bool) -> Cropping:
    targets, inputs = division.train

    def field(part: Selection, channels: int | None) -> Field:
        size = sides(config.resolution) if part.column.floats is None else part.column.floats.shape[1:]
        return _field(part, channels, size, config.fit)

    cropping = Cropping(field(targets, config.channels), field(inputs, config.input_channels), paired)
    if paired and (targets.column.floats is None) != (inputs.column.floats is None):
        floats = inputs.column.floats if targets.column.floats is None else targets.column.floats
        if config.jitter != 1 or floats is None or floats.shape[1:] != sides(config.resolution):
            raise UserError(
                "Floats are never resized, so they would not line up with their partners. "
                "Set data.resolution to their size and data.jitter=1, or yield images on both sides."
            )
    return cropping


def _field(part: Selection, channels: int | None, size: tuple[int, ...], fit: Literal["crop", "pad"] = "crop") -> Field:
    column = part.column
    if column.floats is not None:
        return Array((len(column.floats), *size), column.value_ranges)
    return Image((channels or column.channels(part.rows), *size), column.value_ranges, fit)


def _assemble(division: Division, cropping: Cropping, counts: str, skipped: list[str], more: str = "") -> Patches:
    """`counts` is a template for the numbers of targets and inputs."""
    if not all(map(len, division.train)):
        raise UserError(f"Nothing usable is left to train on. Repair or remove these:{list_some(skipped, 10)}")
    data = Patches(division.train, cropping)
    data.skipped = skipped
    data.notes = list(dict.fromkeys(note for part in division.train for note in part.column.notes))
    shapes = " to ".join("x".join(map(str, shape)) for shape in (data.input_shape, data.item_shape) if shape)
    clauses = [f"{counts.format(*map(len, division.train))} of {shapes}{more}"]
    for role, part in zip(("targets", "inputs"), division.train, strict=False):
        if getattr(part.column.preparation, "label_maps", False):
            clauses.append(f"the {role} are label maps, resized without blending (data.label_maps)")
    if division.held_out is None:
        clauses.append("nothing is held out")
    else:
        data.held_out = Patches(division.held_out, cropping, fixed=True)
        data.held_out.summary = f"{counts.format(*map(len, division.held_out))} held out ({division.origin})"
        clauses.append(data.held_out.summary)
    data.summary = "; ".join(clauses)
    return data
