"""The callback that says how long the run will take, and whether it is waiting for its data."""

import math

from gan_ddp import console
from gan_ddp.config.schema import Config, sides, spelled
from gan_ddp.training.loop import Loop

_STEPS_TIMED, _SECONDS_TIMED = 16, 10  # Whichever comes first. 16 steps hold the recipes' lazy regularisers.
_SECONDS_WATCHED, _MOST_WAITING = 2, 0.25
_DAY, _NIGHT = 24 * 3600, 8 * 3600
_SIDE_FOR_A_CPU = 64


class Pace:
    def __init__(self, config: Config) -> None:
        self._config, self._seconds, self._has_spoken = config, list[float](), False
        self._steps, self._training, self._waited = 0, 0.0, 0.0  # Since the last look at the wait.

    def on_step(self, loop: Loop) -> None:
        self._watch_the_data(loop)
        if self._has_spoken or loop.finished:
            return
        self._seconds.append(loop.step_seconds)
        timed = self._seconds[1:]  # The first step warms up.
        if len(timed) >= _STEPS_TIMED or sum(timed) >= _SECONDS_TIMED or (timed and loop.is_out_of_time):
            self._has_spoken, pace = True, sum(timed) / len(timed)
            left = pace * (self._config.train.steps - loop.trainer.strategy.progress(loop.step))
            console.say(
                f"At {pace:.2g} s a step, the rest of the run will take about {in_words(left)}, without scoring."
            )
            if left > _DAY and loop.group.device.type == "cpu":
                console.warn(f"That is long for a CPU. {self._advice(pace)}")

    def _watch_the_data(self, loop: Loop) -> None:
        """It speaks once."""
        self._steps, self._training = self._steps + 1, self._training + loop.step_seconds
        waited = loop.trainer.feed.waited - self._waited
        if self._steps < _STEPS_TIMED or self._training + waited < _SECONDS_WATCHED:
            return
        self._steps, self._waited, share, self._training = (
            0,
            self._waited + waited,
            waited / (self._training + waited),
            0.0,
        )
        if share > _MOST_WAITING:
            self._waited = math.inf
            causes = (
                "data.cache=false" if not self._config.data.cache else "a slow disk or data set, or task.degradation"
            )
            console.warn(
                f"The run is waiting for its data {share:.0%} of the time. The usual cause is {causes}. "
                "More CPU cores for each rank help, and so does a local disk for data.cache_dir."
            )

    def _advice(self, pace: float) -> str:
        """A step's time falls at least as the side does."""
        size = full = sides(self._config.data.resolution)
        while min(size) >= 2 * _SIDE_FOR_A_CPU and not any(side % 2 for side in size):
            size = size[0] // 2, size[1] // 2
        steps = min(int(float(f"{_NIGHT / (pace * size[0] / full[0]):.0e}")) or 1, self._config.train.steps)
        smaller = f"data.resolution={spelled(size)} " if size != full else ""
        model = self._config.model
        width = model.of("generator").args.get("width")
        narrower = f"{model.key_of('generator')}.args.width={width // 2}" if isinstance(width, int) else ""
        return (
            f"For a result overnight, start a new run with {smaller}train.steps={steps}"
            f"{f'; {narrower} is faster still' if narrower else ''}. "
            "Or set train.max_minutes, after which a launch scores, saves and ends, and the next goes on."
        )


def in_words(seconds: float) -> str:
    units = [(_DAY, "days"), (3600, "hours"), (60, "minutes")]
    length, unit = next(((length, unit) for length, unit in units if seconds >= 2 * length), (1, "seconds"))
    return f"{seconds / length:,.0f} {unit}"
