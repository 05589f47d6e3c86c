"""The numbers that a run has measured, and what its callbacks have logged. They are the same on all ranks."""

from collections import defaultdict
from statistics import fmean

from torch import Tensor

from gan_ddp.data.fields.field import Sound
from gan_ddp.distributed.group import Group

_OF_THIS_LAUNCH = ("images_per_second", "peak_gpu_bytes")


class Metrics:
    def __init__(self) -> None:
        self.measured: dict[str, float] = {}  # At this step.
        self.due: dict[str, float] = {}  # Those that an interval called for, and not only the run's end.
        self.logged: dict[str, float] = {}  # By this rank's callbacks, and not yet shared.
        self.media: dict[tuple[int, str], Tensor | Sound] = {}  # By step and name, until they are written.
        self._earlier: dict[str, float] = {}

    @property
    def latest(self) -> dict[str, float]:
        return self._earlier | self.measured

    def begin_step(self) -> None:
        self.measured, self.due = {}, {}

    def report(self, metrics: dict[str, float], due: bool) -> None:
        """What is measured only because the run ends steers nothing, so that an extended run equals a longer one."""
        self.measured |= metrics
        if due:
            self.due |= metrics
            self._earlier |= metrics

    def share_logged(self, group: Group) -> None:
        values = defaultdict(list)
        for logged in group.gather(self.logged):
            for name, value in logged.items():
                values[name].append(value)
        self.logged = {}
        self.report({name: fmean(each) for name, each in values.items()}, due=True)

    def share_media(self, group: Group) -> None:
        """Of the ranks that have logged a name, only the first sends its picture or sound."""
        taken = {key for keys in group.gather([*self.media])[: group.rank] for key in keys}
        own = {key: each for key, each in self.media.items() if key not in taken}
        self.media = {key: each for media in group.gather(own) for key, each in media.items()}

    def state_dict(self) -> dict[str, float]:
        return {name: value for name, value in self._earlier.items() if name not in _OF_THIS_LAUNCH}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._earlier = dict(state)
