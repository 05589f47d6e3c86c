"""Every configuration key, with its type, range and default. `docs/configuration.md` says what they mean."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    field_validator,
)
from pydantic_core import PydanticCustomError

Count = Annotated[int, Field(strict=True, ge=0)]
PositiveCount = Annotated[int, Field(strict=True, gt=0)]
Positive = Annotated[float, Field(strict=True, gt=0)]
NonNegative = Annotated[float, Field(strict=True, ge=0)]
Fraction = Annotated[float, Field(strict=True, ge=0, le=1)]
ValueRange = tuple[float, float] | dict[str, tuple[float, float]]  # Black and white, for all or by type of sample.
Resolution = int | Sequence[int]  # A side, or the height and the width.
LONGEST_SIDE = 8192
Channels = Annotated[PositiveCount, Field(le=LONGEST_SIDE)]
ROLES = ("generator", "discriminator")  # The two nets that every run has.


def sides(resolution: Resolution) -> tuple[int, int]:
    height, width = resolution if isinstance(resolution, Sequence) else (resolution, resolution)
    return height, width


def simplest(resolution: Resolution) -> int | tuple[int, int]:
    """A square is one number, which cache keys, fingerprints and users' own parts rely on."""
    height, width = sides(resolution)
    return height if height == width else (height, width)


def spelled(resolution: Resolution) -> str:
    """As one types it after `data.resolution=`."""
    height, width = sides(resolution)
    return str(height) if height == width else f"[{height},{width}]"


def read_resolution(typed: object) -> int | tuple[int, int]:
    """`1920x1080` is refused, as screens put the width first and tensors the height."""
    parts = typed.strip("[]").split(",") if isinstance(typed, str) else typed
    digits = [str(part).strip() for part in (parts if isinstance(parts, Sequence) else [parts])]
    in_range = all(each.isdecimal() and 0 < float(each) <= LONGEST_SIDE for each in digits)
    if len(digits) not in (1, 2) or not in_range or (len(digits) == 2 and digits[1].startswith("0")):  # As in 1,024.
        expected = f"a side or [height,width], from 1 to {LONGEST_SIDE} pixels, such as 64 or [48,80]"
        raise PydanticCustomError("resolution", "Input should be {expected}", {"expected": expected})
    return simplest((int(digits[0]), int(digits[-1])))


CheckedResolution = Annotated[int | tuple[int, int], BeforeValidator(read_resolution)]


def _one_or_several(value: Any) -> Any:
    names = value.strip("[]").split(",") if isinstance(value, str) else [value] if isinstance(value, int) else value
    return (
        [each.strip() if isinstance(each, str) else each for each in names] if isinstance(names, list) else names or []
    )


Names = Annotated[list[str], BeforeValidator(_one_or_several)]


def validate_as_typed(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Where a number is wanted, `"64"` is one too, and `1e5` is a whole one."""
    try:
        return validate(value)
    except ValidationError:
        if isinstance(value, dict):  # A section, whose keys have had their turn.
            raise
        return validate(_as_number(value))


def _as_number(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_number(item) for item in value]
    for kind in (int, float):
        with suppress(ValueError):
            value = kind(value) if isinstance(value, str) else value
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def _take_numbers_as_typed(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        return validate_as_typed(value, validate)


class Component(Section):
    """A name with its arguments beside it. They are checked against the named class when it is built."""

    model_config = ConfigDict(extra="allow")
    name: str

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class RunConfig(Section):
    dir: Annotated[str, Field(min_length=1)] = "runs/default"
    seed: Count = 0
    init_from: str | None = None
    freeze: Names = []
    freeze_d_layers: Count = 0
    trust_code: bool = False
    changed_data: Literal["refuse", "continue"] = "refuse"
    recorded_recipe: str | None = None


class DataConfig(Section):
    source: Annotated[str, Field(min_length=1)] = "builtin:fashion"
    resolution: CheckedResolution = 32
    channels: Channels | None = None  # None: as the source has them.
    conditional: bool | None = False  # None: if the source has labels.
    condition: Names = []  # Columns that make a vector for each sample, in place of its class.
    fit: Literal["crop", "pad"] = "crop"
    flip: bool = False
    cache: bool = True
    cache_dir: str | None = None
    args: dict[str, Any] = {}
    value_range: ValueRange | None = None  # None: found from the images.
    # For tasks from images to images.
    inputs: Annotated[str, Field(min_length=1)] | None = None
    side_by_side: Literal["input_left", "input_right"] | None = None
    input_channels: Channels | None = None  # None: 1 if all inputs are grey.
    input_value_range: ValueRange | None = None
    label_maps: Literal["auto", "inputs", "targets", "both", "neither"] = "auto"
    jitter: Annotated[float, Field(strict=True, ge=1, le=4)] = 1.0
    held_out: Annotated[float, Field(strict=True, ge=0, lt=1)] = 0.05
    # For sound.
    sample_rate: Annotated[PositiveCount, Field(ge=1000, le=768_000)] = 22_050
    segment: Annotated[PositiveCount, Field(le=2**24)] = 8192

    @field_validator("condition")
    @classmethod
    def _name_each_once(cls, names: list[str]) -> list[str]:
        return list(dict.fromkeys(filter(None, names)))

    @field_validator("value_range", "input_value_range", mode="before")
    @classmethod
    def _check_ends(cls, value: Any) -> Any:
        for ends in value.values() if isinstance(value, dict) else [] if value is None else [value]:
            try:
                black, white = map(float, ends if isinstance(ends, list | tuple) else ())
            except (TypeError, ValueError):
                raise ValueError("write the values of black and white, as in [0,4095]") from None
            if black >= white:
                raise ValueError("black must be below white")
        return value


class TaskConfig(Component):
    name: str = "generate"


class NetConfig(Section):
    name: str
    args: dict[str, Any] = {}


class OwnNetConfig(Section):
    name: str | None = None  # None: the model's own net, with these arguments over the model's.
    args: dict[str, Any] = {}


class ModelConfig(NetConfig):
    name: str = "dcgan"
    generator: OwnNetConfig | None = None  # In place of the one that `name` and `args` give.
    discriminator: OwnNetConfig | None = None

    def of(self, role: str) -> NetConfig:
        own = getattr(self, role) or OwnNetConfig()
        return NetConfig(name=own.name or self.name, args=own.args if own.name else self.args | own.args)

    def names(self, role: str) -> bool:
        """Whether that net is another model's."""
        return bool(getattr(self, role) and getattr(self, role).name)

    def key_of(self, role: str) -> str:
        return f"model.{role}" if getattr(self, role) else "model"


class RegularizerConfig(Component):
    every: PositiveCount = 1


class LossConfig(Component):
    name: str = "non_saturating"
    terms: dict[str, NonNegative] = {}
    regularizers: dict[str, RegularizerConfig] = {}

    @field_validator("regularizers", mode="before")
    @classmethod
    def _name_after_keys(cls, entries: Any) -> Any:
        """An entry is named after its key unless it says otherwise, and null removes it."""
        if not isinstance(entries, dict):
            return {} if entries is None else entries
        return {
            key: {"name": key, **entry} if isinstance(entry, dict) else entry
            for key, entry in entries.items()
            if entry is not None
        }


class AugmentConfig(Component):
    name: str = "none"


class EmaConfig(Section):
    half_life_images: NonNegative = 10_000
    final_half_life_images: NonNegative | None = None
    rampup: Positive | None = 0.05


class OptimizerConfig(Component):
    name: str = "adam"
    lr: NonNegative = 2e-4
    final_beta2: Annotated[float, Field(ge=0, lt=1)] | None = None
    clip_norm: Positive | None = None


class OptimConfig(Section):
    """A section for each trained net, under its name."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, OptimizerConfig] = Field(init=False)
    generator: OptimizerConfig = OptimizerConfig()
    discriminator: OptimizerConfig = OptimizerConfig()

    def of(self, net: str) -> OptimizerConfig:
        return dict(self).get(net, OptimizerConfig())


class ScheduleConfig(Component):
    name: str = "constant"
    warmup_steps: Count = 0


class TrainConfig(Section):
    steps: PositiveCount = 10_000
    max_minutes: Positive | None = None
    batch_size: Annotated[PositiveCount, Field(le=2**20)] = 64
    micro_batch_size: PositiveCount | None = None
    pretrain_steps: Count = 0
    pretrain_lr: NonNegative | None = None
    d_warmup_steps: Count = 0
    d_steps: Annotated[PositiveCount, Field(le=1000)] = 1
    g_first: bool = False
    reuse_fakes: bool = False
    fresh_reals: bool = False
    burn_in: Annotated[float, Field(gt=0, le=1)] = 1.0
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp64"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: PositiveCount | None = None
    channels_last: bool | None = None  # None: unless a part is the user's, which may call `view`.
    tf32: bool = True
    deterministic: bool = False
    replay: Literal["auto"] | bool = "auto"
    compile: bool = False
    blur: Literal["auto", "convolution", "slices", "pools", "triton"] = "auto"
    sync_batchnorm: bool = True
    recompute: bool = False
    timeout_seconds: Positive = 300
    max_skipped_steps: PositiveCount = 20
    profile: bool = False

    @property
    def takes_extra_reals(self) -> bool:
        """Whether G's update has a batch of its own."""
        return self.fresh_reals and not self.reuse_fakes  # Reused fakes come with their reals' labels.


class StrategyConfig(Component):
    name: str = "ddp"


class CheckpointConfig(Section):
    every: PositiveCount = 1000
    keep: PositiveCount = 3


class LogConfig(Section):
    every: PositiveCount = 50
    sample_every: PositiveCount = 500


class EvalConfig(Section):
    every: Count = 1000
    features: str = "pixels"
    weights: str | None = None
    samples: Annotated[int, Field(strict=True, ge=2)] = 1024
    batch_size: PositiveCount | None = None  # None: as many as `samples_at_once` gives.
    metric: str | None = None
    patience: PositiveCount | None = None


class Config(Section):
    run: RunConfig = RunConfig()
    data: DataConfig = DataConfig()
    task: TaskConfig = TaskConfig()
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    augment: AugmentConfig = AugmentConfig()
    ema: EmaConfig = EmaConfig()
    optim: OptimConfig = OptimConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    train: TrainConfig = TrainConfig()
    strategy: StrategyConfig = StrategyConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    eval: EvalConfig = EvalConfig()
    _origin: Any = PrivateAttr(None)  # The `loading.Request` that it came from, and the values that it came with.
    _references: Any = PrivateAttr({})  # By path: each value that the environment gave, and the `${...}` for it.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and dict(self) == dict(other)
