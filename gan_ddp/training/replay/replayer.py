"""Deciding, on all ranks together, whether updates are replayed."""

import gc
from collections.abc import Callable
from functools import partial

import torch

from gan_ddp import console
from gan_ddp.config.schema import TrainConfig
from gan_ddp.errors import UserError, first_line, is_out_of_memory
from gan_ddp.training.loop import Loop
from gan_ddp.training.phases import plan_phases
from gan_ddp.training.replay.freezing import Attributes, NotReplayable
from gan_ddp.training.replay.tracer import Tracer, parts_of
from gan_ddp.training.trainer import Trainer


class Replayer:
    """As a callback, it notices when Python changes under a trace. `all_ours` means that none is a user's."""

    def __init__(self, trainer: Trainer, config: TrainConfig, all_ours: bool) -> None:
        self._trainer, self._config, self._all_ours, self._group = trainer, config, all_ours, trainer.strategy.group
        self._on_cuda = self._group.device.type == "cuda"
        self._attributes: Attributes | None = None
        self._refusal: UserError | None = None
        self._trial: Callable[[], None] | None = None
        self.largest_error = 0.0  # Against the eager updates, on this rank.

    def start(self, watch: bool = False, trial: Callable[[], None] | None = None) -> None:
        """`watch` says that callbacks may change the parts.

        `trial` does, with no collective, what the run will do between steps. That must fit beside the graphs, whose
        memory stays reserved. Each rank calls it once the updates are replayed, and never if they run eagerly.
        """
        config, self._trial = self._config, trial
        if config.replay is True or config.compile or (config.replay == "auto" and self._on_cuda and self._all_ours):
            if reason := self._try():
                self._give_up(reason)
            elif self._group.any(watch or not self._all_ours):
                self._attributes = Attributes(parts_of(self._trainer))
        elif config.replay == "auto" and self._on_cuda:
            console.say("Updates run eagerly, as some parts are your own. train.replay=true tries to replay them.")
        if self._refusal:
            raise self._refusal
        if self._on_cuda and not (self._trainer.replayed or config.deterministic):
            console.say("The first steps are slow while cuDNN autotunes its convolutions.")

    def on_start(self, loop: Loop) -> None:
        if self._change():
            self.close()
            self.start(watch=True, trial=self._trial)

    def on_step(self, loop: Loop) -> None:
        if changed := self._change():
            self._give_up(f"{changed} changed after step {loop.step}, and a trace would freeze it")
            if self._refusal:
                loop.stop()

    def on_end(self, loop: Loop) -> None:
        if self._refusal and not loop.finished:
            raise self._refusal

    def close(self) -> None:
        """Give the graphs' memory back."""
        self._trainer.replayed, self._attributes = {}, None
        if self._on_cuda:
            gc.collect()
            torch.cuda.empty_cache()

    def _try(self) -> str | None:
        """Why updates cannot be replayed, or None once they are."""
        trainer, config = self._trainer, self._config
        if trainer.strategy.shards_weights:
            return "sharded weights come and go inside an update"
        if config.recompute:
            return "train.recompute rewinds random numbers and buffers, which a trace does not record"
        ahead = (trainer.step + 1, max(trainer.step, config.pretrain_steps) + 1, config.steps)
        stages_left = {trainer.schedule.stage(min(step, config.steps)) for step in ahead}
        phases = [
            each for each in plan_phases(trainer.nets, trainer.objective, config) if stages_left & set(each.stages)
        ]
        tracer = self._group.together(
            lambda: Tracer(trainer, phases, self._all_ours) if trainer.feed.shard.size else None
        )
        autotuning = ", while cuDNN autotunes" * (self._on_cuda and not config.deterministic)
        stages: dict[str, Callable[[Tracer], None]] = {
            f"Running each update eagerly{autotuning}": Tracer.run_eagerly,
            "Tracing the updates": Tracer.trace,
        }
        if config.compile:
            stages["Compiling them, which takes minutes unless torch's cache has them"] = Tracer.compile
        if self._on_cuda and config.replay is not False:
            stages["Capturing them as CUDA graphs"] = Tracer.capture
        reason: str | None
        for doing, stage in stages.items():
            if stage is Tracer.capture and self._group.any(bool(tracer and tracer.communicates)):
                reason = "the ranks take a mean together inside an update, which is not captured"
                if config.replay is True or not config.compile:
                    return reason
                console.say(f"Updates run compiled, without CUDA graphs: {reason}.")
                break
            with console.stage(doing):
                if reason := self._first_reason(partial(self._attempt, stage, tracer)):
                    return reason
        trainer.replayed = {update.phase.name: update for update in tracer.updates} if tracer else {}
        if reason := self._first_reason(self._run_trial):
            return reason
        error = max(self._group.gather(self.largest_error))
        console.say(f"Updates are replayed. They match eager ones {f'to {error:.0e}' if error else 'bit for bit'}.")
        return None

    def _first_reason(self, work: Callable[[], str | None]) -> str | None:
        return next(filter(None, self._group.gather(self._group.together(work))), None)

    def _run_trial(self) -> str | None:
        try:
            if self._trial:
                self._trial()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return f"beside their graphs, no memory is left for sampling and scoring ({first_line(error)})"
        return None

    def _attempt(self, stage: Callable[[Tracer], None], tracer: Tracer | None) -> str | None:
        if tracer is None:  # A server computes no gradients.
            return None
        try:
            with self._trainer.synchronising():
                stage(tracer)
            if tracer.programs:
                self.largest_error = tracer.check()
        except NotReplayable as error:
            return str(error)
        except Exception as error:  # Tracer, compiler and driver each have errors of their own.
            return f"{type(error).__name__}: {first_line(error)}"
        return None

    def _give_up(self, reason: str) -> None:
        self.close()
        if self._config.replay is True:
            self._refusal = UserError(
                f"The updates cannot be replayed: {reason}. Change that, or set train.replay=auto."
            )
        else:
            console.warn(f"Updates run eagerly{' and uncompiled' * self._config.compile}: {reason}.")

    def _change(self) -> str | None:
        if self._attributes is None or not self._group.any(bool(changed := self._attributes.first_change())):
            return None
        return next(filter(None, self._group.gather(changed)))
