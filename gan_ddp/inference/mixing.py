"""Style mixing: each cell has its row's styles, but for some layers that have its column's."""

from dataclasses import replace
from pathlib import Path

from gan_ddp import console
from gan_ddp.contracts import has_style_space
from gan_ddp.data.fields.image import to_picture
from gan_ddp.errors import UserError
from gan_ddp.inference.output import output_file
from gan_ddp.inference.sampling import MOST_IN_GRID, require_images, seeded
from gan_ddp.inference.sheets import Sheet, require_room
from gan_ddp.inference.styles import synthesize, to_styles
from gan_ddp.storage.description import Wanted
from gan_ddp.storage.loading import Model


def write_mixing(
    model: Model,
    rows: list[int],
    columns: list[int],
    out: Path,
    layers: list[int] | None = None,
    wanted: Wanted = None,
    truncation: float = 1.0,
) -> tuple[list[int], int]:
    """The seeds' own images head the rows and columns. Returns the layers that were mixed, and how many there are."""
    require_images(model, "Mixing")
    chosen, (channels, *size) = model.description.choose(wanted), model.description.item_shape
    first = seeded(model, rows[0], chosen)
    if not has_style_space(model.generator) or (shape := to_styles(model, first, 1.0).code.shape)[2:] == ():
        raise UserError(
            f"Mixing needs a style for each layer, as StyleGAN has, and '{model.description.name}' has none. "
            "`gan-ddp interpolate` blends any model's images."
        )
    layers = layers or list(range(shape[1] // 2))
    if max(layers, default=0) >= shape[1]:
        raise UserError(f"There is no layer {max(layers)}. Give --layers from 0 (coarse) to {shape[1] - 1} (fine).")
    if len(rows) * len(columns) > MOST_IN_GRID:
        raise UserError(
            f"A grid holds up to {MOST_IN_GRID:,} images, not {len(rows):,} x {len(columns):,}. Give fewer."
        )
    require_room(len(rows) * len(columns), size, "Give fewer --rows or --columns.")

    left, top = (
        [to_styles(model, seeded(model, seed, chosen), truncation) for seed in side] for side in (rows, columns)
    )
    cells = {(0, x): styles for x, styles in enumerate(top, 1)} | {(y, 0): styles for y, styles in enumerate(left, 1)}
    for y, row in enumerate(left, 1):
        for x, column in enumerate(top, 1):
            cells[y, x] = replace(row, code=row.code.clone())
            cells[y, x].code[:, layers] = column.code[:, layers]

    sheet = Sheet(len(rows) + 1, len(columns) + 1, size, channels)
    with output_file(out, [".png"]) as file, console.progress("Mixing", len(cells)) as task:
        for place, styles in cells.items():
            sheet.paste(to_picture(synthesize(model, styles)[0]), *place)
            task.advance()
        sheet.picture.save(file, format="PNG")
    return layers, shape[1]
