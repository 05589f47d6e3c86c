"""From nets to a trainer: each trained net is wrapped, then its optimizer is built, and then the operations."""

import hashlib
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager

import torch
from torch import nn

from gan_ddp.config.schema import Config
from gan_ddp.data import Batches, TrainingSet
from gan_ddp.data.pixels import ordinary_layout
from gan_ddp.distributed.draws import Draws
from gan_ddp.distributed.group import Group
from gan_ddp.evaluation.calibration import TypicalInputs
from gan_ddp.evaluation.sampling import Probe
from gan_ddp.strategies.base import StrategySetup
from gan_ddp.strategies.tensors import whole
from gan_ddp.tasks.batch import Batch
from gan_ddp.training.ema import AveragedGenerator, ShardedAverage
from gan_ddp.training.feed import Feed
from gan_ddp.training.guards import SkipGuard
from gan_ddp.training.nets import build_nets
from gan_ddp.training.phases import plan_phases
from gan_ddp.training.preflight import Findings, try_out
from gan_ddp.training.recompute import recomputing
from gan_ddp.training.setup import Setup, Supplied, open_data, set_up
from gan_ddp.training.splitting import batch_norms_in
from gan_ddp.training.statistics import Statistics
from gan_ddp.training.trainer import Trainer

_MOST_FIRST_REALS, _REALS_AT_ONCE = 1024, 16


def assemble(
    setup: Setup,
    data: TrainingSet,
    nets: dict[str, nn.Module],
    findings: Findings,
    cleanup: ExitStack,
    stop: Callable[[], bool] = bool,
) -> Trainer:
    """Leaving `cleanup` gives the nets back without our hooks."""
    config, strategy, objective = setup.config, setup.strategy, setup.objective
    if config.train.pretrain_steps:
        with closing(_first_reals(setup, data)) as reals, setup.precision.autocast():
            setup.world.together(lambda: objective.task.before_pretraining(nets["discriminator"], data, reals))
    _fit_to_strategy(setup, nets, findings, cleanup)

    # Each trained net gets its own DDP wrapper. The optimizers and the operations are built on the wrapped nets.
    wrapped = {name: strategy.wrap(nets[name]) for name in setup.optimizers}
    shared = _strategy_setup(setup, data, nets, stop)
    strategy.group.broadcast_([*shared.objective_buffers.values(), *shared.frozen_state.values()])
    strategy.build_optimizers(wrapped, shared)
    phases = plan_phases(nets | wrapped, objective, config.train)

    feed, ema = _feed(setup, data, cleanup), _average(setup, data, nets["generator"], findings.spare_generator)
    guard = SkipGuard([nets[name] for name in wrapped], objective, config.train.max_skipped_steps)
    steps = config.train.steps if strategy.keeps_records else math.inf  # A worker goes on until its server says stop.
    is_split = strategy.workers is not None and strategy.workers.size > 1
    owners = [(nets | {"objective": objective})[name] for name in findings.in_step]
    norms = batch_norms_in(nn.ModuleList(owners)) if config.train.sync_batchnorm and is_split else []
    return Trainer(
        nets, phases, strategy, feed, objective, setup.schedule, ema, guard, Statistics(), setup.precision, steps, norms
    )


@contextmanager
def bare_trainer(config: Config, world: Group) -> Iterator[Trainer]:
    """A trainer with no run folder and no callbacks, for checks and benchmarks."""
    with ExitStack() as cleanup:
        setup, data = open_data(set_up(config, Supplied(), world, cleanup))
        nets = build_nets(setup, data)
        yield assemble(setup, data, nets, try_out(setup, data, nets), cleanup)


def _fit_to_strategy(setup: Setup, nets: dict[str, nn.Module], findings: Findings, cleanup: ExitStack) -> None:
    train, strategy = setup.config.train, setup.strategy
    for net in () if train.channels_last else (*nets.values(), findings.spare_generator):
        cleanup.enter_context(ordinary_layout(net))
    for name, block_map in findings.block_maps.items():
        if train.recompute:
            cleanup.enter_context(recomputing(nets[name], block_map, strategy.shards_weights))
        if strategy.shards_weights:
            strategy.shard(name, nets[name], block_map)
    cleanup.push(lambda failure, *_: None if failure else _update_originals(setup, nets))


def _update_originals(setup: Setup, nets: dict[str, nn.Module]) -> None:
    """A caller's nets, where copies of them were trained."""
    for name, original in setup.supplied.nets.items():
        if original is not nets[name]:
            targets = original.to(setup.precision.dtype).state_dict()
            for key, tensor in nets[name].state_dict().items():
                if torch.is_tensor(tensor):
                    targets[key].copy_(whole(tensor))


def _first_reals(setup: Setup, data: TrainingSet) -> Generator[Batch, None, None]:
    """Whole on every rank, and read only if the task asks for them."""
    config, device, dtype = setup.config, setup.precision.device, setup.precision.dtype
    size = min(_REALS_AT_ONCE, config.train.batch_size, len(data))
    with closing(Batches(data, config.run.seed, size, slice(None), config.data.flip, device, dtype, 0)) as batches:
        for at in range(0, min(_MOST_FIRST_REALS, config.train.pretrain_steps * config.train.batch_size), size):
            draws = Draws((config.run.seed, "first reals", at), size, device=device, dtype=dtype)
            yield Batch.of(batches.at(at), bool(setup.num_classes(data)), draws=draws)


def _feed(setup: Setup, data: TrainingSet, cleanup: ExitStack) -> Feed:
    config, shard, precision = setup.config, setup.shard, setup.precision
    seed, count = config.run.seed, config.train.d_steps + config.train.takes_extra_reals
    batches = Batches(
        data,
        seed,
        shard.batch_size,
        shard.rows,
        config.data.flip,
        precision.device,
        precision.dtype,
        ahead=count,
        channels_last=bool(config.train.channels_last),
    )
    cleanup.callback(batches.close)
    return Feed(batches, shard, count, seed, bool(setup.num_classes(data)))


def _average(setup: Setup, data: TrainingSet, generator: nn.Module, spare: nn.Module) -> AveragedGenerator:
    train, probe = setup.config.train, Probe(setup.objective.task, data, setup.precision.device)
    # Not a rank's share of the batch, or the average's statistics would depend on the number of ranks.
    exercise = TypicalInputs(probe, bool(setup.num_classes(data)), train.micro_batch_size or train.batch_size)
    kind = ShardedAverage if setup.strategy.shards_weights else AveragedGenerator
    frozen = [weight for weight in generator.parameters() if not weight.requires_grad]
    return kind(generator, train.batch_size, **dict(setup.config.ema), exercise=exercise, spare=spare, frozen=frozen)


def _strategy_setup(
    setup: Setup, data: TrainingSet, nets: dict[str, nn.Module], stop: Callable[[], bool]
) -> StrategySetup:
    config, objective, train = setup.config, setup.objective, setup.config.train
    plain = config.model_dump(mode="json")
    identity = [*(plain[key] for key in ("model", "task", "loss", "augment")), list(nets), data.fingerprint]
    identity += [config.run.seed, config.run.freeze, config.run.freeze_d_layers, setup.num_classes(data)]
    identity += [train.batch_size, train.d_steps, train.takes_extra_reals, train.g_first, setup.precision.dtype]
    frozen = nn.ModuleDict({f"{name}_": net for name, net in nets.items() if name not in setup.optimizers})
    return StrategySetup(
        optimizers=setup.optimizers,
        scale_loss=setup.precision.name == "fp16",
        clip_norms={name: config.optim.of(name).clip_norm for name in setup.optimizers},
        objective_weights={name: objective.weights(name) for name in setup.optimizers},
        objective_buffers=objective.state(),
        frozen_state=dict(frozen.named_parameters()) | dict(frozen.named_buffers()),
        stop_requested=stop,
        identity=hashlib.sha256(repr(identity).encode()).hexdigest(),
    )
