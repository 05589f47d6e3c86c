"""The same seeds or photos through several checkpoints or models, each with its scores."""

import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from PIL import Image

from gan_ddp import console
from gan_ddp.data.fields.image import to_picture
from gan_ddp.distributed.draws import private_randomness
from gan_ddp.errors import UserError
from gan_ddp.inference.output import output_file
from gan_ddp.inference.sampling import MOST_IN_GRID, draw, require_images, seeded
from gan_ddp.inference.scoring import Report
from gan_ddp.inference.sheets import Sheet, require_room
from gan_ddp.storage.description import Description, Wanted
from gan_ddp.storage.loading import Model, read_model
from gan_ddp.storage.runs.checkpoint_file import list_checkpoints, step_name
from gan_ddp.storage.runs.journal import read_evaluation

_BEST = "best.pt"
_NOT_IN_CAPTIONS = ("kid", "density", "coverage", "inception_score", "baseline_")
_LOWEST_ROW = 32  # Two lines of text.
_LONGEST_NAME = 60


@dataclass(frozen=True)
class Row:
    name: str
    step: int
    report: Report | None
    basis: object  # The data and the task with which the scores were measured.
    pictures: list[Image.Image]

    @property
    def scores(self) -> dict[str, float]:
        return self.report.scores if self.report else {}

    @property
    def caption(self) -> list[str]:
        name = self.name.replace("/checkpoints/", " ")
        if len(name) > _LONGEST_NAME:  # The checksum stands for what is cut off.
            name = f"{zlib.crc32(os.fsencode(name)):08x}...{name[-_LONGEST_NAME:]}"
        hidden = _NOT_IN_CAPTIONS + ("frechet_distance",) * ("fid" in self.scores)
        shown = [f"{key} {value:.4g}" for key, value in self.scores.items() if not key.startswith(hidden)]
        return [f"{name}, step {self.step:,}" if self.step else name, *(shown[:4] or ["no score"])]


@dataclass(frozen=True)
class Subjects:
    """What every model is given: seeds, or `photos` if it takes images."""

    seeds: list[int]
    photos: Sequence[Path] = ()
    wanted: Wanted = None
    truncation: float = 1.0

    def __len__(self) -> int:
        return len(self.photos or self.seeds)

    @torch.no_grad()
    def pictures(self, model: Model) -> Iterator[Image.Image]:
        require_images(model, "A comparison")
        description = model.description
        if model.from_noise and self.photos:
            raise UserError(
                f"--images is for models that take images, and '{description.name}' does not. Give --seeds."
            )
        if not model.from_noise and not self.photos:
            raise UserError(f"The task {description.task['name']} takes images, not seeds. Give --images a.jpg b.jpg.")
        chosen = description.choose(self.wanted)
        for seed in [] if self.photos else self.seeds:
            yield to_picture(draw(model, seeded(model, seed, chosen), self.truncation)[0])
        for photo in self.photos:
            with private_randomness(0, model.device):
                output = model.infer(model.field("input").in_files().read(photo)[None].to(model.device))
            yield to_picture(output[0])


def write_comparison(
    names: list[str],
    subjects: Subjects,
    out: Path,
    load: Callable[[str], Model],
    measure: Callable[..., Report] | None = None,
) -> list[Row]:
    """A row for each checkpoint of one run, or else for each model. Without `measure`, scores come from the runs."""
    run = Path(names[0]).expanduser()
    checkpoints = [str(path) for path in [*list_checkpoints(run), *run.glob(f"checkpoints/{_BEST}")]]
    whole_run = len(names) == 1 and bool(checkpoints)
    names = checkpoints if whole_run else names
    if (cells := len(names) * len(subjects)) > MOST_IN_GRID:
        raise UserError(f"A grid holds up to {MOST_IN_GRID:,} images, not {cells:,}. Give fewer seeds or models.")
    rows, failures = [], []
    measure = measure and partial(measure, rivals=_descriptions(names))
    with output_file(out, [".png"]) as file, console.progress("Comparing", len(names)) as task:
        for name in names:
            try:
                model = load(name)
            except UserError as error:  # A checkpoint may be damaged, or removed by a run that is training.
                if not whole_run:
                    raise
                failures.append(error)
            else:
                rows.append(_row(name, model, subjects, cells, measure))
            task.advance()
        if not rows:
            raise failures[-1]
        for failure in failures:
            console.warn(f"{failure} It is left out.")
        if whole_run:  # best.pt is last, and so stands for the numbered file of its step.
            rows = sorted({row.step: row for row in rows}.values(), key=lambda row: row.step)
        _sheet(rows).save(file, format="PNG")
    if measure is None:
        _warn_about_scores(rows)
    return rows


def as_table(rows: list[Row]) -> str:
    metrics = list(dict.fromkeys(name for row in rows for name in row.scores))
    lines = [["model", "step", *metrics]]
    for row in rows:
        lines.append([row.name, str(row.step), *(f"{row.scores[m]:.4g}" if m in row.scores else "-" for m in metrics)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in lines)


def _descriptions(names: list[str]) -> list[Description]:
    found = []
    for name in names:
        with suppress(UserError), console.silenced():  # Loading it will say what is wrong.
            found.append(read_model(name).description)
    return found


def _row(name: str, model: Model, subjects: Subjects, cells: int, measure: Callable[[str], Report] | None) -> Row:
    pictures = []
    for picture in subjects.pictures(model):
        require_room(cells, picture.size[::-1], "Give fewer seeds or models.")
        pictures.append(picture)
    step, path = model.description.step, Path(name).expanduser()
    if measure is not None:
        return Row(name, step, measure(name), None, pictures)
    recorded = None
    if path.is_dir():
        recorded = read_evaluation(path, step)
    elif path.name in (_BEST, step_name(step, ".pt")):
        recorded = read_evaluation(path.resolve().parent.parent, step)
    task = model.description.task
    basis = model.description.fingerprint, [task.get(key) for key in ("name", "backbone", "weights", "degradation")]
    return Row(name, step, Report(*recorded) if recorded else None, basis, pictures)


def _sheet(rows: list[Row]) -> Image.Image:
    """Smaller images are enlarged to the largest."""
    firsts = [row.pictures[0] for row in rows]
    height, width = max(each.height for each in firsts), max(each.width for each in firsts)
    scale = -(-_LOWEST_ROW // height)
    sheet = Sheet(len(rows), len(rows[0].pictures), (scale * height, scale * width), channels=3)
    for y, row in enumerate(rows):
        for x, picture in enumerate(row.pictures):
            sheet.paste(picture, y, x)
    return sheet.with_captions([row.caption for row in rows])


def _warn_about_scores(rows: list[Row]) -> None:
    mend = "--data SOURCE measures them all alike."
    bases = [(row.basis, row.report.protocol) for row in rows if row.report]
    if any(basis != bases[0] for basis in bases):
        console.warn(f"These scores cannot be compared: their data, networks or sample counts differ. {mend}")
    elif len(bases) < len(rows):
        console.say(f"{len(rows) - len(bases)} of the {len(rows)} models have no recorded score. {mend}")
