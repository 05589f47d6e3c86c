"""The published files of ESRGAN and Real-ESRGAN, as arguments and weights for the zoo's `esrgan`."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gan_ddp.errors import UserError
from gan_ddp.models.translation import esrgan
from gan_ddp.storage.description import Description, StoredModel
from gan_ddp.storage.importers.model_file import ModelFile

_PATCH = 128
_WRAPPERS = ("params_ema", "params", "state_dict")  # The averaged weights are the better ones.
_RENAMINGS = (
    (r"^model\.0\.", "conv_first."),
    (r"^model\.1\.sub\.\d+\.(?=weight|bias)", "conv_body."),
    (r"^(model\.1\.sub|RRDB_trunk)\.(\d+)\.RDB(\d)\.(conv\d)(\.0)?\.", r"body.\2.rdb\3.\4."),
    (r"^trunk_conv\.", "conv_body."),
    (r"^upconv", "conv_up"),
    (r"^HRconv\.", "conv_hr."),
)


def read_esrgan(file: ModelFile) -> StoredModel | None:
    """None unless the file holds such a net."""
    if (found := recognise(file.contents)) is None:
        return None
    args, state = found
    channels, scale = args.pop("channels"), args["scale"]
    description = Description(
        name="esrgan",
        args=args,
        resolution=_PATCH,
        channels=channels,
        class_names=[],
        item_shape=(channels, _PATCH, _PATCH),
        is_images=True,
        fit="crop",
        step=0,
        task={"name": "upscale", "scale": scale},
        input_shape=(channels, _PATCH // scale, _PATCH // scale),
    )
    return StoredModel(description, state)


def recognise(loaded: object) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
    """Arguments for `esrgan.build`, `channels` among them, and G's state dict. None for any other kind of file."""
    if not isinstance(loaded, Mapping):
        return None
    state = next((loaded[key] for key in _WRAPPERS if isinstance(loaded.get(key), Mapping)), loaded)
    if not all(isinstance(key, str) and isinstance(value, Tensor) for key, value in state.items()):
        return None
    state = _renamed({key.removeprefix("module."): value for key, value in state.items()})
    if "body.0.rdb1.conv1.weight" not in state:
        return None
    arguments = _arguments(state)
    with torch.device("meta"):
        expected = esrgan.build(_PATCH, num_classes=0, **arguments).generator().state_dict()
    for key in sorted(expected.keys() | state.keys()):
        if key not in state or key not in expected or state[key].shape != expected[key].shape:
            raise _unsupported(f"'{key}' is {'missing' if key not in state else 'not as in the published net'}")
    return arguments, {key: state[key].float() for key in expected}


def _renamed(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The oldest files only number the layers after the trunk, so those are named by their order."""
    numbers = sorted({int(found[1]) for key in state if (found := re.match(r"model\.(\d+)\.(weight|bias)", key))} - {0})
    names = [*(f"conv_up{index + 1}" for index in range(len(numbers) - 2)), "conv_hr", "conv_last"]
    tail = [(rf"^model\.{number}\.", f"{name}.") for number, name in zip(numbers, names, strict=False)]
    for old, new in (*_RENAMINGS, *tail):
        state = {re.sub(old, new, key): value for key, value in state.items()}
    return state


def _arguments(state: dict[str, Tensor]) -> dict[str, Any]:
    def outputs_and_inputs(layer: str) -> torch.Size:
        weight = state.get(f"{layer}.weight")
        if weight is None or weight.ndim != 4 or not weight.numel():
            raise _unsupported(f"'{layer}.weight' is missing or is no convolution's")
        return weight.shape[:2]

    width, inputs = outputs_and_inputs("conv_first")
    channels = outputs_and_inputs("conv_last")[0]
    doublings = sum(bool(re.fullmatch(r"conv_up\d\.weight", key)) for key in state)
    scale = 2**doublings / (inputs / channels) ** 0.5  # Unshuffling trades size for channels.
    if scale not in (2, 4):
        raise _unsupported(f"it enlarges {scale:g} times")
    return {
        "channels": channels,
        "width": width,
        "scale": int(scale),
        "blocks": len({key.split(".")[1] for key in state if key.startswith("body.")}),
        "unshuffle": doublings == 2,
        "growth": outputs_and_inputs("body.0.rdb1.conv1")[0],
    }


def _unsupported(reason: str) -> UserError:
    return UserError(f"Cannot use this ESRGAN file: {reason}. Give the weights of a plain RRDBNet for x2 or x4.")
