"""What earlier releases stored, brought to today's form as it is read. No other file knows of versions."""

import hashlib
import io
import json
import zipfile
import zlib
from base64 import b64encode
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

from gan_ddp.config.interpolation import escaped
from gan_ddp.config.schema import Config, sides

_FIRST_ZOO = ("dcgan", "infogan", "wgan_gp", "sngan", "biggan", "stylegan2", "r3gan", "few_photos")
_RENAMED_MODELS = {"stylegan2_ada": "stylegan2", **{f"gan_ddp.models.{name}:build": name for name in _FIRST_ZOO}}
_FIRST_SECTIONS = Config.model_fields.keys() - {"task"}


def migrate_checkpoint(state: dict[str, Any], path: Path) -> dict[str, Any]:
    if state["format_version"] < 3:
        state["config"] = escaped(_migrate_config(state["config"]))
        if state["data"].get("input_shape") is None:  # Then the task makes them from the targets.
            state["data"]["input_value_ranges"] = state["data"].get("value_ranges", {})
        if state["config"].get("task", {"name": "generate"})["name"] != "generate":
            state["data"]["history"] = _trained_files(path.parent.parent, state["data"].get("fingerprint"))
    return state


def _trained_files(run: Path, fingerprint: str | None) -> dict[str, str] | None:
    """Up to 0.2.0, only a run's folder lists its files, those that were held out too."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        if (record := json.loads((run / "data-files.json").read_bytes()))["fingerprint"] == fingerprint:
            digests = b"".join(bytes.fromhex(digest[:8]) for digest, _ in record["files"].values())
            return {"trained_files": b64encode(digests).decode()}
    return None


def held_out_by_name(stems: Sequence[str], share: float) -> list[int]:
    """The places that 0.2.0 held out."""
    count = max(min(max(round(share * len(stems)), 1), 300, len(stems) - 1), 0) if share else 0
    return sorted(range(len(stems)), key=lambda place: hashlib.sha256(ascii(stems[place]).encode()).digest())[:count]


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
        if model.get("name") == "biggan" and data.get("resolution") == 64:
            model.setdefault("args", {}).setdefault("mirrored", True)
        for key, entry in config.get("loss", {}).get("regularizers", {}).items():
            if entry.get("name", key) == "lecam":
                entry.setdefault("plain", True)
    return config


def migrate_prepared(folder: Path, manifest: dict[str, Any], record: Any) -> tuple[dict[str, Any], Any, Any]:
    """The manifest, records and checksums of prepared data in format 1, where a skipped image leaves a hole."""
    import numpy as np  # `--help` does without.

    image, count, notes = manifest["image_format"], manifest["stored"], manifest["notes"]
    shape = (*sides(image["resolution"]), image["channels"])
    block, index, records = int(np.prod(shape)), (folder / "index.npy").read_bytes(), np.zeros(count, record)
    has_checks = (folder / "checks.npz").exists()
    if has_checks:
        with zipfile.ZipFile(folder / "checks.npz") as file:
            checks = {name: np.load(io.BytesIO(file.read(f"{name}.npy"))) for name in ("index", "pixels", "digests")}
        sums, records["digest"] = checks["pixels"], checks["digests"]
    else:  # Version 0.1.0 wrote none, so they are made now.
        with (folder / "pixels.u8").open("rb") as pixels:
            sums = np.array([zlib.crc32(each) for each in iter(partial(pixels.read, block), b"")], np.uint32)
    rows, labels = np.load(io.BytesIO(index))
    if checks["index"] != zlib.crc32(index) if has_checks else (np.diff(rows) <= 0).any():
        raise ValueError("index.npy is damaged")
    if not has_checks and len(sums) == count and (blank := (sums[rows] == zlib.crc32(bytes(block))).sum()):
        if blank == len(rows):  # The usual damage is zeros.
            raise ValueError("pixels.u8 holds only zeros")
        notes.append(
            f"{blank} of {len(rows)} images are all black. If the originals are not, '{folder}' is damaged: "
            "delete it, and prepare the data again."
        )
    records["start"], records["shape"], records["size"] = np.arange(count) * block, (*shape, 0), shape[:2]
    records["is_grey"], records["label"][rows] = shape[2] == 1, labels
    records["content"] = sums  # Its originals are not at hand.
    found = {key: manifest[key] for key in ("fingerprint", "class_names")}
    found |= {"faults": dict(zip(np.setdiff1d(np.arange(count), rows).tolist(), manifest["skipped"], strict=True))}
    found |= {"value_ranges": manifest.get("value_ranges", {}), "statements": manifest.get("statements", [])}
    preparation = {"side": image["resolution"], "fit": image["fit"], "channels": image["channels"]}
    layout = {"bytes": count * block, "block": block, "dtype": "u1", "preparation": preparation}
    return layout | {"index": found | {"other_splits": [], "notes": notes}}, records, sums
