"""What a model of the zoo is before its nets are built."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Blueprint:
    """Each net can be built without the other."""

    generator: Callable[[], nn.Module]
    discriminator: Callable[[], nn.Module]
    initialise: Callable[[nn.Module], object] = lambda net: None  # Called on either, once it is built.
