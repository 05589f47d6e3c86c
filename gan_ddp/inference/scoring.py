"""Measuring a finished model, or a folder of images, against real data."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from gan_ddp import console
from gan_ddp.config.registry import is_import_path
from gan_ddp.config.schema import EvalConfig, Resolution, spelled
from gan_ddp.data import TrainingSet, fields, open_data
from gan_ddp.data.loading import data_config, open_results
from gan_ddp.data.sources.containers import is_litter
from gan_ddp.data.sources.user_data import is_user_data
from gan_ddp.data.store.cache import cache_folder
from gan_ddp.data.store.origins import Request, locate
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError, listing
from gan_ddp.evaluation.evaluator import Evaluator, higher_is_better
from gan_ddp.evaluation.sharing import mean_scores
from gan_ddp.inference.real_data import RealData
from gan_ddp.models.ops.fidelity import on_luma, psnr, ssim
from gan_ddp.storage.description import Description
from gan_ddp.storage.loading import Model, load_model, names_a_model
from gan_ddp.tasks.batch import Batch
from gan_ddp.tasks.generate import Generate
from gan_ddp.tasks.task import Task
from gan_ddp.tasks.upscale import Upscale

_SCALE_IN_NAME = re.compile(r"(?i)x([2348])(?![\d])[^/]*$")
_LARGEST_GUESS = 1024
_MOST_GENERATED = 1_000_000  # Each is compared with every other.


@dataclass(frozen=True)
class Report:
    scores: dict[str, float]
    protocol: dict[str, Any]
    task: Task | type[Task] | None = None

    def as_text(self) -> str:
        lines = [
            f"{name:<20}{score:>12.5g}  ({'higher' if higher_is_better(name, self.task) else 'lower'} is better)"
            for name, score in self.scores.items()
        ]
        lines += ["", *(f"{name:<20}{value}" for name, value in self.protocol.items() if value is not None)]
        return "\n".join(lines)


class _Shrunk(Generate):
    """Its samples have the size and the channels of the data's."""

    def infer(self, G: Any, batch: Batch) -> Tensor:
        samples, size = super().infer(G, batch), batch.reals.shape[2:]
        if samples.shape[1] != batch.reals.shape[1]:
            samples = samples.mean(1, keepdim=True).expand(-1, batch.reals.shape[1], -1, -1)
        return samples if samples.shape[2:] == size else interpolate(samples, size, mode="bicubic", antialias=True)


def score(
    subject: str,
    real: RealData,
    config: EvalConfig,
    group: Group,
    trust_code: bool = False,
    rivals: Sequence[Description] = (),
) -> Report:
    """Score a MODEL or a source of images. All ranks call this. The `rivals`, it among them, are measured alike."""
    if group.share(names_a_model(subject)):
        model = group.together(lambda: load_model(subject, trust_code, group.device))
        if len(steps := set(group.gather(model.description.step))) > 1:
            raise UserError(f"The ranks found other checkpoints in {subject}, of steps {sorted(steps)}. Name one file.")
        measure = partial(_score_samples, subject) if model.from_noise else _score_task
        report = measure(model, _comparable(rivals or [model.description]), real, config, group)
    else:
        report = _score_images(subject, real, config, group)
    if not math.isfinite(report.scores.get("frechet_distance", sum(report.scores.values()))):
        raise UserError(f"{subject} gives values that are not finite, so it has no score. Try an earlier checkpoint.")
    return report


def _comparable(models: Sequence[Description]) -> Sequence[Description]:
    """The one with the smallest images comes first."""

    def job(model: Description) -> str:
        if model.input_shape is None:
            is_picture = model.task["name"] == "generate" and model.is_images and model.channels in (1, 3)
            return f"{model.task['name']} in {'pictures' if is_picture else f'{model.item_shape[0]} channel(s)'}"
        scale = model.item_shape[-1] // model.input_shape[-1]
        return f"take {model.input_shape[0]} channel(s) to {model.item_shape[0]} at x{scale}"

    if len(jobs := list(dict.fromkeys(map(job, models)))) > 1:
        raise UserError(
            f"These models do different jobs, so no score compares them: {listing(jobs)}. Leave out --data."
        )
    return sorted(models, key=lambda model: (math.prod(model.item_shape[1:]), model.item_shape[0]))


def _score_samples(
    subject: str, model: Model, rivals: Sequence[Description], real: RealData, config: EvalConfig, group: Group
) -> Report:
    description, lead = model.description, rivals[0]
    if config.samples > _MOST_GENERATED:
        raise UserError(f"--samples is {config.samples:,}, and the limit is {_MOST_GENERATED:,}. FID takes 50,000.")
    if real.resolution not in (None, lead.resolution):
        raise UserError(
            f"{subject} is measured at its own resolution, {spelled(lead.resolution)}. Leave out --resolution."
        )
    open_real = partial(
        real.open,
        group,
        None if isinstance(field := model.field("target"), fields.Image) else field,
        resolution=lead.resolution,
        channels=lead.channels,
        fit=lead.fit,
        value_range=description.value_ranges or None,
    )
    data = open_real()
    if description.condition and all(each.label_names == description.label_names for each in rivals):
        try:
            with console.silenced():
                data = open_real(condition=description.data_keys["condition"])
        except UserError as error:
            console.warn(f"The samples get conditions from the training data, and not from --data: {error}")
    _require_alike(subject, lead, real.source, data)
    evaluator = Evaluator(config, data, description.label, group, real.samples, _Shrunk(model.latent_dim))
    return Report(evaluator.evaluate(model.generator), {"step": description.step, **evaluator.protocol(config.samples)})


def _score_task(
    model: Model, rivals: Sequence[Description], real: RealData, config: EvalConfig, group: Group
) -> Report:
    """Our tasks only make inputs and score, so rivals share one. A user's may hold what its G needs."""
    description, lead = model.description, rivals[0]
    backbone = next((each.task for each in rivals if each.task.get("backbone")), lead.task)
    shared = lead.task | {key: backbone[key] for key in ("backbone", "weights") if key in backbone}
    if real.degradation and not (lead.restores and lead.input_shape):
        raise UserError("--degradation is for a model of the task upscale. Leave it out.")
    if lead.restores and lead.input_shape and (real.degradation or (real.inputs and not lead.had_inputs)):
        shared |= {"degradation": real.degradation or "bicubic"}
    judge = description if is_import_path(lead.task["name"]) else lead.model_copy(update={"task": shared})
    task = group.together(lambda: judge.build_task(model.trust_code, config.batch_size or 64))
    if any(each.value_ranges != lead.value_ranges for each in rivals):
        raise UserError("These models have different scales of values, so no score compares them. Leave out --data.")
    data, is_held_out = real.unseen_by(rivals, lead, task, group)
    evaluator = Evaluator(config, data, description.label, group, real.samples, task.to(group.device))
    protocol = evaluator.protocol(evaluator.sample_count) | task.settled_arguments()
    scores = evaluator.evaluate(model.generator)
    return Report(scores, {"step": description.step, "held_out": is_held_out, **protocol}, task)


def score_results(results: str, real: RealData, group: Group, border: int | None) -> Report:
    """Each image of a folder against its namesake among the targets. By default the border is the scale in its name."""
    data = open_results(data_config(source=real.source, args=real.args, inputs=results), group)
    if border is None:
        names = (name for name in data.files() if name.endswith(" (input)"))
        scales = {found and int(found[1]) for found in map(_SCALE_IN_NAME.search, names)}
        border = (scales.pop() or 0) if len(scales) == 1 else 0

    def measure(index: int) -> dict[str, Tensor]:
        pair = data.to_net(data.whole(index), group.device, torch.float32)
        images = pair["input"], pair["target"]
        return {"psnr": psnr(*images), "ssim": ssim(*images), **on_luma(*images, border)}

    return Report(mean_scores(measure, range(len(data)), group), {"pairs": len(data), "border": border}, Upscale)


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
    evaluator = Evaluator(config, data, None, group, real.samples)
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
    size: tuple[int, ...] | None = _first_file_size(path)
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


def _first_size(source: str, args: dict[str, Any]) -> tuple[int, ...] | None:
    """The height and width in an array, archive, table or prepared folder."""
    if not is_user_data(source):
        config = data_config(source=source, args=args)
        return locate(Request.of_targets(config), cache_folder(config)).source.first_size()
    return None
