"""The callback that draws sample grids and writes sounds, and looks for collapse and for copies of the data."""

import math
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp.data.fields import Array
from gan_ddp.distributed.draws import private_randomness
from gan_ddp.evaluation.health import collapse_warning
from gan_ddp.evaluation.memorisation import MOST_PHOTOS, NearestPhotos
from gan_ddp.evaluation.sampling import Probe, spread_indices
from gan_ddp.storage.runs.journal import Journal
from gan_ddp.storage.runs.pictures import make_grid, side_by_side
from gan_ddp.training.callbacks.reporting import warn
from gan_ddp.training.loop import Loop

_GRID_SIDE, _MOST_GRID_CLASSES, _LARGEST_PASS, _PAIRS_SHOWN = 8, 16, 16, 16
_SOUNDS, _WIDEST_SPECTROGRAM = 6, 512
_STEPS_BEFORE_COLLAPSE_CHECKS = 500  # Every young generator makes much the same blur.


class Previewer:
    """Only the leader is given a `journal`, and only it draws. G makes at most `batch_size` samples at once."""

    def __init__(self, every: int, probe: Probe, num_classes: int, seed: int, batch_size: int) -> None:
        self._every, self._probe, self._num_classes = every, probe, num_classes
        self._seed, self._batch_size = seed, min(batch_size, _LARGEST_PASS)
        self.journal: Journal | None = None
        is_heard = not probe.task.from_noise and probe.data.target.sound(torch.zeros(1, 1)) is not None
        self._heard = spread_indices(len(probe.data), _SOUNDS).tolist() if is_heard else []

    def on_start(self, loop: Loop) -> None:
        probe, journal = self._probe, self.journal
        may_copy = probe.task.from_noise and probe.data.is_images and len(probe.data) <= MOST_PHOTOS
        self._nearest = NearestPhotos(probe.data, loop.yield_to_stop) if may_copy else None
        loop.group.together(lambda: self._show_reals(journal) if journal else None)
        if loop.step and not loop.is_unscored and loop.group.share(journal and not journal.has_samples(loop.step)):
            self.on_step(loop)  # If it was due, a stop has cut it short.

    def on_step(self, loop: Loop) -> None:
        if loop.step % self._every == 0 or loop.at_last_step:
            loop.with_average(lambda: self._inspect(self.journal, loop) if self.journal else None)

    def try_pass(self, generator: nn.Module) -> None:
        """As much as a grid takes at once."""
        self._draw(generator, most=self._batch_size)

    def _show_reals(self, journal: Journal) -> None:
        items = self._probe.data.targets(spread_indices(len(self._probe.data), _GRID_SIDE**2).tolist())
        if (pictures := self._pictures(items)) is not None:
            journal.add_reals(make_grid(pictures))
        for number, index in enumerate(self._heard):
            real = self._probe.data.target.to_net(self._probe.data.whole(index)["target"], torch.float32)
            self._play(journal, f"clip/{number}-real", real, None)

    def _play(self, journal: Journal, name: str, batch: Tensor, step: int | None) -> None:
        if sound := self._probe.data.target.sound(batch[0]):
            journal.add_sound(name, sound.samples, sound.rate, step)

    @torch.no_grad()
    def _listen(self, journal: Journal, generator: nn.Module, step: int) -> None:
        """Whole clips. The grid has the start of each: real on the left, and G's on the right."""
        probe, panels = self._probe, []
        for number, index in enumerate(self._heard):
            with private_randomness(0, probe.device):
                batch = probe.whole(generator, index, bool(self._num_classes))
                self._play(journal, f"clip/{number}", made := probe.task.infer(generator, batch), step)
            drawn = probe.data.target.pictures(torch.cat([batch.reals, made]).cpu())
            panels += [] if drawn is None else [drawn[..., :_WIDEST_SPECTROGRAM]]
        if panels:
            width = max(each.shape[3] for each in panels)
            padded = [F.pad(each, (0, width - each.shape[3]), value=-1) for each in panels]
            journal.add_samples(make_grid(torch.cat(padded), columns=2), step)

    def _pictures(self, panel: Tensor) -> Tensor | None:
        """By the field that the panel has the shape of. A task may also show pictures of its own."""
        fitting = (field for field in self._probe.data.fields.values() if field.shape == panel.shape[1:])
        return next(fitting, Array(panel.shape[1:])).pictures(panel)

    def _inspect(self, journal: Journal, loop: Loop) -> None:
        probe, generator, step = self._probe, loop.trainer.ema.calibrated(), loop.step
        if self._heard:
            self._listen(journal, generator, step)
        elif (drawn := self._draw(generator)) is not None:
            pictures, columns = drawn
            journal.add_samples(make_grid(pictures, columns), step)
            if self._nearest is not None and pictures.shape[1:] == probe.data.item_shape:
                samples, photos, warning = self._nearest.compare(pictures)
                pairs = side_by_side([samples[:_PAIRS_SHOWN], photos[:_PAIRS_SHOWN]])
                journal.add_nearest(make_grid(pairs, _GRID_SIDE), step)
                warn(journal, warning, step)
        if probe.task.from_noise and step >= _STEPS_BEFORE_COLLAPSE_CHECKS:
            collapse = collapse_warning(
                generator, probe.data, self._num_classes, probe.device, probe.task, self._batch_size
            )
            warn(journal, collapse, step)

    @torch.no_grad()
    def _draw(self, generator: nn.Module, most: int = sys.maxsize) -> tuple[Tensor, int] | None:
        """The grid's pictures and its columns, from the same inputs each time. With classes, each has a column."""
        probe, condition = self._probe, self._probe.data.condition
        classes = 0 if condition else min(self._num_classes, _MOST_GRID_CLASSES)
        columns = classes * math.ceil(_GRID_SIDE / classes) if classes else _GRID_SIDE
        count = min(probe.count(columns * _GRID_SIDE if probe.task.from_noise else 2 * _GRID_SIDE), most)
        numbers = torch.arange(count)
        labels = condition.in_turn(numbers) if condition else numbers % classes if classes else None
        pieces = []
        with private_randomness(0, probe.device):
            for batch in probe.batches(generator, count, self._batch_size, labels, (self._seed, "grid")):
                drawn = map(self._pictures, probe.task.preview(generator, batch))
                if not (panels := [each for each in drawn if each is not None]):
                    return None
                pieces.append(side_by_side(panels))
        return torch.cat(pieces), columns if len(panels) == 1 else 2 * len(panels)
