"""Each loss and regulariser on a case worked by hand."""

import math

import pytest
import torch
from torch import nn

from gan_ddp import Batch, DiscriminatorOperation, GeneratorOperation, advance
from gan_ddp.distributed.draws import Draws
from gan_ddp.distributed.group import Group
from gan_ddp.objectives.losses import LOSSES
from gan_ddp.objectives.regularizers import R1, R2, GradientPenalty, LeCam, PathLength


def log_sigmoid(x):
    return -math.log(1 + math.exp(-x))


@pytest.mark.parametrize(
    ("name", "d_loss", "g_loss"),
    [
        (
            "non_saturating",
            -(log_sigmoid(2) + log_sigmoid(0.5) + log_sigmoid(3) + log_sigmoid(-1)) / 2,
            -(log_sigmoid(-3) + log_sigmoid(1)) / 2,
        ),
        ("hinge", (0 + 0.5) / 2 + (0 + 2) / 2, 1),
        ("least_squares", (1 + 0.25) / 4 + (9 + 1) / 4, (16 + 0) / 4),
        ("wasserstein", -1 - 1.25, 1),
        ("relativistic", -(log_sigmoid(5) + log_sigmoid(-0.5)) / 2, -(log_sigmoid(-5) + log_sigmoid(0.5)) / 2),
    ],
)
def test_losses(name, d_loss, g_loss):
    loss, real, fake = LOSSES.build(name, {}, "loss"), torch.tensor([2, 0.5]), torch.tensor([-3.0, 1])
    assert loss.discriminator(real, fake).item() == pytest.approx(d_loss)
    assert loss.generator(real, fake).item() == pytest.approx(g_loss)


class Tripler(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(3.0))

    def forward(self, z, labels=None):
        return self.gain * z


class Bowl(nn.Module):
    """D(x) = |x|^2 / 2 + bias, whose slope at x is x."""

    def __init__(self, takes_parts=False):
        super().__init__()
        self.takes_parts, self.bias = takes_parts, nn.Parameter(torch.zeros(()))

    def forward(self, x, labels=None, parts=1):
        return x.square().sum(1) / 2 + self.bias


REALS, LATENTS = torch.tensor([[3.0, 4], [0, 1]]), torch.tensor([[1.0, 0], [0, 2]])  # The fakes are (3, 0) and (0, 6).


def penalty(regularizer, operation=DiscriminatorOperation, burn_in=1.0):
    batch = Batch(REALS, LATENTS, draws=Draws(("test",), 2), burn_in=burn_in)
    return operation(Tripler(), Bowl(), None, {"it": regularizer})(batch).loss.item()


@pytest.mark.parametrize("takes_parts", [False, True])
def test_r1_and_r2(takes_parts):
    operation = DiscriminatorOperation(
        Tripler(), Bowl(takes_parts), regularizers={"r1": R1(8, 2, 2), "r2": R2(8, 2, 4)}
    )
    _, statistics = operation(Batch(REALS, LATENTS))
    assert statistics["penalty/r1"] == 2 / 2 * (25 + 1) / 2
    assert statistics["penalty/r2"] == 4 / 2 * (9 + 36) / 2


def test_gamma_has_a_default_and_a_schedule():
    assert penalty(R1(resolution=256, batch_size=64)) == pytest.approx(0.2048 / 2 * 13)
    assert penalty(R1(8, 2, gamma=10, final_gamma=2), burn_in=0.25) == pytest.approx(8 / 2 * 13)


def test_gradient_penalty():
    first, second = Draws(("test",), 2).fork("gradient_penalty").uniform().tolist()
    slopes = [math.hypot(3, 4 * first), 6 - 5 * second]
    assert penalty(GradientPenalty(10)) == pytest.approx(10 * sum((slope - 1) ** 2 for slope in slopes) / 2)


def test_lecam():
    lecam = LeCam(weight=2, decay=0.75)  # Real logits are 12.5 and 0.5, and fake ones 4.5 and 18.
    assert penalty(lecam) == pytest.approx(12.5**2 + 0.5**2)
    advance([lecam], 1)
    assert penalty(lecam) == pytest.approx((12.5 - 11.25) ** 2 + (6.5 - 4.5) ** 2)
    lecam.real_mean.pending.zero_()
    advance([lecam], 2)  # A step that it took no part in.
    lecam.real_mean.observe(torch.tensor([1.0]))
    advance([lecam], 3)
    assert lecam.real_mean.value.item() == pytest.approx((0.75 * 6.5 + 1) / 1.75)


def test_plain_lecam():
    lecam = LeCam(weight=2, decay=0.75, plain=True)  # Real logits are 12.5 and 0.5, and fake ones 4.5 and 18.
    assert penalty(lecam) == pytest.approx(12.5**2 + 0.5**2 + 4.5**2 + 18**2)
    for mean in (lecam.real_mean, lecam.fake_mean):
        mean.advance(Group(), 1, 0)
    real, fake = 6.5 / 4, 11.25 / 4
    assert penalty(lecam) == pytest.approx(
        (12.5 - fake) ** 2 + (0.5 - fake) ** 2 + (4.5 - real) ** 2 + (18 - real) ** 2
    )


def test_path_length():
    lengths = 3 * Draws(("test",), 2).fork("path_length").normal(2).norm(dim=1)
    path_length = PathLength(weight=2, decay=0.5)
    assert penalty(path_length, GeneratorOperation) == pytest.approx(2 * lengths.square().mean())
    path_length.target.advance(Group(), 1, 0)
    assert penalty(path_length, GeneratorOperation) == pytest.approx(2 * (lengths - lengths.mean() / 2).square().mean())


def test_path_length_on_half_the_batch():
    length = 3 * Draws(("test",), 2).fork("path_length").normal(2)[0].norm()
    assert penalty(PathLength(weight=2, batch_shrink=2), GeneratorOperation) == pytest.approx(2 * length**2)


def test_path_length_scales_by_pixels_and_averages_over_layers():
    class Styled(nn.Module):
        styles = True

        def forward(self, z, labels, return_styles):
            w = z[:, None, :1].repeat(1, 2, 1).requires_grad_()  # Two layers, with gains 1 and 2 on every pixel.
            return (w[:, 0] + 2 * w[:, 1])[:, :, None, None].expand(-1, 1, 4, 4), w

    batch = Batch(torch.zeros(2, 1, 4, 4), LATENTS, draws=Draws(("test",), 2))
    loss, _ = GeneratorOperation(Styled(), Bowl(), None, {"it": PathLength(weight=1)})(batch)
    sums = Draws(("test",), 2).fork("path_length").normal(1, 4, 4).sum((1, 2, 3))
    assert loss.item() == pytest.approx((sums.square() / 16 * (1 + 4) / 2).mean())


@pytest.mark.parametrize("operation", [DiscriminatorOperation, GeneratorOperation])
def test_an_operation_gives_gradients_to_its_own_net_alone(operation):
    G, D = Tripler(), Bowl()
    operation(G, D)(Batch(REALS, LATENTS)).loss.backward()
    assert (G.gain.grad is None, D.bias.grad is None) == (
        operation is DiscriminatorOperation,
        operation is GeneratorOperation,
    )
    assert D.bias.requires_grad
