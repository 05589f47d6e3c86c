"""Training sets of sound: segments of clips, each beside its mel spectrogram."""

import hashlib
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gan_ddp.config.schema import DataConfig
from gan_ddp.data.fields import Audio, Field, Label, Mels
from gan_ddp.data.history import KEY, key_of
from gan_ddp.data.holding_out import Division
from gan_ddp.data.sound.mel import Mel, MelSpectrogram
from gan_ddp.data.sources.source import EXAMPLES
from gan_ddp.data.sources.user_data import is_user_data
from gan_ddp.data.store.origins import Request
from gan_ddp.data.store.store import Store
from gan_ddp.data.training_set import Indices, Samples, TrainingSet, stack
from gan_ddp.data.views.dividing import Aligned, Selection, Side, find_splits, open_side
from gan_ddp.data.views.matching import pair_by_stem, without_faults
from gan_ddp.errors import UserError, list_some

Peaks = tuple[float, float]  # The range of a file's peak, in dB below full scale.
_LONGEST_CLIP, _CLIP_OF_A_RECORDING = 30, 10  # Seconds.
_SPARE_FRAMES = 2  # Acoustic models differ in how they pad the ends.
_LARGEST_MEL_ERROR = 1.5  # An acoustic model's mean error is under 1, and that of log10 or other filters over 2.


class _Clip(NamedTuple):
    place: int  # Of its file.
    number: int  # In that file.
    start: int
    stop: int


class Clips(TrainingSet):
    """A long recording is many clips, so that it weighs as its length does, and a part of it can be held out.

    Without seeds, and always in a part that is `fixed`, an item is the middle of its clip.
    """

    def __init__(self, parts: Aligned, audio: Audio, mels: Mels, peaks: Peaks | None) -> None:
        self.fields = {"target": audio, "input": mels, "label": Label()}
        self._parts, self._mel, self._peaks, self._spectrogram = parts, mels.mel, peaks, MelSpectrogram(mels.mel)
        self.uses_seeds = True
        self._hold([clip for place in range(len(parts[0])) for clip in self._clips_of(place)])

    def _clips_of(self, place: int) -> list[_Clip]:
        mel, (length, *frames) = self._mel, (_length(part, place) for part in self._parts)
        length = min([length, *map(mel.samples, frames)])
        seconds = length / mel.rate
        count = round(seconds / max(_CLIP_OF_A_RECORDING, 4 * self.item_shape[1] / mel.rate))
        count = max(count, 1) if seconds > _LONGEST_CLIP else 1
        starts = [length * at // count // mel.hop * mel.hop for at in range(count)]
        return [_Clip(place, number, *ends) for number, ends in enumerate(pairwise([*starts, length]))]

    def _hold(self, clips: list[_Clip]) -> None:
        self._clips = clips
        digest = hashlib.sha256(repr((self.item_shape, self._mel, [clip.number for clip in clips])).encode())
        for part in self._parts:
            digest.update(part.column.digest(self._rows(part)))
        self.fingerprint = digest.hexdigest()[:32]

    def _rows(self, part: Selection) -> list[int]:
        return [part.rows[clip.place] for clip in self._clips]

    def __len__(self) -> int:
        return len(self._clips)

    @property
    def summary(self) -> str:
        minutes = sum(clip.stop - clip.start for clip in self._clips) / self._mel.rate / 60
        held_out = super().summary or "nothing is held out"
        mels = "Stored mels" if len(self._parts) > 1 else "Mels"
        return f"{len(self):,} clips, {minutes:,.1f} minutes; {held_out}\n         {mels} of {self._mel}"

    def content_keys(self, of_files: bool = False) -> list[np.ndarray]:
        keys = self._parts[0].column.content_keys(self._rows(self._parts[0]), of_files).tolist()
        own = (key_of(b"%d %d" % (key, clip.number)) for key, clip in zip(keys, self._clips, strict=True))
        return [np.fromiter(own, KEY)]

    def stems(self) -> list[Sequence[str]]:
        return [[self._parts[0].stems[clip.place] + f" {clip.number}" * bool(clip.number) for clip in self._clips]]

    def part(self, masks: list[np.ndarray], fixed: bool = False) -> "Clips":
        chosen = copy(self)
        chosen._hold([self._clips[at] for at in np.flatnonzero(masks[0])])
        chosen.uses_seeds, chosen.held_out, chosen.division = not fixed, None, None
        return chosen

    def files(self) -> dict[str, tuple[str, str]]:
        sides = zip(self._parts, ("", " (input)"), strict=False)
        found = ((side, part.column.files(self._rows(part))) for part, side in sides)
        return {name + side: (digest, "") for side, files in found for name, digest in files.items()}

    def samples(self, indices: Indices, seeds: Sequence[int] | None = None) -> Samples:
        chosen = np.asarray(indices, np.int64).tolist()
        item_seeds = seeds if seeds is not None and self.uses_seeds else [None] * len(chosen)
        cuts = zip(chosen, item_seeds, strict=True)
        return self._stacked([self._segment(self._clips[at], self.item_shape[1], seed) for at, seed in cuts])

    def whole(self, index: int, longest: int = 0) -> Samples:
        clip = self._clips[index]
        return self._stacked([self._segment(clip, self._mel.rounded_up(clip.stop - clip.start), None)])

    def sizes(self) -> np.ndarray:
        return np.array([(1, clip.stop - clip.start) for clip in self._clips])

    def _stacked(self, pairs: list[tuple[Tensor, Tensor]]) -> Samples:
        return {
            "target": stack([wave for wave, _ in pairs], self.item_shape),
            "input": stack([mels for _, mels in pairs], self.fields["input"].shape),
            "label": torch.zeros(len(pairs), dtype=torch.int64, device="cpu"),
        }

    def _segment(self, clip: _Clip, length: int, seed: int | None) -> tuple[Tensor, Tensor]:
        mel, are_stored = self._mel, len(self._parts) > 1
        # NumPy promises that RandomState's draws never change.
        where, level = (0.5, 0.5) if seed is None else np.random.RandomState(np.random.PCG64(seed)).random_sample(2)
        step = mel.hop if are_stored else 1
        start = clip.start + step * int(where * (max(clip.stop - clip.start - length, 0) // step + 1))
        stop = min(start + length, clip.stop)
        wave = F.pad(_read(self._parts[0], clip.place, start, stop), (0, start + length - stop))
        if are_stored:
            mels = _read(self._parts[1], clip.place, start // mel.hop, start // mel.hop + mel.frames(length))
            return wave, F.pad(mels, (0, mel.frames(length) - mels.shape[1]), value=np.log(mel.floor))
        if self._peaks:
            wave = wave * 10 ** (float(np.interp(level, (0, 1), self._peaks)) / 20)
        return wave, self._spectrogram(wave)[0]

    def require_own_mels(self) -> None:
        """Beside their sound, mels of another convention show, even where their values could be ours."""

        def error(index: int) -> float:
            whole = self.whole(index)
            return (self._spectrogram(whole["target"]) - whole["input"]).abs().mean().item()

        if (found := median(map(error, range(0, len(self), max(len(self) // EXAMPLES, 1))))) > _LARGEST_MEL_ERROR:
            raise UserError(
                f"The mels in '{self._parts[1].title}' are not those of their recordings: they are off by {found:.2g} "
                f"on average, and an acoustic model's by under 1. Set task.mel to their convention. It is {self._mel}."
            )


def _length(part: Selection, place: int) -> int:
    return cast(Store, part.column).index.shape(part.rows[place])[0]


def _read(part: Selection, place: int, start: int, stop: int) -> Tensor:
    return torch.tensor(part.column.read(part.rows[place], 0)[slice(start, stop),].T, device="cpu")


def clips(config: DataConfig, dataset: Any, mel: Mel, peaks: Peaks | None) -> TrainingSet:
    """In this process alone. Stored mels belong to their recordings' own levels, so `peaks` then do not apply."""
    _check(config, dataset, mel)
    audio = Audio((1, config.segment), rate=mel.rate, normalised=bool(peaks and not config.inputs))
    mels, skipped = Mels((mel.bands, mel.frames(config.segment)), mel=mel), list[str]()
    sides = [_side(Request.of_targets(config), config, audio)]
    sides += [_side(Request.of_inputs(config), config, mels)] if config.inputs else []

    def align(parts: Aligned) -> Aligned:
        parts = without_faults(pair_by_stem(*parts) if config.inputs else parts, skipped)  # type: ignore[arg-type]
        if config.inputs:
            _require_equal_lengths(parts[0], parts[1], mel)
        return parts

    splits = find_splits(sides, align)
    if not splits.train[0]:
        raise UserError(f"Nothing usable is left to train on. Repair or remove these:{list_some(skipped, 10)}")
    data = Clips(splits.train, audio, mels, peaks)
    if config.inputs:
        data.require_own_mels()
    notes = (note for part in splits.train for note in part.column.notes)
    data.skipped, data.notes = skipped, [*dict.fromkeys(notes), *_note_low_rates(splits.train[0], mel.rate)]
    held_out = Clips(splits.held_out, audio, mels, peaks) if splits.held_out else None
    return Division(data, config.held_out, held_out, splits.name).apply()


def _check(config: DataConfig, dataset: Any, mel: Mel) -> None:
    for key, source in {"source": config.source, "inputs": config.inputs or ""}.items():
        holds_images = source.startswith(("builtin:", "torchvision:")) or source.endswith((".npy", ".npz", ".parquet"))
        if dataset is not None or holds_images or is_user_data(source):
            raise UserError(f"This task reads sound from files. Set data.{key} to a folder or an archive of them.")
    for key in ("conditional", "condition", "side_by_side", "value_range", "input_value_range"):
        if getattr(config, key):
            raise UserError(f"data.{key} is set, but this task reads sound and has no use for it. Leave it out.")
    if config.segment != mel.rounded_up(config.segment):
        raise UserError(
            f"data.segment is {config.segment}, and must be a multiple of the hop, {mel.hop}, from {mel.fft} up. "
            f"Set it to {mel.rounded_up(config.segment)}."
        )


def _side(request: Request, config: DataConfig, field: Field) -> Side:
    """A corpus's metadata.csv holds transcripts, and the store does not depend on the segment."""
    whole = replace(field, shape=field.shape[:1])
    return open_side(replace(request, args={"labels": False, **request.args}), config, whole)


def _require_equal_lengths(sounds: Selection, mels: Selection, mel: Mel) -> None:
    found = ((at, _length(mels, at), mel.frames(_length(sounds, at))) for at in range(len(sounds)))
    if misfits := [f"{mels.name(at)} has {a:,}, not {b:,}" for at, a, b in found if abs(a - b) > _SPARE_FRAMES]:
        raise UserError(
            f"{len(misfits):,} mel file(s) have other numbers of frames than their recordings, at {mel.rate} Hz and a "
            f"hop of {mel.hop}. Make them with teacher forcing, or set data.sample_rate and task.mel.hop to theirs:"
            f"{list_some(misfits, 10)}"
        )


def _note_low_rates(sounds: Selection, rate: int) -> list[str]:
    rates = {sounds.name(place): (sounds.size(place) or (rate,))[0] for place in range(len(sounds))}
    if not (low := [f"{name}: {own} Hz" for name, own in rates.items() if own < rate]):
        return []
    return [
        f"{len(low):,} recording(s) are below the model's {rate} Hz, so they teach it to leave out the highest "
        f"frequencies. Remove them, or lower data.sample_rate:{list_some(low, 10)}"
    ]
