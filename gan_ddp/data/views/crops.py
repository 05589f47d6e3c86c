"""Crops of large items, in this process alone. A `dataset` stands in for the source."""

from dataclasses import replace
from fractions import Fraction
from statistics import median_low
from typing import Any, cast

import numpy as np

from gan_ddp.config.degradations import PRESETS
from gan_ddp.config.schema import DataConfig, sides, spelled
from gan_ddp.data.fields import Field
from gan_ddp.data.fields.framing import Framing
from gan_ddp.data.store.origins import Request
from gan_ddp.data.store.store import Store
from gan_ddp.data.training_set import TrainingSet
from gan_ddp.data.views.dividing import Aligned, Selection, Splits, find_splits, open_side
from gan_ddp.data.views.matching import require_fitting_sizes, without_faults
from gan_ddp.data.views.patches import Cropping, Patches
from gan_ddp.data.views.sides import Leftovers, assemble, field_of, open_inputs, open_targets, user_items
from gan_ddp.errors import UserError, list_some, listing

_LARGEST_SCALE = 8  # A result lacks the rows and columns that its scale did not divide.


def crops(config: DataConfig, dataset: Any, making: Cropping, restores: bool) -> TrainingSet:
    """`making` says how inputs are made, if the task `restores`. The data decides its fields."""
    items, crop, leftovers = user_items(config, dataset), sides(config.resolution), Leftovers(config)
    scale, is_clean = making.scale, making.degradation.is_clean
    targets = open_targets(config, items, Framing())
    everything = targets["train"]()
    inputs = open_inputs(_on_the_scale_of(everything, config), items, Framing(), config.channels) if restores else None
    if restores and scale == 1 and is_clean and not inputs:
        raise UserError(
            "At a scale of 1 the inputs would equal the targets. Give your own in data.inputs, or set task.degradation "
            f"(--degradation for evaluate) to one of: {listing([name for name in PRESETS if PRESETS[name]])}."
        )
    if (making.sharpens or not is_clean) and everything.column.floats is not None:
        raise UserError("Degrading and sharpening need images, not floats. Yield PIL or uint8 images.")
    small: dict[str, Fraction] = {}  # For each image that a crop does not fit into, the scale at which it would.
    depth = tuple(min(each, crop[0]) for each in everything.column.depth(without_faults([everything], [])[0].rows))
    if depth and restores:
        raise UserError("The data is volumes, and this task restores only pictures. Write a task of your own.")
    enlarge = not restores and everything.column.floats is None and not depth

    def align(parts: Aligned) -> Aligned:
        parts = leftovers.align(parts, scale, some=not is_clean)
        if inputs:
            require_fitting_sizes(parts[0], parts[1], scale)
        rooms = [min(map(Fraction, parts[0].size(place) or crop, crop)) for place in range(len(parts[0]))]
        small.update({parts[0].name(place): room for place, room in enumerate(rooms) if room < 1})
        return [part.take(place for place, room in enumerate(rooms) if enlarge or room >= 1) for part in parts]

    splits = find_splits([targets, inputs] if inputs else [targets], align)
    # Only some of a user's items have been seen, so the small ones cannot all be left out.
    if small and not enlarge and (items or not splits.train[0]):
        room = min(small.values()) if items else median_low(small.values())
        fitting = [max(room * side // scale, 1) * scale for side in crop]
        raise UserError(
            f"Images of '{everything.title}' are too small for crops of {spelled(crop)}, and enlarged targets "
            f"would teach blur. Set data.resolution to {spelled(fitting)} or less, or give larger images."
        )
    if small:
        fate = "are enlarged to fit" if enlarge else "are left out, as enlarged targets would teach blur"
        leftovers.notes.append(
            f"{len(small):,} image(s) are smaller than the crop of {spelled(crop)} and {fate}. "
            f"A lower data.resolution would take them as they are:{list_some(list(small), 5)}"
        )
    train = leftovers.require_some(splits).train
    target = field_of(train[0], (*depth, *crop), config.channels, with_alpha=True)
    if restores and config.input_channels not in (None, target.shape[0]):
        raise UserError("Upscaling keeps the channels. Set data.channels for both, and data.input_channels=null.")
    given = field_of(train[-1], (crop[0] // scale, crop[1] // scale), target.shape[0]) if restores else None
    if given and given.shape[0] != target.shape[0]:
        raise UserError(
            f"The inputs have {given.shape[0]} channels and the targets {target.shape[0]}. Give both the same."
        )
    cropping = replace(making, target=target, input=given, turns=making.turns and (target.can_mirror or bool(items)))
    origins = [] if inputs and is_clean else [making.degradation.title]
    if inputs:
        own = sum(map(train[1].has, range(len(train[1]))))
        origins.insert(0, "their own" if own == len(train[1]) else f"their own (for {own:,})")
    made = f", x{scale} from {' and '.join(origins)} inputs" * restores
    return assemble(splits, cropping, "{0:,} images", leftovers, f", cropped at full size{made}")


def results(config: DataConfig) -> Patches:
    """Whole images in `data.inputs` that are to be compared with those in `data.source`."""
    leftovers, targets = Leftovers(config), open_targets(config, None, Framing())["train"]()
    request = Request.of_inputs(_on_the_scale_of(targets, config)).without(config.source)
    parts = leftovers.align([targets, open_side(request, config, Framing())["train"]()])
    leftovers.require_some(Splits(parts))
    require_fitting_sizes(parts[0], parts[1], 1, _LARGEST_SCALE)
    field = field_of(parts[0], (1, 1), None)
    data = Patches(parts, Cropping(field, field), "{0:,} pairs")
    data.skipped, data.notes = leftovers.skipped, leftovers.notes
    return data


def crops_of_kind(config: DataConfig, field: Field) -> TrainingSet:
    """Of files that `field` reads, at its size."""
    leftovers = Leftovers(config)

    def align(parts: Aligned) -> Aligned:
        (part,) = without_faults(parts, leftovers.skipped)
        index = cast(Store, part.column).index
        fits = [all(np.greater_equal(index.shape(row)[:-1], field.shape[1:])) for row in part.rows]
        leftovers.skipped += [f"{part.name(at)}: it is shorter than a crop" for at, fit in enumerate(fits) if not fit]
        return [part.take(np.flatnonzero(fits).tolist())]

    splits = leftovers.require_some(find_splits([open_side(Request.of_targets(config), config, field)], align))
    return assemble(splits, Cropping(field, None), "{0:,} files", leftovers)


def _on_the_scale_of(targets: Selection, config: DataConfig) -> DataConfig:
    """For inputs that show the same picture, so that equal values look equal."""
    ranges = config.input_value_range or dict(targets.column.value_ranges) or None
    return config.model_copy(update={"input_value_range": ranges})
