"""Tasks by name."""

from typing import Any

from gan_ddp.config.registry import Registry
from gan_ddp.config.schema import TaskConfig
from gan_ddp.errors import UserError
from gan_ddp.tasks.autoencode import Autoencode
from gan_ddp.tasks.cycle import Cycle
from gan_ddp.tasks.generate import Generate
from gan_ddp.tasks.task import Task
from gan_ddp.tasks.translate import Translate
from gan_ddp.tasks.upscale import Upscale
from gan_ddp.tasks.vocode import Vocode

__all__ = ["Autoencode", "Cycle", "Generate", "Task", "Translate", "Upscale", "Vocode"]

TASKS: Registry[Task] = Registry(
    "task",
    {
        "generate": Generate,
        "translate": Translate,
        "cycle": Cycle,
        "upscale": Upscale,
        "autoencode": Autoencode,
        "vocode": Vocode,
    },
)


def build_task(config: TaskConfig, supplied: Task | None = None, **context: Any) -> Task:
    task = TASKS.build(config.name, config.arguments, "task", **context) if supplied is None else supplied
    if not isinstance(task, Task):
        raise UserError(
            f"A task must be an instance of a subclass of gan_ddp.Task, and this is a {type(task).__name__}."
        )
    return task
