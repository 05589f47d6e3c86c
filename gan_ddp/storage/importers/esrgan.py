"""The published nets of ESRGAN and Real-ESRGAN, as arguments and weights for the zoo's `esrgan` and `compact`.

Each function gives None for another kind of net. `channels` is among the arguments.
"""

import re
from typing import Any, NamedTuple, get_args

import torch

from gan_ddp.models.translation import compact, esrgan
from gan_ddp.storage.importers.nets import Unusable
from gan_ddp.storage.importers.state_dicts import State, fitted, outputs_and_inputs

VGG_SIDE, _ANY_SIDE = 128, 96  # The patch of ESRGAN's D, and one that suits every scale.
_RENAMINGS = (
    (r"^model\.0\.", "conv_first."),
    (r"^model\.1\.sub\.\d+\.(?=weight|bias)", "conv_body."),
    (r"^(model\.1\.sub|RRDB_trunk)\.(\d+)\.RDB(\d)\.(conv\d)(\.0)?\.", r"body.\2.rdb\3.\4."),
    (r"^trunk_conv\.", "conv_body."),
    (r"^upconv", "conv_up"),
    (r"^HRconv\.", "conv_hr."),
)
_UNET_LAYERS = ("stem", *(f"{part}.{index}" for part in ("down", "up", "head") for index in range(3)))
_UNET_RENAMINGS = (
    (r"^conv_?(\d)\.", lambda found: f"{_UNET_LAYERS[int(found[1])]}."),
    (r"weight_orig$", "parametrizations.weight.original"),
    (r"weight_([uv])$", r"parametrizations.weight.0._\1"),
)
_VGG_RENAMINGS = (
    (r"^conv0_0\.", "stem."),
    (r"^conv(\d)_(\d)\.", lambda found: f"blocks.{2 * int(found[1]) + int(found[2]) - 1}.conv."),
    (r"^bn(\d)_(\d)\.", lambda found: f"blocks.{2 * int(found[1]) + int(found[2]) - 1}.norm."),
    (r"^linear1\.", "hidden."),
    (r"^linear2\.", "score."),
)


class Found(NamedTuple):
    name: str
    args: dict[str, Any]
    state: State


def rrdb_net(state: State) -> Found | None:
    # The oldest files only number the layers after the trunk, so those are named by their order.
    numbers = sorted({int(found[1]) for key in state if (found := re.match(r"model\.(\d+)\.(weight|bias)", key))} - {0})
    names = [*(f"conv_up{index + 1}" for index in range(len(numbers) - 2)), "conv_hr", "conv_last"]
    tail = [(rf"^model\.{number}\.", f"{name}.") for number, name in zip(numbers, names, strict=False)]
    state = _renamed(state, (*_RENAMINGS, *tail))
    if "body.0.rdb1.conv1.weight" not in state:
        return None
    (width, inputs), (channels, _) = (outputs_and_inputs(state, layer) for layer in ("conv_first", "conv_last"))
    doublings = sum(bool(re.fullmatch(r"conv_up\d\.weight", key)) for key in state)
    args: dict[str, Any] = {
        "channels": channels,
        "width": width,
        "scale": _checked(2**doublings / (inputs / channels) ** 0.5),  # Unshuffling trades size for channels.
        "blocks": len({key.split(".")[1] for key in state if key.startswith("body.")}),
        "unshuffle": doublings >= 2,
        "growth": outputs_and_inputs(state, "body.0.rdb1.conv1")[0],
    }
    with torch.device("meta"):
        outline = esrgan.build(_ANY_SIDE, num_classes=0, **args).generator()
    return Found("esrgan", args, fitted(state, outline))


def compact_net(state: State) -> Found | None:
    if not {"body.0.weight", "body.1.weight"} <= state.keys():
        return None
    activations = sum(key.endswith(".weight") for key in state) // 2
    (width, channels), (outputs, _) = (outputs_and_inputs(state, f"body.{place}") for place in (0, 2 * activations))
    args: dict[str, Any] = {"channels": channels, "width": width, "blocks": activations - 1}
    args["scale"] = _checked((outputs / channels) ** 0.5)
    with torch.device("meta"):
        outline = compact.build(_ANY_SIDE, num_classes=0, **args).generator()
    return Found("compact", args, fitted(state, outline))


def discriminator(state: State) -> Found | None:
    """Real-ESRGAN's U-Net, or ESRGAN's VGG-like net."""
    if {"conv0_0.weight", "linear2.weight"} <= state.keys():
        kind, state = "vgg", _renamed(state, _VGG_RENAMINGS)
    elif "down.0.parametrizations.weight.original" in (state := _renamed(state, _UNET_RENAMINGS)):
        kind = "unet"
    else:
        return None
    width, channels = outputs_and_inputs(state, "stem")
    args: dict[str, Any] = {"channels": channels, "width": width, "discriminator": kind, "unit_range": True}
    with torch.device("meta"):
        outline = esrgan.build(VGG_SIDE, num_classes=0, **args).discriminator()
    state = fitted(state, outline)
    if kind == "vgg":  # Ours flattens the last map with its channels last.
        state["hidden.weight"] = state["hidden.weight"].unflatten(1, (8 * width, -1)).transpose(1, 2).flatten(1)
    return Found("esrgan", args, state)


def _renamed(state: State, renamings: tuple[tuple[str, Any], ...]) -> State:
    for old, new in renamings:
        state = {re.sub(old, new, key): value for key, value in state.items()}
    return state


def _checked(scale: float) -> int:
    if scale not in get_args(esrgan.Scale):
        raise Unusable(f"it enlarges {scale:g} times.")
    return int(scale)
