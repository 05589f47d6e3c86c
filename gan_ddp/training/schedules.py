"""Learning rates and other scheduled values. They depend on the step alone, and on metrics that all ranks share."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch.optim.lr_scheduler import ReduceLROnPlateau

from gan_ddp.config.registry import Registry
from gan_ddp.config.schema import (
    Count,
    Fraction,
    NonNegative,
    OptimConfig,
    PositiveCount,
    ScheduleConfig,
    TrainConfig,
)
from gan_ddp.objectives.objective import Objective
from gan_ddp.strategies.optimizers import DEFAULT_BETAS
from gan_ddp.training.phases import Stage, stage_at

# Maps the steps done since warm-up, and the steps that there are after it, to a multiple of the learning rate.
Shape = Callable[[float, int], float]
Span = Annotated[float, Field(gt=0, le=1)]  # The share of those steps that a decay takes.
Hold = Annotated[float, Field(ge=0, lt=1)]  # The share that passes before it begins.


def constant() -> Shape:
    return lambda done, total: 1.0


def linear(final_factor: Fraction = 0.0, span: Span = 1.0, hold: Hold = 0.0) -> Shape:
    return lambda done, total: (
        1 + (final_factor - 1) * min(max(done - hold * total, 0) / (span * (1 - hold) * total), 1)
    )


def cosine(final_factor: Fraction = 0.0, span: Span = 1.0) -> Shape:
    return lambda done, total: 1 + (final_factor - 1) * _ease(done / (span * total))


def stepwise(every: PositiveCount = 10_000, factor: Fraction = 0.5, at: list[PositiveCount] | None = None) -> Shape:
    return lambda done, total: factor ** (done // every if at is None else sum(done >= step for step in at))


def exponential(factor: Annotated[float, Field(gt=0, le=1)] = 0.99999) -> Shape:
    return lambda done, total: factor**done


def _ease(progress: float) -> float:
    return (1 - math.cos(math.pi * min(progress, 1))) / 2


class Plateau:
    """`ReduceLROnPlateau` as a callback, acting on a stand-in optimizer whose rate is the multiple."""

    def __init__(
        self,
        metric: str | None = None,
        mode: Literal["auto", "min", "max"] = "auto",
        factor: Annotated[float, Field(gt=0, lt=1)] = 0.5,
        patience: Count = 3,
        threshold: NonNegative = 1e-4,
        cooldown: Count = 0,
        min_factor: Fraction = 0.0,
    ) -> None:
        self.metric, self._mode, self._threshold = metric, mode, threshold
        self._stand_in = torch.optim.SGD([torch.zeros(())], lr=1.0)
        self._scheduler = ReduceLROnPlateau(
            self._stand_in, factor=factor, patience=patience, threshold_mode="abs", cooldown=cooldown, min_lr=min_factor
        )

    def __call__(self, done: float, total: int) -> float:
        return self._stand_in.param_groups[0]["lr"]

    def follow(self, metric: str, higher_is_better: bool = False) -> None:
        self.metric = metric
        rising = self._mode == "max" or (self._mode == "auto" and higher_is_better)
        self._scheduler.mode, self._scheduler.best = ("max", -math.inf) if rising else ("min", math.inf)

    def on_step(self, loop: Any) -> None:
        if loop.is_adversarial:
            self.observe(loop.metrics.due)

    def observe(self, metrics: dict[str, float]) -> None:
        if self.metric in metrics:
            # Relative to the best's size: torch's relative mode takes a flat negative loss for an improving one.
            best = self._scheduler.best
            self._scheduler.threshold = self._threshold * abs(best) if math.isfinite(best) else 0.0
            self._scheduler.step(metrics[self.metric])

    def state_dict(self) -> dict[str, Any]:
        history = {key: getattr(self._scheduler, key) for key in ("best", "num_bad_epochs", "cooldown_counter")}
        return {"multiple": self(0, 1), "followed": [self.metric, self._scheduler.mode], "history": history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stand_in.param_groups[0]["lr"] = state["multiple"]
        if state["followed"] == [self.metric, self._scheduler.mode]:
            self._scheduler.load_state_dict(state["history"])


SCHEDULES: Registry[Shape] = Registry(
    "schedule",
    {
        "constant": constant,
        "linear": linear,
        "cosine": cosine,
        "step": stepwise,
        "exponential": exponential,
        "plateau": Plateau,
    },
)


class Schedule:
    def __init__(self, config: ScheduleConfig, optim: OptimConfig, train: TrainConfig, objective: Objective) -> None:
        self._warmup, self._optim, self._train, self._objective = config.warmup_steps, optim, train, objective
        self._shape = SCHEDULES.build(config.name, config.arguments, "schedule")
        self.plateau = self._shape if isinstance(self._shape, Plateau) else None

    def burn_in(self, step: float) -> float:
        """How far the `final_*` values have taken over, from 0 to 1."""
        return _ease((step - 1) / (self._train.burn_in * self._train.steps))

    def stage(self, step: float) -> Stage:
        return stage_at(step, self._train)

    def options(self, net: str, step: float) -> dict[str, Any]:
        """An optimizer's options for a step, counted from 1."""
        optimizer = self._optim.of(net)
        if self.stage(step) != "g_alone":
            rate = optimizer.lr * self._multiple(step - self._train.pretrain_steps)
        else:
            rate = optimizer.lr if net != "generator" or self._train.pretrain_lr is None else self._train.pretrain_lr
        if optimizer.name not in ("adam", "adamw"):
            return {"lr": rate}
        beta1, beta2 = map(float, optimizer.arguments.get("betas", DEFAULT_BETAS))
        if optimizer.final_beta2 is not None:
            beta2 += (optimizer.final_beta2 - beta2) * self.burn_in(step)
        # Lazy regularisers add updates, and Adam moves equally far in each (Karras et al., arXiv:1912.04958).
        updates = self._train.d_steps if net == "discriminator" else 1
        lazy_updates = sum(1 / every for every in self._objective.regularizers_by_interval(net) if every > 1)
        share = updates / (updates + lazy_updates)
        return {"lr": rate * share, "betas": (beta1**share, beta2**share)}

    def _multiple(self, step: float) -> float:
        """The schedule begins when D joins."""
        warmup = self._warmup
        after_warmup = self._shape(
            max(step - 1 - warmup, 0), max(self._train.steps - self._train.pretrain_steps - warmup, 1)
        )
        return after_warmup * min(step / warmup, 1) if warmup else after_warmup

    def state_dict(self) -> dict[str, Any]:
        return {"plateau": self.plateau.state_dict()} if self.plateau else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.plateau and "plateau" in state:
            self.plateau.load_state_dict(state["plateau"])
