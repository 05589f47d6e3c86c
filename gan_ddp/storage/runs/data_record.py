"""The list of a run's data files, so that a launch on other data can say what is different."""

import json
from collections.abc import Sequence
from pathlib import Path

from gan_ddp.data import TrainingSet
from gan_ddp.files.atomic import atomic_write
from gan_ddp.storage.runs.folder import writing

_NAME, _MOST_NAMED = "data-files.json", 5


def record_files(run_dir: Path, data: TrainingSet, is_new: bool) -> None:
    path = run_dir / _NAME
    if (is_new or not path.exists()) and (files := data.files()):
        with writing(path), atomic_write(path) as file:
            file.write(json.dumps({"fingerprint": data.fingerprint, "files": files}).encode())


def changed_files(run_dir: Path, fingerprint: str, data: TrainingSet) -> list[str]:
    """How `data` differs from the run's, which had that `fingerprint`. Empty where either has no list of files."""
    try:
        record = json.loads((run_dir / _NAME).read_bytes())
    except (OSError, ValueError, RecursionError):
        return []
    if record["fingerprint"] != fingerprint or not (now := data.files()):
        return []
    before = record["files"]
    both = [name for name in now if name in before]
    kinds = {
        "added": [name for name in now if name not in before],
        "removed": [name for name in before if name not in now],
        "changed": [name for name in both if now[name][0] != before[name][0]],
        "relabelled": [name for name in both if now[name][1] != before[name][1]],
    }
    found = [f"{len(names):,} {kind}: {_some(names)}" for kind, names in kinds.items() if names]
    return found or ["the files are the same, but other settings or a newer gan_ddp read them differently"]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED)
