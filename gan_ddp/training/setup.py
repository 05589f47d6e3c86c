"""All that a launch can decide and check before it has nets: first without the data, which can take long to read."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from gan_ddp.config.registry import is_import_path
from gan_ddp.config.schema import ROLES, Config, OwnNetConfig
from gan_ddp.data import TrainingSet
from gan_ddp.data.history import History
from gan_ddp.distributed.draws import derive_seed, reseed
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError, suggest
from gan_ddp.models.registry import check_model, with_implied_arguments
from gan_ddp.objectives.objective import Objective
from gan_ddp.storage.runs.folder import RunFolder, folder_of
from gan_ddp.strategies.base import Strategy
from gan_ddp.strategies.optimizers import OptimizerFactory, optimizer_factory
from gan_ddp.strategies.registry import build_strategy
from gan_ddp.tasks import build_task
from gan_ddp.tasks.task import Task
from gan_ddp.training.feed import Shard
from gan_ddp.training.lineage import open_with_history
from gan_ddp.training.machine import Precision, tuned
from gan_ddp.training.memory import explaining_exhaustion, require_room
from gan_ddp.training.net_checks import check_names, check_nets, refuse_lazy_layers
from gan_ddp.training.phases import is_trained
from gan_ddp.training.schedules import Schedule


@dataclass(frozen=True)
class Supplied:
    """Objects that a caller passes in place of what the configuration would build."""

    nets: Mapping[str, nn.Module] = field(default_factory=dict)
    data: Any = None
    task: Task | None = None

    def class_names(self) -> dict[str, Any]:
        """As a checkpoint records them."""
        objects = {role: self.nets.get(role) for role in ROLES} | {"data": self.data, "task": self.task}
        names: dict[str, Any] = {name: type(each).__name__ for name, each in objects.items() if each is not None}
        further = {name: type(net).__name__ for name, net in self.nets.items() if name not in ROLES}
        return names | ({"nets": further} if further else {})


@dataclass(frozen=True)
class Setup:
    config: Config
    supplied: Supplied
    world: Group
    strategy: Strategy
    shard: Shard
    precision: Precision
    objective: Objective
    optimizers: dict[str, OptimizerFactory]  # One for each trained net.
    schedule: Schedule
    history: History | None = None  # What the run will have met of the data, unless it starts from noise.

    @property
    def has_user_parts(self) -> bool:
        """Whether code that is not ours runs inside an update."""
        config = self.config
        named: list[Any] = [*map(config.model.of, ROLES), config.task, config.loss, config.augment]
        by_path = any(is_import_path(each.name) for each in [*named, *config.loss.regularizers.values()])
        return by_path or bool(self.supplied.nets) or self.supplied.task is not None

    def is_from_zoo(self, role: str) -> bool:
        return role not in self.supplied.nets and not is_import_path(self.config.model.of(role).name)

    def num_classes(self, data: TrainingSet) -> int:
        """Or the length of the vector that takes their place."""
        return len(data.label.names) if self.config.data.conditional else 0


def set_up(config: Config, supplied: Supplied, world: Group, cleanup: ExitStack) -> Setup:
    sources = [config.data.source, config.data.inputs] if supplied.data is None else []
    world.on_leader(lambda: RunFolder(folder_of(config)).refuse_inside(sources))
    cleanup.enter_context(explaining_exhaustion(config))
    strategy = build_strategy(config.strategy, world)
    cleanup.push(lambda failure, *_: strategy.close(failed=failure is not None))
    cleanup.enter_context(tuned(config.train, world, strategy.shards_weights))
    shard = Shard.of_worker(config.train, strategy.workers.rank if strategy.workers else None, strategy.worker_count)
    strategy.check(config.run.dir, len(shard.micro_rows))
    precision = Precision.choose(config.train.precision, world)

    # One rank a node goes first, so that a backbone is downloaded once.
    early = world.together(lambda: build_objective(config, supplied.task, precision) if world.local_rank == 0 else None)
    objective = world.together(lambda: early or build_objective(config, supplied.task, precision))
    task = objective.task
    check_names(supplied.nets, task)
    trained = [name for name in dict.fromkeys([*ROLES, *supplied.nets]) if is_trained(name, task)]
    check_nets(supplied.nets, trained, task)
    for weight in nn.ModuleList(supplied.nets.values()).parameters():  # What a launch freezes, the next may train.
        cleanup.callback(setattr, weight, "requires_grad", weight.requires_grad)
    if strays := [name for name in dict(config.optim) if name not in trained]:
        frozen = f"The task has no {strays[0]}_terms, so that net is frozen." * (strays[0] in supplied.nets)
        raise UserError(f"'optim.{strays[0]}' is for no trained net. {frozen or suggest(strays[0], trained)}")
    optimizers = {name: optimizer_factory(config.optim.of(name), f"optim.{name}", world.device) for name in trained}
    world.together(lambda: _check_models(config, [role for role in ROLES if role not in supplied.nets], task))
    schedule = Schedule(config.schedule, config.optim, config.train, objective)
    return Setup(config, supplied, world, strategy, shard, precision, objective, optimizers, schedule)


def _check_models(config: Config, roles: list[str], task: Task) -> None:
    for role in roles:
        net, key = config.model.of(role), config.model.key_of(role)
        check_model(net, key, task.from_noise, is_generator=role == "generator")
        if not is_import_path(net.name):  # This also refuses a size that the model cannot make.
            args = with_implied_arguments(net, key, {"scale": task.scale} if hasattr(task, "scale") else {})
            require_room(config, role, net.model_copy(update={"args": args}))


def build_objective(config: Config, task: Task | None, precision: Precision) -> Objective:
    reseed(derive_seed(config.run.seed, "objective"), precision.device)
    task = build_task(config.task, task, resolution=config.data.resolution, batch_size=config.train.batch_size)
    objective = Objective(config.loss, config.augment, config.data.resolution, config.train.batch_size, task)
    refuse_lazy_layers(objective, "Only G and D may have lazy layers, and the task or the loss has")
    return objective


def open_data(setup: Setup) -> tuple[Setup, TrainingSet]:
    """The configuration comes back with all that it left to the data, the task and the nets."""
    config, task = setup.config, setup.objective.task
    data, history = open_with_history(config, setup.world, task, setup.supplied.data)
    implied = task.adapt(data, setup.shard.batch_size)
    setup.precision.place(setup.objective)

    _require_pictures_for_the_zoo(setup, data)
    conditional, channels_last = config.data.conditional, config.train.channels_last
    filled_in: dict[str, dict[str, Any]] = {
        "data": {
            "conditional": bool(data.condition) or (bool(data.class_names) if conditional is None else conditional),
            "condition": [column.name for column in data.condition.columns] if data.condition else [],
            "channels": config.data.channels or (data.item_shape[0] if len(data.item_shape) >= 3 else 3),
        },
        "task": _settled_by_all(task, setup.world) if setup.supplied.task is None else {},
        "model": _with_implied(setup, implied),
        "optim": {name: config.optim.of(name) for name in setup.optimizers},
        "train": {"channels_last": not setup.has_user_parts if channels_last is None else channels_last},
        "eval": {"features": _features(config, data)},
    }
    sections = {name: getattr(config, name).model_copy(update=values) for name, values in filled_in.items()}
    return replace(setup, config=config.model_copy(update=sections), history=history), data


def _require_pictures_for_the_zoo(setup: Setup, data: TrainingSet) -> None:
    if len(data.item_shape) == 4 and any(map(setup.is_from_zoo, ROLES)):
        raise UserError(
            f"The data is volumes of {'x'.join(map(str, data.item_shape))}, and the zoo's nets are for 2-D images. "
            "Name nets of your own in model.name. If a file is a stack of images, give that file as data.source."
        )


def _settled_by_all(task: Task, world: Group) -> dict[str, Any]:
    first, *others = world.gather(task.settled_arguments())
    if different := next((each for each in others if each != first), None):
        raise UserError(f"Rank 0's task came to {first}, and another's to {different}. Set that under `task`.")
    return first


def _with_implied(setup: Setup, implied: dict[str, Any]) -> dict[str, Any]:
    model, changes = setup.config.model, dict[str, Any]()
    for role in (each for each in ROLES if each not in setup.supplied.nets):
        args = with_implied_arguments(model.of(role), model.key_of(role), implied)
        changes |= {role: OwnNetConfig(name=model.of(role).name, args=args)} if getattr(model, role) else {"args": args}
    return changes


def _features(config: Config, data: TrainingSet) -> str:
    """`auto` is a network that the run does not train against, which would flatter its scores."""
    if config.eval.features != "auto":
        return config.eval.features
    backbones = config.model.of("discriminator").args.get("backbone"), config.task.arguments.get("backbone")
    return (
        "pixels"
        if not data.is_images or not data.target.can_mirror
        else "resnet18"
        if "dinov2" in backbones
        else "dinov2"
    )
