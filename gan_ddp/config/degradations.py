"""The settings of `task.degradation`: a preset's name, or a section that changes any of its stages."""

from copy import deepcopy
from typing import Annotated, Any, Literal

from deepmerge import Merger
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gan_ddp.config.schema import Section
from gan_ddp.errors import suggest

Filter = Literal["antialiased", "area", "bilinear", "bicubic", "nearest", "lanczos"]
Chance = Annotated[float, Field(ge=0, le=1)]
# From a lowest to a highest value, which may be written as one number if they are equal.
_AS_ENDS = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else (value, value))
Span = Annotated[tuple[float, float], _AS_ENDS]


def _within(least: float, most: float) -> AfterValidator:
    def check(ends: tuple[float, float]) -> tuple[float, float]:
        if not least <= ends[0] <= ends[1] <= most:
            raise ValueError(f"write [lowest, highest], from {least} to {most}")
        return ends

    return AfterValidator(check)


# The defaults are those of Real-ESRGAN's first round (Wang et al., 2021), from its published training options.
class Blur(Section):
    chance: Chance = 1
    sigma: Annotated[Span, _within(0.01, 5)] = (0.2, 3.0)
    sinc: Chance = 0.1


class Resize(Section):
    up: Chance = 0.2
    down: Chance = 0.7
    factor: Annotated[Span, _within(0.05, 4)] = (0.15, 1.5)
    filters: Annotated[tuple[Filter, ...], Field(min_length=1)] = ("area", "bilinear", "bicubic")

    @model_validator(mode="after")
    def _check_chances(self) -> "Resize":
        if self.up + self.down > 1 + 1e-9:
            raise ValueError("the chances up and down must not add up to more than 1")
        return self


class Noise(Section):
    chance: Chance = 1
    gaussian: Chance = 0.5  # Else it is Poisson's.
    sigma: Annotated[Span, _within(0, 255)] = (1.0, 30.0)
    poisson: Annotated[Span, _within(0, 100)] = (0.05, 3.0)
    grey: Chance = 0.4


class Jpeg(Section):
    chance: Chance = 1
    quality: Annotated[tuple[int, int], _AS_ENDS, _within(1, 100)] = (30, 95)


class Round(Section):
    """A stage that is None is left out."""

    blur: Blur | None = None
    resize: Resize | None = None
    noise: Noise | None = None
    jpeg: Jpeg | None = None


_MILD = {"filters": ["bilinear", "bicubic", "nearest", "lanczos"]}
PRESETS: dict[str, dict[str, Any]] = {
    "bicubic": {},
    "jpeg": {"second": {"jpeg": {"quality": (30, 90)}}},
    "blur": {"first": {"blur": {"sigma": (0.2, 2), "sinc": 0}}},
    "noise": {"second": {"noise": {}}},
    "mild": {
        "first": {"resize": {"factor": (0.4, 1.5), **_MILD}, "jpeg": {"quality": (75, 95)}},
        "second": {"resize": {"up": 0.3, "down": 0.4, "factor": (0.6, 1.2), **_MILD}, "jpeg": {"quality": (75, 95)}},
        "jpeg_first": 0.5,
    },
    "realistic": {
        "first": {"blur": {}, "resize": {}, "noise": {}, "jpeg": {}},
        "second": {
            "blur": {"chance": 0.8, "sigma": (0.2, 1.5)},
            "resize": {"up": 0.3, "down": 0.4, "factor": (0.3, 1.2)},
            "noise": {"sigma": (1, 25), "poisson": (0.05, 2.5)},
            "jpeg": {},
        },
        "jpeg_first": 0.5,
        "sinc": 0.8,
    },
}
_MERGER = Merger([(dict, ["merge"])], ["override"], ["override"])


class Degradation(Section):
    """The second round begins by resizing to about the final size."""

    preset: str = "bicubic"
    first: Round = Round()
    second: Round = Round()
    jpeg_first: Chance = 0  # That the second JPEG comes before the final resizing, and not last.
    sinc: Chance = 0  # That the final size gets a filter that rings.
    share: Chance = 0.5  # Of a target's turns with a made input, if it has a real one too.

    @model_validator(mode="before")
    @classmethod
    def _start_from_preset(cls, value: Any) -> Any:
        if not isinstance(section := {"preset": value} if isinstance(value, str) else value, dict):
            return value
        if (name := str(section.get("preset", "bicubic"))) not in PRESETS:
            raise ValueError(f"there is no such preset. {suggest(name, PRESETS).rstrip('.')}")
        return _MERGER.merge(deepcopy(PRESETS[name]), deepcopy(section))

    @property
    def is_clean(self) -> bool:
        """Whether it only shrinks."""
        return self.first == self.second == Round() and not self.sinc

    @property
    def title(self) -> str:
        return (
            self.preset if self == Degradation(preset=self.preset) else f"custom {self.preset}".removesuffix(" bicubic")
        )
