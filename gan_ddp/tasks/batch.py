"""What an operation is given, what D gives, and what an operation gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from gan_ddp.distributed.draws import Draws
from gan_ddp.distributed.global_mean import mean_over_ranks, widen
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError


@dataclass
class Batch:
    """One micro-batch. Each fake is made from the latent, label and condition beside its real sample."""

    reals: Tensor
    latents: Tensor = field(default=None)  # type: ignore[assignment]
    labels: Tensor | None = None
    draws: Draws = field(default=None)  # type: ignore[assignment]
    burn_in: float | Tensor = 1.0  # From 0 to 1 as scheduled values go from first to final. A tensor when replayed.
    fakes: Any = None  # G's output with its graph, where two updates share it.
    condition: Any = None  # A tensor that G is given, such as the image to translate.
    extras: dict[str, Tensor] = field(default_factory=dict)  # Whatever else a task needs, a row a sample.
    group: Group = field(default_factory=Group)  # The ranks that hold the rest of the batch.

    @classmethod
    def of(cls, samples: Mapping[str, Tensor], conditional: bool, **others: Any) -> Self:
        """From the data's fields. Those beyond the target, the input and the label are `extras`."""
        rest = dict(samples)
        reals, condition, labels = rest.pop("target"), rest.pop("input", None), rest.pop("label")
        return cls(reals, labels=labels if conditional else None, condition=condition, extras=rest, **others)

    def __post_init__(self) -> None:
        if self.draws is None:
            self.draws = Draws.from_global_generator(len(self.reals), self.reals.device, self.reals.dtype)

    def mean(self, values: Tensor) -> Tensor:
        """The differentiable mean over the batch axis, on all ranks."""
        return mean_over_ranks(values.mean(0), self.group)

    def scheduled(self, first: float, final: float) -> float | Tensor:
        """A value that goes from `first` to `final` over the burn-in."""
        value = first + (final - first) * self.burn_in
        return value.to(self.reals.dtype) if isinstance(value, Tensor) else value

    def joined(self, other: "Batch") -> "Batch":
        """What goes with the samples of both batches in one tensor."""
        pairs = {"labels": (self.labels, other.labels), "condition": (self.condition, other.condition)}
        both: dict[str, Any] = {name: torch.cat([a, b]) for name, (a, b) in pairs.items() if a is not None}
        return replace(
            self, **both, extras={name: torch.cat([a, other.extras[name]]) for name, a in self.extras.items()}
        )


class Verdict(NamedTuple):
    """D's result in one form, whichever it came in."""

    heads: list[Tensor]  # The logits of each scale or head: N, or N x patches.
    features: list[Tensor]
    extras: Mapping[str, Any] = {}  # The other entries of a dict that D gave, for the task.

    @classmethod
    def of(cls, result: Any, count: int) -> "Verdict":
        features: Any = None
        if isinstance(result, Mapping) and "logits" in result:
            verdict = cls.of((result["logits"], result.get("features")), count)
            return verdict._replace(
                extras={key: each for key, each in result.items() if key not in ("logits", "features")}
            )
        if isinstance(result, tuple) and len(result) == 2:
            result, features = result
        features = [features] if isinstance(features, Tensor) else list(features or ())
        if isinstance(result, list) and result:
            heads, inner, _ = zip(*(cls.of(each, count) for each in result), strict=True)
            return cls([head for some in heads for head in some], [each for some in inner for each in some] + features)
        if isinstance(result, Tensor) and result.numel() == count:
            return cls([widen(result).reshape(count)], features)
        if isinstance(result, Tensor) and result.shape[:1] == (count,):
            return cls([widen(result).flatten(1)], features)
        found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise UserError(
            f"The discriminator gave {found} for {count} sample(s). It must give logits with a batch axis, "
            "a tuple (logits, features), a dict with those keys, or a list of such heads."
        )

    @property
    def scores(self) -> Tensor:
        """One logit a sample: the mean over patches, and then over heads."""
        means = [head if head.ndim == 1 else head.mean(1) for head in self.heads]
        return means[0] if len(means) == 1 else torch.stack(means).mean(0)

    def halves(self) -> tuple["Verdict", "Verdict"]:
        heads, features = ([each.chunk(2) for each in tensors] for tensors in (self.heads, self.features))
        first, second = (
            Verdict(
                [each[at] for each in heads],
                [each[at] for each in features],
                apply_to_collection(dict(self.extras), Tensor, _half, at),
            )
            for at in (0, 1)
        )
        return first, second


def _half(both: Tensor, at: int) -> Tensor:
    return both.tensor_split(2)[at] if both.ndim else both


class Result(NamedTuple):
    loss: Tensor
    statistics: dict[str, Tensor]  # Detached scalars.
