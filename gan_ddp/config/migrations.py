"""What earlier releases stored, brought to today's form as it is read. No other file knows of versions."""

from copy import deepcopy
from typing import Any

from gan_ddp.config.interpolation import escaped
from gan_ddp.config.schema import Config

_RENAMED_MODELS = {"stylegan2_ada": "stylegan2"}
_FIRST_SECTIONS = Config.model_fields.keys() - {"task"}


def migrate_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    if state["format_version"] < 3:
        state["config"] = escaped(_migrate_config(state["config"]))
    return state


def migrate_description(description: dict[str, Any], version: int) -> dict[str, Any]:
    """That of an export."""
    name = _RENAMED_MODELS.get(description["name"], description["name"])
    return description | {"name": name} | {key: escaped(description[key]) for key in ("args", "task") if version < 2}


def migrate_file(config: dict[str, Any]) -> dict[str, Any]:
    """A configuration file, if a run of an earlier version wrote it. Those of 0.1.0 have every section but `task`."""
    run = config.get("run")
    if isinstance(run, dict) and ("edition" in run or config.keys() == _FIRST_SECTIONS):
        return _migrate_config(config)
    return config


def _migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Version 0.2.0 wrote `run.edition`, which is 1 for a run that 0.1.0 began. Such a run had other defaults."""
    config = deepcopy(config)
    data, model = config.get("data", {}), config.get("model", {})
    data.pop("reading", None)
    config.get("strategy", {}).pop("shared_memory", None)
    if model.get("name") in _RENAMED_MODELS:
        model["name"] = _RENAMED_MODELS[model["name"]]
    if config["run"].pop("edition", 1) == 1:
        config["run"]["recorded_recipe"] = None  # Today's recipe of that name is another.
        if model.get("name") in ("biggan", "gan_ddp.models.biggan:build") and data.get("resolution") == 64:
            model.setdefault("args", {}).setdefault("mirrored", True)
        for key, entry in config.get("loss", {}).get("regularizers", {}).items():
            if entry.get("name", key) == "lecam":
                entry.setdefault("plain", True)
    return config
