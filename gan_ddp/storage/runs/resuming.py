"""Which changes to the configuration a run can take when it resumes."""

import hashlib
import reprlib
import shlex
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from gan_ddp.config.interpolation import escaped
from gan_ddp.config.schema import Config
from gan_ddp.config.stored import flatten, to_plain
from gan_ddp.data import TrainingSet
from gan_ddp.errors import UserError
from gan_ddp.storage.runs.data_record import changed_files

# These make it another run, or change what the stored state means.
_FIXED = (
    "run.seed",
    "model.*",
    *(f"task.{key}" for key in ("name", "backbone")),
    "loss.name",
    *(f"data.{key}" for key in ("resolution", "channels", "conditional", "condition", "fit")),
    *(f"data.{key}" for key in ("side_by_side", "input_channels", "label_maps", "jitter", "held_out")),
    *(f"optim.*.{key}" for key in ("name", "amsgrad", "centered", "momentum")),
)
# These matter only if they change the images, which the fingerprint tells.
_READING = ("data.source", "data.inputs", "data.args.*", "data.*value_range*")
# These say how one launch uses its machine, so the next does not inherit them.
_OF_A_LAUNCH = {
    "run": ("dir", "trust_code", "changed_data"),
    "data": ("cache_dir",),
    "train": ("max_minutes", "device", "threads", "replay", "compile", "recompute", "profile", "timeout_seconds"),
}


def without_launch_keys(stored: dict[str, Any]) -> dict[str, Any]:
    return {
        section: {key: value for key, value in entries.items() if key not in _OF_A_LAUNCH.get(section, ())}
        for section, entries in stored.items()
        if section != "strategy"
    }


def digest_references(config: Config) -> dict[str, str]:
    """By key, for the environment's text that must not change. The hash is slow, as the text may be a secret."""
    texts = {".".join(map(str, place)): repr(value) for place, (value, _) in config._references.items()}
    return {
        key: hashlib.scrypt(text.encode(), salt=key.encode(), n=2**14, r=8, p=1, dklen=4).hex()
        for key, text in texts.items()
        if any(fnmatchcase(key, fixed) for fixed in _FIXED)
    }


def list_changes(stored: dict[str, Any], config: Config) -> dict[str, str]:
    """By key. A key that is newer than the stored configuration had its default."""
    before, now = flatten(Config().model_dump(mode="json")) | flatten(stored), flatten(to_plain(config))
    in_full = flatten(escaped(config.model_dump(mode="json")))  # Earlier releases stored the environment's text.
    return {
        key: f"{key}: {before.get(key, 'unset')} -> {now.get(key, 'unset')}"
        for key in sorted(before.keys() | now.keys())
        if before.get(key) not in (now.get(key), in_full.get(key))
        and key not in ("run.recorded_recipe", "run.changed_data")
    }


def check_changes(
    checkpoint: dict[str, Any], header: dict[str, Any], config: Config, folder: Path, data: TrainingSet
) -> dict[str, str]:
    """Refuse a change that would spoil the run, and describe the harmless ones."""
    changes, now = list_changes(checkpoint["config"], config), flatten(header["config"])
    spoiling = [change for key, change in changes.items() if any(fnmatchcase(key, fixed) for fixed in _FIXED)]
    for key, digest in header["references"].items():
        if checkpoint.get("references", {}).get(key, digest) != digest:
            spoiling.append(f"{key}: the environment gives it another value")
    if "run.init_from" in changes and now["run.init_from"] is not None:
        spoiling.append(changes["run.init_from"])
    for part in ("generator", "discriminator", "task"):
        was, is_now = (each.get("supplied", {}).get(part) for each in (checkpoint, header))
        if bool(was) != bool(is_now):
            spoiling.append(f"the {part} was {f'passed to gan_ddp.train as a {was}' if was else 'configured'}")
    before, after = (sorted(each.get("supplied", {}).get("nets", ())) for each in (checkpoint, header))
    if before != after:
        spoiling.append(f"the further nets: {', '.join(before) or 'none'} -> {', '.join(after) or 'none'}")
    elif frozen := [
        name for name in after if (name in checkpoint["config"]["optim"]) != (name in header["config"]["optim"])
    ]:
        spoiling.append(f"whether the {frozen[0]} is trained")
    same_preparation = not changes.keys() & {"data.resolution", "data.channels", "data.fit"}
    then, offer = checkpoint["data"], ""
    if same_preparation and then["fingerprint"] != data.fingerprint:
        keys = [change for key, change in changes.items() if any(fnmatchcase(key, each) for each in _READING)]
        what = ", ".join(keys) or f"data.source: the contents of {now['data.source']} have changed"
        files = changed_files(folder, then["fingerprint"], data)
        change, misfit = f"{what} ({'; '.join(files)})" if files else what, _misfit(then, header["data"], config)
        if misfit or config.run.changed_data == "refuse":
            offer = "" if misfit or spoiling else " run.changed_data=continue goes on with the new data."
            spoiling += [change, *misfit]
        changes["data"] = change
    if spoiling:
        weights = f"run.init_from={shlex.quote(str(folder))}"
        raise UserError(
            f"{folder} holds a run that cannot go on with these changes: {'; '.join(spoiling)}. Undo them, or choose "
            f"another run.dir to start a new run; {weights} starts it from this one's weights.{offer}"
        )
    return changes


def _misfit(then: dict[str, Any], now: dict[str, Any], config: Config) -> list[str]:
    """What the nets have learnt to rely on, and the new data lacks."""
    subjects = {"item_shape": "shape", "input_shape": "inputs' shape"}
    subjects |= {"value_ranges": "scale (data.value_range)", "input_value_ranges": "scale (data.input_value_range)"}
    subjects |= {"class_names": "classes"} if config.data.conditional else {}
    if then.get("condition") and now["condition"]:
        then, now = (each | {"names": each["condition"]["names"]} for each in (then, now))
        subjects["names"] = "condition"
    return [
        f"the data's {subject}: {reprlib.repr(then[key])} -> {reprlib.repr(now[key])}"
        for key, subject in subjects.items()
        if key in then and then[key] != now[key]
    ]
