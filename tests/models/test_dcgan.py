"""DCGAN and its fast forms, against the usual stack of stock layers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gan_ddp.models import get_model
from gan_ddp.models.ops.convolution import conv2d


def size(net):
    return sum(weight.numel() for weight in net.parameters())


def test_has_the_usual_size():
    assert tuple(map(size, get_model("dcgan", resolution=64, channels=3, width=64))) == (3_576_704, 2_765_568)


@pytest.mark.parametrize("resolution", [16, 32, 256])
@pytest.mark.parametrize(("channels", "num_classes"), [(1, 0), (3, 4)])
def test_takes_any_size_with_or_without_labels(resolution, channels, num_classes):
    G, D = get_model("dcgan", resolution=resolution, channels=channels, num_classes=num_classes, width=2)
    z, labels = torch.randn(3, G.latent_dim), torch.arange(3) if num_classes else None
    images = G(z, labels)
    assert images.shape == (3, channels, resolution, resolution)
    assert D(images, labels).shape == (3,)
    if num_classes:
        assert not torch.allclose(images, G(z, labels.flip(0)))
        assert not torch.allclose(D(images, labels), D(images, labels + 1))


def usual_generator(G, z):
    first = G.project.weight.T.unflatten(1, (4, 4, -1)).permute(0, 3, 1, 2)
    x = F.conv_transpose2d(z[:, :, None, None], first)
    return nn.Sequential(*(m for pair in zip(G.norms, G.convs, strict=True) for m in (pair[0], nn.ReLU(), pair[1])))(
        x
    ).tanh()


def usual_discriminator(D, x):
    x = F.leaky_relu(D.stem(x), 0.2)
    for block in D.blocks:
        x = F.leaky_relu(block.norm(block.conv(x)), 0.2)
    return F.conv2d(x, D.score.weight.unflatten(1, (4, 4, -1)).permute(0, 3, 1, 2)).flatten()


@pytest.mark.slow
def test_equals_the_usual_nets_also_under_a_penalty():
    torch.manual_seed(0)
    G, D = (net.double().to(memory_format=torch.channels_last) for net in get_model("dcgan", resolution=64, width=64))
    z, reals = torch.randn(2, 100).double(), torch.randn(2, 3, 64, 64).double().requires_grad_()

    def gradients(logits):
        (slope,) = torch.autograd.grad(logits.sum(), reals, create_graph=True)
        loss = (logits * torch.arange(4)).sin().sum() + slope.square().sum()
        return torch.autograd.grad(loss, [*G.parameters(), *D.parameters()])

    ours = gradients(D(torch.cat([reals, G(z)]), parts=2))
    usual = gradients(torch.cat([usual_discriminator(D, reals), usual_discriminator(D, usual_generator(G, z))]))
    torch.testing.assert_close(ours, usual, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("small", "large", "side"), [(8, 1, (3, 5)), (8, 3, (8, 8)), (128, 64, (8, 4)), (256, 256, (2, 4))]
)
def test_each_special_form_equals_the_stock_convolution(dtype, tolerance, transposed, small, large, side):
    torch.manual_seed(0)
    x = torch.randn(3, small, *side) if transposed else torch.randn(3, large, 2 * side[0], 2 * side[1])
    inputs = [tensor.to(dtype).requires_grad_() for tensor in (x, torch.randn(small, large, 4, 4))]
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    ours = conv2d(*inputs, stride=2, padding=1, transposed=transposed)
    stock = (F.conv_transpose2d if transposed else F.conv2d)(*wide, None, 2, 1)
    direction = torch.randn_like(ours)
    results = [ours, *torch.autograd.grad(ours, inputs, direction)]
    for result, expected in zip(results, [stock, *torch.autograd.grad(stock, wide, direction.double())], strict=True):
        assert (result - expected).norm() < tolerance * expected.norm()
