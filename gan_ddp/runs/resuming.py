"""Which changes to the configuration a run can take when it resumes."""

import shlex
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from gan_ddp.config.editions import upgraded
from gan_ddp.config.schema import Config
from gan_ddp.config.stored import flatten, to_plain
from gan_ddp.data import TrainingSet
from gan_ddp.errors import UserError
from gan_ddp.runs.data_record import changed_files

# These make it another run, or change what the stored state means.
_FIXED = (
    "run.seed",
    "model.*",
    *(f"task.{key}" for key in ("name", "backbone")),
    "loss.name",
    *(f"data.{key}" for key in ("resolution", "channels", "conditional", "fit")),
    *(f"data.{key}" for key in ("side_by_side", "input_channels", "label_maps", "jitter", "held_out")),
    *(f"optim.*.{key}" for key in ("name", "amsgrad", "centered", "momentum")),
)
# These matter only if they change the images, which the fingerprint tells.
_READING = ("data.source", "data.inputs", "data.args.*", "data.reading", "data.*value_range*")


def check_changes(checkpoint: dict[str, Any], header: dict[str, Any], folder: Path, data: TrainingSet) -> list[str]:
    """Refuse a change that would spoil the run, and describe the harmless ones."""
    # Through the schema, so that keys which are newer than the checkpoint have their defaults.
    before, now = flatten(to_plain(Config.model_validate(upgraded(checkpoint["config"])))), flatten(header["config"])
    changes = {
        key: f"{key}: {before.get(key, 'unset')} -> {now.get(key, 'unset')}"
        for key in sorted(before.keys() | now.keys())
        if before.get(key) != now.get(key) and key != "run.recorded_recipe"
    }
    spoiling = [change for key, change in changes.items() if any(fnmatchcase(key, fixed) for fixed in _FIXED)]
    if "run.init_from" in changes and now["run.init_from"] is not None:
        spoiling.append(changes["run.init_from"])
    for part in ("generator", "discriminator", "task"):
        was, is_now = (each.get("supplied", {}).get(part) for each in (checkpoint, header))
        if bool(was) != bool(is_now):
            spoiling.append(f"the {part} was {f'passed to gan_ddp.train as a {was}' if was else 'configured'}")
    same_preparation = not changes.keys() & {"data.resolution", "data.channels", "data.fit"}
    if same_preparation and checkpoint["data"]["fingerprint"] != header["data"]["fingerprint"]:
        keys = [change for key, change in changes.items() if any(fnmatchcase(key, each) for each in _READING)]
        what = ", ".join(keys) or f"data.source: the contents of {now['data.source']} have changed"
        files = changed_files(folder, checkpoint["data"]["fingerprint"], data)
        spoiling.append(f"{what} ({'; '.join(files)})" if files else what)
    if spoiling:
        weights = f"run.init_from={shlex.quote(str(folder))}"
        raise UserError(
            f"{folder} holds a run that cannot go on with these changes: {'; '.join(spoiling)}. Undo them, or choose "
            f"another run.dir to start a new run; {weights} starts it from this one's weights."
        )
    return [f"  changed {change}" for change in changes.values()]
