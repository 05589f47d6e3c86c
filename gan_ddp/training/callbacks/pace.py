"""The callback that says, after the first steps, how long the run will take."""

from gan_ddp import console
from gan_ddp.config.schema import Config, sides, spelled
from gan_ddp.training.loop import Loop

_STEPS_TIMED, _SECONDS_TIMED = 16, 10  # Whichever comes first. 16 steps hold the recipes' lazy regularisers.
_DAY, _NIGHT = 24 * 3600, 8 * 3600
_SIDE_FOR_A_CPU = 64


class Pace:
    def __init__(self, config: Config) -> None:
        self._config, self._seconds, self._has_spoken = config, list[float](), False

    def on_step(self, loop: Loop) -> None:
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
