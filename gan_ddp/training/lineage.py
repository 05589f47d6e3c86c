"""A run's data, in the light of its earlier launches and of the model that it is tuned from."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gan_ddp import console
from gan_ddp.config.schema import Config, DataConfig
from gan_ddp.data import TrainingSet
from gan_ddp.data.history import History
from gan_ddp.data.holding_out import history_of
from gan_ddp.data.images.scale import as_ranges
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.storage.description import Description
from gan_ddp.storage.loading import read_model
from gan_ddp.storage.runs.checkpoint_file import read_header
from gan_ddp.storage.runs.folder import folder_of
from gan_ddp.tasks.task import Task


def open_with_history(config: Config, world: Group, task: Task, dataset: Any) -> tuple[TrainingSet, History | None]:
    """A run keeps the split that it began with, and holds out nothing that it or its origin has trained on."""

    def open_with(**changes: Any) -> TrainingSet:
        return task.open_data(config.data.model_copy(update=changes), world, dataset)

    data, history = open_with(), History()
    if task.from_noise and not data.target.value_ranges:
        return data, None
    if began := world.on_leader(lambda: (read_header(folder_of(config)) or {}).get("data")):
        with console.silenced():
            data, history = _as_begun(data, began, config.data, open_with)
    elif data.division and (origin := world.on_leader(lambda: _origin_of(config))):
        history = replace(
            data.division.recall(History.of(origin.history), origin.fingerprint), held_out=history.held_out
        )
        had_some, data = bool(data.held_out), data.division.apply(history)
        if had_some and not data.held_out:
            console.warn(
                f"{config.run.init_from} has trained on all of these samples, so none can be held out, and the scores "
                "are those of training data. For fair ones, add new samples."
            )
    return data, None if task.from_noise else history + history_of(data)


def _as_begun(
    data: TrainingSet, began: dict[str, Any], config: DataConfig, open_with: Callable[..., TrainingSet]
) -> tuple[TrainingSet, History]:
    """With what the first launch found for itself: the scale, which added files would shift, and the split."""
    history, fingerprint, now = History.of(began.get("history")), began["fingerprint"], data.describe()
    found = {key: began.get(f"{key}s") for key in ("value_range", "input_value_range") if not getattr(config, key)}
    ranges = {key: as_ranges(each) for key, each in found.items() if each and as_ranges(each) != now[f"{key}s"]}
    data = open_with(**ranges) if ranges else data
    if data.division:
        history = data.division.recall(history, fingerprint)
        data = data.division.as_begun(history, fingerprint)
    is_unexplained = data.fingerprint != fingerprint and data.held_out and not len(history.trained)
    if is_unexplained and (whole := open_with(held_out=0, **ranges)).fingerprint == fingerprint:
        return whole, history  # It has trained on what is now taken for a split.
    return data, history


def _origin_of(config: Config) -> Description | None:
    with suppress(UserError), console.silenced():  # Loading its weights will say what is wrong.
        return read_model(config.run.init_from).description if config.run.init_from else None
    return None
