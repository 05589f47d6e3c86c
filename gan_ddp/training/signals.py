"""Requests to stop, from Ctrl-C, a closed terminal, a scheduler or a launcher."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from gan_ddp import console
from gan_ddp.distributed.world import STOP_SIGNALS


class StopRequest:
    def __init__(self) -> None:
        self.by_interrupt = False
        self._received_at: float | None = None

    def received(self) -> bool:
        return self._received_at is not None

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Note signals, so that the loop can finish its step and save."""
        allowed = threading.current_thread() is threading.main_thread()
        ours = [number for number in STOP_SIGNALS if allowed and _is_ours(number)]
        previous = {number: signal.signal(number, self._note) for number in ours}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._received_at is None:
            self._received_at, self.by_interrupt = time.monotonic(), number == signal.SIGINT
            with suppress(RuntimeError):  # The signal came in the middle of another message.
                console.say(f"{signal.Signals(number).name}: saving as soon as the step in hand is done.")
        # A second Ctrl-C means "now". One within a second is the launcher passing on the first.
        elif number == signal.SIGINT and time.monotonic() - self._received_at > 1:
            raise KeyboardInterrupt


def _is_ours(number: int) -> bool:
    """The rarer signals are left to whoever has given them another meaning, as `nohup` does."""
    return signal.Signals(number).name in ("SIGTERM", "SIGINT", "SIGUSR1") or signal.getsignal(number) == signal.SIG_DFL
