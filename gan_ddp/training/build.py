"""From a configuration to objects. `prepare` checks everything and changes nothing; `assemble` makes the trainer."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gan_ddp.config.schema import Config
from gan_ddp.config.stored import to_plain
from gan_ddp.data import Batches, TrainingSet, open_data
from gan_ddp.distributed.batch_norm import synchronise_batch_norms
from gan_ddp.distributed.draws import derive_seed, reseed
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.evaluation.sampling import labels_like, spread_indices
from gan_ddp.models.registry import MODELS, get_model
from gan_ddp.objectives.batch import Role
from gan_ddp.objectives.objective import Objective
from gan_ddp.stored.fine_tuning import freeze_first_layers
from gan_ddp.strategies.base import ROLES, Plan, Strategy
from gan_ddp.strategies.optimizers import OptimizerFactory, optimizer_factory
from gan_ddp.training.ema import CALIBRATION_SAMPLES, AveragedGenerator
from gan_ddp.training.feed import Feed, Share
from gan_ddp.training.guards import SkipGuard
from gan_ddp.training.machine import Precision
from gan_ddp.training.phases import plan_phases
from gan_ddp.training.preflight import Findings, check_combination, try_out
from gan_ddp.training.schedules import Schedule
from gan_ddp.training.signals import StopRequest
from gan_ddp.training.statistics import Statistics
from gan_ddp.training.trainer import Trainer


@dataclass(frozen=True)
class Parts:
    config: Config  # With what the data decides filled in.
    data: TrainingSet
    share: Share
    precision: Precision
    nets: dict[Role, nn.Module]  # Bare.
    spare_generator: nn.Module
    objective: Objective
    optimizers: dict[Role, OptimizerFactory]
    schedule: Schedule
    findings: Findings

    @property
    def num_classes(self) -> int:
        return _num_classes(self.config, self.data)


def assemble(parts: Parts, strategy: Strategy, stop: StopRequest) -> Trainer:
    config, share, precision, device = parts.config, parts.share, parts.precision, parts.precision.device
    for net in parts.nets.values():
        if config.train.sync_batchnorm and strategy.workers and strategy.workers.size > 1:
            synchronise_batch_norms(net, strategy.workers)
        if config.train.compile:
            net.compile()

    # Each net gets its own DDP wrapper. The optimizers and the two operations are built on the wrapped nets.
    unused = parts.findings.has_unused_parameters
    generator = strategy.wrap(parts.nets["generator"], "generator" in unused)
    discriminator = strategy.wrap(parts.nets["discriminator"], "discriminator" in unused)
    strategy.build_optimizers(generator, discriminator, _plan(parts, stop))
    phases = plan_phases(generator, discriminator, parts.objective, config.train.d_steps, config.train.reuse_fakes)

    batches = Batches(
        parts.data, config.run.seed, share.batch_size, share.rows, config.data.flip, device, precision.dtype
    )
    latent_dim = getattr(parts.spare_generator, "latent_dim")  # noqa: B009
    feed = Feed(batches, share, config.train.d_steps, config.run.seed, latent_dim, config.data.conditional)
    labels = _typical_labels(parts.data).to(device) if config.data.conditional else None
    ema = AveragedGenerator(parts.nets["generator"], parts.spare_generator, config.ema, share.batch_size, labels)
    guard = SkipGuard([generator, discriminator, parts.objective], config.train.max_skipped_steps)
    statistics = Statistics(device)
    return Trainer(
        phases, strategy, feed, parts.objective, parts.schedule, ema, guard, statistics, precision, config.run.seed
    )


def prepare(config: Config, strategy: Strategy, world: Group) -> Parts:
    # The quick checks come first, as reading the data can take long.
    share = Share.of_worker(config.train, strategy.workers.rank if strategy.workers else None, strategy.worker_count)
    strategy.check(config, len(share.micro_rows))
    precision = Precision.choose(config.train.precision, world)
    optimizers = {role: optimizer_factory(getattr(config.optim, role), f"optim.{role}", world.device) for role in ROLES}
    objective = _objective(config, precision)
    schedule = Schedule(config, objective)
    MODELS.check(config.model.name, config.model.args, "model.args", ("resolution", "channels", "num_classes"))

    data = open_data(config.data, world)
    if config.data.channels is None:
        channels = 1 if len(data.item_shape) == 3 and data.item_shape[0] == 1 else 3
        config = _changed(config, "data", channels=channels)

    def trial(config: Config) -> tuple[nn.Module, Findings]:
        spares = _nets(config, data, precision)
        check_combination(config, *spares.values())
        return spares["generator"], try_out(config, spares, _objective(config, precision), data, share, precision)

    try:
        spare, findings = world.together(lambda: trial(config))
    except UserError:
        if not config.train.channels_last:
            raise
        # A net that calls `view` on images or feature maps works only in the ordinary layout.
        config = _changed(config, "train", channels_last=False)
        spare, findings = world.together(lambda: trial(config))
    nets = _nets(config, data, precision)
    return Parts(config, data, share, precision, nets, spare, objective, optimizers, schedule, findings)


def _changed(config: Config, section: str, **values: object) -> Config:
    return config.model_copy(update={section: getattr(config, section).model_copy(update=values)})


def _objective(config: Config, precision: Precision) -> Objective:
    objective = Objective(config.loss, config.augment, config.data.resolution, config.train.batch_size)
    precision.place(objective)
    return objective


def _nets(config: Config, data: TrainingSet, precision: Precision) -> dict[Role, nn.Module]:
    reseed(derive_seed(config.run.seed, "weights"), precision.device)
    assert config.data.channels is not None
    shape = config.data.resolution, config.data.channels, _num_classes(config, data)
    generator, discriminator = get_model(config.model.name, *shape, **config.model.args)
    freeze_first_layers(discriminator, config.run.freeze_d_layers)
    if not config.train.channels_last:
        discriminator.register_forward_pre_hook(lambda _, inputs: (inputs[0].contiguous(), *inputs[1:]))
    return {
        "generator": precision.place(generator, config.train.channels_last).train(),
        "discriminator": precision.place(discriminator, config.train.channels_last).train(),
    }


def _num_classes(config: Config, data: TrainingSet) -> int:
    return len(data.class_names) if config.data.conditional else 0


def _typical_labels(data: TrainingSet) -> Tensor:
    some = spread_indices(len(data), CALIBRATION_SAMPLES).split(32)
    labels = labels_like(torch.cat([data.fetch(indices.tolist())[1] for indices in some]), CALIBRATION_SAMPLES)
    return labels[torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))]


def _plan(parts: Parts, stop: StopRequest) -> Plan:
    config, plain = parts.config, to_plain(parts.config)
    shared = [plain["model"], plain["loss"], plain["augment"], config.run.seed, config.run.freeze_d_layers]
    shared += [config.train.batch_size, config.train.d_steps, parts.num_classes, parts.data.fingerprint]
    return Plan(
        steps=config.train.steps,
        optimizers=parts.optimizers,
        options=parts.schedule.options,
        scale_loss=parts.precision.name == "fp16",
        objective=parts.objective,
        stop_requested=stop.received,
        name=config.run.dir,
        identity=hashlib.sha256(repr([shared, parts.precision.dtype]).encode()).hexdigest(),
    )
