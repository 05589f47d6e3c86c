"""Pairs, two unpaired sets, and crops of large items, in this process alone. A `dataset` stands in for the source."""

from dataclasses import replace
from fractions import Fraction
from itertools import islice
from statistics import median_low
from typing import Any, Literal, cast

import numpy as np

from gan_ddp.config.degradations import PRESETS
from gan_ddp.config.schema import DataConfig, sides, spelled
from gan_ddp.data.fields import Field, Image
from gan_ddp.data.fields.framing import Framing
from gan_ddp.data.holding_out import Division
from gan_ddp.data.images.decoding import note_enlarging
from gan_ddp.data.sources.files import Wanted
from gan_ddp.data.sources.user_data import UserData, is_user_data
from gan_ddp.data.store.cache import cache_folder
from gan_ddp.data.store.origins import Origin, Request, locate
from gan_ddp.data.store.store import Store
from gan_ddp.data.training_set import TrainingSet
from gan_ddp.data.views.dividing import Aligned, Selection, Side, Splits, find_splits, open_side
from gan_ddp.data.views.layouts import advice_for_pairs, domain_pattern, has_domains
from gan_ddp.data.views.low_resolution import find_inputs, of_scale
from gan_ddp.data.views.matching import pair_by_stem, require_fitting_sizes, without_faults
from gan_ddp.data.views.patches import Cropping, Patches
from gan_ddp.data.views.user_columns import UserColumn, UserItems
from gan_ddp.errors import UserError, list_some, listing

_LARGEST_SCALE = 8  # A result lacks the rows and columns that its scale did not divide.


def pairs(config: DataConfig, dataset: Any) -> TrainingSet:
    items, leftovers = _user_items(config, dataset), _Leftovers(config)
    for_targets, for_inputs = _resized(config, "targets"), _resized(config, "inputs")
    if config.side_by_side:
        is_left = config.side_by_side == "input_left"
        targets = _targets(config, items, replace(for_targets, half="right" if is_left else "left"))
        half = replace(for_inputs, half="left" if is_left else "right")
        inputs = _side(config, items, half, Request.of_inputs(config), config.input_channels)
    elif found := _inputs(config, items, for_inputs, config.input_channels):
        targets, inputs = _targets(config, items, for_targets), found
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

    def align(parts: Aligned) -> Aligned:
        parts = leftovers.align(parts)
        is_resized = all(part.column.floats is None and not part.column.depth(part.rows) for part in parts)
        require_fitting_sizes(parts[0], parts[1], None if is_resized else 1)
        return parts

    splits = leftovers.require_some(find_splits([targets, inputs], align))
    leftovers.note_enlarged(splits.train[:1])
    return _assemble(splits, _resized_cropping(config, splits.train, paired=True), "{0:,} pairs", leftovers)


def unpaired(config: DataConfig, dataset: Any) -> TrainingSet:
    items, leftovers = _user_items(config, dataset), _Leftovers(config)
    for_targets, for_inputs = _resized(config, "targets"), _resized(config, "inputs")
    if inputs := _inputs(config, items, for_inputs, config.input_channels):
        sets = [_targets(config, items, for_targets), inputs]
    elif items is None and has_domains(_unopened(config).source):
        of_targets = replace(Request.of_targets(config), wanted=Wanted(pattern=domain_pattern("B")))
        of_inputs = replace(Request.of_inputs(config), wanted=Wanted(pattern=domain_pattern("A")))
        sets = [
            open_side(of_targets, config, for_targets, config.channels),
            open_side(of_inputs, config, for_inputs, config.input_channels),
        ]
    else:
        raise UserError(
            "This task needs two sets of images. Set data.inputs to those that G is given and data.source to those "
            "that it should learn to make, or data.source alone to a folder that holds trainA and trainB."
        )
    splits = find_splits(sets, lambda parts: [without_faults([part], leftovers.skipped)[0] for part in parts])
    leftovers.note_enlarged(leftovers.require_some(splits).train)
    cropping = _resized_cropping(config, splits.train, paired=False)
    return _assemble(splits, cropping, "{1:,} inputs and {0:,} targets", leftovers)


def crops(config: DataConfig, dataset: Any, making: Cropping, restores: bool) -> TrainingSet:
    """`making` says how inputs are made, if the task `restores`. The data decides its fields."""
    items, crop, leftovers = _user_items(config, dataset), sides(config.resolution), _Leftovers(config)
    scale, is_clean = making.scale, making.degradation.is_clean
    targets = _targets(config, items, Framing())
    everything = targets["train"]()
    inputs = _inputs(_on_the_scale_of(everything, config), items, Framing(), config.channels) if restores else None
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
    target = _field(train[0], (*depth, *crop), config.channels, with_alpha=True)
    if restores and config.input_channels not in (None, target.shape[0]):
        raise UserError("Upscaling keeps the channels. Set data.channels for both, and data.input_channels=null.")
    given = _field(train[-1], (crop[0] // scale, crop[1] // scale), target.shape[0]) if restores else None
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
    return _assemble(splits, cropping, "{0:,} images", leftovers, f", cropped at full size{made}")


def results(config: DataConfig) -> Patches:
    """Whole images in `data.inputs` that are to be compared with those in `data.source`."""
    leftovers, targets = _Leftovers(config), _targets(config, None, Framing())["train"]()
    request = Request.of_inputs(_on_the_scale_of(targets, config)).without(config.source)
    parts = leftovers.align([targets, open_side(request, config, Framing())["train"]()])
    leftovers.require_some(Splits(parts))
    require_fitting_sizes(parts[0], parts[1], 1, _LARGEST_SCALE)
    field = _field(parts[0], (1, 1), None)
    data = Patches(parts, Cropping(field, field), "{0:,} pairs")
    data.skipped, data.notes = leftovers.skipped, leftovers.notes
    return data


def crops_of_kind(config: DataConfig, field: Field) -> TrainingSet:
    """Of files that `field` reads, at its size."""
    leftovers = _Leftovers(config)

    def align(parts: Aligned) -> Aligned:
        (part,) = without_faults(parts, leftovers.skipped)
        index = cast(Store, part.column).index
        fits = [all(np.greater_equal(index.shape(row)[:-1], field.shape[1:])) for row in part.rows]
        leftovers.skipped += [f"{part.name(at)}: it is shorter than a crop" for at, fit in enumerate(fits) if not fit]
        return [part.take(np.flatnonzero(fits).tolist())]

    splits = leftovers.require_some(find_splits([open_side(Request.of_targets(config), config, field)], align))
    return _assemble(splits, Cropping(field, None), "{0:,} files", leftovers)


class _Leftovers:
    """What opening the data leaves out, and what it has to say."""

    def __init__(self, config: DataConfig) -> None:
        self.config, self.skipped, self.notes = config, list[str](), list[str]()

    def align(self, parts: Aligned, scale: int = 1, some: bool = False) -> Aligned:
        """The usable targets, each beside its input if there are any."""
        config, targets = self.config, parts[0]
        if not config.side_by_side and (found := find_inputs(targets)):
            parts = [targets.take(place for place in range(len(targets)) if place not in found).anew(), *parts[1:]]
            if config.inputs and parts[1].title == targets.title:  # One folder holds both sides.
                parts[1] = of_scale(parts[0], parts[1].take(sorted(found)), scale).anew()
            else:
                self.notes.append(
                    f"{len(found):,} low-resolution file(s) in '{targets.title}' are not taken for targets, such as "
                    f"{targets.name(min(found))}." + " To learn from them, set data.inputs." * (len(parts) == 1)
                )
        return without_faults(pair_by_stem(parts[0], parts[1], scale, some) if config.inputs else parts, self.skipped)

    def require_some(self, splits: Splits) -> Splits:
        if not all(splits.train):
            raise UserError(f"Nothing usable is left to train on. Repair or remove these:{list_some(self.skipped, 10)}")
        return splits

    def note_enlarged(self, parts: Aligned) -> None:
        resized = [part for part in parts if part.column.floats is None and not part.column.depth(part.rows)]
        sizes = [size for part in resized for place in range(len(part)) if (size := part.size(place))]
        self.notes += note_enlarging(np.array(sizes), self.config.resolution, self.config.fit)


def _on_the_scale_of(targets: Selection, config: DataConfig) -> DataConfig:
    """For inputs that show the same picture, so that equal values look equal."""
    ranges = config.input_value_range or dict(targets.column.value_ranges) or None
    return config.model_copy(update={"input_value_range": ranges})


def _unopened(config: DataConfig) -> Origin:
    return locate(replace(Request.of_targets(config), labelled=False), cache_folder(config))


def _user_items(config: DataConfig, dataset: Any) -> UserItems | None:
    is_own = dataset is not None or is_user_data(config.source)
    return UserItems(UserData(config, dataset, pairs=True)) if is_own else None


def _side(
    config: DataConfig, items: UserItems | None, framing: Framing, request: Request | None, channels: int | None
) -> Side:
    """Without a `request`, the inputs of a user's pairs."""
    if items is None and request is not None:
        return open_side(request, config, framing, channels)
    assert items is not None
    selection = Selection.of(items.data.name, UserColumn(items, framing, of_inputs=request is None))
    return {"train": lambda: selection}


def _targets(config: DataConfig, items: UserItems | None, framing: Framing) -> Side:
    return _side(config, items, framing, Request.of_targets(config).without(config.inputs), config.channels)


def _inputs(config: DataConfig, items: UserItems | None, framing: Framing, channels: int | None) -> Side | None:
    """Those of `data.inputs`, or else of a user's pairs."""
    if config.inputs is None:
        return _side(config, items, framing, None, channels) if items and items.data.input_shape else None
    request = Request.of_inputs(config).without(config.source)
    own = config.model_copy(update={"source": request.source, "args": request.args, "value_range": request.value_range})
    return _side(config, _user_items(own, None), framing, request, channels)


def _resized(config: DataConfig, role: Literal["inputs", "targets"]) -> Framing:
    label_maps = None if config.label_maps == "auto" else config.label_maps in (role, "both")
    return Framing(
        [round(side * config.jitter) for side in sides(config.resolution)], config.fit, label_maps=label_maps
    )


def _resized_cropping(config: DataConfig, parts: Aligned, paired: bool) -> Cropping:
    def size_of(part: Selection) -> tuple[int, ...]:
        """Floats and volumes are never resized."""
        if not (depth := part.column.depth(part.rows)) and part.column.floats is None:
            return sides(config.resolution)
        sizes = [size for place in range(len(part)) if (size := part.size(place))]
        return *depth, *np.min(sizes, axis=0).tolist()

    targets, inputs = parts
    # Only with cut-outs on both sides is G told of its input's alpha, and `cycle` needs the same channels on both.
    are_cut_out = [getattr(_field(part, size_of(part), None), "had_alpha", False) for part in parts]
    target = _field(targets, size_of(targets), config.channels, paired or all(are_cut_out))
    given = _field(inputs, size_of(inputs), config.input_channels, getattr(target, "has_alpha", False))
    is_one_resized = (targets.column.floats is None) != (inputs.column.floats is None)
    if paired and (target.shape[1:] != given.shape[1:] or (is_one_resized and config.jitter != 1)):
        raise UserError(
            "Floats and volumes are never resized, so they would not line up with their partners. "
            "Set data.resolution to their size and data.jitter=1, or give images on both sides."
        )
    return Cropping(target, given, paired)


def _field(part: Selection, size: tuple[int, ...], channels: int | None, with_alpha: bool = False) -> Field:
    """`with_alpha` keeps that of cut-outs, unless the channels are set."""
    field = part.column.field(part.rows, size, channels)
    if with_alpha and not channels and isinstance(field, Image) and field.had_alpha:
        return replace(field, shape=(field.shape[0] + 1, *size))
    return field


def _assemble(splits: Splits, cropping: Cropping, counts: str, leftovers: _Leftovers, more: str = "") -> TrainingSet:
    shapes = " to ".join("x".join(map(str, field.shape)) for field in (cropping.input, cropping.target) if field)
    clauses = [f" of {shapes}{more}"]
    for role, part in zip(("targets", "inputs"), splits.train, strict=False):
        if getattr(part.column.preparation, "label_maps", False):
            clauses.append(f"the {role} are label maps, resized without blending (data.label_maps)")
    data = Patches(splits.train, cropping, counts, "; ".join(clauses))
    data.skipped = leftovers.skipped
    data.notes = list(dict.fromkeys([*(note for part in splits.train for note in part.column.notes), *leftovers.notes]))
    targets, inputs = splits.train[0], splits.train[-1]
    renamed = (
        at for at in filter(inputs.has, range(len(inputs) * cropping.paired)) if inputs.stems[at] != targets.stems[at]
    )
    data.statements = [f"Pairs    such as {inputs.name(at)} to {targets.name(at)}" for at in islice(renamed, 1)]
    held_out = splits.held_out and Patches(splits.held_out, cropping, counts)
    return Division(data, leftovers.config.held_out, held_out or None, splits.name).apply()
