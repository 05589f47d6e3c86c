"""The run as callbacks see it. Logging, scoring, previews and saving are callbacks like a user's."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import fmean
from typing import Any, SupportsFloat

import torch
from torch import nn

from gan_ddp.errors import TrainingError, UserError, suggest
from gan_ddp.evaluation.sharing import Interrupted
from gan_ddp.objectives.wrapped import unwrap
from gan_ddp.training.trainer import Trainer

HOOKS = ("on_start", "on_step", "on_evaluation", "on_end")
_OF_THIS_LAUNCH = ("images_per_second", "peak_gpu_bytes")
_SLOW_STEP_SECONDS = 20  # torchrun kills its ranks 30 s after it has asked them to stop.


class Run:
    """`signalled` says whether this rank has been asked to stop."""

    def __init__(self, trainer: Trainer, path: Path, signalled: Callable[[], bool] = bool) -> None:
        self.trainer, self.path, self.group = trainer, path, trainer.strategy.group
        self.rank, self.world_size = self.group.rank, self.group.size
        self.device, self.dtype = trainer.precision.device, trainer.precision.dtype
        self.generator = unwrap(trainer.strategy.nets["generator"])
        self.discriminator = unwrap(trainer.strategy.nets["discriminator"])
        self.is_stopping = False  # The ranks have agreed that this step is the launch's last.
        self.is_interrupted = False  # By a signal, so saving must not wait for anything else.
        self.ends_early = False
        self.is_out_of_time = False  # This step is the last that fits in train.max_minutes.
        self.is_slow = False  # A launcher would not wait for the end of such a step.
        self.step_seconds = 0.0  # What the latest step took on this rank, without its callbacks.
        self.deadline = math.inf  # By `time.monotonic`.
        self.is_unscored = False  # The step is trained, but neither evaluated nor shown to the other callbacks.
        self.measured: dict[str, float] = {}  # At this step.
        self.due: dict[str, float] = {}  # Those that an interval called for, and not only the run's end.
        self._earlier: dict[str, float] = {}
        self._logged: dict[str, float] = {}
        self._wants_to_stop, self._has_one_step_left, self._signalled = False, False, signalled
        self._failure: Exception | None = None
        self._callbacks: Sequence[Any] = ()
        self._checkpointer: Any = None

    @property
    def step(self) -> int:
        return self.trainer.step

    @property
    def averaged_generator(self) -> nn.Module:
        return self.trainer.ema.calibrated()

    @property
    def metrics(self) -> dict[str, float]:
        """The latest value of everything measured so far. They are the same on all ranks."""
        return self._earlier | self.measured

    @property
    def at_last_step(self) -> bool:
        """Of this launch, unless something stops it."""
        return self.trainer.finished or self.ends_early or self.is_out_of_time

    @property
    def finished(self) -> bool:
        return (self.trainer.finished or self.ends_early) and not self.is_unscored

    def log(self, name: str, value: SupportsFloat) -> None:
        """Add a number to this step's metrics. Where several ranks log a name, their mean is taken."""
        if not isinstance(name, str) or name == "step":
            raise UserError(f"A callback cannot log under the name {name!r}. Give another string.")
        self._logged[name] = float(value.detach() if isinstance(value, torch.Tensor) else value)

    def stop(self) -> None:
        """Make all ranks save and return after this step. One rank's call is enough."""
        self._wants_to_stop = True

    def report(self, metrics: dict[str, float], due: bool) -> None:
        """What is measured only because the run ends steers nothing, so that an extended run equals a longer one."""
        self.measured |= metrics
        if due:
            self.due |= metrics
            self._earlier |= metrics

    def proceed(
        self, measurers: Sequence[Any], watchers: Sequence[Any], recorders: Sequence[Any], checkpointer: Any = None
    ) -> None:
        """Train to the end or to a stop. The ranks agree on what `watchers` ask for, and `recorders` then act on it."""
        self._callbacks, self._checkpointer = [*measurers, *watchers, *recorders], checkpointer
        for callback in self._callbacks:
            if hasattr(callback, "on_start"):
                callback.on_start(self)
        try:
            for _ in () if self.is_interrupted else self._steps():
                if not self._measure(measurers):
                    break
                self.notify("on_step", watchers)
                self._agree()
                self.notify("on_step", recorders)
                if not self.is_stopping:
                    self.save_if_due()
                if self.is_stopping:
                    break
            if checkpointer:
                checkpointer.save_last(self)
        except RuntimeError as error:
            if self._failure is None or isinstance(error, TrainingError):
                raise
            raise self._failure from None  # The ranks lost each other while they stopped, and this is why.
        self.notify("on_end", watchers)
        self._agree()
        self.notify("on_end", recorders)

    def notify(self, hook: str, callbacks: Sequence[Any] | None = None) -> None:
        for callback in self._callbacks if callbacks is None else callbacks:
            if method := getattr(callback, hook, None):
                with self.saving_before_failure():
                    method(self)

    def save_if_due(self) -> None:
        if self._checkpointer:
            self._checkpointer.save_if_due(self)

    def with_average(self, work: Callable[[], None]) -> bool:
        """All ranks call this, and the leader works with the averaged generator. False if a signal cut that short."""

        def attempt() -> bool:
            with ExitStack() as hooks, suppress(Interrupted):
                for module in self.trainer.ema.net.modules():
                    if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                        hooks.enter_context(module.register_forward_pre_hook(lambda *_: self.yield_to_stop()))
                work()
                return True
            return False

        self.trainer.ema.gather()
        is_done = not self.is_interrupted and self.group.on_leader(attempt)
        if self.group.any(self._signalled()):
            self.is_interrupted = self.is_stopping = True
        return is_done

    def yield_to_stop(self) -> None:
        if self._signalled():
            raise Interrupted

    @contextmanager
    def saving_before_failure(self) -> Iterator[None]:
        """Between steps the nets are sound whatever fails, so an error stops the run and waits for `raise_failure`."""
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error
            self.stop()

    def raise_failure(self) -> None:
        def raise_own() -> None:
            if self._failure:
                raise self._failure

        self.group.together(raise_own)

    def state_dict(self) -> dict[str, float]:
        return {name: value for name, value in self._earlier.items() if name not in _OF_THIS_LAUNCH}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._earlier = dict(state)

    def _steps(self) -> Iterator[int]:
        if self.is_unscored:  # The launch before ended in this step's evaluation.
            self.trainer.set_options(self.step - 1)
            yield self.step
        began = time.monotonic()
        for step in self.trainer.steps():
            self.measured, self.due, self.step_seconds = {}, {}, time.monotonic() - began
            self.is_out_of_time = self._has_one_step_left
            yield step
            began = time.monotonic()

    def _measure(self, measurers: Sequence[Any]) -> bool:
        """They work together, so a stop or a failure cuts them short on all ranks. The next launch does it again."""
        self.is_unscored = True
        with self.saving_before_failure(), suppress(Interrupted):
            for measurer in filter(None, measurers):
                measurer.on_step(self)
            self.is_unscored = False
        if self.is_unscored:
            self.is_interrupted = self.group.any(self._signalled())
        return not self.is_unscored

    def _agree(self) -> None:
        own = [self._wants_to_stop, self._signalled(), self.step_seconds > _SLOW_STEP_SECONDS]
        own += [time.monotonic() + self.step_seconds >= self.deadline, bool(self._logged)]
        stops, self.is_interrupted, self.is_slow, self._has_one_step_left, logs = (
            self.group.sum_(torch.tensor(own, dtype=torch.int64)).bool().tolist()
        )
        self.is_stopping = stops or self.is_interrupted or self.at_last_step
        if logs:
            values = defaultdict(list)
            for logged in self.group.gather(self._logged):
                for name, value in logged.items():
                    values[name].append(value)
            self._logged = {}
            self.report({name: fmean(each) for name, each in values.items()}, due=True)


class _WholeAverage:
    def on_start(self, run: Run) -> None:
        run.trainer.ema.gather()

    on_step = on_end = on_start


def with_whole_average(callbacks: Sequence[Any]) -> list[Any]:
    """A user's callback may sample on one rank alone, so all ranks gather a sharded average before it."""
    return [_WholeAverage(), *callbacks] if callbacks else []


def check_callbacks(callbacks: Any) -> list[Any]:
    """A misspelt hook would never be called."""
    callbacks = list(callbacks) if isinstance(callbacks, list | tuple) else [] if callbacks is None else [callbacks]
    for callback in callbacks:
        if isinstance(callback, type):
            raise UserError(f"The callback {callback.__name__} is a class. Pass an instance: {callback.__name__}().")
        if not any(callable(getattr(callback, hook, None)) for hook in HOOKS):
            typed = next((name for name in dir(callback) if name.startswith("on_")), "")
            raise UserError(f"The callback {type(callback).__name__} has no method to call. {suggest(typed, HOOKS)}")
    return callbacks
