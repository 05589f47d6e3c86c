"""StyleGAN3's own properties. `inference/test_foreign_models.py` holds its images to a plain implementation."""

import math

import pytest
import torch
import torch.nn.functional as F
from zoo_cases import latents_and_labels, small_nets

from gan_ddp import load_config
from gan_ddp.distributed.draws import Draws
from gan_ddp.models import get_model
from gan_ddp.models.generation.stylegan3_filters import FilteredLeakyReLU
from gan_ddp.objectives.augment.augmentation import AdaptiveAugmentation
from gan_ddp.objectives.objective import advance
from gan_ddp.objectives.operations import DiscriminatorOperation, GeneratorOperation
from gan_ddp.tasks.batch import Batch


@pytest.mark.parametrize(
    ("name", "resolution", "count"),
    [
        ("stylegan3_t", 256, 23_320_443),
        ("stylegan3_r", 256, 15_779_565),
        ("stylegan3_t", 1024, 22_313_167),
        ("stylegan3_r", 1024, 15_093_151),
    ],
)
def test_parameter_counts_are_the_published_nets(name, resolution, count):
    with torch.device("meta"):
        G, D = get_model(name, resolution)
        _, stylegan2_d = get_model("stylegan2", resolution, taper_from=32 if resolution == 256 else 64)
    assert sum(weight.numel() for weight in G.parameters()) == count
    assert [weight.shape for weight in D.parameters()] == [weight.shape for weight in stylegan2_d.parameters()]


@pytest.mark.parametrize("recipe", ["stylegan3_t", "stylegan3_r"])
def test_the_recipes_take_their_sizes_gamma(recipe):
    for side, gamma in {128: 0.5, 256: 2, 512: 8, 1024: 32}.items():
        assert load_config(recipe, [f"data.resolution={side}"]).loss.regularizers["r1"].arguments["gamma"] == gamma


def decibels(found, expected):
    return 10 * math.log10(expected.flatten(2).var(2).mean() / (found - expected).square().mean())


@torch.no_grad()
def moved(G, z, transform):
    G.input.transform[:2] = torch.tensor(transform)
    return G(z)


def equivariance_to_translation(G, z):
    """Three pixels right and one down: fractions of a pixel to the first layers."""
    still, shifted = (moved(G, z, [[1, 0, -3 / 64 * on], [0, 1, -1 / 64 * on]]) for on in (0, 1))
    return decibels(shifted[..., 1:, 3:], still[..., :-1, :-3])


@pytest.mark.parametrize(("name", "resolution"), [("stylegan3_t", 64), ("stylegan3_r", (48, 80))], ids=str)
def test_shifting_the_input_shifts_the_image_and_the_filters_are_why(name, resolution):
    G, _ = small_nets(name, resolution, num_classes=0, width=8, dtype=torch.float32)
    z = torch.randn(1, G.latent_dim)
    assert (filtered := equivariance_to_translation(G, z)) > 40
    for layer in G.modules():
        if isinstance(layer, FilteredLeakyReLU):
            layer.up_filter.zero_()[3 * layer.up - layer.up // 2 :][: layer.up] = 1 / layer.up  # Nearest neighbour.
    assert equivariance_to_translation(G, z) < filtered - 6


def test_only_r_turns_with_its_input():
    scores = {}
    for name in ("stylegan3_t", "stylegan3_r"):
        G, _ = small_nets(name, 32, num_classes=0, dtype=torch.float32)
        z = torch.randn(1, G.latent_dim)
        # A turn by the angle of the triangle 3, 4, 5 takes each fifth pixel to another. Pixel (16, 16) is the pivot.
        still = moved(G, z, [[1, 0, -1 / 64], [0, 1, -1 / 64]])
        turned = moved(G, z, [[0.8, -0.6, -0.2 / 64], [0.6, 0.8, -1.4 / 64]])
        x, y = (5 * each.flatten() for each in torch.meshgrid([torch.arange(-2, 3)] * 2, indexing="ij"))
        expected = still[..., 16 + (3 * x + 4 * y) // 5, 16 + (4 * x - 3 * y) // 5]
        scores[name] = decibels(turned[..., 16 + y, 16 + x], expected)
    assert scores["stylegan3_r"] > 35 > 15 > scores["stylegan3_t"]


@pytest.mark.parametrize("name", ["stylegan3_t", "stylegan3_r"])
def test_the_filters_own_gradients_are_right(name):
    G, _ = small_nets(name, 32, width=1, layers=3)
    for layer, side in zip(G.layers, (36, 36, 52), strict=True):
        x = torch.randn(1, 1, *[side + layer.weight.shape[2] - 1] * 2, dtype=torch.float64, requires_grad=True)
        assert torch.autograd.gradcheck(layer.activation, x, fast_mode=True)


def test_the_means_follow_ds_update_alone_and_move_after_the_step():
    G, D = small_nets("stylegan3_t", layers=3)
    z, labels = latents_and_labels(G, 6)
    inputs = []
    hooks = [layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0])) for layer in G.layers]
    images = G(z, labels).detach()
    magnitudes = torch.stack([x.square().mean() for x in inputs]).detach()
    for hook in hooks:
        hook.remove()
    for rows in (slice(0, 2), slice(2, 6)):
        DiscriminatorOperation(G, D)(Batch(images[rows], z[rows], labels[rows]))
    GeneratorOperation(G, D)(Batch(images, 5 + z, labels))
    assert torch.equal(G(z, labels), images)
    for _ in range(2):  # The second finds nothing new.
        G.update_means(20_000)
        torch.testing.assert_close(G.magnitude_ema[:-1], (1 + magnitudes) / 2)
        torch.testing.assert_close(G.mapping.w_avg, 0.002 * G.mapping(z, labels).mean(0))


def test_the_blur_of_ds_inputs_fades_linearly():
    augment = AdaptiveAugmentation(groups=(), blur_sigma=2, blur_images=40, batch_size=10)
    images = torch.randn(2, 3, 8, 12, dtype=torch.float64, requires_grad=True)
    for step, sigma in enumerate([2, 1.5, 1, 0.5], start=1):
        taps = torch.tensor([2 ** -((x / sigma) ** 2) for x in range(-int(3 * sigma), int(3 * sigma) + 1)]).double()
        kernel = (taps.outer(taps) / taps.sum() ** 2).repeat(3, 1, 1, 1)
        torch.testing.assert_close(augment(images, Draws((), 2)), F.conv2d(images, kernel, padding="same", groups=3))
        assert torch.autograd.gradgradcheck(lambda x: augment(x, Draws((), 2)) ** 2, images, fast_mode=True)
        advance([augment], step)
    assert torch.equal(augment(images, Draws((), 2)), images)
