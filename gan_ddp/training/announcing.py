"""What a launch says before its first step, and after its last."""

import shlex

from gan_ddp import console
from gan_ddp.config.recipes import DEFAULT_RECIPE
from gan_ddp.config.registry import is_import_path
from gan_ddp.config.schema import ROLES
from gan_ddp.data import TrainingSet
from gan_ddp.data.fields import Image
from gan_ddp.errors import listing
from gan_ddp.evaluation.sampling import spread_indices
from gan_ddp.storage.runs.checkpoint_file import BEST, step_name
from gan_ddp.training.callbacks.scoring import Scorer
from gan_ddp.training.loop import Loop
from gan_ddp.training.preflight import Findings
from gan_ddp.training.setup import Setup
from gan_ddp.training.splitting import list_dependences, spoken

_LEAST_COLOUR = 0.01


def introduce(setup: Setup, data: TrainingSet, findings: Findings, loop: Loop) -> None:
    config, own, nets = setup.config, setup.supplied.class_names(), loop.trainer.nets
    sizes = [
        f"{sum(weight.numel() for weight in net.parameters()):,}{' parameters' * (name == 'generator')} in "
        f"{spoken(name)}{' (frozen)' * (name not in setup.optimizers)}"
        for name, net in nets.items()
    ]
    if beside := sum(each.numel() for some in setup.strategy.beside_nets.values() for each in some.values()):
        sizes.append(f"{beside:,} in the loss")
    names = dict.fromkeys(own.get(role, config.model.of(role).name) for role in ROLES)
    classes = f" in {setup.num_classes(data)} classes" if setup.num_classes(data) and data.class_names else ""
    summary = data.summary and f"\n         {data.summary}"
    trained = {name: nets[name] for name in setup.optimizers}
    split = list_dependences(
        trained, setup.objective, findings.behaviour, findings.takes_batch_means, config.train, setup.shard
    )
    terms = [
        f"{name} x{config.loss.terms[name]:g}" if name in config.loss.terms else name
        for name in ("adversarial", *findings.terms)
    ]
    lines = [
        f"Data     {own.get('data', config.data.source)}: {len(data):,} samples of "
        f"{'x'.join(map(str, data.item_shape))}{classes}{summary}",
        f"Model    {' and '.join(names)}: {', '.join(sizes)}",
        *([f"Terms    {', '.join(terms)}"] if findings.terms else []),
        *([f"Frozen   {', '.join(config.run.freeze)} (run.freeze)"] if config.run.freeze else []),
        f"Machine  {loop.group.size} rank(s) on {setup.precision.device.type}, {config.strategy.name}, "
        f"{setup.precision.name}, batch {config.train.batch_size}",
        *([f"Split    Another split of the batch would change {'; '.join(split)}"] if split else []),
        f"Watch    tensorboard --logdir {shlex.quote(str(loop.path))}",
    ]
    console.say("\n".join(lines))
    if _suits_few_photos(setup, data):
        console.say("The default recipe is tuned for small grey pictures. For colour photos, use --config few_photos.")
    if findings.unreached:
        console.warn(
            f"No loss depended on {listing(findings.unreached)} in a trial step. Unless other passes use them, they "
            "will not be trained: use them in a loss, or freeze them with requires_grad_(False)."
        )
    if loop.step < (alone := config.train.pretrain_steps):
        joins = "then D joins" if alone < config.train.steps else "so D never joins this run"
        console.say(f"G trains alone until step {alone:,} (train.pretrain_steps), {joins}.")
    end = alone + config.train.d_warmup_steps
    if alone < min(end, config.train.steps) and loop.step < end:
        joins = "then G learns too" if end < config.train.steps else "so G never learns from it in this run"
        console.say(f"D trains alone until step {end:,} (train.d_warmup_steps), {joins}.")


def _suits_few_photos(setup: Setup, data: TrainingSet) -> bool:
    is_default = setup.config.run.recorded_recipe == DEFAULT_RECIPE and all(map(setup.is_from_zoo, ROLES))
    if not (is_default and setup.objective.task.from_noise and data.target.kind == Image.kind):
        return False
    some = data.targets(spread_indices(len(data), 8).tolist())
    return some.shape[1] == 3 and bool(some.std(1).mean() > _LEAST_COLOUR)  # Grey files are read as three channels too.


def conclude(setup: Setup, data: TrainingSet, loop: Loop, scorer: Scorer | None) -> None:
    config, supplied, step, path = setup.config, setup.supplied, loop.step, loop.path
    if loop.finished:
        lines = [
            f"Finished at step {step}{f', as {scorer.metric} stopped improving' if scorer and loop.ends_early else ''}."
        ]
    elif loop.is_out_of_time and not loop.is_unscored:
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
    quoted, trust = (
        shlex.quote(str(model)),
        " --trust-code" * any(map(is_import_path, [config.model.of("generator").name, config.task.name])),
    )
    if "generator" in supplied.nets:
        lines.append(f"  G = gan_ddp.load_generator({str(model)!r}, generator=G)  # The averaged weights.")
    elif console.IN_NOTEBOOK and (setup.objective.task.from_noise or supplied.task is None):
        name, given = ("sample", "seeds=range(16)") if setup.objective.task.from_noise else ("apply", "FILE_OR_FOLDER")
        lines.append(f"  gan_ddp.{name}({str(model)!r}, {given}{', trust_code=True' * bool(trust)})")
    elif setup.objective.task.from_noise:
        lines.append(f"  gan-ddp sample {quoted} --seeds 0-63{' --grid' * data.is_images} --out samples{trust}")
    elif supplied.task is None:
        lines.append(f"  gan-ddp apply {quoted} {'IMAGE' if data.is_images else 'FILE'}_OR_FOLDER --out results{trust}")
    console.say("\n".join(lines))
