"""The perceptual distance: VGG19's wiring on seeded weights, and the other backbones on their real ones."""

import lpips
import pytest
import timm
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torchvision.models import vgg
from torchvision.transforms.functional import normalize

from gan_ddp.errors import UserError
from gan_ddp.models.perceptual import Perceptual

pytestmark = pytest.mark.slow


def seeded_vgg(configuration, path):
    torch.manual_seed(0)
    features = vgg.make_layers(vgg.cfgs[configuration])
    for weight in features.parameters():
        weight.data.mul_(2.45)  # Or the signal would fade before the last layers.
    torch.save(features.state_dict(prefix="features."), path)
    return features


def pair(side=32, channels=3):
    return torch.rand(2, 2, channels, side, side, generator=torch.Generator().manual_seed(1)) * 2 - 1


def test_vgg19_compares_torchvisions_layers_before_their_relu(tmp_path):
    features, (images, targets) = seeded_vgg("E", path := tmp_path / "vgg.pth"), pair()
    images.requires_grad_(), targets.requires_grad_()
    a, b = (normalize((x + 1) / 2, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]) for x in (images, targets))
    taps = {"conv1_2": (2, 0.1), "conv2_2": (7, 0.1), "conv3_4": (16, 1), "conv4_4": (25, 2), "conv5_4": (34, 3)}
    expected = sum(w * (features[: i + 1](a) - features[: i + 1](b)).abs().mean((1, 2, 3)) for i, w in taps.values())
    found = Perceptual("vgg19", {name: weight for name, (_, weight) in taps.items()}, weights=str(path))(
        images, targets
    )
    torch.testing.assert_close(found, expected)
    for_images, for_targets = torch.autograd.grad(found.sum(), (images, targets), allow_unused=True)
    torch.testing.assert_close(for_images, torch.autograd.grad(expected.sum(), images)[0], atol=1e-4, rtol=0)
    assert for_targets is None
    assert len(Perceptual("vgg19", {"conv2_2": 1}, weights=str(path)).backbone.features) == 8


@pytest.mark.filterwarnings("ignore:.*(pretrained|weights).*deprecated")
def test_lpips_on_the_published_vgg16_equals_the_lpips_package():
    reference = lpips.LPIPS(net="vgg", pnet_rand=True, verbose=False)
    features = timm.create_model("vgg16.tv_in1k", pretrained=True).features
    for ours, theirs in zip(features.parameters(), reference.net.parameters(), strict=True):
        theirs.data = ours.data
    images, others = F.interpolate(pair(8).flatten(0, 1), (64, 48), mode="bicubic").clamp(-1, 1).chunk(2)
    distance = Perceptual("vgg16", distance="lpips")
    for targets in (others, images.lerp(others, 0.1)):
        torch.testing.assert_close(distance(images, targets), reference(images, targets).flatten())


@pytest.mark.parametrize("backbone", ["resnet18", "dinov2"])
def test_a_backbone_is_frozen_traceable_and_orders_distortions(backbone):
    state = torch.get_rng_state()
    distance = Perceptual(backbone, {"conv1_2": 1, "conv3_4": 1}).train()
    assert torch.equal(state, torch.get_rng_state())
    assert not any(layer.training for layer in distance.modules())
    assert not any(weight.requires_grad for weight in distance.parameters())
    images, others = F.interpolate(pair(6).flatten(0, 1), (45, 50), mode="bicubic").chunk(2)
    same, near, far = (distance(images.lerp(others, share), images) for share in (0.0, 0.2, 1.0))
    assert (same == 0).all() and (near > 0).all() and (near < far).all() and (far < 10).all()

    def gradient(x):
        return torch.autograd.grad(distance(x, images).sum(), x)

    program = make_fx(gradient)(images.clone().requires_grad_())
    torch.testing.assert_close(program(others), gradient(others.requires_grad_()))
    grey = pair(5, channels=1)
    torch.testing.assert_close(distance(*grey), distance(*grey.expand(-1, -1, 3, -1, -1)))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(distance(others, images), far, rtol=0.1, atol=0)
    torch.testing.assert_close(distance.double()(others.double(), images.double()).float(), far, rtol=1e-3, atol=0)


def test_mistakes_are_named_and_never_replaced(tmp_path):
    (junk := tmp_path / "junk.pth").write_text("text")
    for backbone, weights, message in (
        ("vgg91", None, "Did you mean"),
        ("vgg19", str(tmp_path / "missing"), "are not at"),
        ("vgg19", str(junk), "junk.pth is not 'vgg19'"),
    ):
        with pytest.raises(UserError, match=message):
            Perceptual(backbone, weights=weights)
    with pytest.raises(UserError, match="no layer 'conv2_3'"):
        Perceptual("vgg19", {"conv2_3": 1})
