"""How a label enters a net. A class picks a row of a learnt table, and a vector blends the rows."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

SCALING = ("label_mean", "label_scale")  # The buffers that follow from the data.


def require_labels(labels: Tensor | None) -> Tensor:
    if labels is None:
        raise ValueError("This net is conditional: pass labels.")
    return labels


class TakesLabels(nn.Module):
    """A layer with weights for each class, or after `take_vectors` for each entry of a vector."""

    takes_vectors = False
    label_mean: Tensor
    label_scale: Tensor

    def take_vectors(self, mean: Tensor, scale: Tensor) -> None:
        self.takes_vectors = True
        for name, values in zip(SCALING, (mean, scale), strict=True):
            self.register_buffer(name, values.clone())

    def shares(self, labels: Tensor | None, count: int) -> Tensor:
        """N x `count`, of about unit length: a one-hot class, or a standardised vector."""
        labels = require_labels(labels)
        if not self.takes_vectors:
            return labels[:, None] == torch.arange(count, device=labels.device)
        if labels.shape[1:] != (count,):
            raise ValueError(f"This net's labels are N x {count} numbers, and these have the shape {labels.shape}.")
        return (labels.to(self.label_mean.dtype) - self.label_mean) / self.label_scale


class LabelEmbedding(nn.Embedding, TakesLabels):
    """`nn.Embedding` for classes. Under `data.condition`, it takes N x K floats in the data's units."""

    origin: Tensor

    def take_vectors(self, mean: Tensor, scale: Tensor) -> None:
        # The mean label must not become zero: some nets normalise an embedding, and some score only along it.
        if not self.takes_vectors:
            size = self.weight.detach().square().mean().sqrt()
            self.register_buffer("origin", size * torch.randn(self.embedding_dim).to(size))
        super().take_vectors(mean, scale)

    def forward(self, labels: Tensor | None) -> Tensor:
        if not self.takes_vectors:
            return super().forward(require_labels(labels))
        return self.origin + self.shares(labels, self.num_embeddings) @ self.weight


def take_vectors(net: nn.Module, mean: Sequence[float], scale: Sequence[float]) -> nn.Module:
    """Turn a net that was built for K classes into one for vectors of K entries."""
    for layer in net.modules():
        if isinstance(layer, TakesLabels):
            layer.take_vectors(*torch.tensor([mean, scale]).to(next(layer.parameters())))
    return net
