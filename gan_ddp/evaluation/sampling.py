"""Samples for measuring: the same ones each time, and at no cost to anyone else's randomness."""

import torch
from torch import Tensor, nn

from gan_ddp.distributed.draws import derive_seed, private_randomness


def spread_indices(population: int, count: int) -> Tensor:
    """A fixed random choice of at most `count` different indices, in rising order. Data is often sorted by class."""
    order = torch.randperm(population, generator=torch.Generator().manual_seed(derive_seed("evaluation", "real")))
    return order[:count].sort().values


def labels_like(real_labels: Tensor, count: int) -> Tensor:
    """`count` labels in the proportions of the real ones."""
    return real_labels[torch.arange(count) * len(real_labels) // count]


@torch.no_grad()
def generate_rows(generator: nn.Module, rows: slice, labels: Tensor | None, device: torch.device) -> Tensor:
    """Samples number `rows.start` to `rows.stop`. The latent of each depends on its number alone."""
    latent_dim: int = generator.latent_dim  # type: ignore[assignment]
    source = torch.Generator()
    # Consecutive seeds, because the CPU generator keeps 32 bits and 50,000 hashed ones would sometimes collide.
    first = derive_seed("evaluation", "latents")
    latents = [torch.randn(latent_dim, generator=source.manual_seed(first + n)) for n in range(rows.start, rows.stop)]
    z = torch.stack(latents).to(device, next((weight.dtype for weight in generator.parameters()), torch.float32))
    with private_randomness(derive_seed("evaluation", "noise", rows.start), device):
        return generator(z) if labels is None else generator(z, labels[rows].to(device))
