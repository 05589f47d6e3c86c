"""Which kind of source `data.source` names, found out without reading its images."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from gan_ddp.config.registry import check_arguments
from gan_ddp.data.arrays import open_npz
from gan_ddp.data.containers import Folder, file_state
from gan_ddp.data.image_files import ImageFiles
from gan_ddp.data.source import Source
from gan_ddp.errors import UserError


@dataclass(frozen=True)
class Origin:
    name: str
    state: str
    open: Callable[[], Source]
    folder: Path | None = None


def locate(source: str, args: Mapping[str, Any], root: Path) -> Origin:
    if source == "builtin:fashion":
        path = Path(__file__).parent / "assets" / "fashion.npz"
        return Origin(source, file_state(path), partial(open_npz, path))
    path = Path(source).expanduser().resolve()
    if not path.is_dir():
        raise UserError(f"data.source '{source}' is not a folder.")
    folder = Folder(path)
    opener = partial(ImageFiles, folder)
    return Origin(str(path), folder.state(folder.names), partial(opener, **check_arguments(opener, args, "data.args")))
