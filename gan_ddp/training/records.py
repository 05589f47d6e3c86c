"""What a launch takes from its run folder, and the callbacks that write there. Only rank 0 needs to see the folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from gan_ddp import console
from gan_ddp.config.stored import to_plain, to_yaml
from gan_ddp.data import TrainingSet
from gan_ddp.distributed.draws import private_randomness
from gan_ddp.errors import UserError
from gan_ddp.evaluation.calibration import TypicalInputs, needs_calibration
from gan_ddp.evaluation.evaluator import Evaluator, higher_is_better
from gan_ddp.evaluation.sampling import Probe
from gan_ddp.storage.fine_tuning import initialise_from
from gan_ddp.storage.runs.checkpoint_writer import CheckpointWriter
from gan_ddp.storage.runs.data_record import record_files
from gan_ddp.storage.runs.folder import RunFolder, folder_of
from gan_ddp.storage.runs.journal import Journal
from gan_ddp.storage.runs.resuming import check_changes, digest_references
from gan_ddp.strategies.registry import joins_a_run
from gan_ddp.training.callbacks.checkpointing import Checkpointer
from gan_ddp.training.callbacks.pace import Pace
from gan_ddp.training.callbacks.previews import Previewer
from gan_ddp.training.callbacks.profiling import profiling
from gan_ddp.training.callbacks.reporting import Meter, Recorder, names_logged_for
from gan_ddp.training.callbacks.scoring import Scorer, find_metric
from gan_ddp.training.callbacks.user import UserCallbacks
from gan_ddp.training.loop import Loop
from gan_ddp.training.preflight import Findings
from gan_ddp.training.setup import Setup
from gan_ddp.training.sharded_state import HeldCheckpoint

_WHOLE_PIXELS = {"cpu": 2048**2, "cuda": 8192**2}  # That an evaluation scores uncropped.


def refuse_faults(setup: Setup, findings: Findings) -> None:
    """A run that has begun may go on with them."""
    if findings.faults:
        folder = RunFolder(folder_of(setup.config))
        if not (joins_a_run(setup.config.strategy) or setup.world.on_leader(lambda: folder.has_saved)):
            raise UserError(" ".join(findings.faults))
        console.warn(" ".join(findings.faults))


class Records:
    def __init__(self, setup: Setup, data: TrainingSet, generator: nn.Module, findings: Findings) -> None:
        config, group, classes = setup.config, setup.strategy.group, setup.num_classes(data)
        self._setup, self._config, self._group, self._data = setup, config, group, data
        self.scorer = _scorer(setup, data, generator, findings)
        self.measurers = [Meter(config.log.every), self.scorer]
        probe = Probe(setup.objective.task, data.held_out or data, group.device)
        self._previewer = Previewer(config.log.sample_every, probe, classes, config.run.seed, setup.shard.micro_size)
        self._header: dict[str, Any] = {
            "config": to_plain(config),
            "references": digest_references(config),
            "data": data.describe() | ({"history": setup.history.describe()} if setup.history else {}),
            "supplied": setup.supplied.class_names(),
        }

        self._folder = RunFolder(folder_of(config))

    def open(self, cleanup: ExitStack) -> None:
        config, group, folder = self._config, self._group, self._folder
        cleanup.callback(folder.release)
        self._held = HeldCheckpoint(folder, group) if self._setup.strategy.shards_weights else None
        self._checkpoint = self._held.outline if self._held else group.on_leader(folder.acquire)
        self.blur: str | None = (self._checkpoint or {}).get("blur")
        if self._checkpoint is not None:
            check = partial(check_changes, self._checkpoint, self._header, config, folder.path, self._data)
            self._changes = group.on_leader(check)
        writer = CheckpointWriter(folder.path, config.checkpoint.keep) if group.is_leader else None
        self._writer = writer and cleanup.enter_context(writer)

    def initialise(self, nets: dict[str, nn.Module]) -> None:
        setup, run = self._setup, self._config.run
        if self._checkpoint is None and (source := run.init_from) is not None:
            trained = {name: nets[name] for name in setup.optimizers}
            classes = list(self._data.label.names[: setup.num_classes(self._data)])
            augment = None if "probability" in self._config.augment.arguments else setup.objective.augment
            self._group.on_leader(lambda: initialise_from(source, trained, classes, run.trust_code, augment))

    def restore(self, loop: Loop, callbacks: UserCallbacks) -> None:
        self.checkpointer = Checkpointer(
            loop, self._config.checkpoint.every, self._header, self.scorer, callbacks, self._writer
        )
        checkpoint, self._checkpoint, path = self._checkpoint, None, self._folder.path
        if checkpoint is None:
            return
        self.checkpointer.restore(loop, self._held.deal(loop.trainer.strategy.nets) if self._held else checkpoint)
        loop.ends_early = self.scorer is not None and self.scorer.out_of_patience
        if loop.finished:
            remedy = "eval.patience" if loop.ends_early else "train.steps"
            console.say(f"{path} has already finished, at step {loop.step}. Raise {remedy} to extend it.")
            if ignored := [change for key, change in self._changes.items() if key != "run.dir"]:
                console.warn(f"So these have no effect: {'; '.join(ignored)}. Another run.dir starts a new run.")
            console.illustrate(self._folder.newest_grid)
        else:
            changed = [f"  changed {each}" for each in self._changes.values()]
            console.say("\n".join([f"Resuming {path} from step {loop.step}.", *changed]))

    @torch.no_grad()
    def try_looking(self, loop: Loop) -> None:
        """One pass each of a grid, a score and a calibration: replayed updates keep their memory meanwhile."""
        G, exercise = loop.trainer.ema.net, loop.trainer.ema.exercise
        self._previewer.try_pass(G)
        if self.scorer:
            self.scorer.evaluator.try_block(G)
        if isinstance(exercise, TypicalInputs) and needs_calibration(G):
            with private_randomness(0, self._group.device):
                exercise.probe.task.generate(G, next(exercise.batches(G)))

    @contextmanager
    def recorders(self, loop: Loop, blur: str | None) -> Iterator[list[Any]]:
        """From here on, the run folder changes."""
        config, group, recorded = self._config, self._group, loop.step - loop.is_unscored
        self._header["blur"] = blur
        if self.scorer and not self.scorer.best_step:
            group.on_leader(self._folder.keep_best)
        journal = group.together(lambda: self._open_journal(recorded) if group.is_leader else None)
        self._previewer.journal = journal
        with console.progress("Training", config.train.steps, recorded, keep=True) as bar, ExitStack() as tracing:
            console.illustrate(self._folder.newest_grid)
            trace = self._folder.path / "profile" / f"rank-{group.rank}.json"
            profiler = config.train.profile and tracing.enter_context(profiling(trace, config.train.steps - loop.step))
            yield [
                self._setup.schedule.plateau,
                Recorder(journal, bar, self.scorer),
                Pace(config),
                self._previewer,
                profiler,
            ]

    def _open_journal(self, done: int) -> Journal:
        journal = Journal(self._folder.path, done, to_yaml(self._config))
        self._folder.write_config(to_yaml(self._config))
        record_files(self._folder.path, self._data, is_new=done == 0 or self._config.run.changed_data == "continue")
        return journal


def _scorer(setup: Setup, data: TrainingSet, generator: nn.Module, findings: Findings) -> Scorer | None:
    """This also checks the metrics that the best checkpoint, early stopping and a plateau schedule follow."""
    config, task, strategy, scorer = setup.config.eval, setup.objective.task, setup.strategy, None
    if config.every:
        evaluator = Evaluator(
            config,
            data.held_out or data,
            data.label if setup.num_classes(data) else None,
            strategy.group,
            task=task,
            micro_batch_size=setup.shard.micro_size,
            whole_pixels=_WHOLE_PIXELS[strategy.group.device.type],
        )
        inputs = strategy.group.on_leader(lambda: evaluator.inputs_digest(generator))
        scorer = Scorer(config, evaluator, findings.task_metrics, inputs)
    elif config.patience:
        raise UserError("eval.patience needs evaluation, and eval.every=0 turns it off.")
    if plateau := setup.schedule.plateau:
        known = findings.statistic_names | names_logged_for(setup.optimizers) | strategy.statistic_names
        wanted = plateau.metric or (scorer.metric if scorer else "loss/g")
        metric = find_metric(wanted, {*known, *strategy.counters, *(scorer.names if scorer else ())}, "schedule.metric")
        plateau.follow(metric, higher_is_better(metric, task))
    return scorer
