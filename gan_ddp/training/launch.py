"""One launch of a run, from joining the other ranks to saying where the results are."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from gan_ddp import console
from gan_ddp.config.loading import load_config, with_source
from gan_ddp.config.schema import ROLES, Config
from gan_ddp.distributed.world import fail_to_join, join_world
from gan_ddp.errors import UserError
from gan_ddp.storage.runs.folder import folder_of
from gan_ddp.strategies.registry import joins_a_run, shares_gpus
from gan_ddp.tasks.task import Task
from gan_ddp.training.announcing import conclude, introduce
from gan_ddp.training.build import assemble
from gan_ddp.training.callbacks.user import UserCallbacks
from gan_ddp.training.kernels import fastest_blur
from gan_ddp.training.loop import Loop
from gan_ddp.training.nets import build_nets
from gan_ddp.training.preflight import Findings, try_out
from gan_ddp.training.records import Records, refuse_faults
from gan_ddp.training.replay import Replayer
from gan_ddp.training.resolving import resolve
from gan_ddp.training.setup import Setup, Supplied, open_data, set_up
from gan_ddp.training.signals import StopRequest
from gan_ddp.training.trainer import Trainer


def train(
    config: Config | str | Path | None = None,
    *,
    generator: nn.Module | None = None,
    discriminator: nn.Module | None = None,
    nets: Mapping[str, nn.Module] | None = None,
    data: Any = None,
    task: Task | None = None,
    callbacks: Sequence[Any] | None = None,
) -> Path:
    """Train, or resume, the run that `config` describes, and return its folder. Under a launcher, all ranks call it.

    Each object replaces what the configuration would build; nets are trained in place. Of the further `nets`, those
    are trained for which the task has a method `NAME_terms`, and the others are frozen. `data` is a data set, or a
    path that stands for `data.source`. After an interrupt, this saves and then raises `KeyboardInterrupt`.
    """
    try:
        if isinstance(data, str | os.PathLike):
            config, data = with_source(config, os.fspath(data)), None
        config = config if isinstance(config, Config) else load_config(config)
        pair = {role: net for role, net in zip(ROLES, (generator, discriminator), strict=True) if net is not None}
        if not isinstance(nets, Mapping | None) or pair.keys() & dict(nets or {}):
            raise UserError("nets takes a dict with each net once, under its name, as in nets={'critic': C}.")
        supplied, hooks = Supplied({**pair, **(nets or {})}, data, task), UserCallbacks(callbacks)
    except UserError as error:
        fail_to_join(error)
    if launch(config, supplied, hooks):
        raise KeyboardInterrupt
    return folder_of(config)


def launch(asked: Config, supplied: Supplied, callbacks: UserCallbacks) -> bool:
    """Resolve, open the data, build, check, restore and loop. True if Ctrl-C ended it."""
    stop, deadline = StopRequest(), time.monotonic() + 60 * (asked.train.max_minutes or math.inf)
    with console.outliving_readers(), ExitStack() as cleanup:
        device, timeout = asked.train.device, asked.train.timeout_seconds
        world = cleanup.enter_context(join_world(device, timeout, shares_gpus(asked.strategy)))
        # A resumed run has its own configuration, under what the user has changed.
        config = resolve(asked, world, supplied.nets, own_task=supplied.task is not None)

        setup = set_up(config, supplied, world, cleanup)  # The strategy and the objective, which need no data.
        setup, data = open_data(setup)
        nets = world.together(lambda: build_nets(setup, data))
        findings = try_out(setup, data, nets)  # One step on copies.
        refuse_faults(setup, findings)
        if not setup.strategy.keeps_records:
            worker = assemble(setup, data, nets, findings, cleanup, stop.received)
            return _work_for_a_server(setup, worker, findings, stop, deadline)

        records = Records(setup, data, nets["generator"], findings)
        records.open(cleanup)  # Rank 0 locks the run folder, and refuses changes that would spoil its run.
        records.initialise(nets)  # A new run may take its first weights from run.init_from.
        trainer = assemble(setup, data, nets, findings, cleanup, stop.received)  # DDP wrappers, then optimizers.
        loop = Loop(trainer, folder_of(config), stop.received, deadline)
        records.restore(loop, callbacks)
        if loop.finished:
            return False
        introduce(setup, data, findings, loop)

        # Choose the fastest kernels, or keep a resumed run's, and trace the updates if they are to be replayed.
        blur = cleanup.enter_context(fastest_blur(setup, findings.blurs, records.blur))
        replayer = cleanup.enter_context(closing(Replayer(trainer, setup.config.train, not setup.has_user_parts)))
        replayer.start(watch=bool(callbacks.callbacks), trial=partial(records.try_looking, loop))

        cleanup.enter_context(stop.listening())
        watchers = [callbacks, replayer, trainer.feed]  # Any of them may stop the run.
        with records.recorders(loop, blur) as recorders:  # The log, the grids and the progress bar.
            loop.proceed(records.measurers, watchers, recorders, records.checkpointer)
        conclude(setup, data, loop, records.scorer)
        loop.raise_failure()
        return loop.group.any(stop.by_interrupt)


def _work_for_a_server(setup: Setup, trainer: Trainer, findings: Findings, stop: StopRequest, deadline: float) -> bool:
    """The server keeps the run folder, and calls the callbacks. One of this same launch also keeps the time."""
    loop = Loop(
        trainer, folder_of(setup.config), stop.received, deadline if joins_a_run(setup.config.strategy) else math.inf
    )
    replayer = Replayer(trainer, setup.config.train, not setup.has_user_parts)
    with fastest_blur(setup, findings.blurs, None), closing(replayer):
        replayer.start()
        with stop.listening():
            console.say(f"Working for {loop.path}.")
            loop.proceed(measurers=[], watchers=[replayer], recorders=[])
    loop.raise_failure()
    return stop.by_interrupt
