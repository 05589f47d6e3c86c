"""From a plan of where each of our tensors lies in a foreign net, to a stored model."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gan_ddp.models.ops.layers import tapered_widths
from gan_ddp.storage.description import Description, StoredModel
from gan_ddp.storage.importers.nets import ForeignNet, Unusable, reason_of

LARGEST_SIDE = 4096
_TAPERS = (32, 64, 128, 256, 512, 1024, 2048, 4096, 16, 8, 4, 2, 1)


@dataclass
class Plan:
    net: ForeignNet
    args: dict[str, Any]  # For `get_model`.
    places: dict[str, str]  # The foreign names of our tensors, or of the modules that hold them.
    computed: dict[str, Tensor | float] = field(default_factory=dict)  # The tensors that are not plain copies.

    def state_for(self, ours: nn.Module) -> dict[str, Tensor]:
        state = {name: self._tensor(name, like.shape) for name, like in ours.state_dict().items()}
        for name, constant in ours.named_buffers():
            if name not in state and not torch.allclose(self._tensor(name, constant.shape), constant, atol=1e-5):
                raise Unusable(f"'{self._place(name)}' is not the published design's filter.")
        self.net.expect_all_used()
        return {name: tensor.contiguous() for name, tensor in state.items()}  # Only now do views take up room.

    def _tensor(self, name: str, shape: torch.Size) -> Tensor:
        found = self.computed[name] if name in self.computed else self.net[self._place(name)]
        if not isinstance(found, Tensor):
            return torch.tensor(float(found)).expand(shape)
        if [size for size in found.shape if size != 1] != [size for size in shape if size != 1]:
            raise Unusable(
                f"'{self._place(name)}' has the shape {list(found.shape)}, and the rest of the net needs {list(shape)}."
            )
        return found.reshape(shape)

    def _place(self, name: str) -> str:
        owner = name
        while owner and owner not in self.places:
            owner = owner.rpartition(".")[0]
        return self.places.get(owner, "") + name.removeprefix(owner)


def convert(
    name: str,
    shape: tuple[int, int, int],
    generator: Plan,
    discriminator: Callable[[], Plan] | None,
    augment_probability: Any = None,
) -> StoredModel:
    """`shape` is the images' side and channels, and the number of classes. G is of use even if D is not."""
    side, channels, classes = shape
    description = Description(
        name=name,
        args=generator.args,
        resolution=checked_side(side),
        channels=channels,
        class_names=[str(label) for label in range(classes)],
        item_shape=(channels, side, side),
        is_images=channels in (1, 3),
        fit="crop",
        step=0,
        numpy_seeds=True,
    )
    g_state, d_state, problem = generator.state_for(_outline(description, "generator")), None, None
    try:
        if discriminator:
            plan = discriminator()
            whole = description.model_copy(update={"args": description.args | plan.args})
            d_state, description = plan.state_for(_outline(whole, "discriminator")), whole
    except Exception as error:
        problem = reason_of(error)
    return StoredModel(description, g_state, d_state, problem, _probability(augment_probability))


def checked_side(side: int) -> int:
    if not 16 <= side <= LARGEST_SIDE or side.bit_count() != 1:
        raise Unusable(f"its images have a side of {side:.6g}. Powers of two from 16 to {LARGEST_SIDE} are read.")
    return side


def width_arguments(
    widths: list[int], width: int | None = None, rule: Callable[[int, int], list[int]] | None = None
) -> dict[str, Any]:
    """`width` and `taper_from` if some such pair gives `widths`, as those also suit other sizes. Else the list too."""
    width, side = width or widths[0], 2 << len(widths)
    for taper_from in _TAPERS:
        if widths == (rule(width, taper_from) if rule else tapered_widths(side, width, taper_from)):
            return {"width": width, "taper_from": taper_from}
    return {"width": width, "taper_from": _TAPERS[0], "widths": widths}


def _outline(description: Description, role: str) -> nn.Module:
    with torch.device("meta"):
        return description.build(trust_code=False, role=role)


def _probability(value: Any) -> float | None:
    is_number = isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
    return min(max(float(value), 0.0), 1.0) if is_number and math.isfinite(value) else None
