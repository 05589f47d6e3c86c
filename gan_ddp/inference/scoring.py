"""Measuring a finished model, or a folder of images, against real data."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from gan_ddp import console
from gan_ddp.config.schema import EvalConfig, Resolution, spelled
from gan_ddp.data import TrainingSet, open_data
from gan_ddp.data.fields import Field
from gan_ddp.data.images.decoding import UnusableFile, as_image
from gan_ddp.data.loading import data_config
from gan_ddp.data.sources.containers import is_litter
from gan_ddp.data.sources.user_data import is_user_data
from gan_ddp.data.store.cache import cache_folder
from gan_ddp.data.store.origins import Request, locate
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.evaluation.evaluator import Evaluator, higher_is_better
from gan_ddp.storage.description import Description
from gan_ddp.storage.loading import Model, load_model, names_a_model
from gan_ddp.tasks.generate import Generate
from gan_ddp.tasks.task import Task

_LARGEST_GUESS = 1024
_MOST_GENERATED = 1_000_000  # Each is compared with every other.


@dataclass(frozen=True)
class Report:
    scores: dict[str, float]
    protocol: dict[str, Any]
    task: Task | None = None

    def as_text(self) -> str:
        lines = [
            f"{name:<20}{score:>12.5g}  ({'higher' if higher_is_better(name, self.task) else 'lower'} is better)"
            for name, score in self.scores.items()
        ]
        lines += ["", *(f"{name:<20}{value}" for name, value in self.protocol.items() if value is not None)]
        return "\n".join(lines)


@dataclass(frozen=True)
class RealData:
    """What the user said about the real data. The rest follows from the model."""

    source: str
    args: dict[str, Any]
    resolution: Resolution | None = None
    samples: int | None = None
    inputs: str | None = None
    side_by_side: str | None = None

    def open(self, group: Group, field: Field | None = None, **image_format: Any) -> TrainingSet:
        if self.inputs or self.side_by_side:
            raise UserError("--inputs and --side-by-side are for a model that takes images. Leave them out.")
        return open_data(data_config(source=self.source, args=self.args, **image_format), group, field=field)


def score(subject: str, real: RealData, config: EvalConfig, group: Group, trust_code: bool = False) -> Report:
    """Score a MODEL or a source of images. All ranks call this."""
    if group.share(names_a_model(subject)):
        report = _score_model(subject, real, config, group, trust_code)
    else:
        report = _score_images(subject, real, config, group)
    if report.scores["frechet_distance"] == float("inf"):
        raise UserError(f"{subject} gives values that are not finite, so it has no score. Try an earlier checkpoint.")
    return report


def _score_model(subject: str, real: RealData, config: EvalConfig, group: Group, trust_code: bool) -> Report:
    model = group.together(lambda: load_model(subject, trust_code, group.device))
    description = model.description
    if len(steps := set(group.gather(description.step))) > 1:
        raise UserError(f"The ranks found different checkpoints in {subject}, of steps {sorted(steps)}. Name one file.")
    if not model.from_noise:
        return _score_task(model, real, config, group, trust_code)
    if config.samples > _MOST_GENERATED:
        raise UserError(f"--samples is {config.samples:,}, and the limit is {_MOST_GENERATED:,}. FID takes 50,000.")
    if real.resolution not in (None, description.resolution):
        raise UserError(
            f"{subject} is measured at its own resolution, {spelled(description.resolution)}. Leave out --resolution."
        )
    data = real.open(
        group,
        None if description.is_images else model.field("target"),
        resolution=description.resolution,
        channels=description.channels,
        fit=description.fit,
        value_range=description.value_ranges or None,
    )
    _require_alike(subject, description, real.source, data)
    evaluator = Evaluator(config, data, len(description.class_names), group, real.samples, Generate(model.latent_dim))
    return Report(evaluator.evaluate(model.generator), {"step": description.step, **evaluator.protocol(config.samples)})


def _score_task(model: Model, real: RealData, config: EvalConfig, group: Group, trust_code: bool) -> Report:
    """Of the model's training data, what was held out is scored. Of other data, the val folder or else all."""
    description = model.description
    task = group.together(lambda: description.build_task(trust_code, config.batch_size or 64))
    keys = description.pairing | {"resolution": description.resolution, "fit": description.fit}
    keys |= {
        "value_range": description.value_ranges or None,
        "input_value_range": description.input_value_ranges or None,
    }
    if real.inputs or real.side_by_side:
        keys |= {"inputs": real.inputs, "side_by_side": real.side_by_side}
    elif task.needs_inputs and not keys.get("side_by_side"):
        raise UserError("This model is scored on pairs. Give --inputs or --side-by-side beside --data.")

    def open_with(**changes: Any) -> TrainingSet:
        wanted = data_config(source=real.source, args=real.args, channels=description.channels, **keys | changes)
        return task.open_data(wanted, group, None)

    resized = {"resolution": real.resolution} if real.resolution else {}
    as_trained = None
    with console.silenced(), suppress(UserError):  # Other data need not fit the training's settings.
        as_trained = open_with()
    if as_trained is None or as_trained.fingerprint != description.fingerprint:
        channels = {"input_channels": description.input_shape[0]} if description.input_shape else {}
        data = open_with(held_out=0.0, jitter=1.0, **channels, **resized)
    elif len(data := open_with(**resized)) != len(as_trained):
        raise UserError("At this size other images would be held out than in training. Leave out --resolution.")
    evaluator = Evaluator(
        config, data.held_out or data, len(description.class_names), group, real.samples, task.to(group.device)
    )
    protocol = evaluator.protocol(evaluator.sample_count) | task.settled_arguments()
    scores = evaluator.evaluate(model.generator)
    return Report(scores, {"step": description.step, "held_out": data.held_out is not None, **protocol}, task)


def _score_images(subject: str, real: RealData, config: EvalConfig, group: Group) -> Report:
    resolution = real.resolution or group.on_leader(lambda: _stored_resolution(subject, real))
    data = real.open(group, resolution=resolution)
    channels = data.item_shape[0] if data.is_images else None
    images = open_data(
        data_config(
            source=subject, resolution=resolution, channels=channels, value_range=dict(data.target.value_ranges) or None
        ),
        group,
    )
    _require_alike(subject, images, real.source, data)
    if len(images) < 2:
        raise UserError(f"{subject} holds one image, and the metrics compare sets. Give a folder with many.")
    if (Path(subject) / "grid.png").exists():
        console.warn(f"{Path(subject) / 'grid.png'} counts as one of the samples. Move it out of the folder.")
    evaluator = Evaluator(config, data, 0, group, real.samples)
    return Report(evaluator.evaluate_data(images), evaluator.protocol(min(len(images), config.samples)))


def _require_alike(subject: str, samples: Description | TrainingSet, source: str, data: TrainingSet) -> None:
    made, real = (f"{'images' if side.is_images else 'floats'} of shape {side.item_shape}" for side in (samples, data))
    if made != real:
        raise UserError(f"{subject} gives {made}, and {source} {real}. Give --data of the same kind.")


def _stored_resolution(subject: str, real: RealData) -> Resolution:
    """The size of the subject's first image, unless it is a camera's and would fill the cache."""
    path = Path(subject).expanduser()
    if not path.exists() and ":" not in subject:
        raise UserError(f"There is no model or folder of images at '{subject}'. Check the path.")
    size = _first_file_size(path)
    if size is None and (size := _first_size(subject, {})):
        other = _first_size(real.source, real.args) or size
        if other != size:
            raise UserError(
                f"'{subject}' has images of {size[0]}x{size[1]}, and '{real.source}' of {other[0]}x{other[1]}. "
                "Pass --resolution."
            )
    if size is None or min(size) > _LARGEST_GUESS:
        raise UserError(f"Cannot tell at what size to measure '{subject}'. Pass --resolution.")
    return size


def _first_file_size(folder: Path) -> tuple[int, int] | None:
    """Samples are measured whole. Photos come in all shapes, and are cropped square."""
    for file in sorted(folder.rglob("*")):
        if file.name != "grid.png" and not any(map(is_litter, file.relative_to(folder).parts)):
            with suppress(OSError), Image.open(file) as image:
                return image.size[::-1] if file.match("seed-*.png") else (min(image.size), min(image.size))
    return None


def _first_size(source: str, args: dict[str, Any]) -> tuple[int, int] | None:
    """The height and width in an array, archive, table or prepared folder."""
    if not is_user_data(source):
        config = data_config(source=source, args=args)
        images = locate(Request.of_targets(config), cache_folder(config)).source
        with suppress(UnusableFile):
            return as_image(images.in_bytes(images.read(0))).size[::-1] if len(images) else None
    return None
