"""Batch norm and spectral norm keep statistics that fit one set of weights. An average of weights needs its own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from gan_ddp.backend.torch_internals import BatchNorm
from gan_ddp.contracts import call
from gan_ddp.distributed.draws import private_randomness
from gan_ddp.evaluation.sampling import Probe, labels_like, spread_indices
from gan_ddp.tasks.batch import Batch
from gan_ddp.tasks.generate import Generate

_MOST_SAMPLES, _MOST_PASSES, _LARGEST_PASS = 512, 32, 32
Inputs = list[tuple[Tensor, Tensor | None]]  # The latents and labels of each pass.


def needs_calibration(net: nn.Module) -> bool:
    return any(map(_tracks_weights, net.modules()))


@torch.no_grad()
def calibrate(net: nn.Module, exercise: Callable[[nn.Module], object]) -> None:
    """Measure the statistics of a net in eval mode, while `exercise` runs it on typical inputs."""
    momenta = {layer: layer.momentum for layer in net.modules() if isinstance(layer, BatchNorm)}
    for layer in filter(_tracks_weights, net.modules()):
        layer.train()
    for layer in momenta:
        layer.reset_running_stats()
        layer.momentum = None  # A plain mean over the passes.
    try:
        with private_randomness(0, next(net.parameters()).device):
            exercise(net)
    finally:
        net.eval()
        for layer, momentum in momenta.items():
            layer.momentum = momentum


def calibrate_on(net: nn.Module, inputs: Inputs) -> None:
    """With what `TypicalInputs.inputs` gave."""
    weight = next(net.parameters())

    def exercise(G: nn.Module) -> None:
        for latents, labels in inputs:
            if labels is not None:
                labels = labels.to(weight) if labels.is_floating_point() else labels.to(weight.device)
            call(G, latents.to(weight), labels)

    calibrate(net, exercise)


@dataclass(frozen=True)
class TypicalInputs:
    """Runs a generator on typical inputs, at most `batch_size` at once."""

    probe: Probe
    conditional: bool
    batch_size: int

    def __call__(self, G: nn.Module) -> None:
        for batch in self.batches(G):
            self.probe.task.generate(G, batch)

    def batches(self, G: nn.Module) -> Iterator[Batch]:
        size, labels = min(self.batch_size, _LARGEST_PASS), self._labels if self.conditional else None
        return self.probe.batches(G, self._count, size, labels, ("calibration",))

    @property
    def is_portable(self) -> bool:
        """Whether its `inputs` let it be done without the data and the task."""
        return self.probe.task.from_noise and type(self.probe.task).generate is Generate.generate

    def inputs(self, G: nn.Module) -> Inputs:
        batches = self.batches(G)
        return [(each.latents.cpu().clone(), each.labels.cpu() if self.conditional else None) for each in batches]  # type: ignore[union-attr]

    @property
    def _count(self) -> int:
        """Whole passes where there are enough samples, as batch norm may refuse a single one."""
        size = min(self.batch_size, _LARGEST_PASS)
        count = self.probe.count(min(_MOST_SAMPLES, _MOST_PASSES * size))
        return count - count % size or count

    @cached_property
    def _labels(self) -> Tensor:
        data, count = self.probe.data, self._count
        some = spread_indices(len(data), count).split(_LARGEST_PASS)
        labels = labels_like(torch.cat([data.fetch(indices.tolist())[1] for indices in some]), count)
        return labels[torch.randperm(count, generator=torch.Generator().manual_seed(0))]


def _tracks_weights(layer: nn.Module) -> bool:
    """Batch norm, and spectral norm in either of torch's forms."""
    return isinstance(layer, BatchNorm | parametrize.ParametrizationList) or hasattr(layer, "weight_u")
