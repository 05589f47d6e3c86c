"""A run keeps the edition of the recipes and defaults that it began with. Edition 1 is that of version 0.1.0."""

from copy import deepcopy
from typing import Any


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's configuration, with what its edition left unsaid."""
    return with_defaults_of_edition(stored | {"run": {"edition": 1} | stored.get("run", {})})


def with_defaults_of_edition(config: dict[str, Any]) -> dict[str, Any]:
    """A whole configuration, with the arguments whose defaults have changed since its edition."""
    config = deepcopy(config)
    if config["run"]["edition"] == 1:
        config["data"]["reading"] = config["data"].get("reading") or 1
        if config["model"]["name"] in ("biggan", "gan_ddp.models.biggan:build") and config["data"]["resolution"] == 64:
            config["model"]["args"].setdefault("mirrored", True)
        for entry in config.get("loss", {}).get("regularizers", {}).values():
            if entry["name"] == "lecam":
                entry.setdefault("plain", True)
    return config
