"""The work of `gan-ddp prepare`."""

import shutil
from pathlib import Path

from rich.filesize import decimal

from gan_ddp.config.schema import DataConfig
from gan_ddp.data.fields.framing import Framing
from gan_ddp.data.images.scale import stated
from gan_ddp.data.sources.user_data import is_user_data
from gan_ddp.data.store import store
from gan_ddp.data.store.cache import cache_folder
from gan_ddp.data.store.origins import Request, locate
from gan_ddp.data.views.whole import Whole, open_whole
from gan_ddp.errors import UserError, list_some
from gan_ddp.files.replacing import Replacer, draft_beside


def prepare(config: DataConfig, out: Path | None = None) -> Whole:
    """Fill the cache or, given `out`, write a folder that stands on its own."""
    if is_user_data(config.source):
        raise UserError(f"'{config.source}' is your own data set, which is never cached. Train on it directly.")
    images = open_whole(config) if out is None else _write_folder(config, out.expanduser().resolve())
    assert isinstance(images, Whole)
    return images


def _write_folder(config: DataConfig, out: Path) -> Whole:
    origin = locate(Request.of_targets(config), cache_folder(config))
    if origin.folder is not None and out.is_relative_to(origin.folder):
        raise UserError(f"--out '{out}' lies inside the data folder. Choose a folder outside it.")
    try:
        earlier = list(out.iterdir()) if out.exists() else []
        if any(path.name not in store.FILES for path in earlier):
            raise UserError(f"--out '{out}' already holds other files. Choose a new or empty folder.")
        framing = Framing(config.resolution, config.fit, channels=config.channels or 0)
        (draft := draft_beside(out)).mkdir(parents=True)
        try:
            store.write(draft, origin.source, framing, with_values=True)
            Replacer(out.parent).replace(out, draft)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise UserError(f"Cannot write to --out '{out}': {error.strerror or error}. Choose another folder.") from error
    images = Whole(store.Store(out))
    return images.with_condition() if config.condition else images


def describe(images: Whole) -> str:
    channels, *lengths = images.item_shape
    size = decimal(len(images) * images.fetch([0])[0].nbytes)
    classes = [f"{name}: {count:,}" for name, count in zip(images.class_names, images.class_sizes(), strict=True)]
    skipped = images.skipped
    shape = "x".join(map(str, lengths))
    unclassed = f"Labels   {images.condition.summary}" if images.condition else "No class labels"
    lines = [
        f"{len(images):,} images of {shape} with {channels} channel(s), {size} in {images.store.folder}",
        f"{len(classes):,} classes:{list_some(classes, 100)}" if classes else unclassed,
        f"{len(skipped):,} skipped:{list_some(skipped, len(skipped))}" if skipped else "Nothing skipped",
        *images.statements,
        *([f"Scale    {stated(images.target.value_ranges)}"] if images.target.value_ranges else []),
        *(f"Note: {note}" for note in images.notes),
    ]
    return "\n".join(lines)
