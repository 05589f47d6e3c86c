"""Small zoo nets and their inputs."""

import torch

from gan_ddp.models import get_model

NAMES = ["wgan_gp", "sngan", "biggan", "stylegan2", "r3gan"]


def small_nets(name, resolution=16, channels=3, num_classes=3, width=4, dtype=torch.float64, **args):
    """Nets in which no parameter is zero, as that would hide the branch behind it."""
    torch.manual_seed(0)
    nets = get_model(name, resolution, channels, num_classes, width=width, **args)
    with torch.no_grad():
        for net in nets:
            for parameter in net.to(dtype).parameters():
                parameter.add_(0.05 * torch.randn_like(parameter))
    return nets


def latents_and_labels(generator, count, num_classes=3):
    like = next(generator.parameters())
    z = torch.randn(count, generator.latent_dim, dtype=like.dtype, device=like.device)
    return z, torch.arange(count, device=like.device) % num_classes if num_classes else None


def penalised_loss(logits, images):
    """A loss with first and second derivatives of D in it."""
    (slope,) = torch.autograd.grad(logits.sum(), images, create_graph=True)
    return logits.square().mean() + slope.square().sum()
