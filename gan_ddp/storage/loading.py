"""From a MODEL (a run, any trainer's file or folder, an export, `hf:OWNER/NAME` or a built-in name) to a generator."""

import os
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from gan_ddp import console
from gan_ddp.config.registry import is_import_path
from gan_ddp.contracts import samples_of
from gan_ddp.data.fields import Field, Image
from gan_ddp.data.fields.field import KINDS
from gan_ddp.data.pixels import contiguous_inputs
from gan_ddp.distributed.draws import Draws, private_randomness
from gan_ddp.errors import UserError
from gan_ddp.evaluation.calibration import calibrate_on
from gan_ddp.models.ops.labels import take_vectors
from gan_ddp.models.soundness import require_finite
from gan_ddp.storage.description import Description, StoredModel
from gan_ddp.storage.export_file import read_export
from gan_ddp.storage.importers.generators import read_foreign
from gan_ddp.storage.importers.model_file import ModelFile
from gan_ddp.storage.importers.upscalers import read_upscaler, spandrel_hint, with_discriminator
from gan_ddp.storage.importers.vae import read_vae
from gan_ddp.storage.importers.vocoders import read_vocoder
from gan_ddp.storage.published import HUB, WEIGHTS, fetch, weights_in
from gan_ddp.storage.runs.checkpoint_file import FURTHER_NET, as_checkpoint, is_checkpoint, read_newest
from gan_ddp.tasks.batch import Batch
from gan_ddp.tasks.task import Task

PRETRAINED = Path(__file__).parent / "assets"


@dataclass(frozen=True)
class Model:
    """An eval-mode generator, with what is known about it."""

    generator: nn.Module
    description: Description
    device: torch.device
    trust_code: bool = False

    @cached_property
    def own_task(self) -> Task | None:
        """A user's, which says how G is called. Our tasks call it on its input alone, and an object is not at hand."""
        if self.from_noise or not is_import_path(self.description.task["name"]):
            return None
        return self.description.build_task(self.trust_code).to(self.device).eval()

    def field(self, name: str) -> Field:
        if self.description.kinds.get(name, {}).get("kind", Image.kind) not in KINDS:
            self.description.build_task(self.trust_code)  # Its module defines the kind.
        return self.description.field(name)

    def prepare(self, inputs: Tensor) -> Batch:
        """What the user's task would be given in training. A target that is not known is blank."""
        assert self.own_task is not None
        target, given, draws = (
            self.description.item_shape,
            self.description.input_shape,
            Draws((0,), len(inputs), device=inputs.device),
        )
        if given is None:
            return self.own_task.prepare(self.generator, Batch(inputs, draws=draws))
        size = [
            side * large // small for side, large, small in zip(inputs.shape[2:], target[1:], given[1:], strict=False)
        ]
        blank = inputs.new_zeros(len(inputs), target[0], *(size if len(target) == len(given) else target[1:]))
        return self.own_task.prepare(self.generator, Batch(blank, condition=inputs, draws=draws))

    def infer(self, inputs: Tensor, **options: Any) -> Tensor:
        if self.own_task is None or options:
            return samples_of(self.generator, inputs, **options)
        return self.own_task.infer(self.generator, self.prepare(inputs))

    @property
    def from_noise(self) -> bool:
        return bool(self.description.task.get("latent_dim") or hasattr(self.generator, "latent_dim"))

    @property
    def latent_dim(self) -> int:
        if not self.from_noise:
            raise UserError(
                f"This model's task is {self.description.task['name']}: it takes images. Use `gan-ddp apply`."
            )
        return int(self.description.task.get("latent_dim") or self.generator.latent_dim)  # type: ignore[arg-type]

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.description.input_shape or self.description.item_shape


def load_generator(
    model: str | os.PathLike[str], *, trust_code: bool = False, generator: nn.Module | None = None
) -> nn.Module:
    """The averaged generator of a run folder, checkpoint, exported `.safetensors` or pretrained name.

    It may be another trainer's, or `hf:OWNER/NAME`: see docs/importing.md. The result is in eval mode and on the CPU,
    and its `class_names` or `condition_names` list the labels in order. Loading runs no code from the file: a model
    that is built by an import path needs `trust_code=True`. A `generator` that you pass takes the weights, and stays
    on its device.
    """
    if generator is None:
        return load_model(model, trust_code).generator
    stored = read_model(model)
    return _calibrated(_with_weights(generator, stored, model), stored, model)


def load_model(
    model: str | os.PathLike[str],
    trust_code: bool = False,
    device: torch.device | str = "cpu",
    like: nn.Module | None = None,
) -> Model:
    """G is built as the model describes it, or is a copy of the net that it is `like`."""
    stored = read_model(model)
    generator = stored.description.build(trust_code) if like is None else deepcopy(like).float()
    generator = _with_weights(generator, stored, model)
    if like is not None or is_import_path(stored.description.name):  # It may call `view`.
        contiguous_inputs(generator)
    generator = _calibrated(generator.to(device).requires_grad_(False), stored, model)
    return Model(generator, stored.description, torch.device(device), trust_code)


def _with_weights(generator: nn.Module, stored: StoredModel, model: object) -> nn.Module:
    if condition := stored.description.condition:
        with private_randomness(0):  # A generator that was passed in is still one for classes.
            take_vectors(generator, condition.mean, condition.scale)
        generator.condition_names = list(condition.names)  # type: ignore[assignment]
    try:
        generator.load_state_dict(stored.generator)
    except RuntimeError as error:
        raise UserError(
            f"The weights in {model} do not fit '{stored.description.supplied or stored.description.name}' as its "
            f"code is now. Go back to the code that trained it. {' '.join(str(error).split())[:300]}"
        ) from error
    require_finite(generator, f"the generator in {model}")
    if not hasattr(generator, "class_names"):
        generator.class_names = stored.description.class_names  # type: ignore[assignment]
    return generator.eval()


def _calibrated(generator: nn.Module, stored: StoredModel, model: object) -> nn.Module:
    """A run that is asked to stop saves at once, and leaves this to whoever uses its average."""
    if stored.calibration:
        with console.stage("Measuring the averaged generator's statistics, for which its run had no time"):
            calibrate_on(generator, stored.calibration)
    elif stored.calibration is not None:
        console.warn(
            f"The run was ended before it had measured the statistics of the averaged generator in {model}, so those "
            "of the live one stand in. For the exact ones, launch it again with train.max_minutes=0.1."
        )
    return generator


def choose_device(wanted: str) -> torch.device:
    if wanted == "cuda" and not torch.cuda.is_available():
        raise UserError("There is no usable GPU here. Pass --device cpu.")
    return torch.device("cuda" if wanted != "cpu" and torch.cuda.is_available() else "cpu")


def list_pretrained() -> list[str]:
    return sorted(path.stem for path in PRETRAINED.glob("*.safetensors"))


def names_a_model(name: str) -> bool:
    """Whether a name is meant as a MODEL, and not as a source of images."""
    path = Path(name).expanduser()
    if not path.suffix and path.is_file():  # HiFi-GAN's checkpoints have none.
        return weights_in(path.parent) is not None
    if path.is_dir():
        return (path / "checkpoints").is_dir() or (path / "metrics.jsonl").exists() or weights_in(path) is not None
    return name.startswith(HUB) or name in list_pretrained() or path.suffix in (*WEIGHTS, ".onnx", ".pt2")


def read_model(model: str | os.PathLike[str]) -> StoredModel:
    """A MODEL's tensors and description. No code that the file names is imported."""
    if not (stored := _read(model)).generator and stored.discriminator:
        raise UserError(
            f"{model} is a discriminator's file, and makes no images. Give the generator's. To fine-tune from both, "
            f"set run.init_from=GENERATOR,{model}."
        )
    return stored


def read_start(init_from: str) -> StoredModel:
    """What `run.init_from` names: a MODEL, a discriminator's file, or the two with a comma between them."""
    if "," not in init_from or os.path.exists(Path(init_from).expanduser()):  # noqa: PTH110 (it never raises)
        return _read(init_from)
    parts = sorted(
        (_read(each.strip()) for each in init_from.strip("[]").split(",")), key=lambda part: not part.generator
    )
    if [bool(part.generator) for part in parts] != [True, False]:
        raise UserError(f"run.init_from is '{init_from}'. Give one generator's file, and at most one discriminator's.")
    return with_discriminator(*parts)


def _read(model: str | os.PathLike[str]) -> StoredModel:
    path = fetch(str(model)) if str(model).startswith(HUB) else Path(model).expanduser()
    if path.is_dir() and (found := _read_run(path)):
        return found
    path = weights_in(path) or path
    if not path.is_file() and str(model) in list_pretrained():
        path = PRETRAINED / f"{model}.safetensors"
    if path.is_dir():
        raise UserError(
            f"{path} has no checkpoints/step-*.pt, and no published weights with their configuration file. "
            "Give a run folder that has saved one, or a file."
        )
    if not path.exists():
        raise UserError(
            f"There is no model at '{model}'. Give a run folder, a checkpoint, an exported .safetensors, hf:OWNER/NAME "
            f"or a pretrained name ({', '.join(list_pretrained()) or 'none is installed'})."
        )
    if path.suffix in (".onnx", ".pt2"):
        raise UserError(f"{path} is for other runtimes and cannot be read back. Give the run folder or a .safetensors.")
    file = ModelFile.read(path)
    if (stored := next(filter(None, (read(file) for read in _READERS)), None)) is None:
        if file.metadata is not None:
            raise UserError(
                f"{path} does not describe a model. Give a published upscaler, VAE or vocoder, "
                f"or a file that `gan-ddp export` wrote.{spandrel_hint()}"
            )
        raise UserError(
            f"{path} is not a gan_ddp checkpoint: it has no format_version. "
            f"Nor is it another trainer's.{spandrel_hint()}"
        )
    stored.description.require_room_in(path)
    return stored


def _read_run(folder: Path) -> StoredModel | None:
    path, state, _, damaged = read_newest(folder)
    if path is None or state is None:
        if damaged:
            raise next(iter(damaged.values()))
        return None
    for error in damaged.values():
        console.warn(f"{error} It is passed over.")
    (stored := _of_checkpoint(path, state)).description.require_room_in(path)
    return stored


def _of_checkpoint(path: Path, state: dict[str, Any]) -> StoredModel:
    try:
        weights = state["generator_ema"], state["discriminator"]
        further = {key.removeprefix(FURTHER_NET): each for key, each in state.items() if key.startswith(FURTHER_NET)}
        return StoredModel(
            Description.of_checkpoint(state), *weights, further_nets=further, calibration=state.get("calibration")
        )
    except (KeyError, TypeError, AttributeError, ValidationError) as error:
        raise UserError(f"{path} does not describe a model. Give a checkpoint that gan_ddp wrote.") from error


def _read_checkpoint(file: ModelFile) -> StoredModel | None:
    return _of_checkpoint(file.path, as_checkpoint(file.contents, file.path)) if is_checkpoint(file.contents) else None


# Each gives None for a file that is not its own.
_READERS = (read_export, _read_checkpoint, read_vae, read_vocoder, read_foreign, read_upscaler)
