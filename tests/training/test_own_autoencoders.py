"""A user's autoencoder gets the documented terms and weights, or is told what it lacks."""

import pytest
import torch
from launching import assert_same_weights, latest, metrics, start_python
from torch import nn

import gan_ddp
from gan_ddp import Batch, GeneratorOperation
from gan_ddp.tasks import Autoencode

SHORT = ["task={backbone: null, perceptual: 0}", "data={source: 'toys:Stripes', resolution: 16}", "eval.every=0"]
SHORT += ["train={steps: 2, pretrain_steps: 0, batch_size: 4, device: cpu, threads: 1, precision: fp64}"]
SHORT += ["model.args.width=4", "log.every=1"]


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.first = nn.Conv2d(4, 1, 3, padding=1), nn.Conv2d(1, 4, 3, padding=1)  # Not in their order.

    def forward(self, images):
        return self.last(self.first(images)).tanh()


class WithTerms(Plain):
    def forward(self, images):
        return super().forward(images), {"kl": self.first(images).square().mean()}


class Shapeless(Plain):
    def forward(self, images, noise=None, with_terms=False):
        codes = self.first(images)
        outputs = self.last(codes if noise is None else codes + noise).tanh()
        return (outputs, {"kl": codes.square().mean()}) if with_terms else outputs


class WithNoise(Shapeless):
    def code_shape(self, height, width):
        return 4, height, width


class Textbook(Plain):
    def forward(self, images):
        return super().forward(images), images, images


@pytest.mark.parametrize("kind", [Plain, WithTerms, WithNoise])
def test_the_weights_are_the_documented_ones(kind):
    torch.manual_seed(0)
    G, D, images = kind().double(), nn.Conv2d(1, 1, 3).double(), torch.randn(3, 1, 8, 8).double()
    batch = (task := Autoencode(backbone=None, perceptual=0)).prepare(G, Batch(images))
    logged = GeneratorOperation(G, D, gan_ddp.losses.Hinge(), task=task)(batch).statistics

    codes = G.first(images)
    outputs = G.last(codes + (batch.extras["noise"] if kind is WithNoise else 0)).tanh()
    losses = (outputs - images).abs().mean(), -D(outputs).mean()
    pulls = [torch.autograd.grad(each, G.last.weight, retain_graph=True)[0].norm().item() for each in losses]
    assert logged["weight/adversarial"].item() == pytest.approx(0.5 * pulls[0] / (pulls[1] + 1e-4))
    assert float(logged.get("loss/kl", 0)) == pytest.approx(0 if kind is Plain else 1e-6 * codes.square().mean().item())


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (Plain, "no 'kl' term.*task.kl=0"),
        (Shapeless, "needs code_shape"),
        (Textbook, r"\(Tensor, Tensor, Tensor\).*'kl'"),
    ],
)
def test_a_kl_term_is_never_dropped(tmp_path, kind, message):
    with pytest.raises(gan_ddp.UserError, match=message):
        gan_ddp.train(gan_ddp.load_config("autoencoder_kl", [*SHORT, f"run.dir={tmp_path}"]), generator=kind())


@pytest.mark.slow
def test_the_weight_does_not_depend_on_the_ranks(tmp_path):
    options = {"recipe": "autoencoder_kl", "generator": WithNoise()}
    start_python(tmp_path / "one", *SHORT, **options).expect(0)
    start_python(tmp_path / "two", *SHORT, "strategy.name=fsdp", ranks=2, **options).expect(0)
    assert_same_weights(latest(tmp_path / "two"), latest(tmp_path / "one"), 1e-8)
    weights = [metrics(tmp_path / each)[-1]["weight/adversarial"] for each in ("two", "one")]
    assert weights[0] == pytest.approx(weights[1]) and weights[0] < 5000  # Which is the bound.
