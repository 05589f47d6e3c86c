"""One page through a net from images to images: G sees what training showed it, and the page keeps what it had."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gan_ddp import console
from gan_ddp.config.schema import ValueRange
from gan_ddp.data.fields import Image
from gan_ddp.data.fields.framing import Framing
from gan_ddp.data.images.levels import covering, cut_out_in_units, has_alpha, off_white, resized, with_channels
from gan_ddp.data.images.pages import read_pages
from gan_ddp.data.images.samples import DeepImage, Range, in_units, usual_alpha
from gan_ddp.data.images.scale import Scale, kind_of, stated
from gan_ddp.data.limits import UnusableFile, read_file
from gan_ddp.errors import UserError
from gan_ddp.models.tiling import TiledNet

_KEY = "--value-range"
_OF_PHOTOS = {f"uint{bits}": (0.0, 2.0**bits - 1) for bits in range(8, 17)}
_DARKEST_FLOAT_PHOTO = 0.01


@dataclass(frozen=True)
class Retoucher:
    """A net that `restores` gives the same picture back, so the file's greyness, alpha and profile fit its result."""

    net: TiledNet
    given: Image
    made: Image
    restores: bool
    paths: Sequence[Path] = ()  # All inputs.
    value_range: ValueRange | None = None

    def __call__(self, page: DeepImage, name: str = "") -> DeepImage:
        if self.given.bands not in (0, page.channels) or page.samples.ndim > 3:
            raise UnusableFile(
                f"it has the shape {page.samples.shape}, and the model takes {self.given.shape[0]} bands"
            )
        page = page if self.restores or self.given.bands else page.as_picture()
        scale = self._scale if self._scale.knows(page) else self._scale_of_all
        clip = bool(self.value_range) or (self.given.clips and page.kind in map(kind_of, self.given.value_ranges))
        keeps_units = self._keeps_units(page)
        dtype, ranges = (page.samples.dtype, scale.of(page)) if keeps_units else self.made.units(page.kind)
        clip_result = clip if keeps_units else self.made.clips or not self.made.bands
        dtype = dtype.newbyteorder("=")
        is_usual = not keeps_units or page.alpha is None or page.alpha.dtype != dtype
        opaque = usual_alpha(dtype) if is_usual else page.alpha_range(ranges)

        def finish(levels: np.ndarray, is_cut_out: bool) -> np.ndarray:
            if is_cut_out:
                return cut_out_in_units(levels, ranges, opaque, dtype)
            return in_units(levels.clip(0, 255) if clip_result else levels, ranges, dtype)

        if self.restores:
            values, is_cut_out = self._restored(page, page.in_levels(scale.of(page), clip), finish, name)
        else:
            levels = Framing(bands=self.given.bands).decode(scale(page, clip)).values
            values, is_cut_out = self._translated(levels, finish, name)
        result = DeepImage(values[..., :-1], values[..., -1]) if is_cut_out else DeepImage(values)
        if self.restores and keeps_units:
            _put_back_what_is_hidden(result, page, self.net.scale)
            result = replace(result, no_data=page.no_data)
        return replace(result, info=self._info(page, keeps_units))

    def _restored(
        self, page: DeepImage, levels: np.ndarray, finish: Callable[..., np.ndarray], name: str
    ) -> tuple[np.ndarray, bool]:
        is_cut_out = page.alpha is not None
        net = replace(self.net, run=self._restore_cut_out if is_cut_out else self._restore)
        return net(levels, partial(finish, is_cut_out=is_cut_out), name), is_cut_out

    def _restore(self, colours: Tensor, alpha: Tensor | None = None) -> Tensor:
        """Channels that are not those of the net go through it one by one, in grey. Any `alpha` follows them."""
        wanted = self.given.shape[0] - self.given.has_alpha
        if colours.shape[1] != wanted:
            results = [self._restore(each.expand(-1, wanted, -1, -1), alpha) for each in colours.split(1, dim=1)]
            return torch.cat([*(each[:, :wanted].mean(1, keepdim=True) for each in results), results[0][:, wanted:]], 1)
        if not self.given.has_alpha:
            return self.net.run(colours)
        result = self.net.run(torch.cat([colours, torch.ones_like(colours[:, :1]) if alpha is None else alpha], 1))
        return result[:, :-1] if alpha is None else result

    def _restore_cut_out(self, tile: Tensor) -> Tensor:
        """A net without alpha sees the picture on white and on black. Where the two differ, the page shows through."""
        colours, alpha = tile[:, :-1], tile[:, -1:]
        on_white, on_black = (torch.lerp(torch.full_like(colours, page), colours, (alpha + 1) / 2) for page in (1, -1))
        if self.given.has_alpha:
            return self._restore(on_white, alpha)
        on_white, on_black = self._restore(on_white), self._restore(on_black)
        # The net may move an edge of the alpha by a pixel, and make no new one.
        lowest, highest = (
            F.interpolate(sign * F.max_pool2d(sign * alpha, 3, 1, 1), on_white.shape[2:]) for sign in (-1, 1)
        )
        alpha = (1 - (on_white - on_black).mean(1, keepdim=True)).clamp(lowest, highest)
        return torch.cat([(on_white + on_black + 1 - alpha) / 2, alpha], 1)

    def _translated(self, levels: np.ndarray, finish: Callable[..., np.ndarray], name: str) -> tuple[np.ndarray, bool]:
        given, size = self.given, tuple(side * self.net.scale for side in levels.shape[:2])
        keeps_alpha = not (given.bands or self.made.bands or self.made.has_alpha or given.had_alpha)
        alpha = resized(levels[..., -1:], size) if keeps_alpha and _is_cut_out(levels) else None
        if given.resized_to:
            levels = covering(levels, given.resized_to, given.blends, inside=given.fit == "pad")
        levels = levels if given.bands else with_channels(levels, given.shape[0])
        finish = partial(finish, is_cut_out=(is_cut_out := alpha is not None or self.made.has_alpha))
        if alpha is None and not given.resized_to:
            return self.net(levels, finish, name), is_cut_out
        result = resized(self.net(levels, np.asarray, name), size, self.made.blends)
        return finish(result if alpha is None else np.dstack([result, alpha])), is_cut_out

    def _keeps_units(self, page: DeepImage) -> bool:
        """Whether the result is written as the page is, and not as the training's targets were."""
        if self.made.value_ranges != self.given.value_ranges:
            return False
        is_known = page.kind in map(kind_of, self.made.value_ranges or _OF_PHOTOS)
        return self.restores or self.made is self.given or (is_known and self.made.bands == self.given.bands)

    def _info(self, page: DeepImage, keeps_units: bool) -> dict[str, object]:
        dpi = page.info.get("dpi") or ()  # Pillow gives 1 for a TIFF that has none.
        info = page.info | {"dpi": [float(each) * self.net.scale for each in dpi if min(dpi) > 1]}
        info |= {} if keeps_units else {"axes": getattr(self.made, "axes", None)}
        return info if self.restores else info | {"icc_profile": None}

    @cached_property
    def _known_ranges(self) -> dict[str, Range]:
        """A photo uses the whole range of its type, however dark it is."""
        trained = dict(self.given.value_ranges)
        return {kind: ends for kind, ends in _OF_PHOTOS.items() if kind not in map(kind_of, trained)} | trained

    @cached_property
    def _scale(self) -> Scale:
        return Scale(self.value_range or self._known_ranges, _KEY, self.given.bands)

    @cached_property
    def _scale_of_all(self) -> Scale:
        """For a type that has no usual range, the inputs get one scale, as a data set would."""
        scales: dict[int, Scale] = {}
        for path in self.paths:
            with suppress(OSError, UnusableFile, UserError):  # It is named in its turn.
                for page in read_pages(read_file(path), getattr(self.given, "axes", None)):
                    if not self._scale.knows(page):
                        scales.setdefault(page.channels, Scale(key=_KEY, bands=page.channels)).measure(page, str(path))
        found: dict[str, Range] = {}
        for scale in scales.values():
            scale.settle()
            found |= scale.ranges
        floats = {name: ends for name, ends in found.items() if kind_of(name) == "float"}
        if floats and np.min([*floats.values()]) >= 0 and _DARKEST_FLOAT_PHOTO < np.max([*floats.values()]) <= 1:
            found = {name: ends for name, ends in found.items() if name not in floats} | {"float": (0, 1)}
        if found:
            console.say(f"{stated(found, _KEY)}.")
        return Scale(self._known_ranges | found, _KEY, self.given.bands)


def _is_cut_out(levels: np.ndarray) -> bool:
    """Else any alpha is the drawing itself, as in line art, and would erase what G makes of it."""
    if not has_alpha(levels) or not (visible := levels[..., -1] > 127).any():
        return has_alpha(levels) and bool(levels[..., -1].min() > 0)
    inner = visible[2:, 2:] & visible[:-2, 2:] & visible[2:, :-2] & visible[:-2, :-2] & visible[1:-1, 1:-1]
    is_ink = np.ptp(off_white(levels[visible][None])[0, :, :-1], axis=0).max() < 8
    return bool(3 * inner.sum() > visible.sum() and not (is_ink and levels[visible][:, :-1].min(axis=0).max() < 64))


def _put_back_what_is_hidden(result: DeepImage, page: DeepImage, scale: int) -> None:
    """Missing data and the colours of invisible pixels, of which the net saw nothing."""
    missing = ~page.is_known(page.samples)
    for row, column in product(range(scale if missing.any() or result.alpha is not None else 0), repeat=2):
        every = np.s_[row::scale, column::scale]
        hidden = missing if result.alpha is None else missing | (result.alpha[every][..., None] == 0)
        np.copyto(result.samples[every], page.samples, where=hidden)
