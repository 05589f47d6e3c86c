"""One launch of a run, from joining the other ranks to saying where the results are."""

import shlex
from contextlib import ExitStack
from pathlib import Path

from gan_ddp import console
from gan_ddp.config.schema import Config
from gan_ddp.config.stored import to_plain, to_yaml
from gan_ddp.distributed.world import join_world
from gan_ddp.evaluation.evaluator import Evaluator
from gan_ddp.runs.checkpoint_file import step_name
from gan_ddp.runs.checkpoint_writer import CheckpointWriter
from gan_ddp.runs.folder import RunFolder
from gan_ddp.runs.journal import Journal
from gan_ddp.runs.resuming import check_changes
from gan_ddp.stored.fine_tuning import initialise_from
from gan_ddp.strategies.base import Strategy
from gan_ddp.strategies.registry import build_strategy
from gan_ddp.training.build import Parts, assemble, prepare
from gan_ddp.training.checkpointing import Checkpointer, describe_data
from gan_ddp.training.machine import tuned
from gan_ddp.training.monitor import BestScore, Monitor, choose_metrics
from gan_ddp.training.profiling import profiling
from gan_ddp.training.signals import StopRequest
from gan_ddp.training.trainer import Observer, Trainer


def train(config: Config) -> Path:
    """Train, or resume, the run that `config` describes, and return its folder. Under a launcher, all ranks call it."""
    folder, stop = RunFolder(Path(config.run.dir).expanduser()), StopRequest()
    with ExitStack() as cleanup:
        world = cleanup.enter_context(join_world(config.train.device, config.train.timeout_seconds))
        cleanup.enter_context(tuned(config.train, world))
        cleanup.callback(folder.release)
        strategy = build_strategy(config.strategy, world)
        cleanup.push(lambda failure, *_: strategy.close(failed=failure is not None))
        parts = prepare(config, strategy, world)
        if strategy.keeps_records:
            _train_and_record(parts, strategy, folder, stop, cleanup)
        else:
            _train_for_others(parts, strategy, folder, stop, cleanup)
    return folder.path


def _train_and_record(
    parts: Parts, strategy: Strategy, folder: RunFolder, stop: StopRequest, cleanup: ExitStack
) -> None:
    config, group = parts.config, strategy.group
    evaluator = Evaluator(config.eval, parts.data, parts.num_classes, group) if config.eval.every else None
    best = choose_metrics(parts, strategy, evaluator)

    # Only the leader looks at the folder, so the other nodes need not see it.
    checkpoint = group.on_leader(folder.acquire)
    if checkpoint is not None:
        changes = check_changes(checkpoint, to_plain(config), describe_data(parts), folder.path)
    elif (source := config.run.init_from) is not None:
        (generator, discriminator), classes = parts.nets.values(), parts.data.class_names[: parts.num_classes]
        group.on_leader(lambda: initialise_from(source, generator, discriminator, classes, config.run.trust_code))

    trainer = assemble(parts, strategy, stop)
    cleanup.callback(trainer.feed.close)
    writer = cleanup.enter_context(CheckpointWriter(folder.path, config.checkpoint.keep)) if group.is_leader else None
    checkpointer = Checkpointer(parts, trainer, best, writer)
    if checkpoint is not None:
        checkpointer.restore(checkpoint)
        del checkpoint
        if strategy.finished(trainer.step) or best.out_of_patience:
            remedy = "eval.patience" if best.out_of_patience else "train.steps"
            console.say(f"{folder.path} has already finished, at step {trainer.step}. Raise {remedy} to extend it.")
            return
        console.say("\n".join([f"Resuming {folder.path} from step {trainer.step}.", *changes]))

    def open_journal() -> Journal | None:
        if not group.is_leader:
            return None
        folder.write_config(to_yaml(config))
        return cleanup.enter_context(Journal(folder.path, trainer.step, to_yaml(config)))

    journal = group.together(open_journal)
    cleanup.enter_context(stop.listening())
    _introduce(parts, strategy, folder.path)
    with console.progress("Training", config.train.steps, trainer.step) as bar, ExitStack() as tracing:
        observers: list[Observer] = [Monitor(parts, trainer, evaluator, best, journal, bar), checkpointer]
        if config.train.profile:
            trace = folder.path / "profile" / f"rank-{group.rank}.json"
            observers.append(tracing.enter_context(profiling(trace, config.train.steps - trainer.step)))
        trainer.run(observers, lambda: stop.received() or best.out_of_patience or bool(writer and writer.has_failed))
        checkpointer.finish()
    _conclude(parts, trainer, best, folder.path)


def _train_for_others(
    parts: Parts, strategy: Strategy, folder: RunFolder, stop: StopRequest, cleanup: ExitStack
) -> None:
    """An asynchronous worker: its server keeps the run folder."""
    trainer = assemble(parts, strategy, stop)
    cleanup.callback(trainer.feed.close)
    with stop.listening():
        console.say(f"Working for {folder.path}.")
        trainer.run([], stop.received)


def _introduce(parts: Parts, strategy: Strategy, path: Path) -> None:
    config = parts.config
    g_size, d_size = (sum(weight.numel() for weight in net.parameters()) for net in parts.nets.values())
    classes = f" in {parts.num_classes} classes" if parts.num_classes else ""
    console.say(
        f"Data     {config.data.source}: {len(parts.data):,} samples of "
        f"{'x'.join(map(str, parts.data.item_shape))}{classes}\n"
        f"Model    {config.model.name}: {g_size:,} parameters in G, {d_size:,} in D\n"
        f"Machine  {strategy.group.size} rank(s) on {parts.precision.device.type}, {config.strategy.name}, "
        f"{parts.precision.name}, batch {config.train.batch_size}\n"
        f"Watch    tensorboard --logdir {shlex.quote(str(path))}"
    )


def _conclude(parts: Parts, trainer: Trainer, best: BestScore, path: Path) -> None:
    step, quoted = trainer.step, shlex.quote(str(path))
    if not (trainer.strategy.finished(step) or best.out_of_patience):
        console.say(f"Stopped and saved at step {step}. Launch the same command again to resume.")
        return
    reason = f", as {best.metric} stopped improving" if best.out_of_patience else ""
    lines = [f"Finished at step {step}{reason}.", f"  Checkpoint  {path / 'checkpoints' / step_name(step, '.pt')}"]
    if best.step:
        lines.append(f"  Best        {path / 'checkpoints/best.pt'} (step {best.step}, {best.metric} {best.value:.4g})")
    if parts.data.is_images:
        lines.append(f"  Samples     {path / 'samples' / step_name(step, '.png')}")
    lines += ["Next:", f"  tensorboard --logdir {quoted}"]
    if parts.data.is_images:
        lines.append(f"  gan-ddp sample {quoted} --seeds 0-63 --grid --out samples")
    console.say("\n".join(lines))
