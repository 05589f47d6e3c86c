"""One launch of a run, from joining the other ranks to saying where the results are."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gan_ddp import console
from gan_ddp.config.loading import load_config
from gan_ddp.config.registry import is_import_path
from gan_ddp.config.schema import Config
from gan_ddp.config.stored import to_plain, to_yaml
from gan_ddp.data import TrainingSet
from gan_ddp.distributed.draws import private_randomness
from gan_ddp.distributed.world import fail_to_join, join_world
from gan_ddp.errors import UserError
from gan_ddp.evaluation.calibration import Exercise, needs_calibration
from gan_ddp.evaluation.evaluator import Evaluator, higher_is_better
from gan_ddp.evaluation.sampling import Probe
from gan_ddp.models import blurring
from gan_ddp.objectives.task import Task
from gan_ddp.runs.checkpoint_writer import CheckpointWriter
from gan_ddp.runs.data_record import record_files
from gan_ddp.runs.folder import RunFolder
from gan_ddp.runs.journal import Journal
from gan_ddp.runs.resuming import check_changes, digest_references
from gan_ddp.stored.fine_tuning import initialise_from
from gan_ddp.strategies.base import Strategy
from gan_ddp.strategies.registry import build_strategy
from gan_ddp.training.announcing import conclude, introduce
from gan_ddp.training.build import Components, Supplied, assemble, prepare
from gan_ddp.training.callbacks import Run, check_callbacks, with_whole_average
from gan_ddp.training.checkpointing import Checkpointer
from gan_ddp.training.kernels import choose_blur
from gan_ddp.training.machine import tuned
from gan_ddp.training.memory import explaining_exhaustion
from gan_ddp.training.pace import Pace
from gan_ddp.training.previews import Previewer
from gan_ddp.training.profiling import profiling
from gan_ddp.training.replay import Replayer
from gan_ddp.training.reporting import ALWAYS_LOGGED, Meter, Recorder
from gan_ddp.training.scoring import Scorer, find_metric
from gan_ddp.training.settling import settle
from gan_ddp.training.sharded_state import HeldCheckpoint
from gan_ddp.training.signals import StopRequest


def train(
    config: Config | str | Path | None = None,
    *,
    generator: nn.Module | None = None,
    discriminator: nn.Module | None = None,
    data: Any = None,
    task: Task | None = None,
    callbacks: Sequence[Any] | None = None,
) -> Path:
    """Train, or resume, the run that `config` describes, and return its folder. Under a launcher, all ranks call it.

    Each object replaces what the configuration would build; nets are trained in place. After an interrupt, this saves
    and then raises `KeyboardInterrupt`.
    """
    try:
        config = config if isinstance(config, Config) else load_config(config)
        launch = Launch(config, Supplied(generator, discriminator, data, task), check_callbacks(callbacks))
    except UserError as error:
        fail_to_join(error)
    launch.run()
    if launch.interrupted:
        raise KeyboardInterrupt
    return launch.folder.path


class Launch:
    def __init__(self, config: Config, supplied: Supplied, callbacks: Sequence[Any] = ()) -> None:
        self._config, self._supplied, self._callbacks = config, supplied, callbacks
        self.folder, self.interrupted = RunFolder(Path(config.run.dir).expanduser()), False
        self._stop, self._cleanup, self._began = StopRequest(), ExitStack(), time.monotonic()

    def run(self) -> None:
        with console.outliving_readers(), self._cleanup as cleanup:
            device, timeout = self._config.train.device, self._config.train.timeout_seconds
            world = cleanup.enter_context(join_world(device, timeout, share_gpus=self._config.strategy.name == "redis"))
            own_nets = self._supplied.generator is not None, self._supplied.discriminator is not None
            self._config = settle(self._config, world, *own_nets)
            sources = [self._config.data.source, self._config.data.inputs] if self._supplied.data is None else []
            world.on_leader(lambda: self.folder.refuse_inside(sources))
            cleanup.enter_context(explaining_exhaustion(self._config))
            cleanup.enter_context(tuned(self._config.train, world, sharded=self._config.strategy.name == "fsdp"))
            cleanup.callback(self.folder.release)
            strategy = build_strategy(self._config.strategy, world)
            cleanup.push(lambda failure, *_: strategy.close(failed=failure is not None))
            self._config, parts = prepare(self._config, strategy, world, self._supplied)
            if faults := parts.findings.faults:
                is_worker = self._config.strategy.arguments.get("role") == "worker"
                if not (is_worker or world.on_leader(lambda: self.folder.has_saved)):
                    raise UserError(" ".join(faults))
                console.warn(" ".join(faults))  # A run that has begun may go on.
            (self._train_and_record if strategy.keeps_records else self._train_for_others)(parts, strategy)
            self.interrupted = strategy.group.any(self._stop.by_interrupt)

    def _train_and_record(self, parts: Components, strategy: Strategy) -> None:
        config, group, path, cleanup = self._config, strategy.group, self.folder.path, self._cleanup
        scorer = self._scorer(parts, strategy)
        header: dict[str, Any] = {
            "config": to_plain(config),
            "references": digest_references(config),
            "data": parts.data.describe(),
            "supplied": self._supplied.class_names(),
        }

        # Only the leader looks at the folder, so the other nodes need not see it.
        held = HeldCheckpoint(self.folder, group) if strategy.shards_weights else None
        if (checkpoint := held.outline if held else group.on_leader(self.folder.acquire)) is not None:
            changes = group.on_leader(partial(check_changes, checkpoint, header, config, path, parts.data))
        elif (source := config.run.init_from) is not None:
            (G, D), classes = parts.nets.values(), parts.data.class_names[: parts.num_classes]
            augment = None if "probability" in config.augment.arguments else parts.objective.augment
            group.on_leader(lambda: initialise_from(source, G, D, classes, config.run.trust_code, augment))

        run = self._assemble(parts, strategy)
        writer = cleanup.enter_context(CheckpointWriter(path, config.checkpoint.keep)) if group.is_leader else None
        checkpointer = Checkpointer(run, config.checkpoint.every, header, scorer, self._callbacks, writer)
        recorded_blur = (checkpoint or {}).get("blur")
        if checkpoint is not None:
            checkpointer.restore(run, held.deal(strategy.nets) if held else checkpoint)
            del checkpoint
            run.ends_early = scorer is not None and scorer.out_of_patience
            if run.finished:
                remedy = "eval.patience" if run.ends_early else "train.steps"
                console.say(f"{path} has already finished, at step {run.step}. Raise {remedy} to extend it.")
                if ignored := [change for key, change in changes.items() if key != "run.dir"]:
                    console.warn(f"So these have no effect: {'; '.join(ignored)}. Another run.dir starts a new run.")
                return
            console.say(
                "\n".join(
                    [f"Resuming {path} from step {run.step}.", *(f"  changed {each}" for each in changes.values())]
                )
            )
        introduce(config, self._supplied, parts, run)
        probe = Probe(parts.objective.task, parts.data.held_out or parts.data, group.device)
        previewer = Previewer(
            config.log.sample_every, probe, parts.num_classes, config.run.seed, parts.shard.micro_size
        )
        trial = partial(_try_looking, run, previewer, scorer)
        header["blur"], replayer = self._speed_up(parts, run, recorded_blur, trial)

        cleanup.enter_context(self._stop.listening())
        recorded = run.step - run.is_unscored
        if scorer and not scorer.best_step:
            group.on_leader(self.folder.keep_best)
        journal = group.together(lambda: self._open_journal(recorded, parts.data) if group.is_leader else None)
        previewer.journal = journal
        with console.progress("Training", config.train.steps, recorded) as bar, ExitStack() as tracing:
            trace = path / "profile" / f"rank-{group.rank}.json"
            profiler = config.train.profile and tracing.enter_context(profiling(trace, config.train.steps - run.step))
            run.proceed(
                measurers=[Meter(config.log.every), scorer],
                watchers=[*with_whole_average(self._callbacks), replayer, run.trainer.feed],
                recorders=[parts.schedule.plateau, Recorder(journal, bar, scorer), Pace(config), previewer, profiler],
                checkpointer=checkpointer,
            )
        conclude(config, self._supplied, parts, run, scorer)
        run.raise_failure()

    def _train_for_others(self, parts: Components, strategy: Strategy) -> None:
        """An asynchronous worker: its server keeps the run folder, and calls the callbacks."""
        run = self._assemble(parts, strategy)
        if self._config.strategy.arguments.get("role") != "worker":
            run.deadline = math.inf  # Its server is of this launch, and needs it for the last step.
        _, replayer = self._speed_up(parts, run, None)
        with self._stop.listening():
            console.say(f"Working for {run.path}.")
            run.proceed(measurers=[], watchers=[replayer], recorders=[])
        run.raise_failure()

    def _assemble(self, parts: Components, strategy: Strategy) -> Run:
        trainer = assemble(self._config, parts, strategy, self._cleanup, self._stop.received)
        run = Run(trainer, self.folder.path, self._stop.received)
        run.deadline = self._began + 60 * (self._config.train.max_minutes or math.inf)
        return run

    def _scorer(self, parts: Components, strategy: Strategy) -> Scorer | None:
        """This also checks the metrics that the best checkpoint, early stopping and a plateau schedule follow."""
        config, task, scorer = self._config.eval, parts.objective.task, None
        if config.every:
            data, group = parts.data.held_out or parts.data, strategy.group
            evaluator = Evaluator(
                config, data, parts.num_classes, group, task=task, micro_batch_size=parts.shard.micro_size
            )
            inputs = group.on_leader(lambda: evaluator.inputs_digest(parts.nets["generator"]))
            scorer = Scorer(config, evaluator, parts.findings.task_metrics, inputs, self._stop.received)
        elif config.patience:
            raise UserError("eval.patience needs evaluation, and eval.every=0 turns it off.")
        if plateau := parts.schedule.plateau:
            known = parts.findings.statistic_names | ALWAYS_LOGGED | strategy.statistic_names | set(strategy.counters)
            wanted = plateau.metric or (scorer.metric if scorer else "loss/g")
            metric = find_metric(wanted, known | (scorer.names if scorer else set()), "schedule.metric")
            plateau.follow(metric, higher_is_better(metric, task))
        return scorer

    def _speed_up(
        self, parts: Components, run: Run, recorded_blur: str | None, trial: Callable[[], None] | None = None
    ) -> tuple[str | None, Replayer]:
        config = self._config
        blur = choose_blur(config.train, parts.findings.blurs, parts.shard, recorded_blur, run.group)
        self._cleanup.enter_context(blurring.using(blur or "convolution"))
        named: list[Any] = [config.model, config.task, config.loss, config.augment, *config.loss.regularizers.values()]
        by_user = self._supplied.class_names().keys() - {"data"} or any(is_import_path(each.name) for each in named)
        replayer = Replayer(run.trainer, config.train, own_parts=not by_user)
        self._cleanup.callback(replayer.close)
        replayer.start(watch=bool(self._callbacks), trial=trial)
        return blur, replayer

    def _open_journal(self, done: int, data: TrainingSet) -> Journal:
        journal = Journal(self.folder.path, done, to_yaml(self._config))
        self.folder.write_config(to_yaml(self._config))
        record_files(self.folder.path, data, is_new=done == 0)
        return journal


@torch.no_grad()
def _try_looking(run: Run, previewer: Previewer, scorer: Scorer | None) -> None:
    """One pass each of a grid, a score and a calibration: replayed updates keep their memory meanwhile."""
    G, exercise = run.trainer.ema.net, run.trainer.ema.exercise
    previewer.try_pass(G)
    if scorer:
        scorer.evaluator.try_block(G)
    if isinstance(exercise, Exercise) and needs_calibration(G):
        with private_randomness(0, run.device):
            exercise.probe.task.generate(G, next(exercise.batches(G)))
