"""What keeps a bad gradient, or a rank that has drifted, from spoiling a run."""

import zlib
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from gan_ddp import console
from gan_ddp.distributed.group import Group
from gan_ddp.errors import TrainingError
from gan_ddp.objectives.scene import unwrap
from gan_ddp.strategies.tensors import stored_buffers


class SkipGuard:
    """Undoes what a skipped update did to buffers, and stops a run whose updates are all skipped."""

    def __init__(self, modules: Iterable[nn.Module], limit: int) -> None:
        self._slots = [
            (unwrap(module).get_submodule(owner), name)
            for module in modules
            for owner, _, name in (path.rpartition(".") for path in stored_buffers(module))
        ]
        self._before = [buffer.clone() for buffer in self._buffers()]
        self._limit = limit
        self._skipped_in_a_row: dict[str, Tensor] = {}

    def before_update(self) -> None:
        if self._slots:
            torch._foreach_copy_(self._before, self._buffers())

    def after_update(self, phase: str, applied: Tensor) -> None:
        self._skipped_in_a_row[phase] = (self._skipped_in_a_row.get(phase, 0) + 1) * ~applied
        if applied.device.type == "cpu" and applied:  # Elsewhere, looking would wait for the device.
            return
        for buffer, before in zip(self._buffers(), self._before, strict=True):
            torch.where(applied, buffer, before, out=buffer)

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

    def _buffers(self) -> list[Tensor]:
        # Looked up afresh, as a layer may rebind its buffer. `.data` leaves a graph that G's update needs intact.
        return [getattr(owner, name).data for owner, name in self._slots]


def check_replicas(nets: dict[str, nn.Module], group: Group) -> None:
    """Stop unless every rank holds the same, finite weights."""
    weights = {f"{role}.{name}": each for role, net in nets.items() for name, each in net.named_parameters()}
    broken = [name for name, weight in weights.items() if not weight.isfinite().all()]
    checksums = {name: zlib.crc32(weight.detach().cpu().contiguous().numpy().data) for name, weight in weights.items()}
    reports = group.gather((broken, checksums))
    for rank, (broken, checksums) in enumerate(reports):
        if broken:
            raise TrainingError(f"{broken[0]} is not finite, so no checkpoint was written. Try a lower learning rate.")
        if different := [name for name in weights if checksums[name] != reports[0][1][name]]:
            raise TrainingError(
                f"The replicas disagree: {different[0]} differs between ranks 0 and {rank}, so no checkpoint was "
                "written. Does the model change its own weights in forward?"
            )
