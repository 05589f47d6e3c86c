"""The state dicts in a published file, out of the wrappers and prefixes that its trainer put around them."""

from collections.abc import Mapping

from torch import Tensor, nn

from gan_ddp.storage.importers.nets import Unusable

State = dict[str, Tensor]
# Each may be a key or a prefix. The averaged weights are the better ones, so they come first.
GENERATOR = ("params_ema", "params-ema", "generator_ema", "ema_model", "params", "generator", "netG")
DISCRIMINATOR = ("params", "discriminator", "netD")
_OF_EITHER = ("model_state_dict", "state_dict", "module", "_orig_mod")
_KEYS_ONLY = ("model", "net")  # As prefixes, they belong to some nets' own names.
_MOST_LEVELS = 6


def state_in(contents: object, names: tuple[str, ...] = GENERATOR) -> State:
    """Empty if there is none."""
    for _ in range(_MOST_LEVELS):
        if not isinstance(contents, Mapping):
            return {}
        entries = {key: value for key, value in contents.items() if isinstance(key, str)}
        inner = (_under(entries, name) for name in (*names, *_OF_EITHER, *_KEYS_ONLY))
        only = next(iter(entries.values())) if len(entries) == 1 else None
        if not isinstance(contents := next(filter(None, inner), only), Mapping):
            break
    return {key: value for key, value in entries.items() if isinstance(value, Tensor)}


def _under(entries: dict[str, object], name: str) -> object:
    if isinstance(entries.get(name), Mapping):
        return entries[name]
    prefix = f"{name}."
    return name not in _KEYS_ONLY and {key[len(prefix) :]: entries[key] for key in entries if key.startswith(prefix)}


def outputs_and_inputs(state: State, layer: str) -> tuple[int, int]:
    weight = state.get(f"{layer}.weight")
    if weight is None or weight.ndim != 4 or not weight.numel():
        raise Unusable(f"'{layer}.weight' is missing or is no convolution's.")
    return weight.shape[0], weight.shape[1]


def fitted(state: State, outline: nn.Module | State) -> State:
    """`state`, once it is clear that it has just the tensors of that net."""
    expected = outline.state_dict() if isinstance(outline, nn.Module) else outline
    for key in sorted(expected.keys() | state.keys()):
        if key not in state or key not in expected or state[key].shape != expected[key].shape:
            raise Unusable(f"'{key}' is {'missing' if key not in state else 'not as in the published net'}.")
    return {key: state[key].to(each.dtype) for key, each in expected.items()}
