"""What keeps a bad gradient, or a rank that has drifted, from spoiling a run."""

import zlib
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from gan_ddp import console
from gan_ddp.backend.torch_internals import copy_each_
from gan_ddp.distributed.group import Group
from gan_ddp.errors import TrainingError
from gan_ddp.objectives.objective import Objective
from gan_ddp.strategies.tensors import flat_like, is_sharded, local_part, stored_buffers

_Slot = tuple[nn.Module, str]


class _Copies:
    """Buffers of one type. They are copied into vectors, so that a few calls do for any number of them."""

    def __init__(self, slots: list[_Slot]) -> None:
        self._slots = slots
        (self._before, self._views_before), (self._after, self._views_after) = (flat_like(self._live()) for _ in "ba")

    def take(self) -> None:
        copy_each_(self._views_before, self._live())

    def put_back_unless(self, applied: Tensor) -> None:
        copy_each_(self._views_after, live := self._live())
        torch.where(applied, self._after, self._before, out=self._after)
        copy_each_(live, self._views_after)

    def _live(self) -> list[Tensor]:
        # Looked up afresh, as a layer may rebind its buffer. `.data` leaves a graph that G's update needs intact.
        return [getattr(owner, name).data for owner, name in self._slots]


class SkipGuard:
    """Undoes what a skipped update did to buffers, and stops a run whose updates are all skipped."""

    def __init__(self, nets: Iterable[nn.Module], objective: Objective, limit: int) -> None:
        states = [*((net, stored_buffers(net)) for net in nets), (objective, objective.state())]
        by_type: dict[torch.dtype, list[_Slot]] = {}
        for module, state in states:
            for path, tensor in state.items():
                if not isinstance(tensor, nn.Parameter):
                    owner, _, name = path.rpartition(".")
                    by_type.setdefault(tensor.dtype, []).append((module.get_submodule(owner), name))
        self._copies = [_Copies(slots) for slots in by_type.values()]
        self._limit = limit
        self._skipped_in_a_row: dict[str, Tensor] = {}

    def before_update(self) -> None:
        for copies in self._copies:
            copies.take()

    def after_update(self, phase: str, applied: Tensor) -> None:
        self._skipped_in_a_row[phase] = torch.where(applied, 0, self._skipped_in_a_row.get(phase, 0) + 1)
        if applied.device.type == "cpu" and applied:  # Elsewhere, looking would wait for the device.
            return
        for copies in self._copies:
            copies.put_back_unless(applied)

    def check(self, step: int) -> int:
        """How many of the latest updates were skipped. This waits for the device, so it is for between steps."""
        skipped = max((int(count) for count in self._skipped_in_a_row.values()), default=0)
        if skipped >= self._limit:
            raise TrainingError(
                f"By step {step}, gradients were not finite {skipped} times in a row, so the run stops. Its last good "
                "checkpoint is untouched. Look for NaNs in the data, or try a lower lr or train.precision=fp32."
            )
        if skipped > 1:
            console.warn(f"The last {skipped} updates up to step {step} were skipped: gradients were not finite.")
        return skipped


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def check_replicas(nets: dict[str, nn.Module], group: Group) -> None:
    """Stop unless every rank holds finite weights, and the same ones where they are not sharded."""
    weights = {f"{role}.{name}": each for role, net in nets.items() for name, each in net.named_parameters()}
    broken = [name for name, weight in weights.items() if not local_part(weight).isfinite().all()]
    checksums = {name: checksum(weight) for name, weight in weights.items() if not is_sharded(weight)}
    reports = group.gather((broken, checksums))
    for rank, (broken, checksums) in enumerate(reports):
        if broken:
            raise TrainingError(f"{broken[0]} is not finite, so no checkpoint was written. Try a lower learning rate.")
        if different := [name for name in checksums if checksums[name] != reports[0][1][name]]:
            raise TrainingError(
                f"The replicas disagree: {different[0]} differs between ranks 0 and {rank}, so no checkpoint was "
                "written. Does the model change its own weights in forward?"
            )
