"""What goes into a checkpoint, and when. Rank 0 writes it, behind barriers."""

from collections.abc import Mapping
from typing import Any, Protocol

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from gan_ddp.config.stored import to_plain
from gan_ddp.runs.checkpoint_writer import CheckpointWriter
from gan_ddp.strategies.tensors import stored_buffers
from gan_ddp.training.build import Parts
from gan_ddp.training.guards import check_replicas
from gan_ddp.training.monitor import BestScore
from gan_ddp.training.trainer import Trainer


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class _Buffers:
    """A module's buffers. Loading passes over those it lacks, as regularisers may come and go during a run."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def state_dict(self) -> dict[str, Tensor]:
        return stored_buffers(self._module)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._module.load_state_dict(state, strict=False)


class Checkpointer:
    """Called on all ranks. Only the leader has a `writer`."""

    def __init__(self, parts: Parts, trainer: Trainer, best: BestScore, writer: CheckpointWriter | None) -> None:
        self._parts, self._trainer, self._best, self._writer = parts, trainer, best, writer
        self._group = trainer.strategy.group
        self._saved_step = 0
        self._shared: dict[str, Stateful] = {
            "generator": parts.nets["generator"],
            "discriminator": parts.nets["discriminator"],
            "generator_ema": trainer.ema,
            "objective": _Buffers(parts.objective),
            "strategy": trainer.strategy,
            "schedule": parts.schedule,
            "feed": trainer.feed,
            "best": best,
        }
        # These differ between ranks: batch-norm statistics, and tallies that are not yet reduced.
        self._local: dict[str, Stateful] = {
            "generator": _Buffers(parts.nets["generator"]),
            "discriminator": _Buffers(parts.nets["discriminator"]),
            "objective": _Buffers(parts.objective),
            "statistics": trainer.statistics,
        }

    def restore(self, checkpoint: dict[str, Any]) -> None:
        for name, part in self._shared.items():
            part.load_state_dict(checkpoint[name])
        if len(checkpoint["ranks"]) == self._group.size:
            for name, part in self._local.items():
                part.load_state_dict(checkpoint["ranks"][self._group.rank][name])
        self._trainer.step = self._saved_step = checkpoint["step"]

    def after_step(self, step: int, last: bool) -> None:
        due, is_best = step % self._parts.config.checkpoint.every == 0, self._best.step == step
        # One skipped update is routine in fp16. After more, the weights may be the cause, and are not worth keeping.
        if (due or is_best) and not last and (skipped := self._trainer.guard.check(step)) <= 1:
            self._save(numbered=due, prune=not skipped)

    def finish(self) -> None:
        """Save the step at which the run ended, and wait until all is on disk."""
        if self._trainer.step > self._saved_step:
            self._save(numbered=True, prune=not self._trainer.guard.check(self._trainer.step))
        self._group.on_leader(lambda: self._writer.wait() if self._writer else None)

    def _save(self, numbered: bool, prune: bool) -> None:
        group, step = self._group, self._trainer.step
        check_replicas({str(role): net for role, net in self._parts.nets.items()}, group)
        group.on_leader(self._trainer.ema.calibrate)
        state: dict[str, Any] = {name: part.state_dict() for name, part in self._shared.items()}
        state["ranks"] = group.gather(_snapshot({name: part.state_dict() for name, part in self._local.items()}))

        def hand_over() -> None:
            assert self._writer is not None
            whole = {"step": step, "config": to_plain(self._parts.config), "data": describe_data(self._parts), **state}
            self._writer.submit(_snapshot(whole), step, numbered, best=self._best.step == step, prune=prune)

        group.barrier()
        group.on_leader(hand_over)  # All wait here until the leader has its own copy.
        if numbered:
            self._saved_step = step


def describe_data(parts: Parts) -> dict[str, Any]:
    data = parts.data
    return {
        "class_names": list(data.class_names),
        "item_shape": list(data.item_shape),
        "is_images": data.is_images,
        "fingerprint": data.fingerprint,
    }


def _snapshot(state: Any) -> Any:
    return apply_to_collection(state, Tensor, lambda tensor: tensor.detach().to("cpu", copy=True).contiguous())
