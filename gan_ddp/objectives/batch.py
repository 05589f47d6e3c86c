"""What an operation is given, and what it gives back."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

from gan_ddp.distributed.draws import Draws

Role = Literal["generator", "discriminator"]


@dataclass
class Batch:
    """One micro-batch. Each fake is made with the label of the real sample beside it."""

    reals: Tensor
    latents: Tensor
    labels: Tensor | None = None
    draws: Draws = field(default=None)  # type: ignore[assignment]
    burn_in: float = 1.0  # From 0 to 1 as scheduled values go from first to final.
    keep_fakes: bool = False  # Asks D's operation to leave G's output, with its graph, in `fakes`.
    fakes: Tensor | None = None

    def __post_init__(self) -> None:
        if self.draws is None:
            self.draws = Draws.from_global_generator(len(self.reals), self.reals.device, self.reals.dtype)


class Result(NamedTuple):
    loss: Tensor
    statistics: dict[str, Tensor]  # Detached scalars.
