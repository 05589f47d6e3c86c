"""What has to be known about a pair of nets, beside their weights, to build and use them again."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveInt, model_validator
from torch import Tensor, nn

from gan_ddp import console
from gan_ddp.config.interpolation import resolved
from gan_ddp.config.registry import is_import_path
from gan_ddp.config.schema import ROLES, CheckedResolution, ModelConfig, NetConfig, TaskConfig
from gan_ddp.data.fields import Array, Field, Image, Label, Vector
from gan_ddp.data.fields.field import KINDS
from gan_ddp.data.history import History
from gan_ddp.distributed.draws import private_randomness
from gan_ddp.errors import UserError, first_line, suggest
from gan_ddp.evaluation.calibration import Inputs
from gan_ddp.models.ops.labels import take_vectors
from gan_ddp.models.registry import build_nets
from gan_ddp.models.sizing import count_numbers
from gan_ddp.tasks import TASKS, build_task
from gan_ddp.tasks.task import Task

_PAIRING_KEYS = ("side_by_side", "input_channels", "label_maps", "jitter", "held_out")
_ROOM_FOR_D = 80_000_000  # Weights. A small G may have a large D, which an export does not hold.
Wanted = str | Mapping[str, Any] | None  # What a user asks of G: a class, or values of its condition by name.
Choice = int | dict[int, float] | None  # The same by number.


class Description(BaseModel):
    """An exported file stores this as JSON, so a new field needs a default."""

    model_config = ConfigDict(frozen=True)

    name: str  # Of the model that gives G.
    args: dict[str, Any]
    discriminator: dict[str, Any] | None = None  # D's name and args, where the two nets were named apart.
    resolution: CheckedResolution
    channels: PositiveInt | None
    class_names: list[str]  # Empty for an unconditional model.
    condition: Vector | None = None  # What G takes in place of a class.
    item_shape: tuple[PositiveInt, ...]
    is_images: bool
    fit: Literal["crop", "pad"]
    step: int
    task: dict[str, Any] = {"name": "generate"}  # Its section of the configuration.
    input_shape: tuple[PositiveInt, ...] | None = None
    pairing: dict[str, Any] = {}  # The keys of the data section that say how pairs are made and held out.
    had_inputs: bool = False  # From `data.inputs`.
    fingerprint: str | None = None  # Of the training data.
    history: dict[str, str] | None = None  # A `History` of it, unless the task starts from noise.
    value_ranges: dict[str, tuple[float, float]] = {}  # Its black and white, by type of sample.
    input_value_ranges: dict[str, tuple[float, float]] = {}
    kinds: dict[str, dict[str, Any]] = {}  # Of the data's fields, with what else each kind keeps.
    recipe: str | None = None  # That trained it, if that is known.
    supplied: str | None = None  # The class of a generator that was passed as an object, and so cannot be built.
    numpy_seeds: bool = False  # Other trainers publish seeds of NumPy's RandomState.

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        for name in ("target", "input"):
            if self.kinds.get(name, {}).get("kind", Image.kind) in KINDS:  # Others come with the user's code.
                self.field(name)
        try:
            History.of(self.history)
        except TypeError as error:
            raise ValueError("the history has unknown parts") from error
        if not isinstance(self.task.get("name"), str):
            raise ValueError("the task has no name")
        if self.discriminator is not None and NetConfig(**self.discriminator).model_dump() != self.discriminator:
            raise ValueError("the discriminator needs a name and args")
        return self

    @classmethod
    def of_checkpoint(cls, checkpoint: dict[str, Any]) -> "Description":
        config = checkpoint["config"]
        model, wanted, found = config["model"], config["data"], checkpoint["data"]
        own, nets = checkpoint.get("supplied", {}), ModelConfig(**model)
        return cls(
            **nets.of("generator").model_dump(),
            discriminator=nets.of("discriminator").model_dump() if nets.generator or nets.discriminator else None,
            resolution=wanted["resolution"],
            channels=wanted["channels"],
            class_names=found["class_names"] if wanted["conditional"] else [],
            condition=found.get("condition"),
            item_shape=found["item_shape"],
            is_images=found["is_images"],
            fit=wanted["fit"],
            step=checkpoint["step"],
            task={"name": own["task"]} if "task" in own else checkpoint["config"].get("task", {"name": "generate"}),
            input_shape=found.get("input_shape"),
            pairing={key: wanted[key] for key in _PAIRING_KEYS if key in wanted},
            had_inputs=wanted.get("inputs") is not None,
            fingerprint=found.get("fingerprint"),
            history=found.get("history"),
            value_ranges=found.get("value_ranges", {}),
            input_value_ranges=found.get("input_value_ranges", {}),
            kinds=found.get("kinds", {}),
            supplied=own.get("generator"),
            recipe=config["run"].get("recorded_recipe"),
        )

    @property
    def restores(self) -> bool:
        name = self.task["name"]
        return name in TASKS.names() and getattr(TASKS.find(name), "restores", False)

    @property
    def label(self) -> Label | None:
        """The field of the labels that G takes."""
        return self.condition or (Label(names=tuple(self.class_names)) if self.class_names else None)

    @property
    def label_names(self) -> list[str]:
        return list(self.label.names) if self.label else []

    def field(self, name: str) -> Field:
        """The "target", or the "input". Where the data had none, the task makes it from the target."""
        if name == "input" and self.input_shape is not None:
            general = {"shape": self.input_shape, "value_ranges": self.input_value_ranges}
        else:
            name, general = "target", {"shape": self.item_shape, "value_ranges": self.value_ranges}
        usual = {"kind": Image.kind, "fit": self.fit} if self.is_images else {"kind": Array.kind}
        return Field.of(usual | self.kinds.get(name, {}) | general)

    @property
    def data_keys(self) -> dict[str, Any]:
        keys = self.field("target").data_keys() if self.kinds.get("target", {}).get("kind") in KINDS else {}
        return keys | ({"condition": [column.name for column in self.condition.columns]} if self.condition else {})

    def build_task(self, trust_code: bool, batch_size: int = 64) -> Task:
        require_trust(name := self.task["name"], trust_code)
        if name not in TASKS.names() and not is_import_path(name):
            raise UserError(
                f"This model's task, a {name}, was passed to gan_ddp.train, so only your code can build it."
            )
        arguments = {key: value for key, value in resolved(self.task).items() if key != "name"}
        *preferred, last = getattr(TASKS.find(name), "after_training", Task.after_training)(arguments)
        build = partial(build_task, resolution=self.resolution, batch_size=batch_size)
        for arguments in preferred:
            try:
                return build(TaskConfig(name=name, **arguments))
            except UserError as error:
                console.warn(f"There will be no perceptual score. {first_line(error)}.")
        return build(TaskConfig(name=name, **last))

    def build(self, trust_code: bool, role: str = "generator", num_classes: int | None = None) -> nn.Module:
        """One net, with fresh weights."""
        if self.supplied:
            raise UserError(
                f"This model's generator, a {self.supplied}, was passed to gan_ddp.train, so only your code can build "
                "it. In Python, pass it as generator=G to gan_ddp.load_generator, sample or apply."
            )
        config, classes = self._net(role), len(self.label_names) if num_classes is None else num_classes
        require_trust(config.name, trust_code)
        with private_randomness(0):
            net = build_nets(config, [role], self.resolution, self.channels or 1, classes)[role]
            return take_vectors(net, [0.0] * classes, [1.0] * classes) if self.condition else net

    def require_room_in(self, path: Path) -> None:
        """A file holds G's weights, so it cannot describe much larger nets. A user's own are a matter of trust."""
        shape = self.resolution, self.channels or 1, len(self.label_names)
        nets = {role: self._net(role) for role in ROLES if not self.supplied}
        count = sum(count_numbers(net, role, *shape) for role, net in nets.items() if not is_import_path(net.name))
        if count > 4 * path.stat().st_size + _ROOM_FOR_D:
            raise UserError(f"{path} is damaged: it describes nets that are far larger than the file.")

    def _net(self, role: str) -> NetConfig:
        section = (role == "discriminator" and self.discriminator) or {"name": self.name, "args": self.args}
        name, args = section["name"], section["args"]
        # The zoo reads a backbone only to train, so its path need not be in this environment.
        needed = {key: each for key, each in args.items() if key != "backbone_weights" or is_import_path(name)}
        return NetConfig(name=name, args=resolved(needed))

    def choose(self, wanted: Wanted) -> Choice:
        if wanted is None or isinstance(wanted, str):
            return None if wanted is None else self._find_class(wanted)
        if not self.condition:
            mend = "Give --class" if self.class_names else "Leave out --condition, or train with data.condition"
            raise UserError(f"This model takes no measurements or tags. {mend}.")
        return self.condition.choose(wanted)

    def _find_class(self, name_or_index: str) -> int:
        """A name comes first, as names may be numbers."""
        if self.condition:
            raise UserError(f"This model has no classes. --condition NAME=VALUE sets {self.condition.summary}.")
        if not self.class_names:
            raise UserError("This model has no classes. Leave out --class, or train with data.conditional=true.")
        for spelling in (str, str.casefold):
            if spelling(name_or_index) in (names := [spelling(name) for name in self.class_names]):
                return names.index(spelling(name_or_index))
        if not name_or_index.removeprefix("-").isdecimal():
            raise UserError(f"Unknown class '{name_or_index}'. {suggest(name_or_index, self.class_names)}")
        if not 0 <= int(name_or_index) < len(self.class_names):
            raise UserError(f"There is no class {name_or_index}. Give a name, or 0 to {len(self.class_names) - 1}.")
        return int(name_or_index)


@dataclass(frozen=True)
class StoredModel:
    description: Description
    generator: dict[str, Tensor]  # The averaged one.
    discriminator: dict[str, Tensor] | None = None
    discriminator_problem: str | None = None  # Why one that the file does hold could not be read.
    augment_probability: float | None = None  # Where another trainer's ADA had got to.
    further_nets: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    calibration: Inputs | None = None  # Set if G has the live net's statistics: the inputs to measure its own on.


def require_trust(name: str, trust_code: bool) -> None:
    if is_import_path(name) and not trust_code:
        raise UserError(
            f"What is stored names '{name}', and importing that runs its code. If you trust the file, "
            "pass --trust-code (trust_code=True in Python, run.trust_code=true in training)."
        )
