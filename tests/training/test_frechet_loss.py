"""The Fréchet loss, from which G learns before D joins."""

import numpy as np
import pytest
import torch
from launching import assert_identical, assert_same_weights, kill_and_resume, latest, metrics, narrowed, train
from torch import nn

import gan_ddp
from gan_ddp.distributed.group import Group
from gan_ddp.tasks.batch import Batch
from gan_ddp.tasks.frechet import FrechetLoss
from gan_ddp.training.resolving import resolve


class Taps:
    """With none, only the thumbnail is left, which is all of an 8x8 image."""

    def __init__(self, count=0):
        self.count = count

    def taps(self, x, side):
        return [x.square()] * self.count


def gaussian(count, seed):
    torch.manual_seed(seed)
    mix = torch.randn(64, 64, dtype=torch.float64) * torch.logspace(0, -3, 64)[:, None]
    return (torch.randn(count, 64, dtype=torch.float64) @ mix + torch.randn(64)).view(count, 1, 8, 8)


@pytest.mark.parametrize(("seed", "count"), [(0, 2), (1, 16), (2, 200)])
def test_value_and_gradient_are_those_of_the_formula(seed, count):
    reals, fakes = gaussian(300, seed), gaussian(count, seed + 10).requires_grad_()
    loss = FrechetLoss(Taps(), map(Batch, reals.split(100)), 0)(Taps(), fakes, Batch(reals[:count]))

    x, y = fakes.flatten(1), reals.flatten(1)
    ridge = 0.01 * y.var(0, correction=0).mean() * torch.eye(64)
    fake, real = x.T.cov() + ridge, y.T.cov(correction=0) + ridge
    lower = torch.linalg.cholesky(real)
    distance = (x.mean(0) - y.mean(0)).square().sum() + (fake + real).trace()
    distance = distance - 2 * torch.linalg.eigvalsh(lower.T @ fake @ lower).sqrt().sum()
    unbiased = distance - x.var(0).sum() / count  # What the noise in a batch's mean adds.
    assert loss.item() == pytest.approx(distance.item() / real.trace().item(), rel=2e-3)
    found, expected = (torch.autograd.grad(each, fakes)[0] for each in (loss, unbiased / distance.detach()))
    assert (found - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.slow
@pytest.mark.parametrize("as_vector", [False, True])
def test_small_batches_teach_each_labels_mean_and_the_whole_spread(as_vector):
    def batch(count):
        classes = torch.randint(2, (count,))
        level = classes - 0.5 + 0.4 * torch.randn(count)
        labels = torch.stack([1e5 + 10.0 * classes, torch.full((count,), 0.3)], 1) if as_vector else classes
        return Batch(level.view(-1, 1, 1, 1).expand(-1, 1, 8, 8), labels=labels), classes

    torch.manual_seed(0)
    loss = FrechetLoss(Taps(), [batch(4000)[0]], 2)
    weights = nn.Parameter(torch.tensor([0.2, -0.2, 0.1]))  # Each class's mean, and the spread.
    optimizer, history = torch.optim.Adam([weights], 0.01, betas=(0.0, 0.99)), []
    for _ in range(600):
        given, classes = batch(4)
        level = weights[classes] + weights[2] * torch.randn(4)
        optimizer.zero_grad()
        loss(Taps(), level.view(-1, 1, 1, 1).expand(-1, 1, 8, 8), given).backward()
        optimizer.step()
        history.append(weights.detach().clone())
    assert torch.stack(history[300:]).mean(0).tolist() == pytest.approx([-0.5, 0.5, 0.4], abs=0.06)


@pytest.mark.parametrize(("real", "fake", "count"), [(0, 1, 4), (1, 0, 4), (0, 0, 4), (1, 1000, 4), (1, 1, 1)])
def test_it_stays_finite_without_variety(real, fake, count):
    torch.manual_seed(0)
    reals, fakes = real * torch.randn(6, 3, 8, 8), (fake * torch.randn(count, 3, 8, 8)).requires_grad_()
    loss = FrechetLoss(Taps(1), [Batch(reals)], 0)(Taps(1), fakes, Batch(reals[:count]))
    assert loss.isfinite() and torch.autograd.grad(loss, fakes)[0].isfinite().all()


OPTIONS = [
    *narrowed("few_photos"),
    "train={steps: 4, pretrain_steps: 3, device: cpu, threads: 1}",
    "eval.every=0",
    "data.conditional=true",
]


@pytest.mark.slow
def test_two_ranks_equal_one_and_a_killed_run_resumes_replayed(tmp_path):
    options = [*OPTIONS, "train.precision=fp64"]
    one, two = (train(tmp_path / f"on{n}", ranks=n, base=["--config", "few_photos", *options]) for n in (1, 2))
    assert_same_weights(one, two, 1e-7)
    assert metrics(tmp_path / "on2")[-1]["loss/frechet"] == pytest.approx(metrics(tmp_path / "on1")[-1]["loss/frechet"])
    then = ["train.replay=true"]
    assert_identical(kill_and_resume(tmp_path / "killed", *options, then=then, ranks=2, recipe="few_photos"), two)


@pytest.mark.slow
def test_with_changed_data_it_learns_from_the_new(tmp_path):
    def thumbnail_after(steps, level):
        np.save(tmp_path / "images.npy", np.full((4, 16, 16, 3), level, np.uint8))
        data = f"data={{source: {tmp_path / 'images.npy'}, conditional: false}}"
        options = [*OPTIONS, data, "run.changed_data=continue", f"train={{steps: {steps}, precision: fp32}}"]
        gan_ddp.train(gan_ddp.load_config("few_photos", [*options, f"run.dir={tmp_path / 'run'}"]))
        (mean,) = (each for name, each in latest(tmp_path / "run")["objective"].items() if ".0.origin" in name)
        return mean.unique().tolist()

    assert (thumbnail_after(1, 0), thumbnail_after(2, 255)) == ([-1], [1])


@pytest.mark.parametrize(
    ("overrides", "own", "is_pretrained"),
    [
        ([], {}, True),
        (["model.name=dcgan"], {}, False),
        (["model.discriminator.name=dcgan"], {}, False),
        (["task.name=nets:Task"], {}, False),
        (["run.init_from=fashion"], {}, False),
        ([], {"own_nets": ["discriminator"]}, False),
        ([], {"own_task": True}, False),
    ],
)
def test_the_recipe_has_it_for_its_own_new_nets(tmp_path, overrides, own, is_pretrained):
    config = resolve(gan_ddp.load_config("few_photos", [*overrides, f"run.dir={tmp_path}"]), Group(), **own)
    assert bool(config.train.pretrain_steps) == is_pretrained
