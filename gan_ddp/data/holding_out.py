"""What is held out for scores: a split of the data's own, or else a share that follows from the samples' content."""

from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from gan_ddp.config.migrations import held_out_by_name
from gan_ddp.data.history import KEY, History
from gan_ddp.data.training_set import TrainingSet

MOST_HELD_OUT = 300
_SHARE = "a fixed share"
Masks = list[np.ndarray]  # One for each of a training set's `content_keys`.


@dataclass(frozen=True)
class Division:
    whole: TrainingSet
    share: float
    split: TrainingSet | None = None
    split_name: str = ""

    def apply(self, history: History | None = None) -> TrainingSet:
        """Nothing is held out that is trained on, now or in the `history`. What that has held out stays so."""
        history = history or History()
        if self.split and (held_out := unseen(self.split, history + history_of(self.whole))):
            data = self._joined(copy(self.whole), held_out, origin := f"the {self.split_name} split")
            if copies := len(self.split) - len(held_out):
                data.notes = [*data.notes, f"{copies:,} sample(s) of {origin} are trained on too, so are not scored."]
            return data
        sets = zip(self.whole.content_keys(), were_trained(self.whole, history), strict=True)
        return self._holding([self._choose(keys, ~trained, history.held_out) for keys, trained in sets])

    def as_begun(self, history: History, fingerprint: str | None) -> TrainingSet:
        """As the run divided it whose training set has that `fingerprint`, or else as `apply` does."""
        if (data := self.apply(history)).fingerprint == fingerprint:
            return data
        if (earlier := self._by_name(fingerprint)) is None:
            return data
        held_out = earlier.held_out and unseen(earlier.held_out, history + history_of(earlier))
        return self._joined(earlier, held_out, _SHARE)

    def recall(self, history: History, fingerprint: str | None) -> History:
        """An earlier release kept only a list of all files. If they are still here, they tell what it trained on."""
        if len(history.trained) or fingerprint is None:
            return history
        listed = were_trained(self.whole, history)
        before = replace(self, whole=self.whole.part(listed)) if all(mask.any() for mask in listed) else self
        earlier = self._by_name(fingerprint) or before._by_name(fingerprint)
        return history if earlier is None else history_of(earlier)

    def _by_name(self, fingerprint: str | None) -> TrainingSet | None:
        """The training set with that fingerprint, if it had nothing held out, or a share by its files' names."""
        masks = [np.isin(range(len(stems)), held_out_by_name(stems, self.share)) for stems in self.whole.stems()]
        return next((data for data in map(self._holding, (masks, [])) if data.fingerprint == fingerprint), None)

    def _choose(self, keys: np.ndarray, is_unseen: np.ndarray, were_held: np.ndarray) -> np.ndarray:
        """Keys are spread evenly, so the lowest are a fair share, which files that come and go do not shift."""
        if not self.share:
            return np.zeros(len(keys), bool)
        held, candidates = np.intersect1d(keys[is_unseen], were_held), np.setdiff1d(keys[is_unseen], were_held)
        count = max(np.searchsorted(candidates, self.share * np.iinfo(KEY).max), not len(held))
        chosen = np.append(held, candidates[: max(min(count, MOST_HELD_OUT - len(held)), 0)])
        return np.isin(keys, chosen[: len(np.unique(keys)) - 1])

    def _holding(self, masks: Masks) -> TrainingSet:
        if not masks or not all(mask.any() for mask in masks):  # One unpaired set's samples are of no use alone.
            return self._joined(copy(self.whole), None, "")
        return self._joined(self.whole.part([~mask for mask in masks]), self.whole.part(masks, fixed=True), _SHARE)

    def _joined(self, data: TrainingSet, held_out: TrainingSet | None, origin: str) -> TrainingSet:
        data.held_out, data.origin, data.division = held_out, origin, self
        return data


def were_trained(data: TrainingSet, history: History) -> Masks:
    files = data.content_keys(of_files=True) if len(history.trained_files) else data.content_keys()
    found = zip(data.content_keys(), files, strict=True)
    return [np.isin(keys, np.append(history.trained, keys[np.isin(own, history.trained_files)])) for keys, own in found]


def unseen(data: TrainingSet, history: History) -> TrainingSet | None:
    """The samples that a model with that history has not trained on, each as it is scored."""
    masks = [~trained for trained in were_trained(data, history)]
    return data.part(masks, fixed=True) if all(mask.any() for mask in masks) else None


def history_of(data: TrainingSet) -> History:
    """That of a model which trains on it."""
    held_out = np.concatenate(data.held_out.content_keys()) if data.held_out else History().held_out
    return History() + History(np.concatenate(data.content_keys()), held_out)


def division_of(data: TrainingSet) -> Division:
    """Also of a training set that a user's task has made for itself."""
    return data.division or Division(data, 0, data.held_out)
