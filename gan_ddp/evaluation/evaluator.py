"""Scores of a generator, or of a second data set, against real data. All ranks share the work."""

import math
import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gan_ddp import console
from gan_ddp.backend.tf32 import tf32
from gan_ddp.config.schema import EvalConfig
from gan_ddp.data import TrainingSet
from gan_ddp.data.fields import Label, Vector
from gan_ddp.distributed.draws import private_randomness
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.evaluation import distances, feature_cache
from gan_ddp.evaluation.extractors import Extractor, build_extractor
from gan_ddp.evaluation.neighbours import neighbour_metrics
from gan_ddp.evaluation.sampling import Probe, labels_like, samples_at_once, spread_indices
from gan_ddp.evaluation.sharing import mean_scores, share_rows
from gan_ddp.tasks.generate import Generate
from gan_ddp.tasks.task import Task

_DISTANCES = ("frechet_distance", "kid", "sliced_wasserstein")
_SHARES = ("precision", "recall", "density", "coverage")
_FEWEST_TRUSTED_SAMPLES = 500
_LEAST_SPREAD = 0.2


def higher_is_better(name: str, task: Task | type[Task] | None = None) -> bool:
    return name.removeprefix("eval/") in (*_SHARES, "inception_score", *(task.higher_is_better if task else ()))


class Evaluator:
    """Built and called on all ranks. It uses `config.samples` real samples too, unless told `real_samples`.

    `label` is the field of those that the generator takes.
    """

    def __init__(
        self,
        config: EvalConfig,
        data: TrainingSet,
        label: Label | None,
        group: Group,
        real_samples: int | None = None,
        task: Task | None = None,
        micro_batch_size: int = sys.maxsize,
        whole_pixels: int = sys.maxsize,
    ) -> None:
        self._whole_pixels = whole_pixels
        self._config, self._data, self._label, self._group = config, data, label, group
        chosen = spread_indices(len(data), real_samples or config.samples)
        self._real_indices = chosen.repeat(2) if len(chosen) == 1 else chosen  # A covariance needs two.
        self._batch_size = min(config.batch_size or samples_at_once(data.item_shape), micro_batch_size)
        self._warned: set[str] = set()
        self._stop: Callable[[], bool] = bool
        self._probe = Probe(Generate() if task is None else task, data, group.device)
        self.sample_count = self._probe.count(config.samples)

        # One rank a node goes first, so that weights are downloaded once.
        early = group.together(lambda: self._build_extractor() if group.local_rank == 0 else None)
        self._extractor = group.together(lambda: early or self._build_extractor())
        self._first_real_features = group.together(self._try_extractor)
        self._width = self._first_real_features.shape[1]

        self.metric_names = [*_DISTANCES, *_SHARES] * (config.features != "pixels" or self._probe.task.compares_pixels)
        self.default_metric = "sliced_wasserstein" if config.features == "pixels" else "frechet_distance"
        if self._extractor.classifier is not None:
            self.metric_names.append("inception_score")
        if self._extractor.is_standard_inception:
            self.metric_names.insert(0, "fid")
            self.default_metric = "fid"

    def evaluate(self, generator: nn.Module, stop: Callable[[], bool] = bool) -> dict[str, float]:
        """Score a bare generator that is in eval mode and on the group's device. The task's own scores come first.

        Once `stop()` is true on any rank, all raise `Interrupted`.
        """
        self._stop = stop
        count, labels = self.sample_count, self._labels(self.sample_count)
        own_sums: dict[int, dict[str, float]] = {}  # By block, so that the order of adding is the same on any ranks.

        @torch.no_grad()
        def features(rows: slice) -> Tensor:
            outputs, batch = self._probe.outputs(generator, count, rows, labels)
            with tf32(False):
                own = self._probe.task.metrics(outputs, batch)
            is_finite = bool(outputs.isfinite().all())  # Rounding to uint8 would hide it.
            own_sums[rows.start] = {
                name: values.double().mean().item() * len(outputs) if is_finite else math.nan
                for name, values in own.items()
            }
            if not is_finite:
                return torch.full((len(outputs), self._width), math.nan)
            return self._extract(self._data.target.as_saved(outputs))

        fake = self._collect(features, count, "Measuring generated samples")
        blocks = [sums for _, sums in sorted(entry for each in self._group.gather(own_sums) for entry in each.items())]
        own = {name: sum(block[name] for block in blocks) / count for name in blocks[0]}
        own |= self._score_whole(generator)
        return own | self._score(fake, quiet=bool(own)) if self.metric_names else own

    @torch.no_grad()
    def _score_whole(self, generator: nn.Module) -> dict[str, float]:
        def measure(index: int) -> dict[str, Tensor]:
            with private_randomness(0, self._group.device), tf32(False):
                batch = self._probe.whole(generator, index, bool(self._label), math.isqrt(self._whole_pixels))
                return self._probe.task.whole_metrics(generator, batch)

        return mean_scores(measure, self._whole_indices, self._group, self._stop)

    @cached_property
    def _whole_indices(self) -> list[int]:
        """As many as have no more than `whole_pixels` together, so that large photos do not hold up a run."""
        if type(self._probe.task).whole_metrics is Task.whole_metrics:
            return []
        indices = spread_indices(len(self._data), self.sample_count).numpy()
        indices = indices[np.argsort(self._data.content_keys()[0][indices], kind="stable")]
        pixels = self._data.sizes()[indices].prod(axis=1).cumsum()
        return indices[: max(np.searchsorted(pixels, self._whole_pixels, "right"), 1)].tolist()

    @torch.no_grad()
    def try_block(self, generator: nn.Module) -> None:
        """As much as `evaluate` does at once, on this rank alone."""
        count = min(self.sample_count, self._batch_size)
        labels = self._label.in_turn(torch.arange(count)) if self._label else None
        outputs, batch = self._probe.outputs(generator, count, slice(0, count), labels)
        self._probe.task.metrics(outputs, batch)
        self._extract(self._data.target.as_saved(outputs))

    def inputs_digest(self, generator: nn.Module) -> str:
        return self._probe.digest(generator, bool(self._label))

    def higher_is_better(self, name: str) -> bool:
        return higher_is_better(name, self._probe.task)

    def evaluate_data(self, other: TrainingSet) -> dict[str, float]:
        """Score up to `config.samples` items of a data set, such as a folder of generated images."""
        indices = spread_indices(len(other), self._config.samples)
        return self._score(self._data_features(other, indices, "Measuring samples"))

    def protocol(self, generated_samples: int) -> dict[str, Any]:
        """What two results must share before their scores can be compared."""
        return {
            "extractor": self._extractor.name,
            "extractor_weights": self._extractor.weights_digest,
            "resizing": self._extractor.resizing,
            "item_shape": list(self._data.item_shape),
            "real_samples": len(self._real_indices),
            "generated_samples": generated_samples,
        }

    def _score(self, fake: Tensor, quiet: bool = False) -> dict[str, float]:
        if not _is_finite(fake):
            self._warn_once("Some samples are not finite, so every metric gets its worst value.")
            return {name: 0.0 if higher_is_better(name) else math.inf for name in self.metric_names}
        if not _is_finite(real := self._real_features):
            raise UserError(
                "Some real samples have features that are not finite. Remove NaNs and infinities from the data."
            )
        if not quiet:
            self._warn_about_sample_size(real, fake)
        fake = fake.repeat(2, 1) if len(fake) == 1 else fake
        real, fake = real.to(self._group.device), fake.to(self._group.device)
        scores = neighbour_metrics(real, fake, self._group, self._stop)
        if scores["precision"] > 0.5 and _spread(fake) < _LEAST_SPREAD * _spread(real):
            self._warn_once(
                "The generated samples hardly vary, so their high precision and density say only that one spot is "
                "near the data. Go by recall, coverage and the distances."
            )
        scores |= self._group.on_leader(lambda: self._distances(real, fake))
        return {name: scores[name] for name in self.metric_names}

    def _distances(self, real: Tensor, fake: Tensor) -> dict[str, float]:
        scores = {
            "frechet_distance": distances.frechet_distance(real, fake),
            "kid": distances.kernel_distance(real, fake),
            "sliced_wasserstein": distances.sliced_wasserstein(real, fake),
        }
        if self._extractor.is_standard_inception:
            scores["fid"] = scores["frechet_distance"]
        if self._extractor.classifier is not None:
            scores["inception_score"] = distances.inception_score(fake, self._extractor.classifier)
        return scores

    @cached_property
    def _real_features(self) -> Tensor:
        extractor, data, group, count = self._extractor, self._data, self._group, len(self._real_indices)
        if extractor.weights_digest is None:  # Pixels are quicker to compute than to load.
            return self._data_features(data, self._real_indices, "Measuring real samples")
        path = feature_cache.cache_path(
            extractor.name, extractor.weights_digest, data.fingerprint, data.item_shape, count
        )
        # Only the leader looks, as nodes need not share a disk.
        cached = group.together(
            lambda: feature_cache.read_features(path, count, self._first_real_features) if group.is_leader else None
        )
        if group.any(cached is not None):
            features = torch.empty(count, self._width) if cached is None else cached
            group.broadcast_(features.split(4096))
        else:
            features = self._data_features(data, self._real_indices, "Measuring real samples")
            group.on_leader(lambda: feature_cache.write_features(path, features))
        return features

    def _labels(self, count: int) -> Tensor | None:
        """Those of the real samples, or the model's own in turn when the data has other ones."""
        label, theirs = self._label, self._data.label
        if label is None:
            return None
        if isinstance(label, Vector) and isinstance(theirs, Vector):
            return label.taken_from(theirs, labels_like(self._real_labels, count))
        if (label.kind, len(label.names)) != (theirs.kind, len(theirs.names)):
            return label.in_turn(torch.arange(count))
        return labels_like(self._real_labels, count)[:, 0]

    @cached_property
    def _real_labels(self) -> Tensor:
        """A row for each sample."""

        def labels(rows: slice) -> Tensor:
            return self._data.fetch(self._real_indices[rows].tolist())[1].reshape(rows.stop - rows.start, -1)

        first = labels(slice(0, 1))
        shape, size = (len(self._real_indices), first.shape[1]), self._batch_size
        return share_rows(labels, shape, first.dtype, size, self._group, "Reading labels", self._stop)

    def _data_features(self, data: TrainingSet, indices: Tensor, description: str) -> Tensor:
        return self._collect(
            lambda rows: self._extract(data.targets(indices[rows].tolist())), len(indices), description
        )

    def _collect(self, features: Callable[[slice], Tensor], count: int, description: str) -> Tensor:
        shape = (count, self._width)
        return share_rows(features, shape, torch.float32, self._batch_size, self._group, description, self._stop)

    @torch.no_grad()
    def _extract(self, batch: Tensor) -> Tensor:
        with private_randomness(0, self._group.device), tf32(False):
            return self._extractor.extract(batch.to(self._group.device, torch.float32)).float().cpu()

    def _build_extractor(self) -> Extractor:
        with private_randomness(0):  # A module with random weights must be the same one on every rank.
            return build_extractor(
                self._config.features, self._config.weights, self._data.is_images, self._group.device
            )

    def _try_extractor(self) -> Tensor:
        batch = self._data.targets(self._real_indices[:2].tolist())
        try:
            return self._extract(batch)
        except RuntimeError as error:
            raise UserError(
                f"The feature extractor '{self._config.features}' fails on a batch of shape {tuple(batch.shape)}: "
                f"{error}. Choose one that fits the data."
            ) from error

    def _warn_about_sample_size(self, real: Tensor, fake: Tensor) -> None:
        needed = max(self._width + 1, _FEWEST_TRUSTED_SAMPLES)
        if min(len(real), len(fake)) < needed:
            self._warn_once(
                f"The sample size is small: {len(real)} real and {len(fake)} generated, where {self._width} features "
                f"call for at least {needed} of each. Compare these scores only with others of the same sample size."
            )
        if _share_distinct(fake) < _share_distinct(real) / 2:
            self._warn_once("Most generated samples are repeats, so the true sample size is far smaller than it seems.")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            console.warn(message)


def _is_finite(features: Tensor) -> bool:
    return all(block.isfinite().all() for block in features.split(4096))


def _spread(features: Tensor) -> float:
    return features.std(dim=0).norm().item()


def _share_distinct(features: Tensor) -> float:
    some = features[:: math.ceil(len(features) / 1024)]
    return len({row.tobytes() for row in some.numpy()}) / len(some)
