"""Starting a new run from an old model's weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

from torch import Tensor, nn

from gan_ddp import console
from gan_ddp.config.schema import ROLES, spelled
from gan_ddp.errors import UserError
from gan_ddp.models.ops.labels import SCALING
from gan_ddp.models.soundness import require_finite
from gan_ddp.objectives.augment.augmentation import AdaptiveAugmentation
from gan_ddp.storage.description import Description
from gan_ddp.storage.loading import read_start

_NAMES_SHOWN = 8


@dataclass(frozen=True)
class _ClassAxis:
    """An axis of a tensor that has `shared` entries, and then one for each class."""

    axis: int
    shared: int


def initialise_from(
    model: str,
    nets: Mapping[str, nn.Module],
    class_names: list[str],
    trust_code: bool,
    augment: nn.Module | None = None,
) -> None:
    """Copy the weights that fit into the new nets, and report the rest. Classes and columns go by name.

    If `augment` is ADA, it goes on from the probability that the model's own had reached.
    """
    stored = read_start(model)
    if isinstance(augment, AdaptiveAugmentation) and augment.final_probability is None:
        augment.p.fill_(stored.augment_probability or augment.probability)
    old_names = stored.description.label_names
    class_axes = cache(lambda role: _find_class_axes(stored.description, role, trust_code))
    generator, olds = nets["generator"], {"generator": stored.generator, "discriminator": stored.discriminator}
    old_states = {role: state for role, state in (olds | stored.further_nets).items() if role in nets and state}

    def carry_over(role: str, net: nn.Module, old_state: dict[str, Tensor]) -> list[str]:
        def convert(name: str, old: Tensor, new: Tensor) -> Tensor | None:
            if name.endswith(SCALING):  # The new data may have another range.
                return new
            if old.shape == new.shape and old_names in ([], class_names):
                return old
            place = class_axes(role).get(name) if old_names or class_names else None
            return _move_classes(old, new, place, old_names, class_names)

        missed = _load_what_fits(net, old_state, convert)
        require_finite(net, f"the {role} in {model}")
        return missed

    missed = {"generator": carry_over("generator", generator, stored.generator)} if stored.generator else {}
    if missed and all(name in missed["generator"] for name, weight in generator.named_parameters() if weight.ndim > 1):
        description = stored.description
        raise UserError(
            f"No layer of {model} fits this generator. It was trained with model.name={description.name}, "
            f"model.args={description.args} and data.resolution={spelled(description.resolution)}: set those, "
            "or remove run.init_from."
        )
    missed |= {role: carry_over(role, nets[role], state) for role, state in old_states.items() if role not in missed}

    step = stored.description.step
    console.say(f"Starting from the weights of {model}{f', at its step {step}' if step else ''}.")
    for role, names in missed.items():
        if names:
            console.warn(f"Not loaded into the {role}, being absent or of another shape: {_some(names)}.")
    for role, old_state in old_states.items():
        if homeless := sorted(old_state.keys() - nets[role].state_dict().keys()):
            console.warn(f"Not loaded, as the new nets have no place for them: {_some(homeless)}.")
    if problem := stored.discriminator_problem:
        console.warn(f"The discriminator starts from random weights. That of {model} cannot be used: {problem}")
    elif stored.discriminator is None:
        console.warn(
            f"{model} holds no discriminator, so that starts from random weights. "
            "train.d_warmup_steps says for how long it learns alone."
        )
    if old_names and (new_classes := [name for name in class_names if name not in old_names]):
        console.warn(f"Not loaded: the class weights of {_some(new_classes)}, which {model} does not have.")


def _load_what_fits(
    net: nn.Module, old_state: dict[str, Tensor], convert: Callable[[str, Tensor, Tensor], Tensor | None]
) -> list[str]:
    """Returns the names of the tensors that keep their fresh values."""
    state, missed = net.state_dict(), []
    for name, new in state.items():
        converted = convert(name, old_state[name], new) if name in old_state else None
        if converted is None:
            missed.append(name)
        else:
            state[name] = converted
    net.load_state_dict(state)
    return missed


def _find_class_axes(description: Description, role: str, trust_code: bool) -> dict[str, _ClassAxis]:
    """Build the old net with two classes and with three, and see what grows. That works for any architecture."""
    if description.supplied or role not in ROLES:
        return {}
    two, three = (description.build(trust_code, role, classes).state_dict() for classes in (2, 3))
    return {
        name: _ClassAxis(axis, size - 2)
        for name, tensor in two.items()
        for axis, size in enumerate(() if nn.parameter.is_lazy(tensor) else tensor.shape)
        if three[name].shape[axis] == size + 1
    }


def _move_classes(
    old: Tensor, new: Tensor, place: _ClassAxis | None, old_names: list[str], new_names: list[str]
) -> Tensor | None:
    """`new`, with the shared entries and the known classes of `old`; or None if the two do not correspond."""
    if place is None:
        return old if old.shape == new.shape else None
    if old.ndim != new.ndim:
        return None
    merged = new.clone()
    source, target = old.movedim(place.axis, 0), merged.movedim(place.axis, 0)
    old_count, new_count = len(source) - place.shared, len(target) - place.shared
    if source.shape[1:] != target.shape[1:] or old_count != len(old_names) or new_count not in (0, len(new_names)):
        return None
    target[: place.shared] = source[: place.shared]
    for label, name in enumerate(new_names[:new_count]):
        if name in old_names:
            target[place.shared + label] = source[place.shared + old_names.index(name)]
    return merged


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
