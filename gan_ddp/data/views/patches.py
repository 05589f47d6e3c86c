"""Training sets of crops. All that is random about an item is drawn from its seed."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from gan_ddp.config.degradations import Degradation
from gan_ddp.config.schema import LONGEST_SIDE
from gan_ddp.data.fields import Field, Label
from gan_ddp.data.images.degradation import Draws, degrade, sharpen, shrink
from gan_ddp.data.images.levels import covering
from gan_ddp.data.store.scanning import decoding_threads
from gan_ddp.data.store.store import StoredFrame
from gan_ddp.data.training_set import Indices, Samples, TrainingSet
from gan_ddp.data.views.dividing import Aligned, Selection
from gan_ddp.errors import UserError


@dataclass(frozen=True)
class Cropping:
    target: Field
    input: Field | None
    paired: bool = True
    scale: int = 1  # How many times larger a target is than its input.
    degradation: Degradation = field(default_factory=Degradation)  # Makes the inputs that the data lacks.
    turns: bool = False
    sharpens: bool = False  # Then made inputs come from a "sharpened" target, which is one more field.


class Patches(TrainingSet):
    """Without seeds, and always in a part that is `fixed`, an item is the centre of its image.

    `counts` is a template for the numbers of targets and inputs, and the `details` follow it in the summary.
    """

    def __init__(self, parts: Aligned, cropping: Cropping, counts: str, details: str = "") -> None:
        self._cropping, self._counts, self._details = cropping, counts, details
        cut = {"target": cropping.target, "input": cropping.input, "sharpened": cropping.sharpens and cropping.target}
        self._cut_fields = [each for each in cut.values() if each]
        self.fields = {**{name: each for name, each in cut.items() if each}, "label": Label()}
        self.uses_seeds = True
        self.uses_global_rng = any(part.column.uses_global_rng for part in parts)
        is_slow = not cropping.degradation.is_clean or cropping.sharpens or any(part.column.is_slow for part in parts)
        self._threads = decoding_threads() if is_slow and not self.uses_global_rng else 1
        self._hold(parts)

    def _hold(self, parts: Aligned) -> None:
        digest = hashlib.sha256(repr((self.item_shape, self.input_shape, self._cropping.paired)).encode())
        for part in parts:
            digest.update(repr((len(part), part.column.preparation)).encode() + part.column.digest(part.rows))
            digest.update("".join(map(repr, part.column.value_ranges.items())).encode() + b"deep" * part.column.is_deep)
        self._parts, self.fingerprint = parts, digest.hexdigest()[:32]

    def __len__(self) -> int:
        return max(map(len, self._parts))

    @property
    def summary(self) -> str:
        held_out = "nothing is held out"
        if isinstance(self.held_out, Patches):
            held_out = f"{self._counts.format(*map(len, self.held_out._parts))} held out ({self.origin})"
        return f"{self._counts.format(*map(len, self._parts))}{self._details}; {held_out}"

    def content_keys(self, of_files: bool = False) -> list[np.ndarray]:
        """A pair is known by its target. A blank one, such as an empty mask, says nothing, so then by its input."""
        keys, targets = [part.column.content_keys(part.rows, of_files) for part in self._parts], self._parts[0]
        return [np.where(targets.column.are_blank(targets.rows), keys[-1], keys[0])] if self._cropping.paired else keys

    def stems(self) -> list[Sequence[str]]:
        return [part.stems for part in self._parts[: 1 if self._cropping.paired else 2]]

    def part(self, masks: list[np.ndarray], fixed: bool = False) -> "Patches":
        chosen = copy(self)
        chosen._hold([part.take(np.flatnonzero(mask).tolist()) for part, mask in zip(self._parts, cycle(masks))])
        chosen.uses_seeds, chosen.held_out, chosen.division = not fixed, None, None
        return chosen

    def samples(self, indices: Indices, seeds: Sequence[int] | None = None) -> Samples:
        chosen = np.asarray(indices, np.int64).tolist()
        item_seeds = seeds if seeds is not None and self.uses_seeds else [None] * len(chosen)
        with ThreadPoolExecutor(self._threads, "crop") as pool:
            crops = list((pool.map if self._threads > 1 else map)(self._item, chosen, item_seeds))
        return self._stacked(crops)

    def whole(self, index: int, longest: int = LONGEST_SIDE) -> Samples:
        return self._stacked([self._item(index, None, min(longest, LONGEST_SIDE))])

    def sizes(self) -> np.ndarray:
        targets = self._parts[0]
        return np.array([targets.size(place) or self.item_shape[-2:] for place in range(len(targets))])

    def _stacked(self, crops: list[list[np.ndarray]]) -> Samples:
        stacked = [_stack([crop[at] for crop in crops], each.shape) for at, each in enumerate(self._cut_fields)]
        labels = torch.zeros(len(crops), dtype=torch.int64, device="cpu")
        return dict(zip(self.fields, [*stacked, labels], strict=True))

    def files(self) -> dict[str, tuple[str, str]]:
        sides = zip((self.division.whole if self.division else self)._parts, ("", " (input)"), strict=False)
        return {
            name + side: (digest, "") for part, side in sides for name, digest in part.column.files(part.rows).items()
        }

    def _item(self, index: int, seed: int | None, whole_up_to: int = 0) -> list[np.ndarray]:
        """The target, then any input, and then any sharpened target."""
        index, cropping = range(len(self))[index], self._cropping
        places, targets = [index % len(part) for part in self._parts], self._parts[0]
        # A held-out image is degraded alike, whichever others are scored with it.
        is_random, seed = (
            seed is not None,
            int(targets.column.content_keys([targets.rows[places[0]]])[0]) if seed is None else seed,
        )
        draws = Draws(np.random.PCG64(seed))  # NumPy promises that RandomState's draws never change.
        if is_random and not cropping.paired:  # An epoch goes through the larger set, and draws from the other.
            drawn = int(len(self._parts[1]) <= len(self._parts[0]))
            places[drawn] = draws.randint(len(self._parts[drawn]))
        parts = self._parts if self._has_own_input(places[0], draws if is_random else None) else self._parts[:1]
        frames = [self._read(part, place, seed) for part, place in zip(parts, places, strict=False)]
        steps = [cropping.scale, 1] if len(frames) == 2 else [1]  # An input's pixel is `scale` of its target's.
        fields = self._uncropped(frames, whole_up_to) if whole_up_to else self._cut_fields[: len(frames)]
        rooms = np.array([np.subtract(at.shape[:-1], each.shape[1:]) for at, each in zip(frames, fields, strict=True)])
        if rooms.min() < 0:
            raise UserError(
                f"'{self._parts[0].name(places[0])}' is too small for a crop of "
                f"{'x'.join(map(str, self.item_shape[1:]))}. Leave it out, or lower data.resolution."
            )
        rooms //= np.array(steps)[:, None]
        if cropping.paired:
            rooms = rooms.min(axis=0, keepdims=True)
        # Of a whole image, papers cut off the far edges, for the scale to divide its sides.
        fixed = rooms // 2 * (rooms >= cropping.scale if whole_up_to else 1)
        corners = np.broadcast_to(draws.randint(rooms + 1) if is_random else fixed, (len(frames), rooms.shape[1]))
        quarters = 1 if len(set(self.item_shape[1:])) == 1 else 2  # A rectangle takes only half turns.
        turns = quarters * draws.randint(4 // quarters) if is_random and cropping.turns else 0
        crops = [
            np.rot90(field.crop(frame, corner * step), turns)
            for frame, corner, step, field in zip(frames, corners, steps, fields, strict=True)
        ]
        sharpened = [sharpen(crops[0])] if cropping.sharpens else []
        if len(crops) == 1 and cropping.input:
            crops.append(self._degraded([crops[0], *sharpened][-1], draws))
        return crops + sharpened

    def _has_own_input(self, place: int, draws: Draws | None) -> bool:
        """Scores use a real input wherever there is one."""
        degradation = self._cropping.degradation
        if len(self._parts) == 1 or degradation.is_clean:
            return True
        return self._parts[1].has(place) and (draws is None or draws.rand() >= degradation.share)

    def _uncropped(self, frames: list[np.ndarray | StoredFrame], longest: int) -> list[Field]:
        scale = self._cropping.scale
        lengths = [np.array(frame.shape[:-1]) // step for frame, step in zip(frames, [scale, 1], strict=False)]
        size = np.min(lengths, axis=0).clip(max=longest // scale if self.is_images else None)
        fields = zip(self._cut_fields[: len(frames)], [scale, 1], strict=False)
        return [replace(each, shape=(each.shape[0], *(size * step).tolist())) for each, step in fields]

    def _degraded(self, target: np.ndarray, draws: Draws) -> np.ndarray:
        cropping = self._cropping
        if not getattr(cropping.target, "has_alpha", False):
            return degrade(target, cropping.scale, cropping.degradation, draws)
        colours = degrade(target[..., :-1], cropping.scale, cropping.degradation, draws)
        return np.dstack([colours, shrink(target[..., -1:], cropping.scale)])

    def _read(self, part: Selection, place: int, seed: int) -> np.ndarray | StoredFrame:
        frame, size = part.column.read(part.rows[place], seed), self.item_shape[1:]
        if self.input_shape is None and self.is_images and any(np.less(frame.shape[:2], size)):
            return covering(frame[:, :], size)
        return frame


def _stack(crops: list[np.ndarray], shape: tuple[int, ...]) -> Tensor:
    if not crops:  # A server's empty shard.
        return torch.empty(0, *shape, dtype=torch.uint8, device="cpu")
    return torch.from_numpy(np.array(crops)).movedim(-1, 1)
