"""What a run would train on, as a picture."""

from contextlib import closing
from pathlib import Path
from typing import Any

from gan_ddp import console
from gan_ddp.config.schema import Config, TaskConfig
from gan_ddp.data import Batches, TrainingSet
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.inference.output import output_file
from gan_ddp.storage.runs.pictures import make_grid, save_png, side_by_side
from gan_ddp.tasks import TASKS, build_task
from gan_ddp.tasks.task import Task

_EXAMPLES, _A_ROW = 24, 3


def write_examples(config: Config, out: Path) -> TrainingSet:
    """The run's first samples, each input before its target. No backbone is needed for that."""
    name = config.task.name
    *_, arguments = getattr(TASKS.find(name), "after_training", Task.after_training)(config.task.arguments)
    sizes: dict[str, Any] = {"resolution": config.data.resolution, "batch_size": config.train.batch_size}
    data = build_task(TaskConfig(name=name, **arguments), **sizes).open_data(config.data, Group(), None)
    count = min(_EXAMPLES, _EXAMPLES if data.uses_seeds else len(data))
    with (
        console.silenced(),
        closing(Batches(data, config.run.seed, count, slice(None), config.data.flip, "cpu")) as batches,
    ):
        samples = batches.at(0)
    shown = (data.fields[each].pictures(samples[each]) for each in ("input", "target", "sharpened") if each in samples)
    if not (panels := [each for each in shown if each is not None]):
        raise UserError("This data has no pictures to show. It is prepared all the same.")
    with output_file(out, [".png"]) as file:
        save_png(make_grid(side_by_side(panels), max(_A_ROW * len(panels), 2 * _A_ROW)), file)
    return data
