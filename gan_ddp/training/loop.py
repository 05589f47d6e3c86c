"""The outer loop: a step, then the callbacks, and an agreement among the ranks on whether to go on."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from gan_ddp.errors import TrainingError
from gan_ddp.evaluation.sharing import Interrupted
from gan_ddp.training.metrics import Metrics
from gan_ddp.training.trainer import Trainer

_SLOW_STEP_SECONDS = 20  # torchrun kills its ranks 30 s after it has asked them to stop.


class Loop:
    """`signalled` says whether this rank has been asked to stop. The `deadline` is by `time.monotonic`."""

    def __init__(
        self, trainer: Trainer, path: Path, signalled: Callable[[], bool] = bool, deadline: float = math.inf
    ) -> None:
        self.trainer, self.path, self.group, self.metrics = trainer, path, trainer.strategy.group, Metrics()
        self.signalled, self._deadline = signalled, deadline
        self.is_stopping = False  # The ranks have agreed that this step is the launch's last.
        self.is_interrupted = False  # By a signal, so saving must not wait for anything else.
        self.ends_early = False
        self.is_out_of_time = False  # This step is the last that fits in train.max_minutes.
        self.is_slow = False  # A launcher would not wait for the end of such a step.
        self.is_unscored = False  # The step is trained, but neither evaluated nor shown to the other callbacks.
        self.step_seconds = 0.0  # What the latest step took on this rank, without its callbacks.
        self._wants_to_stop = self._has_one_step_left = False
        self._failure: Exception | None = None
        self._callbacks: Sequence[Any] = ()
        self._checkpointer: Any = None

    @property
    def step(self) -> int:
        return self.trainer.step

    @property
    def is_adversarial(self) -> bool:
        """Whether both G and D learnt in this step."""
        return self.trainer.schedule.stage(self.step) == "adversarial"

    @property
    def at_last_step(self) -> bool:
        """Of this launch, unless something stops it."""
        return self.trainer.finished or self.ends_early or self.is_out_of_time

    @property
    def finished(self) -> bool:
        return (self.trainer.finished or self.ends_early) and not self.is_unscored

    def stop(self) -> None:
        self._wants_to_stop = True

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
        if self.group.any(self.signalled()):
            self.is_interrupted = self.is_stopping = True
        return is_done

    def yield_to_stop(self) -> None:
        if self.signalled():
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

    def _steps(self) -> Iterator[int]:
        if self.is_unscored:  # The launch before ended in this step's evaluation.
            self.trainer.set_options(self.step - 1)
            yield self.step
        began = time.monotonic()
        for step in self.trainer.steps():
            self.metrics.begin_step()
            self.step_seconds = time.monotonic() - began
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
            self.is_interrupted = self.group.any(self.signalled())
        return not self.is_unscored

    def _agree(self) -> None:
        own = [self._wants_to_stop, self.signalled(), self.step_seconds > _SLOW_STEP_SECONDS]
        own += [
            time.monotonic() + self.step_seconds >= self._deadline,
            bool(self.metrics.logged),
            bool(self.metrics.media),
        ]
        stops, self.is_interrupted, self.is_slow, self._has_one_step_left, logs, shows = (
            self.group.sum_(torch.tensor(own, dtype=torch.int64)).bool().tolist()
        )
        self.is_stopping = stops or self.is_interrupted or self.at_last_step
        if logs:
            self.metrics.share_logged(self.group)
        if shows:
            self.metrics.share_media(self.group)
