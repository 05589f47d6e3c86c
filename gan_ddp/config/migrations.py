"""What earlier releases stored, brought to today's form as it is read. No other file knows of versions."""

from copy import deepcopy
from typing import Any

from gan_ddp.config.interpolation import escaped


def migrate_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    if state["format_version"] < 3:
        config = state["config"]
        state["config"] = escaped(migrate_config(config | {"run": {"edition": 1} | config["run"]}))
    return state


def migrate_description(description: dict[str, Any], version: int) -> dict[str, Any]:
    """That of an export."""
    return description | {key: escaped(description[key]) for key in ("args", "task") if version < 2}


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Version 0.2.0 wrote `run.edition`, which is 1 for a run that 0.1.0 began. Such a run had other defaults."""
    if not (isinstance(config.get("run"), dict) and "edition" in config["run"]):
        return config
    config = deepcopy(config)
    if config["run"].pop("edition") == 1:
        config["run"]["recorded_recipe"] = None  # Today's recipe of that name is another.
        data, model = config.setdefault("data", {}), config.get("model", {})
        data["reading"] = data.get("reading") or 1
        if model.get("name") in ("biggan", "gan_ddp.models.biggan:build") and data.get("resolution") == 64:
            model.setdefault("args", {}).setdefault("mirrored", True)
        for key, entry in config.get("loss", {}).get("regularizers", {}).items():
            if entry.get("name", key) == "lecam":
                entry.setdefault("plain", True)
    return config
