"""The targets and the inputs of a task, from their sources to a training set of patches."""

from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from gan_ddp.config.schema import DataConfig
from gan_ddp.data.fields import Field, Image
from gan_ddp.data.fields.framing import Framing
from gan_ddp.data.holding_out import Division
from gan_ddp.data.images.decoding import note_enlarging
from gan_ddp.data.sources.user_data import UserData, is_user_data
from gan_ddp.data.store.origins import Request
from gan_ddp.data.training_set import TrainingSet
from gan_ddp.data.views.dividing import Aligned, Selection, Side, Splits, open_side
from gan_ddp.data.views.low_resolution import find_inputs, of_scale
from gan_ddp.data.views.matching import pair_by_stem, without_faults
from gan_ddp.data.views.patches import Cropping, Patches
from gan_ddp.data.views.user_columns import UserColumn, UserItems
from gan_ddp.errors import UserError, list_some


class Leftovers:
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


def user_items(config: DataConfig, dataset: Any) -> UserItems | None:
    is_own = dataset is not None or is_user_data(config.source)
    return UserItems(UserData(config, dataset, pairs=True)) if is_own else None


def side_of(
    config: DataConfig, items: UserItems | None, framing: Framing, request: Request | None, channels: int | None
) -> Side:
    """Without a `request`, the inputs of a user's pairs."""
    if items is None and request is not None:
        return open_side(request, config, framing, channels)
    assert items is not None
    selection = Selection.of(items.data.name, UserColumn(items, framing, of_inputs=request is None))
    return {"train": lambda: selection}


def open_targets(config: DataConfig, items: UserItems | None, framing: Framing) -> Side:
    return side_of(config, items, framing, Request.of_targets(config).without(config.inputs), config.channels)


def open_inputs(config: DataConfig, items: UserItems | None, framing: Framing, channels: int | None) -> Side | None:
    """Those of `data.inputs`, or else of a user's pairs."""
    if config.inputs is None:
        return side_of(config, items, framing, None, channels) if items and items.data.input_shape else None
    request = Request.of_inputs(config).without(config.source)
    own = config.model_copy(update={"source": request.source, "args": request.args, "value_range": request.value_range})
    return side_of(config, user_items(own, None), framing, request, channels)


def field_of(part: Selection, size: tuple[int, ...], channels: int | None, with_alpha: bool = False) -> Field:
    """`with_alpha` keeps that of cut-outs, unless the channels are set."""
    field = part.column.field(part.rows, size, channels)
    if with_alpha and not channels and isinstance(field, Image) and field.had_alpha:
        return replace(field, shape=(field.shape[0] + 1, *size))
    return field


def assemble(splits: Splits, cropping: Cropping, counts: str, leftovers: Leftovers, more: str = "") -> TrainingSet:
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
