"""The callback that evaluates the averaged generator, and keeps its best score."""

import math
from collections.abc import Collection
from typing import Any

from gan_ddp.config.schema import EvalConfig
from gan_ddp.errors import UserError, suggest
from gan_ddp.evaluation.evaluator import Evaluator
from gan_ddp.training.callbacks import Run


class Scorer:
    """`task_metrics` are the names that the task adds to the evaluator's."""

    def __init__(self, config: EvalConfig, evaluator: Evaluator, task_metrics: list[str]) -> None:
        self._config, self._evaluator = config, evaluator
        self.names = {f"eval/{name}" for name in [*task_metrics, *evaluator.metric_names]}
        default = task_metrics[0] if task_metrics else evaluator.default_metric
        self.metric = find_metric(config.metric or default, self.names, "eval.metric")
        own = [f"eval/{name}" for name in task_metrics if not name.startswith("baseline_")]
        self.headline = list(dict.fromkeys([self.metric, *own]))
        self.protocol = evaluator.protocol(evaluator.sample_count)
        self.best_value, self.best_step, self._evaluations_since = math.nan, 0, 0

    @property
    def out_of_patience(self) -> bool:
        return self._config.patience is not None and self._evaluations_since >= self._config.patience

    def on_step(self, run: Run) -> None:
        if not ((due := run.step % self._config.every == 0) or run.finished):
            return
        ema = run.trainer.ema
        run.group.on_leader(ema.calibrate)
        run.group.broadcast_(ema.net.buffers())
        run.report({f"eval/{name}": value for name, value in self._evaluator.evaluate(ema.net).items()}, due)

        value, sign = run.measured[self.metric], 1 if self._evaluator.higher_is_better(self.metric) else -1
        self._evaluations_since += due and not run.trainer.schedule.is_pretraining(run.step)  # D gets its turn.
        if math.isfinite(value) and not sign * value <= sign * self.best_value:
            self.best_value, self.best_step, self._evaluations_since = value, run.step, 0
        run.ends_early = self.out_of_patience
        run.notify("on_evaluation")

    def state_dict(self) -> dict[str, Any]:
        best = {"value": self.best_value, "step": self.best_step}
        return {"metric": self.metric, **best, "since": self._evaluations_since}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["metric"] == self.metric:
            self.best_value, self.best_step, self._evaluations_since = state["value"], state["step"], state["since"]


def find_metric(name: str, known: Collection[str], key: str) -> str:
    if not (found := {name, f"eval/{name}"}.intersection(known)):
        raise UserError(f"'{key}' is '{name}', which this run does not measure. {suggest(name, known)}")
    return found.pop()
