"""A run's nets by name: each is built alone or passed in, and is trained or frozen."""

from contextlib import ExitStack

import torch
from torch import nn

from gan_ddp import console
from gan_ddp.config.schema import ROLES
from gan_ddp.data import TrainingSet
from gan_ddp.data.pixels import contiguous_inputs
from gan_ddp.distributed.draws import derive_seed, reseed
from gan_ddp.models import registry
from gan_ddp.models.ops.labels import take_vectors
from gan_ddp.training.ema import copy_of
from gan_ddp.training.frozen_weights import freeze_by_prefix, freeze_first_layers
from gan_ddp.training.net_checks import check_combination, check_nets, lazy_names, refuse_lazy_layers
from gan_ddp.training.preflight import explaining_failure, prepared, trial_batch
from gan_ddp.training.setup import Setup


def build_nets(setup: Setup, data: TrainingSet) -> dict[str, nn.Module]:
    """G and D come first. Those that are to be sharded stay on the host until then."""
    config, is_sharded = setup.config, setup.strategy.shards_weights
    reseed(derive_seed(config.run.seed, "weights"), setup.precision.device)
    nets = _from_config(setup, data)
    check_nets(nets, ROLES, setup.objective.task)
    for name, net in setup.supplied.nets.items():  # Sharding cannot be undone, so copies are trained.
        nets[name] = copy_of(net) if is_sharded and name in setup.optimizers else net
    nets = {name: nets[name].train(name in setup.optimizers) for name in dict.fromkeys([*ROLES, *nets])}
    if condition := data.condition:
        take_vectors(nn.ModuleList(nets[name] for name in setup.optimizers), condition.mean, condition.scale)
    _size_lazy_layers(nets, setup, data)
    check_combination(config.loss, nets["discriminator"], setup.is_from_zoo("discriminator"))
    if setup.precision.half_type in getattr(nets["generator"], "unsafe_types", ()):
        console.say(f"This generator does not support {setup.precision.name}, so it alone runs in fp32.")

    freeze_first_layers(nets["discriminator"], config.run.freeze_d_layers)
    freeze_by_prefix({name: nets[name] for name in setup.optimizers}, config.run.freeze)
    for name, net in nets.items():
        if name not in setup.optimizers:
            net.requires_grad_(False)
        precision = setup.precision.on_host() if is_sharded and name in setup.optimizers else setup.precision
        precision.place(net, config.train.channels_last)
    return nets


def _from_config(setup: Setup, data: TrainingSet) -> dict[str, nn.Module]:
    config, nets = setup.config, dict[str, nn.Module]()
    wanted = [role for role in ROLES if role not in setup.supplied.nets]
    shape = config.data.resolution, config.data.channels or 1, setup.num_classes(data)
    for key in dict.fromkeys(map(config.model.key_of, wanted)):
        roles = [role for role in wanted if config.model.key_of(role) == key]
        nets |= registry.build_nets(config.model.of(roles[0]), roles, *shape, key)
    return nets


def _size_lazy_layers(nets: dict[str, nn.Module], setup: Setup, data: TrainingSet) -> None:
    """They have no weights until their first call, and DDP, the optimizers and the average need them before."""
    if not any(map(lazy_names, nets.values())):
        return
    batch, task = trial_batch(setup, data, setup.precision), copy_of(setup.objective.task)
    with explaining_failure(lambda: batch, setup.num_classes(data)), ExitStack() as stack, torch.no_grad():
        for role in ROLES:
            stack.enter_context(contiguous_inputs(setup.precision.place(nets[role])))
        batch = prepared(task, nets["generator"], batch)
        task.generate(nets["generator"], batch)
        task.discriminate(nets["discriminator"], batch.reals, batch)
    for role in ROLES:
        refuse_lazy_layers(nets[role], f"The {role} has lazy layers that a first call does not reach")
