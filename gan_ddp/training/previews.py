"""The callback that draws sample grids, and looks for collapse and for copies of the data."""

import math

import torch
from torch import Tensor, nn

from gan_ddp.data import to_net_input
from gan_ddp.distributed.draws import private_randomness
from gan_ddp.evaluation.health import collapse_warning
from gan_ddp.evaluation.memorisation import MOST_PHOTOS, NearestPhotos
from gan_ddp.evaluation.sampling import Probe, spread_indices
from gan_ddp.runs.journal import Journal
from gan_ddp.runs.pictures import are_pictures, make_grid, side_by_side
from gan_ddp.training.callbacks import Run
from gan_ddp.training.reporting import warn

_GRID_SIDE, _MOST_GRID_CLASSES, _GRID_BATCH, _PAIRS_SHOWN = 8, 16, 16, 16
_STEPS_BEFORE_COLLAPSE_CHECKS = 500  # Every young generator makes much the same blur.


class Previewer:
    """Only the leader has a `journal`, and only it draws."""

    def __init__(self, every: int, probe: Probe, num_classes: int, seed: int, journal: Journal | None) -> None:
        self._every, self._probe, self._num_classes = every, probe, num_classes
        self._seed, self._journal = seed, journal
        may_copy = probe.task.from_noise and probe.data.is_images and len(probe.data) <= MOST_PHOTOS
        self._nearest = NearestPhotos(probe.data) if may_copy else None

    def on_start(self, run: Run) -> None:
        run.group.together(lambda: self._show_reals(self._journal) if self._journal else None)

    def on_step(self, run: Run) -> None:
        if run.step % self._every == 0 or run.finished:
            run.trainer.ema.gather()
            run.group.together(lambda: self._inspect(self._journal, run) if self._journal else None)

    def _show_reals(self, journal: Journal) -> None:
        items, _ = self._probe.data.fetch(spread_indices(len(self._probe.data), _GRID_SIDE**2).tolist())
        if are_pictures(items):
            journal.add_reals(make_grid(to_net_input(items, items.device, torch.float32)))

    def _inspect(self, journal: Journal, run: Run) -> None:
        probe, generator, step = self._probe, run.averaged_generator, run.step
        if (drawn := self._draw(generator)) is not None:
            pictures, columns = drawn
            journal.add_samples(make_grid(pictures, columns), step)
            if self._nearest is not None and pictures.shape[1:] == probe.data.item_shape:
                samples, photos, warning = self._nearest.compare(pictures)
                pairs = side_by_side([samples[:_PAIRS_SHOWN], photos[:_PAIRS_SHOWN]])
                journal.add_nearest(make_grid(pairs, _GRID_SIDE), step)
                warn(journal, warning, step)
        if probe.task.from_noise and step >= _STEPS_BEFORE_COLLAPSE_CHECKS:
            warn(journal, collapse_warning(generator, probe.data, self._num_classes, probe.device, probe.task), step)

    @torch.no_grad()
    def _draw(self, generator: nn.Module) -> tuple[Tensor, int] | None:
        """The grid's pictures and its columns, from the same inputs each time. With labels, a column is a class."""
        probe, classes = self._probe, min(self._num_classes, _MOST_GRID_CLASSES)
        columns = classes * math.ceil(_GRID_SIDE / classes) if classes else _GRID_SIDE
        count = probe.count(columns * _GRID_SIDE if probe.task.from_noise else 2 * _GRID_SIDE)
        labels = torch.arange(count) % classes if classes else None
        pieces = []
        with private_randomness(0, probe.device):
            for batch in probe.batches(generator, count, _GRID_BATCH, labels, (self._seed, "grid")):
                if not (panels := [each for each in probe.task.preview(generator, batch) if are_pictures(each)]):
                    return None
                pieces.append(side_by_side(panels))
        return torch.cat(pieces), columns if len(panels) == 1 else 2 * len(panels)
