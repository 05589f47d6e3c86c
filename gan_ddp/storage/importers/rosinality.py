"""The `.pt` of rosinality's stylegan2-pytorch: NVIDIA's StyleGAN2 under other names, without labels or clamps."""

from typing import Any

import torch
from torch import Tensor

from gan_ddp.distributed.draws import private_randomness
from gan_ddp.models.generation.stylegan2_layers import Mapping
from gan_ddp.storage.description import StoredModel
from gan_ddp.storage.importers.conversion import Plan, checked_side, convert, width_arguments
from gan_ddp.storage.importers.nets import ForeignNet
from gan_ddp.storage.importers.nvidia import discriminator_variant

_STYLES_IN_MEAN = 10_000
_IN_TO_IMAGE = {"weight": "conv.weight", "affine": "conv.modulation", "bias": "bias"}
_IN_CONV = _IN_TO_IMAGE | {"bias": "activate.bias", "noise_strength": "noise.weight"}


def read(G: ForeignNet, D: ForeignNet, mean_style: Any, augment_probability: Any) -> StoredModel:
    G.expect_bilinear(r".+\.kernel")
    doublings, depth = G.count("to_rgbs.{}.bias"), G.count("style.{}.weight", first=1)
    side, convs = checked_side(4 << doublings), ["conv1", *(f"convs.{layer}" for layer in range(2 * doublings))]
    args = {"latent_dim": G["style.1.weight"].shape[1], "mapping_layers": depth}
    args |= width_arguments([G[f"{conv}.activate.bias"].numel() for conv in convs[::2]])
    plan = Plan(G, args, {"constant": "input.input"}, {"mapping.style_sums": 0, "mapping.style_counts": 1})
    plan.places |= {f"mapping.layers.{layer}": f"style.{layer + 1}" for layer in range(depth)}
    for level, to_image in enumerate(["to_rgb1", *(f"to_rgbs.{level}" for level in range(doublings))]):
        plan.places |= {f"to_images.{level}.{ours}": f"{to_image}.{theirs}" for ours, theirs in _IN_TO_IMAGE.items()}
    for layer, conv in enumerate(convs):
        plan.places |= {f"convs.{layer}.{ours}": f"{conv}.{theirs}" for ours, theirs in _IN_CONV.items()}
        plan.places[noise := f"convs.{layer}.fixed_noise"] = f"noises.noise_{layer}"
        if not G.has("noises."):  # The oldest files store none.
            size = 4 << (layer + 1) // 2
            plan.computed[noise] = torch.randn(size, size, generator=torch.Generator().manual_seed(layer))
    if mean_style is not None:
        G.tensors["latent_avg"] = mean_style
        rows = torch.atleast_2d(G["latent_avg"])  # Some files repeat it for each layer.
        plan.places["mapping.style_sums"] = "latent_avg"
        plan.computed["mapping.style_sums"] = rows[0] if bool((rows == rows[0]).all()) else rows

    discriminator = (lambda: _discriminator(D, doublings, args)) if D.tensors else None
    stored = convert("stylegan2", (side, G["to_rgb1.bias"].numel(), 0), plan, discriminator, augment_probability)
    if mean_style is None:
        stored.generator["mapping.style_sums"] = _mean_style(stored.generator, args["latent_dim"], depth)
    return stored


def _discriminator(D: ForeignNet, doublings: int, g_args: dict[str, Any]) -> Plan:
    D.expect_bilinear(r".+\.kernel")
    places = {"dense": "final_linear.0", "score": "final_linear.1"}
    convs = {"from_image": ("convs.0", 0), "conv": ("final_conv", 0)}  # With the place of the weight in each.
    for level in range(doublings):
        ours, theirs = f"blocks.{level}", f"convs.{level + 1}"
        convs |= {f"{ours}.conv1": (f"{theirs}.conv1", 0), f"{ours}.conv2": (f"{theirs}.conv2", 1)}
        places[f"{ours}.shortcut"] = f"{theirs}.skip.1"
    for ours, (theirs, place) in convs.items():
        places |= {f"{ours}.weight": f"{theirs}.{place}.weight", f"{ours}.bias": f"{theirs}.{place + 1}.bias"}
    firsts = ["conv", *(f"blocks.{level}.conv1" for level in reversed(range(doublings)))]
    variant = discriminator_variant([len(D[places[f"{conv}.weight"]]) for conv in firsts], g_args)
    return Plan(D, {"deviation_group": 4, "residual": True, "discriminator": variant}, places)


@torch.no_grad()
def _mean_style(state: dict[str, Tensor], dim: int, depth: int) -> Tensor:
    with private_randomness(0):
        z, mapping = torch.randn(_STYLES_IN_MEAN, dim), Mapping(dim, dim, depth, num_classes=0)
    mapping.load_state_dict({name: state[f"mapping.{name}"] for name in mapping.state_dict()})
    return mapping(z, None).mean(0, keepdim=True)
