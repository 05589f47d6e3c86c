"""What a launch says before its first step, and after its last."""

import shlex

from gan_ddp import console
from gan_ddp.config.registry import is_import_path
from gan_ddp.config.schema import Config
from gan_ddp.errors import listing
from gan_ddp.runs.checkpoint_file import BEST, step_name
from gan_ddp.training.build import Components, Supplied
from gan_ddp.training.callbacks import Run
from gan_ddp.training.scoring import Scorer
from gan_ddp.training.splitting import list_dependences


def introduce(config: Config, supplied: Supplied, parts: Components, run: Run) -> None:
    own, findings = supplied.class_names(), parts.findings
    g_size, d_size = (sum(weight.numel() for weight in net.parameters()) for net in parts.nets.values())
    beside = sum(each.numel() for weights in run.trainer.strategy.beside_nets.values() for each in weights.values())
    classes = f" in {parts.num_classes} classes" if parts.num_classes else ""
    summary = parts.data.summary and f"\n         {parts.data.summary}"
    split = list_dependences(
        parts.nets, parts.objective, findings.habits, findings.takes_batch_means, config.train, parts.shard
    )
    lines = [
        f"Data     {own.get('data', config.data.source)}: {len(parts.data):,} samples of "
        f"{'x'.join(map(str, parts.data.item_shape))}{classes}{summary}",
        f"Model    {own.get('generator', config.model.name)}: {g_size:,} parameters in G, {d_size:,} in D"
        f"{f', {beside:,} in the loss' if beside else ''}",
        f"Machine  {run.world_size} rank(s) on {parts.precision.device.type}, {config.strategy.name}, "
        f"{parts.precision.name}, batch {config.train.batch_size}",
        *([f"Split    Another split of the batch would change {'; '.join(split)}"] if split else []),
        f"Watch    tensorboard --logdir {shlex.quote(str(run.path))}",
    ]
    console.say("\n".join(lines))
    if findings.unreached:
        console.warn(
            f"No loss depended on {listing(findings.unreached)} in a trial step. Unless other passes use them, they "
            "will not be trained: use them in a loss, or freeze them with requires_grad_(False)."
        )
    if run.step < (alone := config.train.pretrain_steps):
        joins = "then D joins" if alone < config.train.steps else "so D never joins this run"
        console.say(f"G trains alone until step {alone:,} (train.pretrain_steps), {joins}.")


def conclude(config: Config, supplied: Supplied, parts: Components, run: Run, scorer: Scorer | None) -> None:
    step, path = run.step, run.path
    if run.finished:
        lines = [
            f"Finished at step {step}{f', as {scorer.metric} stopped improving' if scorer and run.ends_early else ''}."
        ]
    elif run.is_out_of_time and not run.is_unscored:
        lines = [f"Stopped and saved at step {step}, after train.max_minutes. Launch the same command again to resume."]
    else:
        console.say(f"Stopped and saved at step {step}. Launch the same command again to resume.")
        return
    lines.append(f"  Checkpoint  {path / 'checkpoints' / step_name(step, '.pt')}")
    model = path
    if scorer and scorer.best_step and (path / "checkpoints" / BEST).exists():
        model = path / "checkpoints" / BEST
        lines.append(f"  Best        {model} (step {scorer.best_step}, {scorer.metric} {scorer.best_value:.4g})")
    if (grid := path / "samples" / step_name(step, ".png")).exists():
        lines.append(f"  Samples     {grid}")
    lines += ["Next:", f"  tensorboard --logdir {shlex.quote(str(path))}"]
    quoted, trust = shlex.quote(str(model)), " --trust-code" * is_import_path(config.model.name)
    if supplied.generator is not None:
        lines.append(f"  G = gan_ddp.load_generator({str(model)!r}, generator=G)  # The averaged weights.")
    elif parts.data.is_images and parts.objective.task.from_noise:
        lines.append(f"  gan-ddp sample {quoted} --seeds 0-63 --grid --out samples{trust}")
    elif parts.data.is_images and not is_import_path(config.task.name) and supplied.task is None:
        lines.append(f"  gan-ddp apply {quoted} IMAGE_OR_FOLDER --out results{trust}")
    console.say("\n".join(lines))
