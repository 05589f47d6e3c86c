"""A generator's weights for spandrel, which takes a net for whatever its keys and shapes suggest."""

from importlib.util import find_spec
from typing import NamedTuple

from torch import Tensor

from gan_ddp.config.registry import is_import_path
from gan_ddp.errors import first_line, is_out_of_memory
from gan_ddp.models.translation import spandrel_nets
from gan_ddp.storage.loading import Model


class Weights(NamedTuple):
    state: dict[str, Tensor]
    problem: str | None = None  # Why spandrel would not give this model's results.
    misleads: bool = False  # Whether it might take them for a net that it knows, all the same.


def weights_of(model: Model) -> Weights:
    """The zoo's nets know how they stand to the published ones. Any other is tried."""
    G = model.generator
    state = G.published_state() if isinstance(G, spandrel_nets.SpandrelNet) else G.state_dict()
    if model.own_task is not None:
        return Weights(state, "it is called through a task of your own", _tried(model, state).problem != _UNKNOWN)
    if isinstance(G, spandrel_nets.SpandrelNet) or (is_import_path(model.description.name) and not model.from_noise):
        return _tried(model, state)
    problem = getattr(G, "unlike_published", _UNKNOWN)
    return Weights(state, problem, problem not in (None, _UNKNOWN))


_UNKNOWN = "spandrel has no such architecture"


def _tried(model: Model, state: dict[str, Tensor]) -> Weights:
    if not find_spec("spandrel"):
        return Weights(state, "only the 'spandrel' extra can tell how a net of your own would be read", misleads=True)
    try:
        if (descriptor := spandrel_nets.read(state)) is None:
            return Weights(state, _UNKNOWN)
        if spandrel_nets.gives_the_same(model.infer, descriptor, model.input_shape[0]):
            return Weights(state)
        return Weights(state, f"spandrel would take it for {descriptor.architecture.name} and give other images", True)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return Weights(state, f"spandrel fails on it ({first_line(error)})", misleads=True)
