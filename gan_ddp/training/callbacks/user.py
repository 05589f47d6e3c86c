"""A user's callbacks, and the run as they see it."""

import io
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat

import torch
from torch import nn

from gan_ddp import console
from gan_ddp.contracts import Stateful
from gan_ddp.errors import UserError, suggest
from gan_ddp.training.callbacks.media import as_picture, as_sound
from gan_ddp.training.loop import Loop

HOOKS = ("on_start", "on_step", "on_evaluation", "on_end")


class Run:
    def __init__(self, loop: Loop) -> None:
        self._loop, self.path, self.nets = loop, loop.path, loop.trainer.nets
        self.generator, self.discriminator = self.nets["generator"], self.nets["discriminator"]
        self.rank, self.world_size = loop.group.rank, loop.group.size
        self.device, self.dtype = loop.trainer.precision.device, loop.trainer.precision.dtype

    @property
    def step(self) -> int:
        return self._loop.step

    @property
    def finished(self) -> bool:
        return self._loop.finished

    @property
    def averaged_generator(self) -> nn.Module:
        return self._loop.trainer.ema.calibrated()

    @property
    def metrics(self) -> dict[str, float]:
        """The latest value of everything measured so far. They are the same on all ranks."""
        return self._loop.metrics.latest

    def log(self, name: str, value: SupportsFloat) -> None:
        """Add a number to this step's metrics. Where several ranks log a name, their mean is taken."""
        try:
            number = float(value.detach() if isinstance(value, torch.Tensor) else value)
        except (TypeError, ValueError, RuntimeError):
            raise UserError(f"log takes one number, and {name!r} is none. There are log_image and log_sound.") from None
        self._loop.metrics.logged[_name(name)] = number

    def log_image(self, name: str, image: Any) -> None:
        """Show a PIL image, C x H x W or a batch of those in TensorBoard. Floats run from -1 to 1, as G's do."""
        self._loop.metrics.media.setdefault((self.step, _name(name)), as_picture(image))

    def log_sound(self, name: str, samples: Any, rate: int) -> None:
        """Play one channel of floats from -1 to 1 in TensorBoard, and save it in `samples/`."""
        self._loop.metrics.media.setdefault((self.step, _name(name)), as_sound(samples, rate))

    def stop(self) -> None:
        """Make all ranks save and return after this step. One rank's call is enough."""
        self._loop.stop()


class UserCallbacks:
    """All of them as one callback of the loop. Their states are stored by class name."""

    def __init__(self, callbacks: Any) -> None:
        self.callbacks = _checked(callbacks)
        self._by_name: dict[str, Stateful] = {}
        seen: Counter[str] = Counter()
        for callback in (each for each in self.callbacks if isinstance(each, Stateful)):
            seen[name := type(callback).__name__] += 1
            self._by_name[f"{name} {seen[name]}"] = callback
        self.state_dict(complain=_refuse)

    def on_start(self, loop: Loop) -> None:
        self._run = Run(loop)
        for method in self._methods("on_start", loop):
            method(self._run)

    def on_step(self, loop: Loop) -> None:
        self._notify("on_step", loop)

    def on_evaluation(self, loop: Loop) -> None:
        self._notify("on_evaluation", loop)

    def on_end(self, loop: Loop) -> None:
        self._notify("on_end", loop)

    def state_dict(self, complain: Callable[[str], None] = console.warn) -> dict[str, Any]:
        """A state that would make the whole checkpoint unreadable is left out."""
        states = {}
        for name, callback in self._by_name.items():
            state = callback.state_dict()
            try:
                torch.save(state, file := io.BytesIO())
                states[name] = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)
            except (pickle.PickleError, TypeError, AttributeError):
                complain(
                    f"The state of the callback {type(callback).__name__} cannot be saved. "
                    "Make it of tensors, Python numbers, strings, lists and dicts."
                )
        return states

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._by_name.keys() & state.keys():
            self._by_name[name].load_state_dict(state[name])

    def _notify(self, hook: str, loop: Loop) -> None:
        for method in self._methods(hook, loop):
            with loop.saving_before_failure():
                method(self._run)

    def _methods(self, hook: str, loop: Loop) -> Sequence[Callable[[Run], object]]:
        if self.callbacks:  # One may sample on one rank alone, so all ranks gather a sharded average first.
            loop.trainer.ema.gather()
        return [method for callback in self.callbacks if (method := getattr(callback, hook, None))]


def _checked(callbacks: Any) -> list[Any]:
    """A misspelt hook would never be called."""
    callbacks = list(callbacks) if isinstance(callbacks, list | tuple) else [] if callbacks is None else [callbacks]
    for callback in callbacks:
        if isinstance(callback, type):
            raise UserError(f"The callback {callback.__name__} is a class. Pass an instance: {callback.__name__}().")
        if not any(callable(getattr(callback, hook, None)) for hook in HOOKS):
            typed = next((name for name in dir(callback) if name.startswith("on_")), "")
            raise UserError(f"The callback {type(callback).__name__} has no method to call. {suggest(typed, HOOKS)}")
    return callbacks


def _name(name: Any) -> str:
    if not isinstance(name, str) or name == "step":
        raise UserError(f"A callback cannot log under the name {name!r}. Give another string.")
    return name


def _refuse(message: str) -> None:
    raise UserError(message)
