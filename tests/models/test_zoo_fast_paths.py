"""Every fast form equals its plain form: in values, in gradients, and in the gradients of penalties."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from plain_nets import PLAIN, filter_down, filter_only, filter_up
from torch.utils._python_dispatch import TorchDispatchMode
from zoo_cases import latents_and_labels, penalised_loss, small_nets

from gan_ddp.models.ops import convolution, resampling
from gan_ddp.models.ops.convolution import conv2d


def random(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def derivatives(function, inputs):
    """The value, and the first and second derivatives of a nonlinear function of it, for all the inputs."""
    value = function(*inputs)
    first = torch.autograd.grad(value.sin().sum(), inputs, create_graph=True)
    return value, first, torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs)


@pytest.mark.parametrize(
    ("stride", "padding", "groups", "transposed", "slope"),
    [(1, 1, 1, False, 0.2), (1, 1, 2, False, 0.0), (2, 0, 1, False, None), (2, 1, 1, True, None)],
)
def test_convolution_equals_the_stock_one(stride, padding, groups, transposed, slope):
    def plain(x, weight, bias):
        y = (F.conv_transpose2d if transposed else F.conv2d)(x, weight, bias, stride, padding, groups=groups)
        return y if slope is None else F.leaky_relu(y, slope)

    fast = partial(conv2d, stride=stride, padding=padding, groups=groups, transposed=transposed, slope=slope)
    inputs = random(2, 4, 6, 7), random(4, 4 // groups, 3, 3), random(4)
    torch.testing.assert_close(derivatives(fast, inputs), derivatives(plain, inputs))


@pytest.mark.parametrize("threshold", ["_MANY_WEIGHTS", "_LARGE_MAPS"])
@pytest.mark.parametrize(
    ("side", "stride", "padding", "transposed"),
    [(3, 1, 1, False), (3, 2, 0, False), (3, 2, 0, True), (4, 2, 1, True), (1, 1, 0, False)],
)
def test_the_weight_gradients_for_avx2_equal_the_stock_one(monkeypatch, threshold, side, stride, padding, transposed):
    monkeypatch.setattr(convolution, "_lacks_weight_kernel", lambda _: True)
    monkeypatch.setattr(convolution, threshold, 1)
    x, weight = random(2, 4, 6, 7), random(*((4, 5) if transposed else (5, 4)), side, side)
    stock = (F.conv_transpose2d if transposed else F.conv2d)(x, weight, None, stride, padding)
    ours = conv2d(x, weight, stride=stride, padding=padding, transposed=transposed)
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), weight) for each in (ours, stock)))


def test_a_penalty_runs_only_the_convolutions_that_it_needs():
    kernels, weight_gradients = [], []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.convolution.default:
                kernels.append(args[1].shape[-1])
            if operator is torch.ops.aten.convolution_backward.default:
                weight_gradients.append(args[-1][1])
            return operator(*args, **(kwargs or {}))

    x, weight = random(2, 4, 8, 8), random(4, 4, 3, 3)
    with Record():
        (slope,) = torch.autograd.grad(conv2d(x, weight, padding=1, slope=0.2).sum(), x, create_graph=True)
        assert weight_gradients == []
        slope.square().sum().backward()
    assert (kernels, weight_gradients) == ([3, 3], [True])


@pytest.mark.parametrize(
    ("fast", "plain"),
    [
        (resampling.average_pool, partial(F.avg_pool2d, kernel_size=2)),
        (resampling.bilinear_up, filter_up),
        (resampling.bilinear_down, filter_down),
        (partial(resampling.blur, padding=2), partial(filter_only, padding=2)),
        (partial(resampling.blur, padding=1, gain=4), lambda x: 4 * filter_only(x, 1)),
    ],
)
def test_resampling_equals_the_plain_filter(fast, plain):
    inputs = (random(2, 3, 6, 6),)
    torch.testing.assert_close(derivatives(fast, inputs), derivatives(plain, inputs))


def outcome(nets, generate, discriminate, z, labels):
    G, D = copy.deepcopy(nets)
    z = z.clone().requires_grad_()
    torch.manual_seed(1)
    images = generate(G, z, labels)
    logits = discriminate(D, images, labels)
    (path,) = torch.autograd.grad(images.sin().sum(), z, create_graph=True)
    (penalised_loss(logits, images) + path.square().sum()).backward()
    return images, logits, [{key: parameter.grad for key, parameter in net.named_parameters()} for net in (G, D)]


@pytest.mark.parametrize("num_classes", [0, 3])
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("wgan_gp", {}),
        ("sngan", {"width": 12, "taper_from": 8}),
        ("biggan", {}),
        ("stylegan2", {"style_mixing": 0.0, "deviation_group": 2}),
        ("stylegan2", {"style_mixing": 0.0, "residual": True, "width": 12, "taper_from": 8}),
        ("r3gan", {"width": 12, "taper_from": 8, "blocks": 1}),
    ],
)
def test_whole_nets_equal_their_plain_forms(name, args, num_classes):
    nets = small_nets(name, channels=3 if num_classes else 1, num_classes=num_classes, **args)
    inputs = latents_and_labels(nets[0], 4, num_classes)
    expected = outcome(nets, *PLAIN[name], *inputs)
    if num_classes:
        nets = [net.to(memory_format=torch.channels_last) for net in nets]
    call = torch.nn.Module.__call__
    torch.testing.assert_close(outcome(nets, call, call, *inputs), expected, rtol=1e-7, atol=1e-6)
