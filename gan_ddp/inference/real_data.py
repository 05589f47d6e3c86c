"""The real data that a finished model is measured against. Of its own training data, only what it has not met."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gan_ddp import console
from gan_ddp.config.schema import Resolution, sides
from gan_ddp.data import TrainingSet, open_data
from gan_ddp.data.fields import Field
from gan_ddp.data.history import History
from gan_ddp.data.holding_out import division_of, unseen, were_trained
from gan_ddp.data.loading import data_config
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.storage.description import Description
from gan_ddp.tasks.task import Task

_SMALLEST_CROP = 32


class Scored(NamedTuple):
    data: TrainingSet
    is_held_out: bool


@dataclass(frozen=True)
class RealData:
    """What the user said about the real data. The rest follows from the model."""

    source: str
    args: dict[str, Any]
    resolution: Resolution | None = None
    samples: int | None = None
    inputs: str | None = None
    side_by_side: str | None = None
    degradation: str | None = None

    def open(self, group: Group, field: Field | None = None, **image_format: Any) -> TrainingSet:
        if self.inputs or self.side_by_side:
            raise UserError("--inputs and --side-by-side are for a model that takes images. Leave them out.")
        return open_data(data_config(source=self.source, args=self.args, **image_format), group, field=field)

    def unseen_by(self, models: Sequence[Description], lead: Description, task: Task, group: Group) -> Scored:
        """The val or test split, or else all, less what any of the models has trained on. It is opened as by `lead`."""
        histories = [self._history_of(model, task, group) for model in models]
        history = sum((each for each in histories if each is not None), History())
        changes: dict[str, Any] = {"resolution": self.resolution or self._crop_for(lead, task, group, history)}
        changes |= {"input_channels": lead.input_shape[0]} if lead.input_shape else {}
        division = division_of(self._as_in_training(lead, task, group, **changes))
        is_own = _is_known(division.whole, history)
        if lead.pairing.get("jitter", 1) != 1 and not is_own:  # It would crop the images for nothing.
            with console.silenced():
                division = division_of(self._as_in_training(lead, task, group, **changes, jitter=1.0))
        whole, split = division.whole, division.split
        if is_unknown := any(each is None for each in histories):
            console.warn("A model of an earlier release does not record its training images. Some may be scored here.")
        if data := split and unseen(split, history):
            return Scored(data, not is_unknown)
        if data := unseen(whole, history):
            return Scored(data, is_own and not is_unknown)
        met = [np.concatenate(were_trained(whole, each or History())) for each in histories]
        if not all(map(np.all, met)):
            raise UserError(
                f"Each image of '{self.source}' is known to one of these models from its training, and not to all, so "
                "none compares them fairly. Give --data that is new to them."
            )
        console.warn(f"All of '{self.source}' was trained on, so the scores flatter the model. Give other --data.")
        return Scored(whole.part([np.ones(len(keys), bool) for keys in whole.content_keys()], fixed=True), False)

    def _crop_for(self, model: Description, task: Task, group: Group, history: History) -> Resolution:
        """That of training, unless images of other data are smaller, and would not be scored."""
        if not (task.restores and model.input_shape):
            return model.resolution
        scale = model.item_shape[-1] // model.input_shape[-1]
        with console.silenced():
            division = division_of(self._as_in_training(model, task, group, resolution=scale))
        least = np.maximum((division.split or division.whole).sizes().min(axis=0), _SMALLEST_CROP) // scale * scale
        return (
            model.resolution
            if _is_known(division.whole, history)
            else np.minimum(least, sides(model.resolution)).tolist()
        )

    def _history_of(self, model: Description, task: Task, group: Group) -> History | None:
        """None if it cannot be told."""
        history = History.of(model.history)
        if model.fingerprint and not len(history.trained):
            with console.silenced(), suppress(UserError):  # Other data need not fit the training's settings.
                history = division_of(self._as_in_training(model, task, group)).recall(history, model.fingerprint)
            return history if len(history.trained) + len(history.trained_files) else None
        return history

    def _as_in_training(self, model: Description, task: Task, group: Group, **changes: Any) -> TrainingSet:
        keys = model.pairing | model.data_keys
        keys |= {"resolution": model.resolution, "channels": model.channels, "fit": model.fit}
        keys |= {"value_range": model.value_ranges or None, "input_value_range": model.input_value_ranges or None}
        if all("blends" in model.kinds.get(name, {}) for name in ("target", "input")) and task.needs_inputs:
            are_maps = tuple(not model.kinds[name]["blends"] for name in ("target", "input"))
            keys["label_maps"] = ("neither", "targets", "inputs", "both")[are_maps[0] + 2 * are_maps[1]]
        if self.inputs or self.side_by_side:
            keys |= {"inputs": self.inputs, "side_by_side": self.side_by_side}
        elif (model.had_inputs and not self.degradation) or (task.needs_inputs and not keys.get("side_by_side")):
            raise UserError("This model learnt from inputs of its data's own. Give --inputs or --side-by-side too.")
        return task.open_data(data_config(source=self.source, args=self.args, **keys | changes), group, None)


def _is_known(data: TrainingSet, history: History) -> bool:
    return any(mask.any() for mask in were_trained(data, History(history.held_out) + history))
