"""Nets and data whose ranges of values do not fit. Such a run would raise no error, and learn badly."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from gan_ddp import console
from gan_ddp.backend.torch_internals import OperatorMode
from gan_ddp.config.registry import is_import_path
from gan_ddp.data import TrainingSet
from gan_ddp.data.fields import Image
from gan_ddp.data.pixels import are_pictures
from gan_ddp.evaluation.sampling import spread_indices

aten = torch.ops.aten
_BOUNDS = {
    **dict.fromkeys((aten.sigmoid, aten.sigmoid_), ("Sigmoid", 0, 1)),
    **dict.fromkeys((aten.hardsigmoid, aten.hardsigmoid_), ("Hardsigmoid", 0, 1)),
    **dict.fromkeys((aten.tanh, aten.tanh_), ("Tanh", -1, 1)),
    **dict.fromkeys((aten.relu, aten.relu_), ("Relu", 0, math.inf)),
    aten._softmax: ("Softmax", 0, 1),
    aten._log_softmax: ("LogSoftmax", -math.inf, 0),
    aten.log_sigmoid_forward: ("LogSigmoid", -math.inf, 0),
}
_KEEP_BOUNDS = {  # As every view does.
    *(aten.clone, aten._to_copy, aten._unsafe_view, aten.mean, aten.avg_pool2d, aten._adaptive_avg_pool2d),
    *(aten.max_pool2d_with_indices, aten.adaptive_max_pool2d),
}
_ITEMS_LOOKED_AT = 32
_SLACK = 0.1  # Resampling overshoots a little.


class Ending(NamedTuple):
    function: str
    low: float
    high: float


class Endings(OperatorMode):
    """Follows the operators that bound a tensor's values. A young net's small values would not show them."""

    def __init__(self) -> None:
        super().__init__()
        self.of = WeakTensorKeyDictionary()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        kind, first = operator.overloadpacket, result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, Tensor):
            keeps = operator.is_view or kind in _KEEP_BOUNDS
            self.of[first] = Ending(*_BOUNDS[kind]) if kind in _BOUNDS else self.of.get(args[0]) if keeps else None
        return result


def check_ranges(endings: dict[str, Ending | None], data: TrainingSet, loss: str, is_zoo: bool) -> list[str]:
    """What is wrong. `is_zoo` says that G is one of ours, which make images from -1 to 1."""
    faults = list(_about_samples(endings.get("generator"), data, is_zoo))
    if (ending := endings.get("discriminator")) and not is_import_path(loss):
        faults.append(
            f"The discriminator ends in {ending.function}, which keeps its scores from {ending.low} to {ending.high}, "
            f"but the {loss} loss takes unbounded logits. Remove the {ending.function}."
        )
    return faults


def _about_samples(ending: Ending | None, data: TrainingSet, is_zoo: bool) -> Iterator[str]:
    low, high = -1.0, 1.0
    if not isinstance(data.target, Image):
        items = torch.cat([data.fetch([index])[0] for index in spread_indices(len(data), _ITEMS_LOOKED_AT).tolist()])
        if not items.isfinite().all():
            yield "The data holds NaN or infinity, and each update that meets one is skipped. Replace those values."
            return
        low, high = items.min().item(), items.max().item()
        is_unsigned, is_wide = low >= 0 and high > 0.5, max(-low, high) > 1 + _SLACK
        if are_pictures(items) and (is_unsigned or is_wide) and not data.target.value_ranges:
            ends = (
                [0, 1 if high <= 1 + _SLACK else 255] if is_unsigned and high <= 255 else [f"{low:.3g}", f"{high:.3g}"]
            )
            found = f"The data's floats range from {low:.3g} to {high:.3g}"
            mend = "Yield PIL or uint8 images, or give the values of black and white, as in data.value_range=[{},{}]."
            if is_zoo or (ending and ending.function == "Tanh"):
                yield f"{found}, but the generator makes images from -1 to 1. {mend.format(*ends)}"
                return
            console.warn(f"{found}, but sample grids show images from -1 to 1. {mend.format(*ends)}")
    if ending is not None and (low < ending.low - _SLACK or high > ending.high + _SLACK):
        mend = "End it in Tanh" if isinstance(data.target, Image) else "Scale the data, or remove that"
        yield (
            f"The generator ends in {ending.function}, whose range is {ending.low} to {ending.high}, but the data's is "
            f"{low:.3g} to {high:.3g}. {mend}."
        )
