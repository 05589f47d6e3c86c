"""What people watch: logged statistics, sample grids, evaluation, and warnings about training's health."""

import math
import time
from typing import Any

import torch
from torch import Tensor, nn

from gan_ddp import console
from gan_ddp.data import to_float
from gan_ddp.distributed.draws import Draws
from gan_ddp.errors import UserError, suggest
from gan_ddp.evaluation.evaluator import Evaluator, higher_is_better
from gan_ddp.evaluation.health import DominanceWatch, collapse_warning
from gan_ddp.evaluation.sampling import private_randomness, spread_indices
from gan_ddp.runs.journal import Journal
from gan_ddp.runs.pictures import make_grid
from gan_ddp.strategies.base import Strategy
from gan_ddp.training.build import Parts
from gan_ddp.training.trainer import Trainer

_GRID_SIDE, _MOST_GRID_CLASSES, _GRID_BATCH = 8, 16, 16
_STEPS_BEFORE_COLLAPSE_CHECKS = 500  # Every young generator makes much the same blur.
_ALWAYS_LOGGED = {"grad_norm/d", "grad_norm/g", "lr/d", "lr/g", "images_per_second", "skipped_updates"}


class BestScore:
    """The best value of one metric so far, and whether it is time to give up on a better one."""

    def __init__(self, metric: str, patience: int | None) -> None:
        self.metric, self._patience = metric, patience
        self.value, self.step, self._evaluations_since = math.nan, 0, 0

    def observe(self, value: float, step: int, regular: bool) -> None:
        sign = 1 if higher_is_better(self.metric) else -1
        self._evaluations_since += regular
        if math.isfinite(value) and not sign * value <= sign * self.value:
            self.value, self.step, self._evaluations_since = value, step, 0

    @property
    def out_of_patience(self) -> bool:
        return self._patience is not None and self._evaluations_since >= self._patience

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self.metric, "value": self.value, "step": self.step, "since": self._evaluations_since}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["metric"] == self.metric:
            self.value, self.step, self._evaluations_since = state["value"], state["step"], state["since"]


def choose_metrics(parts: Parts, strategy: Strategy, evaluator: Evaluator | None) -> BestScore:
    """Check the metrics that the best checkpoint, early stopping and a plateau schedule follow."""
    config, plateau = parts.config, parts.schedule.plateau
    evaluated = {f"eval/{name}" for name in evaluator.metric_names} if evaluator else set()

    def find(name: str, known: set[str], key: str) -> str:
        if not (found := known & {name, f"eval/{name}"}):
            raise UserError(f"'{key}' is '{name}', which this run does not measure. {suggest(name, known)}")
        return found.pop()

    if evaluator is None and config.eval.patience:
        raise UserError("eval.patience needs evaluation, and eval.every=0 turns it off.")
    best = find(config.eval.metric or evaluator.default_metric, evaluated, "eval.metric") if evaluator else ""
    if plateau:
        logged = parts.findings.statistic_names | _ALWAYS_LOGGED | strategy.statistic_names | set(strategy.counters)
        plateau.follow(find(plateau.metric or best or "loss/g", evaluated | logged, "schedule.metric"))
    return BestScore(best, config.eval.patience)


class Monitor:
    """Called on all ranks. Only the leader has a `journal`, and only it draws."""

    def __init__(
        self,
        parts: Parts,
        trainer: Trainer,
        evaluator: Evaluator | None,
        best: BestScore,
        journal: Journal | None,
        bar: console.Task,
    ) -> None:
        self._parts, self._config, self._trainer, self._group = parts, parts.config, trainer, trainer.strategy.group
        self._evaluator, self._best, self._journal, self._bar = evaluator, best, journal, bar
        self._dominance = DominanceWatch()
        self._timed_step, self._timed_at = trainer.step, time.perf_counter()
        if parts.data.is_images:
            self._group.on_leader(lambda: self._leader.add_reals(self._real_grid()))

    def after_step(self, step: int, last: bool) -> None:
        log, evaluate = step % self._config.log.every == 0, _is_due(step, self._config.eval.every)
        logged = self._training_metrics(step) if log or last else {}
        scores = self._evaluate(step) if evaluate or last else {}
        last = last or self._best.out_of_patience
        if last and not logged:
            logged = self._training_metrics(step)
        # What is measured only because the run ends steers nothing, so that an extended run equals a longer one.
        if log:
            self._trainer.statistics.clear()
        if plateau := self._parts.schedule.plateau:
            plateau.observe((logged if log else {}) | (scores if evaluate else {}))
        if logged or scores:
            self._group.on_leader(lambda: self._record(step, logged, scores))
        if step % self._config.log.sample_every == 0 or last:
            self._group.on_leader(lambda: self._inspect_samples(step))
        self._bar.advance(note=_summary(logged) if logged else None)

    @property
    def _leader(self) -> Journal:
        assert self._journal is not None
        return self._journal

    def _training_metrics(self, step: int) -> dict[str, float]:
        self._trainer.guard.check(step)
        means = self._trainer.statistics.means(self._group)
        now = time.perf_counter()
        rate = (step - self._timed_step) * self._config.train.batch_size / (now - self._timed_at)
        self._timed_step, self._timed_at = step, now
        rates = {f"lr/{role[0]}": options["lr"] for role, options in self._trainer.strategy.options.items()}
        if self._group.device.type == "cuda":
            means["peak_gpu_bytes"] = max(self._group.gather(torch.cuda.max_memory_allocated()))
        return means | rates | self._trainer.strategy.counters | {"images_per_second": self._group.share(rate)}

    def _evaluate(self, step: int) -> dict[str, float]:
        if self._evaluator is None:
            return {}
        ema = self._trainer.ema
        self._group.on_leader(ema.calibrate)
        self._group.broadcast_(ema.net.buffers())
        scores = {f"eval/{name}": value for name, value in self._evaluator.evaluate(ema.net).items()}
        self._best.observe(scores[self._best.metric], step, regular=_is_due(step, self._config.eval.every))
        return scores

    def _record(self, step: int, logged: dict[str, float], scores: dict[str, float]) -> None:
        protocol = self._evaluator.protocol(self._config.eval.samples) if self._evaluator and scores else None
        self._leader.add_metrics(logged | scores, step, protocol)
        if scores:
            console.say(f"Step {step}: {self._best.metric} is {scores[self._best.metric]:.4g}.")
        if "loss/d" in logged:
            self._warn(self._dominance.update(logged), step)

    def _inspect_samples(self, step: int) -> None:
        parts, ema = self._parts, self._trainer.ema
        ema.calibrate()
        if parts.data.is_images:
            self._leader.add_samples(self._sample_grid(ema.net), step)
        if step >= _STEPS_BEFORE_COLLAPSE_CHECKS:
            self._warn(collapse_warning(ema.net, parts.data, parts.num_classes, self._group.device), step)

    def _warn(self, message: str | None, step: int) -> None:
        if message is not None:
            console.warn(f"Step {step}: {message}")
            self._leader.add_text("warnings", message, step)

    @torch.no_grad()
    def _sample_grid(self, generator: nn.Module) -> Tensor:
        """The same latents each time. With labels, each column is a class."""
        classes, device = min(self._parts.num_classes, _MOST_GRID_CLASSES), self._group.device
        columns = classes * math.ceil(_GRID_SIDE / classes) if classes else _GRID_SIDE
        count = columns * _GRID_SIDE
        draws = Draws((self._config.run.seed, "grid"), count, device=device, dtype=self._parts.precision.dtype)
        latents = draws.normal(getattr(generator, "latent_dim"))  # noqa: B009
        labels = torch.arange(count, device=device) % classes if classes else None
        pieces = [slice(start, start + _GRID_BATCH) for start in range(0, count, _GRID_BATCH)]
        with private_randomness(0, device):
            images = [generator(latents[rows], None if labels is None else labels[rows]) for rows in pieces]
        return make_grid(torch.cat(images), columns)

    def _real_grid(self) -> Tensor:
        data = self._parts.data
        return make_grid(to_float(data.fetch(spread_indices(len(data), _GRID_SIDE**2).tolist())[0]))


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _summary(metrics: dict[str, float]) -> str:
    losses = [f"{name} {metrics[name]:.3f}" for name in ("loss/d", "loss/g") if name in metrics]
    return "  ".join([f"{metrics['images_per_second']:,.0f} images/s", *losses])
