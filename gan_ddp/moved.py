"""Modules that have moved can still be imported by their released names."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_FORMATS = ("arrays", "containers", "idx", "image_files", "parquet", "torchvision_sets")
NEW_HOMES = {
    **{f"data.{name}": f"data.formats.{name}" for name in _FORMATS},
    **{f"data.label_{name}": f"data.labels.{name}" for name in ("files", "tables")},
    **{f"data.{name}": f"data.cache.{name}" for name in ("prepared", "scanning")},
    **{f"inference.{name}": f"stored.{name}" for name in ("description", "export_file", "fine_tuning", "loading")},
    **{f"strategies.redis_{name}": f"strategies.redis.{name}" for name in ("launch", "link", "private", "server")},
    "objectives.losses": "objectives.operations",
    "objectives.scene": "objectives.task",
    "training.phases": "training.trainer",
    "strategies.redis_worker": "strategies.redis.worker",
    "strategies.rpc_server": "strategies.rpc.server",
}


class Forwarder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        return ModuleSpec(name, self) if package == "gan_ddp" and module in NEW_HOMES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(f"gan_ddp.{NEW_HOMES[module.__name__.partition('.')[2]]}")
