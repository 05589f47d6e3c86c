"""Means of the training statistics since the last logged step. They stay on the device until then."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from gan_ddp.distributed.group import Group

_Sums = list[tuple[list[str], list[float]]]


class Statistics:
    def __init__(self) -> None:
        self._sums: dict[tuple[str, ...], Tensor] = {}  # One sum a name, then their common weight.

    def add(self, values: dict[str, Tensor], samples: int, valid: Tensor | None = None) -> None:
        if not values:
            return
        row = torch.stack([*values.values(), next(iter(values.values())).new_ones(()) if valid is None else valid])
        row = (row if valid is None else torch.where(valid, row, 0)).double()
        if (sums := self._sums.get(tuple(values))) is None:
            self._sums[tuple(values)] = row * samples
        else:
            self._sums[tuple(values)] = (sums if sums.device == row.device else sums.to(row.device)).add_(row * samples)

    def add_update(self, values: dict[str, Tensor], applied: Tensor, samples: int) -> None:
        self.add(values, samples, valid=applied)
        self.add({"skipped_updates": ~applied}, samples)

    def means(self, group: Group) -> dict[str, float]:
        """Over all ranks, weighted by sample count. Every rank gets the same numbers."""
        totals: dict[str, float] = defaultdict(float)
        weights: dict[str, float] = defaultdict(float)
        for sums in group.gather(self._as_lists()):
            for names, (*values, weight) in sums:
                for name, value in zip(names, values, strict=True):
                    totals[name] += value
                    weights[name] += weight
        return {name: totals[name] / weight for name, weight in sorted(weights.items()) if weight}

    def clear(self) -> None:
        self._sums = {}

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self._as_lists()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums = {tuple(names): torch.tensor(sums, dtype=torch.float64) for names, sums in state["sums"]}

    def _as_lists(self) -> _Sums:
        return [(list(names), sums.tolist()) for names, sums in self._sums.items()]
