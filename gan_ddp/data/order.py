"""The endless stream of shuffled epochs. It depends on the seed alone, not on the batch size or the ranks."""

import numpy as np

from gan_ddp.distributed.draws import derive_seed


class Order:
    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed = size, seed
        self._latest: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # Plain data: reader processes get it pickled.

    def at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each position in the stream, which image is there and whether a coin says to mirror it."""
        epochs, places = np.divmod(positions, self._size)
        indices, coins = np.empty(len(positions), np.int64), np.empty(len(positions), np.bool_)
        for epoch in sorted(set(epochs.tolist())):
            if epoch not in self._latest:
                self._latest = {epoch: self._shuffle(epoch)}
            inside = epochs == epoch
            indices[inside], coins[inside] = (drawn[places[inside]] for drawn in self._latest[epoch])
        return indices, coins

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        # NumPy promises that RandomState's draws never change, so a run resumes across its versions.
        generator = np.random.RandomState(np.random.PCG64(derive_seed(self._seed, "epoch", epoch)))
        return generator.permutation(self._size), generator.randint(2, size=self._size, dtype=np.bool_)
