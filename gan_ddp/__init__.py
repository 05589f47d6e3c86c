"""Train GANs on your own images with PyTorch DDP."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gan_ddp import augmentations as augmentations
    from gan_ddp import losses as losses
    from gan_ddp import regularizers as regularizers
    from gan_ddp import tasks as tasks
    from gan_ddp.config.loading import load_config as load_config
    from gan_ddp.data import load_dataset as load_dataset
    from gan_ddp.distributed.wrapping import wrap as wrap
    from gan_ddp.errors import TrainingError as TrainingError
    from gan_ddp.errors import UserError as UserError
    from gan_ddp.objectives.batch import Batch as Batch
    from gan_ddp.objectives.objective import advance as advance
    from gan_ddp.objectives.operations import DiscriminatorOperation as DiscriminatorOperation
    from gan_ddp.objectives.operations import GeneratorOperation as GeneratorOperation
    from gan_ddp.objectives.task import Task as Task
    from gan_ddp.stored.loading import load_generator as load_generator
    from gan_ddp.training.ema import AveragedGenerator as AveragedGenerator
    from gan_ddp.training.launch import train as train

__version__ = "0.2.0"

# Imported on first use, so that the model zoo and `--help` do not pay for the trainer.
_HOMES = {
    "AveragedGenerator": "training.ema",
    "Batch": "objectives.batch",
    "DiscriminatorOperation": "objectives.operations",
    "GeneratorOperation": "objectives.operations",
    "Task": "objectives.task",
    "TrainingError": "errors",
    "UserError": "errors",
    "advance": "objectives.objective",
    "load_config": "config.loading",
    "load_dataset": "data",
    "load_generator": "stored.loading",
    "train": "training.launch",
    "wrap": "distributed.wrapping",
}
_MODULES = ("augmentations", "losses", "regularizers", "tasks")
__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"gan_ddp.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'gan_ddp' has no attribute {name!r}")
    return getattr(import_module(f"gan_ddp.{_HOMES[name]}"), name)
