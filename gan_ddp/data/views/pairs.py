"""Pairs and two unpaired sets, brought to one size, in this process alone. A `dataset` stands in for the source."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np

from gan_ddp.config.schema import DataConfig, sides
from gan_ddp.data.fields.framing import Framing
from gan_ddp.data.sources.files import Wanted
from gan_ddp.data.store.cache import cache_folder
from gan_ddp.data.store.origins import Origin, Request, locate
from gan_ddp.data.training_set import TrainingSet
from gan_ddp.data.views.dividing import Aligned, Selection, find_splits, open_side
from gan_ddp.data.views.layouts import advice_for_pairs, domain_pattern, has_domains
from gan_ddp.data.views.matching import require_fitting_sizes, without_faults
from gan_ddp.data.views.patches import Cropping
from gan_ddp.data.views.sides import Leftovers, assemble, field_of, open_inputs, open_targets, side_of, user_items
from gan_ddp.errors import UserError


def paired(config: DataConfig, dataset: Any) -> TrainingSet:
    items, leftovers = user_items(config, dataset), Leftovers(config)
    for_targets, for_inputs = _resized(config, "targets"), _resized(config, "inputs")
    if config.side_by_side:
        is_left = config.side_by_side == "input_left"
        targets = open_targets(config, items, replace(for_targets, half="right" if is_left else "left"))
        half = replace(for_inputs, half="left" if is_left else "right")
        inputs = side_of(config, items, half, Request.of_inputs(config), config.input_channels)
    elif found := open_inputs(config, items, for_inputs, config.input_channels):
        targets, inputs = open_targets(config, items, for_targets), found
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
    return assemble(splits, _resized_cropping(config, splits.train, is_paired=True), "{0:,} pairs", leftovers)


def unpaired(config: DataConfig, dataset: Any) -> TrainingSet:
    items, leftovers = user_items(config, dataset), Leftovers(config)
    for_targets, for_inputs = _resized(config, "targets"), _resized(config, "inputs")
    if inputs := open_inputs(config, items, for_inputs, config.input_channels):
        sets = [open_targets(config, items, for_targets), inputs]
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
    cropping = _resized_cropping(config, splits.train, is_paired=False)
    return assemble(splits, cropping, "{1:,} inputs and {0:,} targets", leftovers)


def _unopened(config: DataConfig) -> Origin:
    return locate(replace(Request.of_targets(config), labelled=False), cache_folder(config))


def _resized(config: DataConfig, role: Literal["inputs", "targets"]) -> Framing:
    label_maps = None if config.label_maps == "auto" else config.label_maps in (role, "both")
    return Framing(
        [round(side * config.jitter) for side in sides(config.resolution)], config.fit, label_maps=label_maps
    )


def _resized_cropping(config: DataConfig, parts: Aligned, is_paired: bool) -> Cropping:
    def size_of(part: Selection) -> tuple[int, ...]:
        """Floats and volumes are never resized."""
        if not (depth := part.column.depth(part.rows)) and part.column.floats is None:
            return sides(config.resolution)
        sizes = [size for place in range(len(part)) if (size := part.size(place))]
        return *depth, *np.min(sizes, axis=0).tolist()

    targets, inputs = parts
    # Only with cut-outs on both sides is G told of its input's alpha, and `cycle` needs the same channels on both.
    are_cut_out = [getattr(field_of(part, size_of(part), None), "had_alpha", False) for part in parts]
    target = field_of(targets, size_of(targets), config.channels, is_paired or all(are_cut_out))
    given = field_of(inputs, size_of(inputs), config.input_channels, getattr(target, "has_alpha", False))
    is_one_resized = (targets.column.floats is None) != (inputs.column.floats is None)
    if is_paired and (target.shape[1:] != given.shape[1:] or (is_one_resized and config.jitter != 1)):
        raise UserError(
            "Floats and volumes are never resized, so they would not line up with their partners. "
            "Set data.resolution to their size and data.jitter=1, or give images on both sides."
        )
    return Cropping(target, given, is_paired)
