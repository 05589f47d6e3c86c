"""Images by way of a generator's style space."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gan_ddp.distributed.draws import private_randomness
from gan_ddp.inference.latents import LabelValue, Latent, labels_for
from gan_ddp.storage.loading import Model

_STYLES_IN_MEAN = 1024


@torch.no_grad()
def to_styles(model: Model, latent: Latent, truncation: float) -> Latent:
    """The latent's styles, pulled toward the mean for its label."""
    generator: Any = model.generator
    w, labels = latent.code.to(model.device), labels_for(model, latent.label)
    if not latent.is_style:
        with private_randomness(latent.noise_seed, model.device):
            w = generator.styles(w, labels)
    if truncation != 1:
        w = torch.lerp(_mean_style(model, latent.label), w, truncation)
    return replace(latent, code=w.cpu(), is_style=True)


@torch.no_grad()
def synthesize(model: Model, styles: Latent) -> Tensor:
    generator: Any = model.generator
    with private_randomness(styles.noise_seed, model.device):
        return generator.synthesize(styles.code.to(model.device)).cpu()


def _mean_style(model: Model, label: LabelValue) -> Tensor:
    """The zoo's generators keep theirs. A user's is measured."""
    generator: Any = model.generator
    if kept := getattr(getattr(generator, "mapping", None), "mean_style", None):
        return kept(labels_for(model, label))
    with private_randomness(0, model.device):
        z = torch.randn(_STYLES_IN_MEAN, model.latent_dim).to(model.device)
        return generator.styles(z, labels_for(model, label, len(z))).mean(dim=0)
