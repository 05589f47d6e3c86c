"""Train GANs on your own images with PyTorch DDP."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from gan_ddp.moved import Forwarder

if TYPE_CHECKING:
    from gan_ddp.config.loading import load_config
    from gan_ddp.data import load_dataset
    from gan_ddp.errors import TrainingError, UserError
    from gan_ddp.objectives.batch import Batch
    from gan_ddp.objectives.operations import DiscriminatorOperation, GeneratorOperation
    from gan_ddp.stored.loading import load_generator
    from gan_ddp.training.launch import train

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "DiscriminatorOperation",
    "GeneratorOperation",
    "TrainingError",
    "UserError",
    "load_config",
    "load_dataset",
    "load_generator",
    "train",
]

# Imported on first use, so that the model zoo and `--help` do not pay for the trainer.
_HOMES = {
    "Batch": "objectives.batch",
    "DiscriminatorOperation": "objectives.operations",
    "GeneratorOperation": "objectives.operations",
    "TrainingError": "errors",
    "UserError": "errors",
    "load_config": "config.loading",
    "load_dataset": "data",
    "load_generator": "stored.loading",
    "train": "training.launch",
}
sys.meta_path.append(Forwarder())


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gan_ddp' has no attribute {name!r}")
    return getattr(import_module(f"gan_ddp.{_HOMES[name]}"), name)
