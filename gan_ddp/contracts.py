"""What the trainer asks of a user's parts. Nothing has to inherit from these; having the members is enough."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from inspect import Parameter
from types import MethodType
from typing import Any, Literal, Protocol, runtime_checkable

from torch import Tensor

from gan_ddp.distributed.group import Group

Side = Literal["real", "fake"]


class Generator(Protocol):
    """G, under the task `generate`. A net without classes may leave out `labels`."""

    latent_dim: int

    def __call__(self, z: Tensor, labels: Tensor | None) -> Tensor: ...


class Styled(Protocol):
    """A G with a style space, in which path length is measured and `project` searches."""

    def styles(self, z: Tensor, labels: Tensor | None) -> Tensor: ...

    def synthesize(self, w: Tensor) -> Tensor: ...

    def __call__(self, z: Tensor, labels: Tensor | None, return_styles: bool) -> tuple[Tensor, Tensor]: ...


@runtime_checkable
class Truncatable(Protocol):
    """A G with its own way to trade variety for typical samples. `psi=1` is the plain sample."""

    def truncated(self, z: Tensor, labels: Tensor | None, psi: float) -> Tensor: ...


class Observing(Protocol):
    """A G with running means over the global batch. D's update passes `observe`, and they move after the step."""

    observes_batches: bool

    def __call__(self, z: Tensor, labels: Tensor | None, observe: bool) -> Tensor: ...

    def update_means(self, images: int, sum_over_ranks: Callable[[Tensor], object]) -> None: ...


class Autoencoder(Protocol):
    """G, under the task `autoencode`, if it takes `with_terms`. Any other G is called as `G(images)`.

    Either gives a dict with any of "kl", "commitment" and "indices". One with `codes` is given no noise. With
    "last_input" in the dict, the optional `last_weight_gradient` takes the place of autograd's.
    """

    def __call__(self, images: Tensor, noise: Tensor | None, with_terms: bool) -> tuple[Tensor, dict[str, Tensor]]: ...

    def code_shape(self, height: int, width: int) -> tuple[int, ...]: ...

    def last_weight_gradient(self, last_input: Tensor, image_gradient: Tensor) -> Tensor: ...


class Discriminator(Protocol):
    """D gives logits with a batch axis, `(logits, features)`, a dict with those keys, or a list of such heads.

    If it sets `takes_parts`, it gets real and fake in one batch, with `parts=2`, and keeps their statistics apart.
    With `needs_parts` too, the trainer's other calls have `parts=1`.
    """

    takes_parts: bool

    def __call__(self, x: Tensor, labels: Tensor | None, parts: int = 1) -> Any: ...


class Guessing(Protocol):
    """A D that, asked to `guess`, gives a dict whose "guesses" hold each image's "latent" and small "thumbnail"."""

    makes_guesses: bool

    def __call__(self, x: Tensor, labels: Tensor | None, guess: bool) -> Mapping[str, Any]: ...


class Tapped(Protocol):
    """A D with a frozen net inside. Before D joins, G learns from the Fréchet distance in that net's feature maps."""

    has_taps: bool

    def taps(self, x: Tensor, side: int) -> list[Tensor]:
        """Each is N x C x H x W. Smaller images may be enlarged, up to `side`."""


@runtime_checkable
class AdversarialLoss(Protocol):
    """Maps one head's logits to a mean.

    `generator` is given None for `real`, which saves a pass through D, unless the loss sets `generator_needs_reals`.
    If it sets `needs_batch_mean`, both methods also get `mean`, which averages the batch axis over all ranks.
    """

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor: ...

    def generator(self, real: Tensor | None, fake: Tensor) -> Tensor: ...


class Regularizer(Protocol):
    """An `nn.Module` that maps a `Scene` to a mean penalty. Both attributes are optional."""

    role: Literal[
        "generator", "discriminator"
    ]  # The net that it trains, along with any weights of its own. By default, D.
    input_gradients: tuple[Side, ...]  # Those that it will ask the scene for.

    def __call__(self, scene: Any) -> Tensor: ...


class Advancing(Protocol):
    """A module in a task, loss, regulariser or augmentation whose buffers move between steps."""

    def advance(self, group: Group, step: int, burn_in: float) -> dict[str, Tensor]:
        """Called on all ranks after each step. Returns scalars to log."""


class SplitDependent(Protocol):
    """A module that may compute something else when the batch is split. The start-up lines name what it returns."""

    def split_dependence(self, batch_size: int, micro_sizes: Collection[int]) -> str | None: ...


@runtime_checkable
class Stateful(Protocol):
    """What goes into checkpoints. The state is made of tensors, numbers, strings, lists and dicts."""

    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Callback(Protocol):
    """Any object with some of these methods, which are given the `Run` on every rank. It may be `Stateful` too."""

    def on_start(self, run: Any) -> None:
        """Before the first step of each launch, and after a resumed run's state is back."""

    def on_step(self, run: Any) -> None:
        """After a step and its measurements, and before its checkpoint."""

    def on_evaluation(self, run: Any) -> None:
        """When new scores are in `run.metrics`."""

    def on_end(self, run: Any) -> None:
        """When the run has finished or stopped, and is saved."""


def call(net: Any, x: Tensor, labels: Tensor | None, **options: Any) -> Any:
    """`net(x, labels)`, or `net(x)` where there are no labels and `forward` can do without."""
    second = _second_parameter(getattr(net.forward, "__func__", net.forward), inspect.ismethod(net.forward))
    if labels is None and second.default is not second.empty:
        return net(x, **options)
    if second.kind is second.KEYWORD_ONLY:
        return net(x, labels=labels, **options)
    return net(x, labels, **options)


def samples_of(generator: Any, x: Tensor, labels: Tensor | None = None, **options: Any) -> Tensor:
    """As `call`, without whatever G gives beside its samples."""
    output = call(generator, x, labels, **options)
    return output[0] if isinstance(output, tuple) else output


def takes_parts(discriminator: Any) -> bool:
    return bool(getattr(discriminator, "takes_parts", False))


def needs_parts(discriminator: Any) -> bool:
    return bool(getattr(discriminator, "needs_parts", False))


def makes_guesses(discriminator: Any) -> bool:
    return bool(getattr(discriminator, "makes_guesses", False))


def has_taps(discriminator: Any) -> bool:
    return bool(getattr(discriminator, "has_taps", False))


def observes_batches(generator: Any) -> bool:
    return bool(getattr(generator, "observes_batches", False))


def returns_styles(generator: Any) -> bool:
    """A layer that happens to be called `styles` does not count."""
    arguments = inspect.getfullargspec(generator.forward) if hasattr(generator, "styles") else None
    return bool(arguments and (arguments.varkw or "return_styles" in arguments.args + arguments.kwonlyargs))


def has_style_space(generator: Any) -> bool:
    return hasattr(generator, "styles") and hasattr(generator, "synthesize")


def is_autoencoder(generator: Any) -> bool:
    if hasattr(generator, "last_weight_gradient") or callable(getattr(generator, "code_shape", None)):
        return True
    return inspect.ismethod(generator.forward) and "with_terms" in inspect.signature(generator.forward).parameters


def needs_batch_mean(loss: object) -> bool:
    return bool(getattr(loss, "needs_batch_mean", False))


def needs_reals(loss: AdversarialLoss) -> bool:
    return bool(getattr(loss, "generator_needs_reals", False))


def advances(module: object) -> bool:
    return callable(getattr(type(module), "advance", None))


def role_of(part: object) -> str:
    return getattr(part, "role", "discriminator")


def input_gradients_of(regularizer: object) -> tuple[Side, ...]:
    return tuple(getattr(regularizer, "input_gradients", ()))


@lru_cache(maxsize=256)
def _second_parameter(forward: Any, takes_self: bool) -> Parameter:
    """The one that takes the labels. Where there is none, a stand-in that needs no value."""
    try:
        first, *others = inspect.signature(MethodType(forward, object) if takes_self else forward).parameters.values()
    except ValueError:  # Scripted: there is no telling.
        return Parameter("labels", Parameter.POSITIONAL_ONLY)
    if first.kind is first.VAR_POSITIONAL:
        return first
    fitting = (each for each in others if each.kind < each.KEYWORD_ONLY or each.name == "labels")
    return next(fitting, Parameter("labels", Parameter.POSITIONAL_ONLY, default=None))
