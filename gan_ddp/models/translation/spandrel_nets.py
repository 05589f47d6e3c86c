"""The nets of the `spandrel` package, through which chaiNNer and ComfyUI read upscalers, as `spandrel:NAME`."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp.config.registry import SPANDREL
from gan_ddp.config.schema import PositiveCount
from gan_ddp.distributed.draws import private_randomness
from gan_ddp.errors import UserError, first_line, is_out_of_memory, require_extra, suggest
from gan_ddp.models.blueprint import Blueprint
from gan_ddp.models.ops.convolution import compute_dtype, without_autocast
from gan_ddp.models.translation.esrgan import UNetDiscriminator
from gan_ddp.models.translation.image_sizes import Resolution, checked_sides, crop_like, mirror_to, round_up

# What the classes call the two things that the task and the data decide.
_SCALE = {"scale", "upscale", "up_scale", "upscale_factor", "upscaling_factor"}
_CHANNELS = {"img_channel", "inp_channels", "n_colors", "dd_in"}
_CHANNELS |= {
    each.format(end) for each in ("{}_nc", "{}_ch", "num_{}_ch", "{}_chans", "{}_channels") for end in ("in", "out")
}
_OURS = ("resolution", "channels", "num_classes", "scale")  # A class's own argument of such a name is `net_NAME`.
# Where a class has no default, or one that cannot enlarge or that spandrel cannot read back.
_WINDOWED = {"upsampler": "pixelshuffle", "window_size": 8}
_DEFAULTS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("SwinIR", "Swin2SR", "HAT", "ATD"), _WINDOWED),
    "AuraSR": {"image_size": None, "input_image_size": None, "skip_connect_scale": 0.4},
    "DRCT": {"upsampler": "pixelshuffle"},
    "GRL": _WINDOWED
    | {"window_size": 32, "stripe_size": [64, 64], "stripe_shift": True, "anchor_window_down_factor": 4},
    "NAFNet": {"width": 32, "enc_blk_nums": [2, 2, 4, 8], "middle_blk_num": 12, "dec_blk_nums": [2, 2, 2, 2]},
    **dict.fromkeys(("SAFMN", "SAFMNBCIE"), {"dim": 36}),  # noqa: RUF024 (only read)
    "SPAN": {"norm": False},  # Its normalisation takes three channels only, and is never undone.
}
_CONVOLUTIONAL = ("Compact", "ESRGAN", "SPAN", "PLKSR", "RealPLKSR")  # Others call `view`, or branch on the size.
_ONE_IMAGE_A_CALL = ("DRUNet", "FDnCNN", "IPT")
_D_WIDTH = 64


@cache
def architectures() -> dict[str, type[nn.Module]]:
    require_extra("spandrel", "spandrel", "A net of spandrel's")
    from spandrel import MAIN_REGISTRY

    packages = [import_module(type(each.architecture).__module__) for each in MAIN_REGISTRY]
    exported = {name: getattr(package, name) for package in packages for name in package.__all__}
    return {name: each for name, each in exported.items() if inspect.isclass(each) and issubclass(each, nn.Module)}


def find(name: str) -> Callable[..., Blueprint]:
    """A model's factory, whose further arguments are those of spandrel's class."""
    if (kind := architectures().get(name)) is None:
        raise UserError(f"spandrel has no architecture '{name}'. {suggest(name, architectures())}")

    def build(
        resolution: Resolution, channels: int, num_classes: int, scale: PositiveCount = 4, **args: Any
    ) -> Blueprint:
        checked_sides(SPANDREL + name, resolution, num_classes, multiple=scale)
        return Blueprint(
            partial(_generator, name, channels, scale, args), partial(UNetDiscriminator, channels, _D_WIDTH)
        )

    *ours, _ = inspect.signature(build).parameters.values()
    theirs = [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None) for key in _keywords(kind)]
    build.__signature__ = inspect.Signature([*ours, *theirs])  # type: ignore[attr-defined]
    return build


def read(state: Mapping[str, Tensor]) -> Any:
    """spandrel's descriptor of a state dict, or None if it knows no such net. For a misfit it raises any error."""
    from spandrel import MAIN_REGISTRY, UnsupportedModelError

    try:
        with private_randomness(0), warnings.catch_warnings(action="ignore"):
            return MAIN_REGISTRY.load(dict(state))
    except UnsupportedModelError:
        return None


def name_and_arguments(descriptor: Any) -> tuple[str, dict[str, Any]]:
    """Those that build the net again. What follows from the scale and the channels is left to follow from them."""
    name = next(name for name, kind in architectures().items() if type(descriptor.model) is kind)
    implied = _implied(name, descriptor.output_channels, descriptor.scale)
    args = {key: value for key, value in _arguments_of(descriptor.model).items() if (key, value) not in implied.items()}
    return name, {"scale": descriptor.scale} | args


def gives_the_same(net: Callable[[Tensor], Tensor], descriptor: Any, channels: int) -> bool:
    """Whether spandrel makes of an image what `net` makes of it, to half a level."""
    side, results = max(descriptor.size_requirements.minimum, 32), []
    for run in (lambda x: (net(2 * x - 1).clamp(-1, 1) + 1) / 2, descriptor):
        with private_randomness(0), torch.no_grad(), warnings.catch_warnings(action="ignore"):  # Some draw noise.
            results.append(run(torch.rand(1, channels, side, side)))
    ours, theirs = results
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, atol=0.5 / 255)


def _keywords(kind: type) -> dict[str, str]:
    return {f"net_{name}" if name in _OURS else name: name for name in inspect.signature(kind).parameters}


def _implied(name: str, channels: int, scale: int) -> dict[str, Any]:
    keywords = _keywords(architectures()[name]).items()
    implied = {key: scale if own in _SCALE else channels for key, own in keywords if own in _SCALE | _CHANNELS}
    # One has a list of scales, one takes a map of the noise, and one gives a map of the haze.
    odd = {
        "IPT": {"net_scale": [scale]},
        "DRUNet": {"in_nc": channels + 1},
        "MixDehazeNet": {"out_chans": channels + 1},
    }
    return implied | odd.get(name, {})  # type: ignore[operator]


def _arguments_of(net: Any) -> dict[str, Any]:
    """Less the classes and functions, which are always the defaults, and the rates of dropout, which no file has."""
    values = {key: net.hyperparameters[own] for key, own in _keywords(type(net)).items() if "drop" not in key}
    return {key: list(each) if isinstance(each, tuple) else each for key, each in values.items() if not callable(each)}


def _generator(name: str, channels: int, scale: int, args: dict[str, Any]) -> nn.Module:
    """Only a net that spandrel will read back as it is. Its descriptor also says how the net is called."""
    kind, label = architectures()[name], SPANDREL + name
    given = _DEFAULTS.get(name, {}) | _implied(name, channels, scale) | args
    try:
        with warnings.catch_warnings(action="ignore"):
            net = kind(**{_keywords(kind)[key]: value for key, value in given.items()})
        if next(net.parameters()).is_meta:  # It is only being counted.
            return net
        descriptor = read(net.state_dict())
    except Exception as error:  # Each class checks its arguments in its own way, or not at all.
        if is_out_of_memory(error) or isinstance(error, OverflowError):
            raise
        raise UserError(
            f"spandrel cannot build {label} at x{scale} with {args or 'its defaults'} and read it back "
            f"({type(error).__name__}: {first_line(error)}). Change its args or task.scale."
        ) from error
    if descriptor is None:
        raise UserError(f"spandrel would not recognise the weights of {label} with {args}. Stay nearer its defaults.")
    if descriptor.purpose == "Inpainting":
        raise UserError(f"{label} needs a mask beside each image. Choose an upscaler.")
    if (descriptor.scale, descriptor.output_channels) != (scale, channels):
        raise UserError(
            f"spandrel reads this {label} as x{descriptor.scale} with {descriptor.output_channels} channel(s), and the "
            f"run is x{scale} with {channels}. Set task.scale and data.channels to that, or change the net."
        )
    ours, theirs = _arguments_of(net), _arguments_of(descriptor.model)
    generator = SpandrelNet(name, net, descriptor, drops=any(value for key, value in args.items() if "drop" in key))
    lost = [f"{key}={value}" for key, value in theirs.items() if ours.get(key) != value]
    if lost and not gives_the_same(generator.eval(), descriptor, descriptor.input_channels):
        raise UserError(
            f"spandrel would read the weights of this {label} with {', '.join(lost)}, and so give other images than "
            "training does. Set that in its args."
        )
    return generator.train()


class SpandrelNet(nn.Module):
    """A module of spandrel's, called as its descriptor calls it, but in [-1, 1], with gradients and with no clamp."""

    pads_itself = True

    def __init__(self, name: str, net: nn.Module, descriptor: Any, drops: bool = False) -> None:
        super().__init__()
        self.net, self._name, self._call = (
            net,
            getattr(net, "mode", name) if name == "DnCNN" else name,
            descriptor._call_fn,
        )
        self._sizes, self.is_convolutional = descriptor.size_requirements, name in _CONVOLUTIONAL
        if name == "MMRealSR":  # Below x4 it unshuffles, of which its descriptor says nothing.
            self._sizes = replace(self._sizes, multiple_of=4 // descriptor.scale)
        self.scale, self.stride = descriptor.scale, self._sizes.multiple_of
        self.input_channels, self.takes_channels_last = descriptor.input_channels, self.is_convolutional
        supported = {torch.float16: descriptor.supports_half, torch.bfloat16: descriptor.supports_bfloat16}
        self.unsafe_types = [dtype for dtype, is_safe in supported.items() if not is_safe]
        for path, layer in list(net.named_modules()):
            if type(layer).__name__ == "Conv3XC":
                net.set_submodule(path, _Folded(layer))
            elif "Drop" in type(layer).__name__ and not drops:  # Each rank would draw its own.
                vars(layer).update({rate: 0.0 for rate in ("p", "drop_prob") if hasattr(layer, rate)})

    def forward(self, images: Tensor) -> Tensor:
        x = (images + 1) / 2
        if not self._sizes.none:
            sides: list[Any] = [round_up(torch.sym_max(side, self._sizes.minimum), self.stride) for side in x.shape[2:]]
            x = mirror_to(x, [torch.sym_max(*sides)] * 2 if self._sizes.square else sides)
        x = x if self.takes_channels_last else x.clone(memory_format=torch.contiguous_format)
        is_single = self._name in _ONE_IMAGE_A_CALL or (self._name == "SeemoRe" and not self.training)
        with without_autocast(x) if compute_dtype(x) in self.unsafe_types else nullcontext():
            x = torch.cat([self._call(self.net, one) for one in x.split(1)]) if is_single else self._call(self.net, x)
        return 2 * crop_like(x, images, self.scale).to(images.dtype) - 1

    @torch.no_grad()
    def published_state(self) -> dict[str, Tensor]:
        """As spandrel's own class has it."""
        state = self.net.state_dict()
        for path, layer in self.net.named_modules():
            if isinstance(layer, _Folded):
                state[f"{path}.eval_conv.weight"], state[f"{path}.eval_conv.bias"] = layer.kernel_and_bias()
        return state


def from_published(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state of a `SpandrelNet`, from that of spandrel's class."""
    return {f"net.{key}": value for key, value in state.items() if ".eval_conv." not in key}


class _Folded(nn.Module):
    """SPAN's three convolutions in a row, beside a fourth, as the single one that they amount to.

    spandrel runs all four in training, and keeps the folded one as weights that each forward in eval mode overwrites.
    Here it is derived at each call: that is less work, and neither the average nor a checkpoint can hold a stale one.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.sk, self.conv = layer.sk, layer.conv

    def kernel_and_bias(self) -> tuple[Tensor, Tensor]:
        widening, middle, narrowing = self.conv
        with without_autocast(middle.weight):
            last = narrowing.weight.flatten(1)
            after = torch.einsum("om,mnyx->onyx", last, middle.weight)
            kernel = torch.einsum("onyx,ni->oiyx", after, widening.weight.flatten(1))
            bias = after.sum((2, 3)) @ widening.bias + last @ middle.bias + narrowing.bias
        return kernel + F.pad(self.sk.weight, [1] * 4), bias + self.sk.bias

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, *self.kernel_and_bias(), padding=1)
