"""What sets each architecture apart."""

import pytest
import torch
from zoo_cases import latents_and_labels, small_nets

from gan_ddp.models import get_model
from gan_ddp.models.generation.biggan import SelfAttention
from gan_ddp.models.generation.r3gan import Block
from gan_ddp.models.generation.resnet import weighted_layers
from gan_ddp.models.ops.layers import tapered_widths


def test_widths_halve_above_the_taper():
    assert tapered_widths(256, 512, 32) == [512, 512, 512, 512, 256, 128, 64]
    assert tapered_widths(64, 16, 8) == [16, 16, 8, 8, 8]
    assert tapered_widths(64, 4, 32) == [4] * 5


def test_every_layer_of_sngans_discriminator_has_unit_spectral_norm():
    _, D = get_model("sngan", 16, 3, 3, width=8)
    norms = [torch.linalg.matrix_norm(layer.weight.flatten(1), 2).item() for layer in weighted_layers(D)]
    assert norms == pytest.approx([1] * 9, abs=0.1)


@pytest.mark.parametrize(("resolution", "side"), [(16, 8), (32, 16), (256, 64)])
def test_biggan_attends_at_half_the_size_up_to_64(resolution, side):
    G, D = get_model("biggan", resolution, width=1)
    sides = []
    for layer in [*G.modules(), *D.modules()]:
        if isinstance(layer, SelfAttention):
            layer.register_forward_hook(lambda _, __, output: sides.append(output.shape[-1]))
    D(G(*latents_and_labels(G, 1, 0)))
    assert sides == [side, side]


@pytest.mark.parametrize(("resolution", "widths"), [(64, [1, 2, 4, 8, 16]), (128, [1, 2, 4, 8, 16, 16])])
def test_biggans_discriminator_has_the_published_widths(resolution, widths):
    _, D = get_model("biggan", resolution, width=1)
    assert [block.conv2.out_channels for block in D.blocks if not isinstance(block, SelfAttention)] == widths
    assert D(torch.zeros(2, 3, resolution, resolution)).shape == (2,)


def test_biggan_truncates_to_the_central_share_of_the_normal_distribution():
    G, _ = small_nets("biggan")
    z, labels = latents_and_labels(G.eval(), 2)
    normal = torch.distributions.Normal(0.0, 1.0)
    torch.testing.assert_close(G.truncated(z, labels, 0.5), G(normal.icdf(0.25 + normal.cdf(z) / 2), labels))
    assert torch.equal(G.truncated(10 * z, labels, 1.0), G(10 * z, labels))


@pytest.mark.parametrize("num_classes", [0, 3])
def test_stylegan2_truncates_toward_the_mean_style_of_the_class(num_classes):
    G, _ = small_nets("stylegan2", num_classes=num_classes)
    z, labels = latents_and_labels(G, 12, num_classes)
    G.styles(z, labels)
    w = G.eval().styles(z, labels)
    G.styles(5 + z, labels)  # Not tracked in eval mode.
    classes = max(num_classes, 1)
    mean = w.unflatten(0, (-1, classes)).mean(0).repeat(12 // classes, 1, 1)
    torch.testing.assert_close(G.truncated(z, labels, 0.7), G.synthesize(mean + 0.7 * (w - mean)))
    torch.testing.assert_close(G.truncated(z, labels, 1.0), G(z, labels))


def test_stylegan2_mixes_styles_once_in_the_given_share_of_samples():
    G, _ = small_nets("stylegan2", style_mixing=0.7)
    z, labels = latents_and_labels(G, 1000)
    mixed, own = G.styles(z, labels), G.eval().styles(z, labels)
    switches = (mixed[:, 1:] != mixed[:, :-1]).any(2)
    assert torch.equal(mixed[:, 0], own[:, 0])
    assert switches.sum(1).max() == 1
    assert switches.any(0).all()
    assert switches.any(1).double().mean().item() == pytest.approx(0.7, abs=0.05)


def test_stylegan2_returns_styles_that_all_reach_the_image():
    G, _ = small_nets("stylegan2")
    images, w = G(*latents_and_labels(G, 2), return_styles=True)
    (slope,) = torch.autograd.grad(images.square().sum(), w)
    assert slope.shape == (2, 6, G.latent_dim)
    assert slope.any(2).all()


def test_stylegan2_draws_fresh_noise_in_training():
    G, _ = small_nets("stylegan2")
    w = G.styles(*latents_and_labels(G, 1)).repeat(2, 1, 1)
    assert not torch.allclose(*G.synthesize(w))


def test_stylegan2_refuses_unequal_parts():
    _, D = get_model("stylegan2", 16, width=4)
    with pytest.raises(ValueError, match="equal parts"):
        D(torch.zeros(3, 3, 16, 16), parts=2)


def test_r3gans_blocks_start_as_the_identity():
    x = torch.randn(2, 8, 4, 4)
    assert torch.equal(Block(8, group_size=16, depth=8)(x), x)
