import pytest
import torch
import torch.nn.functional as F
from zoo_cases import latents_and_labels, penalised_loss, small_nets

from gan_ddp.errors import UserError
from gan_ddp.models import get_model
from gan_ddp.models.backbones import build_backbone
from gan_ddp.models.generation.projected import RandomProjection


def size(parameters):
    return sum(parameter.numel() for parameter in parameters)


@pytest.mark.slow
def test_at_the_papers_width_the_sizes_are_the_papers():
    with torch.device("meta"):
        G, D = get_model("few_photos", 256, 3, 0, width=128, pixel_head=False)
    cancelled_biases = size(block.norm.bias for head in D.heads for block in head.blocks)
    assert (size(G.parameters()), size(D.parameters()) + cancelled_biases) == (79_354_307, 10_331_328)


def test_the_papers_discriminator_gives_100_logits():
    _, D = get_model("few_photos", 256, 3, 0, width=8, pixel_head=False)
    assert torch.cat(D(torch.zeros(2, 3, 256, 256)), 1).shape == (2, 100)


@pytest.mark.parametrize(
    ("backbone", "resolution", "channels", "num_classes"), [("resnet18", (48, 80), 3, 3), ("dinov2", (64, 64), 1, 0)]
)
@pytest.mark.slow
def test_every_weight_learns_and_none_is_the_backbones(backbone, resolution, channels, num_classes):
    G, D = small_nets(
        "few_photos", resolution, channels, num_classes, dtype=torch.float32, backbone=backbone, backbone_side=64
    )
    z, labels = latents_and_labels(G, 2, num_classes)
    images = G(z, labels)
    assert images.shape == (2, channels, *resolution)
    for logits in D(images, labels):
        assert torch.autograd.grad(logits.sum(), images, retain_graph=True)[0].any()
    penalised_loss(torch.cat(D(images, labels), 1), images).backward()
    assert all(parameter.grad.any() for net in (G, D) for parameter in net.parameters())
    assert size(D.state_dict().values()) < 100_000


def test_parts_are_scored_as_separate_calls_would():
    _, D = small_nets("few_photos", backbone_side=64)
    for layer in D.modules():  # Spectral norm would move between the calls.
        layer.training = isinstance(layer, torch.nn.BatchNorm2d)
    images, labels = torch.randn(4, 3, 16, 16, dtype=torch.float64), torch.arange(4) % 3
    apart = [torch.cat(D(*part), 1) for part in zip(images.chunk(2), labels.chunk(2), strict=True)]
    torch.testing.assert_close(torch.cat(D(images, labels, parts=2), 1), torch.cat(apart))


def test_the_projection_is_the_papers_with_doubling_before_mixing():
    widths = [2, 3, 4, 5]
    projection = RandomProjection((6, 7, 8, 9), widths)
    taps = [torch.randn(2, 6 + tap, 16 >> tap, 24 >> tap) for tap in range(4)]
    x = 0
    for tap, found in reversed(list(enumerate(projection(taps, [2, 3])))):
        x = x + F.conv2d(taps[tap], projection.across_channels[tap].matrix)
        x = F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
        torch.testing.assert_close(found, x := F.conv2d(x, projection.across_scales[tap].matrix))


def test_folding_batch_norm_keeps_the_features():
    backbone, x = build_backbone("resnet18", ["relu2_2", "relu5_3"], None).eval(), torch.randn(1, 3, 64, 64)
    expected = backbone(x)
    torch.testing.assert_close(backbone.fused()(x), expected, atol=1e-4, rtol=1e-3)
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in backbone.modules())


def test_only_d_needs_the_backbones_weights(tmp_path):
    G, D = get_model("few_photos", 16, width=4, backbone_weights=str(tmp_path / "gone.safetensors"))
    images = G(torch.randn(2, G.latent_dim))
    with pytest.raises(UserError, match=r"gone\.safetensors"):
        D(images)
