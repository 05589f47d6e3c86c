"""From a configuration to objects. `prepare` checks everything and changes nothing; `assemble` makes the trainer."""

import hashlib
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import nn

from gan_ddp.config.registry import is_import_path
from gan_ddp.config.schema import Config
from gan_ddp.contracts import ROLES, Role
from gan_ddp.data import Batches, TrainingSet
from gan_ddp.data.pixels import contiguous_inputs
from gan_ddp.distributed.draws import derive_seed, reseed
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.evaluation.calibration import Exercise
from gan_ddp.evaluation.sampling import Probe
from gan_ddp.models.registry import check_model, get_model, with_implied_arguments
from gan_ddp.objectives.objective import Objective
from gan_ddp.objectives.task import Task
from gan_ddp.stored.fine_tuning import freeze_first_layers
from gan_ddp.strategies.base import Strategy, StrategySetup
from gan_ddp.strategies.optimizers import OptimizerFactory, optimizer_factory
from gan_ddp.strategies.registry import build_strategy
from gan_ddp.strategies.tensors import whole
from gan_ddp.tasks import build_task
from gan_ddp.training.ema import AveragedGenerator, ShardedAverage, copy_of
from gan_ddp.training.feed import Feed, Shard
from gan_ddp.training.guards import SkipGuard
from gan_ddp.training.machine import Precision, tuned
from gan_ddp.training.memory import Budget
from gan_ddp.training.preflight import (
    Findings,
    check_combination,
    check_nets,
    refuse_lazy_layers,
    size_lazy_layers,
    try_out,
)
from gan_ddp.training.recompute import recomputing
from gan_ddp.training.schedules import Schedule
from gan_ddp.training.splitting import batch_norms_in
from gan_ddp.training.statistics import Statistics
from gan_ddp.training.trainer import Trainer, plan_phases
from gan_ddp.training.value_ranges import check_ranges


@dataclass(frozen=True)
class Supplied:
    """Objects that a caller passes in place of what the configuration would build."""

    generator: nn.Module | None = None
    discriminator: nn.Module | None = None
    data: Any = None
    task: Task | None = None

    def class_names(self) -> dict[str, str]:
        objects = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: type(value).__name__ for name, value in objects.items() if value is not None}


@dataclass(frozen=True)
class Components:
    data: TrainingSet
    num_classes: int
    shard: Shard
    precision: Precision
    nets: dict[Role, nn.Module]  # Bare.
    spare_generator: nn.Module
    objective: Objective
    optimizers: dict[Role, OptimizerFactory]
    schedule: Schedule
    findings: Findings
    originals: dict[Role, nn.Module] = field(default_factory=dict)  # A caller's nets, where `nets` are copies.


Parts = Components  # Its released name.
NOTHING_SUPPLIED = Supplied()


def assemble(
    config: Config, parts: Components, strategy: Strategy, cleanup: ExitStack, stop: Callable[[], bool] = bool
) -> Trainer:
    """Leaving `cleanup` gives the nets back as they came."""
    train, shard, precision, workers = config.train, parts.shard, parts.precision, strategy.workers
    if not train.channels_last:
        for net in (*parts.nets.values(), parts.spare_generator):
            cleanup.enter_context(contiguous_inputs(net))
    for role, anatomy in parts.findings.anatomies.items():
        if train.recompute:
            cleanup.enter_context(recomputing(parts.nets[role], anatomy, strategy.shards_weights))
        if strategy.shards_weights:
            strategy.shard(role, parts.nets[role], anatomy)
    cleanup.push(lambda failure, *_: None if failure else _update_originals(parts))

    # Each net gets its own DDP wrapper. The optimizers and the two operations are built on the wrapped nets.
    generator = strategy.wrap(parts.nets["generator"])
    discriminator = strategy.wrap(parts.nets["discriminator"])
    strategy.group.broadcast_(parts.objective.state().values())
    strategy.build_optimizers(generator, discriminator, _setup(config, parts, stop))
    phases = plan_phases(generator, discriminator, parts.objective, train)

    seed, device, task = config.run.seed, precision.device, parts.objective.task
    count, flip = train.d_steps + train.takes_extra_reals, config.data.flip
    batches = Batches(parts.data, seed, shard.batch_size, shard.rows, flip, device, precision.dtype, ahead=count)
    cleanup.callback(batches.close)
    feed = Feed(batches, shard, count, seed, bool(parts.num_classes))
    # Not a rank's share of the batch, or the average's statistics would depend on the number of ranks.
    exercise = Exercise(
        Probe(task, parts.data, device), bool(parts.num_classes), train.micro_batch_size or train.batch_size
    )
    ema = (ShardedAverage if strategy.shards_weights else AveragedGenerator)(
        generator, shard.batch_size, **dict(config.ema), exercise=exercise, spare=parts.spare_generator
    )
    guard = SkipGuard(parts.nets.values(), parts.objective, train.max_skipped_steps)
    steps = train.steps if strategy.keeps_records else math.inf  # A worker goes on until its server says stop.
    synchronised = parts.findings.in_step if train.sync_batchnorm and workers and workers.size > 1 else []
    owners: dict[Any, nn.Module] = {**parts.nets, "objective": parts.objective}
    norms = [layer for name in synchronised for layer in batch_norms_in(owners[name])]
    return Trainer(
        phases, strategy, feed, parts.objective, parts.schedule, ema, guard, Statistics(), precision, steps, norms
    )


def prepare(
    config: Config, strategy: Strategy, world: Group, supplied: Supplied = NOTHING_SUPPLIED
) -> tuple[Config, Components]:
    """The configuration comes back with what the data and the nets decide filled in."""
    # The quick checks come first, as reading the data can take long.
    shard = Shard.of_worker(config.train, strategy.workers.rank if strategy.workers else None, strategy.worker_count)
    strategy.check(config.run.dir, len(shard.micro_rows))
    precision = Precision.choose(config.train.precision, world)
    optimizers = {role: optimizer_factory(getattr(config.optim, role), f"optim.{role}", world.device) for role in ROLES}
    own_nets = {role: net for role in ROLES if (net := getattr(supplied, role)) is not None}
    check_nets(own_nets)
    # One rank a node goes first, so that a backbone is downloaded once.
    early = world.together(lambda: _objective(config, supplied.task, precision) if world.local_rank == 0 else None)
    objective = world.together(lambda: early or _objective(config, supplied.task, precision))
    config = _with_settled_task(config, objective.task, world) if supplied.task is None else config
    schedule = Schedule(config.schedule, config.optim, config.train, objective)
    budget = Budget(config, shard, world)
    if len(own_nets) < 2:
        world.together(lambda: check_model(config.model, objective.task.from_noise))
        world.together(lambda: budget.check_weights(objective.task))

    data = objective.task.open_data(config.data, world, supplied.data)
    world.together(lambda: budget.check_batch(data.item_shape))
    implied = objective.task.adapt(data, shard.batch_size)
    precision.place(objective)
    if len(own_nets) < 2:
        config = _changed(config, "model", args=with_implied_arguments(config.model, implied))
    if config.data.conditional is None:
        config = _changed(config, "data", conditional=bool(data.class_names))
    num_classes = len(data.class_names) if config.data.conditional else 0
    if config.eval.features == "auto":
        config = _changed(config, "eval", features=_independent_features(config) if data.is_images else "pixels")
    if config.data.channels is None:
        channels = 1 if len(data.item_shape) == 3 and data.item_shape[0] == 1 else 3
        config = _changed(config, "data", channels=channels)

    sharded = strategy.shards_weights
    host = Precision("fp64" if precision.name == "fp64" else "fp32", torch.device("cpu"))
    samples = world.together(lambda: data.samples([index % len(data) for index in range(shard.trial_size)]))

    def make_nets(own: dict[Role, nn.Module]) -> dict[Role, nn.Module]:
        nets = _nets(config, num_classes, precision, own)
        size_lazy_layers(nets, objective.task, samples, num_classes, precision)
        freeze_first_layers(nets["discriminator"], config.run.freeze_d_layers)
        return nets

    def trial() -> tuple[nn.Module, Findings]:
        """On copies, as it moves buffers and whatever else a forward changes."""
        spares = make_nets({role: copy_of(net) for role, net in own_nets.items()})
        tried_in = host if sharded and not _has_room(precision, spares) else precision
        is_zoo = "discriminator" not in own_nets and not is_import_path(config.model.name)
        check_combination(config.loss, spares["generator"], spares["discriminator"], is_zoo)
        spare_objective = _objective(config, supplied.task and copy_of(supplied.task), tried_in)
        spare_objective.task.adapt(data, shard.batch_size)
        tried_in.place(spare_objective)
        survey = sharded or config.train.recompute
        findings = try_out(
            spares, spare_objective, samples, num_classes, tried_in, config.train, survey, budget.watching_activations
        )
        if world.is_leader:
            is_zoo = "generator" not in own_nets and not is_import_path(config.model.name)
            findings.faults += check_ranges(
                findings.endings, data, config.loss.name, is_zoo and objective.task.from_noise
            )
        for weight in nn.ModuleList(spares.values()).parameters() if sharded else ():
            weight.data = weight.new_empty(0)  # Room for the real nets. The average will bring its own shards.
        return spares["generator"], findings

    spare, findings = world.together(trial)
    findings.faults = world.share(findings.faults)
    findings.in_step = [name for name, habits in findings.habits.items() if not world.any(habits.picks_its_path)]
    if world.any(not findings.channels_last):
        config = _changed(config, "train", channels_last=False)
    originals = own_nets if sharded else {}  # Sharding cannot be undone, so copies are trained.
    nets = make_nets(own_nets | {role: copy_of(net) for role, net in originals.items()})
    for net in (*nets.values(), spare):
        (host if sharded else precision).place(net, config.train.channels_last)
    parts = Components(data, num_classes, shard, precision, nets, spare, objective, optimizers, schedule, findings)
    return config, replace(parts, originals=originals)


@contextmanager
def bare_trainer(config: Config, world: Group) -> Iterator[Trainer]:
    """A trainer with no run folder and no callbacks, for checks and benchmarks."""
    with ExitStack() as cleanup:
        cleanup.enter_context(tuned(config.train, world, sharded=config.strategy.name == "fsdp"))
        strategy = build_strategy(config.strategy, world)
        cleanup.push(lambda failure, *_: strategy.close(failed=failure is not None))
        yield assemble(*prepare(config, strategy, world), strategy, cleanup)


def _has_room(precision: Precision, nets: dict[Role, nn.Module]) -> bool:
    """Whether the device can take whole nets, and what a pass derives from their weights."""
    size = sum(weight.numel() for net in nets.values() for weight in net.parameters()) * precision.dtype.itemsize
    return precision.device.type != "cuda" or 3 * size < torch.cuda.mem_get_info(precision.device)[0]


def _update_originals(parts: Components) -> None:
    for role, original in parts.originals.items():
        targets = original.to(parts.precision.dtype).state_dict()
        for name, tensor in parts.nets[role].state_dict().items():
            if torch.is_tensor(tensor):
                targets[name].copy_(whole(tensor))


def _changed(config: Config, section: str, **values: object) -> Config:
    return config.model_copy(update={section: getattr(config, section).model_copy(update=values)})


def _independent_features(config: Config) -> str:
    """A network that the run trains against would flatter its scores."""
    backbones = config.model.args.get("backbone"), config.task.arguments.get("backbone")
    return "resnet18" if "dinov2" in backbones else "dinov2"


def _with_settled_task(config: Config, task: Task, world: Group) -> Config:
    first, *others = world.gather(task.settled_arguments())
    if different := next((each for each in others if each != first), None):
        raise UserError(f"Rank 0's task came to {first}, and another's to {different}. Set that under `task`.")
    return _changed(config, "task", **first)


def _objective(config: Config, task: Task | None, precision: Precision) -> Objective:
    reseed(derive_seed(config.run.seed, "objective"), precision.device)
    task = build_task(config.task, task, resolution=config.data.resolution, batch_size=config.train.batch_size)
    objective = Objective(config.loss, config.augment, config.data.resolution, config.train.batch_size, task)
    refuse_lazy_layers(objective, "Only G and D may have lazy layers, and the task or the loss has")
    return objective


def _nets(config: Config, num_classes: int, precision: Precision, own: dict[Role, nn.Module]) -> dict[Role, nn.Module]:
    reseed(derive_seed(config.run.seed, "weights"), precision.device)
    assert config.data.channels is not None
    shape = config.data.resolution, config.data.channels, num_classes
    built = get_model(config.model.name, *shape, **config.model.args) if len(own) < 2 else ()
    nets = dict(zip(ROLES, built, strict=False)) | own
    check_nets(nets)
    return {role: nets[role].train() for role in ROLES}


def _setup(config: Config, parts: Components, stop: Callable[[], bool]) -> StrategySetup:
    plain = config.model_dump(mode="json")
    shared = [
        *(plain[key] for key in ("model", "task", "loss", "augment")),
        config.run.seed,
        config.run.freeze_d_layers,
    ]
    shared += [config.train.batch_size, config.train.d_steps, parts.num_classes, parts.data.fingerprint]
    shared += [config.train.takes_extra_reals, config.train.g_first]
    return StrategySetup(
        optimizers=parts.optimizers,
        scale_loss=parts.precision.name == "fp16",
        objective_weights={role: parts.objective.weights(role) for role in ROLES},
        objective_buffers=parts.objective.state(),
        stop_requested=stop,
        identity=hashlib.sha256(repr([shared, parts.precision.dtype]).encode()).hexdigest(),
    )
