"""Saving: what goes into a checkpoint, and when. Rank 0 writes it, behind barriers."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from gan_ddp import console
from gan_ddp.contracts import Stateful
from gan_ddp.errors import UserError, first_line, listing
from gan_ddp.evaluation.calibration import Inputs, TypicalInputs
from gan_ddp.storage.runs.checkpoint_file import FURTHER_NET, net_key
from gan_ddp.storage.runs.checkpoint_writer import CheckpointWriter
from gan_ddp.strategies.tensors import stored_buffers
from gan_ddp.training.callbacks.scoring import Scorer
from gan_ddp.training.ema import AveragedGenerator
from gan_ddp.training.guards import check_replicas, checksum
from gan_ddp.training.loop import Loop
from gan_ddp.training.sharded_state import gather_state


class _Tensors:
    """Loading passes over those that are missing, as regularisers may come and go during a run."""

    def __init__(self, find: Callable[[], dict[str, Tensor]]) -> None:
        self._find = find

    def state_dict(self) -> dict[str, Tensor]:
        return self._find()

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self._find().items():
            if name in state:
                if state[name].shape != tensor.shape:  # A copy would broadcast.
                    raise RuntimeError(f"{name} has another shape")
                tensor.detach().copy_(state[name])


class Checkpointer:
    """Only the leader has a `writer`. The `header` describes the run."""

    def __init__(
        self,
        loop: Loop,
        every: int,
        header: dict[str, Any],
        scorer: Scorer | None,
        callbacks: Stateful,
        writer: CheckpointWriter | None,
    ) -> None:
        self._every, self._header, self._scorer, self._writer = every, header, scorer, writer
        self._saved_step, self._saved_unscored = 0, False
        self._owes_statistics = False  # On the leader: the last checkpoint cannot be calibrated by whoever loads it.
        trainer = loop.trainer
        self._shared: dict[str, Stateful] = {
            **{net_key(name): net for name, net in trainer.nets.items()},
            "generator_ema": trainer.ema,
            "objective": _Tensors(trainer.objective.state),
            "strategy": trainer.strategy,
            "schedule": trainer.schedule,
            "feed": trainer.feed,
            "metrics": loop.metrics,
            **({"best": scorer} if scorer else {}),
        }
        # These differ between ranks: batch-norm statistics, and tallies that are not yet reduced.
        self._local: dict[str, Stateful] = {
            **{net_key(name): _Tensors(partial(stored_buffers, net)) for name, net in trainer.strategy.nets.items()},
            "objective": _Tensors(trainer.objective.state),
            "statistics": trainer.statistics,
            "callbacks": callbacks,
        }

    def restore(self, loop: Loop, checkpoint: dict[str, Any]) -> None:
        same_ranks = len(checkpoint["ranks"]) == loop.group.size
        own = (
            checkpoint["ranks"][loop.group.rank]
            if same_ranks
            else {"callbacks": checkpoint["ranks"][0].get("callbacks")}
        )
        for parts, states in [(self._shared, checkpoint), (self._local, own)]:
            for name, part in parts.items():
                try:
                    if states.get(name) is not None:
                        part.load_state_dict(states[name])
                except RuntimeError as error:
                    cause = _differences(states[name], part.state_dict()) or first_line(error)
                    raise UserError(
                        f"The {name.removeprefix(FURTHER_NET)} saved in {loop.path} does not fit this launch's: "
                        f"{cause}. Go back to the code and settings that began the run, or choose another "
                        "run.dir; run.init_from can start it from the weights that still fit."
                    ) from error
        loop.trainer.step = self._saved_step = checkpoint["step"]
        loop.is_unscored = self._saved_unscored = "unscored" in checkpoint
        if loop.is_unscored:
            loop.metrics.measured, loop.metrics.due = checkpoint["unscored"]

    def save_if_due(self, loop: Loop) -> None:
        """Called after each step, and also before an evaluation, which the checkpoint then leaves to be done."""
        if self._is_saved(loop):
            return
        is_model = loop.step % self._every == 0 or loop.at_last_step or self._is_best(loop.step)
        due = loop.step % self._every == 0 or loop.step == self._saved_step or loop.at_last_step or loop.is_slow
        # One skipped update is routine in fp16. After more, the weights may be the cause, and are not worth keeping.
        if (due or is_model) and (skipped := loop.trainer.guard.check(loop.step)) <= 1:
            self._save(loop, numbered=due, prune=not skipped, calibrated=is_model)
            if loop.is_unscored:  # An evaluation can run out of memory at once.
                self._wait(loop)
        if self._writer and self._writer.has_failed:
            loop.stop()

    def save_last(self, loop: Loop) -> None:
        """Save the step at which the launch ends, and wait until all is on disk."""
        if not self._is_saved(loop):
            if not loop.at_last_step:
                console.say(f"Saving step {loop.step}...")
            self._save(loop, numbered=True, prune=not loop.trainer.guard.check(loop.step), calibrated=True)
        self._wait(loop)
        if loop.group.share(self._owes_statistics):  # The training state is safe by now.
            with loop.saving_before_failure():
                loop.trainer.ema.gather()
                loop.group.on_leader(loop.trainer.ema.calibrate)
                self._save(loop, numbered=True, prune=False, calibrated=False)
            self._wait(loop)

    def _is_saved(self, loop: Loop) -> bool:
        return (loop.step, loop.is_unscored) == (self._saved_step, self._saved_unscored)

    def _wait(self, loop: Loop) -> None:
        loop.group.on_leader(lambda: self._writer.wait() if self._writer else None)

    def _is_best(self, step: int) -> bool:
        return self._scorer is not None and self._scorer.best_step == step

    def _save(self, loop: Loop, numbered: bool, prune: bool, calibrated: bool) -> None:
        """Calibrating the average can take minutes, so neither a signal nor a coming evaluation waits for it."""
        group, step, ema = loop.group, loop.step, loop.trainer.ema
        check_replicas(loop.trainer.nets, group)
        ema.gather()
        with loop.saving_before_failure():  # This reads data, which may be why the run stops.
            if calibrated and not loop.is_unscored:
                loop.with_average(ema.calibrate)
        state: dict[str, Any] = {name: part.state_dict() for name, part in self._shared.items()}
        if sharded := loop.trainer.strategy.shards_weights:
            self._wait(loop)  # One buffer on the disk at a time.
            state = gather_state(state, group, loop.path / "checkpoints")
        own: dict[str, Any] = {name: part.state_dict() for name, part in self._local.items()}
        # What equals the leader's is in the shared state already, and a pool of images is large.
        checksums = {name: checksum(tensor) for name, tensor in own["objective"].items()}
        leaders = group.share(checksums)
        own["objective"] = {name: each for name, each in own["objective"].items() if checksums[name] != leaders[name]}
        state["ranks"] = group.gather(_snapshot(own))
        if loop.is_unscored:
            state["unscored"] = [loop.metrics.measured, loop.metrics.due]

        def hand_over() -> None:
            assert self._writer is not None
            whole = {"step": step, **self._header, **(state if sharded else _snapshot(state))}
            if not ema.is_calibrated:
                whole["calibration"] = _calibration_inputs(ema)
            self._owes_statistics = whole.get("calibration") == []
            self._writer.submit(whole, step, numbered, best=self._is_best(step), prune=prune)

        group.barrier()
        group.on_leader(hand_over)  # All wait here until the leader has its own copy.
        if numbered:
            self._saved_step, self._saved_unscored = step, loop.is_unscored


def _calibration_inputs(ema: AveragedGenerator) -> Inputs:
    """Those with which a loader can calibrate the average. There are none if that takes the data, or data is lost."""
    with suppress(Exception):  # Nothing may keep the training state from the disk.
        if isinstance(ema.exercise, TypicalInputs) and ema.exercise.is_portable:
            return ema.exercise.inputs(ema.net)
    return []


def _differences(*states: Mapping[str, Any]) -> str:
    """Between the shapes of the tensors in a saved state and in the present one."""
    saved, now = ({name: str(list(t.shape)) for name, t in state.items() if torch.is_tensor(t)} for state in states)
    pairs = {name: (saved.get(name, "absent"), now.get(name, "absent")) for name in saved | now}
    changes = [f"{name} was {old} and is now {new}" for name, (old, new) in pairs.items() if old != new]
    return listing(changes) if changes else ""


def _snapshot(state: Any) -> Any:
    return apply_to_collection(state, Tensor, lambda tensor: tensor.detach().to("cpu", copy=True).contiguous())
