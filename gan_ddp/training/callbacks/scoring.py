"""The callback that evaluates the averaged generator, and keeps its best score."""

import math
from collections.abc import Collection
from typing import Any

from gan_ddp.config.schema import EvalConfig
from gan_ddp.errors import UserError, suggest
from gan_ddp.evaluation.evaluator import Evaluator
from gan_ddp.evaluation.sharing import Interrupted
from gan_ddp.training.loop import Loop


class Scorer:
    """`task_metrics` are the names that the task adds to the evaluator's. `inputs` is a digest of what is scored."""

    def __init__(self, config: EvalConfig, evaluator: Evaluator, task_metrics: list[str], inputs: str) -> None:
        self._config, self.evaluator, self._inputs = config, evaluator, inputs
        self.names = {f"eval/{name}" for name in [*task_metrics, *evaluator.metric_names]}
        default = task_metrics[0] if task_metrics else evaluator.default_metric
        self.metric = find_metric(config.metric or default, self.names, "eval.metric")
        own = [f"eval/{name}" for name in task_metrics if not name.startswith("baseline_")]
        self.headline = list(dict.fromkeys([self.metric, *own]))
        self.protocol = evaluator.protocol(evaluator.sample_count)
        self.best_value, self.best_step = math.nan, 0
        # Patience follows only the scores that an interval called for, so an extended run ends where a longer one does.
        self._to_beat, self._evaluations_since = math.nan, 0

    @property
    def out_of_patience(self) -> bool:
        return self._config.patience is not None and self._evaluations_since >= self._config.patience

    def on_step(self, loop: Loop) -> None:
        if not ((due := loop.step % self._config.every == 0) or loop.at_last_step):
            return
        loop.save_if_due()
        ema = loop.trainer.ema
        if not loop.with_average(ema.calibrate):
            raise Interrupted
        loop.group.broadcast_(ema.net.buffers())
        scores = self.evaluator.evaluate(ema.net, loop.signalled)
        loop.metrics.report({f"eval/{name}": value for name, value in scores.items()}, due)

        if self._beats(value := loop.metrics.measured[self.metric], self.best_value):
            self.best_value, self.best_step = value, loop.step
        if due and self._beats(value, self._to_beat):
            self._to_beat, self._evaluations_since = value, 0
        elif due and loop.is_adversarial:
            self._evaluations_since += 1
        loop.ends_early, loop.is_unscored = self.out_of_patience, False
        loop.notify("on_evaluation")

    def state_dict(self) -> dict[str, Any]:
        best = {"value": self.best_value, "step": self.best_step}
        patience = {"to_beat": self._to_beat, "since": self._evaluations_since}
        return {"metric": self.metric, "protocol": self.protocol, "inputs": self._inputs, **best, **patience}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Scores that were measured in another way, or on other inputs, say nothing about those to come."""
        now = self.state_dict()
        if all(state.get(key, now[key]) == now[key] for key in ("metric", "protocol", "inputs")):
            self.best_value, self.best_step = state["value"], state["step"]
            self._to_beat, self._evaluations_since = state.get("to_beat", state["value"]), state["since"]

    def _beats(self, value: float, best: float) -> bool:
        sign = 1 if self.evaluator.higher_is_better(self.metric) else -1
        return math.isfinite(value) and not sign * value <= sign * best


def find_metric(name: str, known: Collection[str], key: str) -> str:
    if not (found := {name, f"eval/{name}"}.intersection(known)):
        raise UserError(f"'{key}' is '{name}', which this run does not measure. {suggest(name, known)}")
    return found.pop()
